"""`--keep-field`: pick a record's fields, and make Arrow columns of Python's values, whatever their types."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from formats.dataset.columns import RESERVED, Column, Columns, rows_of
from formats.documents import Int64
from pipelines.read.arrow_rows import Cell, DecimalCommaText, NarrowFloat
from pipelines.read.records import RecordBatch, without_field
from schemas.errors import SettingsError
from schemas.manifest import ColumnOrigin

ABSENT = object()
_DEEPEST = 16  # What nests deeper becomes JSON text.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
# With semicolons, a comma marks decimals. So does a point, unless it may mark thousands.
_DECIMAL_AFTER_SEMICOLON = re.compile(
    r"(?!-?[1-9][0-9]{0,2}\.[0-9]{3}$)-?(0|[1-9][0-9]{0,14})([,.][0-9]+)?([eE][-+]?[0-9]{1,3})?"
)


def field_in(record: Mapping[str, Any], path: str) -> Any:
    """Give the field that is named `path`, or else the one that its dots lead to, or `ABSENT`."""
    value = record.get(path, ABSENT)
    return _nested(record, path.split(".")) if value is ABSENT else value


def _nested(value: Any, keys: list[str]) -> Any:
    """Follow a dotted path. Through a list of objects, it gives the list of their values."""
    for depth, key in enumerate(keys):
        if isinstance(value, dict):
            value = value.get(key, ABSENT)
        elif isinstance(value, list):
            found = [inner for item in value if (inner := _nested(item, keys[depth:])) is not ABSENT]
            return found if found or not value else ABSENT
        else:
            return ABSENT
    return value


def check_kept(kept: Sequence[str], text_paths: Sequence[str], warn: Callable[[str], None]) -> None:
    for path in kept:
        if any(f"{path}.".startswith(f"{text_path}.") for text_path in text_paths):
            raise SettingsError(
                f"--keep-field cannot be {path!r}, from which the document is made. Leave it out: "
                "`tokenmill export --to jsonl` gives the text back."
            )
        if column_name(path) != path:
            warn(f"A column {path!r} is built in, so --keep-field names this one {column_name(path)}.")


def kept_fields(record: Mapping[str, Any], kept: Sequence[str], text_paths: Sequence[str]) -> dict[str, Any]:
    """Pick the fields that are kept. None holds the text, which a column would keep after its document has gone."""
    for path in text_paths:
        record = without_field(record, path)
    fields = dict(record) if "*" in kept else {}
    for path in kept:
        if (value := field_in(record, path)) is not ABSENT:
            fields[path] = value
    return fields


def column_name(field: str) -> str:
    """Name a field's column. One that is named like a built-in column, or has no name, gets a prefix."""
    return f"field_{field}" if not field or field.lower() in RESERVED else field


def columns_at(batch: RecordBatch, lines: Sequence[int] | Int64) -> Columns:
    """Give the fields and the measures of some of a batch's records. A field that is named like a measure gives way."""
    fields = columns_of([batch.fields.get(line, {}) for line in lines], "field") if batch.fields else {}
    if not batch.measures:
        return fields
    import pyarrow as pa

    rows = {line: row for row, line in enumerate(batch.measured_lines)}
    measures = rows_of(batch.measures, pa.array(map(rows.get, lines), pa.int64()))
    return {f"field_{name}" if name.lower() in measures else name: column for name, column in fields.items()} | measures


def columns_of(records: Sequence[Mapping[str, Any]], origin: ColumnOrigin) -> Columns:
    """Make a column of each field. As in SQL, names that differ only in their letter case are one column."""
    names = [str(name) for name in dict.fromkeys(chain.from_iterable(records))]
    if len({name.lower() for name in names}) < len(names):
        spellings: dict[str, str] = {}
        records = [_respelled(record, spellings) for record in records]
    keys = dict.fromkeys(chain.from_iterable(records))
    return {column_name(str(key)): column_of([record.get(key) for record in records], origin) for key in keys}


def _respelled(record: Mapping[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """Spell each name as it was first seen. A record's second field of one name gets a suffix."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = str(key)
        while spellings.setdefault(name.lower(), name) in fields:
            name += "_2"
        fields[spellings[name.lower()]] = value
    return fields


def column_of(values: list[Any], origin: ColumnOrigin) -> Column:
    import pyarrow as pa

    types = set(map(type, values)) - {type(None)}
    if not types & {Cell, DecimalCommaText}:
        return Column(_array(values), origin)
    values = [None if isinstance(value, Cell) and not value else value for value in values]
    array = _array(values)
    cells = [value for value in values if value is not None]
    if not cells or not types <= {Cell, DecimalCommaText}:
        return Column(array, origin)
    if all(map(_WHOLE.fullmatch, cells)):
        return Column(array, origin, pa.int64())
    if all((_DECIMAL if type(cell) is Cell else _DECIMAL_AFTER_SEMICOLON).fullmatch(cell) for cell in cells):
        return Column(array, origin, pa.float64())
    return Column(array, origin, pa.bool_() if all(cell.lower() in ("true", "false") for cell in cells) else None)


def _array(values: list[Any], depth: int = 0) -> Any:
    """Make the narrowest array that holds the values, by the rules of `common_type`."""
    import pyarrow as pa

    from formats.dataset.column_types import MOST_KEYS, as_text

    types = set(map(type, values)) - {type(None)}
    if any(issubclass(found, np.ndarray | np.generic | tuple) for found in types):
        return _array(list(map(_plain, values)), depth)

    if any(issubclass(found, NarrowFloat) for found in types):
        if all(
            value is None or isinstance(value, NarrowFloat) or (type(value) is float and not value) for value in values
        ):
            return pa.array(values, pa.float32())
        return _array(
            [float(str(value.stored_type(value))) if isinstance(value, NarrowFloat) else value for value in values],
            depth,
        )

    def all_are(kinds: Any) -> bool:
        return all(issubclass(found, kinds) for found in types)

    try:
        if not types or all_are(str) or types == {bool}:
            return pa.array(values)
        if all_are(int | float) and bool not in types:
            return pa.array(values, pa.int64() if all_are(int) else pa.float64())
        if all_are(dict) and depth < _DEEPEST:
            keys = list(dict.fromkeys(chain.from_iterable(filter(None, values))))
            if not keys:  # Parquet has no empty object.
                return pa.nulls(len(values))
            if len(keys) <= MOST_KEYS:
                children = [_array([value.get(key) if value else None for value in values], depth + 1) for key in keys]
                return pa.StructArray.from_arrays(
                    children, list(map(str, keys)), mask=pa.array([value is None for value in values])
                )
        elif all_are(list) and depth < _DEEPEST:
            items = _array(list(chain.from_iterable(filter(None, values))), depth + 1)
            offsets = pa.array(accumulate((len(value or ()) for value in values), initial=0), pa.int32())
            return pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in values]))
        elif len(types) == 1 and not all_are(dict | list):  # Such as dates, decimals or bytes.
            array = pa.array(values)
            if not isinstance(array.type, pa.BaseExtensionType):
                return array
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
