"""A document's signature: a row of 16-bit values. Eight are a hash of its tokens, and its MinHash may follow.

The share of two MinHashes of word 5-grams that agrees estimates the Jaccard similarity of their texts. This one is the
fast similarity sketch of Dahlgaard, Knudsen and Thorup (2017). A hash throws each shingle into one of the signature's
bins, which keeps the lowest, and further rounds fill the bins that are still empty. So a long text costs one step a
shingle, where a hash function for each value would cost 224, and the estimate is at least as close.

On Linux's source, it finds 96.2% of the copies at a similarity of 0.8, and 0.1% of its drops are under 0.7. The usual
112 hash functions in the same 448 bytes give 95.3% and 3.5%.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.documents import Documents, Int64
from pipelines.curate.compiled import ODD, Hashes, helper, kernel_in_place, mixed, signed
from pipelines.curate.text.reading import Reading
from pipelines.curate.text.words import CLUSTER, KIND_MASK, WordHashes, Words, hash_of_run, words_of
from schemas.curation_stages import Dedup
from schemas.manifest import Kind

SHINGLE, BINS = 5, 224
_CLUSTER_SHINGLE = 10  # For Thai and the like, where 5 would be little more than one word.

# A row of 16-bit values for each document. In that of a text with fewer words than a shingle, all are 0.
Rows = NDArray[np.uint16]

_EMPTY = np.uint64(2**64 - 1)
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)
# About 1,350 throws fill the bins. Where so many have not, the same shingles were thrown again and again.
_USUAL_THROWS = 4096
_MOST_THROWS = 1 << 24  # It only bounds the loop for a hash such as 0, which each round throws into the same bin.


def minhashes(words: Words) -> Rows:
    hashes, edges = words
    signatures, bins = np.zeros((len(edges) - 1, BINS), np.uint16), np.empty(BINS, np.uint64)
    shingles, text = np.empty(np.diff(edges).max(initial=0), np.uint64), 0
    while (text := _minhashes(hashes, edges, text, shingles, bins, signatures)) < len(signatures):
        _sign_distinct(np.unique(shingles[: edges[text + 1] - edges[text] - SHINGLE + 1]), bins, signatures[text])
        text += 1
    return signatures


@kernel_in_place
def _minhashes(words: WordHashes, edges: Int64, first: int, room: Hashes, bins: Hashes, signatures: Rows) -> int:
    """Sign the texts from the `first`. Stop at one whose shingles do not soon fill the bins, and give its number."""
    for text in range(first, len(signatures)):
        count = edges[text + 1] - edges[text] - SHINGLE + 1
        if count > 0:
            shingles = room[:count]
            _hash_shingles(words[edges[text] : edges[text + 1]], shingles)
            if not _sign(shingles, signed(_USUAL_THROWS), bins, signatures[text]):
                return text
    return len(signatures)


@kernel_in_place
def _sign_distinct(shingles: Hashes, bins: Hashes, signature: Rows) -> None:
    _sign(shingles, signed(_MOST_THROWS), bins, signature)


@helper
def _hash_shingles(words: WordHashes, shingles: Hashes) -> None:
    has_clusters = False
    for start in range(len(shingles)):  # With no branch, so that the processor takes several at a time.
        shingles[start] = mixed(hash_of_run(words, start, SHINGLE))
        has_clusters |= words[start] & KIND_MASK == CLUSTER
    for start in range(len(shingles) if has_clusters else 0):
        if words[start] & KIND_MASK == CLUSTER:
            shingles[start] = mixed(hash_of_run(words, start, min(_CLUSTER_SHINGLE, len(words) - start)))


@helper
def _sign(shingles: Hashes, most_throws: int, bins: Hashes, signature: Rows) -> bool:
    """Throw the shingles round after round, and tell whether that filled all bins within about so many throws."""
    for number in range(BINS):
        bins[number] = _EMPTY
    filled = rounds = 0
    while filled < BINS and rounds * len(shingles) <= most_throws:
        _throw(shingles, np.uint64(rounds), bins)
        rounds += 1
        while filled < BINS and bins[filled] != _EMPTY:
            filled += 1
    for number in range(BINS):
        signature[number] = bins[number]  # Its lowest 16 bits, which tell shingles apart well enough.
    return filled == BINS


@helper
def _throw(shingles: Hashes, earlier_rounds: Any, bins: Hashes) -> None:
    """Throw each shingle once. An earlier round's shingle keeps its bin."""
    factor, rank = mixed(earlier_rounds + ODD) | np.uint64(1), earlier_rounds << _HALF
    for number in range(len(shingles)):
        thrown = shingles[number] * factor
        chosen = (thrown >> _HALF) * np.uint64(BINS) >> _HALF
        bins[chosen] = min(bins[chosen], rank | thrown & _LOW_HALF)


EXACT_SIZE = 8
ROW_SIZES: dict[Dedup, int] = {"exact": EXACT_SIZE, "near": EXACT_SIZE + BINS}


def signatures_of(reading: Reading, dedup: Dedup, kind: Kind) -> Rows:
    exact = np.frombuffer(b"".join(_exact_hashes(reading.documents)), "<u2").reshape(-1, EXACT_SIZE)
    if dedup == "exact":
        return exact
    return np.hstack([exact, _chat_minhashes(reading) if kind == "chat" else minhashes(reading.words)])


def _chat_minhashes(reading: Reading) -> Rows:
    """Sign what the user and the assistant say. Where that is not certain, the part that is must be alike too."""
    documents, turns = reading.documents, reading.reader.turn_reader
    said = turns.said(documents)
    rows = minhashes(words_of(said))
    if turns.joins_turns:
        rows = _both(rows, minhashes(words_of(turns.said(documents, only_last_paragraphs=True))))
    if (has_no_turns := said.starts == said.stops).any():  # Such as chats imported without their template.
        whole, words = documents.select(has_no_turns), reading.reader.word_reader.words
        rows[has_no_turns] = _both(minhashes(words(whole)), minhashes(words(whole.unpaired()[1])))
    return rows


def _both(whole: Rows, part: Rows) -> Rows:
    """Join two MinHashes into one whose values agree where both do. It is none where the part is too short for one."""
    return np.where(part.any(axis=1, keepdims=True), whole + 2 * part, 0)


def _exact_hashes(documents: Documents) -> list[bytes]:
    """Hash each document's ids as 32-bit numbers, so that the width of its vocabulary does not count, and its masks."""
    values = documents.tokens.astype("<u4")
    if documents.targets is not None or documents.prefix is not None:
        # The flags go into bits that no real vocabulary uses. A mask that marks nothing leaves the ids as they are.
        values ^= (~documents.target_flags()).astype("<u4") << 31
        values ^= documents.prefix_flags().astype("<u4") << 30
    view = values.data
    return [xxhash.xxh3_128_digest(view[start:stop]) for start, stop in pairwise(documents.offsets.tolist())]
