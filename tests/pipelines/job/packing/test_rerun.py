"""Resume, append and refusal."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from pipelines import api
from pipelines.execute import watch
from pipelines.job.packing.plan import plan_tasks
from schemas.errors import InputError
from schemas.job import Task
from schemas.reporter import Reporter
from schemas.sources import Source
from schemas.stages import DatasetRecipe
from schemas.stored import load
from tests.support.commands import pack, wait_for
from tests.support.files import SENTENCEPIECE, TOKENIZER, documents_of, expected_ids, put, stories
from tests.support.jobs import begun
from tests.support.reporters import Heard
from tokenmill import open_dataset

SMALL_TASKS = ("--task-size", "20kB")


def test_an_append_does_only_the_new_and_the_changed(corpus, tmp_path):
    out = tmp_path / "out"
    first = pack(corpus, out, *SMALL_TASKS).json
    assert pack(corpus, out, *SMALL_TASKS).json == first | {"tasks": {"run": 0, "reused": 3}}
    put(corpus / "0a.jsonl", stories(10))
    put(corpus / "2.jsonl", stories(30))
    second = pack(corpus, out, *SMALL_TASKS).json
    assert second["tasks"] == {"run": 2, "reused": 2}
    assert second["id"] == pack(corpus, tmp_path / "fresh", *SMALL_TASKS).json["id"] == open_dataset(out).id
    assert documents_of(f"{out}#{first['id']}") == expected_ids(stories(120))


def test_a_new_small_file_disturbs_at_most_two_groups():
    recipe = DatasetRecipe(command="pack", kind="text", task_size=100_000, shard_size=1)

    def keys(names):
        sources = [Source(url=f"/{name}", name=name, size=2000, stamp="") for name in sorted(names)]
        return {task.key for task in plan_tasks(sources, recipe, "")}

    names = [f"{number:05}.jsonl" for number in range(3000)]
    before = keys(names)
    assert 30 < len(before) < 120
    assert max(len(keys([*names, f"{at:05}x.jsonl"]) - before) for at in range(0, 3000, 301)) <= 2


def test_a_lost_shard_or_receipt_is_made_again(corpus, tmp_path):
    first = pack(corpus, tmp_path / "out", *SMALL_TASKS).json
    min((tmp_path / "out/shards").iterdir()).unlink()
    assert pack(corpus, tmp_path / "out", *SMALL_TASKS).json == first | {"tasks": {"run": 1, "reused": 2}}
    min((tmp_path / "out/receipts").iterdir()).write_text("{")
    assert pack(corpus, tmp_path / "out", *SMALL_TASKS).json == first | {"tasks": {"run": 1, "reused": 2}}


def test_another_recipe_or_fewer_sources_is_refused(corpus, tmp_path):
    out = tmp_path / "out"
    first = pack(corpus, out).json["id"]
    assert ["tokenizer", "lowercase", "False", "True"] in map(
        str.split, pack(corpus, out, "--lowercase").refused().err.splitlines()
    )
    pack(corpus, out, tokenizer=SENTENCEPIECE).refused("saved", "current", "vocab_size", "--overwrite")
    pack(corpus, out, "--val-fraction", 0.1).refused("val_fraction")
    pack(corpus / "[01].jsonl", out).refused("would drop", "2.jsonl")
    pack([corpus / "[01].jsonl", put(tmp_path / "other/2.jsonl", ["same name"])], out).refused("would drop", "2.jsonl")
    assert pack(shutil.move(corpus, tmp_path / "moved"), out).json["id"] == first
    assert pack(tmp_path / "moved/0.jsonl", out, "--overwrite").json["documents"] == 40


def test_a_receipt_of_a_later_release_is_not_trusted(corpus, tmp_path):
    first = pack(corpus, tmp_path / "out", *SMALL_TASKS).json
    receipt = min((tmp_path / "out/receipts").iterdir())
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"version": 99}))
    assert pack(corpus, tmp_path / "out", *SMALL_TASKS).json == first | {"tasks": {"run": 1, "reused": 2}}


def test_a_file_that_changes_under_a_job_is_noticed(corpus, tmp_path):
    worker, tasks = begun(corpus, tmp_path / "out")
    put(corpus / "0.jsonl", stories(3))
    with pytest.raises(InputError, match="changed while it was read"):
        worker.do_task(0, tasks[0], 1)


def test_a_task_or_a_commit_that_comes_late_changes_nothing(corpus, tmp_path):
    worker, tasks = begun(corpus, tmp_path / "out")
    done = [worker.do_task(0, task, 1) for task in tasks]
    worker.commit(done * 2)
    put(corpus / "9.jsonl", stories(10))
    newer = pack(corpus, tmp_path / "out", *SMALL_TASKS).json["id"]
    (tmp_path / f"out/receipts/{load(tasks[0], Task).key}.json").unlink()  # So that the task really runs again.
    worker.do_task(0, tasks[0], 1)
    worker.commit(done)
    assert api.verify(tmp_path / "out").id == newer


def test_a_job_on_another_runner_is_followed_by_its_receipts(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_INTERVAL", 0.01)
    (worker, tasks), heard = begun(corpus, tmp_path / "out"), Heard()
    sizes = [load(task, Task).size for task in tasks]
    with watch.watching(worker.job, heard):
        for task in tasks[:2]:
            worker.do_task(0, task, 1)
        wait_for(lambda: any(done > sizes[0] for _, done, _ in heard.of("progress")))
    assert heard.of("progress")[-1] == ("Packing", sizes[0] + sizes[1], sum(sizes))


class WaitsBeforeItsCommit(Reporter):
    def __init__(self):
        self.arrived, self.released = threading.Event(), threading.Event()

    def progress(self, activity, done, total):
        if done == total:
            self.arrived.set()
            assert self.released.wait(60)


@pytest.mark.parametrize(
    ("early", "late", "overwrite", "late_wins"),
    [("[01].jsonl", "*", False, True), ("*", "[01].jsonl", True, True), ("*", "[01].jsonl", False, False)],
)
def test_of_two_jobs_the_later_commit_is_current_if_it_could_have_followed_the_other(
    corpus, tmp_path, early, late, overwrite, late_wins
):
    out, waiting = tmp_path / "out", WaitsBeforeItsCommit()
    job = partial(api.pack, output=out, tokenizer=TOKENIZER, task_size="20kB")
    with ThreadPoolExecutor(1) as pool:
        started_first = pool.submit(job, corpus / late, overwrite=overwrite, reporter=waiting)
        assert waiting.arrived.wait(60)
        committed_first = job(corpus / early)
        waiting.released.set()
    if late_wins:
        assert open_dataset(out).id == started_first.result().id != committed_first.id
    else:
        assert "would drop" in str(started_first.exception())
        assert open_dataset(out).id == committed_first.id
    assert api.verify(out).tokens > 0
    assert api.verify(f"{out}#{committed_first.id}").tokens == committed_first.tokens
