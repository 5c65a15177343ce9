"""A step's rows as tensors."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from formats.documents import Int64, Mask, offsets_of
from formats.header import SectionType
from formats.shard import Shard
from runner.data.objectives import IGNORE
from runner.data.shuffle import derive
from runner.data.source import Source, document_lengths


class Pick(NamedTuple):
    """A row to read. `key` and `position` seed its objective."""

    source: Source
    shard: int
    row: int
    key: int
    position: int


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
    inputs, targets = np.empty((rows, seq_len), np.int64), np.empty((rows, seq_len), np.int64)
    lengths: list[list[int]] = [[] for _ in range(rows)]
    prefix: Mask | None = None
    for at, (source, index, number, key, position) in enumerate(picks):
        plain = source.shards.read(index, _plain_row, source, number) if source.is_plain else None
        if plain:
            tokens, lengths[at] = plain
            filled = len(tokens) - 1
            inputs[at, :filled], targets[at, :filled] = tokens[:-1], tokens[1:]
        else:
            seed = derive(key, position) if source.config.objective != "causal" else 0
            row = source.shards.read(index, source.row, index, number, seed)
            filled, lengths[at] = len(row.inputs), row.lengths
            inputs[at, :filled], targets[at, :filled] = row.inputs, row.targets
            if row.prefix is not None:
                prefix = np.zeros((rows, seq_len), bool) if prefix is None else prefix
                prefix[at, :filled] = row.prefix
        if filled < seq_len:
            inputs[at, filled:], targets[at, filled:] = pad, IGNORE
    inputs[len(picks) :], targets[len(picks) :] = pad, IGNORE
    return Batch(inputs, targets, lengths, prefix)


def _plain_row(shard: Shard, source: Source, number: int) -> tuple[Int64, list[int]] | None:
    """The commonest row, causal concat with every token a target, straight from the map. None for any other."""
    if SectionType.TARGETS in shard.header.sections:
        return None
    start = number * source.config.seq_len
    stop = min(start + source.config.seq_len, shard.header.tokens - 1)
    lengths = document_lengths(shard, start, stop) if source.config.document_mask else [stop - start]
    return shard.tokens(start, stop + 1), lengths  # type: ignore[return-value]
