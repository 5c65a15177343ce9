"""Cut and read any source, by the table of file formats."""

import contextlib
import io
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import IO, Protocol, runtime_checkable

from formats import storage
from formats.peers import read_documents
from formats.sniff import Content
from formats.storage.faults import reporting
from pipelines.read import arrow, delimited, json_array, json_object, jsonl, parquet, plain_text
from pipelines.read.archives import SourceOpener
from pipelines.read.heads import Head, fetch_head, fetch_plain_head, head_of
from pipelines.read.partitions import with_partition
from pipelines.read.records import BATCH_BYTES, RecordBatch, RecordParser, WrongFormat
from schemas.errors import InputError
from schemas.sources import Piece, Source


class FileFormat(Protocol):
    """What the module of a file format provides."""

    def recognises(self, head: Head) -> bool: ...

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]: ...

    def place(self, piece: Piece, line: int) -> str:
        """Say where a line of a piece, from 0, lies in its file."""

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        """List the fields of a file from which `paths` are wanted."""


@runtime_checkable
class DivisibleFormat(Protocol):
    """A format whose files can be read from the middle, unless they are compressed, archived or not UTF-8."""

    def cut(self, source: Source, head: Head, task_size: int) -> list[Piece]:
        """Cut a file that is larger than a task."""


# A file has the first format that recognises it.
FILE_FORMATS: tuple[FileFormat, ...] = (parquet, arrow, delimited, plain_text, json_array, json_object, jsonl)
_TINY_FILE = 64 << 10  # Bytes. Such files are fetched whole, some hundreds ahead of their turn.


def format_of(source: Source) -> FileFormat:
    return _format_by(fetch_head(source))


def common_fields(sources: Sequence[Source], paths: tuple[str, ...]) -> list[str]:
    """List the fields of some sources' first records, the commonest first."""
    stride = -(-len(sources) // 16)
    found = Counter(name for source in sources[::stride] for name in format_of(source).fields(source, paths))
    from_folders = (name for source in sources[::stride] for name, _ in source.partition)
    return list(dict.fromkeys([*(name for name, _ in found.most_common(40)), *from_folders]))


def _format_by(head: Head) -> FileFormat:
    return next(file_format for file_format in FILE_FORMATS if file_format.recognises(head))


def _is_named_parquet(source: Source) -> bool:
    """Such a file goes to its reader unseen, which saves a request. The reader may raise `WrongFormat`."""
    return source.name.lower().endswith(parquet.SUFFIXES)


def is_seekable(source: Source) -> bool:
    """Tell whether a file can be read from any byte, as only plain JSONL can."""
    if _is_named_parquet(source):
        return False
    head = fetch_plain_head(source)
    if head is None or head.content is not Content.JSONL:
        return False
    file_format = _format_by(head)
    return file_format is jsonl or (file_format is json_object and json_object.has_lines(source, head))


def cut_records(source: Source, task_size: int) -> list[Piece]:
    """Cut a file of records into pieces. One that fits a task is not even opened."""
    whole = [Piece(source=source, size=source.size)]
    if source.size <= task_size or source.member:
        return whole
    if _is_named_parquet(source):
        with contextlib.suppress(WrongFormat):
            return parquet.cut(source, None, task_size)
    head = fetch_plain_head(source)
    if head is None:
        return whole
    file_format = _format_by(head)
    return file_format.cut(source, head, task_size) if isinstance(file_format, DivisibleFormat) else whole


def read_pieces(
    pieces: Sequence[Piece], parser: RecordParser, max_record: int
) -> Generator[tuple[int, RecordBatch], None, None]:
    """Read pieces in turn, and yield each batch with its piece's number."""
    contents = storage.in_parallel(_content_if_tiny, pieces, pieces[0].source.url)
    with SourceOpener() as opener:
        for number, (piece, content) in enumerate(zip(pieces, contents, strict=True)):
            its_parser = with_partition(parser, piece.source) if piece.source.partition else parser
            if content is None:
                batches = _read_piece(opener, piece, its_parser, max_record, BATCH_BYTES, None)
            else:
                batches = _read_file(io.BytesIO(content), piece, its_parser, max_record, BATCH_BYTES)
            for batch in batches:
                yield number, batch


def _content_if_tiny(piece: Piece) -> bytes | None:
    source = piece.source
    if source.size > _TINY_FILE or piece.stop is not None or piece.token_file is not None or source.member:
        return None
    content = storage.read(source.address, 0, source.size + 1)
    if len(content) != source.size:
        raise _changed(source)
    return content


def read_piece(
    piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int = BATCH_BYTES, wanted: int | None = None
) -> Generator[RecordBatch, None, None]:
    """Read a piece. A caller that will stop early says about how many bytes are `wanted`."""
    with SourceOpener() as opener:
        yield from _read_piece(opener, piece, with_partition(parser, piece.source), max_record, batch_bytes, wanted)


def _read_piece(
    opener: SourceOpener, piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int, wanted: int | None
) -> Iterator[RecordBatch]:
    source = piece.source
    if piece.token_file is not None:
        yield from _token_batches(piece, max_record)
        return
    with opener.open(source) as file, reporting("read", source.url):
        if _is_named_parquet(source):
            with contextlib.suppress(WrongFormat):
                yield from parquet.read(file, piece, parser, max_record, batch_bytes)
                return
            file.seek(0)
        # The last batch reaches past the piece's end.
        storage.will_read(file, piece.start + (piece.size if wanted is None else wanted) + 2 * batch_bytes)
        yield from _read_file(file, piece, parser, max_record, batch_bytes)


def _read_file(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    source = piece.source
    # A first piece needs the file's first bytes anyway, so they cost no request.
    head = fetch_head(source) if piece.start else head_of(file, source)
    return _format_by(head).read(file, piece, parser, max_record, batch_bytes)


def check_unchanged(sources: Sequence[Source]) -> None:
    """Refuse a source that is no longer as it was planned. A file in a commit cannot change."""
    changeable = {source.address: source for source in sources if not source.commit}
    states = storage.in_parallel(storage.stat, changeable, sources[0].url)
    for source, found in zip(changeable.values(), states, strict=True):
        size = source.member.archive_size if source.member else source.size
        stamped = not source.stamp.startswith(storage.UNKNOWN_STAMP)
        if found is None or found.size != size or (stamped and found.stamp != source.stamp):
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
