"""The fields that hold a record's input and its target: those that the flags name, or the usual ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from formats.tokenizer.chat.conversation import parsed
from pipelines.encode.encoder import text_field
from pipelines.read.records import MissingField, lookup

DEFAULT_INPUT, DEFAULT_TARGET = "inputs", "targets"


class _Sides(NamedTuple):
    inputs: tuple[str, ...]
    targets: tuple[str, ...]


_USUAL = (
    _Sides((DEFAULT_INPUT,), (DEFAULT_TARGET,)),
    _Sides(("prompt",), ("completion",)),
    _Sides(("instruction", "input"), ("output",)),
    _Sides(("input",), ("output",)),
)


class PairFields:
    """Several fields of one side are joined by line breaks. Those that are empty or null are left out."""

    def __init__(self, inputs: tuple[str, ...], targets: tuple[str, ...]) -> None:
        named = _Sides(inputs or (DEFAULT_INPUT,), targets or (DEFAULT_TARGET,))
        self._choices = _USUAL if named == _USUAL[0] else (named,)
        self.paths = tuple(dict.fromkeys(path for sides in self._choices for side in sides for path in side))

    def are_in(self, record: Mapping[str, Any]) -> bool:
        return len(self._choices) == 1 or self._found_in(record) is not None

    def values(self, record: Mapping[str, Any], takes_lists: bool = False) -> tuple[Any, Any]:
        """Give the input and the target as texts, or if it `takes_lists`, a list of turns where a field holds one."""
        sides = self._found_in(record) or self._choices[0]
        return (
            self._value(record, sides.inputs, "--input-field", takes_lists),
            self._value(record, sides.targets, "--target-field", takes_lists),
        )

    def _found_in(self, record: Mapping[str, Any]) -> _Sides | None:
        for sides in self._choices:
            if record.get(sides.inputs[0]) is not None and sides.targets[0] in record:
                return sides
        return None

    def _value(self, record: Mapping[str, Any], paths: tuple[str, ...], flag: str, takes_lists: bool) -> Any:
        first, *others = paths
        if takes_lists and not others and _is_turns(turns := parsed(lookup(record, first, flag))):
            return turns
        may_be_absent = len(self._choices) > 1  # A field that a flag names must be there, or it may be misspelled.
        present = [path for path in others if _has_value(record, path, flag, may_be_absent)]
        return "\n".join(filter(None, (text_field(record, path, flag) for path in (first, *present))))


def _has_value(record: Mapping[str, Any], path: str, flag: str, may_be_absent: bool) -> bool:
    try:
        return lookup(record, path, flag) is not None
    except MissingField:
        if may_be_absent:
            return False
        raise


def _is_turns(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)
