"""Judge documents one by one: by the sample, their length, the filters and the benchmarks, in that order."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.documents import Documents
from pipelines.curate.benchmark_items import StoredBenchmarks
from pipelines.curate.contamination import NO_TEXT
from pipelines.curate.quality.filters import PASSED, QualityFilters
from pipelines.curate.text.reading import Reading
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import Words
from pipelines.curate.verdicts import KEPT, REASON_CODES, Verdicts, blank_verdicts
from schemas.curation_stages import CurationRecipe
from schemas.drops import Counterpart
from schemas.rules import RULES

_RULE_CODES = np.array([REASON_CODES[rule.name] for rule in RULES])


class Judge:
    def __init__(self, recipe: CurationRecipe, benchmarks: bytes) -> None:
        self._recipe = recipe
        self._filters = QualityFilters(recipe.thresholds) if recipe.thresholds else None
        self._benchmarks = StoredBenchmarks(benchmarks) if benchmarks else None

    def judge(self, reading: Reading, first_document: int, is_training: bool, earlier_samples: int = 0) -> Verdicts:
        rows = blank_verdicts(np.arange(len(reading.documents)) + first_document)
        if self._recipe.sample:
            # Seed 0 is that of --val-fraction. With a seed that chose these documents, a sample would keep them all.
            is_chosen = _in_sample(reading.texts, self._recipe.sample, seed=1 + earlier_samples)
            rows["reason"][~is_chosen] = REASON_CODES["sample"]
        self._judge_lengths(reading.documents, rows)
        if self._filters:
            _judge_quality(self._filters, reading.texts, rows)
        quoted = _judge_quotes(self._benchmarks, reading.words, rows) if self._benchmarks and is_training else []
        return Verdicts(rows[rows["reason"] != KEPT], quoted)

    def _judge_lengths(self, documents: Documents, rows: NDArray[Any]) -> None:
        is_outside = documents.lengths < self._recipe.min_tokens
        if self._recipe.max_tokens:
            is_outside |= documents.lengths > self._recipe.max_tokens
        rows["reason"][is_outside & (rows["reason"] == KEPT)] = REASON_CODES["length"]


def _judge_quotes(benchmarks: StoredBenchmarks, words: Words, rows: NDArray[Any]) -> list[Counterpart]:
    left = np.flatnonzero(rows["reason"] == KEPT)
    found = benchmarks.index.quoted_texts(words, left)
    quoting, items = left[found != NO_TEXT], list(map(benchmarks.item, found[found != NO_TEXT]))
    rows["reason"][quoting] = REASON_CODES["contaminated"]
    rows["counterpart"][quoting] = range(len(items))
    rows["line"][quoting] = [item.line for item in items]
    return items


def _in_sample(texts: Texts, share: float, seed: int) -> NDArray[np.bool_]:
    view, limit = texts.data.data, int(share * 2**64)
    spans = zip(texts.starts.tolist(), texts.stops.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(view[start:stop], seed) < limit for start, stop in spans], bool)


def _judge_quality(filters: QualityFilters, texts: Texts, rows: NDArray[Any]) -> None:
    left = np.flatnonzero(rows["reason"] == KEPT)
    rules, measures = filters.judge(texts.chosen(left))
    fails = rules != PASSED
    rows["reason"][left[fails]] = _RULE_CODES[rules[fails]]
    rows["measure"][left[fails]] = measures[fails, rules[fails]]
