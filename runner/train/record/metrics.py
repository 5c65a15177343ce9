"""A run's record: `metrics.jsonl` with each step once, the loss plot, and the trackers that were asked for.

No step pays for the length of the run. Lines are appended to a local file, and a thread draws the plot and uploads.
An object store cannot append, so a checkpoint there is preceded by a small tail: the lines since the last upload.
"""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from formats import storage
from runner.train.folder import Run
from runner.train.record.growing_file import GrowingFile
from runner.train.record.lines import LOG, TAIL, Line, stored_lines
from runner.train.record.plot import Curves, Points, loss_plot
from runner.train.record.trackers import Board, Trackers
from schemas.errors import TokenmillError

_PUBLISH_EVERY = 120.0  # Seconds.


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
        """Take up the record after `step`. Later lines are dropped: those steps will be trained again.

        `check_alone` raises once another process has taken the run over, whose record must not be overwritten.
        A new fork's record starts as that of its `parent`.
        """
        self._run, self._is_remote, self._check_alone = run, not storage.is_local(run.url), check_alone
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()) if self._is_remote else run.url)
        self._log, self._curves, self._trackers = GrowingFile(self._folder / LOG), Curves(), trackers or Trackers()
        self.unvalidated: Line | None = None
        self._uploaded = self._last_line_start = 0
        self._take_up(parent or run, step)
        events = self._folder / "tensorboard"
        self._board = self._trackers.start("TensorBoard", lambda: Board(events, step + 1)) if tensorboard else None
        self._publisher = stack.enter_context(storage.RequestThreads(1, ahead=True))
        self._publishing: Future[float] | None = None
        self._due_at, self._rest_until = time.monotonic() + _PUBLISH_EVERY, 0.0

    def add(self, line: Line) -> None:
        """Record a step. A full disk or a failing store does not stop training: the lines wait."""
        self._log.add(_encoded(line))
        self._show(line["step"], line)
        self._publish_if_due()

    def add_validation(self, scores: Line) -> None:
        """Complete the line `unvalidated`, before any other is added."""
        assert self.unvalidated
        self._log.size = self._uploaded = self._last_line_start
        self._log.add(_encoded(self.unvalidated | scores))
        self._show(self.unvalidated["step"], scores)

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

    def _take_up(self, source: Run, step: int) -> None:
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

    def _show(self, step: int, values: Line) -> None:
        """Hand values to the plot and to the trackers."""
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
