"""What the stores have in common: the functions that each provides, a file's description, and listing by a glob.

The stores are the modules `disk`, `object_store`, `web` and `hub`.
"""

import math
import re
from collections.abc import Callable
from typing import IO, NamedTuple, Protocol

UNKNOWN_STAMP = "unknown-"
UNKNOWN_TIME = math.inf  # Later than any, so that such a file is never taken for old.
READ_AHEAD = 8 << 20
_MOST_SUBFOLDERS = 64  # Each costs a request, where a recursive listing costs one for a thousand files.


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
