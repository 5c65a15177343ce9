"""A run's record: `metrics.jsonl` with each step once, the loss plot, and TensorBoard's events.

A step's cost does not grow with the run. Lines are appended to a local file, and a thread draws the plot and uploads.
An object store cannot append, so before a checkpoint there the lines since the last upload go to a small tail file.
"""

import contextlib
import io
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from formats import storage
from formats.storage.faults import reporting
from runner.train.folder import Run
from runner.train.record.plot import Curves, Points, loss_plot
from runner.train.record.trackers import Line, Trackers
from schemas.errors import StorageError, TokenmillError

LOG, TAIL = "metrics.jsonl", "metrics-tail.jsonl"

_PUBLISH_EVERY = 120.0  # Seconds.
_NUMBERS = ("loss", "val_loss", "tokens_per_second", "seconds", "data_wait", "grad_norm", "mfu")
# The types of what is used of a stored line.
_StoredScore = msgspec.defstruct("_StoredScore", [("url", str), ("loss", float), ("tokens", int, 0)])
_VALIDATION = ("validation", tuple[_StoredScore, ...], ())  # type: ignore[valid-type]
_StoredLine = msgspec.defstruct("_StoredLine", [("step", int), _VALIDATION, *((key, float, 0.0) for key in _NUMBERS)])


def stored_lines(run: Run, last_step: int) -> Iterator[tuple[bytes, Line]]:
    """Yield the lines up to a step, as text and parsed. Where the log and the tail overlap, the tail counts."""
    tail = list(_lines_of(run.read(TAIL), last_step))
    last_of_log = tail[0][1]["step"] - 1 if tail else last_step
    yield from _lines_of(run.read(LOG), last_of_log)
    yield from tail


def _lines_of(stored: bytes | None, last_step: int) -> Iterator[tuple[bytes, Line]]:
    """Yield a file's whole lines up to a step, as text and parsed. Any that no run could have written is left out."""
    for text in io.BytesIO(stored or b""):
        try:
            line = json.loads(text)
            msgspec.convert(line, _StoredLine)
        except (ValueError, RecursionError):
            continue
        if text.endswith(b"\n") and 0 < line["step"] <= last_step:
            yield text, line


class AppendOnlyFile:
    """A local file whose entries wait in memory while the disk is full. Its first `size` bytes are whole entries."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path, self.size = path, size
        self._waiting = bytearray()

    def add(self, entry: bytes) -> None:
        self._waiting += entry
        with contextlib.suppress(StorageError):
            self.flush()

    def flush(self, sync: bool = False) -> None:
        with reporting("write", str(self.path)):
            if self.size == 0:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab") as file:
                file.truncate(self.size)  # An earlier try may have left half an entry.
                file.write(self._waiting)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        self.size += len(self._waiting)
        self._waiting.clear()


class TensorBoardWriter:
    """TensorBoard's events. `SummaryWriter` writes from a thread that a full disk ends, and training with it."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a file of events. TensorBoard forgets what earlier files say from `first_step` on."""
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.file = AppendOnlyFile(folder / name)
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def add(self, step: int, numbers: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": key, "simple_value": numbers[key]} for key in numbers]})

    def finish(self) -> None:
        self.file.flush()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.add(record.getvalue())


class Metrics:
    """`unvalidated` is the line of the step that the run resumes after, where that line has no validation."""

    def __init__(
        self,
        run: Run,
        step: int,
        tensorboard: bool,
        stack: contextlib.ExitStack,
        check_alone: Callable[[], None] = lambda: None,
        trackers: Trackers | None = None,
        parent: Run | None = None,
    ) -> None:
        """Continue the record after `step`. Later lines are dropped: those steps will be trained again.

        `check_alone` raises once another process has taken the run over, whose record must not be overwritten.
        A new fork's record starts as that of its `parent`.
        """
        self._run, self._is_remote, self._check_alone = run, not storage.is_local(run.url), check_alone
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else run.url)
        self._log, self._curves, self._trackers = AppendOnlyFile(self._folder / LOG), Curves(), trackers or Trackers()
        self.unvalidated: Line | None = None
        self._uploaded = self._last_line_start = 0
        self._load_history(parent or run, step)
        events = self._folder / "tensorboard"
        self._board = (
            self._trackers.start("TensorBoard", lambda: TensorBoardWriter(events, step + 1)) if tensorboard else None
        )
        self._publisher = stack.enter_context(storage.RequestThreads(1, ahead=True))
        self._publishing: Future[float] | None = None
        self._due_at, self._rest_until = time.monotonic() + _PUBLISH_EVERY, 0.0

    def add(self, line: Line) -> None:
        """Record a step. A full disk or a failing store does not stop training: the lines wait."""
        self._log.add(_encoded(line))
        self._plot_and_track(line["step"], line)
        self._publish_if_due()

    def add_validation(self, scores: Line) -> None:
        """Complete the line `unvalidated`, before any other is added."""
        assert self.unvalidated
        self._log.size = self._uploaded = self._last_line_start
        self._log.add(_encoded(self.unvalidated | scores))
        self._plot_and_track(self.unvalidated["step"], scores)

    def make_durable(self) -> None:
        """Store every line so far. A checkpoint is committed only after this."""
        self._log.flush(sync=True)
        self._due_at = 0.0  # The next step starts to publish.
        if self._is_remote:
            storage.write(self._run.file(TAIL), storage.read(str(self._log.path), self._uploaded))

    def finish(self) -> None:
        """Bring the run's folder up to date, after the last step."""
        self._publisher.shutdown()
        self._trackers.finish()
        self._log.flush(sync=True)
        self._publish(self._log.size, self._curves.points())
        if self._is_remote:
            storage.delete(self._run.file(TAIL))

    def _load_history(self, source: Run, step: int) -> None:
        last: Line = {}
        with storage.writer(str(self._log.path)) as file:
            for text, last in stored_lines(source, step) if step else ():
                self._last_line_start = self._log.size
                self._log.size += file.write(text)
                self._curves.add(last["step"], last)
        if last.get("step") == step and "val_loss" not in last:
            self.unvalidated = last
        if self._is_remote:  # From here on the store has no line of an earlier try but those that were kept.
            self._upload(self._log.path, self._log.size)
            self._uploaded = self._log.size
            storage.delete(self._run.file(TAIL))

    def _plot_and_track(self, step: int, values: Line) -> None:
        self._curves.add(step, values)
        self._trackers.add(step, values)

    def _publish_if_due(self) -> None:
        if self._publishing and self._publishing.done():
            self._rest_until, self._publishing = self._publishing.result(), None
        now = time.monotonic()
        if self._publishing is None and now >= max(self._due_at, self._rest_until):
            self._due_at = now + _PUBLISH_EVERY
            self._publishing = self._publisher.submit(self._publish_quietly, self._log.size, self._curves.points())

    def _publish_quietly(self, size: int, points: Points) -> float:
        """Try to publish, and return until when to rest, so that publishing takes a tenth of the time at most."""
        started = time.monotonic()
        with contextlib.suppress(TokenmillError):
            self._publish(size, points)
        return started + 10 * (time.monotonic() - started)

    def _publish(self, size: int, points: Points) -> None:
        """Write the plot, and for a remote run upload the log's first `size` bytes and TensorBoard's events."""
        if self._is_remote:
            self._check_alone()
            self._upload(self._log.path, size)
            self._uploaded = size
            if self._board and self._board.file.size:
                self._upload(self._board.file.path, self._board.file.size)
        storage.write(self._run.file("loss.svg"), loss_plot(points).encode())

    def _upload(self, path: Path, size: int) -> None:
        """Upload the first `size` bytes of a file that may be growing."""
        with storage.writer(self._run.file(str(path.relative_to(self._folder)))) as copy:
            storage.copy_to(str(path), copy)
            copy.truncate(size)


def _encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"
