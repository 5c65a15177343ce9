"""The stages of the graph as plain functions. They take a job's address, and find the rest in storage."""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache

from formats import storage
from formats.layout import Layout
from formats.tokenizer import Tokenizer
from pipelines.accelerator import Accelerator
from pipelines.commit import commit
from pipelines.kinds import Kind, text_kind
from pipelines.pretokenized import Pretokenized
from pipelines.task import reusable_receipt, run_task
from schemas.errors import NotFoundError, StorageError
from schemas.job import Job, Outcome, Receipt, Task, dump, load

_kinds: dict[str, Kind] = {}
_loading = threading.Lock()


@lru_cache(maxsize=8)
def load_job(output: str, name: str) -> Job:
    try:
        return load(storage.read(Layout(output).job(name, "json")), Job)
    except NotFoundError:
        raise StorageError(
            f"A worker cannot find its job in {output}. Give an --output that every worker can reach, such as s3:// or gs://."
        ) from None


def read_plan(output: str, name: str, start: int = 0, stop: int | None = None) -> list[bytes]:
    """The tasks in a byte range of the stored plan, still encoded."""
    return storage.read(Layout(output).job(name, "tasks"), start, stop).splitlines()


def remember(job: Job, tokenizer: Tokenizer, accelerator: Accelerator | None) -> Kind:
    """Keep the job's encoder for this process's tasks, in place of an earlier job's."""
    encode = accelerator.encode if accelerator else None
    kind = (
        Pretokenized(job.recipe, job.tokenizer)
        if job.recipe.command == "import"
        else text_kind(job.recipe, tokenizer, encode)
    )
    _kinds.clear()
    _kinds[job.name] = kind
    return kind


def kind_of(job: Job) -> Kind:
    with _loading:
        if kind := _kinds.get(job.name):
            return kind
        tokenizer = Tokenizer.load(Layout(job.output), job.tokenizer)
        accelerator = Accelerator(tokenizer) if job.accelerate else None
        if accelerator and not accelerator.works():
            accelerator = None
        if job.recipe.command == "pack" and not accelerator:
            tokenizer.check_fingerprint()
        return remember(job, tokenizer, accelerator)


def threads_for(task: Task, cores: int, bytes_left: int) -> int:
    """A task gets its share of the cores: all of them when it is the one huge file that cannot be cut."""
    return max(1, min(cores, round(cores * task.size / max(bytes_left, 1))))


def do_task(job: Job, task: Task, threads: int, advance: Callable[[int], None] = lambda size: None) -> Receipt:
    if receipt := reusable_receipt(job, task):
        advance(task.size)
        return receipt
    return run_task(job, task, kind_of(job), threads, advance)


def finish(job: Job, receipts: Iterable[tuple[int, bytes]]) -> None:
    """Commit, once: a replay that came after a later job's commit would put the older version back."""
    done = Layout(job.output).job(job.name, "done")
    if storage.stat(done) is None:
        tasks = [load(line, Task) for line in read_plan(job.output, job.name)]
        storage.write(done, dump(commit(job, tasks, {index: load(data, Receipt) for index, data in receipts})))


def collect(job: Job) -> Outcome | None:
    """What the job committed, if it did. Its files are then of no more use, and are removed."""
    layout = Layout(job.output)
    try:
        outcome = load(storage.read(layout.job(job.name, "done")), Outcome)
    except NotFoundError:
        return None
    for part in ("tasks", "json", "done"):
        storage.delete(layout.job(job.name, part))
    return outcome
