"""Cut texts into passages, and keep a bounded random choice of those."""

from collections.abc import Iterator
from itertools import compress

import msgspec
import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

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


def unspaced_size(passage: bytes) -> int:
    """Count the bytes of Chinese, Japanese and Thai, which have no spaces between their words."""
    if passage.isascii():
        return 0
    chinese_or_japanese = len(passage) - len(passage.translate(None, bytes(range(0xE3, 0xEA))))
    return 3 * (chinese_or_japanese + passage.count(b"\xe0\xb8") + passage.count(b"\xe0\xb9"))


def text_hash(passage: bytes, seed: int) -> float:
    """Give a number from 0 to 1, which is the same for each copy of a passage."""
    return xxhash.xxh3_64_intdigest(passage, seed) / 2**64


class Choice(msgspec.Struct):
    """Passages in the order of their keys, each with the number of its group. None from `limit` on has been kept."""

    passages: list[bytes]
    keys: list[float]
    groups: list[int]
    limit: float


class Reservoir:
    """The passages with the lowest keys that fit into `capacity` bytes, in whatever order they are added.

    The lowest is always kept, and only one of those with the same key.
    """

    def __init__(self, capacity: int, limit: float = np.inf) -> None:
        self.capacity, self._limit, self.size = capacity, limit, 0
        self._passages: list[bytes] = []
        self._keys, self._groups, self._costs = [np.empty(0)], [np.empty(0, np.int64)], [np.empty(0, np.int64)]

    @property
    def is_full(self) -> bool:
        self._trim()
        return self.size > max(0.9 * self.capacity - _LONGEST, 0)

    def add(self, passages: list[bytes], keys: Keys, groups: ArrayLike) -> None:
        is_low = keys < self._limit
        if not (chosen := list(compress(passages, is_low))):
            return
        self._passages += chosen
        self._keys.append(keys[is_low])
        self._groups.append(np.broadcast_to(groups, len(keys))[is_low])
        self._costs.append(np.fromiter(map(len, chosen), np.int64).clip(_LEAST_COST))
        self.size += int(self._costs[-1].sum())
        if self.size > 1.25 * self.capacity:
            self._trim()

    def merge(self, other: Choice) -> None:
        self._limit = min(self._limit, other.limit)
        self.add(other.passages, np.array(other.keys), other.groups)

    def choice(self) -> Choice:
        self._trim()
        return Choice(self._passages, self._keys[0].tolist(), self._groups[0].tolist(), self._limit)

    def _trim(self) -> None:
        keys, order = np.unique(np.concatenate(self._keys), return_index=True)
        groups, costs = np.concatenate(self._groups)[order], np.concatenate(self._costs)[order]
        fitting = max(1, int(np.cumsum(costs).searchsorted(self.capacity, "right")))
        if fitting < len(keys):
            self._limit = min(self._limit, float(keys[fitting]))
        count = int(keys.searchsorted(self._limit))
        self._passages = [self._passages[number] for number in order[:count].tolist()]
        self._keys, self._groups, self._costs = [keys[:count]], [groups[:count]], [costs[:count]]
        self.size = int(self._costs[0].sum())
