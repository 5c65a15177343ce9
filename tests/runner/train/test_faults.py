"""A run that meets bad data, a full disk or a silent store keeps all that it has learned."""

import os
import shutil
import signal
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tokenmill
from formats import storage
from formats.dataset import Snapshot
from runner.train import checkpoints
from runner.train.folder import Run
from tests.support.commands import losses, metrics, pack, wait_for
from tests.support.faulty_model import MODEL
from tests.support.files import flip, put, stories
from tests.support.runs import same_bits, saved_steps, slow, start_training, train, train_forked

FLAGS = ("--model", MODEL, "--steps", 40)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    source = put(folder / "a.jsonl", stories(130))
    assert pack(source, folder / "data", "--val-fraction", 0.05, "--shard-size", "2kB").ok
    return folder / "data"


@pytest.fixture
def data(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "data")


def first_unreadable_step(data):
    loader = tokenmill.Loader(data, 32, 6, shuffle_window=1)
    for step in range(len(loader)):
        try:
            loader[step]
        except tokenmill.TokenmillError:
            return step + 1
    raise AssertionError("every step is readable")


def shard_files(data, split):
    snapshot = Snapshot.open(data)
    table = snapshot.shards(split)
    return [data / "shards" / f"{table.name(index)}.tok" for index in range(len(table))]


@pytest.mark.parametrize(("ranks", "save_every"), [(1, 0), slow(1, 1), slow(3, 0)])
def test_a_damaged_shard_ends_the_run_after_a_save_of_the_last_good_step(packed, data, tmp_path, ranks, save_every):
    flags, run = (*FLAGS, "--shuffle-window", 1, "--save-every", save_every, "--nproc", ranks), tmp_path / "run"
    launch = train if ranks == 1 else train_forked
    for shard in shard_files(data, "train"):
        flip(shard, 4100)
        if 5 < (bad_step := first_unreadable_step(data)) < 35:
            break
        flip(shard, 4100)
    for _ in range(2):
        launch(data, run, *flags).refused(shard, f"saved at step {bad_step - 1}")
        assert saved_steps(run)[-1] == len(metrics(run)) == bad_step - 1
    flip(shard, 4100)
    assert launch(data, run, *flags).ok
    assert launch(packed, tmp_path / "unbroken", *flags).ok
    assert same_bits(run, tmp_path / "unbroken")


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_damaged_validation_shard_ends_the_run_after_a_save(data, tmp_path, ranks):
    flags, run = (*FLAGS, "--eval-every", 10, "--nproc", ranks), tmp_path / "run"
    flip(shard := shard_files(data, "val")[0], 4100)
    (train if ranks == 1 else train_forked)(data, run, *flags).refused(shard, "saved at step 10")
    assert (saved_steps(run), losses(run, "val_loss")) == ([10], [])
    flip(shard, 4100)
    assert train(data, run, *flags[:-2]).ok
    assert len(losses(run, "val_loss")) >= 4
    assert "val_loss" in metrics(run)[9]


@pytest.mark.parametrize("fault", ["cut shards", slow("overwrite shards")])
def test_shards_that_change_in_use_are_never_trained_on(story_data, tmp_path, fault):
    data, run = shutil.copytree(story_data, tmp_path / "data"), tmp_path / "run"
    flags = (*FLAGS, "--eval-tokens", 32)
    train_forked(data, run, *flags, env={"FAULT": fault, "FAULT_DATA": str(data)}).refused(data / "shards", "damaged")
    assert 20 <= saved_steps(run)[-1] < 30
    shutil.copytree(story_data, data, dirs_exist_ok=True)
    assert train(data, run, *flags).ok
    assert train(data, tmp_path / "unbroken", *flags).ok
    assert same_bits(run, tmp_path / "unbroken")


def test_training_outlasts_a_disk_that_is_full_under_its_log_and_its_events(data, tmp_path):
    run = tmp_path / "run"
    result = train_forked(data, run, *FLAGS, "--save-every", 5, "--tensorboard", env={"FAULT": "full disk"})
    assert "Finished 40 steps" in result.ok.out
    assert [line["step"] for line in metrics(run)] == list(range(1, 41))
    shown = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in shown] == pytest.approx(losses(run))


def test_tensorboard_shows_each_step_once_after_a_resume_from_an_earlier_checkpoint(data, tmp_path):
    run, flags = tmp_path / "run", (*FLAGS, "--save-every", 5, "--tensorboard")
    assert train(data, run, *flags, "--stop-after", 10).ok
    (run / "checkpoints/00000010-model.safetensors").unlink()
    assert train(data, run, *flags, "--stop-after", 12).ok
    shown = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in shown] == list(range(1, 13))


@pytest.mark.slow
def test_sigterm_saves_a_run_that_waits_for_a_shard(packed, web, tmp_path):
    shutil.copytree(packed, web.folder)
    served, stalled = set(), []

    def stall_later_shards(method, path):
        if path.endswith(".tok") and len(served) < 6:
            served.add(path)
        if path.endswith(".tok") and path not in served:
            stalled.append(time.monotonic())
            return "stall"
        return None

    web.fault, run = stall_later_shards, tmp_path / "run"
    flags = (*FLAGS, "--shuffle-window", 1, "--cache-dir", tmp_path / "cache")
    # With a timeout longer than the test waits, only the signal can end the run.
    process = start_training(web.url, run, *flags, env={"TOKENMILL_STORE_TIMEOUT": "600"})
    wait_for(lambda: stalled and time.monotonic() > stalled[0] + 6)
    process.send_signal(signal.SIGTERM)
    result = process.finish()
    assert (result.code, "Still waiting to read" in result.err) == (143, True)
    assert saved_steps(run) == [len(metrics(run))]


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_own_store_is_silent(packed, s3, s3_server):
    url = f"{s3}/run"
    flags = ("--model", MODEL, "--epochs", 999, "--save-every", 20, "--keep-last", 99)
    process = start_training(packed, url, *flags, env={"TOKENMILL_STORE_TIMEOUT": "4"})
    wait_for(lambda: storage.stat(f"{url}/checkpoints/00000040-model.safetensors"))
    s3_server.fault = lambda method, path: "stall"
    os.kill(process.pid, signal.SIGTERM)
    process.finish().refused(url, "run the same command again")
    s3_server.fault = lambda method, path: None
    saved = Run(url).state().checkpoints[-1].step
    assert f"Resuming from step {saved}" in train(packed, url, *flags, "--stop-after", saved + 1).ok.err


def test_training_goes_on_while_a_checkpoint_is_written_and_the_checkpoint_is_of_its_step(data, tmp_path, monkeypatch):
    run, write = tmp_path / "run", checkpoints.write_tensors

    def after_three_more_steps(url, tensors):
        if "00000005" in url:
            wait_for(lambda: (run / "metrics.jsonl").read_bytes().count(b"\n") >= 8)
        return write(url, tensors)

    assert train(data, tmp_path / "plain", *FLAGS, "--stop-after", 5).ok
    monkeypatch.setattr(checkpoints, "write_tensors", after_three_more_steps)
    assert train(data, run, *FLAGS, "--save-every", 5, "--stop-after", 10).ok
    assert saved_steps(run) == [5, 10]
    for path in tmp_path.glob("plain/checkpoints/*"):
        assert path.read_bytes() == (run / "checkpoints" / path.name).read_bytes()
