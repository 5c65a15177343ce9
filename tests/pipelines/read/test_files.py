"""Files as users bring them. "Same" means the documents that the clean file gives."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.read.inputs import find_sources
from schemas.errors import InputError
from tests.support import commands
from tests.support.commands import pack_arguments, spawn
from tests.support.files import documents_of, expected_ids, jsonl, put, stories
from tests.support.readers import read
from tests.support.without_beam import pack
from tokenmill import open_dataset

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = [*stories(6), "line\u2028separators\u2029and\u0085more", "😀 你好\r\n\x0b\x0c"]
CLEAN = jsonl(TEXTS)
CODECS = {"gzip": gzip.compress, "zstd": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def parquet(column, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(column)), "text": column}), file, **options)
    return file.getvalue()


SAME = {
    **{f"{name}.jsonl": compress(CLEAN) for name, compress in CODECS.items()},
    **{
        f"joined-{name}.json.gz": compress(CLEAN[:99]) + compress(b"") + compress(CLEAN[99:])
        for name, compress in CODECS.items()
    },
    "plain.gz": CLEAN,
    "UPPER.JSONL": CLEAN,
    "long.jsonl.zstd": long_window(CLEAN),
    "skippable.zst": b"\x50\x2a\x4d\x18\x02\0\0\0ab" + zstd.compress(CLEAN),
    "padded.gz": gzip.compress(CLEAN) + bytes(512),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined-boms.jsonl": b"".join(b"\xef\xbb\xbf" + jsonl([text]) for text in TEXTS),
    "utf-16.jsonl": CLEAN.decode().encode("utf-16"),
    "utf-16-be.jsonl.gz": gzip.compress(f"\ufeff{CLEAN.decode()}".encode("utf-16-be")),
    "utf-32.jsonl": CLEAN.decode().encode("utf-32"),
    "indented.jsonl": "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TEXTS).encode(),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "mixed.jsonl": CLEAN.replace(b"\n", b"\r\n", 3),
    "unended.jsonl": CLEAN[:-1],
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\r\n"),
    "string.parquet": parquet(pyarrow.array(TEXTS)),
    "large.parquet": parquet(pyarrow.array(TEXTS, pyarrow.large_string()), row_group_size=1),
    "dictionary.parquet": parquet(pyarrow.array(TEXTS).dictionary_encode(), row_group_size=3),
    "binary.parquet": parquet(pyarrow.array([text.encode() for text in TEXTS])),
}


@pytest.mark.parametrize("task_size", [300, 10**9])
@pytest.mark.parametrize("name", SAME)
def test_same(tmp_path, name, task_size):
    assert [text for _, text in read(put(tmp_path / name, SAME[name]), task_size)] == TEXTS


def test_a_folder_of_all_those_packs_to_the_tokenizers_own_ids(tmp_path):
    for name, data in SAME.items():
        put(tmp_path / "in" / name, data)
    found = commands.pack(tmp_path / "in", tmp_path / "out", "--task-size", 1000).json
    assert found["records"]["read"] == len(SAME) * len(TEXTS)
    assert documents_of(tmp_path / "out") == expected_ids(TEXTS) * len(SAME)


@given(st.lists(st.text(max_size=30), min_size=1, max_size=12), st.integers(1, 200), st.integers(1, 100), st.booleans())
def test_any_task_and_batch_size_gives_each_line_once_with_its_number(
    tmp_path_factory, texts, task_size, batch_bytes, ended
):
    data = b"".join(jsonl([text]) if text else b"\n" for text in texts) + jsonl(["end"])
    path = put(tmp_path_factory.mktemp("any") / "a.jsonl", data if ended else data[:-1])
    assert read(path, task_size, batch_bytes) == [(line, text) for line, text in enumerate([*texts, "end"], 1) if text]


def test_a_task_size_of_one_byte_packs(tmp_path):
    assert (
        pack(put(tmp_path / "a.jsonl", ["😀", "你好"]), tmp_path / "out", "--task-size", 1).json["tasks"]["run"] == 36
    )
    assert documents_of(tmp_path / "out") == expected_ids(["😀", "你好"])


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_file_cut_anywhere_or_damaged_is_never_a_shorter_one(tmp_path, codec):
    first, second = CODECS[codec](jsonl(TEXTS[:1])), CODECS[codec](jsonl(TEXTS[1:2]))
    cuts = [(first + second)[:length] for length in range(6, len(first + second)) if length != len(first)]
    for data in [*cuts, first + b"X" + second[1:]]:
        with pytest.raises(InputError, match=r"cut\.jsonl"):
            read(put(tmp_path / "cut.jsonl", data))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.decode().encode("utf-16-le"), "UTF-16"),
        (gzip.compress(CLEAN.decode().encode("utf-16-be")), "UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "CR-only"),
        (CLEAN + json.dumps({"text": "a"}, indent=2).encode(), "several lines"),
        (b"```json\n" + CLEAN, "code fence"),
        (b"# exported\n" + CLEAN, "comment"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>403</html>\n", "HTML"),
        (gzip.compress(CLEAN)[:-4], "cut short"),
        (SAME["string.parquet"][:-9], "cut short or damaged"),
        (b"PK\x03\x04" + bytes(40), "archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_jsonl_is_named(tmp_path, data, cause):
    pack(put(tmp_path / "odd.jsonl", data), tmp_path / "out", "--on-error", "skip").refused("odd.jsonl", cause)
    assert not (tmp_path / "out/manifest.json").exists()


def test_each_file_once_in_a_stable_order(tmp_path):
    folder = tmp_path / "corpus [v1] *"
    names = ["a/part.jsonl", "b/part.jsonl", "b/с пробелом::x#1.jsonl", "c/part-00000"]
    for name in reversed(names):
        put(folder / name, [name])
    (folder / "z.jsonl").symlink_to(folder / names[0])
    (folder / "a/loop").symlink_to(folder)
    for patterns in (
        [folder],
        [folder / "**"],
        [folder / "*/*"],
        [folder / "b/part.jsonl", folder, folder / "[ab]/*.jsonl"],
    ):
        assert [source.name for source in find_sources(map(str, patterns), []).sources] == names
    assert [source.name for source in find_sources([str(folder / name) for name in names[1::-1]], []).sources] == names[
        :2
    ]


@pytest.mark.slow
def test_an_ascii_locale_gives_the_same_dataset(tmp_path):
    put(tmp_path / "вход/данные.jsonl", TEXTS)
    put(tmp_path / "вход" / os.fsdecode(b"caf\xe9.jsonl"), TEXTS)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    there = spawn("tokenmill", *pack_arguments(tmp_path / "вход", tmp_path / "выход"), env=ascii_only)
    assert there.json["id"] == pack(tmp_path / "вход", tmp_path / "out").json["id"]
    assert "\\u4f60" in spawn("tokenmill", "show", tmp_path / "выход", "--doc", 15, env=ascii_only).ok.out
    assert open_dataset(tmp_path / "выход").origin(15).file == "данные.jsonl"


def test_what_is_not_data_is_passed_over_and_counted_the_output_too(tmp_path):
    put(tmp_path / "a.jsonl", TEXTS)
    for name in ("README.md", "_SUCCESS", ".DS_Store", "LICENSE", "dataset_info.json", ".cache/b.jsonl"):
        put(tmp_path / name, b"{}" if "json" in name else b"words")
    first, second = (pack(tmp_path, tmp_path / "packed") for _ in range(2))
    assert (first.json["passed_over"], first.json["documents"]) == (6, len(TEXTS))
    assert ".cache/b.jsonl" in first.err
    assert second.json["id"] == first.json["id"]
    assert second.json["passed_over"] > 6


def test_validation_files_among_the_inputs_and_empty_ones_are_warned_of(tmp_path):
    put(tmp_path / "c4/c4-train.00000.json", TEXTS[:5])
    put(tmp_path / "c4/c4-validation.00000.json", TEXTS[5:])
    put(tmp_path / "c4/latest.jsonl", b"")
    empty, held_out = pack(tmp_path / "c4", tmp_path / "all").ok.err.splitlines()[:2]
    assert "Empty" in empty
    assert "latest.jsonl" in empty
    assert held_out.endswith("trained on: c4-validation.00000.json. Give them to --val, or narrow INPUT.")
    assert "--val" not in pack(tmp_path / "c4", tmp_path / "split", "--val", tmp_path / "c4/*validation*").ok.err
    assert [documents_of(tmp_path / "split", name) for name in ("train", "val")] == [
        expected_ids(TEXTS[:5]),
        expected_ids(TEXTS[5:]),
    ]


def test_nothing_to_pack_leaves_no_manifest(tmp_path):
    pack([put(tmp_path / "a.jsonl", TEXTS), tmp_path / "*.parquet"], tmp_path / "out").refused("*.parquet")
    pack(tmp_path / "missing.jsonl", tmp_path / "out").refused("No file matches")
    pack(put(tmp_path / "empty.jsonl", ["", ""]), tmp_path / "out").refused("No usable record")
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.slow
def test_ten_thousand_small_files_make_a_few_shards(tmp_path):
    line = jsonl([" ".join(stories(7))])
    for number in range(10_000):
        (tmp_path / f"{number}.jsonl").write_bytes(line)
    found = pack(tmp_path, tmp_path / "out").json
    assert found["documents"] == 10_000
    assert found["shards"] == found["tasks"]["run"] <= 8
