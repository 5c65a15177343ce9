"""A local disk, through the standard library: fsspec would expand a glob or a `::` in a name, and cannot fsync."""

import contextlib
import os
import re
import stat as modes
from collections.abc import Iterator
from typing import IO

from formats.storage.globs import first_level
from formats.storage.store import FileInfo
from schemas.errors import StorageError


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
    put(path, url)  # Writers on a disk keep apart by a lock.


def delete(url: str) -> None:
    os.unlink(url)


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
            elif entry.is_symlink():  # Listed, so that whoever needs the file hears that it is missing.
                yield FileInfo(entry.path, 1, "broken link", 0.0)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
