"""The first stage of `pack` and of `import`: stream a task's pieces into shards."""

import contextlib
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from formats.dataset.layout import Layout, rejects_path, shard_path
from formats.documents import Documents, Mask
from formats.tokenizer import Tokenizer
from pipelines.encode.accelerator import Accelerator
from pipelines.encode.choice import make_encoder
from pipelines.encode.encoder import Encoder
from pipelines.encode.pretokenized import TokenEncoder
from pipelines.job.packing import evidence
from pipelines.job.packing.rejects import RejectLog
from pipelines.job.packing.shards import ShardSeries
from pipelines.job.stage import Stage, TaskContext
from pipelines.read.pieces import check_unchanged, read_piece
from pipelines.read.records import BATCH_BYTES, RecordBatch
from schemas.job import Job
from schemas.stages import EncodeReceipt, EncodeTask, PackSettings, Tally


class _Encoded(NamedTuple):
    piece: int
    batch: RecordBatch
    documents: Documents
    is_val: Mask


def _run(task: EncodeTask, context: TaskContext) -> EncodeReceipt:
    settings, layout = PackSettings.of(context.job), Layout(context.job.output)
    tallies = [Tally() for _ in task.pieces]
    task_lines, unreported = 0, task.size
    with (
        ShardSeries(layout, settings.tokenizer, settings.recipe.shard_size, "train") as train,
        ShardSeries(layout, settings.tokenizer, settings.recipe.shard_size, "val") as val,
        RejectLog(layout, task, settings.skip_errors) as rejects,
        contextlib.closing(_encoded(task, settings, context.tools, context.threads)) as encoded,
    ):
        for piece, batch, documents, is_val in encoded:
            rejects.add(piece, batch.rejects)
            lines_before_piece = task_lines - tallies[piece].lines
            lines = np.array(batch.lines, np.int64) + lines_before_piece
            for series, chosen in ((train, ~is_val), (val, is_val)):
                if chosen.any():
                    series.add(documents.select(chosen), lines[chosen])
            task_lines += batch.tally.lines
            tallies[piece].add(batch.tally)
            context.advance(min(batch.stored, unreported))
            unreported = max(unreported - batch.stored, 0)
            del batch, documents  # A large record's tokens are freed before the next is read.
        for finished in task.pieces:
            check_unchanged(finished.source)
        train.finish()
        val.finish()
    context.advance(unreported)
    shards = (*train.entries, *val.entries)
    files: dict[str, int | None] = {shard_path(shard.hash): shard.size for shard in shards}
    if any(tally.rejected for tally in tallies):
        files[rejects_path(task.key)] = None
    return EncodeReceipt(
        key=task.key, job=context.job.name, files=files, shards=shards, tallies=tuple(tallies), rejects=rejects.hash
    )


def _encoded(
    task: EncodeTask, settings: PackSettings, encoder: Encoder, threads: int
) -> Generator[_Encoded, None, None]:
    """Yield the task's batches in order. With several threads, this one reads ahead by a bounded number of bytes."""
    val_threshold = int(settings.recipe.val_fraction * 2**64)

    def encode(piece: int, batch: RecordBatch) -> _Encoded:
        documents = encoder.encode(batch)
        is_val = np.full(len(documents), task.pieces[piece].source.split == "val")
        if val_threshold:
            hashes = map(xxhash.xxh3_64_intdigest, encoder.identity(batch, documents))
            is_val |= np.array([value < val_threshold for value in hashes], bool)
        batch.values = []
        batch.tally.documents, batch.tally.tokens = len(documents), len(documents.tokens)
        batch.tally.rejected = len(batch.rejects)
        return _Encoded(piece, batch, documents, is_val)

    batches = (
        (number, batch)
        for number, piece in enumerate(task.pieces)
        for batch in read_piece(piece, encoder, settings.max_record_size)
    )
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


def _accepts(job: Job, task: EncodeTask, receipt: EncodeReceipt) -> bool:
    """Refuse a receipt that its files belie, and one with rejects to a job that must stop at them."""
    if len(receipt.tallies) != len(task.pieces):
        return False
    if any(tally.rejected for tally in receipt.tallies) and not PackSettings.of(job).skip_errors:
        return False
    return evidence.bears_out(job, task, receipt)


def _load_text_encoder(job: Job) -> Encoder:
    settings = PackSettings.of(job)
    tokenizer = Tokenizer.load(job.output, settings.tokenizer)
    if settings.accelerate and (accelerator := Accelerator(tokenizer)).works():
        return make_encoder(settings.recipe, tokenizer, accelerator)
    tokenizer.check_fingerprint()
    return make_encoder(settings.recipe, tokenizer)


def _load_token_encoder(job: Job) -> Encoder:
    settings = PackSettings.of(job)
    return TokenEncoder(settings.recipe, settings.tokenizer)


ENCODE = Stage(
    name="Tokenize",
    activity="Packing",
    task_type=EncodeTask,
    receipt_type=EncodeReceipt,
    plan=None,
    run=_run,
    load=_load_text_encoder,
    accepts=_accepts,
)
CONVERT = replace(ENCODE, name="Convert", activity="Importing", load=_load_token_encoder)
