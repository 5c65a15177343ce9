"""Every read and write of a file or an object, behind one interface. Only this package calls fsspec.

Locations are those of `urls.normalize`. A write appears whole or not at all. A transient failure is retried, no wait is
endless or silent, and a lasting failure becomes a `StorageError`.
"""

import contextlib
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, TypeVar

from formats.storage import disk, hub, object_store, urls, web
from formats.storage.disk import PARTIAL_PREFIX, discard_staged, staging, write_ahead
from formats.storage.faults import attempt, explain, or_nothing_past_the_end, reporting
from formats.storage.store import READ_AHEAD, UNKNOWN_STAMP, UNKNOWN_TIME, FileInfo, Store, glob_pattern, will_read
from formats.storage.urls import is_local
from formats.storage.waiting import RequestThreads, attended, note_wait
from schemas.errors import ChangedError, NotFoundError

__all__ = [
    "PARTIAL_PREFIX",
    "UNKNOWN_STAMP",
    "UNKNOWN_TIME",
    "FileInfo",
    "RequestThreads",
    "attended",
    "copy_to",
    "delete",
    "discard_staged",
    "download",
    "files_in",
    "glob_pattern",
    "in_parallel",
    "is_local",
    "note_wait",
    "pin",
    "publish",
    "read",
    "reader",
    "replace_if",
    "split_glob",
    "staging",
    "stat",
    "tell_apart",
    "walk",
    "will_read",
    "with_time",
    "write",
    "write_ahead",
    "writer",
]

T = TypeVar("T")
U = TypeVar("U")

_COMPARED_FIRST = 1 << 20  # Bytes.


def _store(url: str) -> Store:
    if is_local(url):
        return disk
    if urls.is_http(url):
        return web
    if url.startswith(hub.PREFIX):
        return hub
    return object_store


def stat(url: str) -> FileInfo | None:
    """Describe what is at `url`, or return None."""
    try:
        return attempt("read", url, lambda: _store(url).stat(url), is_brief=True)
    except NotFoundError:
        return None


def split_glob(location: str) -> tuple[str, str, FileInfo | None]:
    """Split a location into what exists, described, and the glob below it."""
    root, glob, info = location, "", stat(location)
    while info is None and not urls.is_http(root) and re.search(r"[*?\[]", root.split("://")[-1]):
        root, glob = urls.parent(root), f"{urls.base_name(root)}/{glob}".rstrip("/")
        info = stat(root)
    return root, glob, info


def walk(folder: str, glob: str = "") -> list[FileInfo]:
    """List the files below a folder, in no order. A server that is reached over HTTP has none to list.

    A `glob` spares the walk folders that it cannot match. Files that it does not match may still be listed.
    """
    try:
        if _store(folder) is hub:  # It retries each page on its own.
            return hub.walk(folder, glob)
        return attempt("list", folder, lambda: _store(folder).walk(folder, glob))
    except NotFoundError:
        if is_local(folder):  # A subfolder vanished during the walk, which says nothing of the rest.
            raise
        return []


def files_in(folder: str) -> list[FileInfo]:
    """List the files with a suffix that lie directly in a folder."""
    return [file for file in walk(folder, "*.*") if urls.parent(file.url) == folder]


def with_time(file: FileInfo) -> FileInfo:
    """Ask the store when a file was modified, where its listing did not say."""
    if file.modified != UNKNOWN_TIME or _store(file.url) is not object_store:
        return file
    with contextlib.suppress(NotFoundError):
        return file._replace(modified=attempt("read", file.url, lambda: object_store.modified(file.url), is_brief=True))
    return file


def pin(url: str) -> str:
    """Give the commit that a URL on the Hub means at this moment, and for any other location nothing."""
    return hub.commit_of(url) if _store(url) is hub else ""


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """Read the file, or its bytes from `start` to `stop`: fewer where it ends before that."""
    if stop is not None and stop <= start:
        return b""
    return attempt("read", url, lambda: or_nothing_past_the_end(lambda: _store(url).read(url, start, stop)))


def reader(url: str, size: int, buffered: bool = True) -> IO[bytes]:
    """Open a seekable stream over a file of known size. A remote one resumes after a dropped connection."""
    with reporting("read", url):
        return _store(url).open_file(url, size, buffered)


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
        will_read(source, size)
        shutil.copyfileobj(source, target, READ_AHEAD)


def publish(path: str, url: str) -> None:
    """Make a staged file appear at `url`, whole and durably."""
    attempt("write", url, lambda: _store(url).put(path, url), upload=os.path.getsize(path))


@contextlib.contextmanager
def writer(url: str, is_durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that appears at `url` if the block raises no exception.

    One that need not be durable does not wait for the disk, so a loss of power may leave it damaged.
    """
    with staging(urls.parent(url)) as path:
        with open(path, "r+b") as file:
            yield file
        if is_durable or not is_local(url):
            publish(path, url)
        else:
            os.replace(path, url)


def write(url: str, data: bytes) -> None:
    with writer(url) as file:
        file.write(data)


def replace_if(url: str, data: bytes, may_replace: Callable[[bytes | None], bool]) -> None:
    """Write a small file if `may_replace` accepts what is there, or its absence. Raises `ChangedError` if not.

    On S3 and GCS the write is conditional, so nothing can come between the check and the write.
    """
    store = _store(url)

    def try_once(path: str) -> None:
        found: FileInfo | None
        content: bytes | None
        try:
            found, content = store.stat(url), store.read(url, 0, None)
        except FileNotFoundError:
            found = content = None
        if content == data:  # An earlier attempt succeeded, and its answer was lost.
            return
        if not may_replace(content):
            raise ChangedError(f"{url} was written by another process.")
        store.put_if(path, url, found)

    with staging(urls.parent(url)) as path:
        with open(path, "r+b") as file:
            file.write(data)
        attempt("write", url, lambda: try_once(path), upload=len(data))


def delete(url: str) -> None:
    """Remove a file. It is no error if the file is already gone."""
    with contextlib.suppress(NotFoundError):
        attempt("delete", url, lambda: _store(url).delete(url), is_brief=True)


def in_parallel(work: Callable[[T], U], items: Iterable[T], near: str, threads: int = 32) -> Iterator[U]:
    """Map `work` over the items, with many requests under way when the location `near` is remote."""
    if is_local(near):
        yield from map(work, items)
        return
    rest = iter(items)
    with RequestThreads(threads) as pool:
        while chunk := list(islice(rest, threads * 16)):
            yield from pool.map(work, chunk)


def tell_apart(locations: Iterable[str]) -> dict[str, str]:
    """Give a URL of its own to each file among locations that differ only in their credentials.

    A secret query may sign one file twice, or choose between two. It cannot be stored, and signing again changes it, so
    only the content can say which. The new URL has a label, made of the file's size and a hash.
    """
    by_url = defaultdict[str, list[str]](list)
    for location in dict.fromkeys(filter(urls.is_http, locations)):
        by_url[urls.public_url(location)].append(location)
    replacements: dict[str, str] = {}
    for alike in by_url.values():
        if len(alike) == 1 or not any(map(urls.holds_credentials, alike)):
            continue
        labels = _labels(alike)
        if len(set(labels)) > 1:
            replacements |= dict(zip(alike, map(urls.labelled, alike, labels), strict=True))
    return replacements


def _labels(alike: list[str]) -> list[str]:
    """Label files by their starts, and read to the end only those that start alike."""

    def digest(number: int, count: int | None) -> tuple[int, str]:
        shown = f"{urls.public_url(alike[number])} (number {number + 1} of the {len(alike)} URLs with this path)"
        return attempt("read", shown, lambda: web.digest(alike[number], count))

    digests = dict(enumerate(in_parallel(lambda number: digest(number, _COMPARED_FIRST), range(len(alike)), alike[0])))
    counts = Counter(digests.values())
    unsure = [number for number, head in digests.items() if counts[head] > 1 and head[0] > _COMPARED_FIRST]
    wholes = dict(zip(unsure, in_parallel(lambda number: digest(number, None), unsure, alike[0]), strict=True))
    return [f"file-{size}-{hashed}" for size, hashed in (digests | wholes).values()]
