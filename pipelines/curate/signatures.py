"""A document's signature: a row of 16-bit values. Eight are a hash of its tokens, and its MinHash may follow."""

from itertools import pairwise

import numpy as np
import xxhash

from formats.documents import Documents
from pipelines.curate.minhash import BINS, Rows, minhashes
from pipelines.curate.text.words import Words
from schemas.curate import Dedup

EXACT_SIZE = 8
ROW_SIZES: dict[Dedup, int] = {"exact": EXACT_SIZE, "near": EXACT_SIZE + BINS}


def signatures_of(documents: Documents, words: Words | None) -> Rows:
    """Sign documents for exact copies, or with their `words` for near ones too."""
    exact = np.frombuffer(b"".join(_exact_hashes(documents)), "<u2").reshape(-1, EXACT_SIZE)
    return exact if words is None else np.hstack([exact, minhashes(words)])


def _exact_hashes(documents: Documents) -> list[bytes]:
    """Hash each document's ids as 32-bit numbers, so that the width of its vocabulary does not count, and its masks."""
    values = documents.tokens.astype("<u4")
    if documents.targets is not None or documents.prefix is not None:
        # The flags go into bits that no real vocabulary uses. A mask that marks nothing leaves the ids as they are.
        values ^= (~documents.target_flags()).astype("<u4") << 31
        values ^= documents.prefix_flags().astype("<u4") << 30
    view = values.data
    return [xxhash.xxh3_128_digest(view[start:stop]) for start, stop in pairwise(documents.offsets.tolist())]
