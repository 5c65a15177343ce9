"""The last stage: check what the tasks made, then write its tables and the manifest.

Until that last write the earlier version stands whole.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from formats.dataset import tables
from formats.dataset.layout import Layout
from formats.dataset.manifest import latest_copy, with_id, write_manifest
from formats.tokenizer import Tokenizer
from pipelines.encode.findings import finding_warnings
from pipelines.job.packing import evidence
from pipelines.job.packing.ledger import Ledger, PlacedShard
from pipelines.job.packing.rejects import read_rejects, write_rejects
from pipelines.job.packing.replacing import check_replaces, location_hash
from pipelines.job.stage import FinishedStage, Stage, TaskContext
from schemas.errors import DatasetError, InputError
from schemas.job import Job, Task
from schemas.manifest import Manifest, Provenance, Split
from schemas.sources import HUB_URL, Source
from schemas.stages import CommitReceipt, EncodeReceipt, EncodeTask, PackSettings


class CommitTask(Task, frozen=True, kw_only=True):
    """`written` is the stage before, whose shards make up the dataset."""

    written: FinishedStage[EncodeTask, EncodeReceipt]


def _plan(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[CommitTask]:
    return [CommitTask(index=0, key=job.name, written=earlier[-1])]


def _run(task: CommitTask, context: TaskContext) -> CommitReceipt:
    job, written = context.job, task.written
    settings, layout, ledger = PackSettings.of(job), Layout(job.output), Ledger()
    for finished, receipt in zip(written.tasks, written.receipts, strict=True):
        ledger.add(finished, receipt)
    _check_evidence(layout, ledger, written.receipts, settings)
    _check_counts(layout, ledger, settings.max_rejected)
    Tokenizer.load(layout.root, settings.tokenizer)  # Reading its files checks them.
    # Once more, since another job may have committed while this one ran.
    current = check_replaces(layout, settings.recipe, settings.tokenizer, ledger.sources, settings.overwrite)
    manifest = _after(current or latest_copy(layout), _write_tables(layout, ledger, settings, job.plan))
    write_manifest(layout, manifest)
    run = sum(receipt.job == job.name for receipt in written.receipts)
    input_bytes = sum(finished.size for finished in written.tasks)
    return CommitReceipt(
        key=task.key, job=job.name, id=manifest.id, run=run, reused=len(written.tasks) - run, input_bytes=input_bytes
    )


COMMIT = Stage(
    name="Commit", activity="Committing", task_type=CommitTask, receipt_type=CommitReceipt, plan=_plan, run=_run
)


def _check_counts(layout: Layout, ledger: Ledger, max_rejected: float) -> None:
    records = ledger.records
    if records.rejected > max_rejected * records.read or (records.rejected and not records.kept):
        first = next(read_rejects(layout, ledger.with_rejects[:1]))
        raise InputError(
            f"{records.rejected:,} of {records.read:,} records ({records.rejected / records.read:.2%}) were rejected, "
            f"and the ceiling is {max_rejected * 100:g}%, so nothing was committed. The first: {first.file}, "
            f"line {first.line}: {first.reason}. Mend the cause, or raise --max-rejected: finished tasks are reused."
        )
    if not records.kept and ledger.findings:
        raise InputError(" ".join(["No record has anything left to learn.", *finding_warnings(ledger.findings)]))
    if not records.kept:
        raise InputError(
            f"No usable record: the inputs hold {records.read:,}, none with any text. Check INPUT and the field."
        )
    if "train" not in ledger.shards:
        raise InputError("Every document went to validation, so nothing is left to train on. Lower --val-fraction.")


def _check_evidence(layout: Layout, ledger: Ledger, receipts: list[EncodeReceipt], settings: PackSettings) -> None:
    """Check all that the version will name against the files themselves."""
    shards = [shard for placed in ledger.shards.values() for shard, _ in placed]
    if not evidence.adds_up([ledger.total], shards):
        raise DatasetError(
            "The shards do not hold what the tasks say that they read, so nothing was committed. "
            f"Delete {layout.url('receipts')} and run the command again."
        )
    evidence.check_shards(layout, shards, settings.tokenizer)
    for receipt in receipts:
        evidence.check_rejects(layout, receipt)


def _write_tables(layout: Layout, ledger: Ledger, settings: PackSettings, plan: str) -> Manifest:
    """Write all that a manifest names beside the shards, and return the manifest of a first version."""
    manifest = Manifest(
        id="",
        kind=settings.recipe.kind,
        splits={split: _write_split(layout, ledger.shards[split]) for split in sorted(ledger.shards)},
        records=ledger.records,
        repaired_records=ledger.total.repaired,
        unknown_tokens=ledger.total.unknown_tokens,
        tokenizer=settings.tokenizer,
        settings=msgspec.to_builtins(settings.recipe),
        sources=_write_sources(layout, ledger),
        rejects=write_rejects(layout, ledger.with_rejects) if ledger.with_rejects else None,
        provenance=Provenance(
            sequence=1,
            plan=plan,
            locations=_write_locations(layout, ledger),
            commits=_commits(ledger.sources),
            encoding=settings.encoding,
            findings=dict(sorted(ledger.findings.items())),
        ),
    )
    return with_id(manifest)


def _commits(sources: list[Source]) -> dict[str, str]:
    """Map each Hub dataset among the sources, as `NAME` or `NAME@REVISION`, to the commit that was read."""
    commits = {}
    for source in sources:
        if source.commit and (match := HUB_URL.fullmatch(source.url)):
            repository, revision, _ = match.groups()
            commits[f"{repository}@{revision}" if revision else repository] = source.commit
    return commits


def _after(current: Manifest | None, manifest: Manifest) -> Manifest:
    """Number a version as the one after the current, or as the current itself where nothing changed."""
    if current is None:
        return manifest
    sequence = current.provenance.sequence + (current.id != manifest.id)
    provenance = msgspec.structs.replace(manifest.provenance, sequence=sequence)
    return msgspec.structs.replace(manifest, provenance=provenance)


def _write_split(layout: Layout, placed: list[PlacedShard]) -> Split:
    shards = [shard for shard, _ in placed]
    counts = {name: [getattr(shard, name) for shard in shards] for name in ("size", "documents", "tokens")}
    hashes = bytes.fromhex("".join(shard.hash for shard in shards))
    first_lines = [first_line for _, first_line in placed]
    return Split(
        documents=sum(counts["documents"]),
        tokens=sum(counts["tokens"]),
        shards=len(shards),
        bytes=sum(counts["size"]),
        lengths=tuple(map(sum, zip_longest(*(shard.lengths for shard in shards), fillvalue=0))),
        table=layout.put_table(tables.encode({"hash": hashes, **counts, "first_line": first_lines})),
    )


def _write_sources(layout: Layout, ledger: Ledger) -> str:
    names = tables.encode_names([source.name for source in ledger.sources])
    counts = {name: [getattr(tally, name) for tally in ledger.tallies] for name in ("lines", "documents", "tokens")}
    return layout.put_table(tables.encode({"name": names, **counts}))


def _write_locations(layout: Layout, ledger: Ledger) -> str:
    columns: dict[str, Any] = {
        "hash": b"".join(map(location_hash, ledger.sources)),
        "size": [source.size for source in ledger.sources],
        "split": tables.encode_names([source.split for source in ledger.sources]),
    }
    return layout.put_table(tables.encode(columns))
