"""Randomness by integer arithmetic alone, so that an order never changes with numpy's version.

Any change here changes every run's data, and needs a new entry in `steps.ORDERS`.
"""

from collections.abc import Callable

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
