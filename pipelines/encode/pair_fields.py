"""The fields that hold a record's input and its target: those that the flags name, or the usual ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from formats.tokenizer.chat.conversation import parsed
from pipelines.encode.encoder import text_field
from pipelines.read.records import lookup

DEFAULT_INPUT, DEFAULT_TARGET = "inputs", "targets"


class _Sides(NamedTuple):
    inputs: tuple[str, ...]
    targets: tuple[str, ...]


# An input's first field must be there, and the others may be.
_USUAL = (
    _Sides((DEFAULT_INPUT, "context"), (DEFAULT_TARGET,)),
    _Sides(("prompt", "context"), ("completion",)),
    _Sides(("instruction", "input", "context"), ("output",)),
    _Sides(("input", "context"), ("output",)),
)


class Pair(NamedTuple):
    """Each side is a text or a list of turns. `paths` are the fields that they were read from."""

    input: Any
    target: Any
    paths: tuple[str, ...]


class PairFields:
    """Several fields of one side are joined by line breaks. Those that are empty or null are left out."""

    def __init__(self, inputs: tuple[str, ...], targets: tuple[str, ...]) -> None:
        """A side for which no field is named has the usual ones."""
        self._names_input = bool(inputs)
        self._choices = [_Sides(inputs or usual.inputs, targets or usual.targets) for usual in _USUAL]
        self.paths = tuple(dict.fromkeys(path for sides in self._choices for side in sides for path in side))

    def are_in(self, record: Mapping[str, Any]) -> bool:
        return self._found_in(record) is not None

    def read(self, record: Mapping[str, Any], takes_turns: bool = False) -> Pair:
        """Give the input and the target as texts, or if it `takes_turns`, as turns where a field holds some."""
        with_input = (sides for sides in self._choices if record.get(sides.inputs[0]) is not None)
        inputs, targets = self._found_in(record) or next(with_input, self._choices[0])
        if not self._names_input:  # A field that a flag names must be there, or it may be misspelled.
            is_text = isinstance(first := record.get(inputs[0]), str) and not (takes_turns and _as_turns(first))
            others = [path for path in inputs[1:] if is_text and isinstance(record.get(path), str)]
            inputs = (inputs[0], *(path for path in others if path not in targets))
        sides = (
            _value(record, inputs, "--input-field", takes_turns),
            _value(record, targets, "--target-field", takes_turns),
        )
        return Pair(*sides, inputs + targets)

    def _found_in(self, record: Mapping[str, Any]) -> _Sides | None:
        for sides in self._choices:
            has_input = self._names_input or record.get(sides.inputs[0]) is not None
            if has_input and sides.inputs[0] != sides.targets[0] and _has(record, sides.targets[0]):
                return sides
        return None


def _has(record: Mapping[str, Any], path: str) -> bool:
    return path in record or path.partition(".")[0] in record


def _value(record: Mapping[str, Any], paths: tuple[str, ...], flag: str, takes_turns: bool) -> Any:
    first, *others = paths
    if takes_turns and not others and (turns := _as_turns(lookup(record, first, flag))):
        return turns
    present = [path for path in others if lookup(record, path, flag) is not None]
    return "\n".join(filter(None, (text_field(record, path, flag) for path in (first, *present))))


def _as_turns(value: Any) -> list[Any] | None:
    """Give a list of turns, or a list of the one turn that a field holds. Text may be the JSON of a list only."""
    turns = [value] if isinstance(value, dict) else parsed(value)
    if not isinstance(turns, list):
        return None
    return turns if all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns) else None
