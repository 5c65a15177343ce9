"""The first stage of `pack` and of `import`: stream a task's pieces into shards."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from formats.dataset.columns import without_prose
from formats.dataset.drops import DropWriter
from formats.dataset.layout import Layout, rejects_path
from formats.documents import Documents, Mask
from formats.tokenizer import Tokenizer
from pipelines.curate.curator import Curator
from pipelines.curate.curators import load_curators, working_on
from pipelines.curate.fields import columns_at
from pipelines.curate.selector import Selector
from pipelines.curate.text_batch import TextCuration
from pipelines.encode.accelerator import load_accelerator
from pipelines.encode.choice import make_encoder
from pipelines.encode.encoder import Encoder, OversizeRecord
from pipelines.encode.pretokenized import TokenEncoder
from pipelines.job.packing.counts import FindingLog, PieceCounts, RejectLog
from pipelines.job.packing.shards import ShardSeries, files_of, is_intact
from pipelines.job.stage import Stage, TaskContext
from pipelines.job.state import read_data
from pipelines.read.pages import has_pages
from pipelines.read.pieces import check_unchanged, place, read_pieces
from pipelines.read.records import BATCH_BYTES, RecordBatch, joined
from schemas.curation_stages import CurationSettings, WorksOn
from schemas.errors import InputError
from schemas.job import Job
from schemas.manifest import StoredDrop
from schemas.stages import EncodeReceipt, EncodeTask, PackSettings
from schemas.stored import dump, load


class _Encoded(NamedTuple):
    batch: RecordBatch
    documents: Documents
    is_val: Mask


def _run(task: EncodeTask, context: TaskContext) -> EncodeReceipt:
    return encode_task(task, context, selector_for(context.job, context.tools))


def selector_for(job: Job, encoder: Encoder) -> Selector:
    settings = PackSettings.of(job)
    return Selector.of(encoder, settings.recipe, settings.kept_fields, _curators(dump(job), "records"))


@lru_cache(maxsize=2)
def _curators(encoded_job: bytes, given: WorksOn) -> list[Curator]:
    job = load(encoded_job, Job)
    planned = CurationSettings.of(job).curators if "curation" in job.settings else []
    return load_curators(working_on(given, planned), partial(read_data, job))


def _text_curation(job: Job, encoder: Any) -> TextCuration:
    recipe, is_curating = PackSettings.of(job).recipe, "curation" in job.settings
    is_private = bool(recipe.where or recipe.maps) or (is_curating and CurationSettings.of(job).is_private)
    return TextCuration(_curators(dump(job), "texts"), encoder, is_private)


def encode_task(task: EncodeTask, context: TaskContext, selector: Selector) -> EncodeReceipt:
    settings, layout = PackSettings.of(context.job), Layout(context.job.output)
    counts, unreported = PieceCounts(len(task.pieces)), task.size
    findings, curation = FindingLog(task, settings.stops_at_dropped), _text_curation(context.job, context.tools)
    with (
        ShardSeries(layout, settings.tokenizer, settings.recipe.shard_size, "train", settings.spares_cache) as train,
        ShardSeries(layout, settings.tokenizer, settings.recipe.shard_size, "val", settings.spares_cache) as val,
        RejectLog(layout, task, settings.skip_errors) as rejects,
        DropWriter(layout) as drops,
        contextlib.closing(_batches(task, settings, curation, selector, counts, drops)) as batches,
        contextlib.closing(context.in_turn(batches)) as turn,
        contextlib.closing(_encoded(task, turn, settings, context.tools, context.threads)) as encoded,
    ):
        for batch, documents, is_val in encoded:
            for piece, line, reason in counts.enter_rejects(batch):
                rejects.add(piece, [(line, reason)])
            findings.add(counts.placed_notices(batch))
            lines = np.array(batch.lines, np.int64)
            counts.enter_encoded(batch, documents, lines)
            for series, chosen in ((train, ~is_val), (val, is_val)):
                if chosen.any():
                    series.add(documents.select(chosen), lines[chosen], columns_at(batch, lines[chosen]))
            context.advance(min(batch.stored, unreported))
            unreported = max(unreported - batch.stored, 0)
            del batch, documents  # A large record's tokens are freed before the next is read.
        check_unchanged([piece.source for piece in task.pieces])
        train.finish()
        val.finish()
        drop_list, drop_columns = drops.finish(), drops.finish_columns()
    context.advance(unreported)
    shards, by_piece = (*train.entries, *val.entries), counts.finish()
    files = files_of(shards, drop_list, drop_columns)
    if any(piece.rejected for piece in by_piece):
        files[rejects_path(task.key)] = None
    return EncodeReceipt(
        key=task.key,
        job=context.job.name,
        files=files,
        shards=shards,
        by_piece=by_piece,
        rejects=rejects.hash,
        findings=findings.finish(),
        drops=drop_list,
        drop_columns=drop_columns,
        curator_counts=dict(selector.counts),
        dropped_by=dict(drops.counts),
        absent_fields=tuple(sorted(selector.absent_fields)),
        idle_conditions=tuple(sorted(selector.idle_conditions)),
    )


def _batches(
    task: EncodeTask,
    settings: PackSettings,
    curation: TextCuration,
    selector: Selector,
    counts: PieceCounts,
    drops: DropWriter,
) -> Generator[RecordBatch, None, None]:
    """Read and curate the task's records. Small files share a batch, since each call of an encoder has a fixed cost."""

    def enter(piece: int, batch: RecordBatch) -> RecordBatch:
        try:
            curation.encoder.check_sizes(batch, settings.max_record_size)
        except OversizeRecord as record:
            raise InputError(f"{place(task.pieces[piece], record.line)}: {record.reason}") from None
        return counts.enter_read(piece, batch)

    def curate(batch: RecordBatch) -> RecordBatch:
        going = curation.apply(batch, selector.counts) if curation.curators else []
        counts.enter_drops(drop.line for drop in going)
        going += [StoredDrop(line=line, reason=reason) for line, reason in batch.drops]
        if going:
            going.sort(key=attrgetter("line"))
            lines = [drop.line for drop in going]
            columns = columns_at(batch, lines)
            drops.add(going)
            drops.add_columns(without_prose(columns) if curation.is_private else columns, np.array(lines))
        return batch

    with contextlib.closing(read_pieces(task.pieces, selector.parser, settings.max_record_size)) as numbered:
        batches: Iterable[RecordBatch] = starmap(enter, numbered)
        if curation.curators:  # Each has a fixed cost too, and a megabyte of HTML has little text.
            are_pages = has_pages([piece.source for piece in task.pieces])
            batches = joined(batches, (16 if are_pages else 2) * BATCH_BYTES)
        # In an import, one record with a mask gives its whole batch one, so joining could change a shard.
        elif settings.recipe.command == "pack" and len(task.pieces) > 1:
            batches = joined(batches)
        yield from map(curate, batches)


def _encoded(
    task: EncodeTask, batches: Iterable[RecordBatch], settings: PackSettings, encoder: Encoder, threads: int
) -> Generator[_Encoded, None, None]:
    """Encode the batches in order. With several threads, this one reads ahead by a bounded number of bytes."""
    val_threshold = int(settings.recipe.val_fraction * 2**64)
    is_val_task = task.pieces[0].source.split == "val"  # A task's pieces are all of one split.

    def encode(batch: RecordBatch) -> _Encoded:
        documents = encoder.encode(batch)
        is_val = np.full(len(documents), is_val_task)
        if val_threshold:
            hashes = map(xxhash.xxh3_64_intdigest, encoder.identity(batch, documents))
            is_val |= np.array([value < val_threshold for value in hashes], bool)
        batch.values = []
        return _Encoded(batch, documents, is_val)

    if threads == 1 or not encoder.gains_from_threads:
        yield from map(encode, batches)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[tuple[int, Future[_Encoded]]] = deque()
        for batch in batches:
            pending.append((max(batch.size, BATCH_BYTES // 4), pool.submit(encode, batch)))
            while len(pending) > threads and sum(size for size, _ in pending) > 4 * threads * BATCH_BYTES:
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()


def _accepts(job: Job, task: EncodeTask, receipt: EncodeReceipt) -> bool:
    """Refuse a receipt whose files differ, and one with rejects or dropped content if this job must stop at them."""
    settings = PackSettings.of(job)
    if len(receipt.by_piece) != len(task.pieces):
        return False
    if any(piece.rejected for piece in receipt.by_piece) and not settings.skip_errors:
        return False
    if settings.stops_at_dropped and receipt.findings.keys() - {"spelled"}:
        return False
    return is_intact(Layout(job.output), receipt, receipt.shards, settings.tokenizer)


def _load_text_encoder(job: Job) -> Encoder:
    settings = PackSettings.of(job)
    tokenizer = Tokenizer.load(job.output, settings.tokenizer)
    if settings.accelerate and (accelerator := load_accelerator(tokenizer)):
        return make_encoder(settings.recipe, tokenizer, accelerator)
    tokenizer.check_fingerprint()
    return make_encoder(settings.recipe, tokenizer)


def _load_token_encoder(job: Job) -> Encoder:
    settings = PackSettings.of(job)
    return TokenEncoder(settings.recipe, settings.tokenizer)


TOKENIZE = Stage(
    name="Tokenize",
    activity="Packing",
    task_type=EncodeTask,
    receipt_type=EncodeReceipt,
    plan=None,
    run=_run,
    load=_load_text_encoder,
    accepts=_accepts,
    takes_turns=True,
)
CONVERT = replace(TOKENIZE, name="Convert", activity="Importing", load=_load_token_encoder)
