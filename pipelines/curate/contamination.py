"""Find the texts that quote a benchmark: 13 words in a row of an item's text, or all of one that has 8 to 12."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import ODD, Hashes, helper, kernel
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import Words, words_of

LEAST_WORDS, QUOTE_WORDS = 8, 13
NO_ITEM = -1
_FILTER_BITS = 32  # For each quote. About one look in a thousand then passes the filter for nothing.
_LEAVING = np.uint64(pow(int(ODD), LEAST_WORDS, 1 << 64))  # The weight of the word that leaves a running hash.
_ONE, _LOW_SIX = np.uint64(1), np.uint64(63)


class QuoteIndex:
    """The quotes' hashes in a sorted array, behind a Bloom filter of their first 8 words."""

    def __init__(self, items: Sequence[str]) -> None:
        openings, quotes, owners = _quotes(*words_of(Texts.of(items)))
        self._quotes, firsts = np.unique(quotes, return_index=True)
        self._items = owners[firsts]
        slot_bits = max(len(self._quotes) * _FILTER_BITS // 64, 1).bit_length()
        self._shift = np.uint64(64 - slot_bits)
        self._filter = _filled(openings, 1 << slot_bits, self._shift)

    def quoted_items(self, words: Words, chosen: Int64) -> Int64:
        """Give, for each of the `chosen` texts, the item that it quotes first, or `NO_ITEM`."""
        return _quoted_items(*words, chosen, self._filter, self._shift, self._quotes, self._items)


@helper
def _hash_of(words: Hashes, start: int, count: int) -> Any:
    running = np.uint64(0)
    for place in range(start, start + count):
        running = (running + words[place]) * ODD
    return running


@helper
def _filter_bits(opening: Any) -> Any:
    """Choose three bits of a filter's slot. The hash's highest bits choose the slot."""
    bits = np.uint64(0)
    for shift in (8, 14, 20):
        bits |= _ONE << ((opening >> np.uint64(shift)) & _LOW_SIX)
    return bits


@kernel
def _quotes(words: Hashes, edges: Int64) -> tuple[Hashes, Hashes, Int64]:
    """List each quote: the hash of its first words, the hash of all, and its text."""
    openings, quotes = np.empty_like(words), np.empty_like(words)
    texts, count = np.empty(len(words), np.int64), 0
    for text in range(len(edges) - 1):
        size = min(edges[text + 1] - edges[text], QUOTE_WORDS)
        if size < LEAST_WORDS:
            continue
        for start in range(edges[text], edges[text + 1] - size + 1):
            openings[count], quotes[count] = _hash_of(words, start, LEAST_WORDS), _hash_of(words, start, size)
            texts[count] = text
            count += 1
    return openings[:count], quotes[:count], texts[:count]


@kernel
def _filled(openings: Hashes, slots: int, shift: Any) -> Hashes:
    bloom = np.zeros(slots, np.uint64)
    for opening in openings:
        bloom[opening >> shift] |= _filter_bits(opening)
    return bloom


@kernel
def _quoted_items(
    words: Hashes, edges: Int64, chosen: Int64, bloom: Hashes, shift: Any, quotes: Hashes, items: Int64
) -> Int64:
    found = np.full(len(chosen), NO_ITEM)
    for number, text in enumerate(chosen):
        found[number] = _first_quoted(words[edges[text] : edges[text + 1]], bloom, shift, quotes, items)
    return found


@helper
def _first_quoted(words: Hashes, bloom: Hashes, shift: Any, quotes: Hashes, items: Int64) -> Any:
    opening = _hash_of(words, 0, min(len(words), LEAST_WORDS - 1))
    for start in range(len(words) - LEAST_WORDS + 1):
        opening = (opening + words[start + LEAST_WORDS - 1]) * ODD
        bits = _filter_bits(opening)
        if bloom[opening >> shift] & bits == bits:
            item = _item_at(words, start, quotes, items)
            if item != NO_ITEM:
                return item
        opening -= words[start] * _LEAVING
    return NO_ITEM


@helper
def _item_at(words: Hashes, start: int, quotes: Hashes, items: Int64) -> Any:
    for size in range(min(QUOTE_WORDS, len(words) - start), LEAST_WORDS - 1, -1):
        quote = _hash_of(words, start, size)
        place = np.searchsorted(quotes, quote)
        if place < len(quotes) and quotes[place] == quote:
            return items[place]
    return NO_ITEM
