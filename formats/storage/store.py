"""What each kind of storage provides. `disk`, `object_store`, `web` and `hub` are modules of this shape."""

import re
from typing import IO, NamedTuple, Protocol

UNKNOWN_STAMP = "unknown-"
READ_AHEAD = 8 << 20


class FileInfo(NamedTuple):
    """`stamp` changes when the file does: its ETag, or else its modification time. `target` is a link's."""

    url: str
    size: int
    stamp: str
    modified: float
    is_folder: bool = False
    target: str | None = None


class Store(Protocol):
    """Each function makes one try, and raises its client's errors. The interface retries and explains them."""

    def stat(self, url: str) -> FileInfo: ...

    def walk(self, folder: str, enter: re.Pattern[str] | None) -> list[FileInfo]: ...

    def read(self, url: str, start: int, stop: int | None) -> bytes: ...

    def open_file(self, url: str, size: int, buffered: bool) -> IO[bytes]: ...

    def put(self, path: str, url: str) -> None: ...

    def delete(self, url: str) -> None: ...
