"""One task: stream its pieces into shards, then write its receipt. It is safe to run twice, or late."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import xxhash

from formats import storage
from formats.documents import Documents, Int64, Mask
from formats.layout import Layout
from formats.shard_writer import ShardWriter
from pipelines.batch import BATCH_BYTES, Batch
from pipelines.kinds import Kind
from pipelines.reading import check_unchanged, place, read_piece
from schemas.errors import InputError, NotFoundError
from schemas.job import Job, Receipt, ShardEntry, Tally, Task, dump, load

_WRITE_AHEAD = 4 << 20


class _Encoded(NamedTuple):
    piece: int
    batch: Batch
    documents: Documents
    is_val: Mask


class _ShardSeries:
    """One split's shards. A shard ends before the document that would take it past the size."""

    def __init__(self, job: Job, split: str) -> None:
        self.entries: list[ShardEntry] = []
        self.cleanup = contextlib.ExitStack()
        self._job, self._split, self._layout = job, split, Layout(job.output)
        self._capacity = job.recipe.shard_size // job.tokenizer.token_width
        self._writer: ShardWriter | None = None
        self._handed_over = 0

    def add(self, documents: Documents, lines: Int64) -> None:
        start = 0
        while start < len(documents):
            room = self._capacity - (self._writer.tokens if self._writer else 0)
            stop = int(np.searchsorted(documents.offsets, documents.offsets[start] + room, "right")) - 1
            if stop <= start and self._writer:
                self.finish()
                continue
            stop = max(stop, start + 1)
            (self._writer or self._begin()).add(documents.slice(start, stop), lines[start:stop])
            if self._file.tell() - self._handed_over > _WRITE_AHEAD and storage.is_local(self._job.output):
                storage.write_ahead(self._file, self._handed_over)
                self._handed_over = self._file.tell()
            start = stop

    def finish(self) -> None:
        if self._writer:
            entry = self._writer.finish(self._split)
            self._file.close()
            storage.publish(self._path, self._layout.shard(entry.hash))
            self.cleanup.close()
            self.entries.append(entry)
            self._writer = None

    def _begin(self) -> ShardWriter:
        self._path = self.cleanup.enter_context(storage.staging(self._layout.at("shards")))
        self._file = self.cleanup.enter_context(open(self._path, "wb"))  # noqa: SIM115
        self._handed_over = 0
        self._writer = ShardWriter(self._file, self._job.tokenizer.token_width, self._job.tokenizer.fingerprint)
        return self._writer


def read_receipt(layout: Layout, key: str) -> Receipt | None:
    try:
        return load(storage.read(layout.receipt(key)), Receipt)
    except (NotFoundError, ValueError):
        return None


def reusable_receipt(job: Job, task: Task) -> Receipt | None:
    """The task's receipt from an earlier run, if all that it names is still there."""
    layout = Layout(job.output)
    receipt = read_receipt(layout, task.key)
    if receipt is None or receipt.key != task.key or len(receipt.tallies) != len(task.pieces):
        return None
    has_rejects = any(tally.rejected for tally in receipt.tallies)
    if has_rejects and not (job.skip_errors and storage.stat(layout.receipt_rejects(task.key))):
        return None
    sizes = (getattr(storage.stat(layout.shard(shard.hash)), "size", None) for shard in receipt.shards)
    return receipt if all(size == shard.size for size, shard in zip(sizes, receipt.shards, strict=True)) else None


def run_task(job: Job, task: Task, kind: Kind, threads: int, advance: Callable[[int], None]) -> Receipt:
    """Do the task on `threads` cores. `advance` hears of the input bytes done."""
    layout = Layout(job.output)
    series = {split: _ShardSeries(job, split) for split in ("train", "val")}
    tallies = [Tally() for _ in task.pieces]
    lines, reported, rejects = 0, 0, None
    with contextlib.ExitStack() as stack:
        for shards in series.values():
            stack.enter_context(shards.cleanup)
        encoded = stack.enter_context(contextlib.closing(_encoded(job, task, kind, threads)))
        for number, batch, documents, is_val in encoded:
            tally = tallies[number]
            for line, reason in sorted(batch.rejects):
                if not job.skip_errors:
                    raise InputError(
                        f"{place(task.pieces[number], line)}: {reason}. "
                        "Mend the record, or leave such records out with --on-error skip."
                    )
                rejects = rejects or stack.enter_context(storage.writer(layout.receipt_rejects(task.key)))
                rejects.write(dump([number, line, reason]) + b"\n")
            origins = np.array(batch.lines, np.int64) + (lines - tally.lines)
            for split, keep in (("train", ~is_val), ("val", is_val)):
                if keep.any():
                    series[split].add(documents.select(keep), origins[keep])
            lines += batch.tally.lines
            batch.tally.documents, batch.tally.tokens = len(documents), len(documents.tokens)
            batch.tally.rejected = len(batch.rejects)
            tally.add(batch.tally)
            advance(step := min(batch.stored, task.size - reported))
            reported += step
            del batch, documents  # A large record's tokens are freed before the next is read.
        for piece in task.pieces:
            check_unchanged(piece.source)
        for shards in series.values():
            shards.finish()
    advance(task.size - reported)
    entries = (*series["train"].entries, *series["val"].entries)
    receipt = Receipt(key=task.key, job=job.name, shards=entries, tallies=tuple(tallies))
    storage.write(layout.receipt(task.key), dump(receipt))
    return receipt


def _encoded(job: Job, task: Task, kind: Kind, threads: int) -> Generator[_Encoded, None, None]:
    """The task's batches in order. With several threads, this one reads ahead by a bounded number of bytes."""
    threshold = int(job.recipe.val_fraction * 2**64)

    def encode(number: int, batch: Batch) -> _Encoded:
        documents = kind.encode(batch)
        is_val = np.full(len(documents), task.pieces[number].source.split == "val")
        if threshold:
            is_val |= np.array(
                [xxhash.xxh3_64_intdigest(key) < threshold for key in kind.identity(batch, documents)], bool
            )
        batch.values = []
        return _Encoded(number, batch, documents, is_val)

    pieces = enumerate(task.pieces)
    batches = ((number, batch) for number, piece in pieces for batch in read_piece(piece, kind, job.max_record_size))
    if threads == 1:
        yield from (encode(*entry) for entry in batches)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[tuple[int, Future[_Encoded]]] = deque()
        for number, batch in batches:
            pending.append((max(batch.size, BATCH_BYTES // 4), pool.submit(encode, number, batch)))
            while len(pending) > threads and sum(size for size, _ in pending) > 4 * threads * BATCH_BYTES:
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()
