"""This machine's cores, behind the graph's task stage on the local runner.

FnApiRunner's own threads share the GIL, its processes each import Beam, and it deals work out only once,
so one slow task leaves cores idle. Here each task goes to the next free process, which never imports Beam.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import Any

import msgspec

from pipelines.prepare import Prepared
from pipelines.stages import threads_for
from pipelines.worker import Emit, serve
from schemas import errors
from schemas.job import Job, Receipt, Task, dump, load

# The pools of this process's running jobs, by job name. A remote worker has none.
pools: dict[str, "Pool"] = {}

# glibc then reuses freed buffers. Fresh ones cost a page fault for each 4 kB, a fifth of the CPU time.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Imports and vocabularies are many objects and no garbage, so the collector looks seldom.
_WORKER = "import gc; gc.set_threshold(200_000); from pipelines.worker import main; main()"


class _Process:
    def __init__(self) -> None:
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        # The child inherits the blocked signal, so Ctrl-C reaches the launcher alone, which then ends its workers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_ALLOCATOR | dict(os.environ) | paths,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._child.stdin
        assert self._child.stdout
        self._requests, self._answers = self._child.stdin, self._child.stdout

    def call(self, request: str, arguments: list[Any], emit: Emit) -> Any:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(dump([request, arguments]) + b"\n")
            self._requests.flush()
        for line in self._answers:
            if not line.endswith(b"\n"):
                break
            event, value = load(line, tuple[str, Any])
            if event == "result":
                return value
            if event == "error":
                raise errors.rebuilt(*value)
            if event == "crash":
                raise RuntimeError(f"A worker failed:\n{value}")
            emit(event, value)
        raise errors.TokenmillError(
            f"A worker process ended with status {self._child.wait()}, as one does when memory runs out. "
            "Run the command again, with fewer --workers if so: finished tasks are kept."
        )

    def hang_up(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def wait(self) -> None:
        try:
            self._child.wait(2)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._answers.close()


class Pool:
    """With no `processes`, the work runs in threads of this one: a small job is over before a process has started."""

    def __init__(self, cores: int, processes: int, warn: Callable[[str], None]) -> None:
        self.advance: Callable[[int], None] = lambda size: None
        self._cores, self._warn = cores, warn
        self._processes = [_Process() for _ in range(processes)]
        self._idle: queue.SimpleQueue[Callable[[str, list[Any], Emit], Any]] = queue.SimpleQueue()
        for call in [process.call for process in self._processes] or [serve] * cores:
            self._idle.put(call)
        self._threads = ThreadPoolExecutor(processes or cores)
        self._closed = threading.Event()

    def prepare(self, command: str, *arguments: Any) -> Future[Prepared]:
        """Prepare the job in one process. The others then load its tokenizer while the launcher builds the graph."""

        def work() -> Prepared:
            answer = self._call(command, msgspec.to_builtins(arguments))
            prepared = msgspec.convert(answer, Prepared, from_attributes=True)
            for _ in self._processes[1 : prepared.job.tasks]:
                self._submit("warm", prepared.job)
            return prepared

        return self._threads.submit(work)

    def run(self, job: Job, tasks: Sequence[Task]) -> Iterator[tuple[Task, Receipt]]:
        """Largest first, so that the last to end are short."""
        futures, left = {}, job.size
        for task in sorted(tasks, key=lambda task: -task.size):
            # Only a task that could not be cut is worth more threads at the job's tail.
            threads = threads_for(task, self._cores, left if task.size > job.recipe.task_size else job.size)
            futures[self._submit("task", job, task, threads)] = task
            left -= task.size
        for future in as_completed(futures):
            yield futures[future], msgspec.convert(future.result(), Receipt, from_attributes=True)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.hang_up()
        for process in self._processes:
            process.wait()
        self._threads.shutdown()

    def _submit(self, request: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._call, request, msgspec.to_builtins(arguments))

    def _call(self, request: str, arguments: list[Any]) -> Any:
        call = self._idle.get()
        try:
            return call(request, arguments, self._emit)
        finally:
            self._idle.put(call)

    def _emit(self, event: str, value: Any) -> None:
        if self._closed.is_set():
            raise CancelledError
        (self._warn if event == "warning" else self.advance)(value)
