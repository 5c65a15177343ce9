"""Many texts in one array of bytes, and their making from tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Documents, Ids, Int64, Mask, offsets_of
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from pipelines.curate.compiled import copy_16, helper, kernel, signed
from pipelines.curate.text.characters import Bytes
from schemas.errors import DamagedError

SLACK = 16  # Bytes that a copy may run past a token's end.
_SPACE, _LINE_FEED = b" \n"
SPECIAL_PATTERN = rb"\xff[\xf8-\xfd]+\xfe"


class Texts(NamedTuple):
    """Text `i` is the UTF-8 from `starts[i]` to `stops[i]`."""

    data: Bytes
    starts: Int64
    stops: Int64

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        return cls.of_bytes([text.encode() for text in texts])

    @classmethod
    def of_bytes(cls, encoded: Sequence[bytes]) -> "Texts":
        edges = offsets_of(list(map(len, encoded)))
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), edges[:-1].copy(), edges[1:].copy())

    def chosen(self, numbers: Ids) -> "Texts":
        return Texts(self.data, self.starts[numbers], self.stops[numbers])


class TokenBytes(NamedTuple):
    """Each token's bytes, as where it starts in `pieces` and its size. Small numbers keep more of it in the cache."""

    pieces: Bytes
    starts: NDArray[np.uint32]
    sizes: NDArray[np.uint32]


class Speller:
    """Spells documents. Special tokens at either end are left out, and one within a document is a line break.

    So is the seam between a prefix and what follows, or an input's last word would run into its target's first.
    One that `keeps_specials` spells each as bytes of the `SPECIAL_PATTERN`, which are in no UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, keeps_specials: bool = False) -> None:
        spelling = spelling_of(tokenizer)
        pieces = list(spelling.pieces)
        for number, token in enumerate(spelling.specials):
            marker = bytes([0xFF, *(0xF8 + int(digit) for digit in np.base_repr(number, 6)), 0xFE])
            pieces[token] = b" " if token == tokenizer.info.unk_id else marker if keeps_specials else b"\n"
        joined = np.frombuffer(bytearray().join([*pieces, bytes(SLACK)]), np.uint8)
        sizes = np.array(list(map(len, pieces)), np.uint32)
        self.token_bytes = TokenBytes(joined, offsets_of(sizes).astype(np.uint32), sizes)
        self._is_special = np.zeros(len(pieces), bool)
        self._is_special[spelling.specials] = not keeps_specials
        self._adds_space = spelling.adds_space

    def spell(self, documents: Documents) -> Texts:
        tokens, vocabulary = self.checked_tokens(documents), (self.token_bytes, self._is_special)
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
def spelled_size(tokens: Ids, token_bytes: TokenBytes) -> int:
    """Count the bytes that `append_pieces` may write for some tokens."""
    size = SLACK
    for place in range(len(tokens)):
        size += token_bytes.sizes[tokens[place]]
    return size


@kernel
def _spell(
    tokens: Ids, offsets: Int64, seams: Int64, token_bytes: TokenBytes, is_special: Mask, adds_space: bool
) -> tuple[Bytes, Int64, Int64]:
    data = np.empty(spelled_size(tokens, token_bytes) + len(seams), np.uint8)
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
            position = append_pieces(tokens[first : seams[document]], token_bytes, data, position)
            data[position] = _LINE_FEED
            first, position = seams[document], position + 1
        position = append_pieces(tokens[first:last], token_bytes, data, position)
        if adds_space and start < position and data[start] == _SPACE:
            start += 1
        starts[document], stops[document] = start, position
    return data, starts, stops


@helper
def append_pieces(tokens: Ids, token_bytes: TokenBytes, data: Bytes, position: int) -> int:
    for place in range(len(tokens)):
        position = append_piece(tokens[place], token_bytes, data, position)
    return position


@helper
def append_piece(token: Any, token_bytes: TokenBytes, data: Bytes, position: int) -> int:
    pieces, starts, sizes = token_bytes
    start, size = signed(starts[token]), signed(sizes[token])
    copy_16(pieces, start, data, position)
    if size > 16:
        for done in range(16, size, 16):
            copy_16(pieces, start + done, data, position + done)
    return position + size
