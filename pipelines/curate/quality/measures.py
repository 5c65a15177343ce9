"""The measures of the quality rules: Gopher's (Rae et al. 2021, appendix A) and FineWeb's (Penedo et al. 2024)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipelines.curate.compiled import ODD, Hashes, bits_where, compared, count_bits, helper, lowest_bit, mixed, signed
from pipelines.curate.quality.decoding import ALL_BITS, Codes, DecodedText, Spans, span_hash, stripped
from pipelines.curate.quality.splitting import DOT, ELLIPSIS, HYPHEN
from pipelines.curate.text.characters import CLOSER, LETTER, PUNCTUATION, SPACE, TERMINAL, Classes, read_codes

Measures = NDArray[np.float64]

_ONE, _LAST_BIT = np.uint64(1), np.uint64(1 << 63)
_CACHED_SLOTS = 1 << 15  # Up to so many, a table has far more slots than keys, since a collision costs a wrong guess.


class Counter(NamedTuple):
    """Counts equal `keys`, which are well mixed.

    Each key gets the place of its first equal in `firsts`, and that one gets their number in `uses`.
    A slot holds a place plus the `start` of its count, which only rises, so the slots need no clearing between counts.
    """

    keys: Hashes
    firsts: Codes
    uses: Codes
    slots: Codes
    start: Codes

    @classmethod
    def of(cls, most_keys: int) -> "Counter":
        keys, firsts, uses = (np.empty(most_keys, kind) for kind in ("u8", "u4", "u4"))
        slots = np.zeros(max(2 << most_keys.bit_length(), _CACHED_SLOTS), np.uint32)
        return cls(keys, firsts, uses, slots, np.ones(1, np.uint32))


@helper
def _count_keys(counter: Counter, count: int) -> None:
    keys, firsts, uses, slots, starts = counter
    bits = 4
    while 1 << bits < 2 * count or (1 << bits < 16 * count and 1 << bits < _CACHED_SLOTS):
        bits += 1
    if starts[0] >> 31:
        for slot in range(len(slots)):
            slots[slot] = 0
        starts[0] = 1
    start, shift, last_slot = starts[0], np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    starts[0] = start + count
    for place in range(count):
        key, own = keys[place], np.uint32(place)
        chosen = key >> shift
        first = min(np.uint32(slots[chosen] - start), own)  # A free slot gives the key's own place, with no branch.
        while keys[first] != key:
            chosen = (chosen + _ONE) & last_slot
            first = min(np.uint32(slots[chosen] - start), own)
        slots[chosen], firsts[place], uses[place] = start + first, first, 0
    for place in range(count):  # In the loop above, these stores would hold up its loads.
        uses[firsts[place]] += 1


@helper
def hash_spans(running: Hashes, spans: Spans, hashes: Hashes) -> None:
    for span in range(len(spans)):
        hashes[span] = span_hash(running, spans[span, 0], spans[span, 1])


@helper
def count_repeats(running: Hashes, spans: Spans, counter: Counter) -> tuple[int, int, int]:
    """Count the spans that are not empty, those of them that equal an earlier one, and the characters of those."""
    hash_spans(running, spans, counter.keys)
    _count_keys(counter, len(spans))
    filled = repeats = characters = 0
    for span in range(len(spans)):
        size, is_repeat = signed(spans[span, 1] - spans[span, 0]), counter.firsts[span] != span
        filled, repeats, characters = (
            filled + (size > 0),
            repeats + (is_repeat & (size > 0)),
            characters + is_repeat * size,
        )
    return filled, repeats, characters


ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_HASH_SIGN, _BULLET = map(ord, "#\u2022")


def hashes_of(words: Sequence[str]) -> Hashes:
    """Hash words as `span_hash` does where a text has them."""
    running = np.zeros(len(words), np.uint64)
    for number, word in enumerate(words):
        terms = ((code + 1) * pow(int(ODD), place, 2**64) for place, code in enumerate(reversed(read_codes(word))))
        running[number] = sum(terms) % 2**64
    hashes: Hashes = mixed(running)
    return hashes


@helper
def measure_gopher(text: DecodedText, words: Spans, word_hashes: Hashes, stop_words: Hashes, out: Measures) -> None:
    codes, kinds, lines = text.codes, text.kinds, text.lines
    full_words, full_characters, letter_words = _count_words(kinds, words)
    hash_signs, ellipses = _count_signs(codes)
    line_count = len(lines) - ((len(lines) > 1) & (lines[-1, 0] == lines[-1, 1]))
    bullet_lines, ellipsis_lines = _count_lines(codes, kinds, lines)
    word_count = max(len(words), 1)
    out[0] = out[1] = full_words
    out[2] = out[3] = full_characters / max(full_words, 1)
    out[4], out[5] = hash_signs / word_count, ellipses / word_count
    out[6], out[7] = bullet_lines / line_count, ellipsis_lines / line_count
    out[8] = letter_words / word_count
    out[9] = _count_present(stop_words, word_hashes)


@helper
def _count_words(kinds: Classes, words: Spans) -> tuple[int, int, int]:
    """Count the words that are more than punctuation, their characters, and the words that have a letter."""
    full_words = full_characters = letter_words = 0
    for word in range(len(words)):
        start, stop = words[word, 0], words[word, 1]
        its_bits = (_ONE << np.uint64(min(signed(stop - start), 16))) - _ONE
        has_letter = compared(16, kinds, start, LETTER, LETTER) & its_bits != 0
        is_full = compared(16, kinds, start, PUNCTUATION, 0) & its_bits != 0
        if stop - start > 16:
            for place in range(start, stop):
                has_letter |= kinds[place] & LETTER != 0
                is_full |= kinds[place] & PUNCTUATION == 0
        full_words += is_full
        full_characters += is_full * np.int64(stop - start)
        letter_words += has_letter
    return full_words, full_characters, letter_words


@helper
def _count_signs(codes: Codes) -> tuple[int, int]:
    hash_signs = ellipses = last_end = 0
    for start in range(0, len(codes), 64):
        hash_signs += count_bits(bits_where(codes, start, ALL_BITS, _HASH_SIGN))
        ellipses += count_bits(bits_where(codes, start, ALL_BITS, ELLIPSIS))
        triples = bits_where(codes, start, ALL_BITS, DOT)
        if not triples & (triples >> _ONE | _LAST_BIT):
            continue
        triples &= bits_where(codes, start + 1, ALL_BITS, DOT) & bits_where(codes, start + 2, ALL_BITS, DOT)
        while triples:  # They may overlap.
            place, triples = start + signed(lowest_bit(triples)), triples & (triples - _ONE)
            if place >= last_end:
                ellipses, last_end = ellipses + 1, place + 3
    return hash_signs, ellipses


@helper
def _count_lines(codes: Codes, kinds: Classes, lines: Spans) -> tuple[int, int]:
    bullet_lines = ellipsis_lines = 0
    for line in range(len(lines)):
        start, stop = stripped(kinds, lines[line, 0], lines[line, 1])
        if start < stop:
            bullet_lines += (codes[start] == _BULLET) | (codes[start] == HYPHEN)
            ends_in_dots = stop - start >= 3 and codes[stop - 3] == codes[stop - 2] == codes[stop - 1] == DOT
            ellipsis_lines += ends_in_dots or codes[stop - 1] == ELLIPSIS
    return bullet_lines, ellipsis_lines


@helper
def _count_present(wanted: Hashes, words: Hashes) -> int:
    present = 0
    for number in range(len(wanted)):
        start = 0
        while start < len(words) and not bits_where(words, start, ALL_BITS, wanted[number]):
            start += 64
        present += start < len(words)
    return present


_LONGEST_TOP, _LONGEST = 4, 10  # Up to 4 words the commonest n-gram counts, and from there all that repeat.


@helper
def find_paragraphs(kinds: Classes, lines: Spans, paragraphs: Spans) -> int:
    """Cut a text, without the white space at its ends, at its blank lines. Count the parts."""
    start, stop = stripped(kinds, np.uint32(0), np.uint32(len(kinds)))
    count = 0
    for line in range(len(lines)):
        line_start = np.int64(lines[line, 0])
        if line_start == lines[line, 1] and start <= line_start < stop:
            if start < line_start:
                paragraphs[count, 0], paragraphs[count, 1] = start, lines[line - 1, 1]
                count += 1
            start = np.int64(lines[line + 1, 0])
    paragraphs[count, 0], paragraphs[count, 1] = start, stop
    return count + 1


@helper
def measure_ngrams(
    words: Spans, word_hashes: Hashes, size: int, counter: Counter, places: Codes, ceilings: Measures, out: Measures
) -> None:
    """Find the share of a text's `size` that repeats, for n from 2 to 10. It is costly, and stops at a ceiling.

    An n-gram can repeat only where its first n - 1 words do, so each round keeps just those places.
    """
    hashes, firsts, uses, count = counter.keys, counter.firsts, counter.uses, max(len(words) - 1, 0)
    for word in range(count):
        places[word], hashes[word] = word, word_hashes[word] * ODD + word_hashes[word + 1]
    for n in range(2, _LONGEST + 1):
        _count_keys(counter, count)
        covered = _cover_of_commonest(places, uses, count, words, n) if n <= _LONGEST_TOP and n <= len(words) else 0
        count = _keep_repeated(places, hashes, firsts, uses, count)
        if n > _LONGEST_TOP:
            covered = _cover_of_repeats(places, firsts, uses, count, words, n)
        out[n - 2] = covered / size
        if out[n - 2] > ceilings[n - 2]:
            return
        count -= count > 0 and places[count - 1] + n == len(words)
        for number in range(count):
            hashes[number] = hashes[number] * ODD + word_hashes[places[number] + np.uint64(n)]


@helper
def _characters_in(words: Spans, first: int, n: int) -> int:
    characters = 0
    for word in range(first, first + n):
        characters += signed(words[np.uint64(word), 1] - words[np.uint64(word), 0])
    return characters


@helper
def _keep_repeated(places: Codes, hashes: Hashes, firsts: Codes, uses: Codes, count: int) -> int:
    """Move the n-grams that are used more than once to the front, and count them."""
    kept = np.uint64(0)
    for number in range(count):
        first = firsts[number]
        places[kept], hashes[kept], firsts[kept] = places[number], hashes[number], first
        kept += np.uint64(uses[first] > 1)
    return signed(kept)


@helper
def _cover_of_commonest(places: Codes, uses: Codes, count: int, words: Spans, n: int) -> int:
    """Count the characters, with a space between words, in all uses of the commonest n-gram. Of equals, the first."""
    most, number = np.uint32(1), 0
    for other in range(count):
        most = max(most, uses[other])
    while most > 1 and uses[number] < most:
        number += 1
    place = signed(places[number]) if most > 1 else 0
    return signed(most) * (_characters_in(words, place, n) + n - 1)


@helper
def _cover_of_repeats(places: Codes, firsts: Codes, uses: Codes, count: int, words: Spans, n: int) -> int:
    """Count the characters of the n-grams that were seen before, none of them twice. A seen one's `uses` become 0."""
    characters = resume = 0
    for number in range(count):
        place = signed(places[number])
        if place < resume:
            continue
        if not uses[firsts[number]]:
            characters += _characters_in(words, place, n)
            resume = place + n
        uses[firsts[number]] = 0
    return characters


@helper
def count_line_ends(kinds: Classes, lines: Spans, short_line: float) -> tuple[int, int]:
    """Count the lines that end a sentence, and those that are short but not empty."""
    sentence_lines = short_lines = 0
    for line in range(len(lines)):
        start, last = signed(lines[line, 0]), signed(lines[line, 1]) - 1
        if start <= last:
            short_lines += last + 1 - start <= short_line
            while start < last and kinds[last] & (CLOSER | SPACE):
                last -= 1
            sentence_lines += kinds[last] & TERMINAL != 0
    return sentence_lines, short_lines
