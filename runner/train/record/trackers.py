"""Hand a run's numbers to other tools, none of which may stop it."""

import contextlib
import io
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from formats.storage import urls
from formats.text import one_line
from runner.train.record.growing_file import GrowingFile
from runner.train.record.lines import Line


class Tracker(Protocol):
    def add(self, step: int, numbers: dict[str, float]) -> None: ...

    def finish(self) -> None: ...


T = TypeVar("T", bound=Tracker)


class Trackers:
    """A tracker that fails in any way is dropped, with one warning."""

    def __init__(self, warn: Callable[[str], None] = lambda message: None) -> None:
        self._warn = warn
        self._working: dict[str, Tracker] = {}

    def start(self, name: str, make: Callable[[], T]) -> T | None:
        with self._guarding(name):
            tracker = self._working[name] = make()
            return tracker
        return None

    def add(self, step: int, line: Line) -> None:
        for name, tracker in list(self._working.items()):
            with self._guarding(name):
                tracker.add(step, _numbers(line))

    def finish(self) -> None:
        for name, tracker in list(self._working.items()):
            with self._guarding(name):
                tracker.finish()

    @contextlib.contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # They are other tools, with errors of their own.
            self._working.pop(name, None)
            self._warn(f"{name} lacks some of this run, whose metrics.jsonl has all: {error}")


def _numbers(line: Line) -> dict[str, float]:
    """Flatten a line of metrics, with each dataset's validation loss as `val_loss/NAME`."""
    numbers = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
    datasets = line.get("validation", [])
    names = urls.short_names([scores["url"] for scores in datasets])
    for name, scores in zip(names, datasets, strict=True):
        numbers[f"val_loss/{one_line(name)}"] = scores["loss"]
    return numbers


class Board:
    """TensorBoard's events. `SummaryWriter` writes from a thread that a full disk ends, and training with it."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a file of events. TensorBoard forgets what earlier files say from `first_step` on."""
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.file = GrowingFile(folder / name)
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
