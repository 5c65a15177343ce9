"""The stage whose one task decides which duplicates go."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from formats.dataset.layout import Layout
from formats.hashes import hash_bytes, hash_json
from formats.storage.faults import reporting
from pipelines.job.curating import linking
from pipelines.job.curating.scan import datasets_of, scanned_shards
from pipelines.job.curating.work_files import write_parts
from pipelines.job.stage import FinishedStage, Stage, TaskContext
from schemas.curation_stages import CurationSettings, DecideReceipt, DecideTask
from schemas.job import Job


def _plan(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[DecideTask]:
    shards = tuple(scanned for scanned, _ in scanned_shards(job, earlier))
    datasets = datasets_of(job, earlier)
    placed = [(scanned.scan, scanned.dataset, scanned.first_line) for scanned in shards]
    task = DecideTask(
        index=0,
        key=hash_json(["decide", placed, [snapshot.manifest.id for snapshot in datasets]]),
        size=sum(scanned.signed_bytes(scanned.shard.documents) for scanned in shards),
        shards=shards,
        block_size=linking.BLOCK_DOCUMENTS,
        links=tuple(linked.key for linked in earlier[-1].tasks),
        sources=tuple((snapshot.layout.root, snapshot.manifest.sources) for snapshot in datasets),
    )
    return [task]


def _run(task: DecideTask, context: TaskContext) -> DecideReceipt:
    from pipelines.job.curating.sweep import Sweep  # It brings numba.

    layout, recipe, decisions = Layout(context.job.output), CurationSettings.of(context.job).recipe, []

    def parts() -> Iterator[bytes]:
        with reporting("write to", tempfile.gettempdir()), tempfile.TemporaryFile() as scratch:
            for verdicts in Sweep(layout, task, recipe, scratch).verdicts(context.advance):
                part = verdicts.encode()
                decisions.append(hash_bytes(part))
                yield part

    files = write_parts(layout, task.key, len(task.shards), parts())
    return DecideReceipt(key=task.key, job=context.job.name, files=files, decisions=tuple(decisions))


DECIDE = Stage(
    name="Decide", activity="Deduplicating", task_type=DecideTask, receipt_type=DecideReceipt, plan=_plan, run=_run
)
