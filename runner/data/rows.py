"""One split of one dataset, as numbered rows. A row never crosses a shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.documents import Documents, Int64, Mask, spread
from formats.shard.header import SectionType
from formats.shard.reader import Shard
from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from runner.data.objectives import IGNORE, OBJECTIVES, Row, Seeds, to_rows
from runner.data.order import Keys, derive
from runner.data.packing import Packed, concat_range, concat_rows_of, count_concat, pack_whole
from runner.data.shards import Shards
from schemas.errors import SettingsError
from schemas.train import Packing, RowConfig
from schemas.units import plural

ADDED = -1  # In place of a target's place in its shard, for an id that the objective adds.

_KEPT_PACKINGS = 256  # At least. A step can draw on two windows, and must find all their shards packed.


class RowSet:
    """`counts[i]` is shard i's rows, and `slots` the places in all rows that are not padding."""

    def __init__(
        self,
        snapshot: Snapshot,
        split: str,
        config: RowConfig,
        first_extra_id: int,
        tokenizer: Callable[[], Tokenizer],
        window: int = 0,
    ) -> None:
        """Count the rows. `tokenizer` loads the model's, and `window` is the bytes of shards that are shuffled."""
        self.snapshot, self.split, self.config = snapshot, split, config
        self.shards, self._name = Shards(snapshot, split), f"Split {split!r} of {snapshot.layout.root}"
        kind, stored = snapshot.manifest.kind, snapshot.manifest.tokenizer
        self.packing: Packing = config.packing or ("concat" if kind == "text" else "whole")
        self.overlong_rule = "split" if kind == "text" else config.overlong or "drop"
        self.pad, self.width = stored.eos_id or 0, stored.token_width
        self.objective = OBJECTIVES[config.objective](config, first_extra_id, tokenizer)
        self.objective.check(kind, self.packing, snapshot.layout.root)
        self.is_plain = self.packing == "concat" and not self.objective.is_seeded
        self.is_masked = config.document_mask or self.packing != "concat" or not self.objective.is_causal
        self._geometry = self.objective.geometry()
        most_in_window = int(np.sort(self.shards.table.size).cumsum().searchsorted(window)) + 1
        self._packed = lru_cache(max(_KEPT_PACKINGS, 2 * most_in_window))(self._pack)
        count = self._count_concat if self.packing == "concat" else self._count_whole
        self.counts, slots, pieces, self.overlong = count()
        self.slots = slots - round(pieces * self.objective.unused_slots())
        if self.overlong and kind != "text":
            self._check_overlong()
        if not self.counts.any():
            raise SettingsError(f"{self._name} has too few tokens for a row of {config.seq_len:,}. Add data.")

    @cached_property
    def text_size(self) -> "TextSize":
        return TextSize(self.snapshot.tokenizer, self.objective.marker_ids)

    def seed(self, key: int, position: int) -> int:
        """Give the seed of the objective, for the row at a position of the order that has this key."""
        return derive(key, position) if self.objective.is_seeded else 0

    def documents(self, shard: Shard, index: int, number: int) -> Documents:
        """Read what row `number` of shard `index` is made of."""
        ranges = self.ranges(shard, index, number)
        tokens = np.concatenate([shard.tokens(*bounds) for bounds in ranges])
        targets = _flags(shard, SectionType.TARGETS, ranges)
        prefix = _flags(shard, SectionType.PREFIX, ranges)
        if self.packing == "concat" and (self.config.document_mask or self.objective.needs_document_edges):
            lengths = _document_lengths(shard, *ranges[0])
        else:
            lengths = [stop - start for start, stop in ranges]
        return Documents(tokens, np.array(lengths), targets, prefix)

    def rows(self, contents: Sequence[Documents], seeds: Keys) -> list[Row]:
        """Make a row of each of these groups of documents."""
        rows = self._shaped(contents, seeds)
        return rows if self.is_masked else [Row(row.inputs, row.targets, [len(row.inputs)], row.prefix) for row in rows]

    def traced_row(self, shard: Shard, index: int, number: int, seed: int) -> tuple[Int64, Int64, list[int]]:
        """Trace a row's inputs and targets to their places in the shard, `ADDED` or `IGNORE`. Give its texts' lengths.

        Each token goes through the objective with its number in the bits above its id.
        """
        ranges, documents = self.ranges(shard, index, number), self.documents(shard, index, number)
        places = np.concatenate([[ADDED], *(np.arange(*bounds) for bounds in ranges)])
        numbered = replace(documents, tokens=np.arange(1, len(places)) << 32 | documents.tokens)
        (row,) = self._shaped([numbered], np.array([seed], np.uint64))
        lengths = [len(row.targets)] if self.packing == "concat" else row.lengths
        return places[row.inputs >> 32], np.where(row.targets == IGNORE, IGNORE, places[row.targets >> 32]), lengths

    def ranges(self, shard: Shard, index: int, number: int) -> list[tuple[int, int]]:
        """List the stretches of its shard's tokens that a row is made of."""
        if self.packing == "concat":
            return [concat_range(shard, number, self._geometry)]
        packed = self._packed(index)
        in_row = slice(packed.first[number], packed.first[number + 1])
        starts = packed.starts[in_row]
        return list(zip(starts.tolist(), (starts + packed.lengths[in_row]).tolist(), strict=True))

    def rows_with(self, shard: Shard, index: int, places: Int64) -> Int64:
        """List the rows of shard `index` that have the token at any of some rising places: the inverse of `ranges`."""
        if self.packing == "concat":
            rows = concat_rows_of(shard, places, self._geometry)
            return rows[: rows.searchsorted(self.counts[index])]
        packed = self._packed(index)
        has_one = places.searchsorted(packed.starts) < places.searchsorted(packed.starts + packed.lengths)
        owners, _ = spread(np.diff(packed.first))
        return np.unique(owners[has_one])

    def _shaped(self, contents: Sequence[Documents], seeds: Keys) -> list[Row]:
        counts = np.fromiter(map(len, contents), np.int64)
        documents = self.objective(Documents.joined(contents), Seeds.of(seeds, counts))
        return to_rows(documents, counts, joined=self.packing == "concat" and self.objective.joins_documents)

    def _count_concat(self) -> tuple[Int64, int, int, int]:
        """Count each shard's rows, and in all of them the slots, the pieces of documents, and the overlong ones."""
        table = self.shards.table
        rows, slots = count_concat(table, self._geometry)
        return rows, slots, int(table.documents.sum() + rows.sum()) - len(table), 0

    def _count_whole(self) -> tuple[Int64, int, int, int]:
        def count(index: int) -> tuple[int, int, int, int]:
            packed = self._packed(index)
            slots = int(self._geometry.slots(packed.lengths).sum())
            return len(packed.first) - 1, slots, len(packed.lengths), packed.overlong

        counts = np.array(list(storage.in_parallel(count, range(len(self.shards.table)), self.snapshot.layout.root)))
        slots, pieces, overlong = counts[:, 1:].sum(0).tolist()
        return counts[:, 0], slots, pieces, overlong

    def _pack(self, index: int) -> Packed:
        offsets = self.snapshot.open_shard(self.shards.table, index).offsets
        return pack_whole(offsets, self._geometry, self.overlong_rule)

    def _check_overlong(self) -> None:
        """Refuse to lose examples that the user did not ask to lose, and to make rows that have no target."""
        shards, rule = range(len(self.shards.table)), self.config.overlong
        if rule and any(self._count_targets(index)[0] for index in shards):
            return
        counts = np.array(list(storage.in_parallel(self._count_targets, shards, self.snapshot.layout.root, threads=4)))
        kept, targets, longest = counts[:, 0].sum(), counts[:, 1].sum(), counts[:, 2].max()
        cause, choice = f"with --overlong {rule} no row has a target", ""
        if not rule:
            cause = f"they hold {1 - kept / targets:.1%} of its targets"
            choice = ", or choose what to lose with --overlong drop or --overlong truncate"
        raise SettingsError(
            f"{self._name} has {plural(self.overlong, 'example')} longer than a row of {self.config.seq_len:,}, and "
            f"{cause}. Give --seq-len {longest} to fit them all{choice}."
        )

    def _count_targets(self, index: int) -> tuple[int, int, int]:
        """Count the targets of a shard's rows and of all its documents, and the slots of the longest document."""
        shard, packed = self.snapshot.open_shard(self.shards.table, index), self._packed(index)
        flags = shard.flags(SectionType.TARGETS, 0, shard.header.tokens)
        places = np.arange(shard.header.tokens) if flags is None else np.flatnonzero(flags)
        in_rows = places.searchsorted(packed.starts + packed.lengths) - places.searchsorted(packed.starts + 1)
        in_all = places.searchsorted(shard.offsets[1:]) - places.searchsorted(shard.offsets[:-1] + 1)
        return in_rows.sum(), in_all.sum(), self._geometry.slots(np.diff(shard.offsets)).max()


def _flags(shard: Shard, section: SectionType, ranges: list[tuple[int, int]]) -> Mask | None:
    if section not in shard.header.sections:
        return None
    return np.concatenate([flags for bounds in ranges if (flags := shard.flags(section, *bounds)) is not None])


def _document_lengths(shard: Shard, start: int, stop: int) -> list[int]:
    """Divide a stretch of tokens where its documents end."""
    first, last = shard.offsets.searchsorted(start + 1), shard.offsets.searchsorted(stop)
    edges = [start, *shard.offsets[first:last].tolist(), stop]
    return [end - begin for begin, end in pairwise(edges)]


class TextSize:
    """Special tokens and an objective's markers spell nothing, and nor does a space that a tokenizer puts first."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Sequence[int]) -> None:
        spelling = spelling_of(tokenizer) if tokenizer.files else None
        pieces = [*(spelling.pieces if spelling else ()), b""]  # The last stands for all ids beyond.
        self._sizes = np.array(list(map(len, pieces)))
        self._sizes.put(marker_ids, 0, mode="clip")
        self._is_special, self._may_add_space = np.zeros((2, len(pieces)), bool)
        if spelling and spelling.adds_space:
            self._is_special[spelling.specials] = True
            self._may_add_space[:] = [piece.startswith(b" ") for piece in pieces]

    def of(self, inputs: Int64, targets: Int64) -> int:
        """Count the bytes of UTF-8 in the targets of some rows."""
        is_target = targets != IGNORE
        inputs, targets = inputs[is_target], targets[is_target]
        added_spaces = self._is_special.take(inputs, mode="clip") & self._may_add_space.take(targets, mode="clip")
        return int(self._sizes.take(targets, mode="clip").sum() - added_spaces.sum())
