"""The words of `words.py` straight from token ids, which is faster than by way of their text.

Most tokens are ASCII letters, or a break and then perhaps such letters. What one of those does is worked out once, and
takes one step. The other tokens are spelled, and read byte by byte.
"""

from typing import Any, NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64
from pipelines.curate.compiled import helper, kernel
from pipelines.curate.text.characters import Bytes
from pipelines.curate.text.texts import SLACK, Speller, TokenBytes, append_piece, seams_of
from pipelines.curate.text.words import (
    SPELLED,
    STEP,
    State,
    WordHashes,
    Words,
    WordSteps,
    character_steps,
    close_word,
    fill_token_step,
    read_words,
    start_of_text,
    take_step,
)

_NO_ROOM = -1


class _WordTables(NamedTuple):
    token_steps: WordSteps
    token_bytes: TokenBytes
    character_steps: WordSteps


class WordReader:
    def __init__(self, speller: Speller) -> None:
        self._speller, steps = speller, character_steps()
        self._tables = _WordTables(_token_steps(speller.token_bytes, steps), speller.token_bytes, steps)

    def words(self, documents: Documents) -> Words:
        tokens, seams = self._speller.checked_tokens(documents), seams_of(documents)
        room = 3 * len(tokens)  # Nearly always enough. To count the tokens' bytes first would take a seventh longer.
        while (words := Words(*_words(tokens, documents.offsets, seams, self._tables, room))).edges[-1] == _NO_ROOM:
            room *= 4
        return words


@kernel
def _token_steps(token_bytes: TokenBytes, steps: WordSteps) -> WordSteps:
    pieces, starts, sizes = token_bytes
    token_steps = np.zeros(len(sizes), STEP)
    for token in range(len(sizes)):
        fill_token_step(pieces[starts[token] : starts[token] + sizes[token]], steps, token_steps[token])
    return token_steps


@kernel
def _words(tokens: Ids, offsets: Int64, seams: Int64, tables: _WordTables, room: int) -> tuple[WordHashes, Int64]:
    """Read into arrays with so much room. If that is too little, the last edge is `_NO_ROOM`."""
    spelled, hashes, edges = np.empty(room, np.uint8), np.empty(room, np.uint32), np.zeros(len(offsets), np.int64)
    for document in range(len(seams)):
        count = edges[document]
        for start, stop in ((offsets[document], seams[document]), (seams[document], offsets[document + 1])):
            if count != _NO_ROOM:
                count = _read_tokens(tokens[start:stop], tables, spelled, hashes, count)
        edges[document + 1] = count
    return hashes[: edges[-1]], edges


@helper
def _read_tokens(tokens: Ids, tables: _WordTables, spelled: Bytes, hashes: WordHashes, count: int) -> Any:
    token_steps, token_bytes, steps = tables
    state, place = start_of_text(count), 0
    while place < len(tokens):
        size = 0
        while place < len(tokens) and token_steps[tokens[np.uint64(place)]].kind == SPELLED:
            if size + token_bytes.sizes[tokens[np.uint64(place)]] + SLACK > len(spelled):
                return _NO_ROOM
            size = append_piece(tokens[np.uint64(place)], token_bytes, spelled, size)
            place += 1
        # A spelled byte adds at most one word, and a step two.
        if state[3] + size + 2 * (len(tokens) - place) + SLACK > len(hashes):
            return _NO_ROOM
        state = read_words(spelled[:size], steps, state, hashes)
        taken, state = _take_steps(tokens[place:], token_steps, state, hashes)
        place += taken
    return close_word(state, hashes)[3] if len(tokens) else count


@helper
def _take_steps(tokens: Ids, token_steps: WordSteps, state: State, hashes: WordHashes) -> tuple[int, State]:
    """Take the tokens before the first that is spelled, and count them."""
    for place in range(len(tokens)):
        step = token_steps[tokens[place]]
        if step.kind == SPELLED:
            return place, state
        state = take_step(step, state, hashes)
    return len(tokens), state
