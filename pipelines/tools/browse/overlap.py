"""Where two texts differ, and where one quotes the other."""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from statistics import median_low

import regex
from rapidfuzz.distance import LCSseq

from formats.documents import Ids
from pipelines.tools.browse.text import Span

_UNSPACED = r"[[\p{Han}\p{Yi}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Hangul}\p{Line_Break=SA}]&&[\p{L}\p{N}]]"
_WORD = rf"(?={_UNSPACED})\X|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+"
_WORDS, _WORDS_AND_SIGNS = regex.compile(f"(?V1){_WORD}"), regex.compile(rf"(?V1){_WORD}|\S")
_MARKS = regex.compile(r"\p{M}")
_LEAST_QUOTE = 8  # Words, as in `contamination.py`.
_PROBES, _PROBE = 32, 24  # So many runs of so many tokens place one document in another.
_PADDING = 2  # The empty words at each end of `_shingles`.


def differences(text: str, other: str, cuts: tuple[bool, bool] = (False, False)) -> list[Span]:
    """Find the words and signs of a text that another lacks. `cuts` says which of its ends are within a longer text."""
    words, its_words = list(_WORDS_AND_SIGNS.finditer(text)), _WORDS_AND_SIGNS.findall(other)
    is_different, matched = [True] * (len(words) + 2 * _PADDING), 0
    for block in LCSseq.editops(_shingles(word[0] for word in words), _shingles(its_words)).as_matching_blocks():
        if block.size:
            start, stop = block.a + max(matched - block.b, 0), block.a + block.size + _PADDING
            is_different[start:stop], matched = [False] * (stop - start), block.b + block.size + _PADDING
    is_different = is_different[_PADDING:-_PADDING]
    for is_cut, edge in zip(cuts, (slice(_PADDING + 2), slice(-_PADDING - 2, None)), strict=True):
        if is_cut and not all(is_different[edge]):  # There may be half a word, and too few beside it to match.
            is_different[edge] = [False] * len(is_different[edge])
    return list(_spans([word.span() for word in words], is_different))


def shift_between(tokens: Ids, start: int, other: Ids) -> int:
    """Tell how much later another document has the tokens that one has from `start`, or 0 if it has none of them."""
    whole, width, shifts = other.tobytes(), other.itemsize, []
    for place in range(0, len(tokens) - _PROBE, max(len(tokens) // _PROBES, 1)):
        probe, expected = tokens[place : place + _PROBE].tobytes(), (start + place) * width
        found = [at for at in (whole.find(probe, expected), whole.rfind(probe, 0, expected + len(probe))) if at >= 0]
        shifts += sorted((at - expected for at in found), key=abs)[:1]
    return median_low(shifts or [0]) // width


def _shingles(words: Iterable[str]) -> list[int]:
    """Hash each three words in a row. Single words would also be matched where they agree by chance."""
    padded = ["", "", *words, "", ""]
    return list(map(hash, zip(padded, padded[1:], padded[2:], strict=False)))


def quotes(text: str, item: str) -> list[Span]:
    """Find the runs of words that a text has of a benchmark's item, whatever their case, accents and punctuation."""
    words, its_words = list(_WORDS.finditer(text)), list(map(_folded, _WORDS.findall(item)))
    size = min(_LEAST_QUOTE, len(its_words))
    runs = {tuple(its_words[start : start + size]) for start in range(len(its_words) - size + 1)}
    folded, known, is_quoted = [_folded(word[0]) for word in words], set(its_words), [False] * len(words)
    for start, word in enumerate(folded):
        if word in known and tuple(folded[start : start + size]) in runs:
            is_quoted[start : start + size] = [True] * size
    return list(_spans([word.span() for word in words], is_quoted))


@lru_cache(1 << 14)
def _folded(word: str) -> str:
    return str(_MARKS.sub("", unicodedata.normalize("NFKD", word.upper().casefold())))


def _spans(words: list[Span], is_chosen: Iterable[bool]) -> Iterator[Span]:
    """Join the chosen words that follow each other."""
    open_span: Span | None = None
    for (start, stop), chosen in zip([*words, (0, 0)], [*is_chosen, False], strict=True):
        if chosen:
            open_span = open_span[0] if open_span else start, stop
        elif open_span:
            yield open_span
            open_span = None
