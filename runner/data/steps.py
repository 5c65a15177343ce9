"""From a step to its rows, and back. Steps count from 0 here.

`BatchSchedule` gives a step's global positions. The mixture maps each to a dataset, and that dataset's order to a row.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from formats.documents import Int64
from runner.data.batch import PaddedRows, Pick, PlainRows, assemble, gather_plain
from runner.data.order import Mixture, Order, derive
from runner.data.rows import RowSet
from schemas.steps import check_weights

SKIPPED = -1


class _EpochSize(NamedTuple):
    """From `first_batch` on, epochs have this size."""

    first_batch: int
    first_position: int
    epoch_rows: int
    epoch_batches: int


class BatchSchedule:
    """Which global positions each step takes.

    Positions are cut into batches, of which an epoch's last may be short. A step takes the next batch, after any that
    a skip passes over. Where a fork adds datasets, an epoch of the new size starts.
    """

    def __init__(self, batch_size: int, epoch_rows: int) -> None:
        self._batch_size = batch_size
        self._sizes = [self._new_size(0, 0, epoch_rows)]
        self._skips: list[range] = []

    @property
    def epoch_steps(self) -> int:
        return self._sizes[-1].epoch_batches

    def skip(self, steps: range) -> None:
        """Pass over what these steps would take. Skips come in order, and before any `resize`."""
        self._skips.append(steps)

    def resize(self, step: int, epoch_rows: int) -> None:
        """Start an epoch of another size once `step` steps are done, unless epochs have that size by then."""
        batch = self._batches_before(step)
        if self._size_at(batch).epoch_rows != epoch_rows:
            earlier = [size for size in self._sizes if size.first_batch < batch]
            self._sizes = [*earlier, self._new_size(batch, self._position(batch), epoch_rows)]

    def positions(self, step: int) -> range:
        batch = self._batches_before(step + 1) - 1
        return range(self._position(batch), self._position(batch + 1))

    def reached(self, steps: int) -> int:
        """Give the position after the first `steps` steps."""
        return self._position(self._batches_before(steps))

    def skipped(self, steps: int) -> list[range]:
        """List the positions that the first `steps` steps pass over."""
        starts = [skip.start for skip in self._skips if skip.start < steps]
        return [range(self.reached(step), self.positions(step).start) for step in starts]

    def ends_epoch(self, steps: int) -> bool:
        """Tell whether the last of the first `steps` steps takes an epoch's last batch."""
        batches = self._batches_before(steps)
        size = self._size_at(max(batches - 1, 0))
        return (batches - size.first_batch) % size.epoch_batches == 0

    def steps_of(self, positions: Int64) -> Int64:
        """Find the step that takes each position, or `SKIPPED`."""
        steps = np.empty_like(positions)
        for size in self._sizes:
            from_here = positions >= size.first_position
            epochs, within = np.divmod(positions[from_here] - size.first_position, size.epoch_rows)
            steps[from_here] = size.first_batch + epochs * size.epoch_batches + within // self._batch_size
        for skip in self._skips:
            steps[(skip.start <= steps) & (steps < skip.stop)] = SKIPPED
            steps[steps >= skip.stop] -= len(skip)
        return steps

    def _batches_before(self, steps: int) -> int:
        batches = steps
        for skip in self._skips:
            if skip.start < steps:
                batches += len(skip)
        return batches

    def _position(self, batch: int) -> int:
        size = self._size_at(batch)
        epoch, within = divmod(batch - size.first_batch, size.epoch_batches)
        return size.first_position + epoch * size.epoch_rows + within * self._batch_size

    def _size_at(self, batch: int) -> _EpochSize:
        for size in self._sizes[:0:-1]:
            if size.first_batch <= batch:
                return size
        return self._sizes[0]

    def _new_size(self, first_batch: int, first_position: int, epoch_rows: int) -> _EpochSize:
        return _EpochSize(first_batch, first_position, epoch_rows, -(-epoch_rows // self._batch_size))


def rank_share(count: int, rank: int, world_size: int) -> range:
    """Give this rank's part of `count` rows. The first ranks get one more where they do not divide."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Occurrences(NamedTuple):
    """For each time that a step takes one of some rows: the step, which of the rows, and the dataset's position."""

    steps: Int64
    rows: Int64
    positions: Int64


class Steps:
    """The rows of every step of a run or a `Loader`. Any thread may ask for `rows`."""

    def __init__(self, row_sets: Sequence[RowSet], batch_size: int, seed: int, window: int) -> None:
        """Mix the datasets by size, until `reweight` says otherwise."""
        self.row_sets, self.batch_size = list(row_sets), batch_size
        self.keys = [derive(seed, number) for number in range(len(row_sets))]
        self.orders = [
            Order(row_set.counts, row_set.shards.table.size, window, derive(key, 0))
            for row_set, key in zip(row_sets, self.keys, strict=True)
        ]
        self.schedule = BatchSchedule(batch_size, sum(order.total for order in self.orders))
        self.prefetch_limit = [math.inf] * len(row_sets)  # No shard is fetched ahead for a position from here on.
        self._mixture = Mixture(self._for_all((), len(row_sets)))
        self._laid_out = range(0)
        self._columns = np.empty((4, 0), np.int64)
        self._windows = {row_set: range(0) for row_set in row_sets if row_set.shards.is_remote}
        self._gathered: dict[tuple[int, range], PlainRows] = {}
        self._may_gather = not self._windows
        self._lock = threading.Lock()
        group = [row_set.shards.open for row_set in row_sets]
        for open_shards in group:  # They share one limit of memory maps, so only one thread at a time may read them.
            open_shards.group = group

    def reweight(self, step: int, weights: Sequence[float], datasets: int | None = None) -> None:
        """Mix by other weights once `step` steps are done: all datasets, or only the first so many. Call in order."""
        count = datasets or len(self.orders)
        self.schedule.resize(step, sum(order.total for order in self.orders[:count]))
        self._mixture.change(self.schedule.reached(step), self._for_all(weights, count))
        self._laid_out = range(0)
        self._gathered.clear()

    def reached(self, steps: int) -> list[int]:
        """Give each dataset's position after the first `steps` steps."""
        return self._mixture.taken(self.schedule.reached(steps))

    def taken(self, steps: int) -> list[int]:
        """Count the rows that each dataset gives to the first `steps` steps."""
        counts = np.array(self.reached(steps))
        for skipped in self.schedule.skipped(steps):
            counts -= np.subtract(self._mixture.taken(skipped.stop), self._mixture.taken(skipped.start))
        return list(map(int, counts))

    def occurrences(self, dataset: int, shards: Int64, rows: Int64, steps: int) -> Iterator[Occurrences]:
        """Find when the first `steps` steps take these rows of a dataset, an epoch at a time. It inverts `picks`."""
        order, reached = self.orders[dataset], self.reached(steps)[dataset]
        for epoch in range(-(-reached // order.total)):
            positions = order.positions_of(epoch, shards, rows)
            chosen = np.argsort(positions)[: np.count_nonzero(positions < reached)]
            found = self.schedule.steps_of(self._mixture.global_positions(dataset, positions[chosen]))
            chosen = chosen[found != SKIPPED]
            yield Occurrences(found[found != SKIPPED], chosen, positions[chosen])

    def picks(self, step: int, share: range) -> list[Pick]:
        """Find a share of a step's rows. An epoch's last step has fewer than a batch."""
        located = self._locate(self._positions(step, share)).T.tolist()
        return [(self.row_sets[number], shard, row, self.keys[number], at) for number, shard, row, at in located]

    def rows(self, step: int, share: range, ahead: int = 0) -> PaddedRows:
        """Read a share of a step. Plain rows on a disk are read together with those of up to `ahead` later steps.

        Checking the shards' files for changes takes as long as reading one step, and is then done once for all.
        """
        first = self.row_sets[0]
        with self._lock:
            if ahead and self._may_gather and (step, share) not in self._gathered:
                self._gather(range(step, step + 1 + ahead), share)
            if plain := self._gathered.pop((step, share), None):
                return plain.padded(first.pad)
            picks = self.picks(step, share)
            if self._windows:
                self._prefetch_shards(picks)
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
        return self.schedule.positions(step)[share.start : share.stop]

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
            chosen = datasets == dataset
            shards[chosen], rows[chosen] = self.orders[dataset].locate(positions[chosen])
        self._columns = np.array([datasets, shards, rows, positions])
        self._laid_out = range(start, start + len(datasets))

    def _prefetch_shards(self, picks: list[Pick]) -> None:
        """Have the cache fetch the shards of each remote dataset's window, and of its next."""
        first_positions = {row_set: position for row_set, *_, position in reversed(picks)}
        for row_set, position in first_positions.items():
            if row_set not in self._windows or position in self._windows[row_set]:
                continue
            dataset = self.row_sets.index(row_set)
            now, self._windows[row_set] = self.orders[dataset].window(position)
            following = self._windows[row_set].stop
            ahead = self.orders[dataset].window(following)[0] if following < self.prefetch_limit[dataset] else []
            row_set.shards.keep(now, ahead)

    def _for_all(self, weights: Sequence[float], count: int) -> list[float]:
        """Give each dataset a weight, from those of the first `count`. With none they mix by size."""
        absent = [0] * (len(self.orders) - count)
        if not len(weights):
            return [*(order.total for order in self.orders[:count]), *absent]
        check_weights(weights, count, "--weights")
        return [*map(float, weights), *absent]


# For each version of the order that a run may have recorded, what gives its steps.
ORDERS = {1: Steps}
