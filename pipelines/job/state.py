"""A job's stored state: the job, each stage's plan, the tasks' receipts, and files that stages pass to later ones.

A task whose receipt exists, with all the files that it names, is done. That one rule gives both resume and append.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
import xxhash

from formats import storage
from formats.dataset.layout import Layout, work_path
from formats.hashes import damaged_file, passes_checksum, read_checked, with_checksum
from formats.peers.arrays import even_edges
from pipelines.job.stage import PlannedJob, stages_of
from schemas.errors import DatasetError, NotFoundError
from schemas.job import STATE_VERSION, Job, Receipt, Task
from schemas.stored import dump, for_version, load

T = TypeVar("T")
R = TypeVar("R", bound=Receipt)

RERUN = "Run the same command again: finished tasks are kept."
_REDO = "Delete it if it is there, and run the same command again, which redoes its task."
# The graph holds a plan as this many byte ranges at most, so a job request stays small at any size.
_MOST_SLICES = 2048
_CHECKSUM_SIZE = 16  # Hex digits, before each line of a plan and each part of a work file.


class PlanSlice(NamedTuple):
    """Some whole lines of a stage's stored plan. `stage_size` is the bytes that all the stage's tasks read."""

    start: int
    stop: int
    stage_size: int


def write_document(url: str, document: Job | Receipt) -> None:
    storage.write(url, dump(with_checksum(load(dump(document), dict[str, Any]))))


def _read_document(url: str, document_type: type[T]) -> T:
    """Read a job or a receipt. One from before they had a checksum counts as damaged."""
    try:
        document = load(storage.read(url), dict[str, Any])
        if not passes_checksum(document):
            raise ValueError("it fails its checksum")
        for_version({STATE_VERSION: True}, document["version"], f"{url} has format", DatasetError)
        return msgspec.convert(document, document_type)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_file(url, f"it is damaged ({error})", RERUN) from None


def read_job(layout: Layout, name: str) -> Job:
    return _read_document(layout.job(name), Job)


def write_plan(job: Job, stage: int, tasks: Sequence[Task]) -> list[PlanSlice]:
    """Store a stage's tasks, a line each, and return the slices by which workers find them."""
    lines = [_checksum(line) + line + b"\n" for line in map(dump, tasks)]
    storage.write(Layout(job.output).job_plan(job.name, stage), b"".join(lines))
    stage_size = sum(task.size for task in tasks)
    slices, start = [], 0
    for first, last in even_edges(len(lines), _MOST_SLICES, 1) if lines else ():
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
    tasks = [line[_CHECKSUM_SIZE:] for line in lines]
    if not all(map(bytes.startswith, lines, map(_checksum, tasks))):
        raise damaged_file(url, "it fails its checksum", RERUN)
    return tasks


def _checksum(data: bytes, seed: int = 0) -> bytes:
    return xxhash.xxh3_64_hexdigest(data, seed).encode()


def collect(job: Job) -> Receipt | None:
    """Return the last stage's receipt, if the job got that far. The job's files are then of no use, and are removed."""
    layout, stages = Layout(job.output), stages_of(job)
    try:
        receipt: Receipt = _read_document(layout.job_done(job.name), stages[-1].receipt_type)
    except NotFoundError:
        return None
    plans = [layout.job_plan(job.name, stage) for stage in range(len(stages) - 1)]
    remove_data(job)
    list(storage.in_parallel(storage.delete, plans, job.output))
    for url in (layout.job(job.name), layout.job_done(job.name)):
        storage.delete(url)
    return receipt


def read_receipt(layout: Layout, key: str, receipt_type: type[R]) -> R | None:
    """Read a task's receipt. One that is damaged, or of another version, counts as none: the task is done again."""
    try:
        receipt = _read_document(layout.receipt(key), receipt_type)
    except (NotFoundError, DatasetError):
        return None
    return receipt if receipt.key == key else None


def has_its_files(layout: Layout, receipt: Receipt) -> bool:
    for path, size in receipt.files.items():
        found = storage.stat(layout.url(path))
        if found is None or size not in (None, found.size):
            return False
    return True


def data_path(job: str, name: str) -> str:
    """Name, by its hash, a file that is stored with a job for its workers. It lasts as long as the job."""
    return f"jobs/{job}.data_{name}"


def with_files(job: Job, tasks: Sequence[Task], files: Mapping[str, bytes], data: Mapping[str, bytes]) -> PlannedJob:
    """Give a job the `files` to store by their paths, and its `data` by their hashes."""
    contents = {**files, **{data_path(job.name, name): content for name, content in data.items()}}
    return PlannedJob(msgspec.structs.replace(job, files=tuple(contents)), tasks, contents)


def remove_data(job: Job) -> None:
    """Remove a job's models and lists. A rerun stores its own."""
    for path in job.files:
        if path.startswith(data_path(job.name, "")):
            storage.delete(Layout(job.output).url(path))


def read_data(job: Job, name: str) -> bytes:
    return read_checked(Layout(job.output).url(data_path(job.name, name)), name, RERUN)


def write_parts(
    layout: Layout, key: str, count: int, parts: Iterable[Any], kind: str = "parts", is_durable: bool = True
) -> dict[str, int | None]:
    """Write a file of `count` parts, each of which can be read and checked alone. Return it as a receipt lists it.

    A part is bytes, an array in one piece, or a tuple of those, which saves joining them.
    """
    path, sizes = work_path(key, kind), [8 * (count + 1)]
    with storage.writer(layout.url(path), is_durable) as file:
        file.seek(sizes[0])
        for number, part in enumerate(parts):
            digest, pieces = xxhash.xxh3_64(seed=number), part if isinstance(part, tuple) else (part,)
            for piece in pieces:
                digest.update(piece)
            sizes.append(sum(map(file.write, (digest.hexdigest().encode(), *pieces))))
        file.seek(0)
        file.write(struct.pack(f"<{count + 1}Q", *accumulate(sizes)))
    return {path: sum(sizes)}


def count_parts(layout: Layout, key: str, kind: str, folder: str | None = None) -> int:
    path = work_path(key, kind)
    with _naming_damage(layout, path):
        (first,) = struct.unpack("<Q", storage.read((Layout(folder) if folder else layout).url(path), 0, 8))
        if first < 16:
            raise struct.error
    return int(first // 8 - 1)


def read_part(layout: Layout, key: str, number: int, kind: str = "parts", folder: str | None = None) -> bytes:
    """Read one part of a file, or of its copy below a local `folder`."""
    path = work_path(key, kind)
    url = (Layout(folder) if folder else layout).url(path)
    with _naming_damage(layout, path):
        start, stop = struct.unpack("<2Q", storage.read(url, 8 * number, 8 * number + 16))
        if stop - start > 1 << 28 and stop > getattr(storage.stat(url), "size", 0):  # Ask for no absurd buffer.
            raise struct.error
        return _checked_part(storage.read(url, start, stop), number, layout, path)


def read_parts(layout: Layout, key: str, count: int, kind: str = "parts") -> list[bytes]:
    """Read all `count` parts of a file in one request."""
    path = work_path(key, kind)
    with _naming_damage(layout, path):
        data = memoryview(storage.read(layout.url(path)))
        edges = pairwise(struct.unpack_from(f"<{count + 1}Q", data))
    return [_checked_part(data[start:stop], number, layout, path) for number, (start, stop) in enumerate(edges)]


def _checked_part(data: bytes | memoryview, number: int, layout: Layout, path: str) -> bytes:
    part = bytes(data[_CHECKSUM_SIZE:])
    if data[:_CHECKSUM_SIZE] != _checksum(part, number):
        raise damaged_file(layout.url(path), "it fails its checksum", _REDO)
    return part


@contextlib.contextmanager
def _naming_damage(layout: Layout, path: str) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, struct.error):
        raise damaged_file(layout.url(path), "it is missing or cut short", _REDO) from None
