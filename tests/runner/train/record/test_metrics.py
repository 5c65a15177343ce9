"""A run's record: whole after any kill, and at a cost to the step that does not grow."""

import contextlib
import json
import random
import threading

import numpy as np
import pytest

from formats import storage
from runner.train.folder import Run
from runner.train.record import metrics
from runner.train.record.metrics import Metrics
from runner.train.record.plot import Curves
from tests.support.commands import metrics as stored
from tests.support.commands import wait_for
from tests.support.runs import slow


@pytest.mark.parametrize("count", [1, 1000, 1001, 4000, 9999])
def test_a_curve_is_the_means_of_at_most_a_thousand_equal_stretches(count):
    series = np.column_stack([np.arange(1, count + 1), np.random.default_rng(0).random(count)])
    curves = Curves()
    for step, loss in series:
        curves.add(step, {"loss": loss})
    stretch = next(2**power for power in range(9) if count <= 1000 * 2**power)
    expected = [series[start : start + stretch].mean(0) for start in range(0, count, stretch)]
    assert curves.points().keys() == {"loss"}
    np.testing.assert_allclose(curves.points()["loss"], expected)


def test_steps_and_checkpoints_neither_read_the_record_again_nor_wait_for_its_upload(s3, s3_server, monkeypatch):
    monkeypatch.setattr(metrics, "_PUBLISH_EVERY", 0)
    lines = [{"step": step, "loss": 1 / step} for step in range(1, 20_011)]
    storage.write(f"{s3}/metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines[:20_000]).encode())
    stalled, released = threading.Event(), threading.Event()

    def stall(method, path):
        if path.endswith("/metrics.jsonl"):
            stalled.set()
            released.wait(60)

    with contextlib.ExitStack() as stack:
        record = Metrics(Run(s3), 20_000, True, stack)
        stack.callback(released.set)
        monkeypatch.setattr(metrics, "stored_lines", None)
        s3_server.fault = stall
        s3_server.requests.clear()
        record.add(lines[20_000])
        assert stalled.wait(60)
        for line in lines[20_001:]:
            record.add(line)
        record.make_durable()
        sent = [(path.rpartition("/")[2], int(headers["Content-Length"])) for _, path, headers in s3_server.requests]
        assert [name for name, _ in sent] == ["metrics.jsonl", "metrics-tail.jsonl"]
        assert sent[1][1] < 1000 < 500_000 < sent[0][1]
        released.set()
        wait_for(lambda: storage.stat(f"{s3}/loss.svg"))
        record.finish()
    assert stored(s3) == lines
    names = sorted(file.url.removeprefix(f"{s3}/").partition("/")[0] for file in storage.walk(s3))
    assert names == ["loss.svg", "metrics.jsonl", "tensorboard"]


def test_the_log_and_the_plot_follow_a_checkpoint(s3):
    lines = [{"step": step, "loss": 1 / step} for step in (1, 2)]
    with contextlib.ExitStack() as stack:
        record = Metrics(Run(s3), 0, False, stack)
        record.add(lines[0])
        record.make_durable()
        record.add(lines[1])
        wait_for(lambda: storage.stat(f"{s3}/loss.svg"))
        assert stored(s3) == lines


@pytest.mark.parametrize("store", ["tmp_path", slow("s3")])
def test_after_kills_at_random_each_step_has_the_line_of_the_try_that_was_saved(store, request, monkeypatch):
    url, rng, saved = str(request.getfixturevalue(store)), random.Random(0), []
    for attempt in range(25):
        monkeypatch.setattr(metrics, "_PUBLISH_EVERY", rng.choice([0, 120]))
        with contextlib.ExitStack() as stack:
            record, lines = Metrics(Run(url), len(saved), False, stack), list(saved)
            assert stored(url) == saved
            if record.unvalidated and rng.random() < 0.5:
                record.add_validation({"val_loss": attempt})
                record.make_durable()
                lines[-1] = saved[-1] = saved[-1] | {"val_loss": attempt}
            for _ in range(rng.randrange(8)):
                lines.append({"step": len(lines) + 1, "loss": attempt})
                record.add(lines[-1])
                if rng.random() < 0.4:
                    record.make_durable()
                    if rng.random() < 0.7:  # Otherwise the checkpoint itself is lost.
                        saved = list(lines)
    assert len(saved) > 20
