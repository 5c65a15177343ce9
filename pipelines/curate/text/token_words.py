"""The words of `words.py` straight from token ids, at a third less time than by way of their text.

Most tokens are ASCII letters, then perhaps a break and more letters. What such a token does to the open word's hash
is worked out once, and takes one step. The other tokens are spelled, and read byte by byte.
"""

from typing import Any

import numpy as np

from formats.documents import Documents, Ids, Int64
from pipelines.curate.compiled import Hashes, helper, kernel, signed
from pipelines.curate.text.characters import Bytes, Classes, character_classes, folded_characters
from pipelines.curate.text.texts import Speller, append_pieces, seams_of, spelled_size
from pipelines.curate.text.words import FACTOR, Words, close_word, read_words

# A step: what multiplies the open word and what is added, a mask that is 0 if the word then ends, and the next word.
_SCALE, _HEAD, _GOES_ON, _TAIL = range(4)
_ZERO, _ONE, _ALL_BITS = np.uint64(0), np.uint64(1), np.uint64(2**64 - 1)


class WordReader:
    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._steps = _steps_of(speller.pieces, speller.edges, folded_characters())

    def words(self, documents: Documents) -> Words:
        tokens, speller = self._speller.checked_tokens(documents), self._speller
        tables = self._steps, speller.pieces, speller.edges, folded_characters(), character_classes()
        return Words(*_words(tokens, documents.offsets, seams_of(documents), tables))


_Tables = tuple[Hashes, Bytes, Int64, Hashes, Classes]


@kernel
def _steps_of(pieces: Bytes, edges: Int64, folded: Hashes) -> Hashes:
    """Give each token's step. One that has none has a scale of 0."""
    steps = np.zeros((len(edges) - 1, 4), np.uint64)
    for token in range(len(steps)):
        piece = pieces[edges[token] : edges[token + 1]]
        scale, head, goes_on, tail = np.uint64(len(piece) > 0), _ZERO, _ALL_BITS, _ZERO
        for byte in piece:
            letter = folded[byte]
            if byte >= 0x80 or (tail and not letter):
                scale = _ZERO
            elif not letter:
                goes_on = _ZERO
            elif goes_on:
                scale, head = scale * FACTOR, (head + letter) * FACTOR
            else:
                tail = (tail + letter) * FACTOR
        steps[token] = scale, head, goes_on, tail
    return steps


@kernel
def _words(tokens: Ids, offsets: Int64, seams: Int64, tables: _Tables) -> tuple[Hashes, Int64]:
    size = spelled_size(tokens, tables[2])
    spelled, hashes = np.empty(size, np.uint8), np.empty(size // 2 + 2 * len(seams) + 1, np.uint64)
    edges, count = np.zeros(len(offsets), np.int64), _ZERO
    for document in range(len(seams)):
        count = _read_tokens(tokens[offsets[document] : seams[document]], tables, spelled, hashes, count)
        count = _read_tokens(tokens[seams[document] : offsets[document + 1]], tables, spelled, hashes, count)
        edges[document + 1] = count
    return hashes[: signed(count)], edges


@helper
def _read_tokens(tokens: Ids, tables: _Tables, spelled: Bytes, hashes: Hashes, count: Any) -> Any:
    steps, pieces, edges, folded, classes = tables
    word, place = _ZERO, 0
    while place < len(tokens):
        token = tokens[np.uint64(place)]
        if steps[token, _SCALE]:
            word = hashes[count] = word * steps[token, _SCALE] + steps[token, _HEAD]
            count += np.uint64(word != 0) & ~steps[token, _GOES_ON] & _ONE
            word = (word & steps[token, _GOES_ON]) + steps[token, _TAIL]
            place += 1
            continue
        start = place
        while place < len(tokens) and not steps[tokens[np.uint64(place)], _SCALE]:
            place += 1
        size = append_pieces(tokens[start:place], pieces, edges, spelled, 0)
        word, count = read_words(spelled[:size], folded, classes, word, hashes, count)
    return close_word(word, hashes, count)
