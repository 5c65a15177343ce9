"""TensorBoard's events. `SummaryWriter` writes from a thread that a full disk ends, and training with it."""

import io
import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from runner.train.record.growing_file import GrowingFile


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a file of events. TensorBoard forgets what earlier files say from `first_step` on."""
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.file = GrowingFile(folder / name)
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, numbers: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": key, "simple_value": numbers[key]} for key in numbers]})

    def finish(self) -> None:
        self.file.flush()

    def _write(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.file.add(record.getvalue())
