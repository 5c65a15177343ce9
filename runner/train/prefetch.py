"""From batches to micro-batches on the device: prefetched in a thread, and pinned for CUDA."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F

from formats import storage
from runner.data.batch import Batch
from runner.data.objectives import IGNORE
from runner.models.model import MicroBatch
from runner.train.ranks.world import World
from schemas.errors import DatasetError, StorageError, TokenmillError

T = TypeVar("T")

_AHEAD = 4
_TOKENS_A_PASS = {"cuda": 16_384, "cpu": 4096}


def micro_batch_size(asked: int | None, rows: int, seq_len: int, world: World) -> int:
    """Choose the rows of a pass, for a rank with `rows` a step: as asked, or in equal passes that suit the device."""
    if asked:
        return min(asked, rows)
    most_rows = max(_TOKENS_A_PASS[world.device.type] // seq_len, 1)
    passes = -(-rows // most_rows)
    return -(-rows // passes)


def micro_batches(batch: Batch, size: int, masked: bool, world: World) -> list[MicroBatch]:
    """Cut this rank's rows into micro-batches. There is always one, since every rank joins every backward pass.

    Rows that are all padding are left out. Where shapes are compiled in, each is then padded to the full size.
    """
    fields = [batch.inputs, batch.targets, batch.positions]
    if masked:
        fields += [batch.segments, batch.prefix]
    rows = int(batch.segments[:, 0].count_nonzero())
    has_fixed_shapes = world.compiled or world.device.type == "cuda"
    padded_rows = max(-(-rows // size), 1) * size if has_fixed_shapes else max(rows, 1)
    if padded_rows != len(batch.inputs):
        below = (0, 0, 0, padded_rows - rows)
        fields = [F.pad(field[:rows], below, value=IGNORE if field is batch.targets else 0) for field in fields]
    if world.device.type == "cuda":
        with torch.cuda.device(world.device):  # This thread would otherwise open a context on GPU 0.
            fields = [field.pin_memory() for field in fields]
    return [MicroBatch(*parts) for parts in zip(*(field.split(size) for field in fields), strict=True)]


def to_device(micro: MicroBatch, device: torch.device) -> MicroBatch:
    return MicroBatch(*(field.to(device, non_blocking=True) for field in micro if field is not None))


class Prefetcher(Generic[T]):
    """Calls `read` on each number in turn, in a thread that stays a few items ahead of `take`."""

    def __init__(self, read: Callable[[int], T], numbers: Iterable[int]) -> None:
        self._thread = storage.RequestThreads(1, ahead=True)
        self._submitted = (self._thread.submit(read, number) for number in numbers)
        self._queue = deque(islice(self._submitted, _AHEAD))
        self.fault: TokenmillError | None = None

    def fault_within(self, count: int) -> TokenmillError | None:
        """Wait for the next `count` items. If one's data cannot be read, stop reading and return the error.

        The items before that one can still be taken, so a run can save its last good step.
        """
        if self.fault is None:
            try:
                for future in islice(self._queue, count):
                    future.result()
            except (DatasetError, StorageError) as fault:
                self.fault = fault
                self.close()
        return self.fault

    def take(self) -> T:
        """Wait for the next item, or raise its error."""
        item = self._queue.popleft().result()
        if self.fault is None:
            self._queue.extend(islice(self._submitted, 1))
        return item

    def close(self) -> None:
        self._thread.abandon()
        self._thread.shutdown()
