"""Decide, in order of precedence, which documents are copies of one that stays.

Two documents are compared if they share a bucket: the hash of their tokens, or a band of their signatures. One goes
only for a twin that itself stays. Dropping all that is connected would chain unlike documents together.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask
from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel, mixed
from pipelines.curate.signatures import BINS, EXACT_SIZE, Rows

BANDS, _BAND_SIZE = 20, 8
EXACT = BINS + 1  # The agreement of an exact copy.
_LEAST_AGREEMENT = BINS * 3 // 4
# A bucket holds the first so many that stay. Unlike pages that share a boilerplate would else take quadratic time.
_BUCKET_SIZE = 256
_NONE = -1


class Twins(NamedTuple):
    """For each document its `twin`, or -1 if it stays, and in how many values they agree.

    `keys` has each document's buckets, and `is_held` says which of them took it in.
    """

    twin: Int64
    agreement: Int64
    keys: Hashes
    is_held: Mask


def find_twins(rows: Rows, must_stay: Mask) -> Twins:
    keys = bucket_keys(rows)
    twin, agreement, is_held = _decide(rows, must_stay, keys, _BUCKET_SIZE)
    return Twins(twin, agreement, keys, is_held)


@kernel
def bucket_keys(rows: Rows) -> Hashes:
    """Give each document the key of its exact bucket, then one for each band. A key of 0 is none."""
    bands = BANDS if rows.shape[1] > EXACT_SIZE else 0
    keys = np.zeros((len(rows), 1 + bands), np.uint64)
    for document in range(len(rows)):
        row = rows[document]
        keys[document, 0] = _key(row[:EXACT_SIZE], 0)
        if row[EXACT_SIZE:].any():
            for band in range(bands):
                start = EXACT_SIZE + band * _BAND_SIZE
                keys[document, 1 + band] = _key(row[start : start + _BAND_SIZE], 1 + band)
    return keys


@helper
def _key(values: Rows, band: int) -> Any:
    running = mixed(np.uint64(band + 1))
    for value in values:
        running = (running ^ running >> np.uint64(32)) * ODD + np.uint64(value)
    return max(mixed(running), np.uint64(1))


@kernel
def _decide(rows: Rows, must_stay: Mask, keys: Hashes, bucket_size: int) -> tuple[Int64, Int64, Mask]:
    count, width = keys.shape
    buckets = first_equals(keys.ravel()).reshape(count, width)
    # A bucket is a chain of entries, from its newest. An entry is a document's place in `keys`.
    newest, older = np.full(keys.size, _NONE, np.int32), np.empty(keys.size, np.int32)
    sizes = np.zeros(keys.size, np.int32)
    twins, agreements = np.full(count, _NONE), np.zeros(count, np.int64)
    is_held = np.zeros(keys.shape, np.bool_)
    compared_with = np.full(count, _NONE)
    for document in range(count):
        searched = buckets[document, :1] if must_stay[document] else buckets[document]
        twin, agreement = _likest(rows, document, searched, newest, older, width, compared_with)
        if twin != _NONE and not must_stay[document]:
            twins[document], agreements[document] = twin, agreement
        elif agreement != EXACT:  # A second copy of one that must stay would only fill the buckets.
            for band in range(width):
                bucket, entry = buckets[document, band], document * width + band
                if keys[document, band] and sizes[bucket] < bucket_size:
                    older[entry], newest[bucket] = newest[bucket], entry
                    sizes[bucket] += 1
                    is_held[document, band] = True
    return twins, agreements, is_held


@helper
def _likest(
    rows: Rows,
    document: int,
    buckets: NDArray[np.uint32],
    newest: NDArray[np.int32],
    older: NDArray[np.int32],
    width: int,
    compared_with: Int64,
) -> tuple[int, int]:
    """Find the document in some buckets that agrees most with this one, and enough. Of equals, the earliest."""
    twin, most = _NONE, _LEAST_AGREEMENT - 1
    for bucket in buckets:
        entry = newest[bucket]
        while entry != _NONE:
            other, entry = entry // width, older[entry]
            if compared_with[other] == document:
                continue
            compared_with[other] = document
            if _agreement(rows, document, other, 0, EXACT_SIZE) == EXACT_SIZE:
                return other, EXACT
            agreement = _agreement(rows, document, other, EXACT_SIZE, rows.shape[1])
            if agreement > most or (agreement == most and other < twin):
                twin, most = other, agreement
    return twin, most


@helper
def _agreement(rows: Rows, one: int, other: int, start: int, stop: int) -> int:
    count = 0
    for column in range(np.uint64(start), np.uint64(stop)):
        count += rows[np.uint64(one), column] == rows[np.uint64(other), column]
    return count
