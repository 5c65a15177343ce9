"""A seekable file over a remote object, which resumes after a dropped connection."""

import io
from typing import IO, Any

from formats.storage.faults import attempt, or_nothing_past_the_end
from formats.storage.store import READ_AHEAD
from schemas.errors import StorageError

_LEAST_BEYOND = 1 << 20


class RemoteFile(io.RawIOBase):
    """A store implements `fetch`, and also `is_connected` and `disconnect` if it keeps a connection between reads.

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
