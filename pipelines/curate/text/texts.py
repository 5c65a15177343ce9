"""Many texts in one array of bytes, and their making from tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask, offsets_of
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from pipelines.curate.compiled import copy_16, helper, kernel
from pipelines.curate.text.characters import Bytes
from schemas.errors import DamagedError

_SLACK = 16  # Bytes that a copy may run past a token's end.
_SPACE, _LINE_FEED = b" \n"


class Texts(NamedTuple):
    """Text `i` is the UTF-8 from `starts[i]` to `stops[i]`."""

    data: Bytes
    starts: Int64
    stops: Int64

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        encoded = [text.encode() for text in texts]
        edges = offsets_of(list(map(len, encoded)))
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), edges[:-1].copy(), edges[1:].copy())

    def chosen(self, numbers: Ids) -> "Texts":
        return Texts(self.data, self.starts[numbers], self.stops[numbers])


class Speller:
    """Spells documents. Special tokens at either end are left out, and one within a document is a line break.

    So is the seam between a prefix and what follows, or an input's last word would run into its target's first.
    A token's bytes are those of `pieces` between two `edges`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = spelling_of(tokenizer)
        pieces = list(spelling.pieces)
        for token in spelling.specials:
            pieces[token] = b" " if token == tokenizer.info.unk_id else b"\n"
        self.pieces = np.frombuffer(bytearray().join([*pieces, bytes(_SLACK)]), np.uint8)
        self.edges = offsets_of(list(map(len, pieces)))
        self._is_special = np.zeros(len(pieces), bool)
        self._is_special[spelling.specials] = True
        self._adds_space = spelling.adds_space

    def spell(self, documents: Documents) -> Texts:
        tokens, vocabulary = self.checked_tokens(documents), (self.pieces, self.edges, self._is_special)
        return Texts(*_spell(tokens, documents.offsets, seams_of(documents), *vocabulary, self._adds_space))

    def checked_tokens(self, documents: Documents) -> Ids:
        """Give ids that a compiled loop may look up. They are read-only as a shard's are, so one version serves."""
        if (highest := documents.tokens.max(initial=0)) >= len(self._is_special):
            raise DamagedError(f"A shard holds id {highest}, which is beyond its vocabulary. Run `tokenmill verify`.")
        tokens = documents.tokens.view()
        tokens.flags.writeable = False
        return tokens


def seams_of(documents: Documents) -> Int64:
    """Give the place at which each document's prefix ends."""
    seams = documents.offsets[:-1].copy()
    if documents.prefix is not None and len(documents):
        seams += np.add.reduceat(documents.prefix, documents.offsets[:-1], dtype=np.int64)
    return seams


@helper
def spelled_size(tokens: Ids, edges: Int64) -> int:
    """Count the bytes that `append_pieces` may write for some tokens."""
    size = _SLACK
    for place in range(len(tokens)):
        size += edges[tokens[place] + np.uint32(1)] - edges[tokens[place]]
    return size


@kernel
def _spell(
    tokens: Ids, offsets: Int64, seams: Int64, pieces: Bytes, edges: Int64, is_special: Mask, adds_space: bool
) -> tuple[Bytes, Int64, Int64]:
    data = np.empty(spelled_size(tokens, edges) + len(seams), np.uint8)
    starts, stops = np.empty(len(seams), np.int64), np.empty(len(seams), np.int64)
    position = 0
    for document in range(len(seams)):
        first, last = offsets[document], offsets[document + 1]
        while first < last and is_special[tokens[first]]:
            first += 1
        while first < last and is_special[tokens[last - 1]]:
            last -= 1
        start = position
        if first < seams[document] < last:
            position = append_pieces(tokens[first : seams[document]], pieces, edges, data, position)
            data[position] = _LINE_FEED
            first, position = seams[document], position + 1
        position = append_pieces(tokens[first:last], pieces, edges, data, position)
        if adds_space and start < position and data[start] == _SPACE:
            start += 1
        starts[document], stops[document] = start, position
    return data, starts, stops


@helper
def append_pieces(tokens: Ids, pieces: Bytes, edges: Int64, data: Bytes, position: int) -> int:
    for token in tokens:
        start = edges[token]
        size = edges[token + np.uint32(1)] - start
        copy_16(pieces, start, data, position)
        if size > 16:
            for done in range(16, size, 16):
                copy_16(pieces, start + done, data, position + done)
        position += size
    return position
