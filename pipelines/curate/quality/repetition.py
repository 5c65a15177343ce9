"""The measures of Gopher's repetition rules (Rae et al. 2021, table A1)."""

import numpy as np

from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel, signed
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans, stripped
from pipelines.curate.quality.spans import Measures, count_repeats, span_hashes
from pipelines.curate.text.characters import Classes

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
