"""A step's rows, as numpy arrays or as torch's tensors."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, Mask, offsets_of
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


class PaddedRows(NamedTuple):
    """Rows of one length. `lengths` are those of each row's segments, after which comes padding."""

    inputs: Int64
    targets: Int64
    lengths: list[list[int]]
    prefix: Mask | None


def _as_tensor(array: NDArray[Any]) -> "Tensor":
    import torch

    return torch.from_numpy(array)


_CONVERTERS: dict[Framework, Callable[[NDArray[Any]], Any]] = {"torch": _as_tensor, "numpy": np.asarray}


class Batch(Generic[ArrayType]):
    """Arrays of shape (rows, seq_len), all int64 but `prefix`. All but `inputs` and `targets` are made on first use.

    A target of -100 takes no loss. Segments count from 1 in each row, and 0 is padding. A query sees a key
    when both have the same non-zero segment and the key is not later, or both are prefix.
    """

    def __init__(
        self,
        inputs: Int64,
        targets: Int64,
        lengths: list[list[int]],
        prefix: Mask | None,
        framework: Framework = "torch",
    ) -> None:
        self._framework, self._lengths, self._prefix, self._shape = framework, lengths, prefix, inputs.shape
        self.inputs, self.targets = self._converted(inputs), self._converted(targets)

    @cached_property
    def segments(self) -> ArrayType:
        lengths, numbers = self._runs
        return self._converted(np.repeat(numbers, lengths).reshape(self._shape))

    @cached_property
    def positions(self) -> ArrayType:
        lengths, numbers = self._runs
        positions = np.arange(lengths.sum())
        positions -= np.repeat(offsets_of(lengths)[:-1], lengths)
        if lengths[numbers == 0].any():
            positions *= np.repeat(numbers > 0, lengths)
        return self._converted(positions.reshape(self._shape))

    @cached_property
    def prefix(self) -> ArrayType:
        return self._converted(np.zeros(self._shape, bool) if self._prefix is None else self._prefix)

    @cached_property
    def cu_seqlens(self) -> ArrayType:
        """The int32 edges of the segments over the flattened rows. A row's padding counts as one, so all is covered."""
        lengths, _ = self._runs
        return self._converted(offsets_of(lengths[lengths > 0]).astype(np.int32))

    @property
    def max_seqlen(self) -> int:
        """The longest stretch between two of `cu_seqlens`."""
        lengths, _ = self._runs
        return int(lengths.max(initial=0))

    def to(self, device: Any, non_blocking: bool = False) -> "Batch[ArrayType]":
        """Make a batch that has every field on a torch device."""
        return self._with_each(lambda field: field.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch[ArrayType]":
        """Make a batch that has every field in pinned memory, as `DataLoader(pin_memory=True)` asks."""
        return self._with_each(lambda field: field.pin_memory())

    @cached_property
    def _runs(self) -> tuple[Int64, Int64]:
        """The length and the number of each segment, with each row's padding as its last."""
        lengths = [length for row in self._lengths for length in (*row, self._shape[1] - sum(row))]
        numbers = [number for row in self._lengths for number in (*range(1, len(row) + 1), 0)]
        return np.array(lengths, np.int64), np.array(numbers, np.int64)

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
