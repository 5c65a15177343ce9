"""Shorten a machine's first curation: while one stage compiles its loops, another process compiles the later ones'."""

import contextlib
import os
import pkgutil
import threading

from formats.children import Child
from formats.imports import import_path
from pipelines.job.stage import Stages
from pipelines.process import set_up_process, start_process


class AheadCompiler:
    """Nothing waits for the process. A stage compiles whatever it does not find in numba's cache."""

    def __init__(self, has_spare_core: bool) -> None:
        self._may_start, self._has_begun = has_spare_core, False
        self._functions: list[str] = []
        self._child: Child | None = None
        self._lock = threading.Lock()

    def expect(self, later: Stages) -> None:
        with self._lock:
            self._functions = [import_path(stage.compile_ahead) for stage in later if stage.compile_ahead]
            self._start_if_due()

    def begin(self) -> bool:
        """Hear that a worker is compiling, and tell whether this is the first to."""
        with self._lock:
            is_first, self._has_begun = not self._has_begun, True
            self._start_if_due()
        return is_first

    def close(self) -> None:
        with self._lock:
            self._may_start = False
        if self._child:
            self._child.reap(0)
            self._child.close()

    def _start_if_due(self) -> None:
        if self._may_start and self._has_begun and self._functions:
            self._may_start, self._child = False, start_process(__name__, os.environ)
            self._child.send("compile", *self._functions)


def main() -> None:
    _, functions = set_up_process().receive()
    with contextlib.suppress(Exception):  # The stage meets any fault again, and reports it.
        for function in functions:
            pkgutil.resolve_name(function)()
