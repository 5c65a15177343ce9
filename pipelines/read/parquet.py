"""Read Parquet by row groups, and only the columns that are needed."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from pipelines.read.parquet_file import footer_of, opened
from pipelines.read.parquet_rows import is_number_list, parts_of
from pipelines.read.records import BadRecord, MissingField, RecordBatch, RecordParser
from schemas.errors import InputError
from schemas.sources import Piece, Source

SUFFIXES: tuple[str, ...] = (".parquet", ".pq")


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


def cut(source: Source, head: bytes, task_size: int) -> list[Piece]:
    """Cut a file into runs of row groups, each of about `task_size` bytes once decompressed."""
    with footer_of(source) as table:
        groups = _groups(table, source)
    pieces, start, stored, size = [], 0, 0, 0
    for stop, group in enumerate(groups, 1):
        stored, size = stored + group.stored, size + group.size
        if size >= task_size or stop == len(groups):
            pieces.append(Piece(source=source, size=stored, start=start, stop=stop))
            start, stored, size = stop, 0, 0
    return pieces or [Piece(source=source, size=source.size)]


def place(piece: Piece, line: int) -> str:
    with footer_of(piece.source) as table:
        rows_before = sum(group.rows for group in _groups(table, piece.source)[: piece.start])
    return f"{piece.source.url}, row {rows_before + line + 1}"


def metadata(source: Source) -> dict[bytes, bytes]:
    with footer_of(source) as table:
        return dict(table.schema_arrow.metadata or {})


def fields(source: Source) -> list[str]:
    with footer_of(source) as table:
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
    with opened(file, piece.source, parser.paths) as table:
        found = _paths(table.schema_arrow)
        wanted = [path for path in parser.paths if any(f"{name}.".startswith(f"{path}.") for name in found)]
        # With none of the columns there, one is read all the same, so that each row is counted as a reject.
        columns, line = wanted or found[:1], 0
        for number, (total, _, stored) in list(enumerate(_groups(table, piece.source)))[piece.start : piece.stop]:
            first = line
            for part in parts_of(table, number, columns, batch_bytes):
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


def _parsed(rows: Any, first: int, parser: RecordParser, found: list[str]) -> RecordBatch:
    batch = RecordBatch(size=rows.nbytes)
    batch.tally.lines = rows.num_rows
    records: list[dict[str, Any]] = [{} for _ in range(rows.num_rows)]
    undecodable = set()
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        values = _values(column)
        if UnicodeDecodeError in map(type, values):
            undecodable |= {line for line, value in enumerate(values, first) if isinstance(value, UnicodeDecodeError)}
        for record, value in zip(records, values, strict=True):
            record[name] = value
    for line, record in enumerate(records, first):
        try:
            if line in undecodable:
                raise BadRecord("it is not valid UTF-8")
            batch.add(line, parser.parse(record))
        except MissingField as error:
            batch.rejects.append((line, error.reason(found)))
        except BadRecord as error:
            batch.rejects.append((line, str(error)))
    return batch


def _values(column: Any) -> list[Any]:
    """Convert a column's values. Lists of numbers stay arrays, and text that does not decode becomes its error."""
    import pyarrow

    column_type = column.type
    if is_number_list(column_type):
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
