"""Hold texts against the rules of the chosen filters."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import PADDING, Hashes, helper, kernel_in_place
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans, decode, room_for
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
    Counter,
    Measures,
    count_line_ends,
    count_repeats,
    find_paragraphs,
    hash_spans,
    hashes_of,
    measure_gopher,
    measure_ngrams,
)
from pipelines.curate.quality.splitting import split_words
from pipelines.curate.text.characters import Bytes, Classes, character_classes
from pipelines.curate.text.texts import Texts
from schemas.rules import RULES, SHORT_LINE, Thresholds

PASSED = -1
# Where the later filters' rules start among all. Gopher's come first.
_REPETITION, _FINEWEB = (
    next(number for number, rule in enumerate(RULES) if rule.name.startswith(name))
    for name in ("repetition", "fineweb")
)
_NGRAMS = _REPETITION + 4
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
        is_on = [rule.name in thresholds for rule in RULES]
        self._filters = any(is_on[:_REPETITION]), any(is_on[_REPETITION:_FINEWEB]), any(is_on[_FINEWEB:])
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
        failed, measures = np.full(len(texts.starts), PASSED), np.full((len(texts.starts), len(RULES)), np.nan)
        rules = _Rules(*self._filters, *limits, self._short_line, self._stop_words)
        size = int((texts.stops - texts.starts).max(initial=0))
        counter = Counter.of(size + 1) if rules.has_repetition or rules.has_fineweb else None
        _judge(*texts, character_classes(), rules, self._language, counter, _Room.of(size), failed, measures)
        return failed, measures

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


class _Rules(NamedTuple):
    has_gopher: bool
    has_repetition: bool
    has_fineweb: bool
    floors: Measures
    ceilings: Measures
    short_line: float
    stop_words: Hashes


class _Room(NamedTuple):
    """The arrays in which one text after the other is measured. `spans` are English words, and later paragraphs."""

    text: DecodedText
    words: Spans
    spans: Spans
    word_hashes: Hashes
    places: Codes

    @classmethod
    def of(cls, size: int) -> "_Room":
        words, spans = np.empty((2, size + 2, 2), np.uint32)
        hashes, places = np.empty(size + PADDING, np.uint64), np.empty(size, np.uint32)
        return cls(room_for(size), words, spans, hashes, places)


@kernel_in_place
def _judge(
    data: Bytes,
    starts: Int64,
    stops: Int64,
    classes: Classes,
    rules: _Rules,
    language: Language | None,
    counter: Counter | None,
    room: _Room,
    failed: Int64,
    measures: Measures,
) -> None:
    """`language` is None for English, and `counter` for Gopher's rules alone. numba then compiles less."""
    floors, ceilings = rules.floors, rules.ceilings
    for number in range(len(starts)):
        text, row = decode(data[starts[number] : stops[number]], classes, room.text), measures[number]
        if language is None:
            count = split_words(text, room.words)
        elif needs_script_cuts(text.codes, language.groups):
            count = split_by_script(text, language, room.words)
        else:
            count = adapt_words(text, room.spans[: split_words(text, room.spans)], language, room.words)
        words, word_hashes = room.words[:count], room.word_hashes[:count]
        hash_spans(text.running, words, word_hashes)
        if rules.has_gopher:
            measure_gopher(text, words, word_hashes, rules.stop_words, row)
            if language is not None:
                row[_STOP_WORDS] += count_inner_stop_words(text, language)
            failed[number] = _first_failed(row, floors, ceilings)
        if counter is None:
            continue
        if failed[number] != PASSED:
            continue
        size, breaks = max(len(text.codes), 1), len(text.lines) - 1
        lines, repeated_lines, in_lines = count_repeats(text.running, text.lines, counter)
        lines = max(lines, 1)
        if rules.has_repetition:
            paragraphs = room.spans[: find_paragraphs(text.kinds, text.lines, room.spans)]
            _, repeated, in_paragraphs = count_repeats(text.running, paragraphs, counter)
            row[_REPETITION], row[_REPETITION + 1] = repeated / len(paragraphs), in_paragraphs / size
            row[_REPETITION + 2], row[_REPETITION + 3] = repeated_lines / lines, in_lines / size
            if _first_failed(row, floors, ceilings) == PASSED:
                measure_ngrams(words, word_hashes, size, counter, room.places, ceilings[_NGRAMS:], row[_NGRAMS:])
        if rules.has_fineweb:
            sentence_lines, short_lines = count_line_ends(text.kinds, text.lines, rules.short_line)
            row[_FINEWEB], row[_FINEWEB + 1] = sentence_lines / lines, short_lines / lines
            row[_FINEWEB + 2], row[_FINEWEB + 3] = in_lines / max(len(text.codes) - breaks, 1), breaks / max(count, 1)
        failed[number] = _first_failed(row, floors, ceilings)


@helper
def _first_failed(measures: Measures, floors: Measures, ceilings: Measures) -> int:
    for rule in range(len(measures)):
        if measures[rule] < floors[rule] or measures[rule] > ceilings[rule]:
            return rule
    return PASSED
