"""Local files that are still being written, and become visible only when they are published."""

import contextlib
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from formats.storage import urls
from formats.storage.faults import reporting

PARTIAL_PREFIX = ".partial-"
_staged: set[str] = set()
_creating = threading.RLock()  # Reentrant, since a signal's handler may call `discard_staged`.
os.register_at_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


@contextlib.contextmanager
def staging(folder: str) -> Iterator[str]:
    """Give the path of an empty local file, which `publish` can put in `folder`. It is removed on leaving.

    Open it with "r+b". A mode that creates files could bring it back after `discard_staged`.
    """
    place = folder if urls.is_local(folder) else tempfile.gettempdir()
    path = os.path.join(place, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with reporting("write to", place):
            os.makedirs(place, exist_ok=True)
            with _creating:
                _staged.add(path)
                Path(path).touch()
            yield path
    finally:
        _discard(path)


def discard_staged() -> None:
    """Remove every thread's unfinished files, in a process that is about to end at once."""
    _creating.acquire()  # Never released, so no other thread begins a file before the end.
    for path in list(_staged):
        _discard(path)


def write_ahead(file: IO[bytes], start: int) -> None:
    """Have the disk begin on a staged file's bytes from `start`, so that `publish` need not wait for them all.

    Linux answers this advice by writing the pages out. It frees those already on the disk, and keeps the rest.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    _staged.discard(path)  # Only now, or the process could end with the file still there and no longer listed.
