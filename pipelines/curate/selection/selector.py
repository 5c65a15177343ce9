"""The parser that puts `--where` and then `--map` in front of an encoder's."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipelines.curate.selection.functions import UserFunction
from pipelines.curate.selection.where import holds
from pipelines.read.pieces import common_fields
from pipelines.read.records import BadRecord, Dropped, MissingField, RecordParser, field_paths, lookup
from schemas.conditions import Condition
from schemas.sources import Source
from schemas.stages import DatasetRecipe

_BY_WHERE, _BY_MAP = Dropped("where"), Dropped("map")


class Selector(RecordParser):
    """`absent_fields` are those of the conditions that no record so far has had."""

    def __init__(self, inner: RecordParser, conditions: Sequence[Condition], functions: Sequence[UserFunction]) -> None:
        self._inner, self._conditions, self._functions = inner, conditions, functions
        fields = tuple(condition.field for condition in conditions)
        self.paths, self.further_paths = inner.paths, None if functions else fields
        self.absent_fields = set(fields)

    @classmethod
    def of(cls, inner: RecordParser, recipe: DatasetRecipe) -> "Selector":
        return cls(inner, recipe.where, [UserFunction.as_planned(planned) for planned in recipe.maps])

    @property
    def parser(self) -> RecordParser:
        """Itself, or where it has nothing to do the inner parser."""
        return self if self._conditions or self._functions else self._inner

    def parse(self, record: Mapping[str, Any]) -> Any:
        values = [self._value(record, condition.field) for condition in self._conditions]
        if not all(map(holds, self._conditions, values)):
            return _BY_WHERE
        if not self._functions:
            return self._inner.parse(record)
        for function in self._functions:
            if (mapped := function(record)) is None:
                return _BY_MAP
            record = mapped
        try:
            return self._inner.parse(record)
        except MissingField as error:
            named = {key: value for key, value in record.items() if isinstance(key, str)}
            raise BadRecord(f"after --map, {error.reason(field_paths(named, depth=1))}") from None

    def _value(self, record: Mapping[str, Any], field: str) -> Any:
        try:
            value = lookup(record, field, "--where")
        except MissingField:
            return None
        self.absent_fields.discard(field)
        return value


def absence_message(fields: set[str], among: str, sources: Sequence[Source], paths: tuple[str, ...]) -> str:
    """Say that a field of `--where` is in no record `among` some, and which fields are there."""
    found = ", ".join(common_fields(sources, paths)) or "none"
    return f"--where tests the field {min(fields)!r}, which no record {among} has. The fields found: {found}."
