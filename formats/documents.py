"""Many documents in flat arrays: the form in which tokens move between a tokenizer, a shard and an export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer[Any]]
Int64 = NDArray[np.int64]
Mask = NDArray[np.bool_]

_LEAST_SLICE = 256  # Tokens, on average, from which slices copy faster than a flag for each token selects.


def offsets_of(lengths: Ids | Sequence[int]) -> Int64:
    """Compute where each of consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spread(counts: Int64) -> tuple[Int64, Int64]:
    """Number the items of consecutive groups of these sizes: give each one's group, and its place in that."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - offsets_of(counts)[groups]


def places_of(starts: Int64, lengths: Int64) -> Int64:
    """List every place in some runs, each of which has a start and a length."""
    places = np.repeat(starts - offsets_of(lengths)[:-1], lengths)
    places += np.arange(len(places))
    return places


@dataclass(frozen=True)
class Documents:
    """`targets` and `prefix` have a flag for each token. Without them, every token is a target and none is prefix."""

    tokens: Ids
    lengths: Int64
    targets: Mask | None = None
    prefix: Mask | None = None

    @classmethod
    def of(
        cls, documents: Sequence[Ids], dtype: Any = np.uint32, bos: int | None = None, eos: int | None = None
    ) -> "Documents":
        """Join documents in one copy, with `bos` before each and `eos` after it."""
        before, after = ([] if token is None else [np.array([token], dtype)] for token in (bos, eos))
        parts: list[Any] = [*before, None, *after] * len(documents)
        stride = 1 + len(before) + len(after)
        parts[len(before) :: stride] = documents
        tokens = np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.empty(0, dtype)
        return cls(tokens, np.fromiter(map(len, documents), np.int64, len(documents)) + stride - 1)

    @classmethod
    def joined(cls, parts: Sequence["Documents"]) -> "Documents":
        """Join groups of documents. Where only some have flags, the others get those that go without saying."""
        has_targets = any(part.targets is not None for part in parts)
        has_prefix = any(part.prefix is not None for part in parts)
        return cls(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.target_flags() for part in parts]) if has_targets else None,
            np.concatenate([part.prefix_flags() for part in parts]) if has_prefix else None,
        )

    @classmethod
    def paired(cls, inputs: "Documents", targets: "Documents") -> "Documents":
        """Follow each input with its target. The input is the prefix, and the target takes the loss."""
        runs = np.stack([inputs.lengths, targets.lengths], axis=1).ravel()
        is_target = np.repeat(np.tile([False, True], len(inputs)), runs)
        tokens = np.empty(len(is_target), np.result_type(inputs.tokens, targets.tokens))
        tokens[~is_target], tokens[is_target] = inputs.tokens, targets.tokens
        return cls(tokens, inputs.lengths + targets.lengths, is_target, ~is_target)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Int64:
        return offsets_of(self.lengths)

    def target_flags(self) -> Mask:
        return np.ones(len(self.tokens), bool) if self.targets is None else self.targets

    def prefix_flags(self) -> Mask:
        return np.zeros(len(self.tokens), bool) if self.prefix is None else self.prefix

    def unpaired(self) -> tuple["Documents", "Documents"]:
        """Part the inputs from the targets again."""
        is_target = self.target_flags()
        targets = np.add.reduceat(is_target, self.offsets[:-1], dtype=np.int64)
        return Documents(self.tokens[~is_target], self.lengths - targets), Documents(self.tokens[is_target], targets)

    def split(self) -> list[Ids]:
        return [self.tokens[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def slice(self, start: int, stop: int) -> "Documents":
        return self._take(itemgetter(slice(self.offsets[start], self.offsets[stop])), self.lengths[start:stop])

    def select(self, keep: Mask) -> "Documents":
        if keep.all():
            return self
        edges = self.offsets[np.flatnonzero(np.diff(keep, prepend=False, append=False))].tolist()
        if not edges or len(edges) * _LEAST_SLICE > len(self.tokens):
            return self._take(itemgetter(np.repeat(keep, self.lengths)), self.lengths[keep])
        runs = list(map(slice, edges[::2], edges[1::2]))
        return self._take(lambda values: np.concatenate([values[run] for run in runs]), self.lengths[keep])

    def take(self, numbers: Int64) -> "Documents":
        """Copy one document or more, in any order."""
        starts, lengths = self.offsets[numbers], self.lengths[numbers]
        if len(numbers) * _LEAST_SLICE > 4 * lengths.sum():
            return self._take(itemgetter(places_of(starts, lengths)), lengths)
        runs = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
        return self._take(lambda values: np.concatenate([values[run] for run in runs]), lengths)

    def replaced(self, numbers: Int64, others: "Documents") -> "Documents":
        """Put other documents in the place of some. None may have flags."""
        order = np.arange(len(self))
        order[numbers] = len(self) + np.arange(len(others))
        return Documents.joined([self, others]).take(order)

    def _take(self, pick: Callable[[Any], Any], lengths: Int64) -> "Documents":
        targets, prefix = (None if flags is None else pick(flags) for flags in (self.targets, self.prefix))
        return Documents(pick(self.tokens), lengths, targets, prefix)
