"""The same graph on other Beam runners."""

import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from pipelines.execute import runners
from pipelines.execute.runners import choose_runner
from pipelines.job import state, worker
from pipelines.job.state import PlanSlice
from tests.support.commands import pack, pack_arguments
from tests.support.files import STORIES, jsonl, put
from tests.support.forks import fork
from tests.support.jobs import count_words, prepare_word_count

FLAGS = ("--task-size", "50kB", "--val-fraction", 0.1)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return pack(STORIES, tmp_path_factory.mktemp("local"), *FLAGS).json


@pytest.mark.parametrize("workers", [(), ("--direct_num_workers=2", "--direct_running_mode=multi_threading")])
def test_every_bundle_replayed(local, tmp_path, workers, monkeypatch):
    """A replay finds no receipt, as when it overlaps the first try, so every task really runs twice."""
    runs, write = [], state.write_document

    def count_and_write(url, document):
        runs.extend([url] * ("/receipts/" in url))
        write(url, document)

    monkeypatch.setattr(worker, "read_receipt", lambda *arguments: None)
    monkeypatch.setattr(state, "write_document", count_and_write)
    assert pack(STORIES, tmp_path, *FLAGS, "--", "--direct_runner_bundle_repeat=1", *workers).json == local
    assert list(Counter(runs).values()) == [2] * local["tasks"]["run"]


@pytest.mark.slow
def test_the_portable_runner_whose_path_dataflow_takes(local, tmp_path):
    beam = ("--", "--runner=PortableRunner", "--job_endpoint=embed", "--environment_type=LOOPBACK")
    assert fork("tokenmill", *pack_arguments(STORIES, tmp_path / "out", *FLAGS, *beam)).finish().json == local
    broken = put(tmp_path / "broken.jsonl", jsonl(["a"]) + b"{oops\n")
    failed = fork("tokenmill", *pack_arguments(broken, tmp_path / "broken", *beam)).finish()
    assert failed.code == 1
    assert failed.err.splitlines()[-1].startswith(f"error: {broken}, line 2: it is not valid JSON")


@pytest.mark.slow
def test_a_dask_cluster_of_two_processes_writing_to_s3(local, s3, tmp_path, dask_cluster):
    def count_receipts(dask_worker):
        from pipelines.job import state

        dask_worker.receipts, write = [], state.write_document
        state.write_document = lambda url, document: dask_worker.receipts.append(write(url, document) or url)

    client, beam = dask_cluster.client, dask_cluster.flags
    client.run(count_receipts)
    assert pack(STORIES, f"{s3}/out", *FLAGS, *beam).json == local
    tasks_by_worker = client.run(lambda dask_worker: sum("/receipts/" in url for url in dask_worker.receipts)).values()
    assert 0 < min(tasks_by_worker) < sum(tasks_by_worker) == local["tasks"]["run"]
    assert dask_cluster.cluster.scheduler.n_tasks <= 2 * local["tasks"]["run"] + 45
    broken = put(tmp_path / "broken.jsonl", jsonl(["a"]) + b"{oops\n")
    pack(broken, f"{s3}/broken", *beam).refused("broken.jsonl, line 2: it is not valid JSON")
    assert count_words(tmp_path, ["a b", "b"], beam[1:]).counts == {"a": 1, "b": 2}


@pytest.mark.slow
def test_two_jobs_on_one_dask_cluster_share_no_key(tmp_path, dask_cluster):
    scheduler, keys = dask_cluster.cluster.scheduler, []
    for name in ("one", "two"):
        started = time.time()
        assert pack(STORIES, tmp_path / name, *dask_cluster.flags).ok
        log = list(scheduler.transition_log)
        keys.append({entry.key for entry in log if entry.finish == "processing" and entry.timestamp > started})
    assert all(keys)
    assert not keys[0] & keys[1]


def _fail_writes(client, folder, times):
    """Have the workers fail so many writes of each receipt. Return a count of the tries."""

    def install():
        from formats import storage
        from schemas.errors import StorageError

        publish = vars(storage).setdefault("unfailing_publish", storage.publish)

        def failing(path, url):
            if "/receipts/" in url:
                with open(folder / "tries", "a") as log:
                    log.write(url + "\n")
                if (folder / "tries").read_text().splitlines().count(url) <= times:
                    raise StorageError("The store is away.")
            publish(path, url)

        storage.publish = failing

    folder.mkdir()
    client.run(install)
    return lambda: Counter((folder / "tries").read_text().splitlines())


@pytest.mark.slow
def test_dask_tries_a_failed_task_again(local, tmp_path, dask_cluster):
    client, beam = dask_cluster.client, dask_cluster.flags
    tries = _fail_writes(client, tmp_path / "passing", times=3)
    assert pack(STORIES, tmp_path / "out", *FLAGS, *beam).json == local
    assert list(tries().values()) == [4] * local["tasks"]["run"]

    tries = _fail_writes(client, tmp_path / "later stages", times=1)
    assert count_words(tmp_path / "words", ["a a", "a"], beam[1:]).counts == {"a": 3}
    assert list(tries().values()) == [2] * 3

    tries = _fail_writes(client, tmp_path / "lasting", times=4)
    failed = pack(STORIES, tmp_path / "failed", *beam).refused()
    assert failed.err.splitlines()[-1] == "error: The store is away."
    assert list(tries().values()) == [4]


@pytest.mark.slow
def test_a_job_warns_of_dask_workers_that_profile_on_an_old_python(tmp_path, dask_cluster, monkeypatch):
    def claim_to_profile():
        import dask

        dask.config.set({"distributed.worker.profile.enabled": True})  # Too late to start the profiler itself.

    def warnings_if_safe_from(python):
        monkeypatch.setattr(runners, "FIRST_SAFE_PYTHON", python)
        return pack(source, tmp_path / "out", *dask_cluster.flags).ok.err

    source = put(tmp_path / "in.jsonl", ["a"])
    assert "may hang" not in warnings_if_safe_from((4, 0, 0))
    dask_cluster.client.run(claim_to_profile, workers=list(dask_cluster.client.nthreads())[:1])
    assert "it is on in 1 such worker." in warnings_if_safe_from((4, 0, 0))
    assert "may hang" not in warnings_if_safe_from(sys.version_info[:3])


def test_dask_never_groups_through_a_workers_own_disk(tmp_path):
    import dask.bag

    def uses_a_disk():
        return any("partd" in str(key) for key in dask.bag.range(4, npartitions=2).groupby(bool).dask)

    runner = choose_runner(["--runner=dask", "--dask_client_address=127.0.0.1:9"], str(tmp_path), ())
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        with runners.submitting(runner):
            assert not uses_a_disk()
        assert uses_a_disk()


def test_only_dask_workers_that_profile_on_an_old_python_are_counted():
    answers = {"old": ((3, 11, 7), True), "not profiling": ((3, 11, 7), False), "new": ((3, 11, 12), True)}
    client, warnings = SimpleNamespace(run=lambda function, on_error: answers), []
    runners.warn_of_deadlocks(client, SimpleNamespace(warn=warnings.append))
    assert ["it is on in 1 such worker." in warning for warning in warnings] == [True]


@pytest.mark.slow
def test_the_dask_graph_grows_with_the_tasks_and_no_faster(tmp_path, monkeypatch):
    """The job has three stages, so it gathers twice. Its graph is counted as the runner submits it."""
    import dask

    from pipelines.execute import graph

    sizes = []

    class Counting:
        def __init__(self, **options):
            pass

        def compute(self, bags):
            sizes.append(len(bags[0].__dask_graph__()))

    monkeypatch.setattr("dask.distributed.Client", Counting)
    runner = choose_runner(["--runner=dask", "--dask_client_address=127.0.0.1:9"], str(tmp_path), ())
    job = prepare_word_count(str(tmp_path), [], {}, print).job
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):  # As it is with a real client.
        for tasks in (10, 110, 1010):
            graph.build(job, [PlanSlice(line, line + 1, tasks) for line in range(tasks)], runner, None).run()
    few, more, many = sizes
    assert many - few == 10 * (more - few)
    assert 1000 <= many - few <= 5000


def test_what_a_runner_lacks_is_named_before_anything_is_written(tmp_path):
    out = tmp_path / "out"
    pack(STORIES, out, "--", "--runner=dask").refused("--dask_client_address")
    pack(STORIES, out, "--", "--runner", "DataflowRunner", "--region=r").refused(
        "--project, --temp_location, --sdk_container_image"
    )
    needed = ("--project=p", "--region=r", "--temp_location=gs://b/t", "--sdk_container_image=i")
    pack(STORIES, out, "--", "--runner=dataflow", *needed).refused("cannot reach")
    assert not out.exists()
    pack(STORIES, out, "--", "--direct_num_wrokers=2").refused("no option --direct_num_wrokers")
    pack(STORIES, out, "--", "--runner=NoSuchRunner").refused("NoSuchRunner")
