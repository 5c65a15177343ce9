"""Arrow's two layouts, and what Arrow and Parquet add to a record that was JSON."""

import gzip
import io
import json
import random

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from schemas.errors import InputError
from tests.support import commands
from tests.support.files import TOKENIZER, documents_of, expected_ids, put, stories
from tests.support.readers import WholeRecord, read, read_with_rejects, values_in
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

TEXTS = [*stories(4), "😀 你好\r\n"]


def saved(rows, new=pyarrow.ipc.new_stream, **options):
    file = io.BytesIO()
    with new(file, rows.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows, max_chunksize=2)
    return file.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(rows, file)
    return file.getvalue()


def table(texts=TEXTS, text_type=None):
    return pyarrow.table({"id": range(len(texts)), "text": pyarrow.array(texts, text_type)})


SAME = {
    "stream.arrow": saved(table()),
    "file.feather": saved(table(), pyarrow.ipc.new_file, compression="lz4"),
    "misnamed.jsonl": saved(table(), compression="zstd"),
    "stream.arrow.gz": gzip.compress(saved(table())),
    "file.arrow.gz": gzip.compress(saved(table(), pyarrow.ipc.new_file)),
    "joined.arrow": saved(table(TEXTS[:3])) + saved(table(TEXTS[3:])),
    "view.arrow": saved(table(text_type=pyarrow.string_view())),
    "binary.arrow": saved(table(text_type=pyarrow.binary())),
    "dictionary.arrow": saved(table(text_type=pyarrow.dictionary(pyarrow.int8(), pyarrow.string()))),
}


@pytest.mark.parametrize("task_size", [300, 10**9])
@pytest.mark.parametrize("name", SAME)
def test_same(tmp_path, name, task_size):
    assert read(put(tmp_path / name, SAME[name]), task_size, batch_bytes=100) == list(enumerate(TEXTS, 1))


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_file_cut_anywhere_is_never_a_shorter_one(tmp_path, new):
    data = saved(table(list("abcde")), new)
    for length in range(8, len(data), 4):
        with pytest.raises(InputError, match=r"cut\.arrow, an Arrow file, is cut short"):
            read(put(tmp_path / "cut.arrow", data[:length]))


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_damage_gives_an_error_of_ours_or_rows(tmp_path, new):
    rng, clean, refused = random.Random(0), saved(table(list("abcde")), new), 0
    for _ in range(300):
        data = bytearray(clean)
        data[rng.randrange(8, len(data))] = rng.randrange(256)
        try:
            read_with_rejects(put(tmp_path / "a.arrow", bytes(data)))
        except InputError:
            refused += 1
    assert refused > 50


def test_rejects_and_an_oversize_row_are_placed(tmp_path):
    pack(put(tmp_path / "a.arrow", saved(table(["a", "b", None]))), tmp_path / "out").refused("a.arrow, row 3", "null")
    pack(tmp_path / "a.arrow", tmp_path / "out", "--text-field", "body").refused("row 1", "fields found: id, text")
    with pytest.raises(InputError, match="row 2: the record has"):
        read(put(tmp_path / "b.arrow", saved(table(["a", "b" * 9000]))), batch_bytes=100, max_record=5000)


@pytest.mark.parametrize("save", [saved, as_parquet])
def test_the_nulls_that_pad_a_struct_are_dropped(tmp_path, save):
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"days": [0, None], "on": False}}]
    records = [{"messages": [{"role": "user", "content": ""}, {"role": "assistant", "calls": [c]}]} for c in calls]
    path = put(tmp_path / "a", save(pyarrow.Table.from_pylist(records)))
    assert values_in(path, parser=WholeRecord("messages")) == records


@pytest.mark.parametrize("save", [saved, as_parquet])
def test_maps_and_the_json_type_become_objects(tmp_path, save):
    turn = {"role": "user", "content": None}
    turns = pyarrow.ListArray.from_arrays([0, 1], pyarrow.array([json.dumps(turn)], pyarrow.json_()))
    pairs = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    path = put(tmp_path / "a", save(pyarrow.table({"turns": turns, "pairs": pairs})))
    assert values_in(path, parser=WholeRecord("turns", "pairs")) == [{"turns": [turn], "pairs": {"a": 1}}]


def test_a_folder_as_datasets_saves_it_is_packed_checked_and_imported(tmp_path):
    ids = expected_ids(TEXTS)
    put(tmp_path / "in/data-00000-of-00001.arrow", saved(table().append_column("input_ids", pyarrow.array(ids))))
    put(tmp_path / "in/cache-0123456789abcdef.arrow", saved(table()))
    for name in ("dataset_info.json", "state.json"):
        put(tmp_path / "in" / name, b"{}")
    assert commands.pack(tmp_path / "in", tmp_path / "out").json["passed_over"] == 3
    assert commands.tokenmill("import", tmp_path / "in", "--output", tmp_path / "ids", "--tokenizer", TOKENIZER).ok
    assert documents_of(tmp_path / "out") == documents_of(tmp_path / "ids") == ids
    assert open_dataset(tmp_path / "out").origin(4) == ("data-00000-of-00001.arrow", 5)
    checked = tokenmill("check", tmp_path / "in", "--tokenizer", TOKENIZER, "--json").json
    assert (checked["fields"], checked["projected"]["documents"]) == (["id", "text", "input_ids"], 5)
