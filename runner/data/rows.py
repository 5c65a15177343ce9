"""One split of one dataset, as numbered rows. A row never crosses a shard."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.documents import Documents, Int64, Mask
from formats.shard.header import SectionType
from formats.shard.reader import Shard
from runner.data.objectives import OBJECTIVES, Row, to_row
from runner.data.packing import Packed, pack_whole
from runner.data.shards import Shards
from schemas.errors import SettingsError
from schemas.train import Packing, RowConfig

_KEPT_PACKINGS = 256  # At least. A step can draw on two windows, and must find all their shards packed.


class RowSet:
    """`counts[i]` is shard i's rows, and `slots` the places in all rows that are not padding."""

    def __init__(self, snapshot: Snapshot, split: str, config: RowConfig, first_extra_id: int, window: int = 0) -> None:
        """Count the rows. `window` is the bytes of shards among which they will be shuffled."""
        self.snapshot, self.split, self.config = snapshot, split, config
        self.shards = Shards(snapshot, split)
        kind, tokenizer = snapshot.manifest.kind, snapshot.manifest.tokenizer
        self.packing: Packing = config.packing or ("concat" if kind == "text" else "whole")
        self.overlong_rule = "split" if kind == "text" else config.overlong
        self.pad, self.width = tokenizer.eos_id or 0, tokenizer.token_width
        self.objective = OBJECTIVES[config.objective](config, first_extra_id)
        self.objective.check(kind, self.packing, snapshot.layout.root)
        self.is_plain = self.packing == "concat" and self.objective.is_causal
        self.is_masked = config.document_mask or not self.is_plain
        self._geometry = self.objective.geometry()
        most_in_window = int(np.sort(self.shards.table.size).cumsum().searchsorted(window)) + 1
        self._packed = lru_cache(max(_KEPT_PACKINGS, 2 * most_in_window))(self._pack)
        count = self._count_concat if self.packing == "concat" else self._count_whole
        self.counts, self.slots, self.overlong = count()
        if not self.counts.any():
            raise self._no_rows()

    def row(self, shard: Shard, index: int, number: int, key: int) -> Row:
        """Make row `number` of shard `index`. `key` seeds the objective."""
        ranges, is_concat = self.ranges(index, number), self.packing == "concat"
        tokens = np.concatenate([shard.tokens(*bounds) for bounds in ranges])
        targets = _flags(shard, SectionType.TARGETS, ranges)
        prefix = _flags(shard, SectionType.PREFIX, ranges)
        if is_concat and (self.config.document_mask or self.objective.needs_document_edges):
            lengths = document_lengths(shard, *ranges[0])
        else:
            lengths = [stop - start for start, stop in ranges]
        documents = self.objective(Documents(tokens, np.array(lengths), targets, prefix), key)
        return to_row(documents, joined=is_concat and self.objective.joins_documents)

    def ranges(self, index: int, number: int) -> list[tuple[int, int]]:
        """List the stretches of its shard's tokens that a row is made of."""
        if self.packing == "concat":
            _, stride, overlap, _ = self._geometry
            return [(number * stride, min((number + 1) * stride + overlap, self.shards.table.tokens.item(index)))]
        packed = self._packed(index)
        in_row = slice(packed.first[number], packed.first[number + 1])
        starts = packed.starts[in_row]
        return list(zip(starts.tolist(), (starts + packed.lengths[in_row]).tolist(), strict=True))

    def _count_concat(self) -> tuple[Int64, int, int]:
        geometry, tokens = self._geometry, self.shards.table.tokens
        rows = geometry.pieces(tokens)
        full = int(geometry.slots(np.array([geometry.stride + geometry.overlap]))[0])
        last = (tokens - (rows - 1) * geometry.stride)[rows > 0]
        return rows, int(rows.sum() - len(last)) * full + int(geometry.slots(last).sum()), 0

    def _count_whole(self) -> tuple[Int64, int, int]:
        def count(index: int) -> tuple[int, int, int]:
            packed = self._packed(index)
            return len(packed.first) - 1, int(self._geometry.slots(packed.lengths).sum()), packed.overlong

        counts = np.array(list(storage.in_parallel(count, range(len(self.shards.table)), self.snapshot.layout.root)))
        return counts[:, 0], int(counts[:, 1].sum()), int(counts[:, 2].sum())

    def _pack(self, index: int) -> Packed:
        offsets = self.snapshot.open_shard(self.shards.table, index).offsets
        return pack_whole(offsets, self._geometry, self.overlong_rule)

    def _no_rows(self) -> SettingsError:
        cause = f"all {self.overlong:,} documents are longer than a row" if self.overlong else "it has too few tokens"
        return SettingsError(
            f"Split {self.split!r} of {self.snapshot.layout.root} gives no row of {self.config.seq_len:,}: {cause}. "
            "Raise --seq-len, give --overlong truncate, or add data."
        )


def _flags(shard: Shard, section: SectionType, ranges: list[tuple[int, int]]) -> Mask | None:
    runs = [flags for bounds in ranges if (flags := shard.flags(section, *bounds)) is not None]
    return np.concatenate(runs) if runs else None


def document_lengths(shard: Shard, start: int, stop: int) -> list[int]:
    """Divide a stretch of tokens where its documents end."""
    first, last = shard.offsets.searchsorted(start + 1), shard.offsets.searchsorted(stop)
    edges = [start, *shard.offsets[first:last].tolist(), stop]
    return [end - begin for begin, end in pairwise(edges)]
