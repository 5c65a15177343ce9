"""A seekable file over a remote object, which takes up where a dropped connection left it."""

import io
from typing import IO, Any

from formats.storage.faults import or_nothing_past_the_end
from formats.storage.retries import attempt
from formats.storage.store import READ_AHEAD
from schemas.errors import StorageError


class RemoteFile(io.RawIOBase):
    """A store gives `fetch`, and `is_connected` and `hang_up` if it keeps a connection between reads.

    `position` is where the store is read. It follows a seek only at the next read.
    """

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0
        self._sought = 0

    def fetch(self, count: int) -> bytes:
        """Try once to get `count` bytes from `position`."""
        raise NotImplementedError

    def is_connected(self) -> bool:
        return False

    def hang_up(self) -> None:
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
        count = min(len(buffer), self.size - self._sought)
        if count <= 0:
            return 0
        self._catch_up()
        buffer[:count] = self._take(count)
        self._sought = self.position
        return count

    def _catch_up(self) -> None:
        """Move to where a seek asked. Reading across a short gap costs less than a new request."""
        gap = self._sought - self.position
        if 0 < gap <= READ_AHEAD and self.is_connected():
            self._take(gap)
        elif gap:
            self.hang_up()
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
        self.hang_up()
        super().close()
