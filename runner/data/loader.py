"""`Loader`: a step's number in, this rank's rows out. It holds no state that a resumed run would need."""

import math
import operator
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from formats.dataset import Snapshot
from formats.tokenizer.tokenizer import check_compatible
from runner.data.batch import Batch, Pick, assemble
from runner.data.mixture import Mixture
from runner.data.order import Order
from runner.data.shuffle import derive
from runner.data.source import Source, attach_cache
from schemas.errors import SettingsError
from schemas.settings import Config, Natural, Positive, Size, build
from schemas.train import DEFAULT_WINDOW, Objective, Overlong, Packing, RowConfig

Location = str | os.PathLike[str]


class _Settings(Config, frozen=True, kw_only=True):
    batch_size: Positive
    seed: Natural
    rank: Natural
    world_size: Positive
    shuffle_window: Size
    cache_size: Size | None


def rank_share(count: int, rank: int, world_size: int) -> range:
    """This rank's part of `count` rows. The first ranks get one more where they do not divide."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Steps:
    """The rows of each global step: the mixture chooses a dataset, and that dataset's order a row."""

    def __init__(
        self, sources: Sequence[Source], batch_size: int, seed: int, window: int, weights: Sequence[float]
    ) -> None:
        self.sources, self.batch_size = list(sources), batch_size
        self._keys = [derive(seed, number) for number in range(len(sources))]
        pairs = zip(sources, self._keys, strict=True)
        self.orders = [Order(source.rows, source.shards.table.size, window, derive(key, 0)) for source, key in pairs]
        self.epoch_rows = sum(order.total for order in self.orders)
        self.epoch_steps = -(-self.epoch_rows // batch_size)
        self.horizon = [math.inf] * len(sources)  # No shard is fetched ahead for a position from here on.
        self._mixture = Mixture(self._checked(weights))
        self._laid_out = range(0)
        self._columns: list[list[Any]] = []
        self._windows = {source: range(0) for source in sources if source.shards.is_remote}

    def reweight(self, step: int, weights: Sequence[float]) -> None:
        self._mixture.change(self._position(step), self._checked(weights))
        self._laid_out = range(0)

    def taken(self, steps: int) -> list[int]:
        """The rows that each dataset gives to the first `steps` steps."""
        return self._mixture.taken(self._position(steps))

    def picks(self, step: int, share: range) -> list[Pick]:
        """Those rows of a step. An epoch's last step has fewer than a batch."""
        first = self._position(step)
        position, stop = first + share.start, min(first + share.stop, self._position(step + 1))
        picks: list[Pick] = []
        while position < stop:
            if position not in self._laid_out:
                self._lay_out(position)
            own = slice(position - self._laid_out.start, stop - self._laid_out.start)
            picks += zip(*[column[own] for column in self._columns], strict=True)
            position = self._laid_out.stop
        return picks

    def batch(self, step: int, share: range) -> Batch:
        picks = self.picks(step, share)
        if self._windows:
            self._look_ahead(picks)
        return assemble(picks, len(share), self.sources[0].config.seq_len, self.sources[0].pad)

    def _position(self, step: int) -> int:
        epoch, within = divmod(step, self.epoch_steps)
        return epoch * self.epoch_rows + within * self.batch_size

    def _lay_out(self, position: int) -> None:
        """Find the rows of some thousand positions at once. Columns of numbers give the garbage collector no work."""
        start, numbers, positions = self._mixture.block(position)
        shards, rows = np.empty((2, len(numbers)), np.int64)
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            own = numbers == number
            shards[own], rows[own] = self.orders[number].locate(positions[own])
        sources, keys = (list(map(column.__getitem__, numbers.tolist())) for column in (self.sources, self._keys))
        self._columns = [sources, shards.tolist(), rows.tolist(), keys, positions.tolist()]
        self._laid_out = range(start, start + len(numbers))

    def _look_ahead(self, picks: list[Pick]) -> None:
        for source, position in {source: position for source, *_, position in reversed(picks)}.items():
            if source in self._windows and position not in self._windows[source]:
                number = self.sources.index(source)
                now, self._windows[source] = self.orders[number].window(position)
                following = self._windows[source].stop
                source.shards.focus(
                    now, self.orders[number].window(following)[0] if following < self.horizon[number] else []
                )

    def _checked(self, weights: Sequence[float]) -> list[float]:
        if not len(weights):
            return [order.total for order in self.orders]
        if (
            len(weights) != len(self.sources)
            or not all(0 <= weight < math.inf for weight in weights)
            or not any(weights)
        ):
            raise SettingsError(
                f"--weights cannot be {list(weights)} for {len(self.sources)} datasets. "
                "Give one for each, none negative and not all 0."
            )
        return list(map(float, weights))


class Loader:
    """Batches from one dataset, or from a mixture of several.

    `len(loader)` is the steps in an epoch, the same on every rank. `loader[step]` is this rank's rows of that
    step, from 0 on through later epochs. `batch_size` is global. docs/training.md describes each argument.
    """

    def __init__(
        self,
        url: Location | Sequence[Location],
        seq_len: int,
        batch_size: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        objective: Objective = "causal",
        packing: Packing | None = None,
        *,
        split: str = "train",
        document_mask: bool = False,
        weights: Sequence[float] | None = None,
        shuffle_window: int | str | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        overlong: Overlong = "drop",
        noise_density: float = 0.15,
        mean_span: float = 3.0,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "url")}
        given = {name: value.item() if isinstance(value, np.generic) else value for name, value in arguments.items()}
        given["shuffle_window"] = DEFAULT_WINDOW if shuffle_window is None else given["shuffle_window"]
        rows = build(RowConfig, {name: given[name] for name in RowConfig.__struct_fields__})
        settings = build(_Settings, {name: given[name] for name in _Settings.__struct_fields__})
        if rank >= world_size:
            raise SettingsError(f"rank {rank} is not below world_size {world_size}. Ranks count from 0.")
        snapshots = list(map(Snapshot.open, [url] if isinstance(url, str | os.PathLike) else url))
        if not snapshots:
            raise SettingsError("The list of datasets is empty. Give at least one.")
        if len(snapshots) > 1:
            check_compatible({snapshot.layout.root: snapshot.tokenizer for snapshot in snapshots})
        base = max(snapshot.manifest.tokenizer.vocab_size for snapshot in snapshots)
        sources = [Source(snapshot, split, rows, base) for snapshot in snapshots]
        self.vocab_size = base + sources[0].extra_ids
        self._steps = Steps(
            sources, settings.batch_size, settings.seed, settings.shuffle_window, () if weights is None else weights
        )
        self._share = rank_share(settings.batch_size, settings.rank, settings.world_size)
        folder = None if cache_dir is None else os.fspath(cache_dir)
        self._cache = attach_cache(sources, settings.shuffle_window, folder, settings.cache_size)
        self._again = partial(Loader, [snapshot.url for snapshot in snapshots], **arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, ()

    def __len__(self) -> int:
        return self._steps.epoch_steps

    def __getitem__(self, step: SupportsIndex) -> Batch:
        if (number := operator.index(step)) < 0:
            raise IndexError(f"step {number} is negative: steps count from 0")
        return self._steps.batch(number, self._share)

    def __iter__(self) -> Iterator[Batch]:
        """The first epoch."""
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Stop fetching ahead, and give up this loader's claim on the cache."""
        if self._cache:
            self._cache.close()
