"""Read Parquet by row groups, and only the columns that are needed."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from pipelines.read.columns import check_size, column_paths, parse_rows
from pipelines.read.heads import Head
from pipelines.read.parquet_file import MAGIC, footer_of, opened
from pipelines.read.parquet_rows import parts_of
from pipelines.read.records import RecordBatch, RecordParser, paths_to_read
from schemas.sources import Piece, Source

SUFFIXES = (".parquet", ".pq")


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


def recognises(head: Head) -> bool:
    return head.data.startswith(MAGIC) and not head.is_compressed


def cut(source: Source, head: Head | None, task_size: int) -> list[Piece]:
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


def fields(source: Source, paths: tuple[str, ...]) -> list[str]:
    with footer_of(source) as table:
        return column_paths(table.schema_arrow)


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    with opened(file, piece.source, parser) as table:
        found = column_paths(table.schema_arrow)
        paths = paths_to_read(parser, table.schema_arrow.names)
        wanted = [path for path in paths if any(f"{name}.".startswith(f"{path}.") for name in found)]
        wanted += [name for name in found if any(path.startswith(f"{name}.") for path in paths)]  # A map, or JSON.
        # With none of the columns there, one is read all the same, so that each row is counted as a reject.
        columns, line = wanted or found[:1], 0
        for number, (total, _, stored) in list(enumerate(_groups(table, piece.source)))[piece.start : piece.stop]:
            first = line
            for part in parts_of(table, number, columns, batch_bytes):
                check_size(part, max_record, partial(place, piece, line))
                batch = parse_rows(part, line, parser, found)
                batch.stored = stored * part.num_rows // max(total, 1)
                line += part.num_rows
                yield batch
            if line - first != total:
                raise OSError(f"row group {number} gave {line - first:,} of its {total:,} rows")
