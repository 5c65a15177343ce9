"""Turn rows in Arrow's memory layout, from a Parquet or an Arrow file, into records."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from pipelines.read.records import RecordBatch, RecordParser, add_record, top_keys
from schemas.errors import InputError

_Restorer = Callable[[Any], Any]


def column_paths(schema: Any) -> list[str]:
    """List the columns, and a struct's by their dotted paths."""
    import pyarrow

    paths = []
    for column in schema:
        inner = column_paths(column.type) if pyarrow.types.is_struct(column.type) else []
        paths += [f"{column.name}.{path}" for path in inner] or [column.name]
    return paths


def is_number_list(column_type: Any) -> bool:
    import pyarrow

    inner = getattr(column_type, "value_type", None)
    return inner is not None and (pyarrow.types.is_integer(inner) or pyarrow.types.is_boolean(inner))


def halved(rows: Any, batch_bytes: int) -> Iterator[Any]:
    """Halve rows until each part is near `batch_bytes`, or one record."""
    pending = [rows]
    while pending:
        part = pending.pop()
        if part.num_rows > 1 and part.nbytes > 2 * batch_bytes:
            pending += [part.slice(part.num_rows // 2), part.slice(0, part.num_rows // 2)]
        else:
            yield part


def check_size(rows: Any, max_record: int, place: Callable[[], str]) -> None:
    if rows.nbytes > max_record and rows.num_rows == 1:
        raise InputError(
            f"{place()}: the record has {rows.nbytes:,} bytes, which is over the limit. Raise --max-record-size."
        )


def parse_rows(rows: Any, first: int, parser: RecordParser, found: list[str]) -> RecordBatch:
    """Parse rows, of which the first has the number `first`. `found` are the paths of all the file's columns."""
    batch = RecordBatch(size=rows.nbytes)
    batch.tally.lines = rows.num_rows
    records: list[dict[str, Any]] = [{} for _ in range(rows.num_rows)]
    undecodable = set()
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        values = _values(column)
        if UnicodeDecodeError in map(type, values):
            faulty = [number for number, value in enumerate(values) if isinstance(value, UnicodeDecodeError)]
            is_needed = name in top_keys(parser.paths)  # Any other column may hold bytes, such as an image.
            for number in faulty:
                values[number] = None if is_needed else values[number].object
            if is_needed:
                undecodable |= {first + number for number in faulty}
        if restore := _restorer(column.type, name, parser.paths):
            values = [value and restore(value) for value in values]
        for record, value in zip(records, values, strict=True):
            record[name] = value
    for line, record in enumerate(records, first):
        if line in undecodable:
            batch.rejects.append((line, "it is not valid UTF-8"))
        else:
            add_record(batch, line, record, parser, found)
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


def _restorer(value_type: Any, path: str, wanted: tuple[str, ...]) -> _Restorer | None:
    """Give what makes a value of this type, if not empty, the JSON that it was made from. None means that it is."""
    import pyarrow

    if pyarrow.types.is_struct(value_type):
        return _struct_restorer(value_type, path, wanted)
    if pyarrow.types.is_map(value_type):
        restore_item = _restorer(value_type.item_type, f"{path}[]", wanted) or _unchanged
        return lambda items: {key: item and restore_item(item) for key, item in items}
    if getattr(value_type, "extension_name", None) == "arrow.json" and path not in wanted:
        return _loaded
    inner = getattr(value_type, "value_type", None)
    if inner is not None and (restore := _restorer(inner, f"{path}[]", wanted)):
        return lambda items: [item and restore(item) for item in items]
    return None


def _struct_restorer(struct_type: Any, path: str, wanted: tuple[str, ...]) -> _Restorer:
    """Drop a struct's nulls: each row has every key of any row. A wanted field stays, to be reported as null."""
    restorers = {
        field.name: _restorer(field.type, f"{path}.{field.name}", wanted) or _unchanged for field in struct_type
    }
    kept = {name for name in restorers if f"{path}.{name}" in wanted}
    return lambda struct: {
        name: value and restorers[name](value) for name, value in struct.items() if value is not None or name in kept
    }


def _unchanged(value: Any) -> Any:
    return value


def _loaded(text: str) -> Any:
    """Parse a value of Arrow's JSON type, which `datasets` uses for objects whose keys or types vary."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
