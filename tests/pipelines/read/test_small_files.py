"""Many small files: what each costs, and that each keeps its own account although they share batches."""

import cProfile
import gzip
import json
import pstats
import threading
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from formats import storage
from formats.dataset import Snapshot
from pipelines.encode.text import TextEncoder
from schemas.errors import InputError
from tests.support.files import jsonl, put, stories
from tests.support.jobs import begun
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset


def planned(corpus, output):
    """Plan a pack and load its tools. Give the call that does its tasks, and their number."""
    worker, tasks = begun(corpus, output)
    worker.tools(0)
    return lambda: [worker.do_task(0, task, 1) for task in tasks], len(tasks)


def fill(folder, count):
    for number in range(count):
        put(folder / f"{number:04}.jsonl", ["a"])
    return folder


def test_a_file_costs_no_call_of_the_encoder_no_large_buffer_and_few_calls_in_all(tmp_path, monkeypatch):
    run, tasks = planned(fill(tmp_path / "a/deep/way/down", 1000), tmp_path / "out")
    encoded, encode = [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda self, batch: encoded.append(1) or encode(self, batch))
    with cProfile.Profile() as profile:
        run()
    assert len(encoded) == tasks < 5
    assert pstats.Stats(profile).total_calls < 140 * 1000

    run, _ = planned(fill(tmp_path / "few", 10), tmp_path / "out")
    tracemalloc.start()
    try:
        run()
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_on_a_store_files_are_fetched_and_checked_several_at_a_time(s3, s3_server, tmp_path):
    for number in range(4):
        storage.write(f"{s3}/in/{number}.jsonl", jsonl(["a"]))
    run, tasks = planned(f"{s3}/in", tmp_path)
    all_four = threading.Barrier(4, timeout=10)

    def wait_for_the_others(method, path):
        if not all_four.broken:
            all_four.wait()

    s3_server.fault, s3_server.requests[:] = wait_for_the_others, []
    run()
    assert (tasks, all_four.broken) == (1, False)
    assert [method for method, *_ in s3_server.requests] == ["GET"] * 4 + ["HEAD"] * 4


@pytest.mark.parametrize("changed", [jsonl(["a", "b"]), b'{"text": ', jsonl(["b"])])
def test_a_file_that_changed_since_planning_is_refused(tmp_path, changed):
    run, _ = planned(fill(tmp_path / "in", 3), tmp_path / "out")
    put(tmp_path / "in/0001.jsonl", changed)
    with pytest.raises(InputError, match=r"0001\.jsonl changed while it was read"):
        run()


def test_each_file_keeps_its_lines_counts_and_rejects(tmp_path):
    def pair(target):
        return jsonl([{"input": "q", "target": target}])

    files = {
        "a.jsonl": pair("one") + b"\n" + pair(""),  # The encoder rejects an empty target.
        "b.jsonl": b"",
        "c.jsonl": b"\n\n",
        "d.jsonl.gz": gzip.compress(jsonl([{"input": "", "target": ""}]) + pair("two") + b"{oops\n"),
        "f.jsonl": pair("") + pair("four") + pair("five")[:-1],
    }
    for name, data in files.items():
        put(tmp_path / "in" / name, data)
    pyarrow.parquet.write_table(pyarrow.table({"input": ["q", "q"], "target": [None, "3"]}), tmp_path / "in/e.parquet")
    flags = ("--kind", "pairs", "--input-field", "input", "--target-field", "target")
    pack(tmp_path / "in", tmp_path / "out", *flags).refused("a.jsonl, line 3: its target is empty")

    found = pack(tmp_path / "in", tmp_path / "out", *flags, "--on-error", "skip", "--max-rejected", 0.49).json
    assert (found["tasks"]["run"], found["records"]) == (1, {"read": 10, "kept": 5, "empty": 1, "rejected": 4})
    rejects = map(json.loads, (tmp_path / "out" / found["rejects"]).read_text().splitlines())
    places = [(reject["file"], reject["line"]) for reject in rejects]
    assert places == [("a.jsonl", 3), ("d.jsonl.gz", 3), ("e.parquet", 1), ("f.jsonl", 1)]
    data, sources = open_dataset(tmp_path / "out"), Snapshot.open(tmp_path / "out").sources
    origins = [("a.jsonl", 1), ("d.jsonl.gz", 2), ("e.parquet", 2), ("f.jsonl", 2), ("f.jsonl", 3)]
    assert [data.origin(number) for number in range(5)] == origins
    assert sources.documents.tolist() == [1, 0, 0, 1, 1, 2]
    assert sources.tokens.tolist() == [len(data[0]), 0, 0, len(data[1]), len(data[2]), len(data[3]) + len(data[4])]


def test_texts_of_which_the_tokenizer_makes_nothing_or_unknown_tokens_are_counted(tmp_path):
    for number, texts in enumerate([[" "], ["The hare", " ", "\U0001f600"], ["\U0001f600"]]):
        put(tmp_path / f"in/{number}.jsonl", texts)
    model = {"type": "WordLevel", "vocab": {"<unk>": 0, "The": 1, "hare": 2}, "unk_token": "<unk>"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    words = put(tmp_path / "tokenizer.json", json.dumps(spec).encode())
    together = pack(tmp_path / "in", tmp_path / "together", "--eos", "none", tokenizer=words).json
    apart = pack(tmp_path / "in", tmp_path / "apart", "--eos", "none", "--task-size", 100, tokenizer=words).json
    assert (together["tasks"]["run"], apart["tasks"]["run"]) == (1, 3)
    assert together["records"] == apart["records"] == {"read": 5, "kept": 3, "empty": 2, "rejected": 0}
    assert together["unknown_tokens"] == apart["unknown_tokens"] == 2


def test_small_files_keep_the_releases_ids(tmp_path):
    """The ids are what the release gives. In the import, only the first shard has a mask."""
    for number, text in enumerate(stories(300)):
        put(tmp_path / f"texts/{number:03}.jsonl", [text] * (number % 3))
    packed = pack(tmp_path / "texts", tmp_path / "packed", "--val-fraction", 0.1, "--shard-size", "10kB").json

    put(tmp_path / "ids/a.jsonl", [{"input_ids": [1] * 400, "labels": [-100] * 200 + [1] * 200}])
    put(tmp_path / "ids/b.jsonl", [{"input_ids": [2] * 400}])
    flags = ("--vocab-size", 9, "--eos-id", 0, "--shard-size", 1000, "--json")
    imported = tokenmill("import", tmp_path / "ids", "--output", tmp_path / "imported", *flags).json
    assert (imported["shards"], imported["id"]) == (2, "425be88ed23b7c06e2e66caf0ef95908")
    assert packed["id"] == "bf7f72703ad59f2bea4e9fa99f789148"
