"""One split of one dataset, as numbered rows. A row never crosses a shard."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.documents import Documents, Int64, Mask
from formats.header import SectionType
from formats.shard import Shard
from runner.data import objectives
from runner.data.cache import DEFAULT_SIZE, Cache, default_folder
from runner.data.objectives import Row, SpanCorruption
from runner.data.packing import Geometry, Packed, pack_whole
from runner.data.shards import Shards
from schemas.errors import SettingsError
from schemas.train import RowConfig
from schemas.units import format_size

_KEPT_PLANS = 256


class Source:
    """`rows[i]` counts shard i's rows, and `slots` the places in all rows that are not padding."""

    def __init__(self, snapshot: Snapshot, split: str, config: RowConfig, first_sentinel: int) -> None:
        self.snapshot, self.split, self.config = snapshot, split, config
        self.shards = Shards(snapshot, split)
        manifest, length = snapshot.manifest, config.seq_len
        self.packing = config.packing or ("concat" if manifest.kind == "text" else "whole")
        self.overlong_rule = "split" if manifest.kind == "text" else config.overlong
        self.pad, self.width = manifest.tokenizer.eos_id or 0, manifest.tokenizer.token_width
        self.is_plain = (self.packing, config.objective) == ("concat", "causal")
        self.is_masked = not self.is_plain or config.document_mask
        self._span = SpanCorruption(config.noise_density, config.mean_span, first_sentinel)
        self._geometry = Geometry(length, length, 1, lambda lengths: lengths - 1)
        if config.objective == "span":
            self._check_span()
            self._geometry = Geometry(length, self._span.most_raw(length), 0, self._span.slots)
        self._plan = lru_cache(_KEPT_PLANS)(self._pack)
        self.rows, self.slots, self.overlong = self._count_concat() if self.packing == "concat" else self._count_whole()
        if not self.rows.any():
            cause = (
                f"all {self.overlong:,} documents are longer than a row" if self.overlong else "it has too few tokens"
            )
            raise SettingsError(
                f"Split {split!r} of {snapshot.layout.root} gives no row of {length:,}: {cause}. "
                "Raise --seq-len, give --overlong truncate, or add data."
            )

    @property
    def extra_ids(self) -> int:
        """How many ids the objective uses from `first_sentinel` on."""
        return (
            1 + int(self._span.counts(np.array([self._geometry.stride]))[1][0])
            if self.config.objective == "span"
            else 0
        )

    def row(self, shard: Shard, index: int, number: int, key: int) -> Row:
        """Row `number` of shard `index`. `key` seeds the objective."""
        objective, ranges = self.config.objective, self.ranges(index, number)
        tokens = np.concatenate([shard.tokens(*bounds) for bounds in ranges])
        targets, prefix = (_flags(shard, kind, ranges) for kind in (SectionType.TARGETS, SectionType.PREFIX))
        if self.packing == "concat" and (self.config.document_mask or objective == "prefix"):
            lengths = document_lengths(shard, *ranges[0])
        else:
            lengths = [stop - start for start, stop in ranges]
        documents = Documents(tokens, np.array(lengths), targets, prefix)
        if objective == "span":
            return objectives.to_row(self._span(documents, key), joined=False)
        documents = objectives.prefix_lm(documents, key) if objective == "prefix" else objectives.causal(documents)
        return objectives.to_row(documents, joined=self.packing == "concat")

    def ranges(self, index: int, number: int) -> list[tuple[int, int]]:
        """The stretches of its shard's tokens that a row is made of."""
        if self.packing == "concat":
            _, stride, overlap, _ = self._geometry
            return [(number * stride, min((number + 1) * stride + overlap, self.shards.table.tokens.item(index)))]
        plan = self._plan(index)
        own = slice(plan.first[number], plan.first[number + 1])
        return list(zip(plan.starts[own].tolist(), (plan.starts[own] + plan.lengths[own]).tolist(), strict=True))

    def _check_span(self) -> None:
        if self.snapshot.manifest.kind != "text":
            raise SettingsError(
                f"--objective span hides parts of text, and {self.snapshot.layout.root} holds examples. "
                "Use causal or prefix."
            )
        if self.config.document_mask and self.packing == "concat":
            raise SettingsError(
                "A concat row under --objective span is one text. To keep documents apart, use --packing whole."
            )
        if self._span.most_raw(self.config.seq_len) < 2:
            raise SettingsError(
                f"--objective span does not fit a row of {self.config.seq_len}. Raise --seq-len to 16 or more."
            )

    def _count_concat(self) -> tuple[Int64, int, int]:
        geometry, tokens = self._geometry, self.shards.table.tokens
        rows = geometry.pieces(tokens)
        full = int(geometry.slots(np.array([geometry.stride + geometry.overlap]))[0])
        last = (tokens - (rows - 1) * geometry.stride)[rows > 0]
        return rows, int(rows.sum() - len(last)) * full + int(geometry.slots(last).sum()), 0

    def _count_whole(self) -> tuple[Int64, int, int]:
        def count(index: int) -> tuple[int, int, int]:
            plan = self._plan(index)
            return len(plan.first) - 1, int(self._geometry.slots(plan.lengths).sum()), plan.overlong

        counts = np.array(list(storage.in_parallel(count, range(len(self.shards.table)), self.snapshot.layout.root)))
        return counts[:, 0], int(counts[:, 1].sum()), int(counts[:, 2].sum())

    def _pack(self, index: int) -> Packed:
        return pack_whole(
            self.snapshot.open_shard(self.shards.table, index).offsets, self._geometry, self.overlong_rule
        )


def _flags(shard: Shard, kind: SectionType, ranges: list[tuple[int, int]]) -> Mask | None:
    runs = [flags for bounds in ranges if (flags := shard.flags(kind, *bounds)) is not None]
    return np.concatenate(runs) if runs else None


def document_lengths(shard: Shard, start: int, stop: int) -> list[int]:
    """How the index divides a stretch of tokens."""
    first, last = shard.offsets.searchsorted(start + 1), shard.offsets.searchsorted(stop)
    edges = [start, *shard.offsets[first:last].tolist(), stop]
    return [b - a for a, b in pairwise(edges)]


def attach_cache(
    sources: Sequence[Source], window: int, folder: str | None, size: int | None, validation: Sequence[Source] = ()
) -> Cache | None:
    """Give the remote sources one cache, after checking that it holds two windows of each.

    Validation reads its shards in turn, so one at a time must fit.
    """
    remote, held_out = ([own.shards for own in group if own.shards.is_remote] for group in (sources, validation))
    if not remote and not held_out:
        return None
    largest = [int(shards.table.size.max()) for shards in (*remote, *held_out)]
    windows = (
        min(int(own.table.size.sum()), 2 * max(window, most)) for own, most in zip(remote, largest, strict=False)
    )
    need = max(sum(windows), *largest)
    if size is not None and size < need:
        smaller = size // (2 * max(len(remote), 1))
        option = (
            f", or lower --shuffle-window to {smaller} (which changes the order)" if smaller >= max(largest) else ""
        )
        raise SettingsError(
            f"A cache of {format_size(size)} cannot hold two shuffle windows of each remote dataset. "
            f"Raise --cache-size to {need} ({format_size(need)}){option}."
        )
    cache = Cache(folder or default_folder(), size or max(need, DEFAULT_SIZE))
    for shards in (*remote, *held_out):
        shards.cache = cache
    return cache
