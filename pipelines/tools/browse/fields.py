"""A column, or a key of a column of objects, as something to chart, sort by and write conditions on."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from formats.dataset.column_types import holds_numbers, nested
from schemas.errors import SettingsError
from schemas.units import some

Kind = Literal["number", "time", "label", "labels", "other"]

_LONGEST_LITERAL = 200  # Characters. A longer value would not fit into an address.


class Field(NamedTuple):
    """`path` is a column's name, and the keys that lead to the values within it."""

    path: tuple[str, ...]
    type: pa.DataType

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def sql(self) -> str:
        return ".".join('"' + part.replace('"', '""') + '"' for part in self.path)

    @property
    def kind(self) -> Kind:
        if pa.types.is_string(self.type) or pa.types.is_boolean(self.type):
            return "label"
        if pa.types.is_list(self.type) and pa.types.is_string(self.type.value_type):
            return "labels"
        if pa.types.is_timestamp(self.type) or pa.types.is_date(self.type):
            return "time"
        return "number" if holds_numbers(self.type) else "other"

    @property
    def is_sortable(self) -> bool:
        return self.kind in ("number", "time", "label")

    def within(self, column: Any) -> Any:
        return reduce(nested, self.path[1:], column)

    def compared(self, sign: str, number: float) -> str:
        """Write a comparison that NaN fails, which DuckDB has above all numbers."""
        has_nan = ">" in sign and pa.types.is_floating(self.type)
        return f"{self.sql} {sign} {self._literal(number)}" + (f" AND NOT isnan({self.sql})" if has_nan else "")

    def between(self, low: float, high: float) -> str:
        return f"{self.sql} >= {self._literal(low)} AND {self.sql} < {self._literal(high)}"

    def _literal(self, number: float) -> str:
        """In quotes, a number is read straight as the field's type. A long bare one would be rounded twice."""
        is_short = len(str(number)) <= 7 and "e" not in str(number)
        return str(number) if is_short or not pa.types.is_floating(self.type) else f"'{number}'"

    def has(self, label: str | bool | None) -> str:
        """Write the condition that the field has a label, or for None that it has no value."""
        if label is None:
            return f"{self.sql} IS NULL" + (f" OR isnan({self.sql})" if pa.types.is_floating(self.type) else "")
        if isinstance(label, bool):
            return f"{self.sql} = {str(label).lower()}"
        is_spelled = len(label) <= _LONGEST_LITERAL and (label.isprintable() or not label)
        literal = quoted(label if is_spelled else hashlib.md5(label.encode(), usedforsecurity=False).hexdigest())
        if self.kind == "labels":
            items = self.sql if is_spelled else f"[md5(item) FOR item IN {self.sql}]"
            return f"list_contains({items}, {literal})"
        return f"{self.sql} = {literal}" if is_spelled else f"md5({self.sql}) = {literal}"


FILE, SPLIT, TOKENS = Field(("file",), pa.string()), Field(("split",), pa.string()), Field(("tokens",), pa.int64())


def fields_of(columns: Iterable[pa.Field], above: tuple[str, ...] = ()) -> Iterator[Field]:
    for column in columns:
        if pa.types.is_struct(column.type):
            yield from fields_of(column.type, (*above, column.name))
        else:
            yield Field((*above, column.name), column.type)


def field_named(name: str, fields: Iterable[Field], purpose: str) -> Field:
    by_name = {field.name: field for field in fields}
    if name not in by_name:
        raise SettingsError(f"There is no column {name!r} to {purpose}. Choose one of: {some(list(by_name), 30)}.")
    return by_name[name]


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def plain(values: Any) -> Any:
    """Undo the dictionary of `ColumnReader.compact`."""
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
