"""The words of `words.py` straight from token ids, which is faster than by way of their text.

Most tokens are ASCII letters, or a break and then perhaps such letters. What one of those does to the open word's
hash is worked out once, and takes one step. The other tokens are spelled, and read byte by byte.
"""

from typing import Any, NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64
from pipelines.curate.compiled import Hashes, helper, kernel, signed
from pipelines.curate.text.characters import Bytes, Classes, character_classes, folded_characters
from pipelines.curate.text.texts import Speller, TokenBytes, append_pieces, seams_of, spelled_size
from pipelines.curate.text.words import FACTOR, Words, close_word, read_words

# A token's shape is one of these two, or else the number of letters that it adds to the open word.
_BREAKS, _IS_SPELLED = 0, 255
# By shape, what the open word's hash is multiplied by.
_SCALES = np.array([0, *(pow(int(FACTOR), letters, 1 << 64) for letters in range(1, 256))], np.uint64)
_ZERO = np.uint64(0)


class _WordTables(NamedTuple):
    """Each token's shape, the hash of its letters and its bytes, and what is needed to read those."""

    shapes: Bytes
    letter_hashes: Hashes
    token_bytes: TokenBytes
    folded: Hashes
    classes: Classes


class WordReader:
    def __init__(self, speller: Speller) -> None:
        self._speller, folded = speller, folded_characters()
        shapes, letter_hashes = _shapes_of(speller.token_bytes, folded)
        self._tables = _WordTables(shapes, letter_hashes, speller.token_bytes, folded, character_classes())

    def words(self, documents: Documents) -> Words:
        tokens = self._speller.checked_tokens(documents)
        return Words(*_words(tokens, documents.offsets, seams_of(documents), self._tables))


@kernel
def _shapes_of(token_bytes: TokenBytes, folded: Hashes) -> tuple[Bytes, Hashes]:
    pieces, starts, sizes = token_bytes
    shapes, letter_hashes = np.full(len(sizes), _IS_SPELLED, np.uint8), np.zeros(len(sizes), np.uint64)
    for token in range(len(sizes)):
        piece = pieces[starts[token] : starts[token] + sizes[token]]
        is_simple, letters = 0 < len(piece) < _IS_SPELLED, 0
        for byte in piece:
            if byte >= 0x80 or (letters and not folded[byte]):
                is_simple = False
            elif folded[byte]:
                letter_hashes[token] = (letter_hashes[token] + folded[byte]) * FACTOR
                letters += 1
        if is_simple:
            shapes[token] = letters if letters == len(piece) else _BREAKS
    return shapes, letter_hashes


@kernel
def _words(tokens: Ids, offsets: Int64, seams: Int64, tables: _WordTables) -> tuple[Hashes, Int64]:
    size = spelled_size(tokens, tables.token_bytes)
    spelled, hashes = np.empty(size, np.uint8), np.empty(size // 2 + 2 * len(seams) + 1, np.uint64)
    edges, count = np.zeros(len(offsets), np.int64), _ZERO
    for document in range(len(seams)):
        count = _read_tokens(tokens[offsets[document] : seams[document]], tables, spelled, hashes, count)
        count = _read_tokens(tokens[seams[document] : offsets[document + 1]], tables, spelled, hashes, count)
        edges[document + 1] = count
    return hashes[: signed(count)], edges


@helper
def _read_tokens(tokens: Ids, tables: _WordTables, spelled: Bytes, hashes: Hashes, count: Any) -> Any:
    shapes, letter_hashes, token_bytes, folded, classes = tables
    word, place = _ZERO, 0
    while place < len(tokens):
        token = tokens[np.uint64(place)]
        shape = shapes[token]
        if shape != _IS_SPELLED:
            hashes[count] = word
            count += np.uint64((shape == _BREAKS) & (word != 0))
            word = word * _SCALES[shape] + letter_hashes[token]
            place += 1
            continue
        start = place
        while place < len(tokens) and shapes[tokens[np.uint64(place)]] == _IS_SPELLED:
            place += 1
        size = append_pieces(tokens[start:place], token_bytes, spelled, 0)
        word, count = read_words(spelled[:size], folded, classes, word, hashes, count)
    return close_word(word, hashes, count)
