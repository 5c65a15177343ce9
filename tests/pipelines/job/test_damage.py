"""Damage to what a pack stores never makes a wrong dataset, and never costs more than what was damaged."""

import json
import re
import shutil
import subprocess

import pytest

from formats.dataset.layout import Layout
from formats.hashes import with_checksum
from pipelines import api
from pipelines.job.state import read_job, read_plan, read_receipt
from schemas.errors import DamagedError, DatasetError
from schemas.job import Receipt, Task
from schemas.stored import load
from tests.support.commands import tokenmill
from tests.support.files import ROOT, flip, jsonl, put, stories
from tests.support.jobs import begun
from tests.support.without_beam import pack

SKIPPING = {"on_error": "skip", "max_rejected": 0.5}
FLAGS = ("--task-size", "20000", "--on-error", "skip", "--max-rejected", 0.5)


@pytest.fixture
def source(tmp_path):
    """One task, with an empty record and a rejected one."""
    put(tmp_path / "in/a.jsonl", jsonl(["one", "", "two words"]) + b"{bad\n" + jsonl(stories(1)))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def with_a_digit_changed(text):
    """Yield the text with each of its numbers one more and one less, and with a digit of each hash changed."""
    for match in re.finditer(r'(?<=[:,\[])\d+|(?<!"job":")(?<=["/])[0-9a-f]{32}', text):
        is_hash = len(match[0]) == 32
        others = [f"{int(match[0], 16) ^ 1:032x}"] if is_hash else [int(match[0]) + 1, int(match[0]) - 1]
        yield from (f"{text[: match.start()]}{other}{text[match.end() :]}" for other in others)


def test_a_task_whose_receipt_has_a_changed_digit_is_done_again(source, out):
    worker, (task,) = begun(source, out, **SKIPPING)
    _, _, right = worker.do_task(0, task, 1)
    (path,) = out.glob("receipts/*.json")
    whole = json.dumps(json.loads(path.read_text()), separators=(",", ":"))
    path.write_text(whole)
    worker.do_task(0, task, 1)
    assert path.read_text() == whole
    changed = list(with_a_digit_changed(whole))
    assert len(changed) > 30
    for text in changed:
        path.write_text(text)
        assert worker.do_task(0, task, 1)[2] == right, text
        assert path.read_text() != text


def test_a_task_whose_list_of_rejects_is_damaged_is_done_again(source, out):
    worker, (task,) = begun(source, out, **SKIPPING)
    worker.do_task(0, task, 1)
    (receipt,), (rejects,) = out.glob("receipts/*.json"), out.glob("receipts/*.rejects")
    whole_receipt, whole = receipt.read_text(), rejects.read_text()
    for text in [*with_a_digit_changed(whole[:5] + '""]'), "", whole * 2, whole[:-5]]:
        receipt.write_text(whole_receipt)
        rejects.write_text(text)
        worker.do_task(0, task, 1)
        assert rejects.read_text() == whole, text


def test_a_commit_holds_what_it_names_against_the_shards(corpus, out):
    worker, tasks = begun(corpus, out)
    first, *others = [worker.do_task(0, task, 1) for task in tasks]
    receipt = json.loads(first[2])
    receipt["shards"][0]["tokens"] += 1
    with pytest.raises(DatasetError, match="nothing was committed"):
        worker.commit([(0, 0, json.dumps(receipt).encode()), *others])
    receipt["tallies"][0]["tokens"] += 1
    with pytest.raises(DamagedError, match=f"{receipt['shards'][0]['hash']}.*differs from its task's receipt"):
        worker.commit([(0, 0, json.dumps(receipt).encode()), *others])
    flip(shard := min(out.glob("shards/*")), 20)
    with pytest.raises(DamagedError, match=shard.name):
        worker.commit([first, *others])
    assert not (out / "manifest.json").exists()


def test_a_job_or_a_plan_with_a_changed_digit_is_named(source, out):
    worker, (task,) = begun(source, out)
    readers = {"json": lambda: read_job(Layout(str(out)), worker.job.name), "tasks": lambda: read_plan(worker.job, 0)}
    for suffix, read in readers.items():
        path = out / f"jobs/{worker.job.name}.{suffix}"
        for text in with_a_digit_changed(path.read_text()):
            path.write_text(text)
            with pytest.raises(DatasetError, match=f"{path.name}.*(fails its checksum|damaged)"):
                read()
    path.write_text("")
    with pytest.raises(DamagedError, match="cut short"):
        read_plan(worker.job, 0, 0, len(task))


@pytest.mark.parametrize("outside", ["../x", "/x", "shards/../../x"])
def test_a_path_in_a_job_or_a_receipt_cannot_lead_outside(source, out, outside):
    def rewrite(path, **changes):
        document = json.loads(path.read_text()) | changes
        del document["checksum"]
        path.write_text(json.dumps(with_checksum(document)))

    worker, (task,) = begun(source, out, **SKIPPING)
    worker.do_task(0, task, 1)
    layout, key = Layout(str(out)), load(task, Task).key
    rewrite(out / f"receipts/{key}.json", files={outside: None})
    assert read_receipt(layout, key, Receipt) is None
    rewrite(out / f"jobs/{worker.job.name}.json", files=[outside])
    with pytest.raises(DamagedError, match="files"):
        read_job(layout, worker.job.name)
    with pytest.raises(ValueError, match="key"):
        load(task.replace(key.encode(), outside.encode()), Task)


def flip_the_middle(path):
    flip(path, path.stat().st_size // 2)


def delete(path):
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_the_middle, delete])
def test_damage_to_any_file_of_a_dataset_with_an_unfinished_append(source, out, tmp_path, damage):
    """gc removes nothing, and a pack reaches the unbroken id, at once or by the remedy that is named."""
    assert pack(source, out, *FLAGS).ok
    put(source / "b.jsonl", stories(30))
    unbroken = pack(source, tmp_path / "unbroken", *FLAGS).json["id"]
    worker, tasks = begun(source, out, **SKIPPING)
    worker.do_task(0, tasks[-1], 1)
    whole = contents(out)
    assert len({path.relative_to(out).parts[0] for path in whole}) == 8
    for victim in sorted(whole):
        shutil.rmtree(out)
        for path, data in whole.items():
            put(path, data)
        damage(victim)
        damaged = contents(out)
        collected = tokenmill("gc", out, "--keep", 1)
        if collected.code or victim.parent.name == "jobs":
            assert victim.stem in collected.err
        assert damaged.keys() - contents(out).keys() <= leftovers_of(victim), victim
        packed = pack(source, out, *FLAGS)
        if packed.code:
            packed.refused(victim, "--overwrite")
            packed = pack(source, out, *FLAGS, "--overwrite")
        if victim.suffix == ".tok" and (verified := tokenmill("verify", out)).code:  # A pack reads only its header.
            verified.refused(victim, "delete it")
            victim.unlink()
            packed = pack(source, out, *FLAGS)
        assert packed.json["id"] == api.verify(out).id == unbroken
        assert packed.json["tasks"]["run"] <= (victim.parent.name in ("shards", "receipts")), victim


def leftovers_of(victim):
    """List what is of no use once a file is damaged: a task's receipt and its rejects go together."""
    return {victim.with_suffix(".json"), victim.with_suffix(".rejects")} if victim.parent.name == "receipts" else set()


@pytest.mark.parametrize("damage", [flip_the_middle, delete])
def test_the_commands_that_a_damaged_manifest_names_mend_it(source, tmp_path, damage):
    out = tmp_path / "my data"
    assert pack(source, out, *FLAGS).ok
    put(source / "b.jsonl", ["more"])
    newest = pack(source, out, *FLAGS).json["id"]
    damage(out / "manifest.json")
    advice = tokenmill("inspect", out).refused("manifest.json", "tokenmill pack").err
    subprocess.run(re.search("`(cp .*?)`", advice)[1], shell=True, check=True)
    assert api.verify(out).id == newest
    damage(out / "manifest.json")
    assert pack(source, out, *FLAGS, *re.findall("--overwrite", advice)).json["id"] == api.verify(out).id == newest


def test_gc_stops_at_a_released_manifest_that_names_the_wrong_table(tmp_path):
    out = shutil.copytree(ROOT / "tests/golden/dataset", tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["provenance"]["locations"] = "0" * 32
    (out / "manifest.json").write_text(json.dumps(manifest))
    before = contents(out)
    tokenmill("gc", out).refused("0" * 32, "--overwrite")
    assert contents(out) == before
