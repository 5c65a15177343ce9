"""The exchange on Beam's workers and under the pool, what reaches each plan, a large job's checks, and counters."""

import json
import random
import tempfile
from collections import Counter

import pytest

import tokenmill
from formats import storage
from pipelines.execute import graph
from pipelines.job import exchange
from pipelines.job.curating import count_lines, deduplicate
from pipelines.job.packing import check
from pipelines.job.worker import Worker
from tests.support import commands
from tests.support.curation import edited, made_up
from tests.support.files import STORIES, flip, jsonl, put
from tests.support.without_beam import pack

BEAMS_WORKERS = ("--", "--direct_num_workers=2", "--direct_running_mode=multi_threading")
FLAGS = ("--dedup", "near", "--max-line-repeats", 40, "--task-size", "20kB", "--min-tokens", 5)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Its copies take several rounds, in blocks of 50."""
    monkeypatch.setattr(deduplicate, "BLOCK_DOCUMENTS", 50)
    monkeypatch.setattr(count_lines, "PARTITION_TOKENS", 10_000)
    chance, texts = random.Random(0), [made_up(seed, 80) for seed in range(10)]
    for seed in range(190):
        texts.append(edited(chance.choice(texts), 0.02, seed))
    return put(tmp_path / "in.jsonl", jsonl([*(f"Menu\n{text}" for text in texts), "a", ""]))


def test_beams_group_by_key_gives_the_pools_dataset_and_resumes_its_work(source, tmp_path, monkeypatch):
    local = pack(source, tmp_path / "local", *FLAGS).json
    assert local["dropped_by"]["near-duplicate"] > 50
    monkeypatch.delattr(exchange, "chunks_for")
    assert commands.pack(source, tmp_path / "beam", *FLAGS, *BEAMS_WORKERS).json == local
    assert list(tokenmill.drops(tmp_path / "beam")) == list(tokenmill.drops(tmp_path / "local"))
    receipts = sorted(tmp_path.glob("local/receipts/*.json"))
    for path in receipts[::3]:
        path.unlink()
    again = commands.pack(source, tmp_path / "local", *FLAGS, *BEAMS_WORKERS).json
    assert (again["id"], again["tasks"]["run"]) == (local["id"], len(receipts[::3]))


def test_a_sender_that_ran_twice_counts_once():
    assert list(exchange.in_order([(7, b"c"), (0, b"aa"), (7, b"c"), (3, b"bbb")])) == [b"aa", b"bbb", b"c"]


@pytest.mark.slow
@pytest.mark.parametrize("beam", [(), BEAMS_WORKERS], ids=["pool", "beam"])
def test_a_store_gets_one_read_for_each_sender_and_no_copy_is_left(source, tmp_path, monkeypatch, s3, s3_server, beam):
    local = pack(source, tmp_path / "local", *FLAGS).json
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert commands.pack(source, f"{s3}/out", *FLAGS, *beam).json == local
    sent = [file for file in storage.walk(f"{s3}/out/jobs") if file.url.endswith("chunks")]
    reads = Counter(path for method, path, _ in s3_server.requests if method == "GET" and path.endswith("chunks"))
    assert len(sent) > 25
    assert [count for path, count in reads.items() if s3.removeprefix("s3://") in path] == [1] * len(sent)
    assert not list(tmp_path.glob("temporary/tokenmill-*"))


def test_a_plan_gets_the_receipts_of_the_stages_that_it_names_and_no_others(source, tmp_path, monkeypatch):
    whole, tasks = {}, Worker._tasks

    def noting(self, stage, earlier):
        earlier = list(earlier)
        whole[self.job.stages[stage]] = {self.job.stages[number] for number, _, receipt in earlier if b"key" in receipt}
        return tasks(self, stage, earlier)

    monkeypatch.setattr(Worker, "_tasks", noting)
    assert commands.pack(source, tmp_path / "out", *FLAGS, *BEAMS_WORKERS).ok
    assert (whole["Compare 1"], whole["Scan"]) == ({"Send keys"}, {"Open"})
    assert whole["Commit"] == {"Open", "Scan", "Rewrite"}


@pytest.mark.parametrize("beam", [(), BEAMS_WORKERS], ids=["pool", "beam"])
def test_records_and_drops_are_beams_counters_too(source, tmp_path, monkeypatch, beam):
    results, run = [], graph._Pipeline.run
    monkeypatch.setattr(graph._Pipeline, "run", lambda pipeline: results.append(run(pipeline)) or results[-1])
    found = commands.pack(source, tmp_path / "out", "--dedup", "near", "--min-tokens", 5, *beam).json
    counters = {
        (each.key.step, each.key.metric.name): each.result for each in results[-1].metrics().query()["counters"]
    }
    assert (counters["Tokenize", "records"], counters["Tokenize", "empty"]) == (202, 1)
    assert (counters["Rewrite", "documents"], counters["Rewrite", "tokens"]) == (found["documents"], found["tokens"])
    assert {reason: counters["Rewrite", f"dropped as {reason}"] for reason in found["dropped_by"]} == found[
        "dropped_by"
    ]
    assert "length" in found["dropped_by"]


@pytest.mark.parametrize("flags", [(), ("--min-tokens", 60, "--shard-size", "16kB")])
def test_the_files_of_many_tasks_are_checked_by_tasks_and_not_by_the_commit(tmp_path, monkeypatch, flags):
    flags = ("--task-size", "30kB", *flags)
    usual = pack(STORIES, tmp_path / "usual", *flags).json
    monkeypatch.setattr(check, "_RECEIPTS_A_TASK", 3)
    commit, plan = Worker.commit, Worker.plan

    def commit_without_shards(self, earlier):
        (tmp_path / "out/shards").rename(tmp_path / "away")
        commit(self, earlier)
        (tmp_path / "away").rename(tmp_path / "out/shards")

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "commit", commit_without_shards)
        assert pack(STORIES, tmp_path / "out", *flags).json == usual
    assert pack(STORIES, tmp_path / "out", *flags).json["tasks"]["run"] == 0

    def damage_before_the_last_check(self, stage, earlier):
        if stage == len(self.stages) - 2:
            flip(tmp_path / "damaged" / next(iter(json.loads(earlier[-1][2])["files"])), 20)
        return plan(self, stage, earlier)

    monkeypatch.setattr(Worker, "plan", damage_before_the_last_check)
    pack(STORIES, tmp_path / "damaged", *flags).refused(tmp_path / "damaged/shards")
    assert not (tmp_path / "damaged/manifest.json").exists()


def test_a_pack_that_cuts_its_shards_anew_bounds_its_tasks_and_keeps_its_id(tmp_path, monkeypatch):
    def packed(name, *flags):
        found = pack(STORIES, tmp_path / name, "--task-size", "20kB", *flags).json
        return found["id"], sum(b"tallies" in path.read_bytes() for path in tmp_path.glob(f"{name}/receipts/*"))

    plain, (curated_id, tasks) = packed("plain"), packed("curated", "--min-tokens", 60)
    monkeypatch.setattr("pipelines.job.packing.plan._MOST_TASKS", 4)
    assert tasks > 16
    assert packed("bounded", "--min-tokens", 60) == (curated_id, 3)
    assert packed("still plain") == plain
