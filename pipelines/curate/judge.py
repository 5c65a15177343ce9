"""Judge documents one by one: by the sample, their length, the filters and the benchmarks, in that order."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.documents import Documents
from formats.tokenizer import Tokenizer
from pipelines.curate.contamination import NO_ITEM, QuoteIndex
from pipelines.curate.quality.filters import PASSED, QualityFilters
from pipelines.curate.text.texts import Speller, Texts
from pipelines.curate.text.token_words import WordReader
from pipelines.curate.text.words import Words
from pipelines.curate.verdicts import KEPT, REASON_CODES, Verdicts, blank_verdicts
from schemas.curation_stages import CurationRecipe
from schemas.drops import Counterpart
from schemas.rules import RULES

_SAMPLE_SEED = 1  # Another than that of --val-fraction, or a small sample would be all validation.
_ITEM_EXCERPT = 400  # Characters.


class TextReader:
    """Reads the documents of one tokenizer. It is loaded only once some text is needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def speller(self) -> Speller:
        return Speller(self._tokenizer)

    @cached_property
    def word_reader(self) -> WordReader:
        return WordReader(self.speller)


class Reading:
    """Some documents with their texts and their words, each made once and only if it is needed."""

    def __init__(self, documents: Documents, reader: TextReader) -> None:
        self.documents, self._reader = documents, reader

    @cached_property
    def texts(self) -> Texts:
        return self._reader.speller.spell(self.documents)

    @cached_property
    def words(self) -> Words:
        return self._reader.word_reader.words(self.documents)


class Judge:
    def __init__(self, recipe: CurationRecipe, items: Sequence[Counterpart]) -> None:
        """`items` are the benchmarks' texts."""
        self._recipe, self._items = recipe, items
        self._filters = QualityFilters(recipe.thresholds) if recipe.thresholds else None
        self._quotes = QuoteIndex([item.text or "" for item in items]) if items else None

    def judge(self, reading: Reading, first_document: int, is_training: bool) -> Verdicts:
        rows = blank_verdicts(np.arange(len(reading.documents)) + first_document)
        if self._recipe.sample:
            rows["reason"][~_in_sample(reading.texts, self._recipe.sample)] = REASON_CODES["sample"]
        self._judge_lengths(reading.documents, rows)
        if self._filters:
            _judge_quality(self._filters, reading.texts, rows)
        quoted = self._judge_quotes(self._quotes, reading.words, rows) if self._quotes and is_training else []
        return Verdicts(rows[rows["reason"] != KEPT], quoted)

    def _judge_lengths(self, documents: Documents, rows: NDArray[Any]) -> None:
        is_outside = documents.lengths < self._recipe.min_tokens
        if self._recipe.max_tokens:
            is_outside |= documents.lengths > self._recipe.max_tokens
        rows["reason"][is_outside & (rows["reason"] == KEPT)] = REASON_CODES["length"]

    def _judge_quotes(self, index: QuoteIndex, words: Words, rows: NDArray[Any]) -> list[Counterpart]:
        left = np.flatnonzero(rows["reason"] == KEPT)
        found = index.quoted_items(words, left)
        quoting = left[found != NO_ITEM]
        items = [self._items[number] for number in found[found != NO_ITEM]]
        rows["reason"][quoting] = REASON_CODES["contaminated"]
        rows["counterpart"][quoting] = range(len(items))
        rows["line"][quoting] = [item.line for item in items]
        return [msgspec.structs.replace(item, text=(item.text or "")[:_ITEM_EXCERPT]) for item in items]


def _in_sample(texts: Texts, share: float) -> NDArray[np.bool_]:
    view, limit = texts.data.data, int(share * 2**64)
    spans = zip(texts.starts.tolist(), texts.stops.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(view[start:stop], _SAMPLE_SEED) < limit for start, stop in spans], bool)


def _judge_quality(filters: QualityFilters, texts: Texts, rows: NDArray[Any]) -> None:
    left = np.flatnonzero(rows["reason"] == KEPT)
    rules, measures = filters.judge(texts.chosen(left))
    fails = rules != PASSED
    rows["reason"][left[fails]] = REASON_CODES[RULES[0].name] + rules[fails]
    rows["measure"][left[fails]] = measures[fails, rules[fails]]
