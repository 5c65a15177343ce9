"""Parquet: read by row groups, only the columns that are needed, and with as few requests as a store allows."""

import contextlib
import io
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from formats import storage
from formats.storage.store import READ_AHEAD
from pipelines.read.archives import open_source
from pipelines.read.arrow_rows import check_size, column_paths, halved, is_number_list, parse_rows
from pipelines.read.file_format import FileFormat
from pipelines.read.heads import Head
from pipelines.read.records import RecordBatch, RecordParser, WrongFormat, paths_to_read, top_keys
from schemas.errors import InputError
from schemas.sources import Piece, Source

_MAGIC = b"PAR1"
_TRAILER_SIZE = 8  # The footer's length, and the magic.
_LEAST_TAIL, _MOST_TAIL = 64 << 10, 1 << 20
# The key under which Arrow stores its own types, after the key's length, and another key that is as long.
_ARROW_TYPES, _UNKNOWN_KEY = b"\x0cARROW:schema", b"\x0cARROW:hidden"
_MOST_ROWS = 4096
# Rows decoded in one call, which costs 4 µs. Where long rows follow short ones, so many are in memory at once.
_STEP = 8


class Parquet(FileFormat):
    name = "Parquet"
    suffixes = (".parquet", ".pq")
    magic = (_MAGIC,)

    def recognises(self, head: Head) -> bool:
        return head.data.startswith(_MAGIC) and not head.is_compressed

    def cut(self, source: Source, head: Head, task_size: int) -> list[Piece]:
        return cut_by_row_groups(source, task_size)

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]:
        with _opened(file, piece.source, parser) as table:
            found = column_paths(table.schema_arrow)
            paths = paths_to_read(parser, table.schema_arrow.names)
            wanted = [path for path in paths if any(f"{name}.".startswith(f"{path}.") for name in found)]
            wanted += [name for name in found if any(path.startswith(f"{name}.") for path in paths)]  # A map, or JSON.
            # With none of the columns there, one is read all the same, so that each row is counted as a reject.
            columns, line = wanted or found[:1], 0
            for number, (total, _, stored) in list(enumerate(_groups(table, piece.source)))[piece.start : piece.stop]:
                first = line
                for part in _parts_of(table, number, columns, batch_bytes):
                    check_size(part, max_record, partial(self.place, piece, line))
                    batch = parse_rows(part, line, parser, found)
                    batch.stored = stored * part.num_rows // max(total, 1)
                    line += part.num_rows
                    yield batch
                if line - first != total:
                    raise OSError(f"row group {number} gave {line - first:,} of its {total:,} rows")

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        with _footer_of(source) as table:
            return column_paths(table.schema_arrow)

    def place(self, piece: Piece, line: int) -> str:
        with _footer_of(piece.source) as table:
            rows_before = sum(group.rows for group in _groups(table, piece.source)[: piece.start])
        return f"{piece.source.url}, row {rows_before + line + 1}"


class _RowGroup(NamedTuple):
    """`size` is its bytes once decompressed, and `stored` its share of the file's."""

    rows: int
    size: int
    stored: int


def _groups(table: Any, source: Source) -> list[_RowGroup]:
    """Measure each row group.

    Its share is not read from the columns' metadata, since pyarrow aborts the process where that is damaged.
    """
    groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
    sizes = [max(group.total_byte_size, 1) for group in groups]
    total = sum(sizes)
    shares = [source.size * size // total for size in sizes]
    return list(map(_RowGroup, [group.num_rows for group in groups], sizes, shares))


def cut_by_row_groups(source: Source, task_size: int) -> list[Piece]:
    """Cut a file into runs of row groups, each of about `task_size` bytes once decompressed."""
    with _footer_of(source) as table:
        groups = _groups(table, source)
    pieces, start, stored, size = [], 0, 0, 0
    for stop, group in enumerate(groups, 1):
        stored, size = stored + group.stored, size + group.size
        if size >= task_size or stop == len(groups):
            pieces.append(Piece(source=source, size=stored, start=start, stop=stop))
            start, stored, size = stop, 0, 0
    return pieces or [Piece(source=source, size=source.size)]


def metadata(source: Source) -> dict[bytes, bytes]:
    with _footer_of(source) as table:
        return dict(table.schema_arrow.metadata or {})


@contextlib.contextmanager
def _footer_of(source: Source) -> Iterator[Any]:
    """Open a file for what its footer says."""
    import pyarrow.parquet

    with open_source(source, buffered=False) as file, _explaining(source):
        yield pyarrow.parquet.ParquetFile(io.BytesIO(_read_footer(file, source)))


@contextlib.contextmanager
def _opened(file: IO[bytes], source: Source, parser: RecordParser) -> Iterator[Any]:
    """Open a file to read the columns that the parser needs."""
    import pyarrow
    import pyarrow.parquet

    is_local = storage.is_local(source.url)
    if not is_local and source.size <= READ_AHEAD:
        file = io.BytesIO(file.read(source.size))
    with _explaining(source), contextlib.ExitStack() as stack:
        metadata = _metadata(_read_footer(file, source), parser)
        if is_local and source.url.isascii() and not source.member:  # Arrow reads a path without the GIL.
            file = stack.enter_context(pyarrow.OSFile(source.url))
        # Columns that are read in turns each use up all that a request brings.
        buffer_size = 4 << 20 if is_local else READ_AHEAD
        yield pyarrow.parquet.ParquetFile(
            file, metadata=metadata, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
        )


@contextlib.contextmanager
def _explaining(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source.url}, a Parquet file, is cut short or damaged ({error}). Download it again."
        ) from None


def _read_footer(file: IO[bytes], source: Source) -> bytes:
    """Read the footer with its trailer. The first read guesses its size from the file's."""
    guess = min(max(source.size // 256, _LEAST_TAIL), _MOST_TAIL)
    tail_start = file.seek(max(source.size - guess, 0))
    tail = file.read(guess)
    if not tail.endswith(_MAGIC):
        file.seek(0)
        if file.read(len(_MAGIC)) != _MAGIC:
            raise WrongFormat
        raise OSError("it does not end in a footer")
    size = int.from_bytes(tail[-_TRAILER_SIZE : -len(_MAGIC)], "little") + _TRAILER_SIZE
    if size > source.size:
        raise OSError("its footer claims to be longer than the file")
    if size <= len(tail):
        return tail[-size:]
    start = file.seek(source.size - size)
    return file.read(tail_start - start) + tail


def _metadata(footer: bytes, parser: RecordParser) -> Any:
    """Parse a footer so that no column that the parser needs is read as an Arrow dictionary.

    Each batch of such a column comes with a copy of all its row group's values so far. pyarrow has no option against
    it, so the stored Arrow types are hidden, which leaves Parquet's own.
    """
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(io.BytesIO(footer))
    names = top_keys(paths_to_read(parser, table.schema_arrow.names))
    if any(column.name in names and "dictionary<" in str(column.type) for column in table.schema_arrow):
        table = pyarrow.parquet.ParquetFile(io.BytesIO(footer.replace(_ARROW_TYPES, _UNKNOWN_KEY)))
    return table.metadata


def _parts_of(table: Any, group: int, columns: list[str], batch_bytes: int) -> Iterator[Any]:
    """Yield a row group's rows as Arrow batches, each near `batch_bytes` or of one record.

    A footer cannot say how many rows that is. It gives the size of a group as encoded, where a text that is repeated
    counts once, and says nothing of how that size is spread over the rows.
    """
    number_lists = sum(column.name in columns and is_number_list(column.type) for column in table.schema_arrow)
    read = _by_average if number_lists > 1 else _by_steps  # Several are token ids and their masks.
    for rows in read(table, group, columns, batch_bytes):
        yield from halved(rows, batch_bytes)


def _by_average(table: Any, group: int, columns: list[str], batch_bytes: int) -> Iterator[Any]:
    """Size the batches by the footer's average row.

    One record with a mask gives its whole batch one, so batches that end elsewhere could change a dataset's id.
    """
    measures = table.metadata.row_group(group)
    count = batch_bytes * measures.num_rows // max(measures.total_byte_size, 1)
    yield from table.iter_batches(max(1, min(count, _MOST_ROWS)), [group], columns, use_threads=False)


def _by_steps(table: Any, group: int, columns: list[str], batch_bytes: int) -> Iterator[Any]:
    """Decode a few rows at a time, or one while they are long, and gather them."""
    gathered: list[Any] = []
    gathered_bytes, step = 0, 1
    for rows in table.iter_batches(step, [group], columns, use_threads=False):
        size = rows.get_total_buffer_size()
        next_step = _STEP if size * _STEP <= batch_bytes * step else 1
        if next_step != step:
            step = next_step
            table.reader.set_batch_size(step)  # Arrow looks it up anew for each batch.
        if gathered and (gathered_bytes + size > batch_bytes or len(gathered) * _STEP >= _MOST_ROWS):
            yield _concatenated(gathered)
            gathered, gathered_bytes = [], 0
        if size > batch_bytes:
            yield rows
        else:
            gathered.append(rows)
            gathered_bytes += size
    if gathered:
        yield _concatenated(gathered)


def _concatenated(batches: list[Any]) -> Any:
    import pyarrow

    return pyarrow.Table.from_batches(batches).combine_chunks().to_batches()[0]
