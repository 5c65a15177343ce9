"""The stage that reads each shard once: it applies the curators, and computes the signatures for deduplication."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import count, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.columns import ColumnWriter, DocumentColumns, paths_of, write_columns
from formats.dataset.layout import Layout, signatures_path
from formats.dataset.open import read_table
from formats.dataset.tables import SourceTable
from formats.documents import Documents
from formats.hashes import hash_json
from formats.shard.reader import Shard
from formats.tokenizer import Tokenizer
from pipelines.curate.batch import Batch, Verdicts, text_reader_for
from pipelines.curate.curators import load_curators, working_on
from pipelines.curate.repeated_lines import RepeatedLines
from pipelines.curate.score import taken_name
from pipelines.job.curating.count_lines import SUM_LINES, lines_key
from pipelines.job.curating.edits import EditWriter, edits_path
from pipelines.job.curating.opening import OPEN, TOKEN_RUNS, open_shard, opened_dataset, places_of
from pipelines.job.curating.ranks import ranked_rows, write_ranked
from pipelines.job.curating.signature_files import SignatureFile, SignatureWriter
from pipelines.job.packing.shards import is_intact
from pipelines.job.stage import Earlier, Stage, TaskContext
from pipelines.job.state import has_its_files, read_data, read_receipt, write_parts
from schemas.curation_stages import CurationSettings, FunctionTrace, ScannedShard, ScanReceipt, ScanTask
from schemas.job import Job
from schemas.manifest import ColumnFiles

if TYPE_CHECKING:
    from pipelines.curate.line_remover import LineRemover

_VERSION = 5  # It goes up when a verdict or its form changes, so that no earlier one is reused.
_COLUMN_RUNS = (1 << 62, 1 << 17)  # The most tokens and documents in a batch of which only the columns are read.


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
            signed=task.signed,
            signatures_size=receipt.signatures_size,
            edits_size=receipt.files.get(edits_path(task.key)) or 0,
        )
        listed.append((scanned, receipt))
    return sorted(listed, key=lambda entry: (entry[0].split == "train", entry[0].dataset))


def added_columns(job: Job, earlier: Earlier) -> dict[str, list[ColumnFiles]]:
    """Give the columns that the curators added to each shard, by split."""
    by_split: dict[str, list[ColumnFiles]] = {}
    for scanned, receipt in scanned_shards(job, earlier):
        if scanned.split:
            by_split.setdefault(scanned.split, []).append(receipt.columns)
    return by_split


def _placed(job: Job, earlier: Earlier) -> Iterator[_Placed]:
    settings = CurationSettings.of(job)
    curators = msgspec.to_builtins(working_on("documents", settings.curators))
    own_rules = hash_json([curators, settings.dedup, settings.rewrites])
    reads_columns = any(curator.reads_columns for curator in settings.curators)
    lines, numbers = settings.max_line_repeats and lines_key(earlier), count()
    for dataset, snapshot in enumerate(datasets_of(job, earlier)):
        manifest = snapshot.manifest
        about: dict[str, Any] = {"tokenizer": manifest.tokenizer, "kind": manifest.kind}
        for name in manifest.splits:
            split, rules = (None, hash_json([settings.dedup, manifest.id])) if dataset else (name, own_rules)
            all_rows = snapshot.shard_rows(name) if split and reads_columns else repeat(None)
            for (shard, first_line), rows in zip(places_of(snapshot, name), all_rows, strict=False):
                removes_lines = bool(lines and split)
                read = [shard.hash, manifest.kind, msgspec.to_builtins(rows), removes_lines and [lines, next(numbers)]]
                task = ScanTask(
                    index=0,
                    key=hash_json(["scan", _VERSION, split, rules, read]),
                    size=shard.size,
                    shard=shard,
                    split=split,
                    rows=rows,
                    removes_lines=removes_lines,
                    **about,
                )
                yield _Placed(task, dataset, first_line)


def _plan(job: Job, earlier: Earlier) -> list[ScanTask]:
    fields = {name.lower() for name in opened_dataset(earlier).manifest.column_names("field", "measure")}
    for name in CurationSettings.of(job).annotations:
        if name.lower() in fields:  # A pack knows its fields only now.
            raise taken_name(name)
    distinct = {placed.task.key: placed.task for placed in _placed(job, earlier)}
    return [msgspec.structs.replace(task, index=index) for index, task in enumerate(distinct.values())]


class _Scanner:
    """What a process's tasks share: the job's curators, and a reader of text for each tokenizer."""

    def __init__(self, job: Job) -> None:
        settings = CurationSettings.of(job)
        self._planned = working_on("documents", settings.curators)
        self._curators = load_curators(self._planned, partial(read_data, job))
        self._runs = TOKEN_RUNS if settings.dedup or any(plan.reads_text for plan in self._planned) else _COLUMN_RUNS
        self._text_readers: dict[str, Any] = {}
        self._sources = lru_cache(1)(lambda root, name: read_table(Layout(root), name, SourceTable.decode))

    def batches(self, task: ScanTask, shard: Shard) -> Iterator[tuple[Batch, int, int]]:
        columns, text_reader = None, partial(self._text_reader, task)
        if task.rows:
            sources = partial(self._sources, task.shard.root, task.rows.sources)
            columns = cache(
                DocumentColumns(Layout(task.shard.root), task.rows, len(shard), lambda: shard, sources).__getitem__
            )
        for start, stop in shard.runs(0, len(shard), *self._runs):
            lengths, read = np.diff(shard.offsets[start : stop + 1]), partial(shard.documents, start, stop)
            yield Batch(lengths, read, text_reader, task.split == "train", start, columns), start, stop

    def line_remover(self, task: ScanTask, received: Iterable[bytes]) -> "LineRemover":
        from pipelines.curate.line_remover import LINE_COUNT, LineRemover

        (adds_up,) = (curator.settings["adds_up"] for curator in self._curators if isinstance(curator, RepeatedLines))
        return LineRemover(self._text_reader(task).line_editor, np.frombuffer(b"".join(received), LINE_COUNT), adds_up)

    def apply(self, batch: Batch, remover: "LineRemover | None") -> None:
        for plan, curator in zip(self._planned, self._curators, strict=True):
            batch.origin = plan.origin
            (remover if remover and isinstance(curator, RepeatedLines) else curator).apply(batch)

    def confirms(self, task: ScanTask, shard: Shard, receipt: ScanReceipt, threads: int) -> bool:
        def batch_of(numbers: list[int]) -> Batch:
            documents = Documents.joined([shard.documents(number, number + 1) for number in numbers])
            batch = Batch(documents.lengths, lambda: documents, partial(self._text_reader, task))
            batch.threads = threads
            return batch

        return all(curator.confirms(receipt.traces, batch_of) for curator in self._curators)

    def close(self) -> None:
        for curator in self._curators:
            curator.close()

    def _text_reader(self, task: ScanTask) -> Any:
        fingerprint = task.tokenizer.fingerprint
        if fingerprint not in self._text_readers:
            self._text_readers[fingerprint] = text_reader_for(Tokenizer.load(task.shard.root, task.tokenizer))
        return self._text_readers[fingerprint]


def _run(task: ScanTask, context: TaskContext) -> ScanReceipt:
    layout, settings = Layout(context.job.output), CurationSettings.of(context.job)
    dedup = settings.dedup
    scanner: _Scanner = context.tools
    shard = open_shard(task.shard, task.tokenizer)
    if settings.calls_function and (earlier := read_receipt(layout, task.key, ScanReceipt)):
        is_whole = _is_whole(context.job, task, earlier) and has_its_files(layout, earlier)
        if is_whole and (not task.split or scanner.confirms(task, shard, earlier, context.threads)):
            context.advance(task.size)
            return earlier
    stored = _stored_signatures(task, layout, dedup) if dedup else None
    traces, ranked = defaultdict[str, FunctionTrace](FunctionTrace), []
    verdicts, columns, counts = list[Verdicts](), ColumnWriter(), Counter[str]()
    remover = scanner.line_remover(task, context.received) if task.removes_lines else None
    with contextlib.ExitStack() as stack:
        signatures = stack.enter_context(SignatureWriter(layout, task.signed, dedup)) if dedup and not stored else None
        edits = stack.enter_context(EditWriter(layout, task.key, task.tokenizer))
        for batch, start, stop in scanner.batches(task, shard):
            batch.threads = context.threads
            if task.split:
                scanner.apply(batch, remover)
            for name, trace in batch.traces.items():
                traces[name].add(trace)
            if batch.ranked_by is not None:
                ranked.append(ranked_rows(batch.ranked_by, batch.lengths, shard.lines(start, stop)))
            if len(batch.edited):
                is_edited = np.isin(np.arange(stop - start), batch.edited)
                edits.add(start + batch.edited, batch.reading.documents.select(is_edited))
            verdicts += batch.verdicts
            columns.add(batch.added, stop - start)
            counts.update(batch.counts)
            if signatures:
                signatures.add_documents(batch.reading, task.kind, shard.lines(start, stop))
            context.advance(task.size * stop // len(shard) - task.size * start // len(shard))
        files = signatures.finish() if signatures else {}
        signatures_size = stored.size if stored else sum(size or 0 for size in files.values())
        files |= edits.finish()
    if stored and stored.root == layout.root:
        files[stored.path] = stored.size
    added = write_columns(layout, columns.take())
    files |= dict.fromkeys(paths_of(added))
    if settings.rewrites:
        files |= write_parts(layout, task.key, 1, [Verdicts.joined(verdicts).encode()])
    if ranked:
        files |= write_ranked(layout, task.key, ranked)
    return ScanReceipt(
        key=task.key,
        job=context.job.name,
        files=files,
        first_line=shard.line(0),
        last_line=shard.line(len(shard) - 1),
        has_signatures_beside=stored is not None and stored.root != layout.root,
        has_signed=signatures is not None,
        signatures_size=signatures_size,
        columns=added,
        curator_counts=dict(counts),
        removed_lines=remover.removed if remover else 0,
        commonest_lines=tuple(remover.commonest if remover else ()),
        traces={name: trace.thinned() for name, trace in traces.items()},
    )


def _stored_signatures(task: ScanTask, layout: Layout, dedup: str) -> SignatureFile | None:
    """Find the signatures that an earlier job computed: in this job's output, or else beside the shard."""
    roots = dict.fromkeys((layout.root, task.shard.root))
    found = (SignatureFile.if_whole(root, task.signed, dedup, task.shard.documents) for root in roots)
    return next(filter(None, found), None)


def _accepts(job: Job, task: ScanTask, receipt: ScanReceipt) -> bool:
    """With a user's function, `_run` reuses another job's receipt once the function has confirmed it."""
    is_certain = receipt.job == job.name or not CurationSettings.of(job).calls_function
    return is_certain and _is_whole(job, task, receipt)


def _is_whole(job: Job, task: ScanTask, receipt: ScanReceipt) -> bool:
    """Refuse a receipt whose columns are damaged, or whose signatures were in another dataset's folder and are gone."""
    if not is_intact(Layout(job.output), receipt, (), task.tokenizer):
        return False
    kind = CurationSettings.of(job).dedup
    if kind is None or not receipt.has_signatures_beside:
        return True
    return storage.stat(Layout(task.shard.root).url(signatures_path(task.signed, kind))) is not None


SCAN = Stage(
    name="Scan",
    activity="Scanning",
    task_type=ScanTask,
    receipt_type=ScanReceipt,
    plan=_plan,
    run=_run,
    needs=(OPEN,),
    receives=SUM_LINES,
    load=_Scanner,
    unload=_Scanner.close,
    accepts=_accepts,
)
