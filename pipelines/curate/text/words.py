"""The words by which texts are compared: runs of letters and digits without their case, and each CJK character.

So a copy that was wrapped, cased or punctuated anew has the same words.
"""

from typing import Any, NamedTuple

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import Hashes, helper, kernel, signed
from pipelines.curate.text.characters import (
    CJK,
    FOLD_BITS,
    Bytes,
    Classes,
    character_classes,
    folded_characters,
    wide_character,
)
from pipelines.curate.text.texts import Texts

_ZERO = np.uint64(0)
FACTOR = np.uint64(0xD6E8FEB86659FD93)  # Another than that of runs of words, or "ab c" could hash as "a bc".
# For each ASCII character: a running hash goes on through a letter or a digit, and any other makes it 0.
_FACTORS = np.array([FACTOR if chr(code).isalnum() else 0 for code in range(128)], np.uint64)
_FOLD_SHIFT, _FOLD_MASK = np.uint64(FOLD_BITS), np.uint64((1 << FOLD_BITS) - 1)


class Words(NamedTuple):
    """A hash for each word. Those of text `i` are from `edges[i]` to `edges[i + 1]`."""

    hashes: Hashes
    edges: Int64


def words_of(texts: Texts) -> Words:
    return Words(*_words(*texts, folded_characters(), character_classes()))


@kernel
def _words(data: Bytes, starts: Int64, stops: Int64, folded: Hashes, classes: Classes) -> tuple[Hashes, Int64]:
    hashes = np.empty((stops - starts).sum() // 2 + len(starts) + 1, np.uint64)
    edges = np.zeros(len(starts) + 1, np.int64)
    count = _ZERO
    for text in range(len(starts)):
        word, count = read_words(data[starts[text] : stops[text]], folded, classes, _ZERO, hashes, count)
        count = edges[text + 1] = close_word(word, hashes, count)
    return hashes[: signed(count)], edges


@helper
def read_words(data: Bytes, folded: Hashes, classes: Classes, word: Any, hashes: Hashes, count: Any) -> tuple[Any, Any]:
    """Go on from an open `word`, which is 0 if there is none, and from `count` hashes. Return what both become."""
    position = 0
    while position < len(data):
        byte = data[np.uint64(position)]
        if byte < 0x80:  # No branch here depends on where words end: a wrong guess costs more than a word.
            letters = folded[byte]
            hashes[count] = word
            count += np.uint64((letters == 0) & (word != 0))
            word = (word + letters) * _FACTORS[byte]
            position += 1
            continue
        code, position = wide_character(data, position, len(data))
        letters, stands_alone = folded[code], classes[code] & CJK != 0
        if stands_alone or not letters:
            word, count = _ZERO, close_word(word, hashes, count)
        while letters:
            word = (word + (letters & _FOLD_MASK)) * FACTOR
            letters >>= _FOLD_SHIFT
        if stands_alone:
            word, count = _ZERO, close_word(word, hashes, count)
    return word, count


@helper
def close_word(word: Any, hashes: Hashes, count: Any) -> Any:
    hashes[count] = word
    return count + np.uint64(word != 0)
