"""Real processes that start at once: each is forked from a server that has imported torch and Beam already.

`ranks` are started as torchrun starts them. The children that such a process starts itself, by `--nproc` or for its
pool, are forked from it in turn. The library's test and the Ctrl-C test of `pack` start fresh interpreters throughout.
"""

import atexit
import importlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from formats import children
from formats.storage import disk
from tests.support.commands import MODULES, Result
from tests.support.files import ROOT

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


def run_command(command, *arguments):
    importlib.import_module(f"{MODULES[command]}.cli").main(list(map(str, arguments)))


class _ForkedPopen(subprocess.Popen):
    """Runs `python -P -c CODE ARGUMENTS` in a fork. The child has the same parent, pipes and environment."""

    def __init__(self, command, *, pass_fds, env, process_group=None, **options):
        self._child_setup = command, pass_fds, env, process_group
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        self.pid = os.fork()
        if self.pid:
            self._child_created = True
            return
        (_, _, _, code, *words), descriptors, env, process_group = self._child_setup
        status = 1
        try:
            if process_group is not None:
                os.setpgid(0, process_group)
            for before, after in pairwise([2, *sorted(descriptors), 4096]):
                os.closerange(before + 1, after)
            os.environ.update(env)
            sys.argv = ["-c", *words]
            atexit._clear()
            exec(code, {})
            atexit._run_exitfuncs()
            status = 0
        finally:
            os._exit(status)


def _hold_before_publishing(part_of_url, marker):
    publish = disk.put

    def put(path, url):
        if part_of_url in url:
            marker.touch()
            time.sleep(600)
        publish(path, url)

    disk.put = put


def _main(function, arguments, env, folder, rank, hold, file_limit):
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor in (1, 2):
        os.dup2(os.open(folder / f"{rank}-{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    children.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _ForkedPopen})
    if hold:
        _hold_before_publishing(hold, folder / "held")
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    function(*arguments)


class Forked:
    """Calls a function in one process, or on several `ranks`.

    It never gets past publishing a local file whose path has `hold` in it, so a kill cannot come too late.
    """

    def __init__(self, function, *arguments, ranks=1, env=None, hold=None, file_limit=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder, self.processes = Path(self._scratch.name), []
        for rank in range(ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "TOKENMILL_RENDEZVOUS": f"{self._folder}/store"}
            rank_env = dict(os.environ) | (place if ranks > 1 else {}) | (env or {})
            options = (function, arguments, rank_env, self._folder, rank, hold, file_limit)
            self.processes.append(_context.Process(target=_main, args=options, daemon=True))
            self.processes[-1].start()
        self.pid = self.processes[0].pid

    def is_held(self):
        assert self.processes[0].is_alive(), self.finish()
        return (self._folder / "held").exists()

    def send_signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def kill(self):
        """Kill every rank, and see that none had ended by itself."""
        self.send_signal(signal.SIGKILL)
        assert self.finish().code == -signal.SIGKILL

    def finish(self):
        """Wait for all ranks, which must end alike. The result has rank 0's output and every rank's errors."""
        try:
            for process in self.processes:
                process.join(180)
        finally:
            for process in self.processes:
                process.kill()
        with self._scratch:
            errors = "".join(path.read_text() for path in sorted(self._folder.glob("*-2")))
            codes = {process.exitcode for process in self.processes}
            assert len(codes) == 1, errors
            return Result(codes.pop(), (self._folder / "0-1").read_text(), errors)


def fork(command, *arguments, **options):
    return Forked(run_command, command, *arguments, **options)
