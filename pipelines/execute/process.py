"""What the local pool asks of a worker, and the process in which one answers."""

import inspect
import pkgutil
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from formats import storage
from formats.children import Parent
from formats.storage import urls
from pipelines.job.process import set_up_process
from pipelines.job.stage import ANY_CORE, Core
from pipelines.job.worker import Worker
from schemas.job import Job

# Takes "warn" or "note" with a message, or "advance" with a number of bytes.
Emit = Callable[[str, Any], None]


class Requests:
    """Each method is a request. Its arguments and its result are as JSON has them."""

    def __init__(self, emit: Emit, core: Core = ANY_CORE) -> None:
        self._emit, self._core = emit, core
        self._starting = threading.Lock()
        self._worker: Worker | None = None

    def prepare(self, preparer: str, arguments: list[Any]) -> Any:
        """Plan a job with the function at an import path, and store it. Return it and the slices of its first plan."""
        plan_job = pkgutil.resolve_name(preparer)
        parameters = inspect.signature(plan_job, eval_str=True).parameters.values()
        typed = map(msgspec.convert, arguments, [parameter.annotation for parameter in parameters])
        self._worker, slices = Worker.start(plan_job(*typed, partial(self._emit, "warn")))
        return msgspec.to_builtins([self._worker.job, slices])

    def warm(self, job: Any) -> None:
        """Load the first stage's tools, ahead of its tasks."""
        self._worker_for(job).tools(0)

    def do_task(self, job: Any, stage: int, task: str, threads: int) -> str:
        advance = partial(self._emit, "advance")
        _, _, receipt = self._worker_for(job).do_task(stage, task.encode(), threads, advance, self._core)
        return receipt.decode()

    def close(self) -> None:
        if self._worker:
            self._worker.unload()

    def _worker_for(self, job: Any) -> Worker:
        with self._starting:
            if self._worker is None:
                self._worker = Worker(msgspec.convert(job, Job))
            return self._worker


def main() -> None:
    parent = set_up_process()
    _, (credentials, lanes) = parent.receive()
    urls.remember(credentials)
    requests = Requests(parent.send, core=threading.Lock())
    for _ in range(lanes - 1):
        threading.Thread(target=_serve, args=(parent, requests), daemon=True).start()
    _serve(parent, requests)


def _serve(parent: Parent, requests: Requests) -> None:
    """Answer requests. Each result goes with its request's number."""

    def numbered(name: str, number: int, *arguments: Any) -> tuple[int, Any]:
        return number, getattr(requests, name)(*arguments)

    with storage.attended(partial(parent.send, "note")):
        while True:
            name, arguments = parent.receive()
            parent.answer(partial(numbered, name, *arguments))
