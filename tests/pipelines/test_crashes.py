"""Real processes that are killed, interrupted, raced and run out of disk."""

import random
import resource
import signal
import time

import psutil
import pytest

from formats import open_dataset
from tests.support.commands import finish, pack, pack_arguments, spawn, start, tokenmill, wait_for
from tests.support.files import STORIES, put

FLAGS = ("--task-size", "200kB", "--workers", 2, "--engine", "reference")
TASKS = 1 + 82


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Large enough for worker processes, and the id of its unbroken pack."""
    folder = tmp_path_factory.mktemp("crashes")
    put(folder / "in/a.jsonl", ["the earlier version"])
    put(folder / "in/b.jsonl", STORIES.read_bytes() * 50)
    found = pack(folder / "in", folder / "unbroken", *FLAGS).json
    assert found["tasks"]["run"] == TASKS
    return folder / "in", found["id"]


def receipts(out):
    return len(list(out.glob("receipts/*.json")))


def interrupted(source, out, after, number, delay=0.0):
    """Signal a pack once it has `after` receipts, and see that no worker stays."""
    process = start("tokenmill", *pack_arguments(source, out, *FLAGS))
    wait_for(lambda: receipts(out) >= after or process.poll() is not None)
    workers = psutil.Process(process.pid).children() if process.poll() is None else []
    time.sleep(delay)
    process.send_signal(number)
    result = finish(process)  # The workers share its standard error, so this waits for them too.
    wait_for(lambda: not any(own.is_running() and own.status() != psutil.STATUS_ZOMBIE for own in workers), 5)
    return result, workers


def test_after_kills_there_is_the_old_dataset_or_the_new_and_a_rerun_does_the_rest(corpus, tmp_path, request):
    (source, unbroken), rng = corpus, random.Random(0)
    earlier = pack(source / "a.jsonl", tmp_path, *FLAGS).json["id"]
    for after in [*sorted(rng.sample(range(2, TASKS), request.config.getoption("--kills") - 1)), TASKS]:
        interrupted(source, tmp_path, after, signal.SIGKILL, rng.random() / 100)
        assert open_dataset(tmp_path).id in (earlier, unbroken)
        assert tokenmill("verify", tmp_path).ok
    assert pack(source, tmp_path, *FLAGS).json["tasks"] == {"run": 0, "reused": TASKS}
    assert open_dataset(tmp_path).id == unbroken


def test_ctrl_c_leaves_no_worker_and_no_partial_file(corpus, tmp_path):
    result, workers = interrupted(corpus[0], tmp_path, 3, signal.SIGINT)
    assert (result.refused().code, len(workers)) == (130, 2)
    assert list(tmp_path.rglob(".partial-*")) == []
    done = receipts(tmp_path)
    found = pack(corpus[0], tmp_path, *FLAGS).json
    assert (found["id"], found["tasks"]) == (corpus[1], {"run": TASKS - done, "reused": done})


def test_a_worker_that_dies_is_reported(corpus, tmp_path):
    process = start("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS))
    wait_for(lambda: receipts(tmp_path))
    psutil.Process(process.pid).children()[0].kill()
    finish(process).refused("worker process ended", "finished tasks are kept")


def test_a_full_disk_keeps_the_earlier_version(corpus, tmp_path):
    earlier = pack(corpus[0] / "a.jsonl", tmp_path, *FLAGS).json["id"]
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    spawn("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS), preexec_fn=limit).refused(
        "Free some space", "shards"
    )
    assert (open_dataset(tmp_path).id, list(tmp_path.rglob(".partial-*"))) == (earlier, [])
    assert pack(corpus[0], tmp_path, *FLAGS).json["id"] == corpus[1]


def test_two_jobs_on_one_output_corrupt_nothing(corpus, tmp_path):
    jobs = [start("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS)) for _ in range(2)]
    assert [finish(job).json["id"] for job in jobs] == [corpus[1]] * 2
    assert tokenmill("verify", tmp_path).ok
