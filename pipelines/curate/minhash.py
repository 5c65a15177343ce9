"""MinHash of word 5-grams: the share of two signatures that agrees estimates the Jaccard similarity of their texts."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.documents import Int64
from pipelines.curate.compiled import ODD, Hashes, helper, kernel
from pipelines.curate.text.words import Words

SHINGLE, BANDS, BAND_SIZE = 5, 14, 8
HASHES = BANDS * BAND_SIZE
NO_SHINGLE = 0xFFFFFFFF  # Each value of a text that has fewer words than a shingle.

Rows = NDArray[np.uint32]

# Each permutes the 32-bit hashes of the shingles. Stored signatures depend on them, so they never change.
_MULTIPLIERS = np.array([xxhash.xxh32_intdigest(bytes([number])) | 1 for number in range(HASHES)], np.uint32)
_CHUNK = 2048  # Shingles that are hashed at once, and stay in the first cache.


def minhashes(words: Words) -> Rows:
    return _minhashes(*words, _MULTIPLIERS)


@kernel
def _minhashes(words: Hashes, edges: Int64, multipliers: Rows) -> Rows:
    signatures = np.full((len(edges) - 1, HASHES), NO_SHINGLE, np.uint32)
    shingles = np.empty(_CHUNK + 3, np.uint32)
    for text in range(len(signatures)):
        stop = edges[text + 1] - SHINGLE + 1
        for start in range(edges[text], stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            _hash_shingles(words[start:], count, shingles)
            shingles[count : count + 3] = shingles[0]
            _lower(signatures[text], shingles, count, multipliers)
    return signatures


@helper
def _hash_shingles(words: Hashes, count: int, shingles: Rows) -> None:
    for start in range(count):
        running = np.uint64(0)
        for step in range(SHINGLE):
            running = (running + words[start + step]) * ODD
        shingles[start] = np.uint32(running >> np.uint64(32)) | np.uint32(1)  # A zero would win each permutation.


@helper
def _lower(signature: Rows, shingles: Rows, count: int, multipliers: Rows) -> None:
    """Take shingles into a signature, four at a time. The inner loop becomes vector instructions."""
    for start in range(0, count, 4):
        a, b, c, d = shingles[start], shingles[start + 1], shingles[start + 2], shingles[start + 3]
        for number in range(HASHES):
            factor = multipliers[number]
            first_two = min(np.uint32(a * factor), np.uint32(b * factor))
            last_two = min(np.uint32(c * factor), np.uint32(d * factor))
            signature[number] = min(signature[number], min(first_two, last_two))
