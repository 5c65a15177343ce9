"""Cut texts into passages, and keep a bounded random choice of those."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

_LONGEST = 4096  # Bytes.
_LEAST_COST = 32  # Bytes that a passage counts as, since each takes memory beside its text.

Keys = NDArray[np.float64]


def passages_of(text: bytes) -> Iterator[bytes]:
    """Cut a text after a line, or else before a space, or else between two characters."""
    start = 0
    while len(text) - start > _LONGEST:
        least, most = start + _LONGEST // 2, start + _LONGEST
        stop = text.rfind(b"\n", least, most) + 1 or text.rfind(b" ", least, most)
        if stop < 0:
            stop = character_start(text, most)
        yield text[start:stop]
        start = stop
    if text:
        yield text[start:]


def character_start(text: bytes, place: int) -> int:
    while text[place] & 0xC0 == 0x80:
        place -= 1
    return place


class Reservoir:
    """The passages with the lowest keys that fit into `capacity` bytes, in whatever order they are added.

    Each has the number of its `group`. The lowest is always kept.
    """

    def __init__(self, capacity: int, limit: float = np.inf) -> None:
        self._capacity, self._limit = capacity, limit
        self._passages: list[bytes] = []
        self._keys, self._groups, self._costs = [np.empty(0)], [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        self.size = 0

    def add(self, passages: list[bytes], keys: Keys, group: int = 0) -> None:
        is_low = keys < self._limit
        if not (chosen := list(compress(passages, is_low))):
            return
        self._passages += chosen
        self._keys.append(keys[is_low])
        self._groups.append(np.full(len(chosen), group))
        self._costs.append(np.fromiter(map(len, chosen), np.int64).clip(_LEAST_COST))
        self.size += int(self._costs[-1].sum())
        if self.size > 1.25 * self._capacity:
            self._trim(self._capacity)

    def take(self, capacity: float = np.inf) -> tuple[list[bytes], list[int]]:
        """Give the passages in the order of their keys, and their groups."""
        self._trim(min(capacity, self._capacity))
        return self._passages, self._groups[0].tolist()

    def _trim(self, capacity: float) -> None:
        keys, groups, costs = np.concatenate(self._keys), np.concatenate(self._groups), np.concatenate(self._costs)
        order = np.argsort(keys)
        count = max(1, int(np.cumsum(costs[order]).searchsorted(capacity, "right")))
        if count < len(order):
            self._limit, order = keys[order[count]], order[:count]
        self._passages = [self._passages[number] for number in order.tolist()]
        self._keys, self._groups, self._costs = [keys[order]], [groups[order]], [costs[order]]
        self.size = int(self._costs[0].sum())
