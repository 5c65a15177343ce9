"""Choose the phrases of a benchmark's texts that are evidence of a quote: long enough, and not shared by many items."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask
from pipelines.curate.compiled import ODD, VALUE_MASK, Hashes, empty_table, entry_for, helper, kernel, slot_of
from pipelines.curate.text.words import KIND_MASK, NUMBER, OPERATORS, WordHashes, Words

LEAST_WORDS, QUOTE_WORDS = 8, 13
MOST_SPAN = 96  # Words of any kind. 13 words' worth of Thai are 39.
# A length is in twelfths of a word. By kind, from translations of the same texts: 13 English words are about 22 Han
# characters, 31 Hangul syllables, or 39 kana or clusters. Operators are not counted.
WORD_LENGTH = 12
_LENGTHS = np.array([0, WORD_LENGTH, WORD_LENGTH, 0, 7, 4, 5, 4])
_MOST_NUMBERS = 6  # More add nothing to a length, so that a run of numbers is never enough.

_FEW_ITEMS, _MANY_ITEMS = 4, 20  # In a small benchmark, a quarter of the items are many too.
_PASSAGE_WORDS = 50
_OWN, _IN_FEW, _IN_MANY = range(3)


class Phrases(NamedTuple):
    """Phrase `i` is the words from `starts[i]` to `stops[i]`, in the text numbered `texts[i]`.

    One that `is_whole` is evidence only with all its words.
    """

    starts: Int64
    stops: Int64
    texts: Int64
    is_whole: Mask


@helper
def lengthened(length: int, numbers: int, word: Any) -> tuple[int, int]:
    """Add a word to a run that has this length and so many numbers."""
    kind = word & KIND_MASK
    numbers += kind == NUMBER
    return length + _LENGTHS[kind] * (kind != NUMBER or numbers <= _MOST_NUMBERS), numbers


@helper
def shortest_run(words: WordHashes, start: int, stop: int, count: int) -> tuple[int, Any]:
    """Give the end and the hash of the shortest run from `start` that is worth `count` words. An end of 0 is none."""
    length, numbers, running = 0, 0, np.uint64(0)
    if words[start] & KIND_MASK != OPERATORS:
        for place in range(start, min(stop, start + MOST_SPAN)):
            running = (running + words[place]) * ODD
            length, numbers = lengthened(length, numbers, words[place])
            if length >= count * WORD_LENGTH:
                return place + 1, running
    return 0, running


@helper
def _is_worth(words: WordHashes, start: int, stop: int, count: int) -> bool:
    length = numbers = 0
    for place in range(start, stop):
        length, numbers = lengthened(length, numbers, words[place])
        if length >= count * WORD_LENGTH:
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
                end, run = shortest_run(words, start, edges[text + 1], LEAST_WORDS)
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
