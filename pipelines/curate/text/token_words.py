"""The words of `words.py` straight from token ids, which is faster than by way of their text.

Most tokens are ASCII letters, or a break and then perhaps such letters. What one of those does is worked out once, and
takes one step. The other tokens are spelled, and read byte by byte.
"""

from typing import Any, NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64
from pipelines.curate.compiled import helper, kernel
from pipelines.curate.text.characters import Bytes
from pipelines.curate.text.texts import Speller, TokenBytes, append_pieces, seams_of, spelled_size
from pipelines.curate.text.words import (
    SPELLED,
    STEP,
    Steps,
    WordHashes,
    Words,
    character_steps,
    close_word,
    fill_token_step,
    read_words,
    start_of_text,
    take_step,
)


class _WordTables(NamedTuple):
    token_steps: Steps
    token_bytes: TokenBytes
    character_steps: Steps


class WordReader:
    def __init__(self, speller: Speller) -> None:
        self._speller, steps = speller, character_steps()
        self._tables = _WordTables(_token_steps(speller.token_bytes, steps), speller.token_bytes, steps)

    def words(self, documents: Documents) -> Words:
        tokens = self._speller.checked_tokens(documents)
        return Words(*_words(tokens, documents.offsets, seams_of(documents), self._tables))


@kernel
def _token_steps(token_bytes: TokenBytes, steps: Steps) -> Steps:
    pieces, starts, sizes = token_bytes
    token_steps = np.zeros(len(sizes), STEP)
    for token in range(len(sizes)):
        fill_token_step(pieces[starts[token] : starts[token] + sizes[token]], steps, token_steps[token])
    return token_steps


@kernel
def _words(tokens: Ids, offsets: Int64, seams: Int64, tables: _WordTables) -> tuple[WordHashes, Int64]:
    size = spelled_size(tokens, tables.token_bytes)
    spelled, hashes, edges = np.empty(size, np.uint8), np.empty(size, np.uint32), np.zeros(len(offsets), np.int64)
    for document in range(len(seams)):
        count = _read_tokens(tokens[offsets[document] : seams[document]], tables, spelled, hashes, edges[document])
        edges[document + 1] = _read_tokens(
            tokens[seams[document] : offsets[document + 1]], tables, spelled, hashes, count
        )
    return hashes[: edges[-1]], edges


@helper
def _read_tokens(tokens: Ids, tables: _WordTables, spelled: Bytes, hashes: WordHashes, count: int) -> Any:
    token_steps, token_bytes, steps = tables
    state, place = start_of_text(count), 0
    while place < len(tokens):
        while place < len(tokens) and token_steps[tokens[np.uint64(place)]].kind != SPELLED:
            state = take_step(token_steps[tokens[np.uint64(place)]], state, hashes)
            place += 1
        start = place
        while place < len(tokens) and token_steps[tokens[np.uint64(place)]].kind == SPELLED:
            place += 1
        size = append_pieces(tokens[start:place], token_bytes, spelled, 0)
        state = read_words(spelled[:size], steps, state, hashes)
    return close_word(state, hashes)[3]
