"""Where the segments of some rows lie."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from formats.documents import Int64, offsets_of, spread


class Segments(NamedTuple):
    """The runs of each row in turn: its segments, numbered from 1, and then its padding as 0, even if it has none."""

    lengths: Int64
    numbers: Int64

    @classmethod
    def of(cls, lengths: Int64, counts: Int64, seq_len: int) -> "Segments":
        """Lay out rows that have `counts` segments each, of these lengths in turn."""
        rows, places = spread(counts + 1)
        is_segment = places < counts[rows]
        runs = np.empty_like(places)
        runs[is_segment] = lengths
        runs[~is_segment] = seq_len - np.diff(offsets_of(lengths)[offsets_of(counts)])
        return cls(runs, (places + 1) * is_segment)

    @classmethod
    def of_lists(cls, rows: Sequence[Sequence[int]], seq_len: int) -> "Segments":
        return cls.of(np.fromiter(chain.from_iterable(rows), np.int64), np.fromiter(map(len, rows), np.int64), seq_len)

    def split(self, size: int) -> list["Segments"]:
        """Cut the rows into groups of this size."""
        row_ends = np.flatnonzero(self.numbers == 0) + 1
        edges = pairwise([0, *row_ends[size - 1 :: size].tolist()])
        return [Segments(self.lengths[start:stop], self.numbers[start:stop]) for start, stop in edges]
