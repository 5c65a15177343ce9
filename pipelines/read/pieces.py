"""Cut and read any source, by the table of file formats."""

import contextlib
import io
from collections.abc import Generator, Iterator, Sequence
from typing import IO, Protocol

from formats import storage
from formats.peers import read_documents
from formats.sniff import HEAD_SIZE
from formats.storage.faults import reporting
from pipelines.read import jsonl, parquet
from pipelines.read.records import BATCH_BYTES, RecordBatch, RecordParser, WrongFormat
from schemas.errors import InputError
from schemas.sources import Piece, Source


class FileFormat(Protocol):
    """What the module of a file format provides.

    A file with one of its `SUFFIXES` is handed to it unseen, which saves a request. It may then raise `WrongFormat`.
    """

    SUFFIXES: tuple[str, ...]

    def cut(self, source: Source, head: bytes, task_size: int) -> list[Piece]:
        """Cut a file that is larger than a task. `head` is its first bytes, if they were seen."""

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]: ...

    def place(self, piece: Piece, line: int) -> str:
        """Say where a line of a piece, from 0, lies in its file."""

    def fields(self, source: Source) -> list[str]: ...


# A file has the first format whose magic it starts with.
FILE_FORMATS: dict[bytes, FileFormat] = {b"PAR1": parquet, b"": jsonl}
_MAGIC_SIZE = max(map(len, FILE_FORMATS))
_TINY_FILE = 64 << 10  # Bytes. Such files are fetched whole, some hundreds ahead of their turn.


def format_of(source: Source) -> FileFormat:
    return _format_by(storage.read(source.address, 0, _MAGIC_SIZE))


def _format_by(head: bytes) -> FileFormat:
    return FILE_FORMATS[next(filter(head.startswith, FILE_FORMATS))]


def format_by_name(source: Source) -> FileFormat | None:
    name = source.name.lower()
    return next((file_format for file_format in FILE_FORMATS.values() if name.endswith(file_format.SUFFIXES)), None)


def cut_records(source: Source, task_size: int) -> list[Piece]:
    """Cut a file of records into pieces. One that fits a task is not even opened."""
    if source.size <= task_size:
        return [Piece(source=source, size=source.size)]
    if likely := format_by_name(source):
        with contextlib.suppress(WrongFormat):
            return likely.cut(source, b"", task_size)
    head = storage.read(source.address, 0, HEAD_SIZE)
    return _format_by(head).cut(source, head, task_size)


def read_pieces(
    pieces: Sequence[Piece], parser: RecordParser, max_record: int
) -> Generator[tuple[int, RecordBatch], None, None]:
    """Read pieces in turn, and yield each batch with its piece's number."""
    contents = storage.in_parallel(_content_if_tiny, pieces, pieces[0].source.url)
    for number, (piece, content) in enumerate(zip(pieces, contents, strict=True)):
        if content is None:
            batches: Iterator[RecordBatch] = read_piece(piece, parser, max_record)
        else:
            batches = _format_by(content).read(io.BytesIO(content), piece, parser, max_record, BATCH_BYTES)
        for batch in batches:
            yield number, batch


def _content_if_tiny(piece: Piece) -> bytes | None:
    source = piece.source
    if source.size > _TINY_FILE or piece.stop is not None or piece.token_file is not None:
        return None
    content = storage.read(source.address, 0, source.size + 1)
    if len(content) != source.size:
        raise _changed(source)
    return content


def read_piece(
    piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int = BATCH_BYTES
) -> Generator[RecordBatch, None, None]:
    source = piece.source
    if piece.token_file is not None:
        yield from _token_batches(piece, max_record)
        return
    with storage.reader(source.address, source.size) as file, reporting("read", source.url):
        if likely := format_by_name(source):
            with contextlib.suppress(WrongFormat):
                yield from likely.read(file, piece, parser, max_record, batch_bytes)
                return
            file.seek(0)
        if piece.start:
            file_format = format_of(source)
        else:  # These bytes are needed anyway, so they cost no request.
            file_format = _format_by(file.read(_MAGIC_SIZE))
            file.seek(0)
        yield from file_format.read(file, piece, parser, max_record, batch_bytes)


def check_unchanged(sources: Sequence[Source]) -> None:
    """Refuse a source that is no longer as it was planned. A file in a commit cannot change."""
    changeable = [source for source in sources if not source.commit]
    states = storage.in_parallel(storage.stat, [source.url for source in changeable], sources[0].url)
    for source, found in zip(changeable, states, strict=True):
        stamped = not source.stamp.startswith(storage.UNKNOWN_STAMP)
        if found is None or found.size != source.size or (stamped and found.stamp != source.stamp):
            raise _changed(source)


def _changed(source: Source) -> InputError:
    return InputError(f"{source.url} changed while it was read. Run the command again once it is complete.")


def place(piece: Piece, line: int) -> str:
    """Say where a line of a piece lies in its file."""
    if piece.token_file is None:
        return format_of(piece.source).place(piece, line)
    if piece.token_file["format"] == "llmc":
        return f"{piece.source.url}, document {line + 1} after token {piece.start}"
    return f"{piece.source.url}, document {piece.start + line + 1}"


def _token_batches(piece: Piece, max_record: int) -> Iterator[RecordBatch]:
    line = 0
    for documents in read_documents(piece, max_record):
        size, lines = documents.tokens.nbytes, list(range(line, line + len(documents)))
        batch = RecordBatch(lines=lines, size=size, stored=size, documents=documents)
        batch.tally.lines = len(documents)
        line += len(documents)
        yield batch
