"""Real processes that are killed, interrupted, raced and run out of disk."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.support.commands import finish, pack, pack_arguments, start, tokenmill, wait_for
from tests.support.files import STORIES, put
from tests.support.forks import fork
from tokenmill import open_dataset

pytestmark = pytest.mark.slow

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


def all_ended(workers):
    return not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)


def test_after_kills_there_is_the_old_dataset_or_the_new_and_a_rerun_does_the_rest(corpus, tmp_path, request):
    (source, unbroken), rng = corpus, random.Random(0)
    earlier = pack(source / "a.jsonl", tmp_path, *FLAGS).json["id"]

    def kill(hold, after_receipts=None):
        """Kill a pack that cannot get past `hold`: there, or once it has some receipts. No worker may stay."""
        job = fork("tokenmill", *pack_arguments(source, tmp_path, *FLAGS), hold=hold)
        wait_for(lambda: len(psutil.Process(job.pid).children()) == 2)
        wait_for(lambda: job.is_held() or (after_receipts and receipts(tmp_path) >= after_receipts))
        workers = psutil.Process(job.pid).children()
        time.sleep(rng.random() / 100)
        job.kill()
        assert len(workers) == 2
        wait_for(lambda: all_ended(workers), 5)
        assert tokenmill("verify", tmp_path).ok
        return open_dataset(tmp_path).id, receipts(tmp_path)

    moments = [2, *sorted(rng.sample(range(3, TASKS), request.config.getoption("--kills") - 2))]
    among_tasks = [kill("/tables/", after_receipts) for after_receipts in moments]
    assert {version for version, _ in among_tasks} == {earlier}
    assert min(done for _, done in among_tasks) < TASKS
    assert kill("/manifest.json") == (earlier, TASKS)
    assert kill(".done") == (unbroken, TASKS)
    assert pack(source, tmp_path, *FLAGS).json["tasks"] == {"run": 0, "reused": TASKS}
    assert open_dataset(tmp_path).id == unbroken


def test_ctrl_c_leaves_no_worker_and_no_partial_file(corpus, tmp_path):
    process = start("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS), process_group=0)
    wait_for(lambda: receipts(tmp_path) >= 3)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
    assert (finish(process).refused().code, len(workers)) == (130, 2)
    assert all_ended(workers)
    assert list(tmp_path.rglob(".partial-*")) == []
    done = receipts(tmp_path)
    assert done < TASKS
    found = pack(corpus[0], tmp_path, *FLAGS).json
    assert (found["id"], found["tasks"]) == (corpus[1], {"run": TASKS - done, "reused": done})


def test_a_worker_that_dies_is_reported(corpus, tmp_path):
    job = fork("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS))
    wait_for(lambda: receipts(tmp_path))
    psutil.Process(job.pid).children()[0].kill()
    job.finish().refused("worker process ended", "finished tasks are kept")


def test_a_full_disk_keeps_the_earlier_version(corpus, tmp_path):
    earlier = pack(corpus[0] / "a.jsonl", tmp_path, *FLAGS).json["id"]
    job = fork("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS), file_limit=50_000)
    job.finish().refused("Free some space", "shards")
    assert (open_dataset(tmp_path).id, list(tmp_path.rglob(".partial-*"))) == (earlier, [])
    assert pack(corpus[0], tmp_path, *FLAGS).json["id"] == corpus[1]


def test_two_jobs_on_one_output_corrupt_nothing(corpus, tmp_path):
    jobs = [fork("tokenmill", *pack_arguments(corpus[0], tmp_path, *FLAGS)) for _ in range(2)]
    assert [job.finish().json["id"] for job in jobs] == [corpus[1]] * 2
    assert tokenmill("verify", tmp_path).ok
