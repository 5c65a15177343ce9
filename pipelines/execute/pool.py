"""This machine's cores, behind the graph's task steps on the local runner.

FnApiRunner's threads share the GIL, its processes each import Beam, and it deals work out only once,
so one slow task leaves cores idle. Here each task goes to the next free process, which never imports Beam.
"""

import os
import queue
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from typing import Any

import msgspec

from formats import storage
from formats.children import RESULT, Child, ChildFailedError
from formats.storage import urls
from pipelines.execute.process import Requests
from pipelines.job.files import PlanSlice
from pipelines.job.stage import stages_of
from pipelines.job.worker import Done, threads_for
from schemas.errors import TokenmillError
from schemas.job import Job, Task
from schemas.reporter import Progress, Reporter
from schemas.stored import load

# glibc then reuses freed buffers. Fresh ones cost a page fault for each 4 kB, a fifth of the CPU time.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# Imports and vocabularies are many objects and no garbage, so the collector looks seldom.
_WORKER = "import gc; gc.set_threshold(200_000); from pipelines.execute.process import main; main()"
_EXIT_SECONDS = 2.0


class Pool:
    """Serves one job. With no `processes` it works in threads: a small job is over before a process has started."""

    def __init__(self, cores: int, processes: int, reporter: Reporter) -> None:
        self._cores, self._reporter = cores, reporter
        self._progress: Progress | None = None
        self._closed = False
        self._children = [_start_worker() for _ in range(processes)]
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in self._children:
            child.send("credentials", urls.known_credentials())
            self._idle.put(child)
        self._here = Requests(self._on_event)
        self._threads = storage.RequestThreads(processes or cores)

    def prepare(self, preparer: str, arguments: Sequence[Any]) -> Future[tuple[Job, list[PlanSlice]]]:
        """Prepare the job in one process. The others then load its tools while the launcher builds the graph."""

        def work() -> tuple[Job, list[PlanSlice]]:
            job, slices = self._call("prepare", preparer, msgspec.to_builtins(arguments))
            for _ in self._children[1 : len(slices)]:
                self._threads.submit(self._call, "warm", job)
            return msgspec.convert(job, Job), [PlanSlice(*bounds) for bounds in slices]

        return self._threads.submit(work)

    def run(self, job: Job, stage: int, encoded: Sequence[bytes]) -> Iterator[Done]:
        """Do a stage's tasks, the largest first so that the last to end are short."""
        tasks = sorted(((load(line, Task), line) for line in encoded), key=lambda entry: -entry[0].size)
        total = left = sum(task.size for task, _ in tasks)
        self._progress = Progress(self._reporter, stages_of(job)[stage].activity, total)
        plain_job, indexes = msgspec.to_builtins(job), {}
        for task, line in tasks:
            # Only a task that could not be cut is worth more threads at the stage's tail.
            threads = threads_for(task, self._cores, left if task.oversized else total)
            indexes[self._threads.submit(self._call, "do_task", plain_job, stage, line.decode(), threads)] = task.index
            left -= task.size
        for future in as_completed(indexes):
            yield stage, indexes[future], future.result().encode()

    def close(self) -> None:
        """Stop all work at once. Unfinished files are removed."""
        self._closed = True
        self._threads.abandon()
        for child in self._children:
            child.hang_up()
        for child in self._children:
            child.reap(_EXIT_SECONDS)
        self._threads.shutdown()
        for child in self._children:
            child.close()
        del self._here  # Beam keeps the last pool that it was handed, which must not keep a tokenizer.

    def _call(self, request: str, *arguments: Any) -> Any:
        if not self._children:
            return getattr(self._here, request)(*arguments)
        child = self._idle.get()
        try:
            child.send(request, *arguments)
            return self._await_result(child)
        finally:
            self._idle.put(child)

    def _await_result(self, child: Child) -> Any:
        try:
            while True:
                event, (value,) = child.receive()
                if event == RESULT:
                    return value
                self._on_event(event, value)
        except ChildFailedError as error:
            if error.trace:
                raise RuntimeError(f"A worker failed:\n{error.trace}") from None
            raise TokenmillError(
                f"A worker process ended with status {child.process.returncode}, as one does when memory runs out. "
                "Run the command again, with fewer --workers if so: finished tasks are kept."
            ) from None

    def _on_event(self, event: str, value: Any) -> None:
        if self._closed:
            raise CancelledError
        if event == "warn":
            self._reporter.warn(value)
        elif event == "note":
            self._reporter.note(value)
        elif self._progress:
            self._progress.advance(value)


def _start_worker() -> Child:
    # The child inherits this thread's blocked signal, so Ctrl-C reaches the launcher alone, which ends its workers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return Child(_WORKER, ALLOCATOR | dict(os.environ) | _ONE_THREAD)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
