"""Datasets on the Hub, which get commits and may be private."""

import pytest

import tokenmill
from formats import storage
from formats.dataset import Snapshot
from schemas.reporter import Reporter
from tests.support.commands import pack
from tests.support.files import TOKENIZER, documents_of, expected_ids, put, stories
from tests.support.peer_files import DOCUMENTS, megatron

REPOSITORY = "hf://datasets/org/name"


class BeforeTheTasks(Reporter):
    def __init__(self, act):
        self._act = act

    def progress(self, activity, done, total):
        if not done:
            self._act()


@pytest.mark.parametrize("source", [REPOSITORY, f"{REPOSITORY}@main/data", f"{REPOSITORY}/*/*.jsonl"])
def test_a_job_reads_the_commit_that_planning_saw_and_a_rerun_the_next(hub_here, tmp_path, source):
    texts, options = stories(30), {"output": tmp_path / "out", "tokenizer": TOKENIZER, "task_size": "8kB"}
    put(hub_here.folder / "data/a.jsonl", texts[:10])
    put(hub_here.folder / "data/b.jsonl", texts[10:20])
    planned = hub_here.head()
    commits = BeforeTheTasks(lambda: put(hub_here.folder / "data/b.jsonl", texts[20:]))

    def recorded():
        return list(Snapshot.open(tmp_path / "out").manifest.provenance.commits.values())

    tokenmill.pack(source, reporter=commits, **options)
    assert documents_of(tmp_path / "out") == expected_ids(texts[:20])
    assert recorded() == [planned] != [hub_here.head()]
    assert tokenmill.pack(source, **options).tasks.reused > 0
    assert documents_of(tmp_path / "out") == expected_ids(texts[:10] + texts[20:])
    assert recorded() == [hub_here.head()]


def test_an_import_reads_tokens_and_index_from_one_commit(hub_here, tmp_path):
    def commit(documents):
        for name, data in megatron(documents).items():
            put(hub_here.folder / name, data)

    commit(DOCUMENTS)
    commits = BeforeTheTasks(lambda: commit(DOCUMENTS[::-1]))
    tokenmill.import_(REPOSITORY, output=tmp_path / "out", vocab_size=200, eos_id=0, reporter=commits)
    assert documents_of(tmp_path / "out") == DOCUMENTS


@pytest.mark.parametrize(("code", "refused_calls"), [("RepoNotFound", "/"), ("GatedRepo", "/resolve/")])
def test_a_private_or_gated_dataset_asks_for_a_token(hub_here, tmp_path, code, refused_calls):
    put(hub_here.folder / "a.jsonl", stories(3))
    hub_here.fault = lambda method, path: (401, {"X-Error-Code": code}) if refused_calls in path else None
    pack(f"{REPOSITORY}/a.jsonl", tmp_path / "out").refused("org/name", "HF_TOKEN")


def test_locations_on_the_hub_that_cannot_be_read(hub_here, tmp_path):
    put(hub_here.folder / "a.jsonl", stories(3))
    pack(f"{REPOSITORY}@v9/a.jsonl", tmp_path / "out").refused("@v9", "no such revision")
    pack(f"{REPOSITORY}/b.jsonl", tmp_path / "out").refused("No file matches", "b.jsonl")
    pack("hf://datasets/org", tmp_path / "out").refused("OWNER/NAME")


def test_an_entry_in_netrc_does_not_displace_the_token(hub_here, tmp_path, monkeypatch):
    put(hub_here.folder / "a.jsonl", stories(3))
    monkeypatch.setenv("NETRC", str(put(tmp_path / "netrc", b"machine 127.0.0.1 login someone password other\n")))
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert storage.stat(f"{REPOSITORY}/a.jsonl").size == len(storage.read(f"{REPOSITORY}/a.jsonl"))
    sent = {headers["Authorization"] for _, path, headers in hub_here.requests if "org/name" in path}
    assert sent == {"Bearer hf_made_up"}
