"""From batches to micro-batches on the device: read ahead in a thread, pinned for CUDA, and with notice of a fault."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from formats import storage
from runner.data.batch import Batch
from runner.data.objectives import IGNORE
from runner.models.model import MicroBatch
from runner.train.ranks.world import World
from schemas.errors import DatasetError, StorageError, TokenmillError

T = TypeVar("T")

DATA_FAULTS = (DatasetError, StorageError)
_AHEAD = 3
_TOKENS_A_PASS = {"cuda": 16_384, "cpu": 4096}
# The ranks hear of each other through a step's result, which they read once the next step is under way.
_NOTICE = 2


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
    fields: list[Tensor] = [field.to(device, non_blocking=True) for field in micro if field is not None]
    return MicroBatch(*fields)


def read_ahead(make: Callable[[int], T], numbers: Iterable[int]) -> Generator[T, None, None]:
    """Yield `make(number)` for each number, working a few ahead in a thread."""
    pool = storage.RequestThreads(1, ahead=True)
    submitted = (pool.submit(make, number) for number in numbers)
    try:
        pending = deque(islice(submitted, _AHEAD))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(submitted, 1))
    finally:
        pool.abandon()
        pool.shutdown()


class Supply:
    """Keeps two batches in hand, so that the run can save the last good step. `fault` is why it can read no more."""

    def __init__(self, batches: Iterator[list[MicroBatch]], world: World) -> None:
        self._batches, self._world = batches, world
        self._in_hand: deque[list[MicroBatch]] = deque()
        self.fault: TokenmillError | None = None

    def start(self) -> int | None:
        """Read the first batches. If some rank cannot, count the steps that all can take. Every rank must call."""
        for readable in range(_NOTICE):
            self._read_one()
            if self._world.any(self.fault is not None):
                return readable
        return None

    def take(self) -> tuple[list[MicroBatch], bool]:
        """Give the next step's batch, and tell whether this rank cannot read the step after next."""
        self._read_one()
        return self._in_hand.popleft(), self.fault is not None

    def _read_one(self) -> None:
        try:
            batch = next(self._batches, None)
        except DATA_FAULTS as fault:
            self.fault = fault
            return
        if batch is not None:
            self._in_hand.append(batch)
