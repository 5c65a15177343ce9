"""Keep a second job out of a run on a disk. An object store has no such lock: see `RunWriter`."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from formats import storage
from formats.storage.faults import reporting
from runner.train.folder import STATE, Run
from schemas.errors import RunError


@contextlib.contextmanager
def locked(run: Run) -> Iterator[None]:
    """Hold the run for the block. If that ends before a run is there, nothing is left of the lock or its folder."""
    if not storage.is_local(run.url):
        yield
        return
    path = Path(run.url, ".lock")
    with reporting("write to", run.url):
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with file:
        if not _acquire(file, path):
            raise RunError(f"Another process is training in {run.url}. Stop it, or give another --output.")
        try:
            yield
        finally:
            if not os.path.exists(run.file(STATE)):
                _remove(path, new_folders)


def _acquire(file: IO[bytes], path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its last holder may have just removed it.
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:  # A file system without locks.
        return True


def _remove(path: Path, folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
        for folder in folders:
            folder.rmdir()
