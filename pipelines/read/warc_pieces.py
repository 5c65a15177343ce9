"""Find the bytes of a piece of a WARC: those of the records that start in its range.

A plain file can be cut before any record, and a gzip file before any member that starts one.

An index would mean reading the whole crawl before the job starts. A page may itself hold a WARC, so a start counts only
if whole records follow it.
"""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

from formats.sniff import Content
from pipelines.read.archives import Decompressed
from schemas.errors import InputError
from schemas.sources import Piece, Source

_GZIP_START, _PLAIN_START = b"\x1f\x8b\x08", b"WARC/"
_PLAIN_HEADER = re.compile(rb"WARC/(?:[^\r\n]+\r\n)+?content-length: *(\d{1,18})\r\n(?:[^\r\n]+\r\n)*+\r\n", re.I)
_RECORD_END = b"\r\n\r\n"
_SEARCH_STEP, _READ_STEP = 256 << 10, 8 << 10
# A crawl may have fetched a WARC, whose records look like the file's own until the one around them interrupts: within
# 64 kB in a gzip member, and else at its end. So a start counts only if whole records follow for so many bytes.
_GZIP_PROOF, _PLAIN_PROOF = 128 << 10, 4 << 20


class ByteRange(io.RawIOBase):
    """A part of a file as a file. It gives little at a time, so its position tells how much has been used."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file, self._start, self._size = file, start, stop - start
        self.seek(0)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(min(size, _READ_STEP, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._file.seek(self._start + position) - self._start
        return self._position

    def tell(self) -> int:
        return self._position


def bytes_of(file: IO[bytes], piece: Piece) -> Any:
    source = piece.source
    stop = source.size if piece.stop is None else piece.stop
    start = piece.start and next_start(file, source, piece.start, stop)
    if start < stop < source.size:
        stop = next_start(file, source, stop, source.size)
    return ByteRange(file, start, stop)


def next_start(file: IO[bytes], source: Source, start: int, stop: int) -> int:
    """Find the first place from `start` at which the file can be cut, or give `stop`."""
    file.seek(0)
    if file.read(len(_GZIP_START)) == _GZIP_START:
        found = (place for place in _places(file, _GZIP_START, start, stop) if _starts_members(file, source, place))
    else:
        refuted: set[int] = set()
        found = (
            place for place in _places(file, _PLAIN_START, start, stop) if _starts_records(file, source, place, refuted)
        )
    return next(found, stop)


def _places(file: IO[bytes], magic: bytes, start: int, stop: int) -> Iterator[int]:
    for position in range(start, stop, _SEARCH_STEP):
        file.seek(position)
        data = file.read(min(_SEARCH_STEP, stop - position) + len(magic) - 1)
        yield from (position + match.start() for match in re.finditer(re.escape(magic), data))


def _starts_members(file: IO[bytes], source: Source, start: int) -> bool:
    stored: Any = ByteRange(file, start, source.size)
    content = Decompressed(stored, Content.GZIP, source.url)
    try:
        if content.read(len(_PLAIN_START)) != _PLAIN_START:
            return False
        while stored.tell() < _GZIP_PROOF and content.read(_SEARCH_STEP):
            pass
    except InputError:
        return False
    return True


def _starts_records(file: IO[bytes], source: Source, start: int, refuted: set[int]) -> bool:
    """The records that lead to a fault join the `refuted`, so that none is followed twice."""
    followed, position = [], start
    while position < min(start + _PLAIN_PROOF, source.size) and position not in refuted:
        followed.append(position)
        file.seek(position)
        if not (header := _PLAIN_HEADER.match(file.read(_READ_STEP))):
            break
        position += header.end() + int(header[1]) + len(_RECORD_END)
        if position > source.size:
            break
        file.seek(position - len(_RECORD_END))
        if file.read(len(_RECORD_END + _PLAIN_START)) not in (_RECORD_END + _PLAIN_START, _RECORD_END):
            break
    else:
        if position not in refuted:
            return True
    refuted.update(followed)
    return False
