"""The words by which texts are compared: runs of letters and digits without their case, and each CJK character.

So a copy that was wrapped, cased or punctuated anew has the same words.
"""

from typing import NamedTuple

import numpy as np

from formats.documents import Int64
from pipelines.curate.compiled import ODD, Hashes, kernel, mixed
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

_ZERO, _ONE = np.uint64(0), np.uint64(1)
# For each ASCII character: a running hash goes on through a letter or a digit, and any other makes it 0.
_FACTORS = np.array([ODD if chr(code).isalnum() else 0 for code in range(128)], np.uint64)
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
        position, stop, word = starts[text], stops[text], _ZERO
        while position < stop:
            byte = data[np.uint64(position)]
            if byte < 0x80:  # No branch here depends on where words end: a wrong guess costs more than a word.
                letters = folded[byte]
                hashes[count] = word
                count += np.uint64((letters == 0) & (word != 0))
                word = (word + letters) * _FACTORS[byte]
                position += 1
                continue
            code, position = wide_character(data, position, stop)
            letters, stands_alone = folded[code], classes[code] & CJK != 0
            if word and (stands_alone or not letters):
                hashes[count], word = word, _ZERO
                count += _ONE
            while letters:
                word = (word + (letters & _FOLD_MASK)) * ODD
                letters >>= _FOLD_SHIFT
            if stands_alone:
                hashes[count], word = word, _ZERO
                count += _ONE
        hashes[count] = word
        count += np.uint64(word != 0)
        edges[text + 1] = count
    for number in range(np.int64(count)):
        hashes[number] = mixed(hashes[number])
    return hashes[: np.int64(count)], edges
