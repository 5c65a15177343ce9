"""The local runner's workers: the pool that the graph hands its tasks to, and the process that does them.

FnApiRunner's threads share the GIL, its processes each import Beam, and it divides the work only once,
so one slow task leaves cores idle. Here each task goes to the next free process, which never imports Beam.
"""

import contextlib
import inspect
import os
import pkgutil
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from enum import Enum, auto
from functools import partial
from typing import Any

import msgspec

from formats import storage
from formats.children import Child, ChildFailedError, OnEvent, ProcessPool
from formats.storage import urls
from pipelines.execute.compiling import AheadCompiler
from pipelines.job.stage import ANY_CORE, Core, sender_of, stages_of
from pipelines.job.state import PlanSlice, read_plan
from pipelines.job.worker import Done, Worker, threads_for
from pipelines.process import fork_processes, set_up_process, start_process
from schemas.errors import TokenmillError
from schemas.job import Job, Task
from schemas.reporter import COMPILING_NOTE, Progress, Reporter
from schemas.stored import load

# glibc then reuses freed buffers. Fresh ones cost a page fault for each 4 kB, a fifth of the CPU time.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20), "MALLOC_ARENA_MAX": "1"}
_OVERLAPPING_TASKS = 4  # In one process: one has the core, one begins to read, and two wait for their last writes.
_EXIT_SECONDS = 2.0
_PROGRESS_SECONDS = 0.05  # Between a process's reports. Each one wakes the launcher.


class Overlap(Enum):
    """What of its other tasks a process lets go on while it computes one.

    More processes would overlap too, but each would load its own tokenizer and storage client.
    """

    NOTHING = auto()
    WRITES = auto()
    READS_AND_WRITES = auto()


def fork_workers(count: int) -> list[Child]:
    """Make processes for a `Pool`, before this one starts any thread."""
    return fork_processes(count, main, ALLOCATOR | dict(os.environ))


class Pool:
    """Serves one job. With no `processes` it works in threads: a small job is over before a process has started.

    It takes its processes from those that were `forked` for it, and starts any more.
    """

    def __init__(
        self, cores: int, processes: int, reporter: Reporter, overlap: Overlap, forked: Sequence[Child] = ()
    ) -> None:
        self._cores, self._reporter, self._overlap = cores, reporter, overlap
        self._progress: Progress | None = None
        self._closed = False
        self._ahead = AheadCompiler(has_spare_core=cores > 1)
        self._spill: str | None = None  # The exchange's folder, where the output is not on this machine.
        self._tasks_each = 1 if overlap is Overlap.NOTHING else _OVERLAPPING_TASKS
        for child in forked[processes:]:
            child.hang_up()
        children = list(forked[:processes])
        children += [start_process(__name__, ALLOCATOR | dict(os.environ)) for _ in range(len(forked), processes)]
        for child in children:
            child.send("start", urls.known_credentials(), self._tasks_each)
        self._processes = ProcessPool(children, self._on_event)
        self._here = _Requests(self._on_event)
        self._threads = storage.RequestThreads(processes * self._tasks_each or cores)

    def prepare(self, preparer: str, arguments: Sequence[Any]) -> Future[tuple[Job, list[PlanSlice]]]:
        """Prepare the job in one process. The others then load its tools while the launcher builds the graph."""

        def work() -> tuple[Job, list[PlanSlice]]:
            workers = self._processes.workers
            call = workers[0].call if workers else self._here.call
            with _explaining_failure():
                job, slices = call("prepare", preparer, msgspec.to_builtins(arguments))
            for worker in workers[1 : len(slices)]:
                self._threads.submit(worker.call, "load_tools", job)
            return msgspec.convert(job, Job), [PlanSlice(*bounds) for bounds in slices]

        return self._threads.submit(work)

    def run_stage(self, worker: Worker, stage: int, earlier: Sequence[Done]) -> list[Done]:
        """Plan a stage here, and do its tasks."""
        if stage and not worker.plan(stage, earlier):
            return []
        sender = sender_of(worker.stages, stage)
        if not (self._spill or storage.is_local(worker.job.output)):
            self._spill = os.path.join(tempfile.gettempdir(), f"tokenmill-{worker.job.name}")
        done = list(self.run(worker.job, stage, read_plan(worker.job, stage)))
        if self._spill and sender is not None:
            shutil.rmtree(f"{self._spill}/{sender}", ignore_errors=True)
        return done

    def run(self, job: Job, stage: int, encoded: Sequence[bytes]) -> Iterator[Done]:
        """Do a stage's tasks, the largest first so that the last to end are short."""
        tasks = sorted(((load(line, Task), line) for line in encoded), key=lambda entry: -entry[0].size)
        total = left = sum(task.size for task, _ in tasks)
        definition = stages_of(job)[stage]
        self._ahead.expect(stages_of(job)[stage + 1 :])
        self._progress = Progress(self._reporter, definition.activity, total)
        processes = len(self._processes.workers)
        # A task that waits for the core cannot move to an idle process, so each must be a small part of the work.
        are_small = all(task.size * 3 * processes <= total for task, _ in tasks)
        reads_ahead = self._overlap is Overlap.READS_AND_WRITES and definition.takes_turns and are_small
        call = self._processes.dispatcher(2 if reads_ahead else 1) if processes else self._here.call
        plain_job, indexes = msgspec.to_builtins(job), {}
        for task, line in tasks:
            # Only a task that could not be cut is worth more threads at the stage's tail.
            threads = threads_for(task, self._cores, left if task.oversized else total)
            future = self._threads.submit(call, "do_task", plain_job, stage, line.decode(), threads, self._spill)
            indexes[future] = task.index
            left -= task.size
        with _explaining_failure():
            for future in as_completed(indexes):
                yield stage, indexes[future], future.result().encode()

    def close(self) -> None:
        """Stop all work at once. Unfinished files are removed."""
        self._closed = True
        self._threads.abandon()
        self._ahead.close()
        self._processes.close(_EXIT_SECONDS)
        self._threads.shutdown()
        self._here.close()
        if self._spill:
            shutil.rmtree(self._spill, ignore_errors=True)
        del self._here  # Beam keeps the last pool that it was handed, which must not keep a tokenizer.

    def _on_event(self, event: str, value: Any) -> None:
        if self._closed:
            raise CancelledError
        if event == "warn":
            self._reporter.warn(value)
        elif event == "note":
            if value != COMPILING_NOTE or self._ahead.begin():
                self._reporter.note(value)
        elif self._progress:
            self._progress.advance(value)


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except ChildFailedError as error:
        if error.trace:
            raise RuntimeError(f"A worker failed:\n{error.trace}") from None
        raise TokenmillError(
            f"A worker process ended with status {error.status}, as one does when memory runs out. "
            "Run the command again, with fewer --workers if so: finished tasks are kept."
        ) from None


class _Requests:
    """What the pool can ask of a worker. Arguments and results are plain JSON values.

    `emit` takes "warn" or "note" with a message, or "advance" with a number of bytes, once in each `interval`.
    """

    def __init__(self, emit: OnEvent, core: Core = ANY_CORE, interval: float = 0.0) -> None:
        self._emit, self._core, self._interval = emit, core, interval
        self._starting = threading.Lock()
        self._worker: Worker | None = None

    def call(self, request: str, *arguments: Any) -> Any:
        with storage.attended(partial(self._emit, "note")):
            return getattr(self, request)(*arguments)

    def prepare(self, preparer: str, arguments: list[Any]) -> Any:
        """Plan a job with the function at an import path, and store it. Return it and the slices of its first plan."""
        plan_job = pkgutil.resolve_name(preparer)
        parameters = inspect.signature(plan_job, eval_str=True).parameters.values()
        typed = map(msgspec.convert, arguments, [parameter.annotation for parameter in parameters])
        self._worker, slices = Worker.start(plan_job(*typed, partial(self._emit, "warn")))
        return msgspec.to_builtins([self._worker.job, slices])

    def load_tools(self, job: Any) -> None:
        """Load the first stage's tools, ahead of its tasks."""
        self._worker_for(job).tools(0)

    def do_task(self, job: Any, stage: int, task: str, threads: int, spill: str | None) -> str:
        with self._advancing() as advance:
            worker = self._worker_for(job)
            _, _, receipt = worker.do_task(stage, task.encode(), threads, advance, self._core, spill=spill)
        return receipt.decode()

    def close(self) -> None:
        if self._worker:
            self._worker.unload()

    @contextlib.contextmanager
    def _advancing(self) -> Iterator[Callable[[int], None]]:
        unreported, due = 0, 0.0

        def advance(size: int) -> None:
            nonlocal unreported, due
            unreported += size
            if (now := time.monotonic()) >= due:
                self._emit("advance", unreported)
                unreported, due = 0, now + self._interval

        yield advance
        if unreported:
            self._emit("advance", unreported)

    def _worker_for(self, job: Any) -> Worker:
        with self._starting:
            if self._worker is None:
                self._worker = Worker(msgspec.convert(job, Job))
            return self._worker


class _SharedCore(contextlib.AbstractContextManager[None]):
    """The lock that a process's tasks compute under. One that leaves it makes room for the launcher's next."""

    def __init__(self, on_leaving: Callable[[], None]) -> None:
        self._lock, self._on_leaving = threading.Lock(), on_leaving

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        self._on_leaving()


def main() -> None:
    """Run a worker process, with a thread for each task that it may hold."""
    parent = set_up_process()
    _, (credentials, tasks_each) = parent.receive()
    urls.remember(credentials)
    requests = _Requests(parent.send, _SharedCore(parent.release) if tasks_each > 1 else ANY_CORE, _PROGRESS_SECONDS)

    for _ in range(tasks_each - 1):
        threading.Thread(target=parent.serve, args=(requests.call,), daemon=True).start()
    parent.serve(requests.call)
