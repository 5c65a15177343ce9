"""A column's type: the one that holds all its values, however they differ from file to file.

Whole numbers widen to floats, and objects to the union of their keys. Types with nothing in common become text.
"""

import base64
import datetime
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

MOST_KEYS = 256  # An object with more, such as one that is keyed by ids, becomes JSON text.
# What may stay of a text in the columns of a record that went for privacy: a URL, an id, a code or a date.
_LABEL = r"^[!-?A-~]{0,1000}( \d\d:[\d:.+Z-]+)?$"
_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fields = {field.name: field.type for field in one}
        fields |= {field.name: common_type(fields.get(field.name, pa.null()), field.type) for field in other}
        return pa.struct(fields) if len(fields) <= MOST_KEYS else pa.string()
    if pa.types.is_list(one) and pa.types.is_list(other):
        return pa.list_(common_type(one.value_type, other.value_type))
    if pa.types.is_decimal128(one) and pa.types.is_decimal128(other):
        return pa.decimal128(38, max(one.scale, other.scale))
    if _is_number(one) and _is_number(other):
        return pa.float64()
    if _is_instant(one) and _is_instant(other):
        return pa.timestamp("us", "UTC" if getattr(one, "tz", None) or getattr(other, "tz", None) else None)
    return pa.string()


def _is_number(value_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(value_type) or pa.types.is_floating(value_type) or pa.types.is_decimal(value_type))


def holds_numbers(value_type: pa.DataType) -> bool:
    """Tell whether `as_floats` takes a type."""
    return _is_number(value_type) or bool(pa.types.is_boolean(value_type))


def as_floats(values: Any) -> Any:
    """Give numbers or booleans as a numpy array, with NaN for null."""
    return pc.cast(values, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def as_written(values: Any) -> Any:
    """Give numbers as `as_floats` does, but a narrow float or a decimal as the float that is nearest to its digits."""
    return as_floats(values.cast(pa.string()) if pa.types.is_decimal(values.type) else _narrow_as_written(values))


def _is_instant(value_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(value_type) or pa.types.is_date(value_type))


def converted(values: Any, wanted: pa.DataType) -> Any:
    """Convert an array to a type that `common_type` gave for its own, or cells to the type that they spell."""
    found = values.type
    if found == wanted:
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([converted(chunk, wanted) for chunk in values.chunks], wanted)
    if pa.types.is_null(found):
        return pa.nulls(len(values), wanted)
    if pa.types.is_string(wanted):
        return pa.array(
            [None if value is None else as_text(value) for value in _narrow_as_written(values).to_pylist()], wanted
        )
    if pa.types.is_struct(wanted):
        children = dict(zip(found.names, values.flatten(), strict=True))
        arrays = [converted(children.get(field.name, pa.nulls(len(values))), field.type) for field in wanted]
        return pa.StructArray.from_arrays(arrays, fields=list(wanted), mask=values.is_null())
    if pa.types.is_list(wanted):
        return _with_items(values, converted(values.flatten(), wanted.value_type))
    if pa.types.is_string(found):  # `as_text` spells NaN as null.
        values = pc.replace_substring(pc.if_else(pc.equal(values, "null"), None, values), ",", ".")
    return _narrow_as_written(values).cast(wanted, safe=False)


def _narrow_as_written(values: Any) -> Any:
    """Widen a float32 by its shortest spelling, so that 0.7 stays 0.7."""
    return values.cast(pa.string()).cast(pa.float64()) if values.type == pa.float32() else values


def _with_items(lists: Any, items: Any) -> Any:
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(pc.list_value_length(lists).fill_null(0))])
    return pa.ListArray.from_arrays(offsets, items, mask=lists.is_null())


def nested(values: Any, key: str) -> Any:
    """Give a key's values in objects, or in lists of objects."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    return (
        _with_items(values, nested(values.flatten(), key))
        if pa.types.is_list(values.type)
        else pc.struct_field(values, [key])
    )


def flattened(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Yield a column, or each field of a column of objects by its dotted path."""
    if not pa.types.is_struct(values.type):
        yield name, values
        return
    for key in values.type.names:
        yield from flattened(f"{name}.{key}", nested(values, key))


def python_values(values: Any) -> list[Any]:
    """List an array's values for showing or for JSON."""
    return list(_narrow_as_written(values).to_pylist())


def json_line(row: dict[str, Any]) -> bytes:
    """Encode a row. A date is in ISO 8601, a decimal is a number, bytes are in base64, and NaN is null."""
    return _ENCODER.encode(row) + b"\n"


def as_text(value: Any) -> str:
    """Spell a value alike whichever types it has passed through: 3.0 is 3, and an object has no null keys."""
    match value:
        case str():
            return str(value)
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case bool() | float() | dict() | list():
            return msgspec.json.encode(_plain(value), enc_hook=str, order="sorted").decode()
    return str(value)


def _plain(value: Any) -> Any:
    match value:
        case dict():
            return {str(key): _plain(item) for key, item in value.items() if item is not None}
        case list():
            return list(map(_plain, value))
        case float():
            return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
    return value


def without_prose(values: Any) -> Any:
    """Make null each text that is more than a label: one with a space, an @ or a character beyond ASCII."""
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(list(map(without_prose, values.chunks)), values.type)
    if pa.types.is_string(values.type):
        return pc.if_else(pc.match_substring_regex(values, _LABEL), values, None)
    if pa.types.is_struct(values.type):
        children = list(map(without_prose, values.flatten()))
        return pa.StructArray.from_arrays(children, fields=list(values.type), mask=values.is_null())
    if pa.types.is_list(values.type) or pa.types.is_binary(values.type):  # A list may have a text's words or its ids.
        return pa.nulls(len(values), values.type)
    return values
