"""Find the files of a dataset that no kept version names, and that no job in progress can need."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import msgspec
from msgspec import UNSET

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.absence import explain_absence
from formats.dataset.layout import FOLDERS, SIGNATURE_KINDS, Layout, signatures_path
from formats.dataset.manifest import read_manifest
from formats.storage import FileInfo
from formats.tokenizer.tokenizer import stored_paths
from pipelines.job.files import read_job, read_plan
from pipelines.job.receipts import read_receipt
from schemas.errors import DamagedError, NotFoundError
from schemas.job import Job, Receipt, Task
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

    def documents(self, folder: str, suffix: str = "json") -> list[str]:
        """List the hashes that name a folder's files with a suffix."""
        pattern = re.compile(re.escape(self.layout.url(folder)) + rf"/([0-9a-f]{{32}})\.{suffix}")
        return [match[1] for url in self.files if (match := pattern.fullmatch(url))]

    def modified(self, url: str) -> float:
        """Give the latest time at which a file can have been written."""
        return self.files[url].modified if url in self.files else -math.inf

    def earliest(self, url: str) -> float:
        """Give the earliest. The two differ where the store does not say."""
        return -math.inf if self.modified(url) == storage.UNKNOWN_TIME else self.modified(url)


class _OpenJob(NamedTuple):
    """A job with no commit that was active lately: the files that describe it, and those that it needs.

    `plan` is None where its documents cannot be read.
    """

    plan: str | None
    started: float
    documents: set[str]
    products: set[str]


def find_garbage(layout: Layout, keep: int | None, grace: float, warn: Callable[[str], None]) -> GcResult:
    """Find what may go. `keep` counts versions, the current one included; None keeps all. `grace` is in seconds."""
    listing = _Listing(layout)
    versions = _versions(listing)
    kept, retired = _kept_and_retired(versions, keep)
    receipts = _receipts(listing)
    products = {receipt.key: _files_of(layout, receipt) for receipt in receipts}

    needed = {url for manifest in kept for url in _named_by(layout, manifest)}
    needed |= _reusable(layout, products, needed)
    now, unfinished = time.time(), []
    for job in _open_jobs(listing, receipts, now - grace, warn):
        needed |= job.documents
        if not _was_finished_by_a_rerun(listing, job, versions):
            needed |= job.products
            unfinished.append(job)

    # What a version or a receipt names is accounted for. Anything else may be a write in flight.
    accounted = {url for manifest in retired for url in _named_by(layout, manifest, lenient=True)}
    accounted.update(*products.values())
    first_start = min((job.started for job in unfinished), default=math.inf)

    def may_be_in_flight(file: FileInfo) -> bool:
        if storage.PARTIAL_PREFIX in file.url and now - file.modified < min(grace, _WRITE_SECONDS):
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


def _kept_and_retired(versions: list[Manifest], keep: int | None) -> tuple[list[Manifest], list[Manifest]]:
    """Divide the versions. One that is newer than the current stays, since its commit may be one write from its end."""
    kept, retired = list[Manifest](), list[Manifest]()
    for rank, manifest in enumerate(versions):
        is_pending = manifest.provenance.sequence > versions[0].provenance.sequence
        if keep is None or rank < keep or is_pending:
            kept.append(manifest)
        else:
            retired.append(manifest)
    return kept, retired


def _named_by(layout: Layout, manifest: Manifest, lenient: bool = False) -> Iterator[str]:
    """List a version's files. Unless `lenient`, a missing or damaged table stops gc, since what it needs is unknown."""
    snapshot = Snapshot(layout, manifest)
    if not lenient and manifest.provenance.checksum is None:  # Only the table shows that its name is undamaged.
        snapshot.table(manifest.provenance.locations, bytes)
    yield layout.manifest(manifest.id)
    yield layout.table(manifest.sources)
    yield layout.table(manifest.provenance.locations)
    yield from map(layout.url, stored_paths(manifest.tokenizer).values())
    if manifest.rejects:
        yield layout.rejects(manifest.rejects)
    for split, counts in manifest.splits.items():
        yield layout.table(counts.table)
        with contextlib.suppress(DamagedError) if lenient else contextlib.nullcontext():
            table = snapshot.shards(split)
            for name in map(table.name, range(len(table))):
                yield layout.shard(name)
                yield from (layout.url(signatures_path(name, kind)) for kind in SIGNATURE_KINDS)
    if manifest.drops is not UNSET:
        yield layout.table(manifest.drops.table)
        with contextlib.suppress(DamagedError) if lenient else contextlib.nullcontext():
            yield from (layout.drops(listed.hash) for listed in snapshot.drop_lists)


def _receipts(listing: _Listing) -> list[Receipt]:
    """Read the receipts that can be read."""
    layout, keys = listing.layout, listing.documents("receipts")
    return list(filter(None, storage.in_parallel(lambda key: read_receipt(layout, key, Receipt), keys, layout.root)))


def _files_of(layout: Layout, receipt: Receipt) -> set[str]:
    return {layout.receipt(receipt.key), *map(layout.url, receipt.files)}


def _reusable(layout: Layout, products: dict[str, set[str]], needed: set[str]) -> set[str]:
    """Find the receipts, with the files beside them, of the tasks whose other files all stay."""
    beside_receipts = layout.url("receipts/")
    reusable: set[str] = set()
    for urls in products.values():
        if all(url in needed or url.startswith(beside_receipts) for url in urls):
            reusable |= urls
    return reusable


def _open_jobs(
    listing: _Listing, receipts: list[Receipt], idle_since: float, warn: Callable[[str], None]
) -> Iterator[_OpenJob]:
    layout = listing.layout
    for name in sorted({*listing.documents("jobs"), *listing.documents("jobs", "tasks")}):
        if layout.job_done(name) in listing.files:
            continue
        documents = {url for url in listing.of_jobs if url.startswith(layout.url(f"jobs/{name}."))}
        try:
            job, keys = _read_job_and_keys(listing, name)
        except (NotFoundError, DamagedError, ValueError):
            job, keys = None, set()
        its_receipts = (receipt for receipt in receipts if receipt.key in keys or receipt.job == name)
        made = {url for receipt in its_receipts for url in _files_of(layout, receipt)}
        if max(map(listing.modified, documents | made)) < idle_since:
            continue
        started = listing.earliest(layout.job(name))
        if job:
            yield _OpenJob(job.plan, started, documents, made | set(map(layout.url, job.files)))
            continue
        warn(
            f"{layout.job(name)} or its plan is damaged or missing, or the job is just starting or ending. Any file "
            "may be that job's, so all are kept until it has been idle for --grace. If no job runs, give --grace 0."
        )
        yield _OpenJob(None, started, documents, {url for url in listing.files if not _is_manifest(layout, url)})


def _read_job_and_keys(listing: _Listing, name: str) -> tuple[Job, set[str]]:
    """Read a job, and the keys of the tasks that it has planned so far."""
    layout = listing.layout
    job = msgspec.structs.replace(read_job(layout, name), output=layout.root)  # It may have been moved.
    later_stages = [stage for stage in range(1, len(job.stages)) if layout.job_plan(name, stage) in listing.files]
    return job, {load(line, Task).key for stage in (0, *later_stages) for line in read_plan(job, stage)}


def _was_finished_by_a_rerun(listing: _Listing, open_job: _OpenJob, versions: list[Manifest]) -> bool:
    """Tell whether a later run of the same plan has committed. A killed job stays listed all the same."""
    twins = (manifest for manifest in versions if manifest.provenance.plan == open_job.plan)
    return any(listing.earliest(listing.layout.manifest(twin.id)) > open_job.started > -math.inf for twin in twins)
