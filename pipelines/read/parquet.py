"""Read Parquet by row groups, and only the columns that are needed."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from formats import storage
from pipelines.read.records import BadRecord, MissingField, RecordBatch, RecordParser
from schemas.errors import InputError
from schemas.sources import Piece, Source


class _RowGroup(NamedTuple):
    """`size` is its bytes once decompressed, and `stored` its share of the file's."""

    rows: int
    size: int
    stored: int


@contextlib.contextmanager
def _opened(file: IO[bytes], source: Source) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    # Arrow reads a local file itself, without the GIL, where it can spell the path.
    native = storage.is_local(source.url) and source.url.isascii()
    try:
        with pyarrow.OSFile(source.url) if native else contextlib.nullcontext(file) as stream:
            options = {"buffer_size": 4 << 20, "pre_buffer": False, "page_checksum_verification": True}
            yield pyarrow.parquet.ParquetFile(stream, **options)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source.url}, a Parquet file, is cut short or damaged ({error}). Download it again."
        ) from None


@contextlib.contextmanager
def _footer(source: Source) -> Iterator[Any]:
    with storage.reader(source.address, source.size, buffered=False) as file, _opened(file, source) as table:
        yield table


def _groups(table: Any, source: Source) -> list[_RowGroup]:
    """Measure each row group.

    Its share is not read from the columns' metadata, since pyarrow aborts the process where that is damaged.
    """
    groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
    sizes = [max(group.total_byte_size, 1) for group in groups]
    total = sum(sizes)
    shares = [source.size * size // total for size in sizes]
    return list(map(_RowGroup, [group.num_rows for group in groups], sizes, shares))


def cut(source: Source, head: bytes, task_size: int) -> list[Piece]:
    """Cut a file into runs of row groups, each of about `task_size` bytes once decompressed."""
    with _footer(source) as table:
        groups = _groups(table, source)
    pieces, start, stored, size = [], 0, 0, 0
    for stop, group in enumerate(groups, 1):
        stored, size = stored + group.stored, size + group.size
        if size >= task_size or stop == len(groups):
            pieces.append(Piece(source=source, size=stored, start=start, stop=stop))
            start, stored, size = stop, 0, 0
    return pieces or [Piece(source=source, size=source.size)]


def place(piece: Piece, line: int) -> str:
    with _footer(piece.source) as table:
        rows_before = sum(group.rows for group in _groups(table, piece.source)[: piece.start])
    return f"{piece.source.url}, row {rows_before + line + 1}"


def metadata(source: Source) -> dict[bytes, bytes]:
    with _footer(source) as table:
        return dict(table.schema_arrow.metadata or {})


def fields(source: Source) -> list[str]:
    with _footer(source) as table:
        return _paths(table.schema_arrow)


def _paths(schema: Any) -> list[str]:
    """List the columns, and a struct's by their dotted paths."""
    import pyarrow

    paths = []
    for column in schema:
        inner = _paths(column.type) if pyarrow.types.is_struct(column.type) else []
        paths += [f"{column.name}.{path}" for path in inner] or [column.name]
    return paths


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    with _opened(file, piece.source) as table:
        found = _paths(table.schema_arrow)
        columns = [path for path in parser.paths if any(f"{name}.".startswith(f"{path}.") for name in found)]
        line = 0
        for number, (total, size, stored) in list(enumerate(_groups(table, piece.source)))[piece.start : piece.stop]:
            count, first = max(1, min(batch_bytes * total // size, 4096)), line
            # With none of the columns there, one is read all the same, so that each row is counted as a reject.
            for rows in table.iter_batches(count, [number], columns or found[:1], use_threads=False):
                for part in _parts(rows, batch_bytes):
                    if part.nbytes > max_record and part.num_rows == 1:
                        raise InputError(
                            f"{place(piece, line)}: the record has "
                            f"{part.nbytes:,} bytes, which is over the limit. Raise --max-record-size."
                        )
                    batch = _parsed(part, line, parser, found)
                    batch.stored = stored * part.num_rows // max(total, 1)
                    line += part.num_rows
                    yield batch
            if line - first != total:
                raise OSError(f"row group {number} gave {line - first:,} of its {total:,} rows")


def _parts(rows: Any, batch_bytes: int) -> Iterator[Any]:
    """Halve the rows until each part is near the batch size or is one record: a footer gives averages only."""
    import pyarrow

    plain = [
        column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column for column in rows.columns
    ]
    pending = [pyarrow.RecordBatch.from_arrays(plain, rows.schema.names)]
    while pending:
        part = pending.pop()
        if part.num_rows > 1 and part.nbytes > 2 * batch_bytes:
            pending += [part.slice(part.num_rows // 2), part.slice(0, part.num_rows // 2)]
        else:
            yield part


def _parsed(rows: Any, first: int, parser: RecordParser, found: list[str]) -> RecordBatch:
    batch = RecordBatch(size=rows.nbytes)
    batch.tally.lines = rows.num_rows
    names = rows.schema.names
    for line, values in enumerate(zip(*map(_values, rows.columns), strict=True), first):
        try:
            if UnicodeDecodeError in map(type, values):
                raise BadRecord("it is not valid UTF-8")
            batch.add(line, parser.parse(dict(zip(names, values, strict=True))))
        except MissingField as error:
            batch.rejects.append((line, error.reason(found)))
        except BadRecord as error:
            batch.rejects.append((line, str(error)))
    return batch


def _values(column: Any) -> list[Any]:
    """Convert a column's values. Lists of numbers stay arrays, and text that does not decode becomes its error."""
    import pyarrow

    column_type = column.type
    inner = getattr(column_type, "value_type", None)
    if inner is not None and (pyarrow.types.is_integer(inner) or pyarrow.types.is_boolean(inner)):
        if not column.flatten().null_count:
            return list(column.to_numpy(zero_copy_only=False))
    elif pyarrow.types.is_binary(column_type) or pyarrow.types.is_large_binary(column_type):
        column = column.view(pyarrow.string() if pyarrow.types.is_binary(column_type) else pyarrow.large_string())
    with contextlib.suppress(UnicodeDecodeError):
        return list(column.to_pylist())
    values = []
    for cell in column:
        try:
            values.append(cell.as_py())
        except UnicodeDecodeError as error:
            values.append(error)
    return values
