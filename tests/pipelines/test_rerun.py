"""Resume, append, refusal and gc."""

import os
import shutil

import pytest

from formats import open_dataset
from pipelines import launch, stages
from pipelines.inputs import find_sources
from pipelines.plan import plan_tasks
from pipelines.prepare import prepare
from schemas.errors import InputError
from schemas.job import Recipe, Source, Task, dump, load
from schemas.pack import PackConfig
from tests.support.commands import pack, tokenmill, wait_for
from tests.support.files import SENTENCEPIECE, TOKENIZER, documents_of, expected_ids, put, stories

SMALL_TASKS = ("--task-size", "20kB")


@pytest.fixture
def corpus(tmp_path):
    for number in range(3):
        put(tmp_path / f"in/{number}.jsonl", stories(120)[number * 40 : number * 40 + 40])
    return tmp_path / "in"


def files_of(folder):
    return {path.relative_to(folder).parts[0] + "/" + path.name for path in folder.rglob("*") if path.is_file()}


def begun(corpus, output):
    """A job that is stored and has run none of its tasks."""
    config = PackConfig(inputs=(str(corpus),), output=str(output), tokenizer=str(TOKENIZER), task_size=20_000)
    job = prepare(config, find_sources(config.inputs, ()).sources, print).job
    return job, [load(line, Task) for line in stages.read_plan(job.output, job.name)]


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
    recipe = Recipe(command="pack", kind="text", task_size=100_000, shard_size=1)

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


def test_a_file_that_changes_under_a_job_is_noticed(corpus, tmp_path):
    job, tasks = begun(corpus, tmp_path / "out")
    put(corpus / "0.jsonl", stories(3))
    with pytest.raises(InputError, match="changed while it was read"):
        stages.do_task(job, tasks[0], 1)


def test_a_task_or_a_commit_that_comes_late_changes_nothing(corpus, tmp_path):
    job, tasks = begun(corpus, tmp_path / "out")
    receipts = [(task.index, dump(stages.do_task(job, task, 1))) for task in tasks]
    stages.finish(job, receipts * 2)
    put(corpus / "9.jsonl", stories(10))
    newer = pack(corpus, tmp_path / "out", *SMALL_TASKS).json["id"]
    stages.do_task(job, tasks[0], 1)
    stages.finish(job, receipts)
    assert open_dataset(tmp_path / "out").id == newer


def test_a_job_on_another_runner_is_followed_by_its_receipts(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_WATCH_INTERVAL", 0.01)
    (job, tasks), heard = begun(corpus, tmp_path / "out"), []
    with launch._watching(job, heard.append):
        for task in tasks[:2]:
            stages.do_task(job, task, 1)
        wait_for(lambda: sum(heard) > tasks[0].size)
    assert sum(heard) == tasks[0].size + tasks[1].size


def test_gc_leaves_what_a_fresh_pack_has_and_shows_first(corpus, tmp_path):
    out = tmp_path / "out"
    first = pack(corpus, out, *SMALL_TASKS).json["id"]
    second = pack(corpus, out, *SMALL_TASKS, "--lowercase", "--overwrite").json["id"]
    put(out / "notes.txt", b"mine")
    os.utime(put(out / "shards/.partial-0", b"left by a kill"), (0, 0))
    third = pack(corpus / "0.jsonl", out, *SMALL_TASKS, "--overwrite").json["id"]
    before = files_of(out)
    assert f"{first}.json" in tokenmill("gc", out, "--keep", 2, "--dry-run").ok.out
    assert files_of(out) == before
    assert tokenmill("gc", out).ok
    assert before - files_of(out) == {"shards/.partial-0"}
    assert tokenmill("gc", out, "--keep", 2).ok
    assert [tokenmill("verify", f"{out}#{version}").code for version in (first, second, third)] == [1, 0, 0]
    assert tokenmill("gc", out, "--keep", 1).ok
    assert pack(corpus / "0.jsonl", tmp_path / "fresh", *SMALL_TASKS).ok
    assert files_of(out) == files_of(tmp_path / "fresh") | {"notes.txt/notes.txt"}
    tokenmill("gc", corpus).refused("not a dataset")


def test_gc_spares_a_job_in_progress_until_its_grace_is_over(corpus, tmp_path):
    out = tmp_path / "out"
    assert pack(corpus, out, *SMALL_TASKS).ok
    committed = files_of(out)
    put(corpus / "9.jsonl", stories(100))
    job, tasks = begun(corpus, out)
    stages.do_task(job, tasks[-1], 1)
    put(out / "shards" / f"{'1' * 32}.tok", b"written, with its receipt still to come")
    during = files_of(out)
    assert "jobs spared: 1" in tokenmill("gc", out, "--keep", 1).ok.out
    assert files_of(out) == during
    assert tokenmill("gc", out, "--grace", 0).ok
    assert files_of(out) == committed
