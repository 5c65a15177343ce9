"""A local file that is only added to, and that outlasts a full disk."""

import contextlib
import os
from pathlib import Path

from formats.storage.faults import reporting
from schemas.errors import StorageError


class GrowingFile:
    """What the disk cannot take waits in memory. The first `size` bytes are written, and end with a whole entry."""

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
