"""What the stores have in common: their functions, listing by a glob, and a seekable file over a remote object.

The stores are the modules `disk`, `object_store`, `web` and `hub`.
"""

import io
import math
import re
from collections.abc import Callable
from typing import IO, Any, NamedTuple, Protocol

from formats.storage.faults import attempt, or_nothing_past_the_end
from schemas.errors import StorageError

UNKNOWN_STAMP = "unknown-"
UNKNOWN_TIME = math.inf  # Later than any, so that such a file is never taken for old.
READ_AHEAD = 8 << 20
_MOST_SUBFOLDERS = 64  # Each costs a request, where a recursive listing costs one for a thousand files.
_LEAST_BEYOND = 1 << 20


class FileInfo(NamedTuple):
    """`stamp` changes when the file does: its ETag, or else its modification time. A walk gives a link's `target`.

    `version` is what a conditional write must name, on a store that has them.
    """

    url: str
    size: int
    stamp: str
    modified: float
    is_folder: bool = False
    target: str | None = None
    version: str = ""


class Store(Protocol):
    """Each function makes one attempt, and raises its client's errors. `faults.attempt` retries and explains them."""

    def stat(self, url: str) -> FileInfo: ...

    def walk(self, folder: str, glob: str) -> list[FileInfo]: ...

    def read(self, url: str, start: int, stop: int | None) -> bytes: ...

    def open_file(self, url: str, size: int, buffered: bool) -> IO[bytes]: ...

    def put(self, path: str, url: str) -> None: ...

    def put_if(self, path: str, url: str, found: FileInfo | None) -> None:
        """Put a file only while `url` is still as it was `found`, as far as the store can promise that."""

    def delete(self, url: str) -> None: ...


def glob_pattern(pattern: str) -> re.Pattern[str]:
    """Make a matcher of relative paths, in which `**` crosses folders."""
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)))


def first_level(glob: str) -> re.Pattern[str] | None:
    """Make a matcher of the names that a glob can start with, unless it can start with any."""
    part = glob.partition("/")[0]
    return glob_pattern(part) if part and "**" not in part else None


def walk_by_levels(
    folder: str, glob: str, list_level: Callable[[str, str], list[FileInfo]], list_all: Callable[[str], list[FileInfo]]
) -> list[FileInfo]:
    """List the files that a glob may match, entering only the folders that it matches.

    `list_level(folder, prefix)` lists at least the entries whose names start with the prefix. In place of a subfolder,
    it may give that subfolder's files.
    """
    matcher = first_level(glob)
    if matcher is None:
        return list_all(folder)
    part, _, rest = glob.partition("/")
    entries = list_level(folder, re.split(r"[*?\[]", part)[0])
    matched = [entry for entry in entries if matcher.match(entry.url[len(folder) + 1 :].partition("/")[0])]
    subfolders = [entry.url for entry in matched if entry.is_folder]
    if len(subfolders) > _MOST_SUBFOLDERS:
        return list_all(folder)
    files = [entry for entry in matched if not entry.is_folder]
    for subfolder in subfolders:
        files += walk_by_levels(subfolder, rest, list_level, list_all)
    return files


class RemoteFile(io.RawIOBase):
    """A seekable file that resumes after a dropped connection.

    A store implements `fetch`, and also `is_connected` and `disconnect` if it keeps a connection between reads.
    `position` is where the store is read. It follows a seek only at the next read.
    """

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0
        self._sought = 0
        self.wanted_until = 0  # See `will_read`.

    def fetch(self, count: int) -> bytes:
        """Try once to get `count` bytes from `position`."""
        raise NotImplementedError

    def is_connected(self) -> bool:
        return False

    def disconnect(self) -> None:
        """Drop the connection, which is no longer at `position`."""

    def as_stream(self, buffered: bool) -> IO[bytes]:
        return io.BufferedReader(self, READ_AHEAD if buffered else 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._sought = (0, self._sought, self.size)[whence] + offset
        return self._sought

    def readinto(self, buffer: Any) -> int:
        count = self.span(self._sought, len(buffer))
        if count <= 0:
            return 0
        self._apply_seek()
        buffer[:count] = self._take(count)
        self._sought = self.position
        return count

    def span(self, start: int, most: int) -> int:
        """Count the bytes of a read at `start`. Reads end where the reader is expected to stop, then start small."""
        past = start - self.wanted_until
        if self.wanted_until:
            most = min(most, -past if past < 0 else max(past, _LEAST_BEYOND))
        return min(most, self.size - start)

    def _apply_seek(self) -> None:
        """Move to where a seek asked. Reading across a short gap costs less than a new request."""
        gap = self._sought - self.position
        if 0 < gap <= READ_AHEAD and self.is_connected():
            self._take(gap)
        elif gap:
            self.disconnect()
            self.position = self._sought

    def _take(self, count: int) -> bytes:
        data = attempt("read", self.url, lambda: or_nothing_past_the_end(lambda: self.fetch(count)))
        if len(data) != count:
            raise StorageError(
                f"{self.url} is shorter than the {self.size:,} bytes expected: it was cut or has changed. "
                "Check it, then run the command again."
            )
        self.position += count
        return data

    def close(self) -> None:
        self.disconnect()
        super().close()


def will_read(file: IO[bytes], stop: int) -> None:
    """Advise that a file from `reader` will be read in order up to about `stop`, so that a store can fetch ahead."""
    if isinstance(raw := getattr(file, "raw", None), RemoteFile):
        raw.wanted_until = min(stop, raw.size)
