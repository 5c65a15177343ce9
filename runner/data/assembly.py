"""Read a step's rows from their shards, and pad them to one length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from formats.documents import Documents, Mask
from runner.data.batch import PaddedRows
from runner.data.objectives import IGNORE, Row
from runner.data.plain import PlainRows, gather_plain
from runner.data.rows import RowSet
from runner.data.segments import Segments
from runner.data.shards import from_unchanged_files
from runner.data.shuffle import derive_each

# A row to read: its set, shard and number there, then the key and the position that seed its objective.
# A step has many, and a plain tuple costs a fifth of a named one.
Pick = tuple[RowSet, int, int, int, int]

_TOKENS_AT_ONCE = 1 << 16  # Enough to hide the cost of numpy's calls, and few enough for a core's cache.


def assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> PaddedRows:
    """Make `rows` rows: the picks, then padding."""
    if 0 < rows == len(picks) and (plain := _as_plain(picks)):
        return plain.padded(pad)
    files = {(row_set.shards, index) for row_set, index, *_ in picks}
    return from_unchanged_files(files, lambda: _assemble_any(picks, rows, seq_len, pad))


def _as_plain(picks: Sequence[Pick]) -> PlainRows | None:
    row_sets = list(dict.fromkeys(pick[0] for pick in picks))
    columns = np.array([(row_sets.index(row_set), index, number) for row_set, index, number, _, _ in picks]).T
    return gather_plain(row_sets, *columns)


def _assemble_any(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> PaddedRows:
    inputs, targets = np.empty((2, rows, seq_len), np.int64)
    lengths: list[list[int]] = [[]] * rows
    prefix: Mask | None = None
    at_once = max(_TOKENS_AT_ONCE // seq_len, 1)
    for start in range(0, len(picks), at_once):
        for place, row in _shaped(picks, range(len(picks))[start : start + at_once]):
            filled, lengths[place] = len(row.inputs), row.lengths
            inputs[place, :filled], targets[place, :filled] = row.inputs, row.targets
            if row.prefix is not None:
                if prefix is None:
                    prefix = np.zeros(inputs.shape, bool)
                prefix[place, :filled] = row.prefix
    for place, filled in enumerate(map(sum, lengths)):
        if filled < seq_len:
            inputs[place, filled:], targets[place, filled:] = pad, IGNORE
    return PaddedRows(inputs, targets, Segments.of_lists(lengths, seq_len), prefix)


def _shaped(picks: Sequence[Pick], places: range) -> Iterator[tuple[int, Row]]:
    """Read some picks. Those of one set, whose shards store the same flags, go through its objective together."""
    groups: defaultdict[tuple[RowSet, bool, bool], dict[int, Documents]] = defaultdict(dict)
    for place in places:
        row_set, index, number, _, _ = picks[place]
        documents = row_set.shards.read(index, row_set.documents, index, number)
        groups[row_set, documents.targets is None, documents.prefix is None][place] = documents
    for (row_set, _, _), group in groups.items():
        keys, positions = np.array([picks[place][3:] for place in group], np.uint64).T
        yield from zip(group, row_set.rows(list(group.values()), derive_each(keys, positions)), strict=True)
