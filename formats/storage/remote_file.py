"""A seekable file over a remote object, which takes up where a dropped connection left it."""

import io
from typing import IO, Any

from formats.storage.faults import or_nothing_past_the_end
from formats.storage.retries import attempt
from formats.storage.store import READ_AHEAD
from schemas.errors import StorageError


class RemoteFile(io.RawIOBase):
    """A store gives `fetch`, and `hang_up` if it keeps a connection between reads."""

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def fetch(self, count: int) -> bytes:
        """Try once to get `count` bytes from `position`."""
        raise NotImplementedError

    def hang_up(self) -> None:
        """Drop the connection, which is no longer at `position`."""

    def as_stream(self, buffered: bool) -> IO[bytes]:
        return io.BufferedReader(self, READ_AHEAD if buffered else 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (0, self.position, self.size)[whence] + offset
        if position != self.position:
            self.hang_up()
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self.position)
        if count <= 0:
            return 0
        data = attempt("read", self.url, lambda: or_nothing_past_the_end(lambda: self.fetch(count)))
        if len(data) != count:
            raise StorageError(
                f"{self.url} is shorter than the {self.size:,} bytes expected: it was cut or has changed. "
                "Check it, then run the command again."
            )
        buffer[:count] = data
        self.position += count
        return count

    def close(self) -> None:
        self.hang_up()
        super().close()
