"""A run's record: `metrics.jsonl` with each step once, the loss plot, and TensorBoard events if asked for.

No step pays for the length of the run. Lines are appended to a local file, and a thread draws the plot and uploads.
An object store cannot append, so a checkpoint there is preceded by a small tail: the lines since the last upload.
"""

import contextlib
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from formats import storage
from formats.storage.faults import reporting
from runner.train.folder import Run
from runner.train.plot import Curves, Points, loss_plot
from schemas.errors import NotFoundError, StorageError, require_extra

Line = dict[str, Any]

_LOG, _TAIL = "metrics.jsonl", "metrics-tail.jsonl"
_PUBLISH_EVERY = 120.0  # Seconds.


class Metrics:
    """`unvalidated` is the line of the step that the run resumes after, where that line has no validation."""

    def __init__(self, run: Run, step: int, tensorboard: bool, stack: contextlib.ExitStack) -> None:
        """Take up the record after `step`. Later lines are dropped: those steps will be trained again."""
        self._run, self._is_remote = run, not storage.is_local(run.url)
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else run.url)
        self._path, self._curves, self._board = self._folder / _LOG, Curves(), None
        self.unvalidated: Line | None = None
        self._unwritten = bytearray()
        self._size = self._uploaded = self._last_line_start = 0
        self._take_up(step)
        if tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")
            from torch.utils.tensorboard.writer import SummaryWriter

            self._board = stack.enter_context(SummaryWriter(self._folder / "tensorboard", purge_step=step + 1))
        self._publisher = stack.enter_context(ThreadPoolExecutor(1))
        self._publishing: Future[float] | None = None
        self._due_at, self._rest_until = time.monotonic() + _PUBLISH_EVERY, 0.0

    def add(self, line: Line) -> None:
        """Record a step. A full disk or a failing store does not stop training: the lines wait."""
        self._unwritten += _encoded(line)
        self._show(line["step"], line)
        with contextlib.suppress(StorageError):
            self._append()
        self._publish_if_due()

    def add_validation(self, scores: Line) -> None:
        """Complete the line `unvalidated`, before any other is added."""
        assert self.unvalidated
        self._size = self._uploaded = self._last_line_start
        self._unwritten += _encoded(self.unvalidated | scores)
        self._show(self.unvalidated["step"], scores)

    def make_durable(self) -> None:
        """Store every line so far. A checkpoint is committed only after this."""
        self._append(sync=True)
        self._due_at = 0.0  # The next step starts to publish.
        if self._is_remote:
            storage.write(self._run.file(_TAIL), storage.read(str(self._path), self._uploaded))

    def finish(self) -> None:
        """Bring the run's folder up to date, after the last step."""
        self._publisher.shutdown()
        self._append(sync=True)
        self._publish(self._size, self._curves.points())
        if self._is_remote:
            storage.delete(self._run.file(_TAIL))

    def _take_up(self, step: int) -> None:
        last: Line = {}
        with storage.writer(str(self._path)) as file:
            for text, last in self._stored_lines(step) if step else ():
                self._last_line_start = self._size
                self._size += file.write(text)
                self._curves.add(last["step"], last)
        if last.get("step") == step and "val_loss" not in last:
            self.unvalidated = last
        if self._is_remote:  # From here on the store has no line of an earlier try but those that were kept.
            self._upload(self._path, self._size)
            self._uploaded = self._size
            storage.delete(self._run.file(_TAIL))

    def _stored_lines(self, step: int) -> Iterator[tuple[bytes, Line]]:
        """Yield the lines up to `step`, as text and parsed. Where the log and the tail overlap, the tail counts."""
        tail = list(_lines_of(self._run.file(_TAIL), step))
        last_of_log = tail[0][1]["step"] - 1 if tail else step
        yield from _lines_of(self._run.file(_LOG), last_of_log)
        yield from tail

    def _show(self, step: int, values: Line) -> None:
        """Hand values to the plot and to TensorBoard."""
        self._curves.add(step, values)
        if self._board:
            for key, value in values.items():
                if key != "step" and isinstance(value, int | float):
                    self._board.add_scalar(key, value, step)

    def _append(self, sync: bool = False) -> None:
        with reporting("write", str(self._path)), open(self._path, "ab") as file:
            file.truncate(self._size)  # An earlier try may have left half a line.
            file.write(self._unwritten)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        self._size += len(self._unwritten)
        self._unwritten.clear()

    def _publish_if_due(self) -> None:
        if self._publishing and self._publishing.done():
            self._rest_until, self._publishing = self._publishing.result(), None
        now = time.monotonic()
        if self._publishing is None and now >= max(self._due_at, self._rest_until):
            self._due_at = now + _PUBLISH_EVERY
            self._publishing = self._publisher.submit(self._publish_quietly, self._size, self._curves.points())

    def _publish_quietly(self, size: int, points: Points) -> float:
        """Try to publish, and return until when to rest, so that publishing takes a tenth of the time at most."""
        started = time.monotonic()
        with contextlib.suppress(StorageError):
            self._publish(size, points)
        return started + 10 * (time.monotonic() - started)

    def _publish(self, size: int, points: Points) -> None:
        """Write the plot, and for a remote run upload the log's first `size` bytes and TensorBoard's events."""
        if self._board:
            self._board.flush()
        if self._is_remote:
            self._upload(self._path, size)
            self._uploaded = size
            for events in self._folder.glob("tensorboard/*"):
                self._upload(events, events.stat().st_size)
        storage.write(self._run.file("loss.svg"), loss_plot(points).encode())

    def _upload(self, path: Path, size: int) -> None:
        """Upload the first `size` bytes of a file that may be growing."""
        with storage.writer(self._run.file(str(path.relative_to(self._folder)))) as copy:
            storage.copy_to(str(path), copy)
            copy.truncate(size)


def _encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _lines_of(url: str, last_step: int) -> Iterator[tuple[bytes, Line]]:
    """Yield a file's whole lines up to a step, as text and parsed."""
    try:
        stored = storage.read(url)
    except NotFoundError:
        return
    for text in io.BytesIO(stored):
        try:
            line = dict(json.loads(text))
        except (ValueError, TypeError):
            continue
        if text.endswith(b"\n") and 0 < line.get("step", 0) <= last_step:
            yield text, line
