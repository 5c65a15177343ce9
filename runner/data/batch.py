"""A step's rows as tensors."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch

from formats.documents import Int64, Mask, offsets_of
from formats.shard import Shard
from runner.data.objectives import IGNORE
from runner.data.shuffle import derive
from runner.data.source import Source, document_lengths
from schemas.errors import DamagedError

# A row to read: its source, shard and number there, then the key and the position that seed its objective.
# A step has many, and a plain tuple costs a fifth of a named one.
Pick = tuple[Source, int, int, int, int]


class Batch:
    """CPU tensors of shape (rows, seq_len), all int64 but `prefix`. The last three are computed on first use.

    A target of -100 takes no loss. Segments count from 1 in each row, and 0 is padding. A query sees a key
    when both have the same non-zero segment and the key is not later, or both are prefix.
    """

    def __init__(self, inputs: Int64, targets: Int64, lengths: list[list[int]], prefix: Mask | None) -> None:
        self.inputs, self.targets = torch.from_numpy(inputs), torch.from_numpy(targets)
        self._lengths, self._prefix, self._shape = lengths, prefix, inputs.shape

    @cached_property
    def _runs(self) -> tuple[Int64, Int64]:
        """The length and the number of each segment, with each row's padding as its last."""
        lengths = [length for row in self._lengths for length in (*row, self._shape[1] - sum(row))]
        numbers = [number for row in self._lengths for number in (*range(1, len(row) + 1), 0)]
        return np.array(lengths, np.int64), np.array(numbers, np.int64)

    @cached_property
    def segments(self) -> torch.Tensor:
        lengths, numbers = self._runs
        return torch.from_numpy(np.repeat(numbers, lengths).reshape(self._shape))

    @cached_property
    def positions(self) -> torch.Tensor:
        lengths, numbers = self._runs
        positions = np.arange(lengths.sum())
        positions -= np.repeat(offsets_of(lengths)[:-1], lengths)
        if lengths[numbers == 0].any():
            positions *= np.repeat(numbers > 0, lengths)
        return torch.from_numpy(positions.reshape(self._shape))

    @cached_property
    def prefix(self) -> torch.Tensor:
        return torch.from_numpy(np.zeros(self._shape, bool) if self._prefix is None else self._prefix)


def assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> Batch:
    """A batch of `rows` rows: the picks, then padding."""
    both = np.empty((2, rows, seq_len), np.int64)
    inputs, targets = both[0], both[1]
    prefix: Mask | None = None
    lengths = _fill_plain(picks, inputs, targets)
    if lengths is None:
        lengths = []
        for at, (source, index, number, key, position) in enumerate(picks):
            seed = derive(key, position) if source.config.objective != "causal" else 0
            row = source.shards.read(index, source.row, index, number, seed)
            filled = len(row.inputs)
            inputs[at, :filled], targets[at, :filled] = row.inputs, row.targets
            lengths.append(row.lengths)
            if row.prefix is not None:
                prefix = np.zeros((rows, seq_len), bool) if prefix is None else prefix
                prefix[at, :filled] = row.prefix
    lengths += [[]] * (rows - len(picks))
    if sum(map(sum, lengths)) < rows * seq_len:
        for at, filled in enumerate(map(sum, lengths)):
            inputs[at, filled:], targets[at, filled:] = pad, IGNORE
    return Batch(inputs, targets, lengths, prefix)


def _fill_plain(picks: Sequence[Pick], inputs: Int64, targets: Int64) -> list[list[int]] | None:
    """The commonest batch, causal concat rows of plain text, in one gather from the maps. Returns the segments'
    lengths, or None for any other batch: the general path gives the same rows, at a tenth of the speed."""
    sources = {pick[0] for pick in picks}
    if len({source.width for source in sources}) != 1 or not all(source.is_plain for source in sources):
        return None
    seq_len = inputs.shape[1]
    try:
        shards, starts = [pick[0].shards.open[pick[1]] for pick in picks], [pick[2] * seq_len for pick in picks]
        if any(map(attrgetter("has_targets"), shards)):
            return None
        tokens, short = Shard.gather(shards, starts, seq_len + 1)
        lengths = [[seq_len]] * len(picks)
        for at, count in short.items():
            lengths[at] = [count - 1]
        if picks[0][0].config.document_mask:
            places = zip(shards, starts, lengths, strict=True)
            lengths = [document_lengths(shard, start, start + own[0]) for shard, start, own in places]
    except DamagedError:  # The general path fetches a cached copy again, or raises.
        return None
    inputs[: len(picks)], targets[: len(picks)] = tokens[:, :-1], tokens[:, 1:]
    return lengths
