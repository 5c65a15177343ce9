"""Read a .txt or .md file as one record. A BOM is dropped, and each line ends in a line feed."""

from collections.abc import Iterator
from typing import IO

from formats.sniff import Content
from pipelines.read.heads import TEXT_SUFFIXES, Head, check_text, decompressed, head_of
from pipelines.read.records import BATCH_BYTES, RecordBatch, RecordParser, add_record
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size


def recognises(head: Head) -> bool:
    return head.goes_by_name(TEXT_SUFFIXES)


def place(piece: Piece, line: int) -> str:
    return piece.source.url


def fields(source: Source, paths: tuple[str, ...]) -> list[str]:
    """Name the file's one field: as the only one that is wanted, whatever that is."""
    return list(paths) if len(paths) == 1 else ["text"]


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    source = piece.source
    data = _content(file, source, max_record)
    batch = RecordBatch(size=len(data), stored=source.size)
    batch.tally.lines = 1
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        byte, line = error.object[error.start], error.object.count(b"\n", 0, error.start) + 1
        batch.rejects.append((0, f"it is not valid UTF-8 (byte 0x{byte:02x} in line {line})"))
    else:
        found = fields(source, parser.paths)
        add_record(batch, 0, {found[0]: text.replace("\r\n", "\n").replace("\r", "\n")}, parser, found)
        del text
    del data
    yield batch


def _content(file: IO[bytes], source: Source, max_record: int) -> bytearray:
    head = head_of(file, source.url, source.name)
    if head.content is not Content.HTML:  # Markdown may start with a tag.
        check_text(head, source, "UTF-8 text")
    stream, data = decompressed(file, source.url, source.name), bytearray()
    while len(data) <= max_record and (chunk := stream.read(BATCH_BYTES)):
        data += chunk
    if len(data) > max_record:
        raise InputError(
            f"{source.url} is one document, and is over {format_size(max_record)}. "
            "Split it into files, or raise --max-record-size."
        )
    return data
