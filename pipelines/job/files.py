"""A job's files under `jobs/`: the job itself, each stage's plan, and the last stage's receipt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from formats import storage
from formats.dataset.layout import Layout
from formats.hashes import damaged_file
from formats.peers.arrays import even_edges
from formats.tokenizer.tokenizer import stored_paths
from pipelines.job import receipts
from pipelines.job.stage import stages_of
from pipelines.job.versions import RERUN, Reader, read_versioned, write_versioned
from schemas.errors import NotFoundError
from schemas.job import FIRST_WITH_CHECKSUM, Job, Receipt, Task
from schemas.manifest import TokenizerInfo
from schemas.stored import dump

# The graph holds a plan as this many byte ranges at most, so a job request stays small at any size.
_MOST_SLICES = 2048
_CHECKSUM_SIZE = 16  # Hex digits, at the start of each line of a plan.


class PlanSlice(NamedTuple):
    """Some whole lines of a stage's stored plan. `stage_size` is the bytes that all the stage's tasks read."""

    start: int
    stop: int
    stage_size: int


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Keep what gc needs of a job. Version 1 names no stages, so it is never run."""
    tokenizer = msgspec.convert(document["tokenizer"], TokenizerInfo)
    return document | {"stages": [], "files": list(stored_paths(tokenizer).values())}


READERS: dict[int, Reader] = {1: _from_version_1, 2: dict, 3: dict}


def write_job(job: Job) -> None:
    write_versioned(Layout(job.output).job(job.name), job)


def read_job(layout: Layout, name: str) -> Job:
    return read_versioned(layout.job(name), READERS, Job)


def write_plan(job: Job, stage: int, tasks: Sequence[Task]) -> list[PlanSlice]:
    """Store a stage's tasks, a line each, and return the slices by which workers find them."""
    lines = [_checksum(line) + line + b"\n" for line in map(dump, tasks)]
    storage.write(Layout(job.output).job_plan(job.name, stage), b"".join(lines))
    stage_size = sum(task.size for task in tasks)
    slices, start = [], 0
    for first, last in even_edges(len(lines), _MOST_SLICES, 1):
        stop = start + sum(map(len, lines[first:last]))
        slices.append(PlanSlice(start, stop, stage_size))
        start = stop
    return slices


def read_plan(job: Job, stage: int, start: int = 0, stop: int | None = None) -> list[bytes]:
    """Read a stage's tasks, or those in a slice, still encoded."""
    url = Layout(job.output).job_plan(job.name, stage)
    try:
        data = storage.read(url, start, stop)
    except NotFoundError:
        raise damaged_file(url, "it is missing", RERUN) from None
    if stop is not None and len(data) != stop - start:
        raise damaged_file(url, "it is cut short", RERUN)
    lines = data.splitlines()
    if job.version < FIRST_WITH_CHECKSUM:
        return lines
    tasks = [line[_CHECKSUM_SIZE:] for line in lines]
    if not all(map(bytes.startswith, lines, map(_checksum, tasks))):
        raise damaged_file(url, "it fails its checksum", RERUN)
    return tasks


def _checksum(line: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(line).encode()


def collect(job: Job) -> Receipt | None:
    """Return the last stage's receipt, if the job got that far. The job's files are then of no use, and are removed."""
    layout, stages = Layout(job.output), stages_of(job)
    try:
        receipt: Receipt = read_versioned(layout.job_done(job.name), receipts.READERS, stages[-1].receipt_type)
    except NotFoundError:
        return None
    plans = [layout.job_plan(job.name, stage) for stage in range(len(stages) - 1)]
    for url in (*plans, layout.job(job.name), layout.job_done(job.name)):
        storage.delete(url)
    return receipt
