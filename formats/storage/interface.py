"""The functions that read and write any location. Each picks the location's store, and retries what may pass."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO, TypeVar

from formats.storage import disk, hub, object_store, urls, web
from formats.storage.faults import explain, reporting
from formats.storage.partial_files import staging
from formats.storage.retries import attempt
from formats.storage.store import READ_AHEAD, FileInfo, Store
from schemas.errors import NotFoundError

T = TypeVar("T")
U = TypeVar("U")


def _store(url: str) -> Store:
    if urls.is_local(url):
        return disk
    if urls.is_http(url):
        return web
    if url.startswith(hub.PREFIX):
        return hub
    return object_store


def stat(url: str) -> FileInfo | None:
    """Describe what is at `url`, or return None."""
    try:
        return attempt("read", url, lambda: _store(url).stat(url))
    except NotFoundError:
        return None


def walk(folder: str, enter: re.Pattern[str] | None = None) -> list[FileInfo]:
    """List the files below a folder, in no order. A server that is reached over HTTP has none to list.

    On a disk, `enter` spares the walk each direct subfolder whose name it does not match.
    """
    try:
        return attempt("list", folder, lambda: _store(folder).walk(folder, enter))
    except NotFoundError:
        if urls.is_local(folder):  # A subfolder vanished during the walk, which says nothing of the rest.
            raise
        return []


def glob_pattern(pattern: str) -> re.Pattern[str]:
    """Make a matcher of relative paths, in which `**` crosses folders."""
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)))


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """Read the file, or its bytes from `start` to `stop`: fewer where it ends before that."""
    if stop is not None and stop <= start:
        return b""
    return attempt("read", url, lambda: _store(url).read(url, start, stop))


def reader(url: str, size: int, buffered: bool = True) -> IO[bytes]:
    """Open a seekable stream over a file of known size. A remote one outlasts a dropped connection."""
    return attempt("read", url, lambda: _store(url).open_file(url, size, buffered))


def download(url: str, path: str, size: int) -> None:
    """Copy a file of known size to a local path."""
    with reporting("write", path), open(path, "wb") as target:
        copy_to(url, target, size)


def copy_to(url: str, target: IO[bytes], size: int | None = None) -> None:
    """Copy a file into one that is open. A caller that knows its size saves a request."""
    if size is None:
        if (info := stat(url)) is None:
            raise explain("read", url, FileNotFoundError())
        size = info.size
    with reader(url, size) as source:
        shutil.copyfileobj(source, target, READ_AHEAD)


def publish(path: str, url: str) -> None:
    """Make a staged file appear at `url`, whole and durably."""
    attempt("write", url, lambda: _store(url).put(path, url))


@contextlib.contextmanager
def writer(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears at `url` if the block ends well."""
    with staging(urls.parent(url)) as path:
        with open(path, "wb") as file:
            yield file
        publish(path, url)


def write(url: str, data: bytes) -> None:
    with writer(url) as file:
        file.write(data)


def delete(url: str) -> None:
    """Remove a file. One that is gone already is no fault."""
    with contextlib.suppress(NotFoundError):
        attempt("delete", url, lambda: _store(url).delete(url))


def in_parallel(work: Callable[[T], U], items: Iterable[T], near: str, threads: int = 32) -> Iterator[U]:
    """Map `work` over the items, with many requests under way when the location `near` is remote."""
    if urls.is_local(near):
        yield from map(work, items)
        return
    rest = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(rest, threads * 16)):
            yield from pool.map(work, chunk)
