"""Decode a row group in parts of about a batch's size.

A footer cannot say how many rows that is. It gives the size of a group as encoded, where a text that is repeated
counts once, and says nothing of how that size is spread over the rows.
"""

from collections.abc import Iterator
from typing import Any

from pipelines.read.columns import halved, is_number_list

_MOST_ROWS = 4096
# Rows that are decoded unseen. Where long rows follow short ones, so many are in memory at once. A call costs 4 µs.
_STEP = 8


def parts_of(table: Any, group: int, columns: list[str], batch_bytes: int) -> Iterator[Any]:
    """Yield a row group's rows as Arrow batches, each near `batch_bytes` or of one record."""
    read = _by_average if _holds_tokens(table.schema_arrow, columns) else _by_steps
    for rows in read(table, group, columns, batch_bytes):
        yield from halved(rows, batch_bytes)


def _holds_tokens(schema: Any, columns: list[str]) -> bool:
    """Tell whether these are ids beside their masks."""
    return sum(column.name in columns and is_number_list(column.type) for column in schema) > 1


def _by_average(table: Any, group: int, columns: list[str], batch_bytes: int) -> Iterator[Any]:
    """Trust the footer. One record with a mask gives its whole batch one, so other edges could change a shard."""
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
