"""The stage that reads each shard once: it judges the documents one by one, and signs them for deduplication."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout, signatures_path
from formats.hashes import hash_json
from pipelines.curate.verdicts import Verdicts
from pipelines.job.curating.opening import opened_dataset
from pipelines.job.curating.places import open_shard, places_of
from pipelines.job.curating.work_files import write_parts
from pipelines.job.stage import FinishedStage, Stage, TaskContext, finished_stage
from schemas.curation_stages import CurationRecipe, CurationSettings, ScannedShard, ScanReceipt, ScanTask
from schemas.job import Job

_VERSION = 2  # It goes up when a correction changes a verdict, so that no earlier one is reused.


class _Placed(NamedTuple):
    task: ScanTask
    dataset: int
    first_line: int


def datasets_of(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[Snapshot]:
    """Open the dataset that is curated, and then those of `--against`."""
    return [opened_dataset(job, earlier), *map(Snapshot.open, CurationSettings.of(job).against)]


def scanned_shards(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[tuple[ScannedShard, ScanReceipt]]:
    """List all shards in the order of precedence: validation, the datasets of `--against`, then training."""
    receipts = {receipt.key: receipt for receipt in finished_stage(job, earlier, SCAN).receipts}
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


def _placed(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> Iterator[_Placed]:
    recipe = CurationSettings.of(job).recipe
    own_rules = msgspec.to_builtins(msgspec.structs.replace(recipe, against=()))
    for dataset, snapshot in enumerate(datasets_of(job, earlier)):
        manifest = snapshot.manifest
        samples = sum("sample" in curation for curation in manifest.settings.get("curation", []))
        about: dict[str, Any] = {"tokenizer": manifest.tokenizer, "kind": manifest.kind, "earlier_samples": samples}
        for name in manifest.splits:
            split, rules = (None, [recipe.dedup, manifest.id]) if dataset else (name, own_rules)
            for shard, first_line in places_of(snapshot, name):
                key = hash_json(["scan", _VERSION, shard.hash, split, rules, manifest.kind, samples])
                task = ScanTask(index=0, key=key, size=shard.size, shard=shard, split=split, **about)
                yield _Placed(task, dataset, first_line)


def _plan(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> list[ScanTask]:
    distinct = {placed.task.key: placed.task for placed in _placed(job, earlier)}
    return [msgspec.structs.replace(task, index=index) for index, task in enumerate(distinct.values())]


def _load(job: Job) -> Any:
    if CurationSettings.of(job).recipe == CurationRecipe():  # Only --where or --map, which need no numba.
        return None
    from pipelines.job.curating.scanner import Scanner

    return Scanner(job)


def _run(task: ScanTask, context: TaskContext) -> ScanReceipt:
    shard = open_shard(task.shard, task.tokenizer)
    receipt = ScanReceipt(
        key=task.key, job=context.job.name, first_line=shard.line(0), last_line=shard.line(len(shard) - 1)
    )
    if context.tools is None:
        context.advance(task.size)
        files = write_parts(Layout(context.job.output), task.key, 1, [Verdicts.joined([]).encode()])
        return msgspec.structs.replace(receipt, files=files)
    scanned: ScanReceipt = context.tools.scan(task, shard, receipt, context.advance)
    return scanned


def _accepts(job: Job, task: ScanTask, receipt: ScanReceipt) -> bool:
    """Refuse a receipt whose signatures were in another dataset's folder, and are gone."""
    kind = CurationSettings.of(job).recipe.dedup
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
    load=_load,
    accepts=_accepts,
)
