"""Records as users bring them, and the account that is kept of each."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import commands
from tests.support.files import documents_of, expected_ids, jsonl, put, stories
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

BAD = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "a"} {"text": "b"}': "not valid JSON",
    b'{"text": "caf\xe9"}': "not valid UTF-8",
    b'{"text": null}': "null",
    b'{"text": 3}': "a number",
    b'{"other": "a"}': "no field 'text'",
    b'["text"]': "not a JSON object",
    b'{"text": "a", "deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}": "nests too deeply",
}


def rejects_of(url, summary):
    return [json.loads(line) for line in (url / summary["rejects"]).read_text().splitlines()]


def test_oddities_that_real_files_hold(tmp_path):
    lines = [
        b'{"score": NaN, "text": "a", "big": -Infinity}',
        b'{"meta": {"text": 1}, "n": ' + b"9" * 5000 + b', "x": NaN, "text": "b"}',
        b'{"text": "c\\ud800d \\ud83d\\ude00"}',
        b'{"text": "e", "ignored": "\\udc00"}',
        b'{"text": ""}',
    ]
    found = pack(put(tmp_path / "a.jsonl", b"\n".join(lines)), tmp_path / "out").json
    assert documents_of(tmp_path / "out") == expected_ids(["a", "b", "c\ufffdd 😀", "e"])
    assert (found["records"], found["repaired_records"]) == ({"read": 5, "kept": 4, "empty": 1, "rejected": 0}, 1)


@pytest.mark.parametrize(("line", "reason"), BAD.items(), ids=BAD.values())
def test_a_bad_record_stops_the_job_with_file_line_and_reason(tmp_path, line, reason):
    path = put(tmp_path / "a.jsonl", jsonl(stories(20)) + b"\n" + line + b"\n" + jsonl(stories(2)))
    pack(path, tmp_path / "out", "--task-size", "4kB").refused(f"{path}, line 22:", reason, "--on-error skip")
    tokenmill("inspect", tmp_path / "out").refused("never finished")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_skip_leaves_out_those_records_alone_and_lists_them(tmp_path, compress):
    texts = stories(len(BAD))
    put(tmp_path / "in/a.jsonl", texts)
    put(
        tmp_path / "in/b.jsonl",
        compress(b"".join(jsonl([text]) + line + b"\n" for text, line in zip(texts, BAD, strict=True))),
    )
    flags = ("--on-error", "skip", "--task-size", "20kB")
    pack(tmp_path / "in", tmp_path / "out", *flags).refused(
        "8 of 24 records", "ceiling is 1%", "b.jsonl, line 2", "--max-rejected"
    )
    found = pack(tmp_path / "in", tmp_path / "out", *flags, "--max-rejected", 0.4).json
    assert (found["records"], found["tasks"]["run"]) == ({"read": 24, "kept": 16, "empty": 0, "rejected": 8}, 0)
    assert documents_of(tmp_path / "out") == expected_ids(texts) * 2
    listed = rejects_of(tmp_path / "out", found)
    assert [(reject["file"], reject["line"]) for reject in listed] == [("b.jsonl", line) for line in range(2, 17, 2)]
    assert all(reason in reject["reason"] for reject, reason in zip(listed, BAD.values(), strict=True))
    assert found["rejects"] in tokenmill("inspect", tmp_path / "out").ok.out
    pack(tmp_path / "in", tmp_path / "out", *flags[2:]).refused("b.jsonl, line")


def test_parquet_nulls_and_bad_bytes_are_rejects_by_row(tmp_path):
    table = pyarrow.table({"text": [b"a", b"b", None, b"", b"\xff", b"c"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    commands.pack(tmp_path / "a.parquet", tmp_path / "out", "--task-size", 1, "--workers", 1).refused("a.parquet, row ")
    found = pack(
        tmp_path / "a.parquet", tmp_path / "out", "--task-size", 1, "--on-error", "skip", "--max-rejected", 1
    ).json
    assert [reject["line"] for reject in rejects_of(tmp_path / "out", found)] == [3, 5]
    assert open_dataset(tmp_path / "out").origin(2) == ("a.parquet", 6)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_wrong_field_lists_those_found_and_a_dotted_path_reaches_a_nested_one(tmp_path, suffix, on_error):
    records, path = [{"id": 1, "doc": {"story": text, "year": 1}} for text in stories(3)], tmp_path / f"a.{suffix}"
    put(path, records) if suffix == "jsonl" else pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    pack(path, tmp_path / "out", "--on-error", on_error).refused("id, doc.story, doc.year", "--text-field")
    assert pack(path, tmp_path / "out", "--text-field", "doc.story").ok
    assert documents_of(tmp_path / "out") == expected_ids(stories(3))


@pytest.mark.slow
def test_huge_documents_are_packed_whole(tmp_path):
    (unit,), spaceless = expected_ids([" " + stories(1)[0]]), "otterheron" * 500_000
    repeats = 150_000_000 // len(stories(1)[0])
    path = put(tmp_path / "a.jsonl", ["a", spaceless, (" " + stories(1)[0]) * repeats, "b"])
    assert pack(path, tmp_path / "out", "--shard-size", "1MB").json["shards"] == 4
    data = open_dataset(tmp_path / "out")
    assert data[1].tolist() == expected_ids([spaceless])[0]
    assert (data[2][:-1].reshape(repeats, -1) == np.array(unit[:-1], np.uint16)).all()


def test_a_record_over_the_limit_is_refused_without_reading_it_all(tmp_path):
    path = put(tmp_path / "a.jsonl", ["a", "b" * 2000])
    pack(path, tmp_path / "out", "--max-record-size", 1000, "--on-error", "skip").refused("line 2", "--max-record-size")
    endless = gzip.compress(b'{"text": "') + gzip.compress(b"a" * 10_000_000) * 1000
    pack(put(tmp_path / "10GB.jsonl.gz", endless), tmp_path / "out").refused("line 1", "over 268.4 MB")
