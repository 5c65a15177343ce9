"""Read JSONL, plain or compressed. Only byte 0x0A ends a record, and a byte range owns the lines that start in it."""

import re
import shlex
from collections.abc import Iterator
from typing import IO, Any

from formats import storage
from formats.peers.arrays import even_edges
from formats.sniff import HEAD_SIZE, Content, sniff
from pipelines.read.archives import open_source
from pipelines.read.heads import Head, check_content, content_of, fetch_plain_head
from pipelines.read.json_records import FAULTS, LISTED_RECORDS, add_leniently, fast_decoder, first_fields
from pipelines.read.records import RecordBatch, RecordParser
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size

_CR_ONLY = re.compile(rb"\}[ \t]*\r\s*\{")


def recognises(head: Head) -> bool:
    """Take any file. One that is not JSONL is then refused with what it is."""
    return True


def _check_head(head: bytes, source: Source) -> None:
    content = sniff(head, source.name)
    if content is not Content.JSONL and (content is not Content.BINARY or b'\n{"' not in head):
        check_content(content, source, "JSONL")


def cut(source: Source, head: Head, task_size: int) -> list[Piece]:
    """Cut a plain file into byte ranges."""
    _check_head(head.data, source)
    edges = even_edges(source.size, source.size, task_size)
    return [Piece(source=source, size=stop - start, start=start, stop=stop) for start, stop in edges]


def place(piece: Piece, line: int) -> str:
    return f"{piece.source.url}, line {_lines_before(piece) + line + 1}"


def _lines_before(piece: Piece) -> int:
    """Count the lines that start before the piece. It reads the file up to there, so it serves error messages only."""
    if not piece.start:
        return 0
    count, left = 1, piece.start - 1
    with storage.reader(piece.source.address, piece.source.size) as file:
        while left and (chunk := file.read(min(left, 4 << 20))):
            count, left = count + chunk.count(b"\n"), left - len(chunk)
    return count


def fields(source: Source, paths: tuple[str, ...]) -> list[str]:
    with open_source(source) as file:
        head = content_of(file, source).read(4 << 20)
    return list(first_fields(head.split(b"\n", LISTED_RECORDS)))


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    """Read the piece's records. `file` is at its start."""
    source = piece.source
    if piece.stop is None:
        stream, limit = content_of(file, source), None
    else:
        stream, limit = file, piece.stop - _seek_line(file, piece.start, piece.stop)
    decode, parse = fast_decoder(parser).decode, parser.parse
    line, position = 0, file.tell()
    if stream is file:  # Clearing a whole batch's buffer would take longer than reading a small file.
        batch_bytes = min(batch_bytes, source.size + 1)
    try:
        for buffer, end in _blocks(stream, limit, max_record, batch_bytes, None if piece.start else source):
            batch = RecordBatch(size=end, stored=file.tell() - position)
            start, first = 0, line
            position += batch.stored
            with memoryview(buffer) as view:
                while start < end:
                    if (stop := buffer.find(b"\n", start, end)) < 0:
                        stop = end
                    if stop - start > max_record:
                        raise _Oversize(bytes(view[start : start + HEAD_SIZE]))
                    try:
                        batch.add(line, parse(decode(view[start:stop])))
                    except FAULTS:
                        raw = bytes(view[start:stop])
                        _check_line_ends(raw, source)
                        add_leniently(raw, line, parser, batch)
                    start, line = stop + 1, line + 1
            batch.tally.lines = line - first
            yield batch
    except _Oversize as error:
        _check_line_ends(error.args[0], source)
        raise InputError(
            f"{place(piece, line)}: the record is over {format_size(max_record)}. "
            "Check that each record ends in a line feed, or raise --max-record-size."
        ) from None


class _Oversize(Exception):  # noqa: N818
    """Holds the record's first bytes."""


def _seek_line(file: IO[bytes], start: int, stop: int) -> int:
    """Move to the first line that starts at `start` or later. The search ends at `stop`."""
    position = file.seek(max(start - 1, 0))
    while start and position < stop:
        chunk = file.readline(min(stop - position, 1 << 20))
        position += len(chunk)
        if not chunk or chunk.endswith(b"\n"):
            break
    return position


def _blocks(
    stream: Any, limit: int | None, max_record: int, size: int, unchecked: Source | None
) -> Iterator[tuple[bytearray, int]]:
    """Yield one buffer again and again, with the length of the whole lines in it that start within `limit` bytes."""
    buffer, filled = bytearray(size), 0
    while limit is None or limit > 0:
        if len(buffer) < filled + size:
            buffer += bytes(filled + size - len(buffer))
        with memoryview(buffer) as view:
            count = stream.readinto(view[filled : filled + size])
        if unchecked:
            _check_head(bytes(buffer[: min(count, HEAD_SIZE)]), unchecked)
            unchecked = None
        searched, filled = filled, filled + count
        end = buffer.rfind(b"\n", searched, filled) + 1 if count else filled
        if limit is not None and end > limit:
            end = buffer.find(b"\n", limit - 1, filled) + 1 or end
        if end:
            yield buffer, end
            buffer[: filled - end] = buffer[end:filled]
            filled, limit = filled - end, None if limit is None else limit - end
        elif filled > max_record:
            raise _Oversize(bytes(buffer[: min(filled, 1 << 20)]))
        if not count:
            return


def _check_line_ends(raw: bytes, source: Source) -> None:
    if _CR_ONLY.search(raw):
        is_plain = storage.is_local(source.url) and fetch_plain_head(source)
        path, first = (
            (shlex.quote(source.url), "") if is_plain else ("FILE", ", once it is a plain local file in UTF-8")
        )
        raise InputError(
            f"{source.url} has CR-only line ends (carriage returns), and only a line feed ends a record. "
            f"Convert it{first}: tr '\\r' '\\n' < {path} > converted.jsonl"
        )
