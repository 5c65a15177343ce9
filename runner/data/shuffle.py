"""Randomness by integer arithmetic alone, so that an order never changes with numpy's version.

Any change here changes every run's data, and needs a new entry in `steps.ORDERS`.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6  # Even, so that the grid ends the way up that it began.


def keyed(key: int | Keys, values: int | Int64 | Keys) -> Keys:
    """Give a well-mixed key for each value: SplitMix64's output at that place in the key's stream."""
    mixed: Keys = np.atleast_1d(np.asarray(values).astype(np.uint64)) * _GOLDEN + np.asarray(key, np.uint64) + _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def derive(*parts: int) -> int:
    """Make one key from several numbers. They are mixed in turn, not added, so no two epochs or seeds coincide."""
    key = 0
    for part in parts:
        key = int(keyed(key, part)[0])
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
