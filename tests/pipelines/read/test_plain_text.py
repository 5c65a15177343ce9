"""Text files, and which files of a folder or a glob are read."""

import gzip

import pytest

from pipelines.read.inputs import find_sources
from tests.support.commands import pack_arguments
from tests.support.files import TOKENIZER, documents_of, expected_ids, jsonl, put
from tests.support.readers import read, values_in
from tests.support.without_beam import pack, tokenmill
from tokenmill import open_dataset

TEXT = "# Otters\n\nThey hold hands. 你好\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", TEXT.encode()),
        ("A.MD", TEXT.encode()),
        ("windows.txt", b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode()),
        ("notepad.txt", TEXT.encode("utf-16")),
        ("a.md.gz", gzip.compress(TEXT.encode())),
    ],
    ids=["plain", "upper case", "windows", "UTF-16", "compressed"],
)
def test_a_file_is_a_document(tmp_path, name, data):
    assert read(put(tmp_path / name, data), task_size=5) == [(1, TEXT)]


@pytest.mark.parametrize(
    "text", ["{{Infobox}}\nOtter\n", '["Otter"](otter.md)\n', "<html> is a tag\n", '{"a": 1}\nis JSON,\nas is 1.\n']
)
def test_text_that_starts_like_something_else_is_text(tmp_path, text):
    assert values_in(put(tmp_path / "a.md", text.encode())) == [text]


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.csv", "a.txt.gz"])
@pytest.mark.parametrize("texts", [["one"], ["one", "two"], ["long " * 2000, "two"]])
def test_jsonl_stays_jsonl(tmp_path, name, texts):
    data = gzip.compress(jsonl(texts)) if name.endswith(".gz") else jsonl(texts)
    assert values_in(put(tmp_path / name, data), task_size=20) == texts


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\ncaf\xe9", "byte 0xe9 in line 2"),
        (TEXT.encode("utf-16-le"), "UTF-16"),
        (b"\x89PNG\0\0", "binary data"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"word " * 5000, "is one document, and is over"),
    ],
    ids=range(5),
)
def test_what_is_no_text_is_named(tmp_path, data, cause):
    pack(put(tmp_path / "a.txt", data), tmp_path / "out", "--max-record-size", 20_000).refused("a.txt", cause)


def test_a_folder_of_texts_needs_a_glob_and_says_so(tmp_path):
    for name in ("a.md", "deep/README.md"):
        put(tmp_path / "in" / name, f"{name}\n".encode())
    pack(tmp_path / "in", tmp_path / "out").refused("a.md", "'FOLDER/**/*.md'")
    assert pack(tmp_path / "in/**/*.md", tmp_path / "out", "--text-field", "any").ok
    assert documents_of(tmp_path / "out") == expected_ids(["a.md\n", "deep/README.md\n"])
    assert open_dataset(tmp_path / "out").origin(1) == ("deep/README.md", 1)
    assert tokenmill("check", tmp_path / "in/*.md", "--tokenizer", TOKENIZER, "--json").json["sampled_records"] == 1


FILES = {
    "a.jsonl": jsonl(["a"]),
    "b.txt": jsonl(["b"]),
    "c.csv": b"text\nc\n",
    "d.tsv.gz": gzip.compress(b"text\nd\n"),
    "e.txt": b"e",
    "f.md": b"f",
}


@pytest.mark.parametrize(
    ("present", "glob", "chosen"),
    [
        ("abcdef", "", "ab"),
        ("abcdef", "*", "ab"),
        ("cdef", "", "cd"),
        ("cdef", "*", "cd"),
        ("ef", "*", "ef"),
        ("abcdef", "*.txt", "be"),
        ("abcdef", "*.csv", "c"),
    ],
)
def test_records_displace_tables_and_tables_displace_texts(tmp_path, present, glob, chosen):
    for name, data in FILES.items():
        if name[0] in present:
            put(tmp_path / name, data)
    assert "".join(source.name[0] for source in find_sources([str(tmp_path / glob)], []).sources) == chosen


def test_other_files_leave_a_folders_id_alone_and_the_summary_says_how_to_read_them(tmp_path):
    put(tmp_path / "in/a.jsonl", ["a"])
    alone = pack(tmp_path / "in", tmp_path / "out").json["id"]
    for name in ("c.csv", "e.txt", "f.md"):
        put(tmp_path / "in" / name, FILES[name])
    result = tokenmill(*(word for word in pack_arguments(tmp_path / "in", tmp_path / "out") if word != "--json")).ok
    assert open_dataset(tmp_path / "out").id == alone
    assert "though named like data: c.csv" in result.err
    assert "3 files: c.csv, e.txt, f.md. To read one, give it as INPUT, or a glob" in " ".join(result.out.split())
