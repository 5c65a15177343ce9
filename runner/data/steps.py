"""The rows of each global step: the mixture chooses a dataset, and that dataset's order a row."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from formats.documents import Int64
from runner.data.assembly import Pick, PlainRows, assemble, gather_plain
from runner.data.batch import PaddedRows
from runner.data.course import SKIPPED, Course
from runner.data.mixture import Mixture
from runner.data.order import Order, derive
from runner.data.rows import RowSet
from runner.data.shards import share_one_bound
from schemas.steps import check_weights


def rank_share(count: int, rank: int, world_size: int) -> range:
    """Give this rank's part of `count` rows. The first ranks get one more where they do not divide."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Drawn(NamedTuple):
    """For each time that a step takes one of some rows: the step, which of the rows, and the dataset's position."""

    steps: Int64
    rows: Int64
    positions: Int64


class Steps:
    """Steps count from 0 here. Any thread may ask for `rows`."""

    def __init__(self, row_sets: Sequence[RowSet], batch_size: int, seed: int, window: int) -> None:
        """Mix the datasets by size, until `reweight` says otherwise."""
        self.row_sets, self.batch_size = list(row_sets), batch_size
        self.keys = [derive(seed, number) for number in range(len(row_sets))]
        self.orders = [
            Order(row_set.counts, row_set.shards.table.size, window, derive(key, 0))
            for row_set, key in zip(row_sets, self.keys, strict=True)
        ]
        self.course = Course(batch_size, sum(order.total for order in self.orders))
        self.horizon = [math.inf] * len(row_sets)  # No shard is fetched ahead for a position from here on.
        self._mixture = Mixture(self._for_all((), len(row_sets)))
        self._laid_out = range(0)
        self._columns = np.empty((4, 0), np.int64)
        self._windows = {row_set: range(0) for row_set in row_sets if row_set.shards.is_remote}
        self._gathered: dict[tuple[int, range], PlainRows] = {}
        self._may_gather = not self._windows
        self._lock = threading.Lock()
        share_one_bound([row_set.shards for row_set in row_sets])

    @property
    def epoch_steps(self) -> int:
        return self.course.epoch_steps

    def reweight(self, step: int, weights: Sequence[float], datasets: int | None = None) -> None:
        """Mix by other weights once `step` steps are done: all datasets, or only the first so many. Call in order."""
        count = datasets or len(self.orders)
        self.course.resize(step, sum(order.total for order in self.orders[:count]))
        self._mixture.change(self.course.reached(step), self._for_all(weights, count))
        self._laid_out = range(0)
        self._gathered.clear()

    def reached(self, steps: int) -> list[int]:
        """Give each dataset's position after the first `steps` steps."""
        return self._mixture.taken(self.course.reached(steps))

    def taken(self, steps: int) -> list[int]:
        """Count the rows that each dataset gives to the first `steps` steps."""
        counts = np.array(self.reached(steps))
        for skipped in self.course.skipped(steps):
            counts -= np.subtract(self._mixture.taken(skipped.stop), self._mixture.taken(skipped.start))
        return list(map(int, counts))

    def drawn(self, dataset: int, shards: Int64, rows: Int64, steps: int) -> Iterator[Drawn]:
        """Find when the first `steps` steps take these rows of a dataset, an epoch at a time. It inverts `picks`."""
        order, reached = self.orders[dataset], self.reached(steps)[dataset]
        for epoch in range(-(-reached // order.total)):
            positions = order.positions_of(epoch, shards, rows)
            chosen = np.argsort(positions)[: np.count_nonzero(positions < reached)]
            found = self.course.steps_of(self._mixture.global_positions(dataset, positions[chosen]))
            chosen = chosen[found != SKIPPED]
            yield Drawn(found[found != SKIPPED], chosen, positions[chosen])

    def picks(self, step: int, share: range) -> list[Pick]:
        """Find a share of a step's rows. An epoch's last step has fewer than a batch."""
        located = self._locate(self._positions(step, share)).T.tolist()
        return [(self.row_sets[number], shard, row, self.keys[number], at) for number, shard, row, at in located]

    def rows(self, step: int, share: range, ahead: int = 0) -> PaddedRows:
        """Read a share of a step. Plain rows on a disk are read together with those of up to `ahead` later steps.

        That spreads the looks at the shards' files, which otherwise take as long as the rows, over all those steps.
        """
        first = self.row_sets[0]
        with self._lock:
            if ahead and self._may_gather and (step, share) not in self._gathered:
                self._gather(range(step, step + 1 + ahead), share)
            if plain := self._gathered.pop((step, share), None):
                return plain.padded(first.pad)
            picks = self.picks(step, share)
            if self._windows:
                self._look_ahead(picks)
            return assemble(picks, len(share), first.config.seq_len, first.pad)

    def close(self) -> None:
        """Unmap every shard."""
        with self._lock:
            self._gathered.clear()
            for row_set in self.row_sets:
                row_set.shards.open.clear()

    def _gather(self, steps: range, share: range) -> None:
        """Read some steps' rows at once, up to one that has too few. If that fails, each is read alone from then on."""
        self._gathered.clear()
        shares = (self._positions(step, share) for step in steps)
        by_step = [self._locate(positions) for positions in takewhile(lambda found: len(found) == len(share), shares)]
        if not by_step or not share:
            return
        datasets, shards, rows, _ = np.concatenate(by_step, axis=1)
        plain = gather_plain(self.row_sets, datasets, shards, rows)
        if plain is None:
            self._may_gather = False
            return
        self._gathered = {(step, share): part for step, part in zip(steps, plain.split(len(share)), strict=False)}

    def _positions(self, step: int, share: range) -> range:
        return self.course.positions(step)[share.start : share.stop]

    def _locate(self, positions: range) -> Int64:
        """Give four numbers for each global position, as columns: a dataset, and a shard, row and position in it."""
        if not positions:
            return np.empty((4, 0), np.int64)
        parts, position = [], positions.start
        while position < positions.stop:
            if position not in self._laid_out:
                self._lay_out(position)
            parts.append(self._columns[:, position - self._laid_out.start : positions.stop - self._laid_out.start])
            position = self._laid_out.stop
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _lay_out(self, position: int) -> None:
        """Find the rows of some thousand positions at once."""
        start, datasets, positions = self._mixture.block(position)
        shards, rows = np.empty((2, len(datasets)), np.int64)
        for dataset in np.flatnonzero(np.bincount(datasets)).tolist():
            drawn = datasets == dataset
            shards[drawn], rows[drawn] = self.orders[dataset].locate(positions[drawn])
        self._columns = np.array([datasets, shards, rows, positions])
        self._laid_out = range(start, start + len(datasets))

    def _look_ahead(self, picks: list[Pick]) -> None:
        """Have the cache fetch the shards of each remote dataset's window, and of its next."""
        first_positions = {row_set: position for row_set, *_, position in reversed(picks)}
        for row_set, position in first_positions.items():
            if row_set not in self._windows or position in self._windows[row_set]:
                continue
            dataset = self.row_sets.index(row_set)
            now, self._windows[row_set] = self.orders[dataset].window(position)
            following = self._windows[row_set].stop
            ahead = self.orders[dataset].window(following)[0] if following < self.horizon[dataset] else []
            row_set.shards.focus(now, ahead)

    def _for_all(self, weights: Sequence[float], count: int) -> list[float]:
        """Give each dataset a weight, from those of the first `count`. With none they mix by size."""
        absent = [0] * (len(self.orders) - count)
        if not len(weights):
            return [*(order.total for order in self.orders[:count]), *absent]
        check_weights(weights, count, "--weights")
        return [*map(float, weights), *absent]


# For each version of the order that a run may have recorded, what gives its steps.
ORDERS = {1: Steps}
