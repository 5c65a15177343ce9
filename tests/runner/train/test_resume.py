"""Every promise about resuming, with real processes."""

import shutil
import signal

import pytest

from formats import storage
from tests.support.commands import losses, metrics, pack, runner, wait_for
from tests.support.files import flip, put, stories
from tests.support.runs import TINY, record, same_bits, saved_steps, slow, start_training, train, train_forked


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """An epoch of it has 15 steps."""
    folder = tmp_path_factory.mktemp("resume")
    assert pack(put(folder / "a.jsonl", stories(45)), folder / "data", "--val-fraction", 0.1, "--shard-size", "2kB").ok
    return folder / "data"


def steps_done(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


@pytest.mark.slow
def test_stopped_three_times_three_ranks_end_with_the_bits_of_an_unbroken_run(data, tmp_path):
    """Three, since a sum of two is the same in any order."""
    flags = ("--steps", 70, "--save-every", 10, "--objective", "prefix", "--shard-optimizer", *TINY)
    run = tmp_path / "run"
    assert train_forked(data, tmp_path / "unbroken", *flags, ranks=3).ok
    assert "Saved step 4 of 70" in train_forked(data, run, *flags, "--stop-after", 4, ranks=3).ok.out

    launcher = start_training(data, run, *flags, "--nproc", 3)
    wait_for(lambda: steps_done(run) > 20)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.finish().code == 143
    assert 20 < steps_done(run) == saved_steps(run)[-1] < 50

    ranks = start_training(data, run, *flags, ranks=3, hold="00000060-model")
    wait_for(lambda: steps_done(run) > 52)
    ranks.kill()
    assert saved_steps(run)[-1] == 50

    assert train_forked(data, run, *flags, ranks=3).ok
    assert same_bits(run, tmp_path / "unbroken")
    assert record(run) == record(tmp_path / "unbroken")
    assert min(line["step"] for line in metrics(run) if "val_loss" in line) < 20  # That was an epoch's end.


@pytest.mark.slow
def test_another_world_size_and_micro_batch_see_the_same_batches(data, tmp_path):
    assert train(data, tmp_path / "unbroken", "--steps", 20).ok
    assert train(data, tmp_path / "run", "--steps", 20, "--stop-after", 6).ok
    other_machine = ("--micro-batch-size", 2, "--shard-optimizer")
    assert train_forked(data, tmp_path / "run", "--steps", 20, "--stop-after", 17, *other_machine, ranks=2).ok
    assert train(data, tmp_path / "run", "--steps", 20, "--save-every", 1, "--eval-every", 1).ok
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)


def test_a_kill_or_a_full_disk_during_a_save_costs_only_that_checkpoint(data, tmp_path):
    flags, run = ("--steps", 14, "--save-every", 2, "--keep-last", 2, "--keep-every", 5), tmp_path / "run"
    assert train(data, tmp_path / "unbroken", *flags).ok
    assert train(data, run, *flags, "--stop-after", 3).ok
    full = train_forked(data, run, *flags, "--stop-after", 6, file_limit=200_000)
    full.refused("The checkpoint of step 4 is lost, and training goes on", "error: Cannot write")
    assert (saved_steps(run), len(list(run.glob("checkpoints/*")))) == ([2, 3], 4)

    saving = start_training(data, run, *flags, hold="00000006-optimizer")
    wait_for(saving.is_held)
    saving.kill()
    assert (saved_steps(run), (run / "checkpoints/00000006-model.safetensors").exists()) == ([4, 5], True)
    assert train(data, run, *flags).ok
    assert same_bits(run, tmp_path / "unbroken")
    assert record(run) == record(tmp_path / "unbroken")
    assert (saved_steps(run), len(list(run.glob("checkpoints/*")))) == ([5, 10, 12, 14], 8)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_also_for_a_model_with_dropout(data, tmp_path):
    flags, run = ("--steps", 6, "--save-every", 2, "--model", "examples.own_model:build"), tmp_path / "run"
    assert train(data, tmp_path / "unbroken", *flags).ok
    assert train(data, run, *flags, "--stop-after", 4).ok
    flip(run / "checkpoints/00000004-optimizer.safetensors", -1)
    assert "Resuming from step 2" in train_forked(data, run, *flags).ok.err
    assert same_bits(run, tmp_path / "unbroken")
    assert "Finished 6 steps" in train(data, run, *flags).ok.out
    assert record(run) == record(tmp_path / "unbroken")


@pytest.mark.parametrize("store", ["s3", slow("gcs")])
def test_a_run_on_an_object_store(data, tmp_path, store, request):
    url, flags = f"{request.getfixturevalue(store)}/run", ("--steps", 5, "--save-every", 2, "--keep-last", 1)
    assert train(data, tmp_path, *flags).ok
    assert train(data, url, *flags, "--stop-after", 3).ok
    assert train_forked(data, url, *flags).ok
    assert losses(url) == losses(tmp_path)
    assert len(storage.walk(f"{url}/checkpoints")) == 2
    assert runner("sample", url).ok.out == runner("sample", tmp_path).ok.out


def test_an_append_does_not_disturb_a_run_and_other_changes_are_refused(data, tmp_path):
    copy, run = shutil.copytree(data.parent, tmp_path / "copy") / "data", tmp_path / "run"
    assert train(copy, tmp_path / "unbroken").ok
    assert train(copy, run, "--stop-after", 3).ok
    put(copy.parent / "b.jsonl", stories(99))
    appended = pack(copy.parent, copy, "--val-fraction", 0.1, "--shard-size", "2kB").json["id"]
    table = [
        line.split() for line in train(copy, run, "--lr", 0.5, "--seed", 1).refused("saved", "current").err.splitlines()
    ]
    assert table[2:4] == [["seed", "0", "1"], ["lr", "0.003", "0.5"]]
    train(f"{copy}#{appended}", run).refused(appended)
    train(copy, run, "--epochs", 2).refused("--extend")
    train(copy, run, "--steps", 5, "--extend").refused("steps")
    assert train_forked(copy, run).ok
    assert same_bits(run, tmp_path / "unbroken")


def test_extend_keeps_the_optimizer_and_the_place_in_the_data(data, tmp_path):
    wsd = ("--schedule", "wsd", "--warmup", 3)
    assert train(data, tmp_path / "long", *wsd, "--steps", 20).ok
    assert train(data, tmp_path / "run", *wsd, "--steps", 10, "--stop-after", 7).ok
    assert train_forked(data, tmp_path / "run", *wsd, "--steps", 20, "--extend").ok
    assert same_bits(tmp_path / "run", tmp_path / "long")

    assert train(data, tmp_path / "cosine", "--warmup", 3, "--steps", 8).ok
    assert train(data, tmp_path / "cosine", "--warmup", 3, "--steps", 20, "--extend").ok
    rates = losses(tmp_path / "cosine", "lr")
    assert rates[7] == rates[19] == pytest.approx(3e-4)
    assert rates[7] < rates[8] < rates[9] < rates[10] > rates[11]
    assert losses(tmp_path / "cosine", "tokens") == losses(tmp_path / "long", "tokens")


def test_weights_change_only_on_the_flag_and_no_row_repeats(story_data, pair_data, tmp_path):
    sources, flags = [story_data, pair_data], ("--steps", 6, "--eval-tokens", 64)
    assert train(sources, tmp_path, *flags, "--weights", "2,1", "--stop-after", 3).ok
    before = runner("batch", tmp_path, "--step", 3).ok.out
    train(sources, tmp_path, *flags, "--weights", "1,2").refused("--reweight")
    assert train_forked(sources, tmp_path, *flags, "--weights", "1,2", "--reweight").ok
    shown = [runner("batch", tmp_path, "--step", step).ok.out for step in range(1, 7)]
    assert shown[2] == before
    assert [text.count(str(pair_data)) for text in shown] == [2, 2, 2, 4, 4, 4]
    assert len({row.partition("\n")[2].strip() for text in shown for row in text.split("\nrow ")[1:]}) == 36


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(data, tmp_path):
    train_forked(data, tmp_path, "--lr", "1e36", "--weight-decay", "1e9", "--save-every", 1).refused(
        "not saved", "runner batch"
    )
    assert saved_steps(tmp_path) == []


def test_a_second_job_on_a_run_is_refused_and_ctrl_c_saves(data, tmp_path):
    process = start_training(data, tmp_path, "--epochs", 999)
    wait_for(lambda: steps_done(tmp_path))
    train(data, tmp_path, "--epochs", 999).refused("Another process")
    process.send_signal(signal.SIGINT)
    assert process.finish().refused().code == 130
    assert saved_steps(tmp_path)[-1] == steps_done(tmp_path)
