"""Send a run's metrics to experiment trackers, such as Weights & Biases. No tracker's failure stops the run."""

import contextlib
import math
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from formats import storage
from formats.children import RESULT, Child, Parent
from formats.storage import urls
from formats.text import one_line, visible
from runner.train.folder import Run
from schemas.errors import RunError
from schemas.run import RunState

Line = dict[str, Any]  # Of metrics.jsonl.

_CLIENT = "from runner.train.record.trackers import main; main()"
_MOST_WAITING = 100_000  # Steps.
_SECONDS_TO_FINISH = 30.0


class Tracker(Protocol):
    def add(self, step: int, numbers: dict[str, float]) -> None: ...

    def finish(self) -> None: ...


T = TypeVar("T", bound=Tracker)


class Trackers:
    """A tracker that fails in any way is dropped, with one warning."""

    def __init__(self, warn: Callable[[str], None] = lambda message: None) -> None:
        self._warn = warn
        self._working: dict[str, Tracker] = {}

    def start(self, name: str, make: Callable[[], T]) -> T | None:
        with self._guarding(name):
            tracker = self._working[name] = make()
            return tracker
        return None

    def add(self, step: int, line: Line) -> None:
        for name, tracker in list(self._working.items()):
            with self._guarding(name):
                tracker.add(step, _numbers(line))

    def finish(self) -> None:
        for name, tracker in list(self._working.items()):
            with self._guarding(name):
                tracker.finish()

    @contextlib.contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # They are other tools, with errors of their own.
            self._working.pop(name, None)
            self._warn(f"{name} lacks some of this run, whose metrics.jsonl has all: {error}")


def _numbers(line: Line) -> dict[str, float]:
    """Flatten a line of metrics, with each dataset's validation loss as `val_loss/NAME`."""
    numbers = {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}
    datasets = line.get("validation", [])
    names = urls.short_names([scores["url"] for scores in datasets])
    for name, scores in zip(names, datasets, strict=True):
        numbers[f"val_loss/{one_line(name)}"] = scores["loss"]
    return numbers


class WeightsAndBiases:
    """The client runs in a child process, since it can block and changes its process. A step only fills a queue."""

    def __init__(self, project: str, run: Run, state: RunState, note: Callable[[str], None]) -> None:
        """Start to log into the run that `state` names. Its files go to WANDB_DIR, or else beside a local run's."""
        self._note, self._deadline = note, math.inf
        folder = {"WANDB_DIR": run.url} if storage.is_local(run.url) else {}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._child = Child(_CLIENT, folder | dict(os.environ), process_group=0, **quiet)
        self._waiting: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        settings = {key: visible(value) if isinstance(value, str) else value for key, value in state.settings().items()}
        identity = {"project": project, "id": state.wandb_id, "name": visible(urls.base_name(run.url))}
        self._waiting.put(("start", identity | {"config": settings}))
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def add(self, step: int, numbers: dict[str, float]) -> None:
        self._poll(timeout=0)
        if self._waiting.qsize() > _MOST_WAITING:
            raise RunError(f"its client is {_MOST_WAITING:,} steps behind.")
        self._waiting.put(("log", step, numbers))

    def finish(self) -> None:
        self._ask_to_finish()
        while not self._poll(timeout=0.1):
            if time.monotonic() > self._deadline:
                raise RunError(f"it did not finish in {_SECONDS_TO_FINISH:g} s. `wandb sync` uploads the rest.")

    def close(self) -> None:
        """End the client. After a run's failure too it gets its time, since the last steps tell most about that."""
        self._ask_to_finish()
        self._child.reap(grace=max(self._deadline - time.monotonic(), 0))
        self._sender.join()
        self._child.close()

    def _ask_to_finish(self) -> None:
        self._waiting.put(("finish",))
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_FINISH)

    def _poll(self, timeout: float) -> bool:
        """Read a message from the client, and tell whether it has finished. Its failure is raised."""
        if not Child.with_news([self._child], timeout):
            return False
        event, arguments = self._child.receive()
        if event != RESULT:
            self._note(*arguments)
        return event == RESULT

    def _send_all(self) -> None:
        while (message := self._waiting.get())[0] != "finish":
            self._child.send(*message)
        self._child.send(*message)


def main() -> None:
    """Run the Weights & Biases client, in its child process."""
    parent = Parent(clean_up=lambda: None)
    parent.answer(lambda: _log_all(parent))


def _log_all(parent: Parent) -> None:
    """Log until told to finish. Charts go by our `step`, since the service's own cannot go back to a checkpoint."""
    try:
        import wandb

        _, (identity,) = parent.receive()
        run = wandb.init(**identity, resume="allow", allow_val_change=True)
        run.define_metric("*", step_metric="step")
        if location := run.dir if run.offline else run.url:
            parent.send("note", f"Weights & Biases: {location}")
        next_entry = run.step
        while (message := parent.receive())[0] == "log":
            step, numbers = message[1]
            entry = max(step, next_entry)
            run.log(numbers | {"step": step}, step=entry, commit=True)
            next_entry = entry + 1
        run.finish()
    except Exception as error:
        raise RunError(str(error) or type(error).__name__) from None
