"""Find the files of a dataset that no kept manifest names, and that no job in progress can need."""

import re
import time
from dataclasses import dataclass, field

from formats import storage, urls
from formats.dataset import Snapshot
from formats.layout import FOLDERS, Layout
from formats.manifest import explain_absence, read_manifest
from formats.storage import FileInfo
from pipelines.stages import read_plan
from pipelines.task import read_receipt
from schemas.errors import NotFoundError
from schemas.job import Job, Task, load
from schemas.manifest import Manifest

_OWN = re.compile(
    rf"(({'|'.join(FOLDERS)})/[0-9a-f]{{32}}(\.\w+|/[\w.]+)?|(.*/)?{re.escape(storage.PARTIAL_PREFIX)}\w+)"
)


@dataclass
class Garbage:
    """Manifests come first in `files`, so that an interrupted removal leaves no version with a hole in it."""

    files: list[FileInfo] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    jobs_spared: int = 0


def find_garbage(layout: Layout, keep: int | None, grace: float) -> Garbage:
    """`keep` counts versions, the current one included; None keeps all. `grace` is in seconds."""
    prefix = layout.at("")
    files = {file.url: file for file in storage.walk(layout.root) if _OWN.fullmatch(file.url[len(prefix) :])}

    def names(folder: str, suffix: str) -> list[str]:
        return [urls.base_name(url)[:32] for url in files if url.startswith(layout.at(folder)) and url.endswith(suffix)]

    current = read_manifest(layout)
    if current is None and not names("jobs/", ".json"):
        raise explain_absence(layout, None)
    versions = [manifest for name in names("manifests/", ".json") if (manifest := read_manifest(layout, name))]
    older = [manifest for manifest in versions if current is None or manifest.id != current.id]
    older.sort(
        key=lambda manifest: (manifest.provenance.sequence, files[layout.manifest(manifest.id)].modified), reverse=True
    )
    ordered = [current, *older] if current else older
    kept, retired = ordered[:keep], ordered[keep:] if keep else []
    garbage = Garbage(kept=[manifest.id for manifest in kept], retired=[manifest.id for manifest in retired])
    needed = set().union(*(_named(layout, manifest) for manifest in kept))
    # What a version or a receipt names is accounted for. Anything else may be a write in flight.
    accounted = set().union(needed, *(_named(layout, manifest, lenient=True) for manifest in retired))

    keys = names("receipts/", ".json")
    products: dict[str, set[str]] = {}
    for key, receipt in zip(
        keys, storage.in_parallel(lambda key: read_receipt(layout, key), keys, layout.root), strict=True
    ):
        shards = {layout.shard(shard.hash) for shard in receipt.shards} if receipt else set()
        products[key] = shards | {layout.receipt(key), layout.receipt_rejects(key)}
        accounted |= products[key]
        if receipt and shards <= needed:
            needed |= products[key]

    now, oldest_start = time.time(), float("inf")
    for name in names("jobs/", ".json"):
        try:
            job = load(storage.read(layout.job(name, "json")), Job)
            own = [products[key] for line in read_plan(layout.root, name) if (key := load(line, Task).key) in products]
        except (NotFoundError, ValueError):
            continue
        started = files[layout.job(name, "json")].modified
        active = max([started, *(files[url].modified for urls_ in own for url in urls_ if url in files)])
        if layout.job(name, "done") in files or now - active > grace:
            continue
        needed |= {layout.job(name, "json"), layout.job(name, "tasks")}
        # A killed job stays listed, but a later run of the same plan has finished its work.
        twins = (
            files.get(layout.manifest(manifest.id)) for manifest in versions if manifest.provenance.plan == job.plan
        )
        if not any(twin and twin.modified > started for twin in twins):
            garbage.jobs_spared += 1
            oldest_start = min(oldest_start, started)
            needed = needed.union(
                *own, (layout.tokenizer(job.tokenizer.fingerprint, file) for file in job.tokenizer.files)
            )

    def in_flight(file: FileInfo) -> bool:
        young = now - file.modified < min(grace, 600) and (
            storage.PARTIAL_PREFIX in file.url or file.url.endswith(".tasks")
        )
        return young or (file.url not in accounted and file.modified >= oldest_start)

    garbage.files = [file for url, file in files.items() if url not in needed and not in_flight(file)]
    garbage.files.sort(key=lambda file: (not file.url.startswith(layout.at("manifests/")), file.url))
    return garbage


def remove(layout: Layout, files: list[FileInfo]) -> None:
    manifests = [file.url for file in files if file.url.startswith(layout.at("manifests/"))]
    for batch in (manifests, [file.url for file in files[len(manifests) :]]):
        list(storage.in_parallel(storage.delete, batch, layout.root))


def _named(layout: Layout, manifest: Manifest, lenient: bool = False) -> set[str]:
    """A version's files. A kept version whose table cannot be read stops gc: its shards would be unknown."""
    tokenizer = manifest.tokenizer
    tables = [manifest.sources, manifest.provenance.locations, *(split.table for split in manifest.splits.values())]
    named = {layout.manifest(manifest.id), *map(layout.table, tables)}
    named |= {layout.tokenizer(tokenizer.fingerprint, name) for name in tokenizer.files}
    if manifest.rejects:
        named.add(layout.rejects(manifest.rejects))
    for split, counts in manifest.splits.items():
        if not lenient or storage.stat(layout.table(counts.table)):
            table = Snapshot(layout, manifest).shards(split)
            named |= {layout.shard(table.name(index)) for index in range(len(table))}
    return named
