"""A pair: BOS, the input, the target and EOS, with nothing between the two texts.

They are encoded apart, so that no token spans both, unless the tokenizer would then put a space before the target.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer
from pipelines.encode.encoder import Tokenize, TokenizingEncoder
from pipelines.encode.pair_fields import DEFAULT_INPUT, DEFAULT_TARGET, PairFields
from pipelines.encode.side_fields import SIDE_FIELDS, check_side_fields, without
from pipelines.read.records import Notice, RecordBatch
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe

_SEAMS = (("the qz", "xj"), ("the\n", "the"), ("the", " the"), ("the ", "the"))


class PairEncoder(TokenizingEncoder):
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
        self._encodes_apart = all(_joins_cleanly(tokenizer, *seam) for seam in _SEAMS)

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
        inputs = Documents.of(self._unframed([given for given, _ in halves], bos, None), self._dtype, bos=bos)
        targets = Documents.of(self._unframed([target for _, target in halves], None, eos), self._dtype, eos=eos)
        documents = Documents.paired(inputs, targets)
        self._count_unknown(batch, documents, (bos, eos))
        return documents

    def _halves(self, pairs: list[tuple[str, str]]) -> list[tuple[Ids, Ids]]:
        if self._encodes_apart:
            ids = self._tokenize([text for pair in pairs for text in pair])
            return list(zip(ids[::2], ids[1::2], strict=True))
        ids = self._tokenize([text for given, target in pairs for text in (given, given + target)])
        return list(map(self._joined, ids[::2], ids[1::2], (target for _, target in pairs)))

    def _joined(self, given: Ids, whole: Ids, target: str) -> tuple[Ids, Ids]:
        """Take the whole text's ids, unless two known words become one unknown one, as in a vocabulary of words."""
        unknown = self._info.unk_id
        if unknown is not None and unknown in whole:
            (apart,) = self._tokenize([target])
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
