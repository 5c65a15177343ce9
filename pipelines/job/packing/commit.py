"""The last stage of `pack` and `import`: check what the tasks made, then write the tables and the manifest.

Until that last write, readers see the earlier version.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from formats.dataset import tables
from formats.dataset.columns import with_provenance, write_groups
from formats.dataset.drops import encode_drop_table
from formats.dataset.layout import Layout
from formats.dataset.manifest import latest_copy, with_id, write_manifest
from formats.tokenizer import Tokenizer
from pipelines.curate.curators import commonest_reasons, in_order_of_reasons, review, working_on
from pipelines.curate.selector import absence_message, idle_warnings
from pipelines.encode.findings import finding_warnings
from pipelines.job.packing.check import FileCheck
from pipelines.job.packing.counts import PlacedShard, Totals, read_rejects, write_rejects
from pipelines.job.packing.encode import CONVERT, TOKENIZE
from pipelines.job.packing.mapping import MAP, TOKENIZE_MAPPED
from pipelines.job.packing.replacing import KnownSource, as_known, check_replaces, is_rerun
from pipelines.job.packing.shards import adds_up
from pipelines.job.stage import Earlier, FinishedStage, Stage, TaskContext
from schemas.curation_stages import CurationSettings
from schemas.errors import DatasetError, InputError
from schemas.job import Job, Task
from schemas.manifest import ColumnFiles, ColumnGroup, DropList, DropsInfo, Manifest, Provenance, Records, Split
from schemas.sources import HUB_URL, Source
from schemas.stages import CommitReceipt, EncodeReceipt, PackSettings, PackSummary, RecordCounts

_REMOVING_FLAGS = {"blocked_domains": "--block-domains", "masks": "--mask", "maps": "--map"}


class CommitTask(Task, frozen=True, kw_only=True):
    earlier: Earlier


def plan_commit(job: Job, earlier: Earlier) -> list[CommitTask]:
    return [CommitTask(index=0, key=job.name, earlier=earlier)]


def _run(task: CommitTask, context: TaskContext) -> CommitReceipt:
    job, settings = context.job, PackSettings.of(context.job)
    totals = checked_totals(job, task.earlier)
    # Once more, since another job may have committed while this one ran.
    recipe, sources = msgspec.to_builtins(settings.recipe), as_known(totals.sources)
    current = check_replaces(Layout(job.output), recipe, settings.tokenizer, sources, settings.overwrite)
    manifest = write_tables(job, totals)
    warnings = publish_version(job, current, manifest)
    return commit_receipt(task, manifest, summary_of(job, task.earlier), warnings)


_WRITERS = (TOKENIZE, TOKENIZE_MAPPED, CONVERT)
_CHECK = FileCheck("Check", _WRITERS, lambda job: PackSettings.of(job).tokenizer)
PACKING = (*_WRITERS, _CHECK.stage)  # What `checked_totals` and `summary_of` need.
COMMIT = Stage(
    name="Commit",
    activity="Committing",
    task_type=CommitTask,
    receipt_type=CommitReceipt,
    plan=plan_commit,
    run=_run,
    needs=PACKING,
)


def publish_version(job: Job, current: Manifest | None, manifest: Manifest) -> list[str]:
    """Make a manifest the current version, and return what to warn of."""
    layout = Layout(job.output)
    previous = current or latest_copy(layout)
    if current and is_rerun(current, manifest.settings):
        known = {*manifest.column_names(), *job.settings.get("carried", ())}  # `JobDraft` saw those at the start.
        has_measures = {*manifest.provenance.measures}.issuperset(current.provenance.measures)
        if not (has_measures and known.issuperset(current.column_names("annotation"))):
            raise DatasetError(
                f"Columns were added to {layout.root} while this job ran, so nothing was committed. "
                "Run the command again, which keeps them and reuses the finished tasks."
            )
    write_manifest(layout, _after(previous, manifest))
    return _old_text_warnings(layout, previous, manifest)


def commit_receipt(task: CommitTask, manifest: Manifest, packed: PackSummary, warnings: Sequence[str]) -> CommitReceipt:
    return CommitReceipt(
        key=task.key,
        job=task.key,
        id=manifest.id,
        run=task.earlier.run,
        reused=task.earlier.reused,
        input_bytes=packed.input_bytes,
        warnings=(*packed.warnings, *warnings),
    )


def summary_of(job: Job, earlier: Earlier) -> PackSummary:
    written, counts = _written(earlier), Counter[str]()
    for receipt in written.receipts:
        counts.update(receipt.curator_counts)
    idle = set.intersection(*(set(receipt.idle_conditions) for receipt in written.receipts))
    return PackSummary(
        input_bytes=sum(task.size for task in written.tasks),
        curator_counts=dict(counts),
        warnings=tuple(idle_warnings(PackSettings.of(job).recipe.where, idle, "of the inputs")),
    )


def _written(earlier: Earlier) -> FinishedStage[Any, EncodeReceipt]:
    return next(earlier[stage] for stage in _WRITERS if stage in earlier)


def _old_text_warnings(layout: Layout, previous: Manifest | None, manifest: Manifest) -> list[str]:
    """Say that a removal does not reach earlier versions. They stay, since a training run may be reading one."""
    named = {name for settings in (manifest.settings, *manifest.settings.get("curation", [])) for name in settings}
    flag = next((flag for name, flag in _REMOVING_FLAGS.items() if name in named), None)
    if previous is None or previous.id == manifest.id or not flag:
        return []
    if is_rerun(previous, manifest.settings) and previous.records.read < manifest.records.read:  # An append.
        return []
    return [
        f"The earlier version {previous.id} is still in the folder, with any text that {flag} now removes. "
        f"Once no training run needs it, delete it with `tokenmill gc {shlex.quote(layout.root)} --keep 1`."
    ]


def _after(current: Manifest | None, manifest: Manifest) -> Manifest:
    """Number a version as the one after the current, or as the current itself where nothing changed."""
    if current is None:
        return manifest
    return with_provenance(manifest, sequence=current.provenance.sequence + (current.id != manifest.id))


def tokenizing_stages(job: Job) -> list[Stage[Any, Any]]:
    """List the stages that make shards of a job's inputs, and check them."""
    recipe = PackSettings.of(job).recipe
    if recipe.command == "import":
        return [CONVERT, _CHECK.stage]
    return [MAP, TOKENIZE_MAPPED, _CHECK.stage] if recipe.maps else [TOKENIZE, _CHECK.stage]


def checked_totals(job: Job, earlier: Earlier) -> Totals:
    """Add up the tasks' receipts, and refuse what must not become a dataset."""
    settings, layout, totals = PackSettings.of(job), Layout(job.output), Totals()
    written = _written(earlier)
    for finished, receipt in zip(written.tasks, written.receipts, strict=True):
        totals.add(finished, receipt)
    _check_sums(layout, totals)
    _CHECK.finish(job, earlier)
    absent = set.intersection(*(set(receipt.absent_fields) for receipt in written.receipts))
    if absent and totals.records.read:
        message = absence_message(absent, "of the inputs", totals.sources, settings.recipe)
        raise InputError(f"{message} Nothing was committed. Name one of them.")
    _check_counts(layout, totals, settings.max_rejected, partial(_early_warnings, job, earlier))
    Tokenizer.load(layout.root, settings.tokenizer)  # Reading its files checks them.
    return totals


def nothing_left(records: Records, warnings: Sequence[str]) -> InputError:
    """`warnings` are the curators', which may tell why."""
    return InputError(
        f"No document is left to train on, so nothing was committed: {records.dropped:,} of {records.read:,} records "
        f"were dropped ({commonest_reasons(records.dropped_by)}). " + " ".join(["Loosen those settings.", *warnings])
    )


def _early_warnings(job: Job, earlier: Earlier) -> list[str]:
    """Let the curators on texts review a job that ends before the others have run."""
    curators = CurationSettings.of(job).curators if "curation" in job.settings else []
    return review(working_on("texts", curators), Counter(summary_of(job, earlier).curator_counts))


def _check_counts(layout: Layout, totals: Totals, max_rejected: float, warnings: Callable[[], list[str]]) -> None:
    records = totals.records
    if records.rejected > max_rejected * records.read or (records.rejected and not records.kept):
        first = next(read_rejects(layout, totals.with_rejects[:1]))
        raise InputError(
            f"{records.rejected:,} of {records.read:,} records ({records.rejected / records.read:.2%}) were rejected, "
            f"and the ceiling is {max_rejected * 100:g}%, so nothing was committed. The first: {first.file}, "
            f"line {first.line}: {first.reason}. Mend the cause, or raise --max-rejected: finished tasks are reused."
        )
    if records.dropped and "train" not in totals.shards:
        raise nothing_left(records, warnings())
    if not records.kept and totals.findings:
        raise InputError(" ".join(["No record has anything left to learn.", *finding_warnings(totals.findings)]))
    if not records.kept:
        raise InputError(
            f"No usable record: the inputs hold {records.read:,}, none with any text. Check INPUT and the field."
        )
    if "train" not in totals.shards:
        raise InputError("Every document went to validation, so nothing is left to train on. Lower --val-fraction.")


def _check_sums(layout: Layout, totals: Totals) -> None:
    shards = [shard for placed in totals.shards.values() for shard, _ in placed]
    if not adds_up([totals.total], shards):
        raise DatasetError(
            "The shards do not hold what the tasks say that they read, so nothing was committed. "
            f"Delete {layout.url('receipts')} and run the command again."
        )


def write_tables(job: Job, totals: Totals) -> Manifest:
    """Write the tables and the list of rejects, and return the manifest of a first version."""
    settings, layout = PackSettings.of(job), Layout(job.output)
    manifest = Manifest(
        id="",
        kind=settings.recipe.kind,
        splits={split: write_split(layout, totals.shards[split]) for split in sorted(totals.shards)},
        records=totals.records,
        repaired_records=totals.total.repaired,
        unknown_tokens=totals.total.unknown_tokens,
        tokenizer=settings.tokenizer,
        settings=msgspec.to_builtins(settings.recipe),
        sources=write_sources(layout, [source.name for source in totals.sources], totals.by_source),
        rejects=write_rejects(layout, totals.with_rejects) if totals.with_rejects else None,
        drops=write_drop_table(layout, totals.drop_lists, {}),
        provenance=Provenance(
            sequence=1,
            plan=job.plan,
            locations=write_locations(layout, list(as_known(totals.sources))),
            commits=_commits(totals.sources),
            encoding=settings.encoding,
            findings=dict(sorted(totals.findings.items())),
            columns=write_column_groups(layout, totals.shards, totals.drop_columns),
            kept_fields=settings.kept_fields,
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


def write_column_groups(
    layout: Layout, shards: Mapping[str, list[PlacedShard]], of_drops: Sequence[ColumnFiles]
) -> tuple[ColumnGroup, ...]:
    return write_groups(layout, [*(shard.columns for split in sorted(shards) for shard, _ in shards[split]), *of_drops])


def write_drop_table(layout: Layout, lists: Sequence[DropList], tokens: Mapping[str, int]) -> DropsInfo | UnsetType:
    if not lists:
        return UNSET
    return DropsInfo(table=layout.put_table(encode_drop_table(lists)), tokens=in_order_of_reasons(tokens))


def write_sources(layout: Layout, names: Sequence[str], by_source: Sequence[RecordCounts]) -> str:
    columns = {name: [getattr(counts, name) for counts in by_source] for name in ("lines", "documents", "tokens")}
    return layout.put_table(tables.encode({"name": tables.encode_names(names), **columns}))


def write_locations(layout: Layout, sources: Sequence[KnownSource]) -> str:
    columns: dict[str, Any] = {
        "hash": b"".join(source.location for source in sources),
        "size": [source.size for source in sources],
        "split": tables.encode_names([source.split for source in sources]),
    }
    return layout.put_table(tables.encode(columns))
