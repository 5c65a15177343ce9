"""Cut a text into words as the rules count them.

The thresholds were tuned on the words of spaCy's English tokenizer, in which a punctuation mark is a word. So marks
are taken off the ends of what stands between spaces, and the rest is cut at a dash, a slash and the like.
"""

import numpy as np

from pipelines.curate.compiled import compared, helper, items_of, lowest_bit, signed
from pipelines.curate.quality.decoding import Codes, DecodedText, Spans
from pipelines.curate.text.characters import (
    CURRENCY,
    DETACHED,
    DIGIT,
    LETTER,
    PICTURE,
    QUOTE,
    UPPER,
    Classes,
)

DOT, HYPHEN, ELLIPSIS = map(ord, ".-\u2026")
_BIT_16 = np.uint64(1 << 16)
_PLUS, _COMMA, _PERCENT, _SLASH, _COLON = map(ord, "+,%/:")
APOSTROPHES, _SMALL_S = tuple(map(ord, "'\u2019")), ord("s")
_ONLY_IN_FRONT = tuple(map(ord, "%=\u00a7"))
_DASHES = tuple(map(ord, "-~\u2013\u2014"))
_BEFORE_A_LETTER = tuple(map(ord, ":<>=/"))
_BETWEEN_DIGITS = tuple(map(ord, "+-*^"))


@helper
def split_words(text: DecodedText, words: Spans) -> int:
    """Fill in the words, and count them.

    Most chunks are letters, with at most one mark at each end. Those are cut with no branch that depends on the marks.
    """
    codes, kinds, chunks, edges, count = (
        items_of(text.codes),
        items_of(text.kinds),
        items_of(text.chunks),
        items_of(words),
        0,
    )
    for chunk in range(len(text.chunks)):
        start, stop = signed(chunks[2 * chunk]), signed(chunks[2 * chunk + 1])
        opens = signed(kinds[start] & DETACHED != 0)
        has_dot = (codes[stop - 1] == DOT) & (kinds[stop - 1 - (stop > 1)] & UPPER == 0) & (stop - start - opens > 2)
        closes = signed(((kinds[stop - 1] & DETACHED != 0) | has_dot) & (stop - start > 1))
        inner_start, inner_stop = start + opens, stop - closes
        letters = signed(lowest_bit(compared(16, text.kinds, inner_start, LETTER | DIGIT, 0) | _BIT_16))
        if (inner_start + letters >= inner_stop) | (stop - start == 1):
            count = _add(edges, count, start, inner_start) - 1 + opens
            count = _add(edges, count, inner_start, inner_stop) - (inner_start == inner_stop)
            count = _add(edges, count, inner_stop, stop) - 1 + closes
        else:
            count = _add_chunk(codes, kinds, start, stop, edges, count)
    return count


@helper
def _add(words: Spans, count: int, start: int, stop: int) -> int:
    words[2 * count], words[2 * count + 1] = start, stop
    return count + 1


@helper
def _add_chunk(codes: Codes, kinds: Classes, start: int, stop: int, words: Spans, count: int) -> int:
    while start < stop:
        size = _prefix_size(codes, kinds, start, stop)
        if not size:
            break
        count = _add(words, count, start, start + size)
        start += size
    middle_stop = stop
    while start < middle_stop:
        size = _suffix_size(codes, kinds, start, middle_stop)
        if not size:
            break
        middle_stop -= size
        words[2 * middle_stop + 1] = middle_stop + size  # Kept in a row that no word before it can reach.
    count = _add_middle(codes, kinds, start, middle_stop, words, count)
    while middle_stop < stop:
        suffix_stop = signed(words[2 * middle_stop + 1])
        count = _add(words, count, middle_stop, suffix_stop)
        middle_stop = suffix_stop
    return count


@helper
def _prefix_size(codes: Codes, kinds: Classes, start: int, stop: int) -> int:
    code = codes[start]
    if kinds[start] & (DETACHED | CURRENCY) or code in _ONLY_IN_FRONT:
        return 1
    if code == _PLUS:
        return 0 if start + 1 < stop and kinds[start + 1] & DIGIT else 1
    dots = _run_size(codes, start, stop) if code == DOT else 0
    return dots if dots > 1 else 0


@helper
def _suffix_size(codes: Codes, kinds: Classes, start: int, stop: int) -> int:
    code, kind = codes[stop - 1], kinds[stop - 1]
    if kind & DETACHED:
        return 1
    if stop - start < 2:
        return 0
    if code == DOT:
        return _final_dots(codes, kinds, start, stop)
    if code == _SMALL_S and codes[stop - 2] in APOSTROPHES:
        return 2
    is_unit = code in (_PLUS, _PERCENT) or kind & CURRENCY != 0
    return 1 if is_unit and kinds[stop - 2] & DIGIT else 0


@helper
def _final_dots(codes: Codes, kinds: Classes, start: int, stop: int) -> int:
    """Count the dots that come off a word's end. That of an initial, or of a word such as "e.g.", stays."""
    dots = 1
    while stop - dots > start and codes[stop - dots - 1] == DOT:
        dots += 1
    if dots > 1:
        return dots
    before, size = kinds[stop - 2], stop - start
    if before & UPPER:
        return 1 if size > 2 and kinds[stop - 3] & UPPER else 0
    if before & LETTER:
        return 0 if size == 2 or (size == 4 and codes[start + 1] == DOT) else 1
    return 1 if before & (DIGIT | DETACHED) or codes[stop - 2] in (_PERCENT, _PLUS, HYPHEN) else 0


@helper
def _add_middle(codes: Codes, kinds: Classes, start: int, stop: int, words: Spans, count: int) -> int:
    place = start + 1
    while place < stop:
        size = 0 if kinds[place] & (LETTER | DIGIT) else _infix_size(codes, kinds, place, stop)
        if size and _is_address(codes, kinds, start, place, stop):
            break
        if size:
            if start < place:
                count = _add(words, count, start, place)
            count = _add(words, count, place, place + size)
            start = place + size
        place += size or (_run_size(codes, place, stop) if codes[place] in _DASHES else 1)
    return _add(words, count, start, stop) if start < stop else count


@helper
def _infix_size(codes: Codes, kinds: Classes, place: int, stop: int) -> int:
    """Give the size of the mark that cuts a word in two at this place, or 0."""
    code, before = codes[place], kinds[place - 1]
    if kinds[place] & PICTURE or code == ELLIPSIS:
        return 1
    size = _run_size(codes, place, stop) if code == DOT or code in _DASHES else 1
    if code == DOT and size > 1:
        return size
    if place + size == stop:
        return 0
    after = kinds[place + size]
    if code == DOT:
        ends_sentence = before & QUOTE or (before & LETTER and not before & UPPER)
        return 1 if ends_sentence and after & (UPPER | QUOTE) else 0
    if code == _COMMA:
        return 1 if before & after & LETTER else 0
    if before & (LETTER | DIGIT) and after & LETTER:
        return size if size <= 3 and (code in _DASHES or code in _BEFORE_A_LETTER) else 0
    return 1 if before & kinds[place + 1] & DIGIT and code in _BETWEEN_DIGITS else 0


@helper
def _is_address(codes: Codes, kinds: Classes, start: int, place: int, stop: int) -> bool:
    """Tell whether a word is a URL or a mail address, and stays whole: two small letters after a dot end its host."""
    for later in range(start + 1, min(stop, place + 64) - 2):
        if codes[later] == _SLASH and codes[later - 1] != _COLON and codes[later - 1] != _SLASH:
            return False
        if codes[later] == DOT and kinds[later - 1] & (LETTER | DIGIT):
            end = later + 1
            while end < stop and kinds[end] & (LETTER | UPPER) == LETTER:
                end += 1
            if end > later + 2 and (end == stop or codes[end] == _SLASH):
                return True
    return False


@helper
def _run_size(codes: Codes, start: int, stop: int) -> int:
    end = start + 1
    while end < stop and codes[end] == codes[start]:
        end += 1
    return end - start
