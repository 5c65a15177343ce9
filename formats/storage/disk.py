"""The local disk, and the partial files on it in which a write to any store is staged.

It uses the standard library, since fsspec would expand a glob or a `::` in a name, and cannot fsync.
"""

import contextlib
import os
import re
import stat as modes
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from formats.storage import urls
from formats.storage.faults import reporting
from formats.storage.store import FileInfo, first_level
from schemas.errors import StorageError

PARTIAL_PREFIX = ".partial-"
_staged: set[str] = set()
_creating = threading.RLock()  # Reentrant, since a signal's handler may call `discard_staged`.
os.register_at_fork(before=_creating.acquire, after_in_parent=_creating.release, after_in_child=_creating.release)


def stat(url: str) -> FileInfo:
    return _info(url, os.stat(url), url)


def walk(folder: str, glob: str) -> list[FileInfo]:
    return list(_walk(folder, (), first_level(glob))) if os.path.isdir(folder) else []


def read(url: str, start: int, stop: int | None) -> bytes:
    if stop is None:
        with open(url, "rb") as file:
            file.seek(start)
            return file.read()
    descriptor, chunks = os.open(url, os.O_RDONLY), []  # A file object doubles the cost of a small read.
    try:
        while start < stop and (chunk := os.pread(descriptor, stop - start, start)):
            chunks.append(chunk)
            start += len(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks)


def open_file(url: str, size: int, buffered: bool) -> IO[bytes]:
    return open(url, "rb")


def put(path: str, url: str) -> None:
    _sync(path)
    os.replace(path, url)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        _sync(os.path.dirname(url))


def put_if(path: str, url: str, found: FileInfo | None) -> None:
    put(path, url)  # On a disk, the callers hold a lock.


def delete(url: str) -> None:
    os.unlink(url)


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
    """Have the disk start writing a staged file's bytes from `start`, so that `publish` need not wait for all.

    Linux answers this advice by writing the pages out. It frees those already on the disk, and keeps the rest.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    _staged.discard(path)  # Only now, or the process could end with the file still there and no longer listed.


def _info(path: str, found: os.stat_result, real_path: str) -> FileInfo:
    is_folder = modes.S_ISDIR(found.st_mode)
    if not (is_folder or modes.S_ISREG(found.st_mode)):
        raise StorageError(f"Cannot read {path}: it is a pipe or a device. Save its content to a file first.")
    target = None if real_path == path else real_path
    return FileInfo(path, found.st_size, str(found.st_mtime_ns), found.st_mtime, is_folder, target)


def _walk(folder: str, above: tuple[str, ...], enter: re.Pattern[str] | None = None) -> Iterator[FileInfo]:
    real_folder = os.path.realpath(folder)
    if real_folder in above:  # A link that leads back up.
        return
    real_prefix = os.path.join(real_folder, "")
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                if enter is None or enter.match(entry.name):
                    yield from _walk(entry.path, (*above, real_folder))
            elif entry.is_file():
                with contextlib.suppress(FileNotFoundError):  # Another job's partial file may vanish.
                    target = os.path.realpath(entry) if entry.is_symlink() else real_prefix + entry.name
                    yield _info(entry.path, entry.stat(), target)
            elif entry.is_symlink():  # Listed, so that reading it reports the missing file.
                yield FileInfo(entry.path, 1, "broken link", 0.0)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
