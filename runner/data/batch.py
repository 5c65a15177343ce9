"""A step's rows as tensors."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from formats.documents import Int64, Mask, offsets_of
from formats.shard.reader import Shard
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet, document_lengths
from runner.data.shuffle import derive
from schemas.errors import DamagedError

if TYPE_CHECKING:
    from torch import Tensor

# A row to read: its set, shard and number there, then the key and the position that seed its objective.
# A step has many, and a plain tuple costs a fifth of a named one.
Pick = tuple[RowSet, int, int, int, int]


def _tensor(array: Any) -> "Tensor":
    import torch

    return torch.from_numpy(array)


class Batch:
    """CPU tensors of shape (rows, seq_len), all int64 but `prefix`. The last three are computed on first use.

    A target of -100 takes no loss. Segments count from 1 in each row, and 0 is padding. A query sees a key
    when both have the same non-zero segment and the key is not later, or both are prefix.
    """

    def __init__(self, inputs: Int64, targets: Int64, lengths: list[list[int]], prefix: Mask | None) -> None:
        self.inputs, self.targets = _tensor(inputs), _tensor(targets)
        self._lengths, self._prefix, self._shape = lengths, prefix, inputs.shape

    @cached_property
    def _runs(self) -> tuple[Int64, Int64]:
        """The length and the number of each segment, with each row's padding as its last."""
        lengths = [length for row in self._lengths for length in (*row, self._shape[1] - sum(row))]
        numbers = [number for row in self._lengths for number in (*range(1, len(row) + 1), 0)]
        return np.array(lengths, np.int64), np.array(numbers, np.int64)

    @cached_property
    def segments(self) -> "Tensor":
        lengths, numbers = self._runs
        return _tensor(np.repeat(numbers, lengths).reshape(self._shape))

    @cached_property
    def positions(self) -> "Tensor":
        lengths, numbers = self._runs
        positions = np.arange(lengths.sum())
        positions -= np.repeat(offsets_of(lengths)[:-1], lengths)
        if lengths[numbers == 0].any():
            positions *= np.repeat(numbers > 0, lengths)
        return _tensor(positions.reshape(self._shape))

    @cached_property
    def prefix(self) -> "Tensor":
        return _tensor(np.zeros(self._shape, bool) if self._prefix is None else self._prefix)


def assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> Batch:
    """Make a batch of `rows` rows: the picks, then padding.

    The shards' files are looked at before, since reading a map past a cut kills the process, and again after, since
    what was written meanwhile was not checked.
    """
    in_use = set(map(itemgetter(0, 1), picks))
    _drop_changed(in_use)
    batch = _assemble(picks, rows, seq_len, pad)
    return _assemble(picks, rows, seq_len, pad) if _drop_changed(in_use) else batch


def _drop_changed(shards: set[tuple[RowSet, int]]) -> bool:
    dropped = [row_set.shards.drop_if_changed(index) for row_set, index in shards]
    return any(dropped)


def _assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> Batch:
    both = np.empty((2, rows, seq_len), np.int64)
    inputs, targets = both[0], both[1]
    lengths, prefix = _fill_plain(picks, inputs, targets), None
    if lengths is None:
        lengths, prefix = _fill_any(picks, inputs, targets)
    lengths += [[]] * (rows - len(picks))
    if sum(map(sum, lengths)) < rows * seq_len:
        for place, filled in enumerate(map(sum, lengths)):
            inputs[place, filled:], targets[place, filled:] = pad, IGNORE
    return Batch(inputs, targets, lengths, prefix)


def _fill_any(picks: Sequence[Pick], inputs: Int64, targets: Int64) -> tuple[list[list[int]], Mask | None]:
    """Fill in rows one by one. Return their segments' lengths, and the prefix flags if any row has them."""
    lengths = []
    prefix: Mask | None = None
    for place, (row_set, index, number, key, position) in enumerate(picks):
        seed = 0 if row_set.objective.is_causal else derive(key, position)
        row = row_set.shards.read(index, row_set.row, index, number, seed)
        filled = len(row.inputs)
        inputs[place, :filled], targets[place, :filled] = row.inputs, row.targets
        lengths.append(row.lengths)
        if row.prefix is not None:
            if prefix is None:
                prefix = np.zeros(inputs.shape, bool)
            prefix[place, :filled] = row.prefix
    return lengths, prefix


def _fill_plain(picks: Sequence[Pick], inputs: Int64, targets: Int64) -> list[list[int]] | None:
    """Fill in the commonest batch, causal concat rows of plain text, in one gather from the maps.

    Return the segments' lengths, or None for any other batch. `_fill_any` gives the same rows at a tenth of the speed.
    """
    row_sets = {pick[0] for pick in picks}
    if len({row_set.width for row_set in row_sets}) != 1 or not all(row_set.is_plain for row_set in row_sets):
        return None
    seq_len = inputs.shape[1]
    try:
        shards = [pick[0].shards.open[pick[1]] for pick in picks]
        if any(map(attrgetter("has_targets"), shards)):
            return None
        starts = [pick[2] * seq_len for pick in picks]
        tokens, short = Shard.gather(shards, starts, seq_len + 1)
        lengths = [[seq_len]] * len(picks)
        for place, count in short.items():
            lengths[place] = [count - 1]
        if picks[0][0].config.document_mask:
            stretches = zip(shards, starts, lengths, strict=True)
            lengths = [document_lengths(shard, start, start + filled) for shard, start, (filled,) in stretches]
    except DamagedError:  # `_fill_any` fetches a cached copy again, or raises.
        return None
    inputs[: len(picks)], targets[: len(picks)] = tokens[:, :-1], tokens[:, 1:]
    return lengths
