"""Find the texts that quote a benchmark: 13 words in a row of one of its phrases, or all of a shorter one."""

from typing import Any

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import ODD, VALUE_MASK, Hashes, empty_table, entry_for, helper, kernel, signed, slot_of
from pipelines.curate.phrases import LEAST_WORDS, MOST_SPAN, QUOTE_WORDS, WORD_LENGTH, Phrases, lengthened, shortest_run
from pipelines.curate.text.words import WordHashes, Words, hash_of_run

NO_TEXT = -1
_GOES_ON = int(VALUE_MASK)  # In the table, the start of a whole phrase. Any other value is a text's number from 1.
_FILTER_BITS = 32  # For each quote. About one look in a thousand then passes the filter for nothing.
_LEAVING = np.uint64(pow(int(ODD), LEAST_WORDS, 1 << 64))  # The weight of the word that leaves a running hash.
_ONE, _LOW_SIX, _HALF = np.uint64(1), np.uint64(63), np.uint64(32)


class QuoteIndex:
    """A hash table of the quotes, behind a Bloom filter of their first 8 words."""

    def __init__(self, words: WordHashes, phrases: Phrases) -> None:
        most_quotes = int((phrases.stops - phrases.starts).sum())
        self._table, self._filter = empty_table(most_quotes), np.zeros(most_quotes * _FILTER_BITS // 64 + 1, np.uint64)
        _fill(self._table, self._filter, words, phrases)

    def quoted_texts(self, words: Words, chosen: Int64) -> Int64:
        """Give, for each of the `chosen` texts, the benchmark's text that it quotes first, or `NO_TEXT`."""
        return _quoted_texts(*words, chosen, self._filter, self._table)


@helper
def _filter_place(bloom: Hashes, opening: Any) -> tuple[Any, Any]:
    """Choose a slot of the filter by a hash's highest bits, and three bits in it."""
    bits = np.uint64(0)
    for shift in (8, 14, 20):
        bits |= _ONE << ((opening >> np.uint64(shift)) & _LOW_SIX)
    return (opening >> _HALF) * np.uint64(len(bloom)) >> _HALF, bits


@kernel
def _fill(table: Hashes, bloom: Hashes, words: WordHashes, phrases: Phrases) -> None:
    for phrase in range(len(phrases.starts)):
        first, stop, text = phrases.starts[phrase], phrases.stops[phrase], phrases.texts[phrase]
        has_quote = False
        for start in range(first, first if phrases.is_whole[phrase] else stop):
            end, quote = shortest_run(words, start, stop, QUOTE_WORDS)
            if end:
                _add_opening(bloom, words, start)
                _add(table, quote, text + 1)
                has_quote = True
        if not has_quote:
            _add_opening(bloom, words, first)
            running = hash_of_run(words, first, LEAST_WORDS - 1)
            for place in range(first + LEAST_WORDS - 1, stop):
                running = (running + words[place]) * ODD
                _add(table, running, text + 1 if place + 1 == stop else _GOES_ON)


@helper
def _add_opening(bloom: Hashes, words: WordHashes, start: int) -> None:
    slot, bits = _filter_place(bloom, hash_of_run(words, start, LEAST_WORDS))
    bloom[slot] |= bits


@helper
def _add(table: Hashes, run: Any, value: int) -> None:
    """The first text that has a quote keeps it."""
    slot = slot_of(table, run)
    if signed(table[slot] & VALUE_MASK) in (0, _GOES_ON):
        table[slot] = entry_for(run, value)


@kernel
def _quoted_texts(words: WordHashes, edges: Int64, chosen: Int64, bloom: Hashes, table: Hashes) -> Int64:
    found = np.full(len(chosen), NO_TEXT)
    for number, text in enumerate(chosen):
        found[number] = _first_quoted(words[edges[text] : edges[text + 1]], bloom, table)
    return found


@helper
def _first_quoted(words: WordHashes, bloom: Hashes, table: Hashes) -> int:
    opening = hash_of_run(words, 0, min(len(words), LEAST_WORDS - 1))
    for start in range(len(words) - LEAST_WORDS + 1):
        opening = (opening + words[np.uint64(start + LEAST_WORDS - 1)]) * ODD
        slot, bits = _filter_place(bloom, opening)
        if bloom[slot] & bits == bits:
            text = _quoted_at_start(words[start:], table)
            if text != NO_TEXT:
                return text
        opening -= words[np.uint64(start)] * _LEAVING
    return NO_TEXT


@helper
def _quoted_at_start(words: WordHashes, table: Hashes) -> int:
    """Follow the words for as long as they start a whole phrase, or are not yet 13."""
    running, length, numbers = np.uint64(0), 0, 0
    starts_phrase = is_short = True
    for place in range(len(words)):
        running = (running + words[place]) * ODD
        length, numbers = lengthened(length, numbers, words[place])
        is_quote_length = is_short and length >= QUOTE_WORDS * WORD_LENGTH
        if is_quote_length or (starts_phrase and place + 1 >= LEAST_WORDS):
            value = signed(table[slot_of(table, running)] & VALUE_MASK)
            if value not in (0, _GOES_ON):
                return value - 1
            starts_phrase = value == _GOES_ON
        is_short = is_short and not is_quote_length and place + 1 < MOST_SPAN
        if not (starts_phrase or is_short):
            break
    return NO_TEXT
