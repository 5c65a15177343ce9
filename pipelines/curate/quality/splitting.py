"""Cut a text into lines, and into words as the rules count them.

The thresholds were tuned on the words of spaCy's English tokenizer, in which a punctuation mark is a word. So marks
are taken off the ends of what stands between spaces, and the rest is cut at a dash, a slash and the like.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipelines.curate.compiled import ODD, Hashes, helper, kernel, signed
from pipelines.curate.text.characters import (
    CURRENCY,
    DETACHED,
    DIGIT,
    LETTER,
    PICTURE,
    QUOTE,
    SPACE,
    UPPER,
    Bytes,
    Classes,
    wide_character,
)

Codes = NDArray[np.uint32]  # A text's characters.
Spans = NDArray[np.uint32]  # A row for each word or line: where it starts, and where it stops.

LINE_FEED, DOT, HYPHEN, ELLIPSIS = map(ord, "\n.-\u2026")
_RETURN, _PLUS, _COMMA, _PERCENT, _SLASH, _COLON = map(ord, "\r+,%/:")
_APOSTROPHES, _SMALL_S = tuple(map(ord, "'\u2019")), ord("s")
_ONLY_IN_FRONT = tuple(map(ord, "%=\u00a7"))
_DASHES = tuple(map(ord, "-~\u2013\u2014"))
_BEFORE_A_LETTER = tuple(map(ord, ":<>=/"))
_BETWEEN_DIGITS = tuple(map(ord, "+-*^"))


@kernel
def decode(data: Bytes, classes: Classes) -> tuple[Codes, Classes, Hashes]:
    """Give a text's characters, the class of each, and a running hash of all those before each place.

    A carriage return before a line feed is left out.
    """
    codes, kinds = np.empty(len(data), np.uint32), np.empty(len(data), np.uint16)
    hashes = np.empty(len(data) + 1, np.uint64)
    position, count, running = 0, np.uint64(0), np.uint64(0)
    while position < len(data):
        code = np.int64(data[np.uint64(position)])
        if code >= 0x80:
            code, position = wide_character(data, position, len(data))
        else:
            position += 1
            if code == _RETURN and position < len(data) and data[position] == LINE_FEED:
                continue
        codes[count], kinds[count], hashes[count] = code, classes[np.uint64(code)], running
        running = running * ODD + np.uint64(code + 1)
        count += np.uint64(1)
    hashes[count] = running
    return codes[: np.int64(count)], kinds[: np.int64(count)], hashes


@kernel
def split_lines(codes: Codes) -> Spans:
    """Cut at each line feed. A text that ends in one has an empty last line."""
    count = 1
    for code in codes:
        count += code == LINE_FEED
    lines, line = np.zeros((count, 2), np.uint32), 0
    for place in range(len(codes)):
        if codes[place] == LINE_FEED:
            lines[line, 1], lines[line + 1, 0] = place, place + 1
            line += 1
    lines[line, 1] = len(codes)
    return lines


@helper
def stripped(kinds: Classes, start: Any, stop: Any) -> tuple[Any, Any]:
    """Leave out the white space at both ends of a span."""
    start, stop = np.int64(start), np.int64(stop)
    while start < stop and kinds[start] & SPACE:
        start += 1
    while start < stop and kinds[stop - 1] & SPACE:
        stop -= 1
    return start, stop


@kernel
def split_words(codes: Codes, kinds: Classes) -> Spans:
    words, edges = np.empty((len(codes), 2), np.uint32), np.empty((len(codes) + 2, 2), np.uint32)
    return words[: _add_words(codes, kinds, edges[: _find_edges(kinds, edges)], words)]


@helper
def _find_edges(kinds: Classes, edges: Spans) -> int:
    """Note each place where white space starts or stops, with the number of marks before it. No step branches."""
    count, marks, was_space = np.uint64(0), 0, True
    for place in range(len(kinds)):
        kind = kinds[place]
        is_space = kind & SPACE != 0
        edges[count, 0], edges[count, 1] = place, marks
        count += np.uint64(is_space != was_space)
        marks += kind & (LETTER | DIGIT) == 0
        was_space = is_space
    edges[count, 0], edges[count, 1] = len(kinds), marks
    return int(count) + (not was_space)


@helper
def _add_words(codes: Codes, kinds: Classes, edges: Spans, words: Spans) -> int:
    """Fill in the words, and count them. Most are letters between spaces, which need no second look."""
    count = 0
    for edge in range(0, len(edges), 2):
        start, stop = signed(edges[edge, 0]), signed(edges[edge + 1, 0])
        if edges[edge, 1] == edges[edge + 1, 1] or stop - start == 1:
            count = _add(words, count, start, stop)
        else:
            count = _add_chunk(codes, kinds, start, stop, words, count)
    return count


@helper
def _add(words: Spans, count: int, start: int, stop: int) -> int:
    words[np.uint64(count), 0], words[np.uint64(count), 1] = start, stop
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
        words[middle_stop, 1] = middle_stop + size  # Kept in a row that no word before it can reach.
    if start < middle_stop:
        count = _add_middle(codes, kinds, start, middle_stop, words, count)
    while middle_stop < stop:
        suffix_stop = signed(words[middle_stop, 1])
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
    if code == _SMALL_S and codes[stop - 2] in _APOSTROPHES:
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
