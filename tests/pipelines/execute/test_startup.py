"""What the command does to start sooner: forked workers, and compiling on a second core."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from schemas.reporter import COMPILING_NOTE
from tests.support.commands import finish, pack, pack_arguments, spawn, start, wait_for
from tests.support.files import ROOT, STORIES, put

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return put(tmp_path_factory.mktemp("large") / "in.jsonl", STORIES.read_bytes() * 120)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_forked_workers_give_the_dataset_of_started_ones_and_end_with_the_command(large, tmp_path):
    flags = ("--workers", 3, "--task-size", "4MB")
    command = start("tokenmill", *pack_arguments(large, tmp_path / "forked", *flags))
    launcher = psutil.Process(command.pid)
    workers = wait_for(lambda: len(children := launcher.children()) == 3 and children)
    assert [worker.cmdline() for worker in workers] == [launcher.cmdline()] * 3
    assert finish(command).json["id"] == pack(large, tmp_path / "started", *flags).json["id"]
    assert not any(worker.is_running() for worker in workers)


def test_forked_workers_end_when_the_command_is_killed(large, tmp_path):
    command = start("tokenmill", *pack_arguments(large, tmp_path, "--workers", 3))
    workers = wait_for(lambda: len(children := psutil.Process(command.pid).children()) == 3 and children)
    command.kill()
    assert finish(command).code == -signal.SIGKILL  # It waits for the pipes, which the workers hold too.
    wait_for(lambda: all(map(has_ended, workers)), 10)


def test_a_process_with_a_second_thread_is_not_forked():
    code = (
        "import threading; from formats.children import can_fork; before = can_fork(); "
        "threading.Thread(target=threading.Event().wait, daemon=True).start(); print(before, can_fork())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["True", "False"]


def test_a_first_curation_says_why_it_is_slow_and_compiles_each_loop_once(tmp_path):
    cache, flags = (
        {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        ("--filter", "gopher", "--dedup", "near", "--workers", 2),
    )
    first, second = (spawn("tokenmill", *pack_arguments(STORIES, tmp_path / name, *flags), env=cache) for name in "ab")
    assert json.loads(first.ok.out)["id"] == second.json["id"]
    assert (first.err.count(COMPILING_NOTE), second.err.count(COMPILING_NOTE)) == (1, 0)
    kernels = [path.name.partition("-")[0] for path in (tmp_path / "cache").rglob("*.nbc")]
    assert len(kernels) == len(set(kernels)) > 5
