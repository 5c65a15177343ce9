"""Find the files of a dataset that no kept version names, and that no job in progress can need."""

import math
import re
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.absence import explain_absence
from formats.dataset.layout import FOLDERS, Layout
from formats.dataset.manifest import read_manifest
from formats.storage import FileInfo
from formats.tokenizer.tokenizer import stored_paths
from pipelines.job.files import read_job, read_plan
from pipelines.job.receipts import read_receipt
from schemas.errors import DamagedError, NotFoundError
from schemas.job import Receipt, Task
from schemas.manifest import Manifest
from schemas.results import GcResult
from schemas.stored import load

_WRITTEN_BY_TOKENMILL = re.compile(
    rf"(({'|'.join(FOLDERS)})/[0-9a-f]{{32}}(\.\w+|/[\w.]+)?|(.*/)?{re.escape(storage.PARTIAL_PREFIX)}\w+)"
)
_WRITE_SECONDS = 600  # A partial file that is younger may still be written to.


class _Listing:
    """The files that gc may touch, by URL. A user's files in the same folder are not among them."""

    def __init__(self, layout: Layout) -> None:
        self.layout, prefix = layout, layout.url("")
        found = storage.walk(layout.root)
        ours = [file for file in found if _WRITTEN_BY_TOKENMILL.fullmatch(file.url[len(prefix) :])]
        self.files = {file.url: file for file in storage.in_parallel(storage.with_time, ours, layout.root)}
        self.of_jobs = [url for url in self.files if url.startswith(layout.url("jobs/"))]

    def documents(self, folder: str) -> list[str]:
        """List the hashes that name the JSON files of a folder."""
        pattern = re.compile(re.escape(self.layout.url(folder)) + r"/([0-9a-f]{32})\.json")
        return [match[1] for url in self.files if (match := pattern.fullmatch(url))]

    def modified(self, url: str) -> float:
        """Give the latest time at which a file can have been written."""
        return self.files[url].modified if url in self.files else -math.inf

    def earliest(self, url: str) -> float:
        """Give the earliest. The two differ where the store does not say."""
        return -math.inf if self.modified(url) == storage.UNKNOWN_TIME else self.modified(url)


class _OpenJob(NamedTuple):
    """A job with no commit that was active lately: the files that describe it, and those that it has made.

    `plan` is None where its files are damaged.
    """

    plan: str | None
    started: float
    documents: set[str]
    products: set[str]


def find_garbage(layout: Layout, keep: int | None, grace: float) -> GcResult:
    """Find what may go. `keep` counts versions, the current one included; None keeps all. `grace` is in seconds."""
    listing = _Listing(layout)
    versions = _versions(listing)
    kept, retired = (versions[:keep], versions[keep:]) if keep else (versions, [])
    products = _products_by_task(listing)

    needed = {url for manifest in kept for url in _named_by(layout, manifest)}
    needed |= _reusable(layout, products, needed)
    now, unfinished = time.time(), []
    for job in _open_jobs(listing, products, idle_since=now - grace):
        needed |= job.documents
        if not _was_finished_by_a_rerun(listing, job, versions):
            needed |= job.products
            unfinished.append(job)

    # What a version or a receipt names is accounted for. Anything else may be a write in flight.
    accounted = {url for manifest in retired for url in _named_by(layout, manifest, lenient=True)}
    accounted.update(*products.values())
    first_start = min((job.started for job in unfinished), default=math.inf)

    def may_be_in_flight(file: FileInfo) -> bool:
        precedes_its_job = storage.PARTIAL_PREFIX in file.url or file.url.endswith(".tasks")
        if precedes_its_job and now - file.modified < min(grace, _WRITE_SECONDS):
            return True
        return file.url not in accounted and file.modified >= first_start

    garbage = [file for url, file in listing.files.items() if url not in needed and not may_be_in_flight(file)]
    garbage.sort(key=lambda file: (not _is_manifest(layout, file.url), file.url))
    return GcResult(
        files={file.url: file.size for file in garbage},
        kept=[manifest.id for manifest in kept],
        retired=[manifest.id for manifest in retired],
        jobs_spared=len(unfinished),
    )


def remove(layout: Layout, urls: Collection[str]) -> None:
    """Remove files, the manifests first, so that an interruption leaves no version with a hole in it."""
    manifests = [url for url in urls if _is_manifest(layout, url)]
    others = [url for url in urls if not _is_manifest(layout, url)]
    for group in (manifests, others):
        list(storage.in_parallel(storage.delete, group, layout.root))


def _is_manifest(layout: Layout, url: str) -> bool:
    return url.startswith(layout.url("manifests/"))


def _versions(listing: _Listing) -> list[Manifest]:
    """Read the versions: the current one, then the others from the newest."""
    layout = listing.layout
    current = read_manifest(layout)
    if current is None and not listing.documents("jobs"):
        raise explain_absence(layout, None)
    stored = [manifest for name in listing.documents("manifests") if (manifest := read_manifest(layout, name))]
    stored.sort(key=lambda old: (old.provenance.sequence, listing.modified(layout.manifest(old.id))), reverse=True)
    if current is None:
        return stored
    return [current, *(manifest for manifest in stored if manifest.id != current.id)]


def _named_by(layout: Layout, manifest: Manifest, lenient: bool = False) -> Iterator[str]:
    """List a version's files. Unless `lenient`, a missing table stops gc, since its shards would be unknown."""
    yield layout.manifest(manifest.id)
    yield layout.table(manifest.sources)
    yield layout.table(manifest.provenance.locations)
    yield from map(layout.url, stored_paths(manifest.tokenizer).values())
    if manifest.rejects:
        yield layout.rejects(manifest.rejects)
    for split, counts in manifest.splits.items():
        yield layout.table(counts.table)
        if not lenient or storage.stat(layout.table(counts.table)):
            table = Snapshot(layout, manifest).shards(split)
            yield from (layout.shard(table.name(index)) for index in range(len(table)))


def _products_by_task(listing: _Listing) -> dict[str, set[str]]:
    """Map the key of each receipt that can be read to its task's files, the receipt included."""
    layout, keys = listing.layout, listing.documents("receipts")
    receipts = storage.in_parallel(lambda key: read_receipt(layout, key, Receipt), keys, layout.root)
    return {
        receipt.key: {layout.receipt(receipt.key), *map(layout.url, receipt.files)} for receipt in receipts if receipt
    }


def _reusable(layout: Layout, products: dict[str, set[str]], needed: set[str]) -> set[str]:
    """Find the receipts, with the files beside them, of the tasks whose other files all stay."""
    beside_receipts = layout.url("receipts/")
    reusable: set[str] = set()
    for urls in products.values():
        if all(url in needed or url.startswith(beside_receipts) for url in urls):
            reusable |= urls
    return reusable


def _open_jobs(listing: _Listing, products: dict[str, set[str]], idle_since: float) -> Iterator[_OpenJob]:
    layout = listing.layout
    for name in listing.documents("jobs"):
        if layout.job_done(name) in listing.files:
            continue
        documents = {url for url in listing.of_jobs if url.startswith(layout.url(f"jobs/{name}."))}
        try:
            job = msgspec.structs.replace(read_job(layout, name), output=layout.root)  # It may have been moved.
            stages = [stage for stage in range(max(len(job.stages), 1)) if layout.job_plan(name, stage) in documents]
            keys = [load(line, Task).key for stage in stages for line in read_plan(job, stage)]
            made = {url for key in keys for url in products.get(key, ())}
            plan, needed = job.plan, made | set(map(layout.url, job.files))
        except NotFoundError:  # It has ended since the listing.
            continue
        except (DamagedError, ValueError):  # Its workers may be running still, and any file may be theirs.
            plan, made, needed = None, set(), {url for url in listing.files if not _is_manifest(layout, url)}
        if max(map(listing.modified, documents | made)) >= idle_since:
            yield _OpenJob(plan, listing.earliest(layout.job(name)), documents, needed)


def _was_finished_by_a_rerun(listing: _Listing, open_job: _OpenJob, versions: list[Manifest]) -> bool:
    """Tell whether a later run of the same plan has committed. A killed job stays listed all the same."""
    twins = (manifest for manifest in versions if manifest.provenance.plan == open_job.plan)
    return any(listing.earliest(listing.layout.manifest(twin.id)) > open_job.started > -math.inf for twin in twins)
