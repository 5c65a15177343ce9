"""Hold texts against the rules of the chosen filters."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from formats.documents import Int64, Mask
from pipelines.curate.compiled import Hashes, first_equals, helper, kernel
from pipelines.curate.quality.decoding import decode, room_for
from pipelines.curate.quality.languages import (
    Language,
    adapt_words,
    count_inner_stop_words,
    language_of,
    needs_script_cuts,
    split_by_script,
)
from pipelines.curate.quality.measures import (
    ENGLISH_STOP_WORDS,
    Measures,
    hashes_of,
    measure_fineweb,
    measure_gopher,
    measure_repetition,
    span_hashes,
)
from pipelines.curate.quality.splitting import split_words
from pipelines.curate.text.characters import Bytes, Classes, character_classes
from pipelines.curate.text.texts import Texts
from schemas.rules import RULES, SHORT_LINE, Thresholds

PASSED = -1
# Where each filter's rules start among all.
_GOPHER, _REPETITION, _FINEWEB = (
    next(number for number, rule in enumerate(RULES) if rule.name.startswith(name))
    for name in ("gopher", "repetition", "fineweb")
)
_NUMBERS = {rule.name: number for number, rule in enumerate(RULES)}
_WORD_COUNTS, _STOP_WORDS = (
    [_NUMBERS["gopher:min-words"], _NUMBERS["gopher:max-words"]],
    _NUMBERS["gopher:min-stop-words"],
)
_PART_SIZE = 8_000_000  # Bytes. Measuring takes up to 50 times a text's size, so a longer one is measured in parts.


class QualityFilters:
    """Without `stop_words` the texts are English. With them, even with none, words are cut as suits any script.

    A `language` code then adds what is known of that language's words, such as that German keeps its hyphens.
    """

    def __init__(self, thresholds: Thresholds, stop_words: Sequence[str] | None = None, language: str = "") -> None:
        self._is_on = np.array([rule.name in thresholds for rule in RULES])
        self._floors, self._ceilings = np.full(len(RULES), -math.inf), np.full(len(RULES), math.inf)
        for number, rule in enumerate(RULES):
            if thresholds.get(rule.name) is not None:
                (self._floors if rule.is_floor else self._ceilings)[number] = thresholds[rule.name]
        self._short_line = float(thresholds.get(SHORT_LINE.name) or 0)
        self._language: Language | None
        self._language, self._stop_words = (
            (None, hashes_of(ENGLISH_STOP_WORDS)) if stop_words is None else language_of(language, stop_words)
        )

    def judge(self, texts: Texts) -> tuple[Int64, Measures]:
        """Give each text's first failed rule, or `PASSED`, and its measures. Those after that rule may be NaN."""
        is_long = texts.stops - texts.starts > _PART_SIZE
        failed, measures = self._judge(texts._replace(stops=np.where(is_long, texts.starts, texts.stops)), True)
        for number in np.flatnonzero(is_long):
            measures[number] = row = self._measure_in_parts(texts.data[texts.starts[number] : texts.stops[number]])
            failed[number] = next(iter(np.flatnonzero((row < self._floors) | (row > self._ceilings))), PASSED)
        return failed, measures

    def _judge(self, texts: Texts, has_limits: bool) -> tuple[Int64, Measures]:
        unlimited = np.full(len(RULES), math.inf)
        limits = (self._floors, self._ceilings) if has_limits else (-unlimited, unlimited)
        return _judge(
            *texts, character_classes(), self._is_on, *limits, self._short_line, self._stop_words, self._language
        )

    def _measure_in_parts(self, data: Bytes) -> Measures:
        """Add up the parts' words, take the most stop words of any, and of each other measure the mean."""
        edges = np.array(list(_part_edges(data)))
        _, by_part = self._judge(Texts(data, edges[:-1].copy(), edges[1:].copy()), False)
        row: Measures = np.average(by_part, axis=0, weights=np.diff(edges))
        row[_WORD_COUNTS], row[_STOP_WORDS] = by_part[:, _WORD_COUNTS].sum(axis=0), by_part[:, _STOP_WORDS].max()
        return row


def _part_edges(data: Bytes) -> Iterator[int]:
    """Cut a text after a line break, or else a space, in the second half of each part."""
    edge = 0
    while len(data) - edge > _PART_SIZE:
        yield edge
        edge += _PART_SIZE // 2
        half = data[edge : edge + _PART_SIZE // 2].tobytes()
        edge += half.rfind(b"\n") + 1 or half.rfind(b" ") + 1 or len(half)
    yield from (edge, len(data))


@kernel
def _judge(
    data: Bytes,
    starts: Int64,
    stops: Int64,
    classes: Classes,
    is_on: Mask,
    floors: Measures,
    ceilings: Measures,
    short_line: float,
    stop_words: Hashes,
    language: Language | None,
) -> tuple[Int64, Measures]:
    """For English, `language` is None, and numba compiles none of what other languages need."""
    failed, measures = np.full(len(starts), PASSED), np.full((len(starts), len(floors)), np.nan)
    has_gopher, has_repetition = is_on[:_REPETITION].any(), is_on[_REPETITION:_FINEWEB].any()
    has_fineweb = is_on[_FINEWEB:].any()
    room = room_for((stops - starts).max() if len(starts) else 0)
    for number in range(len(starts)):
        text, row = decode(data[starts[number] : stops[number]], classes, room), measures[number]
        if language is None:
            words = split_words(text)
        elif needs_script_cuts(text.codes, language.groups):
            words = split_by_script(text, language)
        else:
            words = adapt_words(text, split_words(text), language)
        word_hashes = span_hashes(text.running, words)
        if has_gopher:
            measure_gopher(text, words, word_hashes, stop_words, row[_GOPHER:_REPETITION])
            if language is not None:
                row[_STOP_WORDS] += count_inner_stop_words(text, language)
            failed[number] = _first_failed(row, floors, ceilings)
        if failed[number] != PASSED or not (has_repetition or has_fineweb):
            continue
        first_lines = first_equals(span_hashes(text.running, text.lines))
        if has_repetition:
            its_rules = slice(_REPETITION, _FINEWEB)
            measure_repetition(text, first_lines, words, word_hashes, ceilings[its_rules], row[its_rules])
        if has_fineweb:
            measure_fineweb(text, first_lines, len(words), short_line, row[_FINEWEB:])
        failed[number] = _first_failed(row, floors, ceilings)
    return failed, measures


@helper
def _first_failed(measures: Measures, floors: Measures, ceilings: Measures) -> int:
    for rule in range(len(measures)):
        if measures[rule] < floors[rule] or measures[rule] > ceilings[rule]:
            return rule
    return PASSED
