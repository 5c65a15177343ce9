"""Local files that are still being written, and become visible only when they are published."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO

from formats.storage import urls
from formats.storage.faults import reporting

PARTIAL_PREFIX = ".partial-"
_staged: set[str] = set()


@contextlib.contextmanager
def staging(folder: str) -> Iterator[str]:
    """Give a local path at which to write a file that `publish` then puts in `folder`. It is removed on leaving."""
    place = folder if urls.is_local(folder) else tempfile.gettempdir()
    path = os.path.join(place, PARTIAL_PREFIX + uuid.uuid4().hex)
    _staged.add(path)
    try:
        with reporting("write to", place):
            os.makedirs(place, exist_ok=True)
            yield path
    finally:
        _discard(path)


def discard_staged() -> None:
    """Remove every thread's unfinished files, in a process that is about to end at once."""
    for path in list(_staged):
        _discard(path)


def write_ahead(file: IO[bytes], start: int) -> None:
    """Have the disk begin on a staged file's bytes from `start`, so that `publish` need not wait for them all.

    Linux answers this advice by writing the pages out, and keeps those that are not yet on disk in its cache.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def _discard(path: str) -> None:
    _staged.discard(path)
    with contextlib.suppress(OSError):
        os.unlink(path)
