"""The order of one dataset's rows: each epoch permutes the shards, then shuffles the rows of each window of them."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from formats.documents import Int64, offsets_of
from runner.data.shuffle import derive, keyed, permuted, shuffled, unpermuted


def greedy_edges(sizes: Int64, capacity: int) -> Int64:
    """Cut consecutive items into runs that each fit `capacity`. An item larger than that is alone."""
    offsets = offsets_of(sizes)
    reach = np.searchsorted(offsets, offsets + min(capacity, int(offsets[-1])), "right") - 1
    edges = [0]
    while edges[-1] < len(sizes):
        edges.append(max(reach.item(edges[-1]), edges[-1] + 1))
    return np.array(edges)


class _Epoch(NamedTuple):
    key: int
    shards: Int64
    first_row: Int64  # Of each shard, in this epoch's order.
    first_shard: Int64  # Of each window.
    window_row: Int64  # Each window's first row.


class Order:
    """A position counts rows from the start of the first epoch, on through the later ones."""

    def __init__(self, rows: Int64, sizes: Int64, window: int, key: int) -> None:
        self.total = int(rows.sum())
        self._rows, self._sizes, self._window, self._key = rows, sizes, window, key
        self._epoch = lru_cache(3)(self._lay_out)

    def _lay_out(self, number: int) -> _Epoch:
        key = derive(self._key, number)
        shards = shuffled(key, len(self._rows))
        shards = shards[self._rows[shards] > 0]
        first_row, first_shard = offsets_of(self._rows[shards]), greedy_edges(self._sizes[shards], self._window)
        return _Epoch(derive(key, 1), shards, first_row, first_shard, first_row[first_shard])

    def locate(self, positions: Int64) -> tuple[Int64, Int64]:
        """Find the shard of each of some rising positions, and the row within it."""
        numbers, within = np.divmod(positions, self.total)
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(positions)]
        epochs = [
            (self._epoch(int(numbers[start])), slice(start, stop)) for start, stop in pairwise(cuts) if start < stop
        ]
        starts, sizes, keys = np.empty_like(within), np.empty_like(within), np.empty(len(within), np.uint64)
        for epoch, part in epochs:
            windows = np.searchsorted(epoch.window_row, within[part], "right") - 1
            starts[part], keys[part] = epoch.window_row[windows], keyed(epoch.key, windows)
            sizes[part] = epoch.window_row[windows + 1] - starts[part]
        rows = starts + permuted(within - starts, sizes, keys)
        shards = np.empty_like(rows)
        for epoch, part in epochs:
            places = np.searchsorted(epoch.first_row, rows[part], "right") - 1
            shards[part] = epoch.shards[places]
            rows[part] -= epoch.first_row[places]
        return shards, rows

    def positions_of(self, number: int, shards: Int64, rows: Int64) -> Int64:
        """Find the position at which epoch `number` has each of these rows: the inverse of `locate`."""
        epoch = self._epoch(number)
        first_rows = np.zeros(len(self._rows), np.int64)
        first_rows[epoch.shards] = epoch.first_row[:-1]
        unshuffled = first_rows[shards] + rows
        windows = np.searchsorted(epoch.window_row, unshuffled, "right") - 1
        starts = epoch.window_row[windows]
        sizes = epoch.window_row[windows + 1] - starts
        return number * self.total + starts + unpermuted(unshuffled - starts, sizes, keyed(epoch.key, windows))

    def window(self, position: int) -> tuple[list[int], range]:
        """Give the shards of the window that holds a position, and all the positions that it holds."""
        number, within = divmod(position, self.total)
        epoch = self._epoch(number)
        window = int(np.searchsorted(epoch.window_row, within, "right")) - 1
        start, stop = (number * self.total + int(row) for row in epoch.window_row[window : window + 2])
        return epoch.shards[epoch.first_shard[window] : epoch.first_shard[window + 1]].tolist(), range(start, stop)
