"""Read a piece of any source as batches, with the reader that its content calls for."""

from collections.abc import Generator, Iterator

from formats import storage
from formats.faults import reporting
from formats.peers import read_documents
from pipelines import jsonl, parquet
from pipelines.batch import BATCH_BYTES, Batch, RecordParser
from schemas.errors import InputError
from schemas.job import Piece, Source

_PARQUET_MAGIC = b"PAR1"


def is_parquet(source: Source) -> bool:
    return storage.read(source.url, 0, len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def read_piece(
    piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int = BATCH_BYTES
) -> Generator[Batch, None, None]:
    source = piece.source
    if piece.layout is not None:
        yield from _token_batches(piece, max_record)
        return
    with storage.reader(source.url, source.size) as file, reporting("read", source.url):
        if piece.start:
            reader = parquet if is_parquet(source) else jsonl
        else:
            reader = parquet if file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC else jsonl
            file.seek(0)
        yield from reader.read(file, piece, parser, max_record, batch_bytes)


def check_unchanged(source: Source) -> None:
    found = storage.stat(source.url)
    stamped = not source.stamp.startswith(storage.UNKNOWN_STAMP)
    if found is None or found.size != source.size or (stamped and found.stamp != source.stamp):
        raise InputError(f"{source.url} changed while it was read. Run the command again once it is complete.")


def place(piece: Piece, line: int) -> str:
    """Where a line of a piece lies in its file, in words."""
    url = piece.source.url
    if piece.layout is not None:
        if piece.layout["format"] == "llmc":
            return f"{url}, document {line + 1} after token {piece.start}"
        return f"{url}, document {piece.start + line + 1}"
    if is_parquet(piece.source):
        return f"{url}, row {parquet.rows_before(piece) + line + 1}"
    return f"{url}, line {jsonl.lines_before(piece) + line + 1}"


def _token_batches(piece: Piece, max_record: int) -> Iterator[Batch]:
    line = 0
    for documents in read_documents(piece, max_record):
        size = documents.tokens.nbytes
        batch = Batch(lines=list(range(line, line + len(documents))), size=size, stored=size, documents=documents)
        batch.tally.lines = len(documents)
        line += len(documents)
        yield batch
