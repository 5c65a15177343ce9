"""The last stage: check what the tasks made, then write its tables and the manifest.

Until that last write the earlier version stands whole.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from formats.dataset.layout import Layout
from formats.dataset.manifest import latest_copy, write_manifest
from pipelines.curate.selection.selector import idle_warnings
from pipelines.job.packing.assembly import checked_ledger, write_tables
from pipelines.job.packing.replacing import as_known, check_replaces
from pipelines.job.stage import FinishedStage, Stage, TaskContext
from schemas.job import Job, Receipt, Task
from schemas.manifest import Manifest
from schemas.stages import CommitReceipt, EncodeReceipt, PackSettings


class CommitTask(Task, frozen=True, kw_only=True):
    """`earlier` are all the stages before, of which the last has written the dataset's shards."""

    earlier: Sequence[FinishedStage[Any, Any]]


def plan_commit(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[CommitTask]:
    return [CommitTask(index=0, key=job.name, earlier=earlier)]


def _run(task: CommitTask, context: TaskContext) -> CommitReceipt:
    job, settings = context.job, PackSettings.of(context.job)
    ledger = checked_ledger(job, task.earlier[-1])
    # Once more, since another job may have committed while this one ran.
    recipe, sources = msgspec.to_builtins(settings.recipe), as_known(ledger.sources)
    current = check_replaces(Layout(job.output), recipe, settings.tokenizer, sources, settings.overwrite)
    return publish_version(job, task, current, write_tables(job, ledger))


COMMIT = Stage(
    name="Commit", activity="Committing", task_type=CommitTask, receipt_type=CommitReceipt, plan=plan_commit, run=_run
)


def publish_version(job: Job, task: CommitTask, current: Manifest | None, manifest: Manifest) -> CommitReceipt:
    """Make a manifest the current version, and count the job's tasks."""
    layout = Layout(job.output)
    previous = current or latest_copy(layout)
    write_manifest(layout, _after(previous, manifest))
    receipts = [receipt for stage in task.earlier for receipt in stage.receipts]
    run = sum(receipt.job == job.name for receipt in receipts)
    input_bytes = sum(first.size for first in task.earlier[0].tasks)
    return CommitReceipt(
        key=task.key,
        job=job.name,
        id=manifest.id,
        run=run,
        reused=len(receipts) - run,
        input_bytes=input_bytes,
        warnings=(*_idle_warnings(job, receipts), *_old_text_warnings(previous, manifest)),
    )


def _idle_warnings(job: Job, receipts: Sequence[Receipt]) -> list[str]:
    idle = [set(receipt.idle_conditions) for receipt in receipts if isinstance(receipt, EncodeReceipt)]
    return idle_warnings(PackSettings.of(job).recipe.where, set.intersection(*idle), "of the inputs") if idle else []


def _old_text_warnings(previous: Manifest | None, manifest: Manifest) -> list[str]:
    """Say that a redaction does not reach earlier versions. They stay, since a training run may be reading one."""
    if previous is None or previous.id == manifest.id or not manifest.settings.get("maps"):
        return []
    return [
        f"The earlier version {previous.id} is still in the folder, with any text that --map now removes. "
        "Once no training run needs it, delete it with `tokenmill gc OUTPUT --keep 1`."
    ]


def _after(current: Manifest | None, manifest: Manifest) -> Manifest:
    """Number a version as the one after the current, or as the current itself where nothing changed."""
    if current is None:
        return manifest
    sequence = current.provenance.sequence + (current.id != manifest.id)
    provenance = msgspec.structs.replace(manifest.provenance, sequence=sequence)
    return msgspec.structs.replace(manifest, provenance=provenance)
