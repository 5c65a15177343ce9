"""Tokenmill's own scorer: a linear model on tokens and hashed pairs of them, and its file. See docs/format.md.

A pair counts once in a document, so repeating a phrase gains nothing. The weights are integers, so a score is the same
on every machine.

Plain counts score 1.6 times as fast, but lose about 0.01 of AUC. Counting tokens once as well takes a third longer and
gains nothing. Weighting by idf loses up to 0.04 where common words tell the sides apart.
"""

import threading
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from formats.documents import Documents, Ids, Int64, Mask
from formats.hashes import hash_bytes, hash_json
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from formats.tokenizer.tokenizer import PROBES
from pipelines.curate.compiled import helper, kernel, longest_run
from pipelines.curate.text.texts import checked_tokens
from schemas.stored import Frozen, dump, load

MAGIC = b"tokenmill-scorer "
_VERSION = b"1"
START = 2**32 - 1  # What comes before a document's first token.

Floats = NDArray[np.float64]
Slots = NDArray[np.uint32]


class Header(Frozen, frozen=True, kw_only=True):
    """A scorer that learned a column has `knots`: its raw scores, and the column's values for those."""

    vocabulary: str
    vocab_size: Annotated[int, Meta(ge=1)]
    pair_bits: Annotated[int, Meta(ge=1, le=28)]
    scale: float
    bias: float
    knots: list[tuple[float, float]] = []
    better_than_chance: bool


class Scorer(NamedTuple):
    """`weights` has those of the pairs' slots, and then those of the tokens."""

    header: Header
    weights: NDArray[np.int16]

    @classmethod
    def decode(cls, content: bytes | memoryview, unusable: Callable[[str], Exception]) -> "Scorer":
        first_line, _, body = bytes(content).partition(b"\n")
        version, _, checksum = first_line.removeprefix(MAGIC).partition(b" ")
        if version.isdigit() and version not in READERS:
            raise unusable(f"has format {version.decode()[:9]}, which needs a later release of Tokenmill")
        if version not in READERS or checksum != hash_bytes(body).encode():
            raise unusable("is cut short or damaged")
        try:
            return READERS[version](body)
        except ValueError as error:
            raise unusable(f"is damaged ({error})") from None

    def encode(self) -> bytes:
        body = dump(self.header) + b"\n" + self.weights.astype("<i2").tobytes()
        return MAGIC + _VERSION + b" " + hash_bytes(body).encode() + b"\n" + body


def _read_version_1(body: bytes) -> Scorer:
    line, _, content = body.partition(b"\n")
    header, weights = load(line, Header), np.frombuffer(content, "<i2")
    if len(weights) != (1 << header.pair_bits) + header.vocab_size:
        raise ValueError("it does not have the weights that its header counts")
    return Scorer(header, weights)


READERS = {_VERSION: _read_version_1}


def vocabulary_of(tokenizer: Tokenizer) -> str:
    """Hash what decides the ids of a text. BOS, EOS, added special tokens and chat templates do not."""
    if not tokenizer.files:
        return tokenizer.info.fingerprint
    pieces = {str(token): piece.hex() for token, piece in enumerate(spelling_of(tokenizer).pieces) if piece}
    return hash_json([pieces, [tokenizer.encode(text).tolist() for text in PROBES]])


def specials_of(tokenizer: Tokenizer) -> list[int]:
    specials = set(tokenizer.engine.specials.values()) - {tokenizer.info.unk_id} if tokenizer.files else set()
    return sorted(specials | {token for token in (tokenizer.info.bos_id, tokenizer.info.eos_id) if token is not None})


def special_flags(specials: list[int], vocab_size: int) -> Mask:
    is_special = np.zeros(vocab_size, bool)
    is_special[specials] = True
    return is_special


class LinearModel:
    """A scorer for one dataset, whose special tokens may be others than those that it was trained with."""

    def __init__(self, scorer: Scorer, is_special: Mask) -> None:
        self._header, self._is_special = scorer.header, is_special
        self._pair_weights, token_weights = np.split(scorer.weights, [1 << scorer.header.pair_bits])
        self._token_weights = np.pad(token_weights, (0, max(len(is_special) - len(token_weights), 0)))
        self._of_thread = threading.local()

    def scores(self, documents: Documents, chosen: Int64) -> Floats:
        header, tokens = self._header, checked_tokens(documents, len(self._is_special))
        if not hasattr(self._of_thread, "table"):
            self._of_thread.table = self._pair_weights.astype("<i4") << 16
        model = self._of_thread.table, self._token_weights, header.pair_bits
        sums = _sums(tokens, documents.offsets, chosen, self._is_special, *model)
        raw = sums * header.scale + header.bias
        if header.knots:
            found: Floats = np.interp(raw, *np.transpose(header.knots))
            return found
        return 0.5 + raw / np.sqrt(1 + 4 * raw * raw)  # Unlike the logistic function, it makes no ties at the ends.


@helper
def _slot_of_pair(before: Any, token: Any, bits: int) -> Any:
    combined = np.uint32(np.uint32(before) * np.uint32(0x85EBCA6B) + np.uint32(token))
    return np.uint32(np.uint32(combined * np.uint32(0x9E3779B1)) >> np.uint32(32 - bits))


@helper
def inner_range(tokens: Ids, start: int, stop: int, is_special: Mask) -> tuple[int, int]:
    """Leave out the special tokens at both ends of a document."""
    while start < stop and is_special[tokens[start]]:
        start += 1
    while start < stop and is_special[tokens[stop - 1]]:
        stop -= 1
    return start, stop


@helper
def fill_slots(tokens: Ids, bits: int, slots: Slots) -> None:
    """Give the slot of the pair that each token ends."""
    if len(tokens):
        slots[0] = _slot_of_pair(START, tokens[0], bits)
    following, later_slots = tokens[1:], slots[1:]
    for place in range(len(following)):
        later_slots[place] = _slot_of_pair(tokens[place], following[place], bits)


@kernel
def _sums(
    all_tokens: Ids,
    offsets: Int64,
    chosen: Int64,
    is_special: Mask,
    table: NDArray[np.int32],
    token_weights: NDArray[np.int16],
    bits: int,
) -> Floats:
    """A pair counts at the last place that has its slot. One loop writes those places, and a second reads them.

    That takes half the time of testing and setting a flag. `table` has a slot's weight above 16 bits for the place, so
    that one load gives both, which saves another fifth.
    """
    sums, slots = np.empty(len(chosen)), np.empty(longest_run(offsets), np.uint32)
    halves, long_places = table.view(np.uint16), np.empty(len(table), np.uint32)
    for number, document in enumerate(chosen):
        start, stop = inner_range(all_tokens, offsets[document], offsets[document + 1], is_special)
        tokens, total, pairs = all_tokens[start:stop], np.int64(0), np.int64(0)
        fill_slots(tokens, bits, slots)
        if len(tokens) <= 1 << 16:
            for place in range(len(tokens)):
                halves[np.uint64(slots[place]) << np.uint64(1)] = place
            for place in range(len(tokens)):
                entry = np.int64(table[slots[place]])
                counts = -np.int64(np.uint16(entry) == np.uint16(place))  # All bits or none, which spares a branch.
                total += ((entry >> 16) + token_weights[tokens[place]]) & counts
                pairs -= counts
        else:
            for place in range(len(tokens)):
                long_places[slots[place]] = place
            for place in range(len(tokens)):
                counts = -np.int64(long_places[slots[place]] == place)
                total += ((table[slots[place]] >> 16) + token_weights[tokens[place]]) & counts
                pairs -= counts
        sums[number] = total / np.sqrt(max(int(pairs), 1))
    return sums
