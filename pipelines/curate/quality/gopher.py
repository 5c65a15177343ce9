"""The measures of Gopher's quality rules (Rae et al. 2021, appendix A)."""

import numpy as np

from pipelines.curate.compiled import Hashes, helper, kernel
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans, decode, room_for, stripped
from pipelines.curate.quality.spans import Measures, span_hashes
from pipelines.curate.quality.splitting import DOT, ELLIPSIS, HYPHEN
from pipelines.curate.text.characters import LETTER, PUNCTUATION, Classes, character_classes

_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_HASH_SIGN, _BULLET = map(ord, "#\u2022")


def stop_word_hashes() -> Hashes:
    edges = np.cumsum([0, *map(len, _STOP_WORDS)], dtype=np.uint32)
    data = np.frombuffer(bytearray("".join(_STOP_WORDS), "ascii"), np.uint8)
    text = decode(data, character_classes(), room_for(len(data)))
    return span_hashes(text.running, np.stack([edges[:-1], edges[1:]], axis=1))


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
