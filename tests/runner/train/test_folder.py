"""No damage to a run's folder, and no second job in it, costs a checkpoint or passes unnoticed."""

import gc
import json
import os
import random
import shutil
import stat

import pytest

import tokenmill
from formats import storage
from runner.train import training
from runner.train.folder import Run, decode_state
from schemas.reporter import Reporter
from tests.support.commands import losses, metrics, runner
from tests.support.faulty_model import MODEL
from tests.support.files import flip, put
from tests.support.runs import same_bits, saved_steps, slow, train, train_forked

FLAGS = ("--model", MODEL, "--steps", 8, "--save-every", 2, "--keep-last", 2, "--eval-tokens", 32)
KEYWORDS = {"model": MODEL, "steps": 8, "save_every": 2, "keep_last": 2, "eval_tokens": 32}
KEYWORDS |= {"seq_len": 32, "batch_size": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def runs(story_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    assert train(story_data, folder / "unbroken", *FLAGS).ok
    assert train(story_data, folder / "stopped", *FLAGS, "--stop-after", 4).ok
    return folder


@pytest.fixture
def run(runs, tmp_path):
    """A run with the checkpoints of steps 2 and 4."""
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def checkpoint_files(run):
    return {path.name: path.read_bytes() for path in run.glob("checkpoints/*")}


def as_version_1(run):
    document = json.loads((run / "run.json").read_text()) | {"version": 1, "extension": None}
    del document["checksum"]
    (run / "run.json").write_text(json.dumps(document, indent=2))
    (run / "run-copy.json").unlink()


def test_no_flipped_bit_of_run_json_loads_as_another_state(run):
    data = (run / "run.json").read_bytes()
    state, refused = decode_state(data, ""), 0
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            loaded = decode_state(bytes(flipped), "")
        except ValueError:
            refused += 1
        else:
            assert loaded == state  # As when 1e-05 becomes 1E-05.
    assert refused > 0.99 * 8 * len(data)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_train_mends_run_json_from_its_copy_and_other_commands_name_it(story_data, runs, run, fault):
    path = run / "run.json"
    if fault == "missing":
        path.unlink()
    else:
        path.write_text(path.read_text().replace('"step": 4', '"step": 5'))
    runner("sample", run).refused(f"{path} is {fault}", "run-copy.json")
    runner("sample", f"{run}#2").refused(f"{path} is {fault}")
    said = train(story_data, run, *FLAGS).ok.err
    assert f"{path} is {fault}" in said
    assert "Resuming from step 4" in said
    assert same_bits(run, runs / "unbroken")


@pytest.mark.parametrize("fault", ["missing", "damaged", "of version 1, with a damaged key"])
def test_with_no_copy_train_refuses_and_deletes_nothing(story_data, run, fault):
    before, path = checkpoint_files(run), run / "run.json"
    as_version_1(run)
    if fault == "missing":
        path.unlink()
    elif fault == "damaged":
        flip(path, 0)
    else:
        path.write_text(path.read_text().replace('"checkpoints"', '"checkpointr"'))
    for _ in range(2):
        train(story_data, run, *FLAGS).refused(path, "Restore", "another")
    assert checkpoint_files(run) == before


def test_checkpoints_that_the_run_does_not_list_are_neither_deleted_nor_overwritten(story_data, runs, run):
    earlier = put(run / "checkpoints/00000001-model.safetensors", b"kept by hand")
    later = put(run / "checkpoints/00000006-model.safetensors", b"of another run")
    train(story_data, run, *FLAGS).refused(later, "move those files away")
    assert later.read_bytes() == b"of another run"
    later.unlink()
    assert train(story_data, run, *FLAGS).ok
    assert checkpoint_files(run) == checkpoint_files(runs / "unbroken") | {earlier.name: b"kept by hand"}


def test_a_killed_save_that_lost_its_marker_is_refused_by_the_markers_name(story_data, runs, run):
    left = put(run / "checkpoints/00000006-model.safetensors", b"its optimizer never came")
    marker = run / "checkpoints/00000006.unlisted"
    train(story_data, run, *FLAGS).refused(left, marker, "empty file")
    marker.touch()
    assert train(story_data, run, *FLAGS).ok
    assert checkpoint_files(run) == checkpoint_files(runs / "unbroken")


def test_a_run_of_version_1_that_was_killed_in_a_save_resumes(story_data, runs, run):
    as_version_1(run)
    put(run / "checkpoints/00000005-model.safetensors", b"its optimizer never came")
    assert train(story_data, run, *FLAGS).ok
    assert checkpoint_files(run) == checkpoint_files(runs / "unbroken")
    assert json.loads((run / "run.json").read_text())["version"] == 4


def test_a_run_whose_checkpoints_and_run_json_were_cleared_away_starts_again(story_data, run):
    shutil.rmtree(run / "checkpoints")
    (run / "run.json").unlink()
    assert "Resuming" not in train(story_data, run, *FLAGS, "--seed", 1).ok.err
    assert saved_steps(run) == [6, 8]


def test_damage_to_the_runs_tokenizer_or_to_all_its_checkpoints_has_a_remedy_that_fits(story_data, runs, run):
    flip(tokenizer := next(run.glob("tokenizers/*/tokenizer.json")), 100)
    runner("sample", run).refused(tokenizer, "the run's dataset")
    assert "Taking it from" in train(story_data, run, *FLAGS).ok.err
    assert runner("sample", run).ok.out == runner("sample", runs / "unbroken").ok.out
    for path in run.glob("checkpoints/*-model*"):
        flip(path, -1)
    train(story_data, run, *FLAGS).refused("00000006-model", "no other whole checkpoint", "another --output")


def test_a_run_is_locked_before_it_is_planned(story_data, runs, run, monkeypatch):
    plan, others = training.make_plan, []

    def plan_and_let_another_try(*arguments):
        planned = plan(*arguments)
        others.append(train_forked(story_data, run, *FLAGS))
        return planned

    monkeypatch.setattr(training, "make_plan", plan_and_let_another_try)
    assert train(story_data, run, *FLAGS).ok
    others[0].refused("Another process is training")
    assert same_bits(run, runs / "unbroken")


def test_a_run_that_cannot_start_leaves_no_folder(tmp_path):
    train(tmp_path / "no-data", tmp_path / "new/run").refused("no-data")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("store", "moment"), [("s3", "step"), slow("s3", "plan"), slow("gcs", "step"), slow("gcs", "plan")]
)
def test_on_an_object_store_the_writer_that_was_overtaken_stops(story_data, runs, store, moment, request):
    url = f"{request.getfixturevalue(store)}/run"

    def overtake(_):
        if not storage.stat(f"{url}/checkpoints/00000008-model.safetensors"):
            assert train(story_data, url, *FLAGS).ok

    reporter = Reporter()
    setattr(reporter, moment, overtake)
    with pytest.raises(tokenmill.TokenmillError, match=r"Another process has written .*/run\.json"):
        tokenmill.train(story_data, output=url, reporter=reporter, **KEYWORDS)
    assert Run(url).state().checkpoints == Run(str(runs / "unbroken")).state().checkpoints
    assert len(storage.walk(f"{url}/checkpoints")) == 4
    assert losses(url) == losses(runs / "unbroken")


def test_a_checkpoints_name_is_refused_as_an_output(story_data, run, trained, tmp_path):
    train(story_data, f"{run}#2", *FLAGS).refused("names a checkpoint", "--fork")
    runner("export", trained, "--output", f"{run}#2/").refused("names a checkpoint")
    assert list(tmp_path.iterdir()) == [run]
    assert train(story_data, tmp_path / "try#1", *FLAGS, "--stop-after", 1).ok  # There is no run called "try".


def test_checkpoints_and_exports_follow_the_umask(story_data, trained, tmp_path):
    before = os.umask(0o002)
    try:
        assert train(story_data, tmp_path / "run", *FLAGS, "--stop-after", 1).ok
        assert runner("export", trained, "--output", tmp_path / "model").ok
    finally:
        os.umask(before)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {0o664}


def test_an_export_over_another_model_leaves_none_of_its_files(trained, tmp_path):
    assert runner("export", trained, "--output", tmp_path / "clean").ok
    of_model = ["config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json", "added_tokens.json"]
    for name in [*of_model, "README.md"]:
        put(tmp_path / "used" / name, b"{}")
    assert runner("export", trained, "--output", tmp_path / "used", "--overwrite").ok
    assert set(os.listdir(tmp_path / "used")) == {*os.listdir(tmp_path / "clean"), "README.md"}


def test_a_runs_name_need_not_be_utf8(story_data, tmp_path):
    run, flags = tmp_path / os.fsdecode(b"caf\xe9"), ("--steps", 2, "--eval-tokens", 32, "--tensorboard")
    assert train(story_data, run, *flags, "--stop-after", 1).ok
    assert "Resuming from step 1" in train_forked(story_data, run, *flags, "--nproc", 2).ok.err
    assert runner("export", run, "--output", run / "model").ok
    assert runner("sample", run / "model").ok.out == runner("sample", run).ok.out


def test_lines_of_metrics_that_no_run_wrote_are_left_out(story_data, runs, run):
    gc.collect()  # At the recursion limit, a collection could not run the finalizers of what earlier tests left.
    wrong = ['{"step": "3"}', '{"step": 2, "loss": "low"}', '{"step": 1, "loss": null}', "[1]", '[["step", 1]]', "7"]
    lines = [*(run / "metrics.jsonl").read_text().splitlines(), *wrong, "[" * 100_000]
    for line in wrong:
        lines.insert(random.Random(line).randrange(4), line)
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    assert train(story_data, run, *FLAGS).ok
    assert [line["step"] for line in metrics(run)] == list(range(1, 9))
    assert losses(run) == losses(runs / "unbroken")
