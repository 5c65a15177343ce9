"""How the library tells its caller of work under way. It prints nothing itself."""

import threading
from collections.abc import Callable
from typing import Any

from schemas.run_results import RunPlan

COMPILING_NOTE = "Compiling loops for this processor, which takes some seconds. Later commands find them in a cache."


class Reporter:
    """Hears of progress and warnings, and ignores them. Override what you want to hear, and expect any thread."""

    def warn(self, message: str) -> None:
        """Hear of something that may be a mistake. The work goes on."""

    def note(self, message: str) -> None:
        """Hear of an event, such as the resuming of a run."""

    def progress(self, activity: str, done: int, total: int) -> None:
        """Hear that `done` of an activity's `total` bytes are done. Each activity starts with 0."""

    def plan(self, plan: RunPlan) -> None:
        """Hear what a run will do, before its first step."""

    def step(self, line: dict[str, Any]) -> None:
        """Hear a step's line of `metrics.jsonl`."""

    def save(self, step: int) -> None:
        """Hear that a step's checkpoint is about to be written."""


class Relay(Reporter):
    """Hands each call on as `send(method's name, *arguments)`."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send

    def warn(self, message: str) -> None:
        self._send("warn", message)

    def note(self, message: str) -> None:
        self._send("note", message)

    def progress(self, activity: str, done: int, total: int) -> None:
        self._send("progress", activity, done, total)

    def plan(self, plan: RunPlan) -> None:
        self._send("plan", plan)

    def step(self, line: dict[str, Any]) -> None:
        self._send("step", line)

    def save(self, step: int) -> None:
        self._send("save", step)


class WarningKeeper(Relay):
    """Keeps the warnings for a result, so that a caller who passes no reporter loses none."""

    def __init__(self, reporter: Reporter | None) -> None:
        listener = Reporter() if reporter is None else reporter
        super().__init__(lambda method, *arguments: getattr(listener, method)(*arguments))
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        super().warn(message)


class Progress:
    """Adds up an activity's bytes, from any thread, and tells a reporter."""

    def __init__(self, reporter: Reporter, activity: str, total: int) -> None:
        self._reporter, self._activity, self._total = reporter, activity, total
        self._done = 0
        self._lock = threading.Lock()
        reporter.progress(activity, 0, total)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done = min(self._done + size, self._total)
            self._reporter.progress(self._activity, self._done, self._total)
