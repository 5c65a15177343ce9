import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.read.inputs import find_sources
from pipelines.read.pieces import cut_records, read_piece
from schemas.errors import InputError
from tests.support.files import TOKENIZER, documents_of, expected_ids, put, stories
from tests.support.readers import TextField, WholeRecord, read, read_with_rejects, values_in
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

TEXTS = [*stories(3), 'a "], [" b\\', "😀 你好\r\n"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = json.dumps(RECORDS, indent=2, ensure_ascii=False).encode()
SAME = {
    "indented.json": CLEAN,
    "one-line.json": json.dumps(RECORDS).encode(),
    "windows.json": b"\xef\xbb\xbf\r\n" + CLEAN.replace(b"\n", b"\r\n") + b"\r\n",
    "last-comma.json": CLEAN[:-1] + b",]",
    "misnamed.jsonl": CLEAN,
    "misnamed.txt": CLEAN,
    "compressed.json.gz": gzip.compress(CLEAN),
    "nan.json": CLEAN.replace(b'"id": 0', b'"id": NaN'),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("task_size", [300, 10**9])
@pytest.mark.parametrize("name", SAME)
def test_same(tmp_path, name, task_size):
    assert read(put(tmp_path / name, SAME[name]), task_size) == list(enumerate(TEXTS, 1))


@given(st.lists(VALUES), st.integers(1, 60), st.sampled_from([None, 1]), st.booleans())
def test_any_array_in_any_window_gives_what_json_does(tmp_path_factory, values, window, indent, escapes):
    records = [{"value": value} for value in values]
    data = json.dumps(records, indent=indent, ensure_ascii=escapes).encode()
    path = put(tmp_path_factory.mktemp("any") / "a.json", data)
    assert values_in(path, batch_bytes=window, parser=WholeRecord("value")) == records


@pytest.mark.parametrize("window", [1, 7, 4096])
def test_a_bad_item_is_one_reject(tmp_path, window):
    data = b'[{"text": "a"}, 12345.5e3, "b", {"body": 1}, {"text": "\xff"}, {"text": "\n"}, {"text": "z"}]'
    found, rejects = read_with_rejects(put(tmp_path / "a.json", data), batch_bytes=window)
    assert found == [(1, "a"), (7, "z")]
    causes = ["a number", "it is text", "fields found: body", "not valid UTF-8", "control character"]
    assert [(line, cause in reason) for (line, reason), cause in zip(rejects, causes, strict=True)] == [
        (line, True) for line in range(2, 7)
    ]


def test_an_array_cut_anywhere_is_never_a_shorter_one(tmp_path):
    data = json.dumps([{"text": "é\\", "n": [1.5, True]}] * 2).encode()
    for length in range(2, len(data)):
        with pytest.raises(InputError, match="cut short"):
            read(put(tmp_path / "cut.json", data[:length]), batch_bytes=5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.replace(b'"id": 1,', b'"id": 1'), "item 2, in line 8: it is not valid JSON"),
        (CLEAN.replace(b"},", b"}", 1), "item 1, in line 6: it is not valid JSON"),
        (CLEAN + b"\n" + CLEAN, "line 23: more follows"),
        (b'[{"a": ' + b"[" * 5000 + b"]" * 5000 + b"}]", "nests too deeply"),
        (b'[{"text": "a"}, {"text": "' + b"a" * 90_000, "item 2: the record is over"),
    ],
    ids=range(5),
)
def test_what_cannot_be_skipped_is_placed(tmp_path, data, cause):
    flags = ("--on-error", "skip", "--max-record-size", 20_000)
    pack(put(tmp_path / "a.json", data), tmp_path / "out", *flags).refused("a.json", cause)


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = put(tmp_path / "a.json", json.dumps([{"text": "a" * 2000}] * 10_000).encode())
    (piece,) = cut_records(find_sources([str(path)], []).sources[0], 1 << 20)
    tracemalloc.start()
    try:
        count = sum(len(batch.values) for batch in read_piece(piece, TextField(), 1 << 30))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 10_000
    assert peak < 5_000_000


def test_an_array_packs_with_origins_and_is_checked(tmp_path):
    path = put(tmp_path / "in/a.json", CLEAN)
    assert pack(path.parent, tmp_path / "out").ok
    assert documents_of(tmp_path / "out") == expected_ids(TEXTS)
    assert open_dataset(tmp_path / "out").origin(3) == ("a.json", 4)
    assert tokenmill("check", path, "--tokenizer", TOKENIZER, "--json").json["fields"] == ["id", "text"]
