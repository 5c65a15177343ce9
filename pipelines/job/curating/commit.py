"""The last stage of a job with curators: account for every record, then write the tables and the manifest."""

from collections import Counter, defaultdict
from dataclasses import replace

import msgspec
import numpy as np

from formats.dataset import Snapshot
from formats.dataset.columns import with_groups, with_provenance, write_groups
from formats.dataset.layout import Layout
from formats.dataset.manifest import update_manifest, with_id
from formats.dataset.uncurated import note_uncurated
from formats.hashes import check_file
from formats.tokenizer import Tokenizer
from pipelines.curate.curators import review
from pipelines.job.curating.opening import OPEN, inherited_files, opened_dataset
from pipelines.job.curating.rewrite import REWRITE
from pipelines.job.curating.scan import SCAN, added_columns
from pipelines.job.packing import commit
from pipelines.job.packing.check import FileCheck
from pipelines.job.packing.commit import nothing_left, write_column_groups, write_drop_table, write_sources, write_split
from pipelines.job.packing.counts import PlacedShard, added_unknowns, read_source_counts, records_of
from pipelines.job.packing.replacing import check_replaces, known_sources
from pipelines.job.packing.shards import adds_up
from pipelines.job.stage import Earlier, FinishedStage, TaskContext
from schemas.curation_stages import CurationSettings, RewriteReceipt, RewriteTask
from schemas.errors import DatasetError
from schemas.job import Job
from schemas.manifest import ColumnFiles, DropList, Manifest
from schemas.stages import CommitReceipt, RecordCounts, RepeatedLine


class _Totals:
    """The sums of the rewriting tasks' receipts."""

    def __init__(self, layout: Layout, dataset: Snapshot, written: FinishedStage[RewriteTask, RewriteReceipt]) -> None:
        self.shards: dict[str, list[PlacedShard]] = defaultdict(list)
        shuffled = [task.key for task in written.tasks if task.is_shuffled]
        self.by_source = read_source_counts(layout, shuffled, np.diff(dataset.sources.first_line).tolist())
        self.drop_lists: list[DropList] = []
        self.drop_columns: list[ColumnFiles] = []
        self.dropped_tokens, dropped_by = Counter[str](), Counter[str]()
        for task, receipt in zip(written.tasks, written.receipts, strict=True):
            start, stop = task.edges[0], task.edges[-1]
            for shard in receipt.shards:
                self.shards[shard.split].append((shard, start))
            for source, counts in enumerate(zip(receipt.documents, receipt.tokens, strict=True), task.first_source):
                self.by_source[source].add(RecordCounts(documents=counts[0], tokens=counts[1]))
            if receipt.drops:
                self.drop_lists.append(DropList(hash=receipt.drops, first_line=start, lines=stop - start))
                self.drop_columns.append(receipt.drop_columns)
            dropped_by.update(receipt.dropped_by)
            self.dropped_tokens.update(receipt.dropped_tokens)
        self.edited_out = sum(receipt.edited_out for receipt in written.receipts)
        self.lost_unknown = sum(receipt.lost_unknown for receipt in written.receipts)
        before, kept = dataset.manifest.records, sum(counts.documents for counts in self.by_source)
        self.records = records_of(kept, before.empty, before.rejected, dropped_by)


def _run(task: commit.CommitTask, context: TaskContext) -> CommitReceipt:
    job, settings, layout = context.job, CurationSettings.of(context.job), Layout(context.job.output)
    dataset = opened_dataset(task.earlier)
    totals = _Totals(layout, dataset, task.earlier[REWRITE])
    warnings = _reviewed(job, task.earlier) + _takedown_warnings(layout, dataset, settings)
    _check(layout, dataset.manifest, totals, warnings)
    CHECK_CURATED.finish(job, task.earlier)
    curated = settings.applied_to(dataset.manifest.settings)
    # Once more, since another job may have committed while this one ran.
    current = check_replaces(layout, curated, settings.tokenizer, known_sources(dataset), settings.overwrite)
    manifest = with_id(msgspec.structs.replace(_write_tables(job, dataset, totals), settings=curated))
    if not settings.is_private:
        note_uncurated(layout, manifest.id, dataset)
    warnings += commit.publish_version(job, current, manifest)
    receipt, scans = _receipt(task, manifest, warnings), task.earlier[SCAN].receipts
    if settings.dedup:
        computed = sum(scan.has_signed and scan.job == job.name for scan in scans)
        receipt = msgspec.structs.replace(receipt, signatures=(computed, len(scans) - computed))
    if settings.max_line_repeats:
        commonest = tuple(RepeatedLine.commonest(line for scan in scans for line in scan.commonest_lines))
        removed = sum(scan.removed_lines for scan in scans)
        receipt = msgspec.structs.replace(receipt, removed_lines=removed, commonest_lines=commonest)
    return receipt


def _commit_columns(task: commit.CommitTask, context: TaskContext) -> CommitReceipt:
    """Commit a version whose shards stay as they are, with the columns that the scan has added."""
    job, settings, layout = context.job, CurationSettings.of(context.job), Layout(context.job.output)
    dataset, added = opened_dataset(task.earlier), added_columns(job, task.earlier)
    warnings = _reviewed(job, task.earlier)
    CHECK_CURATED.finish(job, task.earlier)
    parts = [*(files for split in sorted(added) for files in added[split]), *[()] * len(dataset.drop_lists)]
    manifest = with_provenance(with_groups(dataset.manifest, write_groups(layout, parts)), measures=settings.measures)
    if "recipe" not in job.settings:
        update_manifest(layout, dataset.manifest, manifest)
        return _receipt(task, manifest, warnings)
    current = check_replaces(layout, manifest.settings, settings.tokenizer, known_sources(dataset), settings.overwrite)
    return _receipt(task, manifest, warnings + commit.publish_version(job, current, manifest))


CHECK_CURATED = FileCheck("Check curated", (REWRITE, SCAN), lambda job: CurationSettings.of(job).tokenizer)
COMMIT_CURATED = replace(commit.COMMIT, run=_run, needs=(OPEN, SCAN, REWRITE, CHECK_CURATED.stage))
COMMIT_COLUMNS = replace(COMMIT_CURATED, run=_commit_columns)


def _receipt(task: commit.CommitTask, manifest: Manifest, warnings: list[str]) -> CommitReceipt:
    return commit.commit_receipt(task, manifest, task.earlier[OPEN].tasks[0].packed, warnings)


def _reviewed(job: Job, earlier: Earlier) -> list[str]:
    """Let the curators review what they counted."""
    counts = Counter(earlier[OPEN].tasks[0].packed.curator_counts)
    for receipt in earlier[SCAN].receipts:
        counts.update(receipt.curator_counts)
    return review(CurationSettings.of(job).curators, counts)


def _takedown_warnings(layout: Layout, source: Snapshot, settings: CurationSettings) -> list[str]:
    """Say how to retire the dataset from which pages were blocked. A pack never stored them."""
    if source.layout.root == layout.root or "blocked_domains" not in settings.recipe:
        return []
    return [
        f"{source.layout.root} still has the blocked pages. To retire it, move its training runs to {layout.root}, "
        "then delete that whole folder, with any exports of it and the copies in the runs' caches."
    ]


def _check(layout: Layout, before: Manifest, totals: _Totals, warnings: list[str]) -> None:
    shards = [shard for placed in totals.shards.values() for shard, _ in placed]
    tokens_before = sum(split.tokens for split in before.splits.values()) + sum(before.dropped_tokens.values())
    tokens_after = sum(shard.tokens for shard in shards) + totals.dropped_tokens.total() + totals.edited_out
    is_whole = (totals.records.read, tokens_after) == (before.records.read, tokens_before)
    if not (is_whole and adds_up(totals.by_source, shards)):
        raise DatasetError(
            "What was kept and what was dropped do not add up to what was read, so nothing was committed. "
            f"Delete {layout.url('receipts')} and run the command again."
        )
    if "train" not in totals.shards:
        raise nothing_left(totals.records, warnings)
    Tokenizer.load(layout.root, before.tokenizer)  # Reading its files checks them.
    for path, name in inherited_files(before).items():
        check_file(layout.url(path), name)


def _write_tables(job: Job, dataset: Snapshot, totals: _Totals) -> Manifest:
    layout, before = Layout(job.output), dataset.manifest
    return msgspec.structs.replace(
        before,
        splits={split: write_split(layout, totals.shards[split]) for split in sorted(totals.shards)},
        records=totals.records,
        unknown_tokens=_unknown_tokens(before, totals),
        sources=write_sources(layout, dataset.sources.name, totals.by_source),
        drops=write_drop_table(layout, totals.drop_lists, totals.dropped_tokens),
        provenance=msgspec.structs.replace(
            before.provenance,
            sequence=1,
            plan=job.plan,
            columns=write_column_groups(layout, totals.shards, totals.drop_columns),
            measures=CurationSettings.of(job).measures,
        ),
    )


def _unknown_tokens(before: Manifest, totals: _Totals) -> int:
    """Count the unknown tokens that are left."""
    added = 0 if before.settings["command"] == "import" else added_unknowns(before.tokenizer, before.kind)
    return max(before.unknown_tokens - totals.lost_unknown + added * (before.records.kept - totals.records.kept), 0)
