import json
import os
import time
from datetime import UTC, datetime

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from formats.hashes import with_checksum
from pipelines import api
from pipelines.curate.curators import CurateConfig, PackConfig
from pipelines.job.prepare import prepare_curate, prepare_pack
from pipelines.job.state import collect, read_plan
from pipelines.job.worker import Worker
from pipelines.read.inputs import find_sources
from pipelines.tools import garbage
from tests.support.commands import pack, tokenmill
from tests.support.files import TOKENIZER, put, stories
from tests.support.jobs import begun, files_of

SMALL_TASKS = ("--task-size", "20kB")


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
    worker, tasks = begun(corpus, out)
    worker.do_task(0, tasks[-1], 1)
    put(out / "shards" / f"{'1' * 32}.tok", b"written, with its receipt still to come")
    during = files_of(out)
    assert "jobs spared: 1" in tokenmill("gc", out, "--keep", 1).ok.out
    assert files_of(out) == during
    assert tokenmill("gc", out, "--grace", 0).ok
    assert files_of(out) == committed


def steps_of(planned):
    """Run a job in this thread. It pauses after each plan and each task, and last gives its receipt."""
    worker, done = Worker.start(planned)[0], []
    for stage in range(len(worker.stages) - 1):
        if stage:
            worker.plan(stage, done)
        yield
        for task in read_plan(worker.job, stage):
            done.append(worker.do_task(stage, task, 1))
            yield
    worker.commit(done)
    yield collect(worker.job)


@pytest.mark.parametrize("lead", [0, 1, 3, 6])
@pytest.mark.parametrize("in_place", [False, True])
def test_gc_spares_a_running_job_although_an_equal_one_has_finished(corpus, tmp_path, lead, in_place):
    """The slow job takes `lead` steps before the other runs, and gc then follows each of its steps."""
    out = tmp_path / "out"
    if in_place:
        url = f"{out}#{pack(corpus, out, *SMALL_TASKS).json['id']}"

    def plan():
        if in_place:
            return prepare_curate(CurateConfig(url=url, output=str(out), sample=0.5, overwrite=True), url, print)
        inputs = (str(corpus),)
        config = PackConfig(inputs=inputs, output=str(out), tokenizer=str(TOKENIZER), task_size=20_000, sample=0.5)
        return prepare_pack(config, find_sources(inputs, ()).sources, print)

    slow = steps_of(plan())
    for _ in range(lead):
        next(slow)
    *_, quick = steps_of(plan())
    keep = 2 if in_place and not lead else 1  # A version that was replaced before the job began is the user's to keep.
    for receipt in slow:
        if receipt is None:
            before = files_of(out)
            assert api.gc(out, keep=keep).jobs_spared == 1
            assert files_of(out) == before
    assert receipt.id == quick.id == api.verify(out).id
    assert api.gc(out, keep=1).files
    assert list(out.glob("jobs/*")) == []


def test_gc_spares_a_new_copy_of_a_retired_versions_shard(corpus, tmp_path):
    out = tmp_path / "out"
    assert pack(corpus / "1.jsonl", out).ok
    (shard,) = out.glob("shards/*")
    assert pack(corpus / "0.jsonl", out, "--overwrite").ok
    for path in out.rglob("*"):
        os.utime(path, (path.stat().st_mtime - 60,) * 2)
    begun(corpus, out, overwrite=True)
    assert str(shard) in api.gc(out, keep=1, dry_run=True).files
    shard.touch()  # As a task does that has yet to write its receipt.
    assert len(api.gc(out, keep=1).retired) == 1
    assert shard.exists()


def test_gc_stops_at_a_job_of_a_later_release(corpus, tmp_path):
    begun(corpus, tmp_path / "out")
    (job,) = tmp_path.glob("out/jobs/*.json")
    later = {key: value for key, value in json.loads(job.read_text()).items() if key != "checksum"} | {"version": 99}
    job.write_text(json.dumps(with_checksum(later)))
    tokenmill("gc", tmp_path / "out").refused("version 99", "reads 3", "Upgrade")


def test_on_a_terminal_gc_asks_and_then_removes_only_what_it_showed(corpus, tmp_path, monkeypatch):
    out = tmp_path / "out"
    assert pack(corpus, out).ok
    shown, later = put(out / f"shards/{'1' * 32}.tok", b"orphan"), out / f"shards/{'2' * 32}.tok"
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("click.confirm", lambda *arguments, **options: shown.exists() and put(later, b"new"))
    assert "Removed 1 file." in tokenmill("gc", out).ok.out
    assert (shown.exists(), later.exists()) == (False, True)


class TimeOnRequest(LocalFileSystem):
    """A store whose listings have no time under any key that Tokenmill knows. `modified` gives it."""

    protocol = "on-request"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix(f"{cls.protocol}://")

    def info(self, path, **options):
        details = super().info(path, **options)
        return {key: details[key] for key in ("name", "size", "type")}

    def modified(self, path):
        return datetime.fromtimestamp(os.path.getmtime(self._strip_protocol(path)), UTC)


class LikeAzure(TimeOnRequest):
    protocol = "like-azure"

    def info(self, path, **options):
        details = super().info(path, **options)
        return details | {"last_modified": self.modified(details["name"])}


class Timeless(TimeOnRequest):
    protocol = "timeless"

    def modified(self, path):
        raise NotImplementedError


@pytest.mark.parametrize("store", [LikeAzure, TimeOnRequest, Timeless])
def test_gc_learns_a_jobs_age_from_any_store_and_keeps_a_job_of_unknown_age(corpus, tmp_path, store):
    fsspec.register_implementation(store.protocol, store)
    out = tmp_path / "out"
    worker, tasks = begun(corpus, out)
    worker.do_task(0, tasks[0], 1)
    during = files_of(out)
    api.gc(f"{store.protocol}://{out}")
    assert files_of(out) == during
    for path in out.rglob("*"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    api.gc(f"{store.protocol}://{out}")
    assert files_of(out) == (during if store is Timeless else set())


def test_gc_spares_a_job_that_commits_while_it_looks(corpus, tmp_path, monkeypatch):
    out = tmp_path / "out"
    worker, tasks = begun(corpus, out)
    done = [worker.do_task(0, task, 1) for task in tasks]
    read_versions = garbage._versions

    def read_versions_and_be_overtaken(listing):
        versions = read_versions(listing)
        worker.commit(done)
        collect(worker.job)
        return versions

    monkeypatch.setattr(garbage, "_versions", read_versions_and_be_overtaken)
    api.gc(out)
    assert api.verify(out).documents == 120


def test_gc_spares_a_commit_that_is_between_its_last_two_writes(corpus, tmp_path):
    out = tmp_path / "out"
    assert pack(corpus / "0.jsonl", out, *SMALL_TASKS).ok
    earlier = (out / "manifest.json").read_bytes()
    assert pack(corpus, out, *SMALL_TASKS).ok
    later = (out / "manifest.json").read_bytes()
    put(out / "manifest.json", earlier)
    api.gc(out, keep=1)
    put(out / "manifest.json", later)
    assert api.verify(out).documents == 120
