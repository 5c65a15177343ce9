"""Run the two commands as a user does: in this process for speed, or in a fresh interpreter."""

import contextlib
import importlib
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from formats import storage
from tests.support.files import ROOT, TOKENIZER

MODULES = {"tokenmill": "pipelines", "runner": "runner"}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def ok(self):
        assert self.code == 0, self.err
        return self

    @property
    def json(self):
        return json.loads(self.ok.out)

    def refused(self, *words):
        assert self.code != 0, self.out
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err
        return self


def _in_process(command, arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            importlib.import_module(f"{MODULES[command]}.cli").main(list(map(str, arguments)))
        except SystemExit as stop:
            return Result(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("a command always exits")


def tokenmill(*arguments):
    return _in_process("tokenmill", arguments)


def runner(*arguments):
    return _in_process("runner", arguments)


def pack_arguments(source, output, *flags, tokenizer=TOKENIZER):
    sources = source if isinstance(source, list) else [source]
    return ["pack", *sources, "--output", output, "--tokenizer", tokenizer, "--json", *flags]


def pack(*arguments, **options):
    return tokenmill(*pack_arguments(*arguments, **options))


def start(command, *arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, "-m", MODULES[command], *map(str, arguments)],
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
        | options,
        env=os.environ | (env or {}),
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def spawn(command, *arguments, **options):
    return finish(start(command, *arguments, **options))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def metrics(run):
    return [json.loads(line) for line in storage.read(f"{run}/metrics.jsonl").splitlines()]


def losses(run, key="loss"):
    return [line[key] for line in metrics(run) if key in line]
