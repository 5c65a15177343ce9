"""`import` and `export`. The files that are imported here are written from each tool's layout, not by our writers."""

import itertools
import os
import pickle
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from formats.dataset import Snapshot
from formats.peers import llmc
from tests.support.files import (
    PEER_SAMPLES,
    SENTENCEPIECE,
    TOKENIZER,
    documents_of,
    flip,
    library_encoder,
    needs_peer_samples,
    put,
    stories,
)
from tests.support.peer_files import DOCUMENTS, FORMS, datatrove, megatron, modalities
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

STAND_IN = ("--vocab-size", 200, "--eos-id", 0)


def imported(source, output, *flags):
    sources = source if isinstance(source, list) else [source]
    given = () if "--tokenizer" in flags or "--vocab-size" in flags else STAND_IN
    return tokenmill("import", *sources, "--output", output, "--json", *given, *flags)


def written(folder, files):
    return next(iter([put(folder / name, data) for name, data in files.items()]))


def contents(url, split="train"):
    data = open_dataset(url, split)
    return [
        (document.tokens.tolist(), document.target_flags().tolist())
        for document in map(data.document, range(len(data)))
    ]


@pytest.mark.parametrize("task_size", [16, 10**6])
@pytest.mark.parametrize("form", FORMS)
def test_each_layout(tmp_path, form, task_size):
    assert imported(written(tmp_path, FORMS[form]), tmp_path / "out", "--task-size", task_size).ok
    tokens = [0, *itertools.chain(*DOCUMENTS)][:-1]
    assert documents_of(tmp_path / "out") == (
        [tokens[:3], tokens[3:10], tokens[10:12], tokens[12:]] if "llmc" in form else DOCUMENTS
    )
    assert open_dataset(tmp_path / "out").origin(3).line == 4


def test_megatron_by_index_prefix_or_folder_with_split_and_empty_documents(tmp_path):
    written(tmp_path / "in", megatron([[1], [2, 3], [4]], boundaries=[0, 2, 2, 3]))
    found = [imported(tmp_path / name, tmp_path / "out") for name in ("in/a.idx", "in/a", "in", "in/*")]
    assert [(result.json["records"]["empty"], result.json["passed_over"]) for result in found] == [(1, 0)] * 4
    assert "--append-eos" in found[0].err
    assert documents_of(tmp_path / "out") == [[1, 2, 3], [4]]
    assert imported(tmp_path / "in", tmp_path / "ended", "--append-eos").ok
    assert documents_of(tmp_path / "ended") == [[1, 2, 3, 0], [4, 0]]
    tokenmill("show", tmp_path / "out", "--doc", 0).refused("without their tokenizer", "--ids")


def test_masks_come_along(tmp_path):
    expected = [([5, 6, 7], [False, True, True])]
    sources = [
        written(tmp_path / "ds", datatrove([[5, 6, 7]]) | {"a.ds.loss": bytes([0, 1, 1])}),
        put(
            tmp_path / "a.jsonl",
            [{"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]}],
        ),
        written(
            tmp_path / "pairs",
            megatron([[5]], name="x_inputs_document") | megatron([[6, 7]], name="x_targets_document"),
        ).parent,
    ]
    for number, source in enumerate(sources):
        assert imported(source, tmp_path / str(number)).json["kind"] == ("pairs" if number == 2 else "text")
        assert contents(tmp_path / str(number)) == expected


def test_ids_in_parquet_and_jsonl(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"ids": DOCUMENTS}), tmp_path / "a.parquet", row_group_size=1)
    put(tmp_path / "b.jsonl", [{"ids": ids} for ids in DOCUMENTS])
    imported(tmp_path, tmp_path / "out").refused("fields found: ids", "--ids-field")
    assert imported(tmp_path, tmp_path / "out", "--ids-field", "ids").ok
    assert documents_of(tmp_path / "out") == DOCUMENTS * 2
    for ids in ([1.5], [True], ["1"], [[1]], [None], [2**70], [-1], [200], "1 2"):
        imported(put(tmp_path / "c.jsonl", [{"input_ids": [1]}, {"input_ids": ids}]), tmp_path / "bad").refused(
            "c.jsonl, line 2"
        )


class Remover:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.remove, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_names_a_global_is_refused(tmp_path, protocol):
    canary = put(tmp_path / "canary", b"")
    data = struct.pack("<QIH", 2, 2, 1) + pickle.dumps([Remover(canary)], protocol)
    imported(put(tmp_path / "a.pbin", data), tmp_path / "out").refused("names a global")
    assert canary.exists()


def changed(files, name, change):
    return files | {name: change(files[name])}


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        (changed(FORMS["megatron"], "a.bin", lambda data: data[:-2]), "index covers"),
        (changed(FORMS["megatron"], "a.idx", lambda data: data[:-8]), "counts need"),
        (changed(FORMS["megatron"], "a.idx", lambda data: data[:58] + b"\x08" + data[59:]), "not contiguous"),
        (changed(FORMS["megatron"], "a.idx", lambda data: data[:17] + b"\x07" + data[18:]), "dtype code 7"),
        ({"a.bin": FORMS["megatron"]["a.bin"]}, "a.idx is missing"),
        (megatron([[1], [200]]), "document 2: it holds id 200"),
        (megatron([[1], [-1]], "<i4"), "holds id -1"),
        (
            megatron([[1]], name="x_inputs_document") | megatron([[1], [2]], name="x_targets_document"),
            "2 targets for 1 inputs",
        ),
        (changed(FORMS["modalities"], "a.pbin", lambda data: bytes(8) + data[8:]), "interrupted"),
        (changed(FORMS["modalities"], "a.pbin", lambda data: data[:30]), "cut short"),
        (changed(FORMS["modalities"], "a.pbin", lambda data: data[:-3]), "cut short"),
        (modalities([[1], [2]], index=[(0, 2), (0, 2)]), "not contiguous"),
        (modalities([[1], [2]], index=[(0, 2)]), "covers 2 of its 4"),
        (changed(FORMS["datatrove"], "a.ds", lambda data: data[:-2]), "index counts"),
        (changed(FORMS["datatrove"], "a.ds.index", lambda data: data[8:16] + data[:8] + data[16:]), "out of order"),
        (FORMS["datatrove"] | {"a.ds.loss": b"\1"}, "1 flags"),
        (FORMS["datatrove"] | {"a.ds.metadata": b"gpt2|4\n15\n15 T"}, "metadata states"),
        (changed(FORMS["llmc"], "a.bin", lambda data: data[:-2]), "header counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_source_gets_an_error_that_names_the_fault(tmp_path, files, fault):
    written(tmp_path / "in", files)
    imported(tmp_path / "in", tmp_path / "out").refused(fault)
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("target", ["megatron", "modalities", "datatrove", "parquet"])
@pytest.mark.parametrize("name", ["story_data", "pair_data"])
def test_export_then_import_is_the_identity(tmp_path, target, name, request):
    source = request.getfixturevalue(name)
    result = tokenmill("export", source, "--to", target, "--output", tmp_path / "files")
    if (target, name) == ("modalities", "pair_data"):
        result.refused("cannot hold", "--drop-masks")
        assert not (tmp_path / "files").exists()
        return
    assert result.ok
    flags = ("--val", tmp_path / "files/val*", "--tokenizer", tmp_path / "files/tokenizer")
    assert imported(tmp_path / "files/train*", tmp_path / "back", *flags).ok
    for split in ("train", "val"):
        assert contents(tmp_path / "back", split) == contents(source, split)
    tokenmill("export", source, "--to", target, "--output", tmp_path / "files").refused("--overwrite")


@pytest.mark.parametrize("target", ["megatron", "modalities", "datatrove", "parquet"])
def test_wide_tokens_survive_a_round_trip_through_s3(tmp_path, s3, target):
    flags = ("--vocab-size", 70_000, "--eos-id", 0)
    assert imported(written(tmp_path, megatron([[69_999, 0], [65_536, 0]], "<i4")), tmp_path / "wide", *flags).ok
    assert tokenmill("export", tmp_path / "wide", "--to", target, "--output", f"{s3}/files").ok
    assert imported(f"{s3}/files", tmp_path / "back", *flags).ok
    assert documents_of(tmp_path / "back") == [[69_999, 0], [65_536, 0]]


@pytest.mark.parametrize(
    ("target", "train", "val"),
    [
        ("megatron", "train.bin", "val.bin"),
        ("modalities", "train.pbin", "val.pbin"),
        ("llmc", "train_000000.bin", "val_000000.bin"),
        ("datatrove", "train/train.ds", "val/val.ds"),
        ("parquet", "train/train.parquet", "val/val.parquet"),
    ],
)
def test_an_export_keeps_its_splits_apart_and_can_be_imported_whole(tmp_path, chat_data, target, train, val):
    folder = tmp_path / "files"
    files = tokenmill("export", chat_data, "--to", target, "--output", folder, "--drop-masks").ok.out.splitlines()
    assert {str(folder / train), str(folder / val)} <= set(files)
    stored = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "tokenizer"]
    assert sorted(files) == sorted(map(str, stored))
    assert {path.parent for path in stored} == {(folder / train).parent, (folder / val).parent}
    assert {path.name for path in folder.glob("tokenizer/*")} == {"tokenizer.json", "tokenizer_config.json"}
    assert imported(folder, tmp_path / "back", "--val", folder / val, "--tokenizer", folder / "tokenizer").ok
    for split in ("train", "val"):
        assert len(open_dataset(tmp_path / "back", split)) == len(open_dataset(chat_data, split))
    assert Snapshot.open(tmp_path / "back").tokenizer.chat_template == Snapshot.open(chat_data).tokenizer.chat_template


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_the_tokenizer_that_datatroves_metadata_names_gives_the_datasets_ids(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [*stories(5), "ÜBER Привет 你好", "def f(x):\n\treturn  x"]
    assert pack(put(tmp_path / "a.jsonl", texts), "data", "--lowercase", "--bos", "none", tokenizer=tokenizer).ok
    assert tokenmill("export", "data", "--to", "datatrove", "--output", "files").ok
    name = (tmp_path / "files/train/train.ds.metadata").read_text().partition("|")[0]
    assert name == str(tmp_path / "files/tokenizer")
    assert list(map(library_encoder(f"{name}/tokenizer.json"), texts)) == [ids[:-1] for ids in documents_of("data")]


def test_llmc_export_moves_the_delimiter_and_cuts_files(tmp_path, story_data, monkeypatch):
    monkeypatch.setattr(llmc, "FILE_TOKENS", 30_000)
    assert "cannot hold an index" in tokenmill("export", story_data, "--to", "llmc", "--output", tmp_path).ok.err
    files = [path.read_bytes() for path in sorted(tmp_path.glob("train_*.bin"))]
    assert [struct.unpack_from("<3i", data) for data in files[:2]] == [(20240520, 1, 30_000)] * 2
    stream = np.concatenate([np.frombuffer(data, "<u2", offset=1024) for data in files])
    assert stream.tolist() == [0, *itertools.chain(*documents_of(story_data))][:-1]


def test_a_damaged_dataset_exports_no_file(tmp_path):
    assert imported(written(tmp_path, FORMS["megatron"]), tmp_path / "data", "--shard-size", 8).ok
    flip(max((tmp_path / "data/shards").iterdir()), 4096)
    tokenmill("export", tmp_path / "data", "--to", "megatron", "--output", tmp_path / "files").refused("damaged")
    assert list((tmp_path / "files").iterdir()) == []


@needs_peer_samples
def test_megatron_deepspeeds_own_pairs(tmp_path):
    found = imported(PEER_SAMPLES / "ag_news_prompt", tmp_path / "out", "--vocab-size", 250_680, "--eos-id", 2).json
    (pairs,) = open_dataset(tmp_path / "out").batches()
    assert (found["documents"], pairs.prefix.sum(), pairs.targets.sum(), pairs.tokens.max()) == (
        100,
        5945,
        244,
        250_627,
    )
    assert tokenmill("export", tmp_path / "out", "--to", "megatron", "--output", tmp_path).ok
    for theirs in PEER_SAMPLES.glob("ag_news_prompt_*"):
        assert (tmp_path / theirs.name.replace("ag_news_prompt", "train")).read_bytes() == theirs.read_bytes()


@pytest.mark.slow
@pytest.mark.hub
@needs_peer_samples
@pytest.mark.parametrize("name", ["lorem_ipsum.pbin", "lorem_ipsum_v0.2.0.pbin"])
def test_modalities_own_files(tmp_path, hub, name):
    gpt2 = hub("openai-community/gpt2")
    assert imported(PEER_SAMPLES / name, tmp_path / "theirs", "--tokenizer", gpt2).json["tokens"] == 7989
    assert pack(PEER_SAMPLES / "lorem_ipsum.jsonl", tmp_path / "ours", tokenizer=gpt2).ok
    assert documents_of(tmp_path / "theirs") == documents_of(tmp_path / "ours")
    assert tokenmill("export", tmp_path / "theirs", "--to", "modalities", "--output", tmp_path).ok

    class NoGlobals(pickle.Unpickler):
        def find_class(self, module, name):
            raise AssertionError(name)

    with open(tmp_path / "train.pbin", "rb") as ours, open(PEER_SAMPLES / "lorem_ipsum.pbin", "rb") as theirs:
        assert ours.read(12 + 2 * 7989) == theirs.read(12 + 2 * 7989)
        assert NoGlobals(ours).load() == NoGlobals(theirs).load()
