"""The parser that puts `--where` and then `--map` in front of an encoder's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from pipelines.curate.selection.functions import UserFunction
from pipelines.curate.selection.where import Comparison
from pipelines.read.pieces import common_fields
from pipelines.read.records import BadRecord, Dropped, MissingField, RecordParser, field_paths
from schemas.conditions import Condition
from schemas.quotes import without_quotes
from schemas.sources import Source
from schemas.stages import DatasetRecipe

_BY_WHERE, _BY_MAP = Dropped("where"), Dropped("map")
_ABSENT = object()
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Selector(RecordParser):
    """So far, no record has had the `absent_fields`, and none has failed the `idle_conditions`, which are numbers.

    `mapped` hashes what has become of each record that reached the functions.
    """

    def __init__(self, inner: RecordParser, conditions: Sequence[Condition], functions: Sequence[UserFunction]) -> None:
        self._inner, self._functions = inner, functions
        self._tests = [(number, each.field, Comparison(each).holds) for number, each in enumerate(conditions)]
        self.compared_paths = tuple(condition.field for condition in conditions)
        self.paths, self.further_paths = inner.paths, None if functions else self.compared_paths
        self.absent_fields, self.idle_conditions = set(self.compared_paths), set(range(len(conditions)))
        self.mapped = xxhash.xxh3_128()

    @classmethod
    def of(cls, inner: RecordParser, recipe: DatasetRecipe) -> "Selector":
        return cls(inner, recipe.where, [UserFunction.as_planned(planned) for planned in recipe.maps])

    @property
    def parser(self) -> RecordParser:
        """Itself, or where it has nothing to do the inner parser."""
        return self if self._tests or self._functions else self._inner

    def parse(self, record: Mapping[str, Any]) -> Any:
        if not self._meets_all(record):
            return _BY_WHERE
        if not self._functions:
            return self._inner.parse(record)
        try:
            value = self._parse_mapped(record)
        except BadRecord as error:
            self.mapped.update(b"!" + ascii(without_quotes(str(error))).encode())
            raise
        self.mapped.update(_as_bytes(value))
        return value

    def _meets_all(self, record: Mapping[str, Any]) -> bool:
        """A record that fails one condition goes, even if another has no answer. So their order decides nothing."""
        meets_all, undecided = True, None
        for number, field, holds in self._tests:
            value = record.get(field, _ABSENT)
            if value is _ABSENT:
                value = _nested(record, field.split("."))
            if value is _ABSENT:
                value = None
            elif self.absent_fields:
                self.absent_fields.discard(field)
            try:
                if (meets_all or number in self.idle_conditions) and not holds(value):
                    meets_all = False
                    self.idle_conditions.discard(number)
            except BadRecord as error:
                undecided = undecided or str(error)
        if meets_all and undecided:
            raise BadRecord(undecided)
        return meets_all

    def _parse_mapped(self, record: Mapping[str, Any]) -> Any:
        for function in self._functions:
            if (mapped := function(record)) is None:
                return _BY_MAP
            record = mapped
        try:
            return self._inner.parse(record)
        except MissingField as error:
            named = {key: value for key, value in record.items() if isinstance(key, str)}
            raise BadRecord(f"after --map, {error.reason(field_paths(named, depth=1))}") from None


def _as_bytes(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # A chat may have JSON within a text, and that a lone surrogate.
        return ascii(value).encode()


def _nested(value: Any, keys: list[str]) -> Any:
    """Follow a dotted path. Through a list of objects, it gives the list of their values."""
    for depth, key in enumerate(keys):
        if isinstance(value, dict):
            value = value.get(key, _ABSENT)
        elif isinstance(value, list):
            found = [inner for item in value if (inner := _nested(item, keys[depth:])) is not _ABSENT]
            return found if found or not value else _ABSENT
        else:
            return _ABSENT
    return value


def absence_message(fields: set[str], among: str, sources: Sequence[Source], paths: tuple[str, ...]) -> str:
    """Say that a field of `--where` is in no record `among` some, and which fields are there."""
    found = ", ".join(common_fields(sources, paths)) or "none"
    return f"--where tests the field {min(fields)!r}, which no record {among} has. The fields found: {found}."


def idle_warnings(conditions: Sequence[Condition], idle: Iterable[int], among: str) -> list[str]:
    return [
        f"--where '{conditions[number]}' dropped nothing: no record {among} fails it. "
        "If some should, check the value's spelling, letter case and unit."
        for number in sorted(idle)
    ]
