"""Read one JSON array of records, an item at a time. An item's number stands for its line."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO

from formats.sniff import Content
from pipelines.read.archives import open_source
from pipelines.read.heads import Head
from pipelines.read.json_cursor import JsonCursor
from pipelines.read.json_records import FAULTS, add_leniently, fast_decoder, first_fields
from pipelines.read.records import BATCH_BYTES, RecordBatch, RecordParser
from schemas.errors import InputError
from schemas.sources import Piece, Source

WINDOW = 64 << 10  # Bytes that are scanned at a time.


def recognises(head: Head) -> bool:
    return head.content is Content.JSON_ARRAY


def place(piece: Piece, line: int) -> str:
    return f"{piece.source.url}, item {line + 1}"


def fields(source: Source, paths: tuple[str, ...]) -> list[str]:
    found: list[str] = []
    with open_source(source) as file, contextlib.suppress(InputError):  # The reading of the records reports any fault.
        found += first_fields(_items(JsonCursor(file, source, 16 * BATCH_BYTES, WINDOW), source))
    return found


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    cursor = JsonCursor(file, piece.source, max_record, min(batch_bytes, WINDOW))
    yield from batches_of(_items(cursor, piece.source), file, parser, batch_bytes)


def batches_of(
    items: Iterable[bytes], file: IO[bytes], parser: RecordParser, batch_bytes: int
) -> Iterator[RecordBatch]:
    """Parse the JSON of each record, as it is read from the file."""
    decode, batch, position = fast_decoder(parser).decode, RecordBatch(), 0
    for number, item in enumerate(items):
        try:
            batch.add(number, parser.parse(decode(item)))
        except FAULTS:
            add_leniently(item, number, parser, batch)
        batch.tally.lines += 1
        batch.size += len(item)
        if batch.size >= batch_bytes:
            batch.stored, position = file.tell() - position, file.tell()
            yield batch
            batch = RecordBatch()
    batch.stored = file.tell() - position
    yield batch


def _items(cursor: JsonCursor, source: Source) -> Iterator[bytes]:
    yield from cursor.counted(cursor.values())
    if not cursor.is_at_end():
        raise InputError(
            f"{source.url}, line {cursor.line}: more follows the end of the JSON array. "
            "Give one array of objects a file, or one object a line."
        )
