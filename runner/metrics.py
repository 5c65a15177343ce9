"""A run's record: `metrics.jsonl` with each step once, the loss plot, and TensorBoard events if asked for."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from formats import storage
from formats.faults import reporting
from runner.plot import loss_plot
from runner.run import Run
from schemas.errors import NotFoundError, StorageError, require_extra

_PUBLISH_EVERY = 120.0  # Seconds.


class Metrics:
    """Lines are appended to a local file: the run's own, or a copy that is uploaded from time to time."""

    def __init__(self, run: Run, step: int, tensorboard: bool, stack: contextlib.ExitStack) -> None:
        """Lines after `step` are dropped: those steps will be trained again."""
        self._run, self._published, self._unwritten = run, time.monotonic(), b""
        self._folder = Path(
            run.url if storage.is_local(run.url) else stack.enter_context(tempfile.TemporaryDirectory())
        )
        self._path = self._folder / "metrics.jsonl"
        try:
            lines = storage.read(run.at("metrics.jsonl")).split(b"\n")[:-1] if step else []
        except NotFoundError:
            lines = []
        kept = b"".join(line + b"\n" for line in lines if 0 < _parsed(line).get("step", 0) <= step)
        storage.write(str(self._path), kept)
        self._size, self._board = len(kept), None
        if tensorboard:
            require_extra("tensorboard", "--tensorboard", "tensorboard")
            from torch.utils.tensorboard.writer import SummaryWriter

            self._board = stack.enter_context(SummaryWriter(self._folder / "tensorboard", purge_step=step + 1))

    def add(self, line: dict[str, Any]) -> None:
        """A full disk or a failing store does not stop training: the lines wait for the next `publish`."""
        self._unwritten += json.dumps(line).encode() + b"\n"
        with contextlib.suppress(StorageError):
            self._append()
            if time.monotonic() - self._published > _PUBLISH_EVERY:
                self.publish()
        for key, value in line.items() if self._board else ():
            if self._board and key != "step" and isinstance(value, int | float):
                self._board.add_scalar(key, value, line["step"])

    def publish(self) -> None:
        """Make all lines durable. A checkpoint is committed only after this."""
        self._published = time.monotonic()
        self._append(sync=True)
        if self._board:
            self._board.flush()
        if not storage.is_local(self._run.url):
            for path in filter(Path.is_file, self._folder.rglob("*")):
                storage.publish(str(path), self._run.at(str(path.relative_to(self._folder))))
        with reporting("read", str(self._path)), open(self._path, "rb") as file:
            plot = loss_plot(map(_parsed, file))
        storage.write(self._run.at("loss.svg"), plot.encode())

    def _append(self, sync: bool = False) -> None:
        with reporting("write", str(self._path)), open(self._path, "ab") as file:
            file.truncate(self._size)  # An earlier try may have left half a line.
            file.write(self._unwritten)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        self._size, self._unwritten = self._size + len(self._unwritten), b""


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}
