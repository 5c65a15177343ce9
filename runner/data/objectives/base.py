"""What all objectives share, and the causal one, which is their base."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask, offsets_of, places_of, spread
from formats.tokenizer import Tokenizer
from runner.data.order import Keys
from schemas.manifest import Kind
from schemas.train import Packing, RowConfig

IGNORE = -100


class Row(NamedTuple):
    """A row without its padding. `lengths` are its segments'."""

    inputs: Ids
    targets: Int64
    lengths: list[int]
    prefix: Mask | None


class Seeds(NamedTuple):
    """For each document: its row's key, and its number in that row."""

    keys: Keys
    numbers: Int64

    @classmethod
    def of(cls, row_keys: Keys, counts: Int64) -> "Seeds":
        rows, numbers = spread(counts)
        return cls(row_keys[rows], numbers)


def to_rows(documents: Documents, counts: Int64, joined: bool) -> list[Row]:
    """Make rows of `counts` documents each, in which every token predicts the next.

    A document's last token does so only where the documents are `joined`, and a row's last never does.
    """
    inputs, targets = documents.tokens[:-1], documents.tokens[1:].astype(np.int64, copy=False)
    if documents.targets is not None:
        targets = np.where(documents.targets[1:], targets, IGNORE)
    prefix = documents.prefix
    first_documents = offsets_of(counts)
    row_starts, lengths = documents.offsets[first_documents], documents.lengths - (not joined)
    lengths[first_documents[1:] - 1] -= joined
    if not joined and len(documents) > len(counts):  # Some row has a document's last token inside it.
        is_input = np.ones(len(inputs), bool)
        is_input[documents.offsets[1:-1] - 1] = False
        inputs, targets, row_starts = inputs[is_input], targets[is_input], row_starts - first_documents
        prefix = None if prefix is None else prefix[:-1][is_input]
    rows, all_lengths = [], lengths.tolist()
    for start, (first, last) in zip(row_starts.tolist(), pairwise(first_documents.tolist()), strict=False):
        of_row = [length for length in all_lengths[first:last] if length]
        span = slice(start, start + sum(of_row))
        rows.append(Row(inputs[span], targets[span], of_row, None if prefix is None else prefix[span]))
    return rows


def rearranged(tokens: Ids, added: Int64, starts: Int64, lengths: Int64) -> Int64:
    """Join runs of the tokens. A start from `len(tokens)` on takes from the `added` ids."""
    return np.concatenate([tokens, added], dtype=np.int64).take(places_of(starts, lengths))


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

    An objective may move tokens and add its own, and reads only the low 32 bits of one: see `RowSet.traced_row`.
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

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        """Change the documents of several rows. Each one's result depends on it and its seed alone."""
        return replace(documents, prefix=None)
