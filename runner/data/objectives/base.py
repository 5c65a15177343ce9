"""What all objectives share, and the causal one, which is their base."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask
from formats.tokenizer import Tokenizer
from schemas.manifest import Kind
from schemas.train import Packing, RowConfig

IGNORE = -100


class Row(NamedTuple):
    """A row without its padding. `lengths` are its segments'."""

    inputs: Ids
    targets: Int64
    lengths: list[int]
    prefix: Mask | None


def to_row(documents: Documents, joined: bool) -> Row:
    """Have each token predict the next. A document's last does so only where the documents are `joined`."""
    is_input, is_next = np.ones((2, len(documents.tokens)), bool)
    is_input[-1 if joined else documents.offsets[1:] - 1] = False
    is_next[0 if joined else documents.offsets[:-1]] = False
    targets = documents.tokens[is_next].astype(np.int64)
    if documents.targets is not None:
        targets[~documents.targets[is_next]] = IGNORE
    lengths = (documents.lengths - (not joined)).tolist()
    lengths[-1] -= joined
    prefix = None if documents.prefix is None else documents.prefix[is_input]
    return Row(documents.tokens[is_input], targets, [length for length in lengths if length], prefix)


class Geometry(NamedTuple):
    """A row takes `stride` new tokens, and reads `overlap` more for its last target. `slots` is a length's cost.

    A concat row also keeps `markers` places free for each document in it.
    """

    seq_len: int
    stride: int
    overlap: int
    slots: Callable[[Int64], Int64]
    markers: int = 0

    def pieces(self, lengths: Int64) -> Int64:
        """Count the rows that it takes to cover each run of tokens."""
        return -(-(lengths - self.overlap) // self.stride)


class Objective:
    """The causal objective, and the base of the others. Ids that an objective adds start at `first_extra_id`.

    An objective may move tokens and add its own, and reads only the low 32 bits of one: see `RowSet.target_places`.
    """

    is_causal = True  # Else it has a prefix, which attends both ways.
    is_seeded = False
    marker_ids: Sequence[int] = ()  # The tokenizer's own that it puts among the text.
    adds_ids = False
    needs_document_edges = False  # Even in a concat row without a document mask.
    joins_documents = True  # In a concat row, a document's last token predicts the next one's first.

    def __init__(self, config: RowConfig, first_extra_id: int, tokenizer: Callable[[], Tokenizer]) -> None:
        """`tokenizer` loads the model's, which most objectives do not need."""
        self.config, self.first_extra_id = config, first_extra_id

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        """Refuse data or settings that this objective cannot serve."""

    def geometry(self) -> Geometry:
        return Geometry(self.config.seq_len, self.config.seq_len, 1, lambda lengths: lengths - 1)

    def unused_slots(self) -> float:
        """Give the mean number of a document's slots that stay padding."""
        return 0

    def extra_ids(self) -> int:
        return 0

    @staticmethod
    def first_extra_id_in(tokenizer: Tokenizer) -> int:
        """Find where the ids that it adds start, for a new model with this tokenizer."""
        return tokenizer.info.vocab_size

    @staticmethod
    def extra_tokens(tokenizer: Tokenizer, count: int) -> list[str]:
        """Name the ids that it adds to a tokenizer, where the model has `count` from `first_extra_id` on."""
        return []

    def __call__(self, documents: Documents, key: int) -> Documents:
        return replace(documents, prefix=None)
