"""From batches to micro-batches on the device, read ahead in a thread and pinned for CUDA."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data import Batch
from runner.data.objectives import IGNORE
from runner.loss import MicroBatch
from runner.world import World

_AHEAD = 3
_TOKENS_A_PASS = {"cuda": 16_384, "cpu": 4096}


def micro_batch_size(asked: int | None, rows: int, seq_len: int, world: World) -> int:
    """For a rank with `rows` rows a step: what was asked, or equal passes of a size that suits the device."""
    passes = -(-rows // max(_TOKENS_A_PASS[world.device.type] // seq_len, 1))
    return min(asked, rows) if asked else -(-rows // passes)


def split(batch: Batch, size: int, masked: bool, world: World) -> list[MicroBatch]:
    """At least one micro-batch, since every rank joins every backward pass. Rows that are all padding are left out.

    Where shapes are compiled in, each is padded to the full size.
    """
    fields = [batch.inputs, batch.targets, batch.positions, *([batch.segments, batch.prefix] if masked else [])]
    rows = int(batch.segments[:, 0].count_nonzero())
    fixed = world.compiled or world.device.type == "cuda"
    total = max(-(-rows // size), 1) * size if fixed else max(rows, 1)
    if total != len(batch.inputs):
        fill = (IGNORE if field is batch.targets else 0 for field in fields)
        fields = [
            F.pad(field[:rows], (0, 0, 0, total - rows), value=own) for field, own in zip(fields, fill, strict=True)
        ]
    if world.device.type == "cuda":
        with torch.cuda.device(world.device):  # This thread would otherwise open a context on GPU 0.
            fields = [field.pin_memory() for field in fields]
    return [MicroBatch(*parts) for parts in zip(*(field.split(size) for field in fields), strict=True)]


def to_device(micro: MicroBatch, device: torch.device) -> MicroBatch:
    fields: list[Tensor] = [field.to(device, non_blocking=True) for field in micro if field is not None]
    return MicroBatch(*fields)


def read_ahead(
    make: Callable[[int], list[MicroBatch]], numbers: Iterable[int]
) -> Generator[list[MicroBatch], None, None]:
    """`map(make, numbers)`, a few ahead."""
    pool, rest = ThreadPoolExecutor(1), iter(numbers)
    pending: deque[Future[list[MicroBatch]]] = deque()
    try:
        while True:
            pending.extend(
                pool.submit(make, number) for _, number in zip(range(_AHEAD - len(pending)), rest, strict=False)
            )
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
