"""Strike a real process with a fault, at the nth thing that it does to its files or asks of its store."""

import itertools
import mmap
import os
import resource
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from formats.storage import faults
from tests.support.forks import Forked, run_command

FOREVER = 10**9
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.truncate", "os.mkdir")


@dataclass(frozen=True)
class Fault:
    """`kind` holds for `length` operations from the one numbered `moment`. On a full disk, files end at `room`."""

    kind: str
    moment: int
    length: int = 1
    room: int = 0

    def holds_at(self, operation):
        return self.moment <= operation < self.moment + self.length


def strike_on_disk(fault, command, root):
    """Run a command that keeps its files below `root`. Give its result, and how many operations it came to."""
    counts = Path(f"{root}.operations")
    counts.write_bytes(bytes(8))
    result = Forked(_run_watched, fault, command, str(root), counts).finish()
    return result, int.from_bytes(counts.read_bytes(), "little")


def _run_watched(fault, command, root, counts):
    with open(counts, "r+b") as file:
        count = mmap.mmap(file.fileno(), 8)  # It outlasts a kill, and a full disk does not stop it.
    operations = itertools.count(1)

    def watch(event, arguments):
        if event not in _FILE_EVENTS or not str(arguments[0]).startswith(root):
            return
        operation = next(operations)
        count[:] = operation.to_bytes(8, "little")
        if fault.kind == "kill" and fault.holds_at(operation):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault.room if fault.holds_at(operation) else -1, -1))

    sys.addaudithook(watch)
    run_command(*command)


def strike_on_store(fault, command, server):
    """Run a command that keeps its files on a server. Give its result, and how many requests it came to."""
    answer, operations, request, started = server.answer, itertools.count(1), threading.local(), threading.Event()

    def meet(method, path):
        request.is_struck = fault.holds_at(next(operations))
        return {"5xx": "error", "stall": "stall", "drop": "drop"}.get(fault.kind) if request.is_struck else None

    def answer_or_not(*arguments):
        """These two faults come once the store has done what was asked."""
        answered = answer(*arguments)
        if request.is_struck and fault.kind == "kill":
            started.wait()
            os.kill(process.pid, signal.SIGKILL)
        return (500, {}, b"") if request.is_struck and fault.kind == "5xx after the work" else answered

    server.fault, server.answer = meet, answer_or_not
    try:
        env = {"TOKENMILL_STORE_TIMEOUT": "1"} if fault.kind == "stall" else {}
        process = Forked(_run_impatiently, command, env=env)
        started.set()
        return process.finish(), next(operations) - 1
    finally:
        server.fault, server.answer = lambda method, path: None, answer


def _run_impatiently(command):
    faults.RETRY_DELAYS = (0.01,) * len(faults.RETRY_DELAYS)
    run_command(*command)
