"""What each kind of storage provides. `disk`, `object_store`, `web` and `hub` are modules of this shape."""

import math
from typing import IO, NamedTuple, Protocol

UNKNOWN_STAMP = "unknown-"
UNKNOWN_TIME = math.inf  # Later than any, so that such a file is never taken for old.
READ_AHEAD = 8 << 20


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
    """Each function makes one try, and raises its client's errors. The interface retries and explains them."""

    def stat(self, url: str) -> FileInfo: ...

    def walk(self, folder: str, glob: str) -> list[FileInfo]: ...

    def read(self, url: str, start: int, stop: int | None) -> bytes: ...

    def open_file(self, url: str, size: int, buffered: bool) -> IO[bytes]: ...

    def put(self, path: str, url: str) -> None: ...

    def put_if(self, path: str, url: str, found: FileInfo | None) -> None:
        """Put a file only while `url` is still as it was `found`, as far as the store can promise that."""

    def delete(self, url: str) -> None: ...
