"""Turn rows in Arrow's memory layout, from a Parquet or an Arrow file, into records."""

import contextlib
import datetime
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from pipelines.read.records import RecordBatch, RecordParser, add_record, top_keys
from schemas.errors import InputError

_Restorer = Callable[[Any], Any]


class NarrowFloat(float):
    """A number that is compared or kept, and that was stored with less precision than Python's."""

    stored_type: ClassVar[type[np.floating[Any]]]

    @classmethod
    def rounded(cls, number: float) -> float:
        """Give a number as this type would store it, if it can."""
        with np.errstate(all="ignore"):
            stored = float(cls.stored_type(number))
        return stored if math.isfinite(stored) else number


class _Float16(NarrowFloat):
    stored_type = np.float16


class _Float32(NarrowFloat):
    stored_type = np.float32


class Cell(str):
    """A kept field from a table or a folder's name, where a number is text like any other."""


class DecimalCommaText(Cell):
    """A cell that is compared or kept, from a table with semicolons. Where those are usual, 1.234 is a whole number."""


class _NanoDatetime(datetime.datetime):
    """`nanosecond` counts from its microsecond, as in pandas."""

    nanosecond = 0


class _NanoTime(datetime.time):
    nanosecond = 0


def kept_keys(parser: RecordParser, keys: Iterable[str]) -> set[str]:
    """Choose, among a record's keys, those that become columns."""
    kept = getattr(parser, "kept_paths", ())
    return set(keys if "*" in kept else top_keys(kept)).intersection(keys).difference(parser.paths)


def compared_keys(parser: RecordParser) -> list[str]:
    """List the keys of a record that `--where` looks into."""
    return top_keys(getattr(parser, "compared_paths", parser.further_paths or ()))


def compared_values(column: Any) -> list[Any]:
    """Convert a stored column for `--where`, as the same field of a Parquet file would be."""
    restore = _restorer(column.type, "", (), is_compared=True)
    values = column.to_pylist()
    return [value and restore(value) for value in values] if restore else list(values)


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
    if inner is None or _is_encoded(column_type):
        return False
    return bool(pyarrow.types.is_integer(inner) or pyarrow.types.is_boolean(inner))


def _is_encoded(value_type: Any) -> bool:
    """Tell whether a type's `value_type` is that of its values themselves, and not of their items."""
    import pyarrow

    return bool(pyarrow.types.is_dictionary(value_type) or pyarrow.types.is_run_end_encoded(value_type))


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
    batch.counts.lines = rows.num_rows
    records: list[dict[str, Any]] = [{} for _ in range(rows.num_rows)]
    undecodable, compared = set(), {*compared_keys(parser), *kept_keys(parser, rows.schema.names)}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        values = _values(column)
        if UnicodeDecodeError in map(type, values):
            faulty = [number for number, value in enumerate(values) if isinstance(value, UnicodeDecodeError)]
            is_needed = name in top_keys(parser.paths)  # Any other column may hold bytes, such as an image.
            for number in faulty:
                values[number] = None if is_needed else values[number].object
            if is_needed:
                undecodable |= {first + number for number in faulty}
        if restore := _restorer(column.type, name, parser.paths, name in compared):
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
    with contextlib.suppress(ValueError, OverflowError):
        return list(column.to_pylist())
    values = []
    for cell in column:
        try:
            values.append(_value(cell))
        except UnicodeDecodeError as error:
            values.append(error)
    return values


def _value(cell: Any) -> Any:
    """Convert a value that may hold a time which Python's types cannot: one with nanoseconds, or past the year 9999."""
    import pyarrow

    if not cell.is_valid:
        return None
    if _is_encoded(cell.type):
        return _value(cell.value)
    if pyarrow.types.is_struct(cell.type):
        return {name: _value(inner) for name, inner in cell.items()}
    if pyarrow.types.is_map(cell.type):
        return [(_value(pair[0]), _value(pair[1])) for pair in cell.values]
    if isinstance(cell, pyarrow.ListScalar):
        return list(map(_value, cell.values))
    if getattr(cell.type, "unit", None) == "ns":
        return _with_nanoseconds(cell)
    try:
        return cell.as_py()
    except OverflowError:  # Databases write their dates of "infinity" so.
        limits = datetime.timedelta if pyarrow.types.is_duration(cell.type) else datetime.datetime
        return limits.max if cell.value > 0 else limits.min


def _with_nanoseconds(cell: Any) -> Any:
    import pyarrow

    microseconds, nanosecond = divmod(cell.value, 1000)
    value: _NanoDatetime | _NanoTime
    if pyarrow.types.is_timestamp(cell.type):
        whole = pyarrow.scalar(microseconds, pyarrow.timestamp("us", cell.type.tz)).as_py()
        value = _NanoDatetime.combine(whole.date(), whole.timetz())
    elif pyarrow.types.is_time(cell.type):
        whole = pyarrow.scalar(microseconds, pyarrow.time64("us")).as_py()
        value = _NanoTime(whole.hour, whole.minute, whole.second, whole.microsecond)
    else:
        return datetime.timedelta(microseconds=microseconds)
    value.nanosecond = nanosecond
    return value


def _restorer(value_type: Any, path: str, wanted: tuple[str, ...], is_compared: bool) -> _Restorer | None:
    """Give what makes a value of this type, if not empty, the JSON that it was made from. None means that it is.

    In a column that `is_compared`, a float also keeps its width.
    """
    import pyarrow

    if _is_encoded(value_type):
        return _restorer(value_type.value_type, path, wanted, is_compared)
    if is_compared and pyarrow.types.is_floating(value_type):
        return {16: _Float16, 32: _Float32}.get(value_type.bit_width)
    if pyarrow.types.is_struct(value_type):
        return _struct_restorer(value_type, path, wanted, is_compared)
    if pyarrow.types.is_map(value_type):
        restore_item = _restorer(value_type.item_type, f"{path}[]", wanted, is_compared) or _unchanged
        return lambda items: {key: item and restore_item(item) for key, item in items}
    if getattr(value_type, "extension_name", None) == "arrow.json" and path not in wanted:
        return _loaded
    inner = getattr(value_type, "value_type", None)
    if inner is not None and (restore := _restorer(inner, f"{path}[]", wanted, is_compared)):
        return lambda items: [item and restore(item) for item in items]
    return None


def _struct_restorer(struct_type: Any, path: str, wanted: tuple[str, ...], is_compared: bool) -> _Restorer:
    """Drop a struct's nulls: each row has every key of any row. A wanted field stays, to be reported as null."""
    restorers = {
        field.name: _restorer(field.type, f"{path}.{field.name}", wanted, is_compared) or _unchanged
        for field in struct_type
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
