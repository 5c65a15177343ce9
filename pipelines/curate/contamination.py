"""Find the texts that quote a benchmark.

First the benchmark's phrases are chosen: the parts of its texts that are long enough, and not shared by many items.
A text quotes a phrase if it has 13 of its words in a row, or all of a shorter one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask
from pipelines.curate.compiled import ODD, VALUE_MASK, Hashes, empty_table, entry_for, helper, kernel, signed, slot_of
from pipelines.curate.text.words import KIND_MASK, NUMBER, OPERATORS, WordHashes, Words, hash_of_run

LEAST_WORDS, QUOTE_WORDS = 8, 13
_MOST_SPAN = 96  # Words of any kind. 13 words' worth of Thai are 39.
# A length is in twelfths of a word. By kind, from translations of the same texts: 13 English words are about 22 Han
# characters, 31 Hangul syllables, or 39 kana or clusters. Operators are not counted.
_WORD_LENGTH = 12
_LENGTHS = np.array([0, _WORD_LENGTH, _WORD_LENGTH, 0, 7, 4, 5, 4])
_MOST_NUMBERS = 6  # More add nothing to a length, so that a run of numbers is never enough.

_FEW_ITEMS, _MANY_ITEMS = 4, 20  # In a small benchmark, a quarter of the items are many too.
_PASSAGE_WORDS = 50
_OWN, _IN_FEW, _IN_MANY = range(3)
NO_TEXT = -1
_GOES_ON = int(VALUE_MASK)  # In the table, the start of a whole phrase. Any other value is a text's number from 1.
_FILTER_BITS = 32  # For each quote. About one look in a thousand then passes the filter for nothing.
_LEAVING = np.uint64(pow(int(ODD), LEAST_WORDS, 1 << 64))  # The weight of the word that leaves a running hash.
_ONE, _LOW_SIX, _HALF = np.uint64(1), np.uint64(63), np.uint64(32)


class Phrases(NamedTuple):
    """Phrase `i` is the words from `starts[i]` to `stops[i]`, in the text numbered `texts[i]`.

    One that `is_whole` counts as quoted only with all its words.
    """

    starts: Int64
    stops: Int64
    texts: Int64
    is_whole: Mask


@helper
def _lengthened(length: int, numbers: int, word: Any) -> tuple[int, int]:
    """Add a word to a run that has this length and so many numbers."""
    kind = word & KIND_MASK
    numbers += kind == NUMBER
    return length + _LENGTHS[kind] * (kind != NUMBER or numbers <= _MOST_NUMBERS), numbers


@helper
def _shortest_run(words: WordHashes, start: int, stop: int, count: int) -> tuple[int, Any]:
    """Give the end and the hash of the shortest run from `start` that is worth `count` words. An end of 0 is none."""
    length, numbers, running = 0, 0, np.uint64(0)
    if words[start] & KIND_MASK != OPERATORS:
        for place in range(start, min(stop, start + _MOST_SPAN)):
            running = (running + words[place]) * ODD
            length, numbers = _lengthened(length, numbers, words[place])
            if length >= count * _WORD_LENGTH:
                return place + 1, running
    return 0, running


@helper
def _is_worth(words: WordHashes, start: int, stop: int, count: int) -> bool:
    length = numbers = 0
    for place in range(start, stop):
        length, numbers = _lengthened(length, numbers, words[place])
        if length >= count * _WORD_LENGTH:
            return True
    return False


@kernel
def are_long_enough(words: WordHashes, edges: Int64) -> Mask:
    found = np.empty(len(edges) - 1, np.bool_)
    for text in range(len(found)):
        found[text] = _is_worth(words, edges[text], edges[text + 1], LEAST_WORDS)
    return found


def phrases_of(words: Words, items: Int64) -> Phrases:
    """Cut what items share out of their texts. `items` numbers each text's item, from 0 and in order.

    What 4 items share is an instruction, unless it is a whole text or a passage of 50 words: a question with several
    answers, or a passage with several questions. What many share is always one. A text of which nothing long enough is
    left is looked for whole, unless many items have just that text.
    """
    many = min(max((int(items.max(initial=0)) + 1) // 4, _FEW_ITEMS), _MANY_ITEMS)
    sharing = _sharing(*words, items, many, empty_table(len(words.hashes)))
    rows = _phrases(*words, sharing)
    _, same, uses = np.unique(_text_hashes(*words), return_inverse=True, return_counts=True)
    starts, stops, texts, is_whole = rows[(rows[:, 3] == 0) | (uses[same] < many)[rows[:, 2]]].T.copy()
    return Phrases(starts, stops, texts, is_whole.astype(bool))


@kernel
def _sharing(words: WordHashes, edges: Int64, items: Int64, many: int, table: Hashes) -> NDArray[np.uint8]:
    """Say of each word whether it is in a run of 8 that few or many items have."""
    counts, sharing = np.zeros(len(table), np.uint8), np.zeros(len(words), np.uint8)
    for is_counting in (True, False):
        for text in range(len(items)):
            for start in range(edges[text], edges[text + 1]):
                end, run = _shortest_run(words, start, edges[text + 1], LEAST_WORDS)
                if not end:
                    continue
                slot = slot_of(table, run)
                if is_counting and table[slot] & VALUE_MASK != items[text] + 1:
                    table[slot], counts[slot] = entry_for(run, items[text] + 1), min(counts[slot] + 1, many)
                elif not is_counting and counts[slot] >= _FEW_ITEMS:
                    for place in range(start, end):
                        sharing[place] = max(sharing[place], _IN_MANY if counts[slot] == many else _IN_FEW)
    return sharing


@kernel
def _phrases(words: WordHashes, edges: Int64, sharing: NDArray[np.uint8]) -> Int64:
    """Give a row for each phrase, with the fields of `Phrases`."""
    rows, count = np.empty((len(words) // LEAST_WORDS, 4), np.int64), 0
    for text in range(len(edges) - 1):
        first, last, count_before = edges[text], edges[text + 1], count
        _restore_passages(words[first:last], sharing[first:last])
        start = first
        while start < last:
            stop = _end_of_same(sharing, start, last)
            if sharing[start] == _OWN and _is_worth(words, start, stop, LEAST_WORDS):
                count = _add_phrase(rows, count, words, start, stop, text, False)
            start = stop
        if count == count_before:
            count = _add_phrase(rows, count, words, first, last, text, True)
    return rows[:count]


@helper
def _restore_passages(words: WordHashes, sharing: NDArray[np.uint8]) -> None:
    start = 0
    while start < len(words):
        stop = _end_of_same(sharing, start, len(words))
        if sharing[start] == _IN_FEW and (stop - start == len(words) or _is_worth(words, start, stop, _PASSAGE_WORDS)):
            sharing[start:stop] = _OWN
        start = stop


@helper
def _end_of_same(values: NDArray[np.uint8], start: int, stop: int) -> int:
    end = start + 1
    while end < stop and values[end] == values[start]:
        end += 1
    return end


@helper
def _add_phrase(rows: Int64, count: int, words: WordHashes, start: int, stop: int, text: int, is_whole: bool) -> int:
    """Leave out operators at either end, since in a quote they join those that stand around it."""
    rows[count, 0] = start + (words[start] & KIND_MASK == OPERATORS)
    rows[count, 1] = stop - (words[stop - 1] & KIND_MASK == OPERATORS)
    rows[count, 2], rows[count, 3] = text, is_whole
    return count + 1


@kernel
def _text_hashes(words: WordHashes, edges: Int64) -> Hashes:
    hashes = np.zeros(len(edges) - 1, np.uint64)
    for text in range(len(hashes)):
        for word in words[edges[text] : edges[text + 1]]:
            hashes[text] = (hashes[text] + word) * ODD
    return hashes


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
            end, quote = _shortest_run(words, start, stop, QUOTE_WORDS)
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
        length, numbers = _lengthened(length, numbers, words[place])
        is_quote_length = is_short and length >= QUOTE_WORDS * _WORD_LENGTH
        if is_quote_length or (starts_phrase and place + 1 >= LEAST_WORDS):
            value = signed(table[slot_of(table, running)] & VALUE_MASK)
            if value not in (0, _GOES_ON):
                return value - 1
            starts_phrase = value == _GOES_ON
        is_short = is_short and not is_quote_length and place + 1 < _MOST_SPAN
        if not (starts_phrase or is_short):
            break
    return NO_TEXT
