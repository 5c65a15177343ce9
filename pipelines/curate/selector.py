"""What happens to a record before it is tokenized: `--where`, then the user's functions of `--map`."""

import importlib
import importlib.util
import operator
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from formats.hashes import hash_bytes
from formats.imports import explain_clash, is_installed
from pipelines.curate.comparison import Comparison
from pipelines.read.pieces import common_fields
from pipelines.read.records import BadRecord, Dropped, MissingField, RecordParser, describe, field_paths
from schemas.conditions import Condition
from schemas.errors import SettingsError, quote, without_quotes
from schemas.sources import Source
from schemas.stages import DatasetRecipe, MapFunction

_BY_WHERE, _BY_MAP = Dropped("where"), Dropped("map")
_ABSENT = object()
_encode = msgspec.json.Encoder(enc_hook=str).encode


class UserFunction:
    """It imports the user's code for good, so it belongs in a process of `MapProcesses`."""

    def __init__(self, name: str) -> None:
        module_name, _, attribute = name.partition(":")
        if not (module_name and attribute) or module_name.endswith(".py") or module_name == "__main__":
            raise SettingsError(
                f"--map cannot be {name!r}. Put the function in a module, and write package.module:function, "
                "as in --map clean:strip_menus for a file clean.py in this folder."
            )
        self._name, self._path = name, ""
        try:
            source = self._source_of(module_name)
            self._call: Callable[[Any], Any] = operator.attrgetter(attribute)(importlib.import_module(module_name))
        except BaseException as error:
            remedy = "Install its module on each worker, or run from the folder that has it."
            raise SettingsError(
                f"--map {name} cannot be imported: {self._told(error)}. {explain_clash(module_name, error) or remedy}"
            ) from None
        if not callable(self._call):
            raise SettingsError(f"--map {name} is {describe(self._call)}. Name a function that takes a record.")
        self.identity = MapFunction(name=name, source=hash_bytes(source.encode()))

    @classmethod
    def as_planned(cls, planned: MapFunction) -> "UserFunction":
        function = cls(planned.name)
        if function.identity != planned:
            raise SettingsError(
                f"The source of --map {planned.name} is not the one that the job started with. "
                "Give each worker the same file, and run the command again."
            )
        return function

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        try:
            result = self._call(record)
        except BaseException as error:  # Ctrl-C does not reach this process.
            raise BadRecord(f"--map {self._name} raised {self._told(error)}") from None
        if result is None:
            return None
        if not isinstance(result, dict):
            raise BadRecord(f"--map {self._name} returned {describe(result)}, not a dict or None")
        try:
            msgspec.json.encode(list(result.values()), enc_hook=lambda value: "")
        except (UnicodeEncodeError, TypeError, RecursionError) as error:
            raise BadRecord(f"--map {self._name} returned a record that is not valid JSON ({error})") from None
        return result

    def _source_of(self, module_name: str) -> str:
        spec = importlib.util.find_spec(module_name)
        if spec is None:
            raise ModuleNotFoundError(f"no module is named {module_name!r}")
        get_source = getattr(spec.loader, "get_source", None)
        source: str | None = get_source and get_source(module_name)
        if source is None:
            raise ImportError(f"{module_name} has no Python source")
        self._path = spec.origin or module_name
        return source

    def _told(self, error: BaseException) -> str:
        """Name an error and the last line of the user's code that it passed. No folder, since rejects are stored."""
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if path == self._path or (os.path.isabs(path) and path != __file__ and not is_installed(path)):
                place = f" in line {line} of {os.path.basename(path)}"
        try:
            words = str(error)[:300]
        except Exception:
            words = ""
        return f"{type(error).__name__}{place}{quote(words) if words else ''}"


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
