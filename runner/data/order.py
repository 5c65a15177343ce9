"""The order of one dataset's rows: each epoch permutes the shards, then shuffles the rows of each window of them.

Its randomness is integer arithmetic alone, so that it never changes with numpy's version. Any change here changes every
run's data, and needs a new entry in `steps.ORDERS`.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, offsets_of

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6  # Even, so that the grid ends the way up that it began.


def keyed(key: int | Keys, values: int | Int64 | Keys) -> Keys:
    """Give a well-mixed key for each value: SplitMix64's output at that place in the key's stream."""
    return _mixed(np.array(values, np.uint64, ndmin=1) * _GOLDEN + (np.array(key, np.uint64, ndmin=1) + _GOLDEN))


def streams(keys: Keys, counts: Int64) -> Keys:
    """Join `keyed(key, range(count))` for each key and its count."""
    places = np.arange(1, counts.sum() + 1, dtype=np.uint64)
    places *= _GOLDEN
    places += np.repeat(keys - offsets_of(counts)[:-1].astype(np.uint64) * _GOLDEN, counts)
    return _mixed(places)


def _mixed(mixed: Keys) -> Keys:
    """Mix the bits of each number, in place."""
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def derive(*parts: int) -> int:
    return int(derive_each(*parts)[0])


def derive_each(*parts: int | Int64 | Keys) -> Keys:
    """Make one key from several numbers. They are mixed in turn, not added, so no two epochs or seeds coincide."""
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = keyed(key, part)
    return key


def shuffled(key: int, count: int) -> Int64:
    return np.argsort(keyed(key, np.arange(count)), kind="stable")


def permuted(indices: Int64, sizes: Int64, keys: Keys) -> Int64:
    """Send each index through its key's permutation of `range(size)`, with no table: a Feistel network.

    The network permutes a nearly square grid that covers the range. A value that lands beyond goes through again.
    """
    return _walk(_forward, indices, sizes, keys)


def unpermuted(values: Int64, sizes: Int64, keys: Keys) -> Int64:
    """Find the indices that `permuted` sends to these values."""
    return _walk(_backward, values, sizes, keys)


def _walk(network: Callable[[Keys, Keys, Keys, Keys], Keys], indices: Int64, sizes: Int64, keys: Keys) -> Int64:
    sides = np.maximum(np.ceil(np.sqrt(sizes)), 3).astype(np.int64)
    widths, heights = sides.astype(np.uint64), np.maximum(-(-sizes // sides), 3).astype(np.uint64)
    result = indices.astype(np.uint64)
    todo = np.arange(len(result))
    while len(todo):
        result[todo] = network(result[todo], widths[todo], heights[todo], keys[todo])
        todo = todo[result[todo].astype(np.int64) >= sizes[todo]]
    return result.astype(np.int64)


def _forward(cells: Keys, width: Keys, height: Keys, keys: Keys) -> Keys:
    down, across = np.divmod(cells, width)
    for number in range(_ROUNDS):
        down = (down + _shift(keys, number, across)) % height
        down, across, height, width = across, down, width, height
    return down * width + across


def _backward(cells: Keys, width: Keys, height: Keys, keys: Keys) -> Keys:
    down, across = np.divmod(cells, width)
    for number in reversed(range(_ROUNDS)):
        down, across, height, width = across, down, width, height
        down = (down + height - _shift(keys, number, across) % height) % height
    return down * width + across


def _shift(keys: Keys, number: int, across: Keys) -> Keys:
    return keyed(keyed(keys, number), across) >> np.uint64(1)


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
