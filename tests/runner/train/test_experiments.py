"""Forks, stages and skips, against the targets that the trainer really got."""

import json
import shutil

import pytest

import tokenmill
from tests.support.commands import losses, metrics, pack, runner, wait_for
from tests.support.files import CHATML_FLAGS, SENTENCEPIECE, flip, put, stories
from tests.support.runs import (
    as_version_3,
    record,
    recorded_targets,
    same_bits,
    slow,
    start_training,
    targets_of,
    train,
    train_forked,
    train_on,
)
from tokenmill import Loader

PARENT = ("--steps", 16, "--weights", "2,1", "--stage", "4:1,1", "--stage", "12:1,2", "--skip-steps", "10-11")
PARENT += ("--schedule", "wsd", "--warmup", 2, "--seed", 3, "--objective", "prefix", "--keep-every", 8)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Three small datasets, each with a val split."""
    folder = tmp_path_factory.mktemp("sets")
    for number, name in enumerate("abc"):
        source = put(folder / f"{name}.jsonl", stories(60)[20 * number : 20 * number + 20])
        assert pack(source, folder / name, "--val-fraction", 0.15).ok
    return [folder / name for name in "abc"]


@pytest.fixture(scope="module")
def trunk(sets, tmp_path_factory):
    run = tmp_path_factory.mktemp("trunk")
    assert train(sets[:2], run, *PARENT).ok
    return run


def fork(location, output, *arguments):
    return runner("train", "--fork", location, "--output", output, "--device", "cpu", *arguments)


def rows_of(run, step):
    return [(row.url[-1], row.texts) for row in tokenmill.batch(run, step=step, ids=True).rows]


def sources_of(run, step):
    return "".join(sorted(name for name, _ in rows_of(run, step)))


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_a_fork_that_changes_nothing_equals_its_parent_and_only_reads_it(sets, trunk, tmp_path):
    before = files_of(trunk)
    assert f"of {trunk}#8" in fork(f"{trunk}#8", tmp_path / "inherited").ok.out
    assert train(sets[:2], tmp_path / "repeated", *PARENT, "--fork", f"{trunk}#8").ok
    for run in (tmp_path / "inherited", tmp_path / "repeated"):
        assert same_bits(run, trunk)
        assert record(run) == record(trunk)
    recorded = json.loads((tmp_path / "inherited/run.json").read_text())["fork"]
    assert (recorded["run"], recorded["step"]) == (str(trunk), 8)
    assert files_of(trunk) == before


def test_a_fork_and_a_resumed_run_validate_on_the_same_sample(sets, tmp_path):
    flags = ("--steps", 6, "--keep-every", 3)
    assert train(sets[0], tmp_path / "parent", *flags, "--eval-tokens", 40).ok
    assert fork(f"{tmp_path}/parent#3", tmp_path / "fork").ok
    assert train(sets[0], tmp_path / "resumed", *flags, "--eval-tokens", 40, "--stop-after", 3).ok
    assert train(sets[0], tmp_path / "resumed", *flags).ok
    assert record(tmp_path / "fork") == record(tmp_path / "resumed") == record(tmp_path / "parent")
    assert fork(f"{tmp_path}/parent#3", tmp_path / "all", "--eval-tokens", "1M").ok
    assert [metrics(tmp_path / run)[-1]["validation"][0]["tokens"] <= 64 for run in ("fork", "all")] == [True, False]


def test_a_fork_from_before_its_parents_extensions_equals_the_parent(sets, tmp_path):
    parent, flags = tmp_path / "parent", ("--warmup", 2, "--keep-every", 4, "--extend")
    for steps in (6, 10, 14):
        assert train(sets[0], parent, *flags, "--steps", steps).ok
    for step in (4, 8):
        assert fork(f"{parent}#{step}", tmp_path / str(step)).ok
        assert same_bits(tmp_path / str(step), parent)
        assert record(tmp_path / str(step)) == record(parent)

    as_version_3(parent)
    fork(f"{parent}#4", tmp_path / "old").refused("did not record its length", "Give --steps")
    assert fork(f"{parent}#4", tmp_path / "old", "--steps", 6).ok
    assert record(tmp_path / "old") == record(parent)[:6]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--fork", "--init-from"])
def test_a_run_that_is_killed_before_its_first_save_starts_from_the_same_checkpoint_again(sets, tmp_path, flag):
    parent, flags = tmp_path / "parent", (flag, tmp_path / "parent", "--steps", 8)
    assert train(sets[0], parent, "--steps", 8, "--stop-after", 3).ok
    assert train(sets[0], tmp_path / "unbroken", *flags).ok
    killed = start_training(sets[0], tmp_path / "run", *flags, hold="model.safetensors")
    wait_for(killed.is_held)
    killed.kill()
    assert train(sets[0], parent, "--steps", 8, "--stop-after", 6).ok
    if flag == "--fork":
        train(sets[0], tmp_path / "run", "--steps", 8).refused(f"--fork {parent}#3")
    assert train(sets[0], tmp_path / "run", *flags).ok
    assert same_bits(tmp_path / "run", tmp_path / "unbroken")
    assert tokenmill.compare([tmp_path / "run", tmp_path / "unbroken"]).settings == {}


def test_an_empty_list_of_datasets_is_none(trunk, tmp_path):
    assert tokenmill.train([], fork=f"{trunk}#8", output=tmp_path, stop_after=9, device="cpu").step == 9
    with pytest.raises(tokenmill.TokenmillError, match="DATA is missing"):
        tokenmill.evaluate(trunk, [])


@pytest.mark.slow
def test_a_fork_resumes_on_other_ranks_when_its_parent_is_gone(sets, trunk, tmp_path):
    parent = shutil.copytree(trunk, tmp_path / "parent")
    flags = ("--fork", f"{parent}#8", "--weights", "1,1,4", "--steps", 14, "--decay-share", 0.4)
    assert train(sets, tmp_path / "unbroken", *flags).ok
    assert train_forked(sets, tmp_path / "run", *flags, "--stop-after", 11, ranks=2).ok
    shutil.rmtree(parent)
    train(sets, tmp_path / "run", *flags, "--weights", "1").refused("weights")
    assert "Resuming from step 11" in train(sets, tmp_path / "run", *flags).ok.err
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)
    assert [scores["url"][-1] for scores in metrics(tmp_path / "run")[-1]["validation"]] == ["a", "b", "c"]


def test_a_fork_with_a_new_dataset_keeps_the_past_and_each_datasets_place(sets, tmp_path):
    parent, run = tmp_path / "parent", tmp_path / "run"
    assert train(sets[0], parent, "--steps", 30, "--keep-every", 9).ok
    assert fork(f"{parent}#9", run, *sets[:2], "--steps", 14, "--weights", "1,2").ok
    assert [rows_of(run, step) for step in range(1, 10)] == [rows_of(parent, step) for step in range(1, 10)]
    assert {sources_of(run, step) for step in range(10, 15)} == {"aabbbb"}
    of_first = [row for step in range(10, 15) for row in rows_of(run, step) if row[0] == "a"]
    assert of_first == [row for step in range(10, 15) for row in rows_of(parent, step)][:10]

    assert fork(run, tmp_path / "second", *sets, "--steps", 17, "--stage", "16:0,0,1").ok
    shown = [sources_of(tmp_path / "second", step) for step in (9, 14, 15, 16)]
    assert shown == ["aaaaaa", "aabbbb", "aabbbb", "cccccc"]


def test_branches_anneal_from_one_trunk(sets, tmp_path):
    wsd = ("--schedule", "wsd", "--warmup", 2, "--decay-share", 0.5)
    assert train(sets[0], tmp_path / "trunk", *wsd, "--steps", 100, "--stop-after", 5).ok
    assert train(sets[0], tmp_path / "short", *wsd, "--steps", 10).ok
    assert "warning" not in fork(tmp_path / "trunk", tmp_path / "branch", "--steps", 10).ok.err
    assert same_bits(tmp_path / "branch", tmp_path / "short")

    warning = fork(tmp_path / "trunk", tmp_path / "steep", "--steps", 7, "--dry-run").ok.err
    remedy = warning.partition("To decay from here, give ")[2].rstrip(".\n").split()
    assert fork(tmp_path / "trunk", tmp_path / "steep", "--steps", 7, *remedy).ok
    assert losses(tmp_path / "steep", "lr")[4:] == pytest.approx([3e-3, 1.65e-3, 3e-4])


def test_a_forks_weights_replace_its_parents_stages(trunk, tmp_path):
    assert fork(f"{trunk}#8", tmp_path, "--weights", "2,1", "--stop-after", 9).ok
    assert [sources_of(tmp_path, step) for step in (8, 9, 14)] == ["aaabbb", "aaaabb", "aaaabb"]


def test_a_fork_that_cannot_be_is_refused_and_leaves_nothing(sets, trunk, tmp_path):
    at, run = f"{trunk}#8", tmp_path / "run"
    assert pack(sets[0].with_suffix(".jsonl"), tmp_path / "other", tokenizer=SENTENCEPIECE).ok
    assert pack(sets[0].with_suffix(".jsonl"), tmp_path / "wider", *CHATML_FLAGS).ok
    for arguments, words in [
        (("--seq-len", 16, "--model", "small"), ("seq_len", "model", "--init-from")),
        ((sets[1], sets[0]), ("in their order",)),
        ((sets[0],), ("weight 0",)),
        (sets, ("Give --weights",)),
        ((*sets[:2], tmp_path / "other", "--weights", "1,1,1"), ("disagree",)),
        ((*sets[:2], tmp_path / "wider", "--weights", "1,1,1"), ("--init-from grows",)),
        (("--steps", 8), ("nothing to train",)),
        (("--stage", "8:1,5"), ("steps that are trained",)),
        (("--skip-steps", "8-9"), ("steps that are trained",)),
    ]:
        fork(at, run, *arguments).refused(*words)
    fork(f"{trunk}#7", run).refused("8, 16")
    fork(tmp_path / "nowhere", run).refused("No run at")
    damaged = shutil.copytree(trunk, tmp_path / "damaged")
    fork(f"{damaged}#8", damaged).refused("no fork")
    flip(damaged / "checkpoints/00000008-optimizer.safetensors", 5000)
    fork(f"{damaged}#8", run).refused("checksum")
    assert not run.exists()


@pytest.mark.slow
def test_a_fork_between_object_stores(sets, s3, tmp_path):
    assert train(sets[0], f"{s3}/trunk", "--steps", 6, "--keep-every", 3).ok
    assert fork(f"{s3}/trunk#3", f"{s3}/branch").ok
    assert record(f"{s3}/branch") == record(f"{s3}/trunk")


def test_init_from_on_the_same_data_warns_and_names_fork(sets, trunk, tmp_path):
    flags = ("--init-from", f"{trunk}#8", "--dry-run")
    assert f"--fork {trunk}#8" in train(sets[1], tmp_path, *flags).ok.err
    assert "--fork" not in train(sets[2], tmp_path, *flags).ok.err


def test_stages_are_those_of_the_loader_and_only_those_to_come_may_change(sets, tmp_path):
    flags = ("--steps", 9, "--weights", "2,1", "--stage", "3:0,1")
    with recorded_targets() as seen:
        assert train(sets[:2], tmp_path, *flags, "--stage", "8:1,1", "--stop-after", 4).ok
        train(sets[:2], tmp_path, *flags, "--stage", "7:1,0").refused("stages", "--reweight")
        train(sets[:2], tmp_path, *flags, "--stage", "4:1,0", "--reweight").refused("trained", "--fork")
        assert train(sets[:2], tmp_path, *flags, "--stage", "7:1,0", "--reweight", "--stop-after", 7).ok
        assert train(sets[:2], tmp_path, *flags, "--stage", "7:3,0").ok
    loader = Loader(sets[:2], 32, 6, weights=[2, 1], stages={2: [0, 1], 6: [1, 0]})
    assert list(seen.values()) == [targets_of(loader, step) for step in range(9)]
    assert [sources_of(tmp_path, step) for step in (2, 3, 6, 7)] == ["aaaabb", "bbbbbb", "bbbbbb", "aaaaaa"]


def test_the_plan_counts_each_datasets_tokens_and_warns_of_many_repeats(sets, tmp_path):
    options = {"output": tmp_path, "seq_len": 32, "batch_size": 6, "steps": 50, "dry_run": True}
    result = tokenmill.train(sets[:2], weights=[1, 1], stage="11:0,1", skip_steps="3-9", **options)
    assert [split.run_tokens for split in result.plan.data] == pytest.approx([30 * 32, 270 * 32], rel=0.03)
    assert [split.epochs * split.tokens for split in result.plan.data] == pytest.approx([30 * 32, 270 * 32], rel=0.03)
    (warning,) = result.warnings
    assert f"repeats {sets[1]}" in warning
    shown = train(sets[:2], tmp_path, "--steps", 50, "--stage", "11:0,1", "--dry-run").ok.out
    assert "from step 11: 0.0%, 100.0%" in shown
    assert "repeats" in shown


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_skip_passes_over_data_and_keeps_the_length(sets, tmp_path, ranks):
    run, flags = tmp_path / "run", ("--steps", 12)
    with recorded_targets() as seen:
        assert train(sets[0], run, *flags, "--stop-after", 3).ok
        train(sets[0], run, *flags, "--skip-steps", "3-5").refused("trained", "--fork")
        assert train(sets[0], run, *flags, "--skip-steps", "4-6", "--skip-steps", "9", "--stop-after", 5).ok
        assert train(sets[0], run, *flags, "--skip-steps", "9-10").ok
    loader = Loader(sets[0], 32, 6)
    assert list(seen.values()) == [targets_of(loader, step) for step in (0, 1, 2, 6, 7, 8, 9, 10, 13, 14, 15, 16)]
    assert train_on(ranks, sets[0], tmp_path / "at-once", *flags, "--skip-steps", "9-10", "--skip-steps", "4-6").ok
    assert losses(tmp_path / "at-once") == pytest.approx(losses(run), rel=1e-4)
    assert train(sets[0], tmp_path / "plain", "--steps", 17, "--stop-after", 1).ok
    assert rows_of(run, 9) == rows_of(tmp_path / "plain", 14)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--stage", "0:1,1"), "900:1,3"),
        (("--stage", "5"), "900:1,3"),
        (("--stage", "5:1"), "for 2 datasets"),
        (("--stage", "5:0,0"), "not all 0"),
        (("--stage", "5:nan,1"), "cannot be"),
        (("--stage", "5:1,1", "--stage", "5:1,2"), "twice"),
        (("--stage", "11:1,1"), "after the run's last step"),
        (("--skip-steps", "5-4"), "500-520"),
        (("--skip-steps", "0-4"), "500-520"),
        (("--skip-steps", "2-4", "--skip-steps", "4-5"), "overlap"),
        (("--skip-steps", "11-12"), "after the run's last step"),
    ],
)
def test_a_stage_or_a_skip_that_cannot_act_is_refused(sets, tmp_path, flags, message):
    train(sets[:2], tmp_path, "--steps", 10, *flags).refused(message)
