"""The measures of the quality rules: Gopher's (Rae et al. 2021, appendix A) and FineWeb's (Penedo et al. 2024)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.documents import Mask
from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel, mixed, signed
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans, decode, room_for, stripped
from pipelines.curate.quality.splitting import DOT, ELLIPSIS, HYPHEN
from pipelines.curate.text.characters import CLOSER, LETTER, PUNCTUATION, SPACE, TERMINAL, Classes, character_classes

Measures = NDArray[np.float64]

# The powers of the hash's multiplier, for each value of each of an exponent's bytes.
_POWERS = np.array(
    [[pow(int(ODD), byte << 8 * digit, 1 << 64) for byte in range(256)] for digit in range(4)], np.uint64
)


@kernel
def span_hashes(running: Hashes, spans: Spans) -> Hashes:
    """Hash spans in constant time each, from the text's running hash."""
    hashes = np.empty(len(spans), np.uint64)
    for span in range(len(spans)):
        hashes[span] = span_hash(running, spans[span, 0], spans[span, 1])
    return hashes


@helper
def span_hash(running: Hashes, start: Any, stop: Any) -> Any:
    return mixed(running[stop] - running[start] * _power(np.uint64(stop - start)))


@helper
def _power(exponent: Any) -> Any:
    power, digit = np.uint64(1), 0
    while exponent:
        power *= _POWERS[digit, exponent & np.uint64(0xFF)]
        exponent >>= np.uint64(8)
        digit += 1
    return power


@kernel
def count_repeats(firsts: Codes, spans: Spans, counted: Mask) -> tuple[int, int]:
    """Count the `counted` spans that equal an earlier one, and their characters. `firsts` is from `first_equals`."""
    count = characters = 0
    for span, first in enumerate(firsts):
        if first != span and counted[span]:
            count += 1
            characters += signed(spans[span, 1] - spans[span, 0])
    return count, characters


ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_HASH_SIGN, _BULLET = map(ord, "#\u2022")


def hashes_of(words: Sequence[str]) -> Hashes:
    """Hash words as `span_hashes` does where a text has them."""
    data = np.frombuffer(bytearray("\0".join(words), "utf-8", "replace"), np.uint8)
    text = decode(data, character_classes(), room_for(len(data)))
    edges = np.cumsum([0, *(len(word) + 1 for word in words)])
    spans = np.stack([edges[:-1], edges[1:] - 1], axis=1).clip(max=len(text.codes))  # Decoding drops the CR of CR LF.
    return span_hashes(text.running, spans.astype(np.uint32))


@kernel
def measure_gopher(text: DecodedText, words: Spans, word_hashes: Hashes, stop_words: Hashes, out: Measures) -> None:
    codes, kinds, lines = text.codes, text.kinds, text.lines
    full_words, full_characters, letter_words = _count_words(kinds, words)
    hash_signs, ellipses = _count_signs(codes)
    if len(lines) > 1 and lines[-1, 0] == lines[-1, 1]:
        lines = lines[:-1]
    bullet_lines, ellipsis_lines = _count_lines(codes, kinds, lines)
    word_count = max(len(words), 1)
    out[0] = out[1] = full_words
    out[2] = out[3] = full_characters / max(full_words, 1)
    out[4], out[5] = hash_signs / word_count, ellipses / word_count
    out[6], out[7] = bullet_lines / len(lines), ellipsis_lines / len(lines)
    out[8] = letter_words / word_count
    out[9] = _count_present(stop_words, word_hashes)


@helper
def _count_words(kinds: Classes, words: Spans) -> tuple[int, int, int]:
    """Count the words that are more than punctuation, their characters, and the words that have a letter."""
    full_words = full_characters = letter_words = 0
    for word in range(len(words)):
        start, stop = words[word, 0], words[word, 1]
        has_letter, is_full = kinds[start] & LETTER != 0, kinds[start] & PUNCTUATION == 0
        if (stop - start > 1) & (not has_letter):
            for place in range(start, stop):
                has_letter |= kinds[place] & LETTER != 0
                is_full |= kinds[place] & PUNCTUATION == 0
        full_words += is_full
        full_characters += is_full * np.int64(stop - start)
        letter_words += has_letter
    return full_words, full_characters, letter_words


@helper
def _count_signs(codes: Codes) -> tuple[int, int]:
    hash_signs = ellipses = triples = 0
    for place in range(len(codes)):
        hash_signs += codes[place] == _HASH_SIGN
        ellipses += codes[place] == ELLIPSIS
    for place in range(len(codes) - 2):
        triples += (codes[place] == DOT) & (codes[place + 1] == DOT) & (codes[place + 2] == DOT)
    if triples:  # They may overlap, and only a slower loop tells.
        dots = 0
        for place in range(len(codes)):
            dots = dots + 1 if codes[place] == DOT else 0
            if dots == 3:
                ellipses, dots = ellipses + 1, 0
    return hash_signs, ellipses


@helper
def _count_lines(codes: Codes, kinds: Classes, lines: Spans) -> tuple[int, int]:
    bullet_lines = ellipsis_lines = 0
    for line in range(len(lines)):
        start, stop = stripped(kinds, lines[line, 0], lines[line, 1])
        if start < stop:
            bullet_lines += codes[start] in (_BULLET, HYPHEN)
            ends_in_dots = stop - start >= 3 and codes[stop - 3] == codes[stop - 2] == codes[stop - 1] == DOT
            ellipsis_lines += ends_in_dots or codes[stop - 1] == ELLIPSIS
    return bullet_lines, ellipsis_lines


@helper
def _count_present(wanted: Hashes, words: Hashes) -> int:
    present = 0
    for stop_word in wanted:
        matches = 0
        for word in range(len(words)):
            matches += words[word] == stop_word
        present += matches > 0
    return present


_LONGEST_TOP, _LONGEST = 4, 10  # Up to 4 words the commonest n-gram counts, and from there all that repeat.


@kernel
def measure_repetition(
    text: DecodedText, first_lines: Codes, words: Spans, word_hashes: Hashes, ceilings: Measures, out: Measures
) -> None:
    """Take the measures in turn. Those of n-grams are costly, and are left out once one is over its ceiling."""
    size, lines = max(len(text.codes), 1), text.lines
    paragraphs = _paragraphs(text.kinds, lines)
    first_paragraphs = first_equals(span_hashes(text.running, paragraphs))
    count, characters = count_repeats(first_paragraphs, paragraphs, np.ones(len(paragraphs), np.bool_))
    out[0], out[1] = count / len(paragraphs), characters / size

    is_filled = lines[:, 0] < lines[:, 1]
    count, characters = count_repeats(first_lines, lines, is_filled)
    out[2], out[3] = count / max(is_filled.sum(), 1), characters / size

    if (out[:4] <= ceilings[:4]).all():
        _cover_of_ngrams(words, word_hashes, size, ceilings[4:], out[4:])


@kernel
def _paragraphs(kinds: Classes, lines: Spans) -> Spans:
    """Cut a text, without the white space at its ends, at its blank lines."""
    start, stop = stripped(kinds, 0, len(kinds))
    paragraphs, count = np.empty_like(lines), 0
    for line in range(len(lines)):
        line_start = np.int64(lines[line, 0])
        if line_start == lines[line, 1] and start <= line_start < stop:
            if start < line_start:
                paragraphs[count, 0], paragraphs[count, 1] = start, lines[line - 1, 1]
                count += 1
            start = np.int64(lines[line + 1, 0])
    paragraphs[count, 0], paragraphs[count, 1] = start, stop
    return paragraphs[: count + 1]


@kernel
def _cover_of_ngrams(words: Spans, word_hashes: Hashes, size: int, ceilings: Measures, out: Measures) -> None:
    """Find the share of a text's `size` that repeats, for n from 2 to 10.

    An n-gram can repeat only where its first n - 1 words do, so each round keeps just those places.
    """
    before = np.zeros(len(words) + 1, np.uint32)  # The characters of the words before each.
    for word in range(len(words)):
        before[word + 1] = before[word] + words[word, 1] - words[word, 0]
    places, hashes, count = np.arange(len(words), dtype=np.uint32), word_hashes.copy(), len(words)
    uses = np.empty(len(words), np.uint32)
    out[:] = 0
    for n in range(2, min(_LONGEST, len(words)) + 1):
        while count and places[count - 1] + n > len(words):
            count -= 1
        last_words = word_hashes[n - 1 :]
        for number in range(count):
            hashes[number] = hashes[number] * ODD + last_words[places[number]]
        firsts = first_equals(hashes[:count])
        uses[:count] = 0
        for number in range(count):
            uses[firsts[number]] += 1
        if n <= _LONGEST_TOP:
            out[n - 2] = _cover_of_commonest(places, uses[:count], before, n) / size
        count = _keep_repeated(places, hashes, firsts, uses)
        if n > _LONGEST_TOP:
            out[n - 2] = _cover_of_repeats(places, firsts[:count], uses, before, n) / size
        if out[n - 2] > ceilings[n - 2]:
            out[n - 1 :] = np.nan
            return


@helper
def _keep_repeated(places: Codes, hashes: Hashes, firsts: Codes, uses: Codes) -> int:
    """Move the n-grams that are used more than once to the front, and count them."""
    kept = np.uint64(0)
    for number in range(len(firsts)):
        first = firsts[number]
        places[kept], hashes[kept], firsts[kept] = places[number], hashes[number], first
        kept += np.uint64(uses[first] > 1)
    return signed(kept)


@helper
def _cover_of_commonest(places: Codes, uses: Codes, before: Codes, n: int) -> int:
    """Count the characters, with a space between words, in all uses of the commonest n-gram. Of equals, the first."""
    place, most = 0, 1
    for number in range(len(uses)):
        if uses[number] > most:
            place, most = signed(places[number]), signed(uses[number])
    return most * (signed(before[place + n] - before[place]) + n - 1)


@helper
def _cover_of_repeats(places: Codes, firsts: Codes, uses: Codes, before: Codes, n: int) -> int:
    """Count the characters of the n-grams that were seen before, none of them twice. A seen one's `uses` become 0."""
    characters = resume = 0
    for number in range(len(firsts)):
        place = signed(places[number])
        if place < resume:
            continue
        if not uses[firsts[number]]:
            characters += signed(before[place + n] - before[place])
            resume = place + n
        uses[firsts[number]] = 0
    return characters


@kernel
def measure_fineweb(text: DecodedText, first_lines: Codes, words: int, short_line: float, out: Measures) -> None:
    codes, kinds, lines = text.codes, text.kinds, text.lines
    has_text = lines[:, 0] < lines[:, 1]
    sentence_lines = short_lines = 0
    for line in range(len(lines)):
        if has_text[line]:
            start, last = signed(lines[line, 0]), signed(lines[line, 1]) - 1
            short_lines += last + 1 - start <= short_line
            while start < last and kinds[last] & (CLOSER | SPACE):
                last -= 1
            sentence_lines += kinds[last] & TERMINAL != 0
    text_lines, line_breaks = max(has_text.sum(), 1), len(lines) - 1
    _, repeated_characters = count_repeats(first_lines, lines, has_text)
    out[0], out[1] = sentence_lines / text_lines, short_lines / text_lines
    out[2] = repeated_characters / max(len(codes) - line_breaks, 1)
    out[3] = line_breaks / max(words, 1)
