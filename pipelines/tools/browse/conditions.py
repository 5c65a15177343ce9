"""Test rows against a user's SQL in a child process. DuckDB cannot interrupt one slow function, but a kill does."""

import base64
import contextlib
import mmap
import os
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from formats.children import Child, ChildFailedError, Parent
from formats.documents import Mask
from formats.storage.faults import reporting
from formats.storage.waiting import is_stopping
from pipelines.curate.sql import check_condition, connect, explained, meeting, refused_functions
from schemas.errors import SettingsError, TokenmillError

SECONDS, _ROWS_A_SECOND = 5.0, 200_000  # One call may take so long, and a second more for so many rows.
_MOST_MEMORY = 2 << 30
_POLL = 0.05
_SUBJECT = "The filter"

Meets = Callable[[str, list[str], pa.Table], Mask]  # Of a condition, all columns' names for its errors, and the rows.


class _Process:
    """The rows reach it in a temporary file that has no name, so none is left behind."""

    def __init__(self) -> None:
        with reporting("write to", tempfile.gettempdir()):
            self._file = tempfile.TemporaryFile(prefix="tokenmill-")  # noqa: SIM115
        code, env = (
            f"from {__name__} import main; main()",
            {**os.environ, "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"},
        )
        self._child = Child(code, env, process_group=0, pass_fds=(self._file.fileno(),))
        self._child.send("start", self._file.fileno())
        self._lock, self._is_ready = threading.Lock(), False
        self.failure: TokenmillError | None = None

    def meets(self, condition: str, columns: list[str], rows: pa.Table) -> Mask:
        with self._lock:
            if self.failure:
                raise self.failure
            if not self._is_ready:
                self._is_ready = self._answer(float("inf"))
            with reporting("write to", tempfile.gettempdir()):
                self._file.seek(0)
                with pa.ipc.new_stream(self._file, rows.schema) as writer:
                    writer.write_table(rows)
                self._file.flush()
            self._child.send("meets", condition, columns)
            bits = base64.b64decode(self._answer(SECONDS + len(rows) / _ROWS_A_SECOND, len(rows)))
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=len(rows)).view(bool)

    def _answer(self, seconds: float, rows: int = 0) -> Any:
        started = time.monotonic()
        try:
            while (waited := time.monotonic() - started) < seconds and not is_stopping():
                if Child.with_news([self._child], _POLL):
                    return self._child.receive()[1][0]
            cause = (
                f"was stopped after {waited:.0f} s on {rows:,} records. Simplify it, or run it with `tokenmill query`."
            )
        except ChildFailedError as error:
            cause = f"could not be run: its process {error}. It may need too much memory, so simplify it."
        self.close()
        self.failure = SettingsError(f"{_SUBJECT} {cause}")
        raise self.failure

    def close(self) -> None:
        self._child.reap(grace=0)
        self._child.close()
        self._file.close()


class ConditionRunner:
    """Lends a process to each page that has a filter, so that a slow one holds up no other. One is kept in wait."""

    def __init__(self) -> None:
        self._idle: _Process | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def start(self) -> None:
        """Start a process before it is needed."""
        self._keep(_Process())

    @contextlib.contextmanager
    def lent(self) -> Iterator[Meets]:
        with self._lock:
            process, self._idle = self._idle, None
        process = process or _Process()
        try:
            yield process.meets
        finally:
            self._keep(_Process() if process.failure else process)

    def close(self) -> None:
        with self._lock:
            process, self._idle, self._is_closed = self._idle, None, True
        if process:
            process.close()

    def _keep(self, process: _Process) -> None:
        with self._lock:
            if not (self._idle or self._is_closed):
                self._idle = process
                return
        process.close()


def _limit_memory() -> None:
    """Count from what is reserved by now, which grows with the number of cores. Only Linux has the limit."""
    with contextlib.suppress(OSError, ValueError):  # A lower one may be set already.
        reserved = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_DATA, (reserved + _MOST_MEMORY,) * 2)


def main() -> None:
    parent = Parent(clean_up=lambda: None)
    _, (descriptor,) = parent.receive()
    connection = connect(threads=2)
    refused_functions()
    meeting(connection, ["number > 0"], pa.table({"number": [1]}))  # The libraries start their threads.
    _limit_memory()

    @lru_cache(16)
    def check(condition: str, schema: pa.Schema) -> None:
        check_condition(connection, _SUBJECT, condition, schema.empty_table())

    def meets(condition: str, columns: list[str]) -> bytes:
        rows = pa.ipc.open_stream(pa.py_buffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))).read_all()
        with explained(_SUBJECT, columns):
            check(condition, rows.schema)
            return np.packbits(meeting(connection, [condition], rows)).tobytes()

    parent.answer(lambda: True)
    while True:
        _, arguments = parent.receive()
        parent.answer(lambda: meets(*arguments))  # noqa: B023
