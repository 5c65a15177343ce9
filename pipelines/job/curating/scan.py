"""The stage that reads each shard once: it applies the curators, and computes the signatures for deduplication."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout, signatures_path
from formats.hashes import hash_json, read_checked
from formats.shard.reader import Shard
from formats.tokenizer import Tokenizer
from pipelines.curate.batch import Batch, Verdicts, text_reader_for
from pipelines.curate.curators import batch_curators, load_curators
from pipelines.job.curating.opening import data_path, open_shard, opened_dataset, places_of
from pipelines.job.curating.signature_files import SignatureFile, SignatureWriter
from pipelines.job.files import RERUN, write_parts
from pipelines.job.stage import Earlier, Stage, TaskContext
from schemas.curation_stages import CurationSettings, ScannedShard, ScanReceipt, ScanTask
from schemas.job import Job

_VERSION = 3  # It goes up when a correction changes a verdict, so that no earlier one is reused.
_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 20, 8192


class _Placed(NamedTuple):
    task: ScanTask
    dataset: int
    first_line: int


def datasets_of(job: Job, earlier: Earlier) -> list[Snapshot]:
    """Open the dataset that is curated, and then those of `--against`."""
    return [opened_dataset(earlier), *map(Snapshot.open, CurationSettings.of(job).against)]


def scanned_shards(job: Job, earlier: Earlier) -> list[tuple[ScannedShard, ScanReceipt]]:
    """List all shards in the order of precedence: validation, the datasets of `--against`, then training."""
    receipts = {receipt.key: receipt for receipt in earlier[SCAN].receipts}
    listed = []
    for task, dataset, first_line in _placed(job, earlier):
        receipt = receipts[task.key]
        scanned = ScannedShard(
            shard=task.shard,
            split=task.split,
            dataset=dataset,
            first_line=first_line,
            scan=task.key,
            signatures=task.shard.root if receipt.has_signatures_beside else job.output,
        )
        listed.append((scanned, receipt))
    return sorted(listed, key=lambda entry: (entry[0].split == "train", entry[0].dataset))


def _placed(job: Job, earlier: Earlier) -> Iterator[_Placed]:
    settings = CurationSettings.of(job)
    own_rules = [msgspec.to_builtins(batch_curators(settings.curators)), settings.dedup]
    for dataset, snapshot in enumerate(datasets_of(job, earlier)):
        manifest = snapshot.manifest
        about: dict[str, Any] = {"tokenizer": manifest.tokenizer, "kind": manifest.kind}
        for name in manifest.splits:
            split, rules = (None, [settings.dedup, manifest.id]) if dataset else (name, own_rules)
            for shard, first_line in places_of(snapshot, name):
                key = hash_json(["scan", _VERSION, shard.hash, split, rules, manifest.kind])
                task = ScanTask(index=0, key=key, size=shard.size, shard=shard, split=split, **about)
                yield _Placed(task, dataset, first_line)


def _plan(job: Job, earlier: Earlier) -> list[ScanTask]:
    distinct = {placed.task.key: placed.task for placed in _placed(job, earlier)}
    return [msgspec.structs.replace(task, index=index) for index, task in enumerate(distinct.values())]


class _Scanner:
    """What a process's tasks share: the job's curators, and a reader of text for each tokenizer."""

    def __init__(self, job: Job) -> None:
        layout, planned = Layout(job.output), CurationSettings.of(job).curators
        names = [plan.data for plan in planned if plan.data]
        stored = {name: read_checked(layout.url(data_path(name)), name, RERUN) for name in names}
        self.curators = load_curators(planned, stored)
        self._text_readers: dict[str, Any] = {}

    def batches(self, task: ScanTask, shard: Shard) -> Iterator[tuple[Batch, int, int]]:
        for start, stop in shard.runs(0, len(shard), _RUN_TOKENS, _RUN_DOCUMENTS):
            lengths, read = np.diff(shard.offsets[start : stop + 1]), partial(shard.documents, start, stop)
            yield Batch(lengths, read, partial(self._text_reader, task), task.split == "train", start), start, stop

    def _text_reader(self, task: ScanTask) -> Any:
        fingerprint = task.tokenizer.fingerprint
        if fingerprint not in self._text_readers:
            self._text_readers[fingerprint] = text_reader_for(Tokenizer.load(task.shard.root, task.tokenizer))
        return self._text_readers[fingerprint]


def _run(task: ScanTask, context: TaskContext) -> ScanReceipt:
    layout, dedup = Layout(context.job.output), CurationSettings.of(context.job).dedup
    scanner: _Scanner = context.tools
    shard = open_shard(task.shard, task.tokenizer)
    stored = _stored_signatures(task, layout, dedup) if dedup else None
    verdicts: list[Verdicts] = []
    with contextlib.ExitStack() as stack:
        signatures = (
            stack.enter_context(SignatureWriter(layout, task.shard.hash, dedup)) if dedup and not stored else None
        )
        for batch, start, stop in scanner.batches(task, shard):
            for curator in scanner.curators if task.split else ():
                curator.apply(batch)
            verdicts += batch.verdicts
            if signatures:
                signatures.add_documents(batch.reading, task.kind, shard.lines(start, stop))
            context.advance(task.size * stop // len(shard) - task.size * start // len(shard))
        files = signatures.finish() if signatures else {}
    if stored and stored.root == layout.root:
        files[stored.path] = stored.size
    files |= write_parts(layout, task.key, 1, [Verdicts.joined(verdicts).encode()])
    return ScanReceipt(
        key=task.key,
        job=context.job.name,
        files=files,
        first_line=shard.line(0),
        last_line=shard.line(len(shard) - 1),
        has_signatures_beside=stored is not None and stored.root != layout.root,
        has_signed=signatures is not None,
    )


def _stored_signatures(task: ScanTask, layout: Layout, dedup: str) -> SignatureFile | None:
    """Find the signatures that an earlier job computed: in this job's output, or else beside the shard."""
    found = (SignatureFile.if_whole(root, task.shard, dedup) for root in dict.fromkeys((layout.root, task.shard.root)))
    return next(filter(None, found), None)


def _accepts(job: Job, task: ScanTask, receipt: ScanReceipt) -> bool:
    """Refuse a receipt whose signatures were in another dataset's folder, and are gone."""
    kind = CurationSettings.of(job).dedup
    if kind is None or not receipt.has_signatures_beside:
        return True
    return storage.stat(Layout(task.shard.root).url(signatures_path(task.shard.hash, kind))) is not None


SCAN = Stage(
    name="Scan",
    activity="Scanning",
    task_type=ScanTask,
    receipt_type=ScanReceipt,
    plan=_plan,
    run=_run,
    load=_Scanner,
    accepts=_accepts,
)
