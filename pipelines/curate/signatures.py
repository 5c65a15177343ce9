"""A document's signature: a row of 16-bit values. Eight are a hash of its tokens, and its MinHash may follow."""

from itertools import pairwise

import numpy as np
import xxhash

from formats.documents import Documents
from pipelines.curate.minhash import BINS, Rows, minhashes
from pipelines.curate.text.reading import Reading
from pipelines.curate.text.words import words_of
from schemas.curate import Dedup
from schemas.manifest import Kind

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
