"""What happens to a record before it is tokenized: curators on records, `--where`, `--map` and `--keep-field`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from pipelines.curate.comparison import Comparison
from pipelines.curate.curator import Curator
from pipelines.curate.fields import ABSENT, field_in, kept_fields
from pipelines.curate.user_code import UserCode
from pipelines.read.pieces import common_fields
from pipelines.read.records import (
    BadRecord,
    Dropped,
    MissingField,
    Page,
    RecordParser,
    WithFields,
    describe,
    field_paths,
    own_field,
)
from schemas.conditions import Condition
from schemas.errors import without_quotes
from schemas.sources import Source
from schemas.stages import DatasetRecipe

_BY_WHERE, _BY_MAP = Dropped("where"), Dropped("map")
_encode = msgspec.json.Encoder(enc_hook=str).encode


class _Test(NamedTuple):
    number: int
    field: str
    holds: Callable[[Any], bool]


class Observed(msgspec.Struct):
    """What a `Selector` in another process has seen."""

    absent_fields: list[str]
    idle_conditions: list[int]
    mapped: int
    counts: dict[str, int]


class UserFunction(UserCode):
    flag, example, takes = "--map", "--map clean:strip_menus for a file clean.py", "a record"

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        try:
            result = self.function(record)
        except BaseException as error:  # Ctrl-C does not reach this process.
            raise BadRecord(f"--map {self.identity.name} raised {self.told(error)}") from error
        if result is None:
            return None
        if not isinstance(result, dict):
            raise BadRecord(f"--map {self.identity.name} returned {describe(result)}, not a dict or None")
        try:
            msgspec.json.encode(list(result.values()), enc_hook=lambda value: "")
        except (UnicodeEncodeError, TypeError, RecursionError) as error:
            raise BadRecord(f"--map {self.identity.name} returned a record that is not valid JSON ({error})") from None
        return result


class Selector(RecordParser):
    """So far, no record has had the `absent_fields`, and none has failed the `idle_conditions`, which are numbers.

    `mapped` hashes what has become of each record that reached the functions. It is a sum over the batches that have
    ended, so they may be parsed in any order. `counts` are the curators'.
    """

    def __init__(
        self,
        inner: RecordParser,
        conditions: Sequence[Condition],
        functions: Sequence[UserFunction],
        kept: tuple[str, ...] = (),
        curators: Sequence[Curator] = (),
    ) -> None:
        self._inner, self._functions, self._curators = inner, functions, curators
        self._tests = [_Test(number, each.field, Comparison(each).holds) for number, each in enumerate(conditions)]
        self.paths, self.kept_paths = inner.paths, kept
        self._text_paths = getattr(inner, "text_paths", inner.paths)
        self.compared_paths = tuple(condition.field for condition in conditions)
        read = (*self.compared_paths, *kept, *(path for curator in curators for path in curator.fields))
        self.further_paths = None if functions or "*" in kept else read
        self.absent_fields, self.idle_conditions = {*self.compared_paths, *kept} - {"*"}, set(range(len(conditions)))
        self.mapped, self.counts, self._batch_hash = 0, Counter[str](), xxhash.xxh3_128()

    @classmethod
    def of(
        cls, inner: RecordParser, recipe: DatasetRecipe, kept: tuple[str, ...] = (), curators: Sequence[Curator] = ()
    ) -> "Selector":
        return cls(inner, recipe.where, [UserFunction.as_planned(planned) for planned in recipe.maps], kept, curators)

    @property
    def parser(self) -> RecordParser:
        """Itself, or where it has nothing to do the inner parser."""
        return self._inner if self.further_paths == () else self

    def end_batch(self, number: int) -> None:
        """Take the records since the last call as the task's batch of that number."""
        self.mapped += xxhash.xxh3_128_intdigest(self._batch_hash.digest(), number)
        self._batch_hash.reset()

    def take_observed(self) -> Observed:
        """Give what was seen since the last call, for another selector's `add_observed`."""
        observed = Observed(list(self.absent_fields), list(self.idle_conditions), self.mapped, dict(self.counts))
        self.mapped = 0
        self.counts.clear()
        return observed

    def add_observed(self, observed: Observed) -> None:
        self.absent_fields.intersection_update(observed.absent_fields)
        self.idle_conditions.intersection_update(observed.idle_conditions)
        self.mapped += observed.mapped
        self.counts.update(observed.counts)

    def parse(self, record: Mapping[str, Any]) -> Any:
        return self._parse(record, self._tests, self.kept_paths)

    def parse_page(self, page: Page) -> Any:
        """A page that its fields rule out is never extracted."""
        self._note_fields(page.fields)
        kept, waiting = (*self.kept_paths, *page.columns), self._lacking(page.fields, self._tests)
        dropped = self._dropped(page.fields, [test for test in self._tests if test not in waiting])
        text = dropped or (page.text() if self._functions else page.named_text())
        if isinstance(text, Dropped):
            return text if self._functions else self._with_fields(text, page.fields, kept)
        return self._parse({**page.fields, own_field(self.paths): text}, waiting, kept)

    def _parse(self, record: Mapping[str, Any], tests: Sequence[_Test], kept: tuple[str, ...]) -> Any:
        if self.absent_fields:
            self._note_fields(record)
        if not self._functions:
            return self._with_fields(self._dropped(record, tests) or self._inner.parse(record), record, kept)
        # A condition on a field that the record lacks waits for the functions, which may make it.
        waiting = self._lacking(record, tests)
        if dropped := self._dropped(record, [test for test in tests if test not in waiting]):
            return dropped  # With no fields, since they may hold what the functions are to remove.
        try:
            value = self._parse_mapped(record, waiting, kept)
        except BadRecord as error:
            self._batch_hash.update(b"!" + ascii(without_quotes(str(error))).encode())
            raise
        self._batch_hash.update(_as_bytes(value))
        return value

    @staticmethod
    def _lacking(record: Mapping[str, Any], tests: Sequence[_Test]) -> list[_Test]:
        return [test for test in tests if field_in(record, test.field) is ABSENT]

    def _note_fields(self, record: Mapping[str, Any]) -> None:
        self.absent_fields = {path for path in self.absent_fields if field_in(record, path) is ABSENT}

    def _with_fields(self, value: Any, record: Mapping[str, Any], kept: tuple[str, ...]) -> Any:
        if not kept or value is None:
            return value
        return WithFields(value, kept_fields(record, kept, self._text_paths))

    def _dropped(self, record: Mapping[str, Any], tests: Sequence[_Test]) -> Dropped | None:
        for curator in self._curators:
            if reason := curator.drops_record(record, self.counts):
                return Dropped(reason)
        return None if self._meets_all(record, tests) else _BY_WHERE

    def _meets_all(self, record: Mapping[str, Any], tests: Sequence[_Test]) -> bool:
        """A record that fails one condition goes, even if another has no answer. So their order decides nothing."""
        meets_all, undecided = True, None
        for number, field, holds in tests:
            value = field_in(record, field)
            try:
                if (meets_all or number in self.idle_conditions) and not holds(None if value is ABSENT else value):
                    meets_all = False
                    self.idle_conditions.discard(number)
            except BadRecord as error:
                undecided = undecided or str(error)
        if meets_all and undecided:
            raise BadRecord(undecided)
        return meets_all

    def _parse_mapped(self, record: Mapping[str, Any], waiting: Sequence[_Test], kept: tuple[str, ...]) -> Any:
        for function in self._functions:
            try:
                mapped = function(record)
            except BadRecord as error:
                if _reads_one_of(error.__cause__, waiting) and not self._meets_all(record, waiting):
                    return _BY_WHERE
                raise
            if mapped is None:
                return _BY_MAP
            record = mapped
        self._note_fields(record)
        try:
            return self._with_fields(self._dropped(record, waiting) or self._inner.parse(record), record, kept)
        except MissingField as error:
            named = {key: value for key, value in record.items() if isinstance(key, str)}
            raise BadRecord(f"after --map, {error.reason(field_paths(named, depth=1))}") from None


def _reads_one_of(error: BaseException | None, tests: Sequence[_Test]) -> bool:
    """Tell whether a function failed for lack of a tested field. It then needs that field, and does not make it."""
    keys = [key for test in tests for key in (test.field, *test.field.split("."))]
    return isinstance(error, KeyError) and any(argument in keys for argument in error.args)


def _as_bytes(value: Any) -> bytes:
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):  # A key may be no text. A chat's JSON may have a lone surrogate.
        return ascii(value).encode()


def absence_message(fields: set[str], among: str, sources: Sequence[Source], recipe: DatasetRecipe) -> str:
    """Say that a field of `--where` or `--keep-field` is in no record `among` some, and which fields are there."""
    found, field = ", ".join(common_fields(sources, recipe.fields)) or "none", min(fields)
    use = "--where tests" if any(condition.field == field for condition in recipe.where) else "--keep-field names"
    return f"{use} the field {field!r}, which no record {among} has. The fields found: {found}."


def idle_warnings(conditions: Sequence[Condition], idle: Iterable[int], among: str) -> list[str]:
    return [
        f"--where '{conditions[number]}' dropped nothing: no record {among} fails it. "
        "If some should, check the value's spelling, letter case and unit."
        for number in sorted(idle)
    ]
