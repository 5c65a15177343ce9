"""TensorBoard and Weights & Biases get a run's numbers, and nothing that they do stops it."""

import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.commands import metrics
from tests.support.files import put
from tests.support.runs import slow, train, train_forked

FLAGS = ("--steps", 6, "--eval-every", 3, "--eval-tokens", 64)
_BLOCK, _HEADER = 32768, 7  # The client's file is a LevelDB log, after a header of the size of an entry's.


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_DIR", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "client"))


def records_of(path):
    data, place, parts = path.read_bytes(), _HEADER, b""
    while place + _HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + _HEADER :][:size]
        place += _HEADER + size
        if -place % _BLOCK < _HEADER:
            place += -place % _BLOCK
        if kind in (1, 4):  # A whole record, or one's last part.
            yield Record.FromString(parts)
            parts = b""


def numbers_of(record):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_both_get_each_datasets_validation_loss_and_a_resume_goes_on_in_the_same_run(story_data, pair_data, tmp_path):
    run, flags = tmp_path / "run", (*FLAGS, "--tensorboard", "--wandb", "otters")
    assert "warning" not in train([story_data, pair_data], run, *flags, "--stop-after", 4).ok.err
    assert "warning" not in train_forked([story_data, pair_data], run, *flags, ranks=2).ok.err
    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in records_of(path)]
    identity = ("otters", json.loads((run / "run.json").read_text())["wandb_id"])
    assert [(record.run.project, record.run.run_id) for record in records if record.HasField("run")] == [identity] * 2

    logged = [numbers_of(record) for record in records if record.HasField("history")]
    assert [(line["step"], line["loss"]) for line in logged] == [(line["step"], line["loss"]) for line in metrics(run)]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for number, url in enumerate([story_data, pair_data]):
        expected = {line["step"]: line["validation"][number]["loss"] for line in metrics(run) if "validation" in line}
        tag = f"val_loss/{url.name}"
        assert list(expected) == [3, 6]
        assert {line["step"]: line[tag] for line in logged if tag in line} == expected
        assert {event.step: event.value for event in board.Scalars(tag)} == pytest.approx(expected)

    assert train([story_data, pair_data], tmp_path / "branch", "--fork", f"{run}#4", "--stop-after", 5).ok
    assert json.loads((tmp_path / "branch/run.json").read_text())["wandb_id"] is None


def test_the_steps_before_a_divergence_are_logged(story_data, tmp_path):
    train(story_data, tmp_path, *FLAGS, "--lr", 1e30, "--wandb", "otters").refused("the run stops")
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert sum(record.HasField("history") for record in records_of(path)) == len(metrics(tmp_path)) > 0


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        ("def init(**settings): raise PermissionError('no such key')", "no such key"),
        ("import os; os._exit(3)", "status 3"),
        slow("import time; time.sleep(600)", "did not finish"),
    ],
)
def test_a_client_that_fails_dies_or_hangs_costs_a_warning(story_data, tmp_path, monkeypatch, client, cause):
    monkeypatch.syspath_prepend(put(tmp_path / "stand-in/wandb.py", client.encode()).parent)
    if cause == "did not finish":
        monkeypatch.setattr("runner.train.record.trackers._SECONDS_TO_FINISH", 0.2)
    result = train(story_data, tmp_path / "run", *FLAGS, "--wandb", "otters").ok
    assert "Finished 6 steps" in result.out
    assert (result.err.count("Weights & Biases lacks"), cause in result.err) == (1, True)


def test_tensorboard_that_cannot_write_costs_a_warning(story_data, tmp_path):
    put(tmp_path / "tensorboard", b"a file is in its way")
    assert "TensorBoard lacks" in train(story_data, tmp_path, *FLAGS, "--tensorboard").ok.err
    assert len(metrics(tmp_path)) == 6
