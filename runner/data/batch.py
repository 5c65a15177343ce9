"""Build a batch: read a step's rows from their shards, pad them to one length, and give them as arrays or tensors.

The commonest rows, causal `concat` rows of plain text, take a fast path: one gather from the memory maps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from formats.documents import Documents, Ids, Int64, Mask, offsets_of, places_of, spread
from formats.shard.reader import Shard
from runner.data.objectives import IGNORE, Row
from runner.data.order import derive_each
from runner.data.rows import RowSet
from runner.data.shards import from_unchanged_files
from schemas.errors import DamagedError, SettingsError

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import TypeVar

    ArrayType = TypeVar("ArrayType", default=Tensor)
else:  # A default for a type variable needs Python 3.13.
    from typing import TypeVar

    ArrayType = TypeVar("ArrayType")

Framework = Literal["torch", "numpy"]
Style = Literal["tokenmill", "transformers"]  # Of a stream: batches, or dicts.
# A row to read: its set, shard and number there, then the key and the position that seed its objective.
# A step has many, and a plain tuple costs a fifth of a named one.
Pick = tuple[RowSet, int, int, int, int]

_FIELDS = ("inputs", "targets", "positions", "segments", "prefix", "cu_seqlens")
_TOKENS_AT_ONCE = 1 << 16  # Enough to hide the cost of numpy's calls, and few enough for a core's cache.
_SHARD_BITS = 32


class Segments(NamedTuple):
    """The runs of each row in turn: its segments, numbered from 1, and then its padding as 0, even if it has none."""

    lengths: Int64
    numbers: Int64

    @classmethod
    def of(cls, lengths: Int64, counts: Int64, seq_len: int) -> "Segments":
        """Lay out rows that have `counts` segments each, of these lengths in turn."""
        rows, places = spread(counts + 1)
        is_segment = places < counts[rows]
        runs = np.empty_like(places)
        runs[is_segment] = lengths
        runs[~is_segment] = seq_len - np.diff(offsets_of(lengths)[offsets_of(counts)])
        return cls(runs, (places + 1) * is_segment)

    def split(self, size: int) -> list["Segments"]:
        """Cut the rows into groups of this size."""
        row_ends = np.flatnonzero(self.numbers == 0) + 1
        edges = pairwise([0, *row_ends[size - 1 :: size].tolist()])
        return [Segments(self.lengths[start:stop], self.numbers[start:stop]) for start, stop in edges]


class PaddedRows(NamedTuple):
    """Rows of one length. Padding follows each row's segments."""

    inputs: Int64
    targets: Int64
    segments: Segments
    prefix: Mask | None


@lru_cache(4)
def _position_runs(seq_len: int) -> tuple[memoryview, memoryview]:
    """Give the positions of the longest segment and of the longest padding. Copying them is faster than computing."""
    return np.arange(seq_len, dtype=np.int64).data, np.zeros(seq_len, np.int64).data


class Batch(Generic[ArrayType]):
    """Arrays of shape (rows, seq_len), all int64 but `prefix`. All but `inputs` and `targets` are made on first use.

    A target of -100 takes no loss. Segments count from 1 in each row, and 0 is padding. A query sees a key
    when both have the same non-zero segment and the key is not later, or both are prefix.
    """

    def __init__(
        self, inputs: Int64, targets: Int64, segments: Segments, prefix: Mask | None, framework: Framework = "torch"
    ) -> None:
        self._framework, self._runs, self._prefix, self._shape = framework, segments, prefix, inputs.shape
        self.inputs, self.targets = self._converted(inputs), self._converted(targets)

    def __iter__(self) -> Iterator[ArrayType]:
        """Give `inputs` and `targets`. Lightning finds a batch's size in them."""
        return iter((self.inputs, self.targets))

    @cached_property
    def segments(self) -> ArrayType:
        """Each token's segment."""
        return self._converted(self._runs.numbers.repeat(self._runs.lengths).reshape(self._shape))

    @cached_property
    def positions(self) -> ArrayType:
        """Each token's position in its segment."""
        counting, zeros = _position_runs(self._shape[1])
        runs = zip(self._runs.lengths.tolist(), self._runs.numbers.tolist(), strict=True)
        joined = bytearray().join([(counting if number else zeros)[:length] for length, number in runs if length])
        return self._converted(np.frombuffer(joined, np.int64).reshape(self._shape))

    @cached_property
    def prefix(self) -> ArrayType:
        """Whether each token attends both ways."""
        return self._converted(np.zeros(self._shape, bool) if self._prefix is None else self._prefix)

    @cached_property
    def cu_seqlens(self) -> ArrayType:
        """The int32 edges of the segments over the flattened rows. A row's padding counts as one, so all is covered."""
        lengths = self._runs.lengths
        return self._converted(offsets_of(lengths[lengths > 0]).astype(np.int32))

    @property
    def max_seqlen(self) -> int:
        """The longest stretch between two of `cu_seqlens`."""
        return int(self._runs.lengths.max(initial=0))

    def to(self, device: Any, non_blocking: bool = False) -> "Batch[ArrayType]":
        """Make a batch that has every field on a torch device."""
        return self._with_each(lambda field: field.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch[ArrayType]":
        """Make a batch that has every field in pinned memory, as `DataLoader(pin_memory=True)` asks."""
        return self._with_each(lambda field: field.pin_memory())

    def _converted(self, array: NDArray[Any]) -> ArrayType:
        if self._framework == "numpy":
            return cast(ArrayType, array)
        import torch

        return cast(ArrayType, torch.from_numpy(array))

    def _with_each(self, change: Callable[["Tensor"], "Tensor"]) -> "Batch[ArrayType]":
        if self._framework != "torch":
            raise SettingsError(
                "This batch holds numpy arrays, which have no device. Move each field, as with `jax.device_put`."
            )
        changed = {name: change(getattr(self, name)) for name in _FIELDS}
        batch = object.__new__(type(self))
        vars(batch).update(vars(self) | changed)
        return batch


def assemble(picks: Sequence[Pick], rows: int, seq_len: int, pad: int) -> PaddedRows:
    """Make `rows` rows: the picks, then padding."""
    if 0 < rows == len(picks):
        row_sets = list(dict.fromkeys(pick[0] for pick in picks))
        columns = np.array([(row_sets.index(row_set), index, number) for row_set, index, number, _, _ in picks]).T
        if plain := gather_plain(row_sets, *columns):
            return plain.padded(pad)
    files = {(row_set.shards, index) for row_set, index, *_ in picks}
    return from_unchanged_files(files, lambda: _assemble_any(picks, rows, seq_len, pad))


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
    flat, counts = np.fromiter(chain.from_iterable(lengths), np.int64), np.fromiter(map(len, lengths), np.int64)
    return PaddedRows(inputs, targets, Segments.of(flat, counts, seq_len), prefix)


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


class PlainRows(NamedTuple):
    """Rows that are copied out of their shards. Each has one token more than a batch's row."""

    tokens: Ids
    segments: Segments
    short: dict[int, int]  # The places that are filled, in each row that is not full.

    def split(self, size: int) -> list["PlainRows"]:
        """Cut the rows into groups of this size."""
        tokens = self.tokens.reshape(-1, size, self.tokens.shape[1])
        groups = [PlainRows(*group, {}) for group in zip(tokens, self.segments.split(size), strict=True)]
        for row, filled in self.short.items():
            groups[row // size].short[row % size] = filled
        return groups

    def padded(self, pad: int) -> PaddedRows:
        inputs, targets = self.tokens[:, :-1].astype(np.int64), self.tokens[:, 1:].astype(np.int64)
        for row, filled in self.short.items():
            inputs[row, filled:], targets[row, filled:] = pad, IGNORE
        return PaddedRows(inputs, targets, self.segments, None)


def gather_plain(row_sets: Sequence[RowSet], datasets: Int64, shards: Int64, numbers: Int64) -> PlainRows | None:
    """Read the row with each number, from its dataset's shard. Give None unless all the rows are plain."""
    codes = datasets << _SHARD_BITS | shards
    distinct = sorted(set(codes.tolist()))
    owners = np.searchsorted(distinct, codes)
    pairs = [divmod(code, 1 << _SHARD_BITS) for code in distinct]
    in_use = {row_sets[dataset] for dataset, _ in pairs}
    if len({row_set.width for row_set in in_use}) != 1 or not all(row_set.is_plain for row_set in in_use):
        return None
    files, config = [(row_sets[dataset].shards, shard) for dataset, shard in pairs], row_sets[0].config

    def read() -> PlainRows | None:
        opened = [split.open[index] for split, index in files]
        return _gather(opened, owners, numbers * config.seq_len, config.seq_len, config.document_mask)

    try:
        return from_unchanged_files(files, read)
    except DamagedError:  # Reading the rows one by one fetches a cached copy again, or raises.
        return None


def _gather(shards: list[Shard], owners: Int64, starts: Int64, seq_len: int, is_masked: bool) -> PlainRows | None:
    if any(shard.has_targets for shard in shards):
        return None
    tokens, counts = Shard.gather(list(map(shards.__getitem__, owners.tolist())), starts.tolist(), seq_len + 1)
    short, filled = {row: count - 1 for row, count in counts.items()}, np.full(len(starts), seq_len)
    filled[list(short)] = list(short.values())
    if is_masked:
        return PlainRows(tokens, _by_documents(shards, owners, starts, filled, seq_len), short)
    return PlainRows(tokens, Segments.of(filled, np.ones_like(filled), seq_len), short)


def _by_documents(shards: list[Shard], owners: Int64, starts: Int64, filled: Int64, seq_len: int) -> Segments:
    """Give each document of a row a segment. Each shard's index is searched once, for all its rows."""
    order = np.argsort(owners)
    first_rows = offsets_of(np.bincount(owners)).tolist()
    bounds = np.column_stack([starts + 1, starts + filled])[order]
    found = np.concatenate(
        [shard.offsets.searchsorted(bounds[a:b]) for shard, (a, b) in zip(shards, pairwise(first_rows), strict=True)]
    )
    inner_counts = found[:, 1] - found[:, 0]  # Of the documents that start after their row does.
    documents, first_documents = places_of(found[:, 0], inner_counts), offsets_of(inner_counts)[first_rows].tolist()
    inner_starts = np.concatenate(
        [shard.offsets[documents[a:b]] for shard, (a, b) in zip(shards, pairwise(first_documents), strict=True)]
    )
    row_edges = offsets_of(filled)  # With the rows joined, and no padding between them.
    inner_edges = inner_starts + np.repeat((row_edges[:-1] - starts)[order], inner_counts)
    edges = np.sort(np.concatenate([row_edges, inner_edges]))
    return Segments.of(np.diff(edges), np.diff(edges.searchsorted(row_edges)), seq_len)
