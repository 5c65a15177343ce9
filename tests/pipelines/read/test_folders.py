"""Folders that list their own files, partitions, and downloads that did not finish."""

import base64
import hashlib
import json
import uuid

import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

import tokenmill
from formats import storage
from pipelines.read.inputs import find_sources
from schemas.errors import InputError
from tests.support.files import TOKENIZER, archive, arrow_of, documents_of, expected_ids, jsonl, parquet_of, put
from tests.support.readers import WholeRecord, all_values
from tests.support.without_beam import pack


def save_to_disk(folder, *texts):
    names = [f"data-{number:05}-of-{len(texts):05}.arrow" for number in range(len(texts))]
    for name, text in zip(names, texts, strict=True):
        put(folder / name, arrow_of(text=[text]))
    put(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}, indent=2).encode())
    put(folder / "dataset_info.json", b"{}")


@pytest.mark.parametrize("pattern", ["a/saved", "", "*", "a/*", "a/saved/*", "a/saved/data-*.arrow", "**/*.arrow"])
def test_a_saved_dataset_is_read_by_its_list(tmp_path, pattern):
    save_to_disk(tmp_path / "a/saved", "stale", "stale", "stale")
    save_to_disk(tmp_path / "a/saved", "one", "two")
    put(tmp_path / "a/saved/config.json", b'{"length": 2048}')
    assert all_values(tmp_path / pattern) == ["one", "two"]
    assert find_sources([str(tmp_path / pattern)], []).warnings == []


def test_a_stale_file_is_read_when_it_alone_is_named_and_not_for_a_shells_glob(tmp_path):
    save_to_disk(tmp_path, "stale", "stale")
    save_to_disk(tmp_path, "new")
    assert all_values(tmp_path / "data-00000-of-00002.arrow") == ["stale"]
    with pytest.raises(InputError, match="state.json does not list it. Give the folder") as refusal:
        all_values(*tmp_path.glob("*.arrow"))
    assert all_values(str(refusal.value).rpartition(" ")[2]) == ["new"]
    put(tmp_path / "beside.jsonl", ["beside"])
    assert all_values(tmp_path / "*.jsonl") == ["beside"]


@pytest.mark.parametrize("pattern", ["", "*", "*/*.arrow"])
def test_a_dataset_dict_is_read_by_its_splits(tmp_path, pattern):
    for split in ("old", "train", "validation"):
        save_to_disk(tmp_path / split, "stale", "stale")
        save_to_disk(tmp_path / split, split)
    put(tmp_path / "dataset_dict.json", b'{"splits": ["train", "validation"]}')
    assert all_values(tmp_path / pattern) == ["train", "validation"]
    found = find_sources([str(tmp_path / pattern)], [str(tmp_path / "validation")])
    assert [source.split for source in found.sources] == ["train", "val"]


def test_a_list_that_names_a_missing_file_or_is_damaged_is_an_error(tmp_path):
    save_to_disk(tmp_path, "one", "two")
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    for pattern in ("", "*.arrow"):
        with pytest.raises(InputError, match="lacks files that its state.json lists: data-00001-of-00002.arrow"):
            all_values(tmp_path / pattern)
    assert all_values(tmp_path / "data-00000*") == ["one"]
    put(tmp_path / "state.json", b'{"_data_files": [{"filen')
    with pytest.raises(InputError, match="the list is cut short or damaged"):
        all_values(tmp_path)


def commit(table, version, *actions):
    put(table / f"_delta_log/{version:020}.json", jsonl(actions))


def add(path, **more):
    return {"add": {"path": path, "partitionValues": {"lang": "en US"}, **more}}


@pytest.fixture
def delta(tmp_path):
    """A table in which one file has replaced another, beside one that was never committed."""
    table = tmp_path / "lake/table"
    for name in ("deleted", "kept", "later", "orphan"):
        put(table / f"lang=en%20US/{name}.parquet", parquet_of(text=[name]))
    commit(table, 0, {"protocol": {"minReaderVersion": 1}}, add("lang=en%2520US/deleted.parquet"))
    commit(table, 1, add("lang=en%2520US/kept.parquet"), {"remove": {"path": "lang=en%2520US/deleted.parquet"}})
    commit(table, 2, add("lang=en%2520US/later.parquet"))
    return table


@pytest.mark.parametrize("pattern", ["", "..", "**/*.parquet", "*/*.parquet", "lang=en%20US", "../*/*/*.parquet"])
def test_a_delta_table_is_read_by_its_log(delta, pattern):
    records = [{"lang": "en US", "text": text} for text in ("kept", "later")]
    assert all_values(delta / pattern, parser=WholeRecord("text", "lang")) == records


def test_so_is_one_on_s3_that_a_glob_leads_into(s3):
    old, new = (f"lang=en/part-0-{uuid.UUID(int=number)}.parquet" for number in range(2))
    for name, text in ((old, "deleted"), (new, "kept")):
        storage.write(f"{s3}/table/{name}", parquet_of(text=[text]))
    for version, actions in enumerate([[add(old)], [{"remove": {"path": old}}, add(new)]]):
        storage.write(f"{s3}/table/_delta_log/{version:020}.json", jsonl(actions))
    for pattern in ("", "/table", "/table/lang=en", "/table/*/*.parquet"):
        assert all_values(s3 + pattern) == ["kept"]


def test_a_delta_log_starts_at_its_checkpoint(delta):
    text_map = pyarrow.map_(pyarrow.string(), pyarrow.string())
    schema = pyarrow.schema({"add": pyarrow.struct({"path": pyarrow.string(), "partitionValues": text_map})})
    checkpoint = pyarrow.Table.from_pylist([add("lang=en%2520US/kept.parquet"), {}], schema)
    for version in (0, 1):
        (delta / f"_delta_log/{version:020}.json").unlink()
    with pytest.raises(InputError, match="log lacks version 0"):
        all_values(delta)
    pyarrow.parquet.write_table(checkpoint, delta / f"_delta_log/{1:020}.checkpoint.parquet")
    put(delta / f"_delta_log/{2:020}.checkpoint.{1:010}.{2:010}.parquet", b"half of one")
    assert all_values(delta) == ["kept", "later"]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (add("lang=en%2520US/kept.parquet", deletionVector={"cardinality": 1}), "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["deletionVectors", "v2Checkpoint"]}}, "the feature v2Checkpoint"),
        (add("/elsewhere/a.parquet"), "files outside its folder"),
    ],
    ids=range(4),
)
def test_a_delta_table_that_needs_more_than_its_list_is_refused(delta, action, cause):
    commit(delta, 3, action)
    with pytest.raises(InputError, match=f"is a Delta table with {cause}"):
        all_values(delta)


@pytest.mark.parametrize("pattern", ["", "t", "t/data", "t/data/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize(
    ("markers", "name"),
    [
        (["metadata/00001-ab.metadata.json"], "an Iceberg"),
        (["metadata/v2.gz.metadata.json"], "an Iceberg"),
        ([".hoodie/hoodie.properties"], "a Hudi"),
        (["snapshot/snapshot-1", "schema/schema-0"], "a Paimon"),
    ],
    ids=range(4),
)
def test_other_tables_are_refused_by_name(tmp_path, pattern, markers, name):
    put(tmp_path / "t/data/a.parquet", parquet_of(text=["deleted"]))
    for marker in markers:
        put(tmp_path / "t" / marker, b"{}")
    with pytest.raises(InputError, match=f"/t is {name} table"):
        all_values(tmp_path / pattern)


def test_a_streaming_sink_is_read_by_its_log(tmp_path):
    for name in ("kept", "failed"):
        put(tmp_path / f"day=1/{name}.json", [name])
    put(tmp_path / "_spark_metadata/0", b'v1\n{"path": "s3a://moved/out/day=1/kept.json", "action": "add"}\n')
    assert all_values(tmp_path) == ["kept"]


@pytest.mark.parametrize("file_format", ["parquet", "ipc", "csv"])
def test_partitions_give_what_pyarrow_wrote(tmp_path, file_format):
    records = [{"text": "a", "lang": lang, "_year": "2024"} for lang in ("en", "a/b=c d+e%", "日本語", None)]
    options = {"format": file_format, "partitioning": ["lang", "_year"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pyarrow.Table.from_pylist(records), tmp_path, **options)
    found = all_values(tmp_path, parser=WholeRecord("text", "lang", "_year"))
    assert sorted(found, key=lambda record: str(record["lang"])) == sorted(records, key=lambda r: str(r["lang"]))


@pytest.mark.parametrize("pattern", ["", "lang=en", "*/*.jsonl", "lang=en/a.jsonl", "../packed.zip"])
def test_a_records_own_field_comes_first_and_folders_above_the_input_give_none(tmp_path, pattern):
    records = [{"text": "a"}, {"text": "b", "lang": "de"}]
    put(tmp_path / "label=0/in/lang=en/a.jsonl", records)
    put(tmp_path / "label=0/packed.zip", archive({"lang=en/a.jsonl": records}))
    found = all_values(tmp_path / "label=0/in" / pattern, parser=WholeRecord("text", "lang"))
    assert found == [{"text": "a", "lang": "en"}, {"text": "b", "lang": "de"}]
    assert find_sources([str(tmp_path / "label=0/in")], []).sources[0].partition == (("lang", "en"),)


def test_partitions_serve_where_map_and_the_text(tmp_path, monkeypatch):
    for lang in ("de", "en"):
        put(tmp_path / f"in/lang={lang}/a.parquet", parquet_of(text=[f"in {lang}"]))
        put(tmp_path / f"in/lang={lang}/b.txt", jsonl([f"also {lang}"]))
    put(tmp_path / "tagging.py", b"def tag(record):\n    return {'text': record['lang'] + ': ' + record['text']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert pack(tmp_path / "in", tmp_path / "out", "--where", "lang == en", "--map", "tagging:tag").ok
    assert documents_of(tmp_path / "out") == expected_ids(["en: in en", "en: also en"])
    assert pack(tmp_path / "in", tmp_path / "names", "--text-field", "lang").ok
    assert documents_of(tmp_path / "names") == expected_ids(["de", "de", "en", "en"])
    assert tokenmill.check(tmp_path / "in", tokenizer=TOKENIZER).fields == ["text", "lang"]


RECORDS = ".cache/huggingface/download"
HASH = base64.urlsafe_b64encode(hashlib.sha1(b"b.jsonl.metadata").digest()).decode()
TREE = json.dumps({"files": {"README.md": {}, "data/a.jsonl": {}, "data/b.jsonl": {}}}).encode()


def download(folder, name):
    put(folder / f"data/{name}.jsonl", [name])
    put(folder / f"{RECORDS}/data/{name}.jsonl.metadata", b"commit\netag\n1.0\n")


@pytest.mark.parametrize("pattern", ["", "got", "got/data", "got/data/*.jsonl", "*/data/*"])
@pytest.mark.parametrize(
    "trace",
    [
        f".cache/huggingface/trees/{'a' * 40}.json",
        f"{RECORDS}/data/b.jsonl.lock",
        f"{RECORDS}/data/{HASH}.etag.12345678.incomplete",
        f"{RECORDS}/data/b.jsonl.etag.incomplete",
    ],
    ids=range(4),
)
def test_a_partial_download_is_refused_until_it_is_finished(tmp_path, trace, pattern):
    download(tmp_path / "got", "a")
    put(tmp_path / "got" / trace, TREE)
    with pytest.raises(InputError, match="got is a partial `hf download`") as refusal:
        all_values(tmp_path / pattern)
    assert ".cache" not in str(refusal.value)
    assert all_values(*tmp_path.glob("got/data/*")) == ["a"]
    download(tmp_path / "got", "b")  # The trace stays behind.
    found = find_sources([str(tmp_path / pattern)], [])
    assert (len(found.sources), found.passed_over, found.warnings) == (2, [], [])


def test_a_download_with_no_file_yet_is_refused_and_a_whole_part_is_read(tmp_path):
    put(tmp_path / f".cache/huggingface/trees/{'a' * 40}.json", TREE.replace(b"data/b", b"other/b"))
    with pytest.raises(InputError, match="lacks data/a.jsonl, other/b.jsonl"):
        all_values(tmp_path)
    download(tmp_path, "a")
    assert all_values(tmp_path / "data") == ["a"]


@pytest.mark.parametrize("trace", [f"trees/{'a' * 40}.json", "blobs/etag.12345678.incomplete"])
def test_so_is_one_in_the_hubs_cache(tmp_path, trace):
    snapshot = tmp_path / "datasets--a--b/snapshots" / ("a" * 40)
    put(snapshot / "data/a.jsonl", ["a"])
    put(tmp_path / "datasets--a--b" / trace, TREE)
    with pytest.raises(InputError, match="partial `hf download`"):
        all_values(snapshot)
    put(snapshot / "data/b.jsonl", ["b"])
    put(tmp_path / "datasets--a--b/blobs/etag", b"")
    assert all_values(snapshot) == ["a", "b"]
