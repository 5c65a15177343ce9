"""Find the files of a dataset that no kept version names, and that no job in progress can need."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import msgspec
from msgspec import UNSET

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import OWN_FILE, SIGNATURE_KINDS, Layout, column_table_path, columns_path, signatures_path
from formats.dataset.manifest import explain_absence, read_manifest
from formats.storage import FileInfo
from formats.tokenizer.tokenizer import stored_paths
from pipelines.job.state import read_job, read_plan, read_receipt
from schemas.errors import DamagedError, NotFoundError
from schemas.job import Job, Receipt, Task
from schemas.manifest import Manifest
from schemas.results import GcResult
from schemas.stored import load

_WRITTEN_BY_TOKENMILL = re.compile(rf"{OWN_FILE}|(.*/)?{re.escape(storage.PARTIAL_PREFIX)}\w+")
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
    """A job with no commit that was active lately, and the files that it needs.

    Nothing tells a killed job from a slow one, even once an equal job has committed.
    """

    started: float
    files: set[str]


def find_garbage(layout: Layout, keep: int | None, grace: float, warn: Callable[[str], None]) -> GcResult:
    """Find what may go. `keep` counts versions, the current one included; None keeps all. `grace` is in seconds."""
    listing = _Listing(layout)
    versions = _versions(listing)
    receipts, now = _receipts(listing), time.time()
    jobs = list(_open_jobs(listing, receipts, now - grace, warn))
    first_start = min((job.started for job in jobs), default=None)

    def is_as_new_as_a_job(url: str) -> bool:
        return first_start is not None and listing.modified(url) >= first_start

    kept, retired = _kept_and_retired(versions, keep, lambda version: is_as_new_as_a_job(layout.manifest(version.id)))
    needed = {url for manifest in kept for url in files_named_by(layout, manifest)}
    needed |= _reusable(layout, receipts, needed) | {layout.uncurated(manifest.id) for manifest in kept}
    needed.update(*(job.files for job in jobs))

    def may_be_in_flight(file: FileInfo) -> bool:
        """A job writes a file before the receipt that names it, and may write one that another job wrote too."""
        if storage.PARTIAL_PREFIX in file.url and now - file.modified < min(grace, _WRITE_SECONDS):
            return True
        return is_as_new_as_a_job(file.url) and not _is_manifest(layout, file.url)

    garbage = [file for url, file in listing.files.items() if url not in needed and not may_be_in_flight(file)]
    garbage.sort(key=lambda file: (not _is_manifest(layout, file.url), file.url))
    return GcResult(
        files={file.url: file.size for file in garbage},
        kept=[manifest.id for manifest in kept],
        retired=[manifest.id for manifest in retired],
        jobs_spared=len(jobs),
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


def _kept_and_retired(
    versions: list[Manifest], keep: int | None, came_during_a_job: Callable[[Manifest], bool]
) -> tuple[list[Manifest], list[Manifest]]:
    """Divide the versions. Two kinds stay beyond `keep`.

    The commit of one that is newer than the current may be one write from its end. One that was replaced during an
    open job may be what that job reads.
    """
    kept, retired = list[Manifest](), list[Manifest]()
    for rank, manifest in enumerate(versions):
        is_pending = manifest.provenance.sequence > versions[0].provenance.sequence
        if keep is None or rank < keep or is_pending or came_during_a_job(versions[rank - 1]):
            kept.append(manifest)
        else:
            retired.append(manifest)
    return kept, retired


def files_named_by(layout: Layout, manifest: Manifest) -> Iterator[str]:
    """List a version's files. A missing or damaged table stops gc, since what the version needs is then unknown."""
    snapshot = Snapshot(layout, manifest)
    if manifest.provenance.checksum is None:  # Only the table shows that its name is undamaged.
        snapshot.table(manifest.provenance.locations, bytes)
    yield layout.manifest(manifest.id)
    yield layout.table(manifest.sources)
    yield layout.table(manifest.provenance.locations)
    yield from map(layout.url, stored_paths(manifest.tokenizer).values())
    if manifest.rejects:
        yield layout.rejects(manifest.rejects)
    for split, counts in manifest.splits.items():
        yield layout.table(counts.table)
        table = snapshot.shards(split)
        for name in map(table.name, range(len(table))):
            yield layout.shard(name)
            yield from (layout.url(signatures_path(name, kind)) for kind in SIGNATURE_KINDS)
    for group in manifest.provenance.columns:
        yield layout.url(column_table_path(group.table))
        yield from (layout.url(columns_path(name)) for name in snapshot.files_of(group) if name)
    if manifest.drops is not UNSET:
        yield layout.table(manifest.drops.table)
        yield from (layout.drops(listed.hash) for listed in snapshot.drop_lists)


def _receipts(listing: _Listing) -> list[Receipt]:
    """Read the receipts that can be read."""
    layout, keys = listing.layout, listing.documents("receipts")
    return list(filter(None, storage.in_parallel(lambda key: read_receipt(layout, key, Receipt), keys, layout.root)))


def _files_of(layout: Layout, *receipts: Receipt) -> set[str]:
    return {url for receipt in receipts for url in (layout.receipt(receipt.key), *map(layout.url, receipt.files))}


def _reusable(layout: Layout, receipts: list[Receipt], needed: set[str]) -> set[str]:
    """Find the receipts, with the files beside them, of the tasks whose other files all stay."""
    beside_receipts = layout.url("receipts/")
    reusable: set[str] = set()
    for receipt in receipts:
        urls = _files_of(layout, receipt)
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
        made = _files_of(layout, *its_receipts)
        if max(map(listing.modified, documents | made)) < idle_since:
            continue
        started = listing.earliest(layout.job(name))
        if job:
            reusable = _files_of(layout, *_for_later_stages(listing, job, keys, receipts))
            yield _OpenJob(started, documents | made | reusable | set(map(layout.url, job.files)))
            continue
        warn(
            f"{layout.job(name)} or its plan is damaged or missing, or the job is just starting or ending. Any file "
            "may be that job's, so all are kept until it has been idle for --grace. If no job runs, give --grace 0."
        )
        yield _OpenJob(started, {url for url in listing.files if not _is_manifest(layout, url)})


def _read_job_and_keys(listing: _Listing, name: str) -> tuple[Job, set[str]]:
    """Read a job, and the keys of the tasks that it has planned so far."""
    layout = listing.layout
    job = msgspec.structs.replace(read_job(layout, name), output=layout.root)  # It may have been moved.
    later_stages = [stage for stage in range(1, len(job.stages)) if layout.job_plan(name, stage) in listing.files]
    return job, {load(line, Task).key for stage in (0, *later_stages) for line in read_plan(job, stage)}


def _for_later_stages(listing: _Listing, job: Job, keys: set[str], receipts: list[Receipt]) -> list[Receipt]:
    """Find the receipts that a job may reuse in stages that it has yet to plan: of jobs that share a task with it."""
    if listing.layout.job_plan(job.name, len(job.stages) - 2) in listing.files:  # The last stage stores no plan.
        return []
    others = {receipt.job for receipt in receipts if receipt.key in keys}
    return [receipt for receipt in receipts if receipt.job in others]
