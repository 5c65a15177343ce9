"""The order of rows: `Mixture` maps a global position to a dataset, and that dataset's `Order` to a shard and a row.

Randomness here is integer arithmetic alone, so that it never changes with numpy's version. Any change to this module
changes every run's data, and needs a new entry in `steps.ORDERS`.
"""

import heapq
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, offsets_of

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6  # Even, so that the grid ends the way up that it began.
_BLOCK = 4096  # A mixture lays out this many positions at once.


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
    """Each epoch permutes a dataset's shards, then shuffles the rows of each window of them.

    A position counts rows from the start of the first epoch, on through the later ones.
    """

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


class Block(NamedTuple):
    """From global position `start` on: each position's dataset, and the position within it."""

    start: int
    datasets: Int64
    positions: Int64


class _Phase(NamedTuple):
    start: int
    weights: list[int]
    taken: list[int]


class Mixture:
    """Row k of a dataset of weight w is due at time (k + 1/2) / w, and rows are taken as they fall due.

    So every stretch keeps the proportions to within about a row, and any position is reached without a replay.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._phases = [_Phase(0, _whole(weights), [0] * len(weights))]

    def change(self, position: int, weights: Sequence[float]) -> None:
        """Use other weights from `position` on. Each dataset goes on from where it was."""
        taken = self.taken(position)
        earlier = [phase for phase in self._phases if phase.start < position]
        self._phases = [*earlier, _Phase(position, _whole(weights), taken)]

    def taken(self, position: int) -> list[int]:
        """Count the rows that each dataset has given before `position`."""
        phase, start, _ = self._place(position)
        before = self.block(position).datasets[: position - start]
        counts = zip(phase.taken, _due(phase.weights, start - phase.start), strict=True)
        return [earlier + due + int((before == dataset).sum()) for dataset, (earlier, due) in enumerate(counts)]

    def block(self, position: int) -> Block:
        """Lay out a run of positions that holds this one."""
        phase, start, stop = self._place(position)
        first = _due(phase.weights, start - phase.start)
        last = _due(phase.weights, start - phase.start + _BLOCK)
        rows = np.concatenate(list(map(np.arange, first, last)))
        datasets = np.repeat(np.arange(len(first)), np.subtract(last, first))
        order = np.argsort((rows + 0.5) / np.array(phase.weights, float)[datasets], kind="stable")[: stop - start]
        return Block(start, datasets[order], (rows + np.array(phase.taken)[datasets])[order])

    def global_positions(self, dataset: int, positions: Int64) -> Int64:
        """Find where the mixture has each of a dataset's positions. They must rise, and it must reach them."""
        found, done = np.empty_like(positions), 0
        while done < len(positions):
            block = self._block_with(dataset, int(positions[done]))
            places = np.flatnonzero(block.datasets == dataset)
            first = block.positions[places[0]]
            stop = int(positions.searchsorted(first + len(places)))
            found[done:stop] = block.start + places[positions[done:stop] - first]
            done = stop
        return found

    def _block_with(self, dataset: int, position: int) -> Block:
        """Lay out the block that has a dataset's position. When that falls due is right to a row for each dataset."""
        phase = next(phase for phase in reversed(self._phases) if phase.taken[dataset] <= position)
        row = position - phase.taken[dataset]
        due = (2 * row + 1) * sum(phase.weights) // (2 * phase.weights[dataset])
        block = self.block(phase.start + max(due - len(phase.weights), 0))
        while position not in block.positions[block.datasets == dataset]:
            block = self.block(block.start + len(block.datasets))
        return block

    def _place(self, position: int) -> tuple[_Phase, int, int]:
        phase = next(phase for phase in reversed(self._phases) if phase.start <= position)
        start = position - (position - phase.start) % _BLOCK
        return phase, start, min([start + _BLOCK, *(later.start for later in self._phases if later.start > position)])


def _whole(weights: Sequence[float]) -> list[int]:
    """Make weights whole numbers. Row counts stay exact, so that an epoch weighted by size has each row once."""
    if all(isinstance(weight, int) for weight in weights):
        return list(map(int, weights))
    return [max(round(weight / max(weights) * 2**32), int(weight > 0)) for weight in weights]


def _due(weights: list[int], count: int) -> list[int]:
    """Share the first `count` rows out among the datasets: an estimate from below, then the last few one by one."""
    total, early = sum(weights), max(count - len(weights), 0)
    taken = [(2 * early * weight + total - 1) // (2 * total) for weight in weights]
    waiting = [(Fraction(2 * taken[dataset] + 1, weight), dataset) for dataset, weight in enumerate(weights) if weight]
    heapq.heapify(waiting)
    for _ in range(count - sum(taken)):
        dataset = waiting[0][1]
        taken[dataset] += 1
        heapq.heapreplace(waiting, (Fraction(2 * taken[dataset] + 1, weights[dataset]), dataset))
    return taken
