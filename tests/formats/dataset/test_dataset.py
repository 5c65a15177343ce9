import gzip
import json
import pickle
import re
import shutil
import struct
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from formats.dataset import Snapshot, tables
from formats.dataset.layout import Layout
from formats.dataset.manifest import read_manifest, with_id, write_manifest
from formats.hashes import hash_json
from schemas.errors import DamagedError, DatasetError
from tests.support.commands import tokenmill
from tests.support.files import ROOT, documents_of, flip, jsonl, numbered, put, write_dataset
from tokenmill import open_dataset

GOLDEN = ROOT / "tests/golden/dataset"


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data", numbered([[3, 2], [2, 3], [4]]), val=numbered([[2]]))


def shard_paths(url):
    table = Snapshot.open(url).shards("train")
    return [url / "shards" / f"{table.name(at)}.tok" for at in range(len(table))]


def test_a_dataset_is_a_sequence_of_documents(dataset):
    data = open_dataset(dataset)
    expected = [[1, 2, 3], [4, 5], [6, 7], [8, 9, 10], [11, 12, 13, 14]]
    assert (len(data), data.num_tokens) == (5, 14)
    assert [data[at].tolist() for at in range(5)] == documents_of(dataset) == expected
    assert data[-1].tolist() == pickle.loads(pickle.dumps(data))[np.int64(4)].tolist() == expected[4]
    assert data.origin(3) == ("part-1", 2)
    assert documents_of(dataset, "val") == [[1, 2]]
    with pytest.raises(IndexError):
        data[5]
    with pytest.raises(DatasetError, match="no split 'test'.*train, val"):
        open_dataset(dataset, "test")


def test_the_golden_dataset_opens_whole():
    data = open_dataset(GOLDEN)
    assert [data.decode(ids) for ids in data] == ["one two three </s>", "<unk> two one </s>", "three three two </s>"]
    assert (data.document(1).targets.tolist(), data.origin(1)) == ([False, False, True, True], ("pairs.jsonl", 3))
    assert tokenmill("verify", GOLDEN).ok


def test_the_reader_in_the_specification_agrees_with_the_real_one(dataset):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    assert not re.search(r"formats|schemas", code)
    exec(code, reader := {})
    for url, split in [(GOLDEN, "train"), (dataset, "train"), (dataset, "val")]:
        data, read = open_dataset(url, split), list(reader["documents"](url, split))
        assert [ids.tolist() for ids, _, _ in read] == documents_of(url, split)
        assert [targets.tolist() for _, targets, _ in read] == [
            data.document(at).target_flags().tolist() for at in range(len(data))
        ]
        assert [origin for _, _, origin in read] == [data.origin(at) for at in range(len(data))]
    flip(shard_paths(dataset)[0], 4097)
    with pytest.raises(AssertionError):
        list(reader["documents"](dataset, "train"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda shard, other: shard.unlink(),
        lambda shard, other: shard.write_bytes(shard.read_bytes()[:-1]),
        lambda shard, other: shutil.copy(other, shard),
        lambda shard, other: flip(shard, 4096),
    ],
    ids=["missing", "cut", "swapped", "flipped"],
)
def test_a_damaged_shard_is_named_before_a_wrong_token_is_returned(dataset, damage):
    other, shard, _ = shard_paths(dataset)
    damage(shard, other)
    data = open_dataset(dataset)
    assert data[0].tolist() == [1, 2, 3]
    with pytest.raises(DamagedError, match=shard.name):
        data[2]
    tokenmill("verify", dataset).refused(shard.name, "1 file failed")


def test_verify_finds_damage_in_every_file_that_the_manifest_names(tmp_path):
    url = shutil.copytree(GOLDEN, tmp_path / "copy")
    named = [
        path
        for folder in ("shards", "tables", "tokenizers", "rejects")
        for path in (url / folder).rglob("*")
        if path.is_file()
    ]
    assert len(named) == 6
    for path in named:
        flip(path, -2)
        tokenmill("verify", url).refused(path.name)
        flip(path, -2)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("raw.jsonl", jsonl(["a"]), "raw JSONL.*tokenmill pack"),
        # The bytes are in the test's id, which must be the same on every worker: so no timestamp.
        ("raw.json.gz", gzip.compress(jsonl(["a"]), mtime=0), "gzip.*tokenmill pack"),
        ("a.pbin", struct.pack("<QIH", 2, 2, 5) + pickle.dumps([(0, 2)]), "Modalities.*tokenmill import"),
        ("a.idx", b"MMIDIDX\0\0" + bytes(25), "Megatron.*tokenmill import"),
        ("a.bin", struct.pack("<3i", 20240520, 1, 0) + bytes(1012), "llm.c.*tokenmill import"),
        ("a.ds", bytes([123, 0, 5, 0]), "datatrove.*tokenmill import"),
    ],
)
def test_a_file_that_is_no_dataset_is_told_for_what_it_is(tmp_path, name, content, advice):
    for location in (put(tmp_path / name, content), tmp_path):
        with pytest.raises(DatasetError, match=advice):
            open_dataset(location)


def test_other_locations_that_are_no_dataset(dataset, tmp_path):
    tokenmill("inspect", tmp_path / "nowhere").refused("nothing is there")
    tokenmill("inspect", dataset / "manifest.json").refused("Give its folder")
    tokenmill("inspect", shard_paths(dataset)[0]).refused("a shard")
    tokenmill("inspect", f"{dataset}#{'0' * 32}").refused("has no version")
    put(tmp_path / "unfinished" / "receipts" / f"{'0' * 32}.json", b"{}")
    tokenmill("inspect", tmp_path / "unfinished").refused("never finished", "resumes")


def edit_manifest(url, change, seal):
    document = json.loads((url / "manifest.json").read_text())
    change(document)
    if seal:
        document["id"] = hash_json({key: value for key, value in document.items() if key not in ("id", "provenance")})
    (url / "manifest.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "seal", "message"),
    [
        (lambda manifest: manifest["splits"]["train"].update(table="../../secret"), True, "not a valid manifest"),
        (lambda manifest: manifest["tokenizer"].update(files={"../secret": "0" * 32}), True, "not a valid manifest"),
        (lambda manifest: manifest["splits"]["train"].update(tokens=15), True, "counts differ"),
        (lambda manifest: manifest["records"].update(read=7), False, "edited or damaged"),
        (lambda manifest: manifest.update(version=2), True, "Upgrade"),
        (lambda manifest: manifest.pop("format"), True, "not a Tokenmill manifest"),
    ],
)
def test_a_manifest_is_not_trusted(dataset, change, seal, message):
    edit_manifest(dataset, change, seal)
    with pytest.raises(DatasetError, match=message):
        open_dataset(dataset)


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/b", "..", ""])
def test_a_splits_name_cannot_lead_an_export_out_of_its_folder(dataset, tmp_path, name):
    name = name.replace("/tmp", str(tmp_path))
    edit_manifest(dataset, lambda manifest: manifest["splits"].update({name: manifest["splits"]["val"]}), seal=True)
    tokenmill("export", dataset, "--to", "modalities", "--output", tmp_path / "files").refused(
        "manifest.json", "splits"
    )
    assert list(tmp_path.iterdir()) == [dataset]


def test_no_flipped_bit_makes_another_manifest(dataset):
    """Each byte has one flipped, and each digit all of the four that leave it a digit."""
    path, layout = dataset / "manifest.json", Layout(str(dataset))
    data, whole = path.read_bytes(), read_manifest(layout)
    for byte in range(len(data)):
        for bit in range(4) if data[byte : byte + 1].isdigit() else [byte % 8]:
            flip(path, byte, bit)
            try:
                found = read_manifest(layout)
            except DamagedError as error:
                message = str(error)
                assert str(path) in message
                assert "--overwrite" in message
            else:
                provenance = msgspec.structs.replace(found.provenance, checksum=whole.provenance.checksum)
                assert msgspec.structs.replace(found, provenance=provenance) == whole
            flip(path, byte, bit)


def test_a_manifest_may_gain_keys(dataset):
    edit_manifest(dataset, lambda manifest: manifest.update(later={"a": 1}), seal=True)
    assert len(open_dataset(dataset)) == 5


def test_over_2_to_the_32_documents(dataset):
    snapshot = Snapshot.open(dataset)
    real, many = snapshot.shards("train"), 2**33
    columns = {"size": [1, real.size[2]], "documents": [many, 1], "tokens": [many, 4], "first_line": [0, 4]}
    name = snapshot.layout.put_table(tables.encode({"hash": bytes(16) + bytes(real.hash[2]), **columns}))
    split = msgspec.structs.replace(
        snapshot.manifest.splits["train"], documents=many + 1, tokens=many + 4, shards=2, table=name
    )
    write_manifest(snapshot.layout, with_id(msgspec.structs.replace(snapshot.manifest, splits={"train": split})))
    data = open_dataset(dataset)
    assert (len(data), data[many].tolist()) == (many + 1, [11, 12, 13, 14])


def test_reading_and_help_import_neither_torch_nor_beam():
    code = f"""
import contextlib, sys
import tests.formats.dataset.test_dataset, tests.formats.shard.test_shard, pipelines.cli, runner.cli
for main, arguments in [(pipelines.cli.main, ["pack", "--help"]), (runner.cli.main, ["train", "--help"])] + [
    (pipelines.cli.main, [name, {str(GOLDEN)!r}]) for name in ("inspect", "verify", "show")
]:
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == 0
assert not {{"torch", "apache_beam"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stderr == b""
