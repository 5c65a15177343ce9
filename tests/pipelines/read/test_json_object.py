"""One JSON object that holds the records. The tables are spelled as pandas' `to_json` does."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import cut_records, read_piece
from schemas.errors import InputError
from tests.support.files import TOKENIZER, documents_of, expected_ids, jsonl, put, stories
from tests.support.readers import TextField, WholeRecord, all_values, read, read_with_rejects
from tests.support.without_beam import pack

TEXTS = [*stories(12), 'a "}, {" b\\', "😀 你好\r\n"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def by_columns(records, index=str):
    return {name: {index(number): record[name] for number, record in enumerate(records)} for name in records[0]}


def layouts(records):
    names = list(records[0])
    return {
        "wrapped": {"version": 1, "tags": ["a"], "authors": [{"name": "b"}], "data": records, "count": 2},
        "any key": {"рассказы": records},
        "nested": {"status": "ok", "response": {"total": 2, "docs": records}},
        "columns": by_columns(records),
        "named index": by_columns(records, "row {}".format),
        "index": dict(enumerate(records)),
        "split": {"data": [list(record.values()) for record in records], "columns": names, "index": [0]},
        "table": {"schema": {"fields": [{"name": name} for name in names], "primaryKey": ["id"]}, "data": records},
    }


LAYOUTS = layouts(RECORDS) | {
    "keyed": {"data": {f"id {number}": record for number, record in enumerate(RECORDS)}},
    "lists": {"id": list(range(len(TEXTS))), "text": TEXTS},
}


class Everything(WholeRecord):
    further_paths = None


def saved(folder, value, name="a.json", **options):
    return put(folder / name, json.dumps(value, **options).encode())


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_same(tmp_path, layout, indent):
    data = json.dumps(LAYOUTS[layout], indent=indent, ensure_ascii=False)
    for task_size in (300, 10**9):
        assert read(put(tmp_path / "a.json", f"{data}\n".encode()), task_size) == list(enumerate(TEXTS, 1))
    assert all_values(put(tmp_path / "a.json.gz", gzip.compress(data.encode("utf-16")))) == TEXTS
    assert all_values(put(tmp_path / "b.json", data.replace("\n", "\r\n").encode("utf-8-sig"))) == TEXTS


@given(
    st.lists(st.text() | st.none() | st.integers() | st.lists(st.booleans()), min_size=2),
    st.sampled_from(list(layouts(RECORDS))),
    st.integers(1, 60),
    st.sampled_from([None, 1]),
)
def test_any_cells_in_any_window_come_back(tmp_path_factory, values, layout, window, indent):
    records = [{"text": "a", "value": value} for value in values]
    path = saved(tmp_path_factory.mktemp("any"), layouts(records)[layout], indent=indent)
    assert [value for _, value in read(path, batch_bytes=window, parser=Everything("text"))] == records


@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"text": "a", "tags": [{"name": "b"}]}, "text"),
        ({"page": {"body": "a"}, "meta": {"body": "b"}}, "page.body"),
        ({"messages": [{"role": "user", "content": "a", "messages": 1}]}, "messages"),
        ({"prompt": {"role": "user", "content": "a"}, "completion": {"role": "assistant", "content": "b"}}, "prompt"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "input_ids"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_lone_record_stays_one(tmp_path, record, path, indent):
    assert all_values(saved(tmp_path, record, indent=indent), parser=Everything(path)) == [record]


def test_records_on_long_lines_of_their_own_under_a_key(tmp_path):
    texts = ["a" * 9000, "b" * 9000, "c"]
    data = b'{"data": [' + jsonl(texts).strip().replace(b"\n", b",\n") + b"]}"
    assert read(put(tmp_path / "a.json", data), task_size=5000) == list(enumerate(texts, 1))


def test_jsonl_with_long_lines_that_hold_lists_stays_jsonl(tmp_path):
    records = [{"data": [{"text": "b" * 1000}] * 1100, "text": text} for text in "aa"]
    for name in ("a.json", "a.jsonl"):
        assert read(put(tmp_path / name, jsonl(records)), 10**6, max_record=1 << 22) == [(1, "a"), (2, "a")]
    assert all_values(put(tmp_path / "last.jsonl", [{"text": "a", "data": [{"text": "b"}]}])) == ["a"]


@pytest.mark.parametrize("first", [b"{", b'{"text": "cut', b'{"text":', b'{"data": [{"text": "a"},'])
def test_jsonl_with_a_broken_first_line_stays_jsonl(tmp_path, first):
    found, rejects = read_with_rejects(put(tmp_path / "a.jsonl", first + b"\n" + jsonl("ab")))
    assert (found, [line for line, _ in rejects]) == ([(2, "a"), (3, "b")], [1])


def test_a_key_serves_for_each_line_and_leaves_other_files_alone(tmp_path):
    put(tmp_path / "pages.jsonl", [{"page": 1, "a.b": {"c": [{"text": text}]}} for text in "ab"])
    put(tmp_path / "plain.jsonl", ["c", "d"])
    assert all_values(tmp_path, records_key="a.b.c", task_size=10) == list("abcd")
    with pytest.raises(InputError, match="line 2: it has no records under the key 'data'"):
        all_values(put(tmp_path / "odd.jsonl", [{"data": []}, {"error": 429}]), records_key="data")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", ["wrapped", "columns", "index", "split"])
def test_a_cut_object_is_an_error_and_not_one_bad_line(tmp_path, layout, indent):
    data = json.dumps(LAYOUTS[layout], indent=indent).encode()
    for length in (len(data) // 2, len(data) - 1):
        with pytest.raises(InputError, match="cut short"):
            read_with_rejects(put(tmp_path / "a.json", data[:length]))


@pytest.mark.parametrize("layout", ["wrapped", "columns", "split"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_bad_record_is_placed_with_the_fields_of_its_own(tmp_path, layout, indent):
    with pytest.raises(InputError, match=r"a\.json, item 2: its field 'text' is null"):
        all_values(saved(tmp_path, layouts([{"text": "a"}, {"text": None}])[layout], indent=indent))
    with pytest.raises(InputError, match="fields found: id, body; choose one with --text-field"):
        all_values(saved(tmp_path, layouts([{"id": 1, "body": "a"}] * 2)[layout], indent=indent))


def test_a_reader_of_all_fields_loses_no_part_of_a_lone_item(tmp_path):
    item = {"question": "Why?", "choices": [{"text": "Because it is so, and for no other reason at all."}]}
    assert all_values(saved(tmp_path, item, indent=2), parser=Everything()) == [item]
    assert all_values(saved(tmp_path, {"name": "b", "examples": [item] * 2}), parser=Everything()) == [item] * 2


@pytest.mark.parametrize("layout", ["wrapped", "columns", "index"])
def test_memory_does_not_grow_with_the_file(tmp_path, layout):
    path = saved(tmp_path, layouts([{"text": "a" * 4000}] * 5000)[layout])
    piece = cut_records(find_sources([str(path)], []).sources[0], 1 << 20)[0]
    tracemalloc.start()
    try:
        count = sum(len(batch.values) for batch in read_piece(piece, TextField(), 1 << 20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 5000
    assert peak < 6_000_000


@pytest.mark.parametrize("layout", ["wrapped", "columns"])
def test_a_large_file_on_one_line_is_packed_and_projected(tmp_path, layout):
    path = saved(tmp_path, layouts([{"id": number, "text": "word " * 200} for number in range(5000)])[layout])
    checked = tokenmill.check(path, tokenizer=TOKENIZER)
    assert checked.fields == ["id", "text"]
    assert checked.projected.documents == pytest.approx(5000, rel=0.1)
    assert pack(path, tmp_path / "out", "--task-size", "2MB", "--where", "id < 2").ok
    assert documents_of(tmp_path / "out") == expected_ids(["word " * 200] * 2)
