"""Read a step's rows from their shards, and pad them to one length."""

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from formats.documents import Ids, Int64, Mask
from formats.shard.reader import Shard
from runner.data.batch import PaddedRows
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet, document_lengths
from schemas.errors import DamagedError

T = TypeVar("T")

# A row to read: its set, shard and number there, then the key and the position that seed its objective.
# A step has many, and a plain tuple costs a fifth of a named one.
Pick = tuple[RowSet, int, int, int, int]


class PlainRows(NamedTuple):
    """Causal concat rows of plain text, copied out of their shards. Each has one token more than a batch's row."""

    tokens: Ids
    lengths: list[list[int]]  # Of each row's segments.

    def part(self, start: int, stop: int) -> "PlainRows":
        return PlainRows(self.tokens[start:stop], self.lengths[start:stop])

    def padded(self, rows: int, pad: int) -> PaddedRows:
        count, seq_len = len(self.tokens), self.tokens.shape[1] - 1
        both = np.empty((2, rows, seq_len), np.int64)
        both[0, :count], both[1, :count] = self.tokens[:, :-1], self.tokens[:, 1:]
        return _padded(both[0], both[1], self.lengths, None, pad)


def assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> PaddedRows:
    """Make `rows` rows: the picks, then padding."""
    if plain := gather_plain(picks, seq_len):
        return plain.padded(rows, pad)
    return _from_unchanged_files(picks, lambda: _assemble_any(picks, rows, seq_len, pad))


def gather_plain(picks: Sequence[Pick], seq_len: int) -> PlainRows | None:
    """Read the commonest rows in one gather from the maps, ten times as fast as one by one. For others, give None."""
    row_sets = {pick[0] for pick in picks}
    if len({row_set.width for row_set in row_sets}) != 1 or not all(row_set.is_plain for row_set in row_sets):
        return None
    try:
        return _from_unchanged_files(picks, lambda: _gather(picks, seq_len))
    except DamagedError:  # Reading the rows one by one fetches a cached copy again, or raises.
        return None


def _from_unchanged_files(picks: Sequence[Pick], read: Callable[[], T]) -> T:
    """Read the picks, with a look at their shards' files on both sides.

    Reading a map past a cut kills the process, and what is written during the read has not been checked.
    """
    in_use = set(map(itemgetter(0, 1), picks))
    _drop_changed(in_use)
    result = read()
    return read() if _drop_changed(in_use) else result


def _drop_changed(shards: set[tuple[RowSet, int]]) -> bool:
    dropped = [row_set.shards.drop_if_changed(index) for row_set, index in shards]
    return any(dropped)


def _gather(picks: Sequence[Pick], seq_len: int) -> PlainRows | None:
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
    return PlainRows(tokens, lengths)


def _assemble_any(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> PaddedRows:
    inputs, targets = np.empty((2, rows, seq_len), np.int64)
    lengths = []
    prefix: Mask | None = None
    for place, (row_set, index, number, key, position) in enumerate(picks):
        row = row_set.shards.read(index, row_set.row, index, number, row_set.seed(key, position))
        filled = len(row.inputs)
        inputs[place, :filled], targets[place, :filled] = row.inputs, row.targets
        lengths.append(row.lengths)
        if row.prefix is not None:
            if prefix is None:
                prefix = np.zeros(inputs.shape, bool)
            prefix[place, :filled] = row.prefix
    return _padded(inputs, targets, lengths, prefix, pad)


def _padded(inputs: Int64, targets: Int64, lengths: list[list[int]], prefix: Mask | None, pad: int) -> PaddedRows:
    """Pad rows that are filled as far as their segments' `lengths` go."""
    lengths = lengths + [[]] * (len(inputs) - len(lengths))
    if sum(map(sum, lengths)) < inputs.size:
        for place, filled in enumerate(map(sum, lengths)):
            inputs[place, filled:], targets[place, filled:] = pad, IGNORE
    return PaddedRows(inputs, targets, lengths, prefix)
