"""`export --overwrite` leaves the new export alone in its folder, with whatever was no export."""

import pyarrow
import pyarrow.parquet
import pytest

from formats.peers import llmc
from tests.support.files import SENTENCEPIECE, numbered, put, stories, write_dataset
from tests.support.without_beam import pack, tokenmill

TARGETS = ["megatron", "modalities", "datatrove", "llmc", "parquet"]


@pytest.fixture
def small(tmp_path):
    return write_dataset(tmp_path / "small", numbered([[3]]))


def export(source, target, folder, *flags):
    return tokenmill("export", source, "--to", target, "--output", folder, *flags)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_stays_of_an_export_with_more_files_and_splits(small, tmp_path, target, monkeypatch):
    monkeypatch.setattr(llmc, "FILE_TOKENS", 5)
    large = write_dataset(tmp_path / "large", numbered([[4, 4, 4]]), val=numbered([[6, 6]]))
    others = {"notes.txt": b"mine", "train.jsonl": b"{}", "old/val.pbin": b"1", "retrain.bin": b"2", "val.ds.bak": b"3"}
    for name, data in others.items():
        put(tmp_path / "files" / name, data)
    assert export(large, target, tmp_path / "files").ok
    assert export(small, target, tmp_path / "files", "--overwrite").ok
    assert export(small, target, tmp_path / "fresh").ok
    assert contents(tmp_path / "files") == contents(tmp_path / "fresh") | others


@pytest.mark.parametrize(("target", "name"), [("parquet", "{0}/{0}.parquet"), ("megatron", "{0}.bin")])
def test_a_file_that_is_only_named_like_an_export_stays(small, tmp_path, target, name):
    folder, theirs = tmp_path / "files", tmp_path / "files" / name.format("val")
    theirs.parent.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["the only copy"]}), theirs)
    data = theirs.read_bytes()
    assert export(small, target, folder).ok
    assert export(small, target, folder, "--overwrite").ok
    assert theirs.read_bytes() == data
    in_the_way = put(tmp_path / "other" / name.format("train"), data)
    export(small, target, tmp_path / "other").refused(in_the_way, "--overwrite")
    assert in_the_way.read_bytes() == data
    assert export(small, target, tmp_path / "other", "--overwrite").ok
    assert in_the_way.read_bytes() == (folder / name.format("train")).read_bytes()


@pytest.mark.parametrize("target", ["datatrove", "parquet"])
@pytest.mark.parametrize("place", [".", "train"])
def test_nothing_stays_of_an_export_whose_splits_shared_a_folder(story_data, tmp_path, target, place):
    assert export(story_data, target, tmp_path / "fresh").ok
    for path in [*tmp_path.glob("fresh/train/*"), *tmp_path.glob("fresh/val/*")]:
        put(tmp_path / "files" / place / path.name, path.read_bytes())
    export(story_data, target, tmp_path / "files").refused("--overwrite")
    assert export(story_data, target, tmp_path / "files", "--overwrite").ok
    assert contents(tmp_path / "files").keys() == contents(tmp_path / "fresh").keys()


def test_the_tokenizer_is_replaced_whole_and_never_under_another_export(chat_data, small, tmp_path):
    folder, other = tmp_path / "files", tmp_path / "other"
    assert pack(put(tmp_path / "a.jsonl", stories(3)), other, tokenizer=SENTENCEPIECE).ok
    assert export(chat_data, "parquet", folder).ok
    assert export(other, "parquet", folder, "--overwrite").ok
    assert export(other, "parquet", tmp_path / "fresh").ok
    assert contents(folder) == contents(tmp_path / "fresh")
    assert export(small, "parquet", folder, "--overwrite").ok
    assert list(contents(folder)) == ["train/train.parquet"]

    assert export(other, "llmc", tmp_path / "fresh").ok
    before = contents(tmp_path / "fresh")
    export(chat_data, "parquet", tmp_path / "fresh", "--overwrite").refused("train_000000.bin needs the tokenizer")
    assert contents(tmp_path / "fresh") == before


def test_a_users_own_tokenizer_is_never_replaced(story_data, tmp_path):
    put(tmp_path / "tokenizer/tokenizer.json", b"mine")
    export(story_data, "megatron", tmp_path, "--overwrite").refused("no export wrote", "another --output")
    assert contents(tmp_path) == {"tokenizer/tokenizer.json": b"mine"}
