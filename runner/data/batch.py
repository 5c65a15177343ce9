"""A step's rows and their segments, as numpy arrays or as torch's tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask, offsets_of, spread
from schemas.errors import SettingsError

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import TypeVar

    ArrayType = TypeVar("ArrayType", default=Tensor)
else:  # A default for a type variable needs Python 3.13.
    from typing import TypeVar

    ArrayType = TypeVar("ArrayType")

Framework = Literal["torch", "numpy"]
Style = Literal["tokenmill", "transformers"]  # Of a stream: batches, or dicts.

_FIELDS = ("inputs", "targets", "positions", "segments", "prefix", "cu_seqlens")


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

    @classmethod
    def of_lists(cls, rows: Sequence[Sequence[int]], seq_len: int) -> "Segments":
        return cls.of(np.fromiter(chain.from_iterable(rows), np.int64), np.fromiter(map(len, rows), np.int64), seq_len)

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


def _as_tensor(array: NDArray[Any]) -> "Tensor":
    import torch

    return torch.from_numpy(array)


_CONVERTERS: dict[Framework, Callable[[NDArray[Any]], Any]] = {"torch": _as_tensor, "numpy": np.asarray}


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
        return self._converted(self._runs.numbers.repeat(self._runs.lengths).reshape(self._shape))

    @cached_property
    def positions(self) -> ArrayType:
        counting, zeros = _position_runs(self._shape[1])
        runs = zip(self._runs.lengths.tolist(), self._runs.numbers.tolist(), strict=True)
        joined = bytearray().join([(counting if number else zeros)[:length] for length, number in runs if length])
        return self._converted(np.frombuffer(joined, np.int64).reshape(self._shape))

    @cached_property
    def prefix(self) -> ArrayType:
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
        converted: ArrayType = _CONVERTERS[self._framework](array)
        return converted

    def _with_each(self, change: Callable[["Tensor"], "Tensor"]) -> "Batch[ArrayType]":
        if self._framework != "torch":
            raise SettingsError(
                "This batch holds numpy arrays, which have no device. Move each field, as with `jax.device_put`."
            )
        changed = {name: change(getattr(self, name)) for name in _FIELDS}
        batch = object.__new__(type(self))
        vars(batch).update(vars(self) | changed)
        return batch
