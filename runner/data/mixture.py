"""Which dataset each global position draws from.

Row k of a dataset of weight w is due at time (k + 1/2) / w, and rows are taken as they fall due.
So every stretch keeps the proportions to within about a row, and any position is reached without a replay.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from formats.documents import Int64

_BLOCK = 4096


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
