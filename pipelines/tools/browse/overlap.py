"""Where two texts differ, and where one quotes the other."""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

import regex
from rapidfuzz.distance import LCSseq

from pipelines.tools.browse.text import Span

_UNSPACED = r"[[\p{Han}\p{Yi}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Hangul}\p{Line_Break=SA}]&&[\p{L}\p{N}]]"
_WORD = rf"(?={_UNSPACED})\X|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+"
_WORDS, _WORDS_AND_SIGNS = regex.compile(f"(?V1){_WORD}"), regex.compile(rf"(?V1){_WORD}|\S")
_MARKS = regex.compile(r"\p{M}")
_LEAST_QUOTE = 8  # Words, as in `contamination.py`.
_PADDING = 2  # The empty words at each end of `_shingles`.


def differences(text: str, other: str, is_cut: bool = False) -> list[Span]:
    """Find the words and signs of a text that another lacks. The last of one that `is_cut` may be half a word."""
    words, its_words = list(_WORDS_AND_SIGNS.finditer(text))[: -1 if is_cut else None], _WORDS_AND_SIGNS.findall(other)
    is_different, matched = [True] * (len(words) + 2 * _PADDING), 0
    for block in LCSseq.editops(_shingles(word[0] for word in words), _shingles(its_words)).as_matching_blocks():
        if block.size:
            start, stop = block.a + max(matched - block.b, 0), block.a + block.size + _PADDING
            is_different[start:stop], matched = [False] * (stop - start), block.b + block.size + _PADDING
    return list(_spans([word.span() for word in words], is_different[_PADDING:-_PADDING]))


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
