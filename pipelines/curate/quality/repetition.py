"""The measures of Gopher's repetition rules (Rae et al. 2021, table A1)."""

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel
from pipelines.curate.quality.spans import Measures, count_repeats, span_hashes
from pipelines.curate.quality.splitting import Spans, stripped
from pipelines.curate.text.characters import Classes

_LONGEST_TOP, _LONGEST = 4, 10  # Up to 4 words the commonest n-gram counts, and from there all that repeat.


@kernel
def measure_repetition(
    kinds: Classes, running: Hashes, lines: Spans, line_hashes: Hashes, words: Spans, word_hashes: Hashes, out: Measures
) -> None:
    size = max(len(kinds), 1)
    paragraphs = _paragraphs(kinds, lines)
    count, characters = count_repeats(span_hashes(running, paragraphs), paragraphs)
    out[0], out[1] = count / len(paragraphs), characters / size

    counts = lines[:, 0] < lines[:, 1]
    counts[0] = counts[-1] = True  # As in a split at runs of line feeds.
    count, characters = count_repeats(line_hashes[counts], lines[counts])
    out[2], out[3] = count / counts.sum(), characters / size

    _cover_of_ngrams(words, word_hashes, out[4:])
    out[4:] /= size


@kernel
def _paragraphs(kinds: Classes, lines: Spans) -> Spans:
    """Cut a text, without the white space at its ends, at its empty lines."""
    start, stop = stripped(kinds, 0, len(kinds))
    paragraphs, count = np.empty_like(lines), 0
    for line in range(len(lines)):
        line_start = np.int64(lines[line, 0])
        if line_start == lines[line, 1] and start <= line_start < stop:
            if start < line_start:
                paragraphs[count, 0], paragraphs[count, 1] = start, line_start - 1
                count += 1
            start = line_start + 1
    paragraphs[count, 0], paragraphs[count, 1] = start, stop
    return paragraphs[: count + 1]


@kernel
def _cover_of_ngrams(words: Spans, word_hashes: Hashes, out: Measures) -> None:
    """Count the characters that repeat, for n from 2 to 10.

    An n-gram can repeat only where its first n - 1 words do, so each round keeps just those places.
    """
    before = np.zeros(len(words) + 1, np.int64)  # The characters of the words before each.
    for word in range(len(words)):
        before[word + 1] = before[word] + np.int64(words[word, 1] - words[word, 0])
    places, hashes, count = np.arange(len(words)), word_hashes.copy(), len(words)
    out[:] = 0
    for n in range(2, min(_LONGEST, len(words)) + 1):
        while count and places[count - 1] + n > len(words):
            count -= 1
        for number in range(count):
            hashes[number] = hashes[number] * ODD + word_hashes[places[number] + n - 1]
        firsts = first_equals(hashes[:count])
        uses = np.zeros(count, np.int64)
        for first in firsts:
            uses[first] += 1
        if n <= _LONGEST_TOP:
            out[n - 2] = _cover_of_commonest(places, uses, before, n)
        else:
            out[n - 2] = _cover_of_repeats(places, firsts, before, n)
        kept = 0
        for number in range(count):
            places[kept], hashes[kept] = places[number], hashes[number]
            kept += uses[firsts[number]] > 1
        count = kept


@helper
def _cover_of_commonest(places: Int64, uses: Int64, before: Int64, n: int) -> int:
    """Count the characters, with a space between words, in all uses of the commonest n-gram. Of equals, the first."""
    place, most = 0, 1
    for number in range(len(uses)):
        if uses[number] > most:
            place, most = places[number], uses[number]
    return int(most * (before[place + n] - before[place] + n - 1))


@kernel
def _cover_of_repeats(places: Int64, firsts: Spans, before: Int64, n: int) -> int:
    """Count the characters of the n-grams that were seen before, none of them twice."""
    is_seen = np.zeros(len(firsts), np.bool_)
    characters = resume = 0
    for number, first in enumerate(firsts):
        place = places[number]
        if place < resume:
            continue
        if is_seen[first]:
            characters += before[place + n] - before[place]
            resume = place + n
        is_seen[first] = True
    return characters
