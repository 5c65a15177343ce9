"""Check what a job's tasks have packed, and write all that a manifest names beside the shards."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from formats.dataset import tables
from formats.dataset.drops import encode_drop_table
from formats.dataset.layout import Layout
from formats.dataset.manifest import with_id
from formats.tokenizer import Tokenizer
from pipelines.curate.selection.selector import absence_message
from pipelines.encode.findings import finding_warnings
from pipelines.job.packing import evidence
from pipelines.job.packing.ledger import Ledger, PlacedShard
from pipelines.job.packing.rejects import read_rejects, write_rejects
from pipelines.job.packing.replacing import location_hash
from pipelines.job.stage import FinishedStage
from schemas.drops import DropList
from schemas.errors import DatasetError, InputError
from schemas.job import Job
from schemas.manifest import DropsInfo, Manifest, Provenance, Records, Split
from schemas.rules import commonest_reasons, in_order_of_reasons
from schemas.sources import HUB_URL, Source
from schemas.stages import EncodeReceipt, EncodeTask, PackSettings, Tally


def checked_ledger(job: Job, written: FinishedStage[EncodeTask, EncodeReceipt]) -> Ledger:
    """Add up the tasks' receipts, and refuse what must not become a dataset."""
    settings, layout, ledger = PackSettings.of(job), Layout(job.output), Ledger()
    for finished, receipt in zip(written.tasks, written.receipts, strict=True):
        ledger.add(finished, receipt)
    _check_evidence(layout, ledger, written.receipts, settings)
    absent = set.intersection(*(set(receipt.absent_fields) for receipt in written.receipts))
    if absent and ledger.records.read:
        message = absence_message(absent, "of the inputs", ledger.sources, settings.recipe.fields)
        raise InputError(f"{message} Nothing was committed. Name one of them.")
    _check_counts(layout, ledger, settings.max_rejected)
    Tokenizer.load(layout.root, settings.tokenizer)  # Reading its files checks them.
    return ledger


def nothing_left(records: Records) -> InputError:
    return InputError(
        f"No document is left to train on, so nothing was committed: {records.dropped:,} of {records.read:,} records "
        f"were dropped ({commonest_reasons(records.dropped_by)}). Loosen those settings."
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
    if records.dropped and "train" not in ledger.shards:
        raise nothing_left(records)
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
        evidence.check_lists(layout, receipt)


def write_tables(job: Job, ledger: Ledger) -> Manifest:
    """Write the tables and the list of rejects, and return the manifest of a first version."""
    settings, layout = PackSettings.of(job), Layout(job.output)
    manifest = Manifest(
        id="",
        kind=settings.recipe.kind,
        splits={split: write_split(layout, ledger.shards[split]) for split in sorted(ledger.shards)},
        records=ledger.records,
        repaired_records=ledger.total.repaired,
        unknown_tokens=ledger.total.unknown_tokens,
        tokenizer=settings.tokenizer,
        settings=msgspec.to_builtins(settings.recipe),
        sources=write_sources(layout, [source.name for source in ledger.sources], ledger.tallies),
        rejects=write_rejects(layout, ledger.with_rejects) if ledger.with_rejects else None,
        drops=write_drop_table(layout, ledger.drop_lists, {}),
        provenance=Provenance(
            sequence=1,
            plan=job.plan,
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


def write_split(layout: Layout, placed: list[PlacedShard]) -> Split:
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


def write_drop_table(layout: Layout, lists: Sequence[DropList], tokens: Mapping[str, int]) -> DropsInfo | UnsetType:
    if not lists:
        return UNSET
    return DropsInfo(table=layout.put_table(encode_drop_table(lists)), tokens=in_order_of_reasons(tokens))


def write_sources(layout: Layout, names: Sequence[str], tallies: Sequence[Tally]) -> str:
    counts = {name: [getattr(tally, name) for tally in tallies] for name in ("lines", "documents", "tokens")}
    return layout.put_table(tables.encode({"name": tables.encode_names(names), **counts}))


def _write_locations(layout: Layout, ledger: Ledger) -> str:
    columns: dict[str, Any] = {
        "hash": b"".join(map(location_hash, ledger.sources)),
        "size": [source.size for source in ledger.sources],
        "split": tables.encode_names([source.split for source in ledger.sources]),
    }
    return layout.put_table(tables.encode(columns))
