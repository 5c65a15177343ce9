"""What deduplication knows of each document while its fate is open, and the buckets in which it looks for a twin.

A bucket is the hash of a document's tokens, or of one band of its signature. A document has two roles in each, as a bit
of a mask: it `seeks` a twin among the earlier documents there, and it `holds` a place for the later ones to find. It
has stayed once it seeks nowhere and has no twin. It is settled once no role is left.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask
from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel, mixed
from pipelines.curate.large_arrays import joined
from pipelines.curate.signatures import BINS, EXACT_SIZE, Rows
from schemas.curation_stages import Dedup

EXACT = BINS + 1  # The agreement of an exact copy.
BLOCK_SHIFT = 32  # A document's `number` has its block above its place in that, so the lower number has precedence.
_MOST_BANDS, _MOST_BANDS_OF_TWO = 20, 31  # With the exact bucket, the second fills a mask.
_LEAST_RECALL = 0.875  # Of pairs right at the threshold, so many share a band.

# `line` and `twin_line` are the caller's, to find a document again. An `agreement` of 0 is no twin so far.
# `label` chooses the task that compares. `cut` has the buckets of whose earlier holders that task gets only the first.
STATE = np.dtype(
    [
        *[(name, "<i8") for name in ("number", "line", "twin", "twin_line")],
        *[(name, "<u4") for name in ("label", "seeks", "holds", "cut")],
        ("agreement", "<i2"),
        ("must_stay", "?"),
        ("seeks_elsewhere", "?"),
    ]
)
States = NDArray[Any]


class Bands(NamedTuple):
    """Documents are compared if they agree in all `size` values of a band. Twins agree in at `least` so many in all."""

    number: int
    size: int
    least: int

    @classmethod
    def of(cls, dedup: Dedup, threshold: float) -> "Bands":
        """Take the longest bands that find most pairs at the threshold, since longer ones bring fewer unlike pairs."""
        if dedup == "exact":
            return cls(0, 0, EXACT)
        least = math.ceil(round(threshold * BINS, 6))
        for size in range(BINS, 2, -1):
            number = min(BINS // size, _MOST_BANDS)
            if 1 - (1 - threshold**size) ** number >= _LEAST_RECALL:
                return cls(number, size, least)
        return cls(_MOST_BANDS_OF_TWO, 2, least)

    @property
    def row_size(self) -> int:
        return EXACT_SIZE + (BINS if self.number else 0)


class Members(NamedTuple):
    """Documents in the order of precedence."""

    states: States
    signatures: Rows

    def encode(self) -> bytes:
        return b"".join([self.states, self.signatures])  # type: ignore[list-item]

    @classmethod
    def decode(cls, chunks: Iterable[bytes], bands: Bands) -> "Members":
        """Join encoded members. Very many are kept on the disk."""
        size = STATE.itemsize + 2 * bands.row_size

        def parts(chunk: bytes) -> tuple[memoryview, memoryview]:
            edge = len(chunk) // size * STATE.itemsize
            return memoryview(chunk)[:edge], memoryview(chunk)[edge:]

        states, signatures = joined(map(parts, chunks), 2)
        return cls(states.view(STATE), signatures.view("<u2").reshape(-1, bands.row_size))


def is_open(states: States) -> Mask:
    mask: Mask = (states["seeks"] | states["holds"]) != 0
    return mask


@kernel
def give_roles(members: Members, bands: Bands) -> None:
    """Give each document all its roles. One that `must_stay` seeks only to know whether it is a second copy."""
    states, signatures = members
    keys = np.empty(len(states), np.uint64)
    for member in range(len(states)):
        keys[member] = key_of(signatures[member], 0, bands)
    first_copies = first_equals(keys)
    for member in range(len(states)):
        state, has_words = states[member], False
        for column in range(EXACT_SIZE, signatures.shape[1]):
            has_words |= signatures[member, column] != 0
        buckets = (2 << bands.number) - 1 if has_words else 1
        state["label"] = mixed(np.uint64(state["number"]) + ODD) >> np.uint64(32)
        state["seeks"] = 1 if state["must_stay"] else buckets
        # A later copy goes in any case: for the first one, or for what that went for.
        state["holds"] = buckets if state["must_stay"] or first_copies[member] == member else 0


@helper
def key_of(signature: Rows, band: int, bands: Bands) -> Any:
    """Give the key of a document's exact bucket, which is band 0, or of another. It is never 0."""
    start = EXACT_SIZE + (band - 1) * bands.size if band else 0
    running = mixed(np.uint64(band + 1))
    for value in signature[start : start + (bands.size if band else EXACT_SIZE)]:
        running = (running ^ running >> np.uint64(32)) * ODD + np.uint64(value)
    return max(mixed(running), np.uint64(1))


@kernel
def keys_of(members: Members, bands: Bands) -> Hashes:
    """Give each member a row with the key of each bucket in which it has a role, and 0 for the others."""
    states, signatures = members
    keys = np.zeros((len(states), 1 + bands.number), np.uint64)
    for member in range(len(states)):
        roles = states[member]["seeks"] | states[member]["holds"]
        for band in range(1 + bands.number):
            if roles >> band & 1:
                keys[member, band] = key_of(signatures[member], band, bands)
    return keys


@helper
def is_likelier(agreement: int, number: int, state: Any) -> bool:
    """Tell whether a document is a better twin than the one so far: it agrees more, or as much and is earlier."""
    return bool(agreement > state["agreement"] or (agreement == state["agreement"] and number < state["twin"]))


def take_answers(states: States, answers: States) -> None:
    """Take over what the tasks that compared have found. A role ends unless one of them has kept it."""
    states["seeks"] = states["holds"] = 0
    _take_answers(states, answers, np.searchsorted(states["number"].copy(), answers["number"]))


@kernel
def _take_answers(states: States, answers: States, places: Int64) -> None:
    for number in range(len(answers)):
        state, answer = states[places[number]], answers[number]
        if answer["agreement"] and is_likelier(answer["agreement"], answer["twin"], state):
            state["agreement"], state["twin"] = answer["agreement"], answer["twin"]
            state["twin_line"] = answer["twin_line"]
        state["label"] = min(state["label"], answer["label"])
        state["seeks"] |= answer["seeks"]
        state["holds"] |= answer["holds"]
    for state in states:
        if state["agreement"]:
            state["holds"] = 0
        if state["agreement"] == EXACT:
            state["seeks"] = 0
