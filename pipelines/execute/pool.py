"""This machine's cores, behind the graph's task steps on the local runner.

FnApiRunner's threads share the GIL, its processes each import Beam, and it deals work out only once,
so one slow task leaves cores idle. Here each task goes to the next free process, which never imports Beam.
"""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from typing import Any

import msgspec

from formats import storage
from pipelines.execute.child_worker import ChildWorker
from pipelines.execute.process import Requests
from pipelines.job.files import PlanSlice
from pipelines.job.stage import stages_of
from pipelines.job.worker import Done, threads_for
from schemas.job import Job, Task
from schemas.reporter import Progress, Reporter
from schemas.stored import load

_OVERLAPPING_TASKS = 3  # In one process: one has the core, one uploads, and one begins to read.


class Pool:
    """Serves one job. With no `processes` it works in threads: a small job is over before a process has started."""

    def __init__(self, cores: int, processes: int, reporter: Reporter, overlaps: bool = False) -> None:
        self._cores, self._reporter = cores, reporter
        self._progress: Progress | None = None
        self._closed = False
        self._lanes = _OVERLAPPING_TASKS if overlaps else 1
        self._children = [ChildWorker(self._lanes, self._on_event) for _ in range(processes)]
        self._here = Requests(self._on_event)
        self._threads = storage.RequestThreads(processes * self._lanes or cores)

    def prepare(self, preparer: str, arguments: Sequence[Any]) -> Future[tuple[Job, list[PlanSlice]]]:
        """Prepare the job in one process. The others then load its tools while the launcher builds the graph."""

        def work() -> tuple[Job, list[PlanSlice]]:
            first = self._children[0].call if self._children else self._call_here
            job, slices = first("prepare", preparer, msgspec.to_builtins(arguments))
            for child in self._children[1 : len(slices)]:
                self._threads.submit(child.call, "warm", job)
            return msgspec.convert(job, Job), [PlanSlice(*bounds) for bounds in slices]

        return self._threads.submit(work)

    def run(self, job: Job, stage: int, encoded: Sequence[bytes]) -> Iterator[Done]:
        """Do a stage's tasks, the largest first so that the last to end are short."""
        tasks = sorted(((load(line, Task), line) for line in encoded), key=lambda entry: -entry[0].size)
        total = left = sum(task.size for task, _ in tasks)
        definition = stages_of(job)[stage]
        self._progress = Progress(self._reporter, definition.activity, total)
        # A task that waits in a lane cannot move to a process that is idle, so each must be a small part of the work.
        are_small = all(task.size * self._lanes * len(self._children) <= total for task, _ in tasks)
        call = self._dealer(self._lanes if definition.takes_turns and are_small else 1)
        plain_job, indexes = msgspec.to_builtins(job), {}
        for task, line in tasks:
            # Only a task that could not be cut is worth more threads at the stage's tail.
            threads = threads_for(task, self._cores, left if task.oversized else total)
            indexes[self._threads.submit(call, "do_task", plain_job, stage, line.decode(), threads)] = task.index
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
            child.close()
        self._threads.shutdown()
        self._here.close()
        del self._here  # Beam keeps the last pool that it was handed, which must not keep a tokenizer.

    def _dealer(self, lanes: int) -> Callable[..., Any]:
        """Make the function that hands a request to the next process with a free lane, and waits for the answer."""
        free: queue.SimpleQueue[ChildWorker] = queue.SimpleQueue()
        for child in self._children * lanes:
            free.put(child)

        def call(request: str, *arguments: Any) -> Any:
            child = free.get()
            try:
                return child.call(request, *arguments)
            finally:
                free.put(child)

        return call if self._children else self._call_here

    def _call_here(self, request: str, *arguments: Any) -> Any:
        return getattr(self._here, request)(*arguments)

    def _on_event(self, event: str, value: Any) -> None:
        if self._closed:
            raise CancelledError
        if event == "warn":
            self._reporter.warn(value)
        elif event == "note":
            self._reporter.note(value)
        elif self._progress:
            self._progress.advance(value)
