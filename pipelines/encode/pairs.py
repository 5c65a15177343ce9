"""Pairs of an input and a target: their encoder, and how their fields are read, which chats share."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat.conversation import parsed
from pipelines.encode.encoder import LABEL_FIELDS, Tokenize, TokenizingEncoder, text_field
from pipelines.read.records import BadRecord, Notice, RecordBatch, lookup, top_keys
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe

_TEST_PAIRS = (("the qz", "xj"), ("the\n", "the"), ("the", " the"), ("the ", "the"))

DEFAULT_INPUT, DEFAULT_TARGET = "inputs", "targets"

# Side fields change what a record teaches: they hold more of the prompt, or a label that says if the answer is good.
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
_PROMPT_FIELDS = (*SYSTEM_FIELDS, "context", "history")
SIDE_FIELDS = (*_PROMPT_FIELDS, *LABEL_FIELDS, "input")


class PairEncoder(TokenizingEncoder):
    """Writes BOS, the input, the target and EOS, with nothing between the two texts.

    They are encoded apart, so that no token spans both, unless the tokenizer would then put a space before the target.
    """

    version = 3
    corrections = "a context joins the input, an answer labelled false is refused, and no target gains a space"

    def __init__(self, recipe: DatasetRecipe, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        super().__init__(recipe, tokenizer, tokenize)
        inputs, targets = recipe.input_fields or recipe.fields[:1], recipe.target_fields or recipe.fields[1:]
        self._fields = PairFields(
            () if inputs == (DEFAULT_INPUT,) else inputs, () if targets == (DEFAULT_TARGET,) else targets
        )
        self._ignored = recipe.ignored_fields
        self.paths = tuple(dict.fromkeys((*self._fields.paths, *SIDE_FIELDS)))
        self._encodes_apart = all(_joins_cleanly(tokenizer, *pair) for pair in _TEST_PAIRS)

    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        inputs, targets = config.input_field or (DEFAULT_INPUT,), config.target_field or (DEFAULT_TARGET,)
        if len(inputs) == len(targets) == 1:
            return {"fields": inputs + targets}
        return {"input_fields": inputs, "target_fields": targets}

    def parse(self, record: Mapping[str, Any]) -> tuple[str, str] | None:
        record = without(record, self._ignored)
        given, target, paths = self._fields.read(record)
        check_side_fields(record, paths, [given], is_pair=True)
        return (given, target) if given or target else None

    def texts(self, value: tuple[str, str]) -> list[str]:
        return list(value)

    def encode(self, batch: RecordBatch) -> Documents:
        halves = self._halves(batch.values)
        batch.keep([len(target) for _, target in halves], "its target is empty")
        halves = [(given, target) for given, target in halves if len(target)]
        for line, (given, target) in zip(batch.lines, batch.values, strict=True):
            if spelled := self.spelled_in(given) or self.spelled_in(target):
                batch.notices.append(Notice(line, "spelled", spelled))
        bos, eos = self._info.bos_id, self._info.eos_id
        inputs = Documents.of(
            self._without_bos_and_eos([given for given, _ in halves], bos, None), self._dtype, bos=bos
        )
        targets = Documents.of(
            self._without_bos_and_eos([target for _, target in halves], None, eos), self._dtype, eos=eos
        )
        documents = Documents.paired(inputs, targets)
        self._count_unknown(batch, documents, (bos, eos))
        return documents

    def _halves(self, pairs: list[tuple[str, str]]) -> list[tuple[Ids, Ids]]:
        if self._encodes_apart:
            ids = self.tokenize([text for pair in pairs for text in pair])
            return list(zip(ids[::2], ids[1::2], strict=True))
        ids = self.tokenize([text for given, target in pairs for text in (given, given + target)])
        return list(map(self._joined, ids[::2], ids[1::2], (target for _, target in pairs)))

    def _joined(self, given: Ids, whole: Ids, target: str) -> tuple[Ids, Ids]:
        """Take the whole text's ids, unless two known words become one unknown one, as in a vocabulary of words."""
        unknown = self._info.unk_id
        if unknown is not None and unknown in whole:
            (apart,) = self.tokenize([target])
            if np.sum(whole == unknown) > np.sum(given == unknown) + np.sum(apart == unknown):
                return given, apart
        return _cut_after_input(given, whole)


def _joins_cleanly(tokenizer: Tokenizer, first: str, second: str) -> bool:
    """Tell whether two texts that are encoded apart spell what they spell together."""

    def spelling(text: str) -> str:
        return "".join(tokenizer.engine.vocabulary[token] or "" for token in tokenizer.encode(text).tolist())

    return spelling(first) + spelling(second) == spelling(first + second)


def _cut_after_input(given: Ids, whole: Ids) -> tuple[Ids, Ids]:
    """Cut the whole text's ids where they leave those of the input. A token that spans both goes to the target."""
    length = min(len(given), len(whole))
    differing = np.flatnonzero(given[:length] != whole[:length])
    edge = int(differing[0]) if len(differing) else length
    return whole[:edge], whole[edge:]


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
    """The fields that hold a record's input and its target: those that the flags name, or the usual ones.

    Several fields of one side are joined by line breaks. Those that are empty or null are left out.
    """

    def __init__(self, inputs: tuple[str, ...], targets: tuple[str, ...]) -> None:
        """A side for which no field is named has the usual ones."""
        self._names_input = bool(inputs)
        self._choices = [_Sides(inputs or usual.inputs, targets or usual.targets) for usual in _USUAL]
        self.paths = tuple(dict.fromkeys(path for sides in self._choices for side in sides for path in side))

    def are_in(self, record: Mapping[str, Any]) -> bool:
        return self._found_in(record) is not None

    def read(self, record: Mapping[str, Any], takes_turns: bool = False) -> Pair:
        """Give the input and the target as texts, or with `takes_turns`, as turns where a field holds some."""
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


def without(record: Mapping[str, Any], ignored: Collection[str]) -> Mapping[str, Any]:
    return {name: value for name, value in record.items() if name not in ignored} if ignored else record


def check_side_fields(record: Mapping[str, Any], used: Iterable[str], texts: Iterable[str], is_pair: bool) -> None:
    """Refuse an answer that is labelled bad, and a part of the prompt that is not among the `used` fields' `texts`."""
    present = record.keys() & SIDE_FIELDS
    if not present:
        return
    used = top_keys(used)
    unused = present.difference(used, () if "instruction" in used else ["input"])
    whole = "\n".join(texts) if unused else ""
    for name in sorted(unused):
        if name in LABEL_FIELDS:
            _check_label(name, record[name])
        elif _is_left_out(value := parsed(record[name]), whole):
            remedy = "name it with --input-field beside the input's other fields"
            if not (is_pair and isinstance(value, str)):
                remedy = "give --kind chat" if is_pair and name == "history" else "put it into the text with --map"
            raise BadRecord(
                f"its field {name!r} would be left out of the prompt ({remedy}, or go without: --ignore-field {name})"
            )


def _is_left_out(value: Any, whole: str) -> bool:
    return value.strip() not in whole if isinstance(value, str) else isinstance(value, list | dict) and bool(value)


def _check_label(name: str, value: Any) -> None:
    spelled = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if spelled in ("false", "0", "0.0"):
        good = "true" if spelled == "false" else "1"
        raise BadRecord(
            f"its field {name!r} is {spelled}, which marks an answer that the model should not give "
            f"(keep the good ones with --where '{name} == {good}', or all with --ignore-field {name})"
        )
