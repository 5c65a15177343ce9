"""A local worker process: requests come as JSON lines on standard input, and answers leave on standard output."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from formats import storage
from formats.tokenizer.engines import use_one_thread
from pipelines import prepare, stages
from schemas.errors import TokenmillError
from schemas.job import Job, Source, Task, dump, load
from schemas.pack import ImportConfig, PackConfig

Emit = Callable[[str, Any], None]


def serve(request: str, arguments: list[Any], emit: Emit) -> Any:
    """Do one request. `emit` gets each "warning", and the bytes of each "advance"."""
    if request in ("pack", "import"):
        config = msgspec.convert(arguments[0], PackConfig if request == "pack" else ImportConfig)
        return prepare.prepare(config, msgspec.convert(arguments[1], list[Source]), lambda text: emit("warning", text))
    job = msgspec.convert(arguments[0], Job)
    if request == "warm":
        stages.kind_of(job)
        return None
    return stages.do_task(job, msgspec.convert(arguments[1], Task), arguments[2], lambda size: emit("advance", size))


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not be taken for an answer.
    # Without awkward, gigatoken returns numpy arrays, which saves half a second of imports.
    sys.modules["awkward"] = None  # type: ignore[assignment]
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def leave() -> None:
        storage.discard_staged()
        os._exit(0)

    def listen() -> None:
        """The input ends when the launcher does, even by `kill -9`, and no worker outlives it."""
        for line in sys.stdin.buffer:
            requests.put(line)
        leave()

    def emit(event: str, value: Any) -> None:
        try:
            answers.write(dump([event, value]) + b"\n")
            answers.flush()
        except BrokenPipeError:
            leave()

    threading.Thread(target=listen, daemon=True).start()
    use_one_thread()
    while True:
        try:
            emit("result", serve(*load(requests.get(), tuple[str, list[Any]]), emit))
        except TokenmillError as error:
            emit("error", [type(error).__name__, str(error)])
        except Exception:
            emit("crash", traceback.format_exc())
