"""The rows of each global step: the mixture chooses a dataset, and that dataset's order a row."""

import math
import threading
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from runner.data.batch import Batch, Pick, PlainRows, assemble, gather_plain
from runner.data.mixture import Mixture
from runner.data.order import Order
from runner.data.rows import RowSet
from runner.data.shards import share_one_bound
from runner.data.shuffle import derive
from schemas.errors import SettingsError


def rank_share(count: int, rank: int, world_size: int) -> range:
    """Give this rank's part of `count` rows. The first ranks get one more where they do not divide."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Steps:
    """Steps count from 0 here. Any thread may ask for a `batch`."""

    def __init__(
        self, row_sets: Sequence[RowSet], batch_size: int, seed: int, window: int, weights: Sequence[float]
    ) -> None:
        self.row_sets, self.batch_size = list(row_sets), batch_size
        self._keys = [derive(seed, number) for number in range(len(row_sets))]
        self.orders = [
            Order(row_set.counts, row_set.shards.table.size, window, derive(key, 0))
            for row_set, key in zip(row_sets, self._keys, strict=True)
        ]
        self.epoch_rows = sum(order.total for order in self.orders)
        self.epoch_steps = -(-self.epoch_rows // batch_size)
        self.horizon = [math.inf] * len(row_sets)  # No shard is fetched ahead for a position from here on.
        self._mixture = Mixture(self._checked(weights))
        self._laid_out = range(0)
        self._columns: list[list[Any]] = []
        self._windows = {row_set: range(0) for row_set in row_sets if row_set.shards.is_remote}
        self._gathered: dict[tuple[int, range], PlainRows] = {}
        self._may_gather = not self._windows
        self._lock = threading.Lock()
        share_one_bound([row_set.shards for row_set in row_sets])

    def reweight(self, step: int, weights: Sequence[float]) -> None:
        self._mixture.change(self._position(step), self._checked(weights))
        self._laid_out = range(0)
        self._gathered.clear()

    def taken(self, steps: int) -> list[int]:
        """Count the rows that each dataset gives to the first `steps` steps."""
        return self._mixture.taken(self._position(steps))

    def picks(self, step: int, share: range) -> list[Pick]:
        """Find a share of a step's rows. An epoch's last step has fewer than a batch."""
        first = self._position(step)
        position, stop = first + share.start, min(first + share.stop, self._position(step + 1))
        picks: list[Pick] = []
        while position < stop:
            if position not in self._laid_out:
                self._lay_out(position)
            wanted = slice(position - self._laid_out.start, stop - self._laid_out.start)
            picks += zip(*[column[wanted] for column in self._columns], strict=True)
            position = self._laid_out.stop
        return picks

    def batch(self, step: int, share: range, ahead: int = 0) -> Batch:
        """Read a share of a step. Plain rows on a disk are read together with those of up to `ahead` later steps.

        That spreads the looks at the shards' files, which otherwise take as long as the rows, over all those steps.
        """
        first = self.row_sets[0]
        with self._lock:
            if ahead and self._may_gather and (step, share) not in self._gathered:
                self._gather(range(step, step + 1 + ahead), share)
            if plain := self._gathered.pop((step, share), None):
                return plain.as_batch(len(share), first.pad)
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
        """Read some steps' rows at once. Where that does not work, each step is read alone from then on."""
        self._gathered.clear()
        by_step = [self.picks(step, share) for step in steps]
        plain = gather_plain(list(chain.from_iterable(by_step)), self.row_sets[0].config.seq_len)
        if plain is None:
            self._may_gather = False
            return
        edges = pairwise(accumulate(map(len, by_step), initial=0))
        self._gathered = {(step, share): plain.part(*rows) for step, rows in zip(steps, edges, strict=True)}

    def _position(self, step: int) -> int:
        epoch, within = divmod(step, self.epoch_steps)
        return epoch * self.epoch_rows + within * self.batch_size

    def _lay_out(self, position: int) -> None:
        """Find the rows of some thousand positions at once. Columns of numbers give the garbage collector no work."""
        start, datasets, positions = self._mixture.block(position)
        shards, rows = np.empty((2, len(datasets)), np.int64)
        for dataset in np.flatnonzero(np.bincount(datasets)).tolist():
            drawn = datasets == dataset
            shards[drawn], rows[drawn] = self.orders[dataset].locate(positions[drawn])
        row_sets = list(map(self.row_sets.__getitem__, datasets.tolist()))
        keys = list(map(self._keys.__getitem__, datasets.tolist()))
        self._columns = [row_sets, shards.tolist(), rows.tolist(), keys, positions.tolist()]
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

    def _checked(self, weights: Sequence[float]) -> list[float]:
        if not len(weights):
            return [order.total for order in self.orders]
        in_range = all(0 <= weight < math.inf for weight in weights)
        if len(weights) != len(self.row_sets) or not in_range or not any(weights):
            raise SettingsError(
                f"--weights cannot be {list(weights)} for {len(self.row_sets)} datasets. "
                "Give one for each, none negative and not all 0."
            )
        return list(map(float, weights))


# For each version of the order that a run may have recorded, what gives its steps.
ORDERS = {1: Steps}
