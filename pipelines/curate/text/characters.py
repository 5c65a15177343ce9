"""The classes of characters, as a table that compiled loops can read, and the decoding of UTF-8 in such a loop."""

from functools import cache
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from pipelines.curate.compiled import helper

Bytes = NDArray[np.uint8]
Classes = NDArray[np.uint16]

LETTER, MARK, DIGIT, UPPER, CLOSER, SPACE, PUNCTUATION, TERMINAL, PICTURE, QUOTE, DETACHED, CURRENCY = (
    1 << bit for bit in range(12)
)
_PATTERNS = {
    LETTER: r"\p{L}",
    MARK: r"[\p{M}--\p{Variation_Selector}]",
    DIGIT: r"\p{N}",
    UPPER: r"\p{Lu}",
    # What may follow the mark that ends a sentence: quotes, brackets, Markdown's emphasis and invisible characters.
    CLOSER: r"[\p{Quotation_Mark}\p{Pe}\p{Cf}*_`]",
    SPACE: r"[\s\x1c-\x1f]",
    PUNCTUATION: r"[\p{P}\p{Cc}$+<=>^`|~]",
    TERMINAL: r"\p{Sentence_Terminal}",
    PICTURE: r"\p{So}",
    QUOTE: r"[\p{Quotation_Mark}`\u00b4,\uff08\uff09\u3008-\u3015]",
    # What stands apart from a word at either of its ends.
    DETACHED: r"[\p{Quotation_Mark}\p{So}`\u00b4\uff08\uff09\u3008-\u3015,:;!?()\[\]{}<>_#*&\u2013\u2014\u2026"
    r"\u00a1\u00b7\u00bf\u060c\u061b\u061f\u066a\u06d4\u0964\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f\uff5e]",
    CURRENCY: r"\p{Sc}",
}
_REPLACEMENT = 0xFFFD
_LAST = 0x3FFFF  # No later character is a letter or a digit, and each is read as this one.


@cache
def all_characters() -> str:
    return np.arange(_LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def character_classes() -> Classes:
    classes = np.zeros(_LAST + 1, np.uint16)
    for flag, pattern in _PATTERNS.items():
        for run in regex.finditer(f"(?V1){pattern}+", all_characters()):
            classes[run.start() : run.end()] |= flag
    return classes


def read_codes(text: str) -> list[int]:
    """Give the characters that a compiled loop reads in a text's UTF-8."""
    return [min(ord(character), _LAST) for character in text.encode(errors="replace").decode()]


@helper
def wide_character(data: Bytes, position: int, stop: int) -> tuple[Any, int]:
    """Decode a character that is not ASCII, and give the next position. A byte that starts none is U+FFFD."""
    lead = np.int64(data[position])
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if lead < 0xC2 or position + size > stop:
        return _REPLACEMENT, position + 1
    code = lead & (0x7F >> size)
    for following in range(position + 1, position + size):
        byte = data[np.uint64(following)]
        if byte & 0xC0 != 0x80:
            return _REPLACEMENT, position + 1
        code = code << 6 | byte & 0x3F
    return min(code, _LAST), position + size
