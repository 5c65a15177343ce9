"""The pool's side of one worker process, which answers as many requests at once as it has lanes."""

import itertools
import os
import threading
from concurrent.futures import Future
from typing import Any

from formats.children import RESULT, Child, ChildFailedError
from formats.storage import urls
from pipelines.execute.process import Emit
from pipelines.job.process import start_process
from schemas.errors import TokenmillError

# glibc then reuses freed buffers. Fresh ones cost a page fault for each 4 kB, a fifth of the CPU time.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_EXIT_SECONDS, _POLL_SECONDS = 2.0, 0.5


class ChildWorker:
    """Any thread may `call`. The first error ends the job, so it fails every request, later ones too."""

    def __init__(self, lanes: int, on_event: Emit) -> None:
        self._child, self._on_event = start_process("pipelines.execute.process", ALLOCATOR | dict(os.environ)), on_event
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._pending: dict[int, Future[Any]] = {}
        self._failure: BaseException | None = None
        self._child.send("start", urls.known_credentials(), lanes)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def call(self, request: str, *arguments: Any) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            if self._failure:
                raise self._failure
            self._pending[number := next(self._numbers)] = answer
            self._child.send(request, number, *arguments)
        return answer.result()

    def hang_up(self) -> None:
        """Make the process end, whatever it is doing."""
        self._child.hang_up()

    def close(self) -> None:
        self._child.reap(_EXIT_SECONDS)
        self._listener.join()
        self._child.close()

    def _listen(self) -> None:
        try:
            while True:
                if not Child.with_news([self._child], _POLL_SECONDS):
                    continue
                event, (value,) = self._child.receive()
                if event == RESULT:
                    number, result = value
                    self._pending.pop(number).set_result(result)
                else:
                    self._on_event(event, value)
        except BaseException as error:  # A reporter may raise anything, to stop the job.
            with self._lock:
                self._failure = self._explained(error)
                for answer in self._pending.values():
                    answer.set_exception(self._failure)

    def _explained(self, error: BaseException) -> BaseException:
        if not isinstance(error, ChildFailedError):
            return error
        if error.trace:
            return RuntimeError(f"A worker failed:\n{error.trace}")
        return TokenmillError(
            f"A worker process ended with status {self._child.process.returncode}, as one does when memory runs out. "
            "Run the command again, with fewer --workers if so: finished tasks are kept."
        )
