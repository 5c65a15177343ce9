"""Each test takes a remedy out of a message, and follows it."""

import gzip
import json
import re
import shutil
import subprocess

import pytest

import tokenmill
from pipelines.read.inputs import find_sources
from schemas.errors import InputError, SettingsError
from tests.support.files import TOKENIZER, archive, arrow_of, documents_of, expected_ids, jsonl, parquet_of, put
from tests.support.readers import all_values
from tests.support.without_beam import pack

TEXTS = ["café €5", "naïve"]
TABLE = "id;text\r\n1;café €5\r\n2;naïve\r\n"
LINES = jsonl(TEXTS).decode()
SPLITS = {"train": [{"text": "a"}], "test": [{"text": "b"}]}
LATE = 'id,text\n1,"a\\\\b"\n' + "1,a\n" * 40

# A file, and the texts that each flag in its message gives.
FLAGS = {
    "ansi.csv": (TABLE.encode("cp1252"), {"--encoding cp1252": TEXTS}),
    "ansi.jsonl.gz": (gzip.compress(LINES.encode("cp1252")), {"--encoding cp1252": TEXTS}),
    "ansi.json": (f'{{"data": [{jsonl(TEXTS[:1]).decode()}]}}'.encode("cp1252"), {"--encoding cp1252": TEXTS[:1]}),
    "ansi.txt": (TEXTS[0].encode("cp1252"), {"--encoding cp1252": TEXTS[:1]}),
    "ansi.zip": (archive({"a.csv": TABLE.encode("cp1252")}), {"--encoding cp1252": TEXTS}),
    "no-bom.jsonl": (LINES.encode("utf-16-le"), {"--encoding utf-16-le": TEXTS}),
    "no-bom.csv": (TABLE.encode("utf-16-le"), {"--encoding utf-16-le": TEXTS}),
    "two-ways.tsv": (
        b'id\ttext\n1\t"a\n2\tb"\n',
        {"--quoting none": ['"a', 'b"'], "--quoting doubled": ["a\n2\tb"]},
    ),
    "stray.csv": (b'id,text\n1,"a" b\n', {"--quoting none": ['"a" b']}),
    "unclosed.csv": (b'id,text\n1,"a\n2,b\n', {"--quoting none": ['"a', "b"]}),
    "late.csv": (f'{LATE}2,"\\"b\\""\n'.encode(), {"--quoting backslash": ["a\\b", *"a" * 40, '"b"']}),
    "splits.json": (json.dumps(SPLITS).encode(), {"--records-key train": ["a"], "--records-key test": ["b"]}),
    "both.json": (
        json.dumps({"text": "about", "data": SPLITS["train"]}).encode(),
        {"--records-key data": ["a"], "--records-key .": ["about"]},
    ),
    "pages.jsonl": (jsonl([{"page": 1, "items": SPLITS["train"]}] * 2), {"--records-key items": ["a", "a"]}),
    "commas.txt": (b"id,text\n1,a\n2,b\n", {"--read-as table": ["a", "b"], "--read-as text": ["id,text\n1,a\n2,b\n"]}),
    "titled.txt": (b"Notes\n\nid\ttext\n1\ta\n", {"--read-as table": ["a"]}),
    "table.tab": (b"id\ttext\n1\ta\n", {"--read-as table": ["a"]}),
    "page.rst": (b"Otters\n======\n", {"--read-as text": ["Otters\n======\n"]}),
}


def refusal(*inputs, **options):
    with pytest.raises(InputError) as raised:
        all_values(*inputs, **options)
    return str(raised.value)


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_that_a_message_names_reads_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pipelines.read.delimited._QUOTING_BYTES", 100)
    data, results = FLAGS[name]
    message = refusal(put(tmp_path / name, data))
    for words, texts in results.items():
        assert words in message
        flag, value = words.split()
        assert all_values(tmp_path / name, **{flag[2:].replace("-", "_"): value}) == texts


def test_a_table_in_txt_without_the_field_leads_to_it(tmp_path):
    path = put(tmp_path / "a.txt", "id\tbody\r\n1\ta\r\n2\tb\r\n".encode("utf-16"))
    assert "looks like a table with a header (give --read-as table" in refusal(path)
    assert "fields found: id, body; choose one with --text-field" in refusal(path, read_as="table")
    assert pack(path, tmp_path / "out", "--text-field", "body").ok
    assert documents_of(tmp_path / "out") == expected_ids("ab")


@pytest.mark.parametrize(
    "text",
    ["Q:\tWhy?\nA:\tSo.\nQ:\tAnd?\n", "\tIndented.\n\tAgain.\n\tMore.\n", "Images, text\nare in it.\n", "text\na\n"],
)
def test_prose_is_no_table(tmp_path, text):
    assert all_values(put(tmp_path / "a.txt", text.encode())) == [text]


def test_a_wrong_key_is_answered_with_those_that_work(tmp_path):
    path = put(tmp_path / "a.json", json.dumps(SPLITS).encode())
    keys = re.search(r"one of: (.*)\.", refusal(path, records_key="data"))[1].split(", ")
    assert [all_values(path, records_key=key) for key in keys] == [["a"], ["b"]]


def test_rows_without_names_are_answered_with_the_orient(tmp_path):
    assert 'orient="records"' in refusal(put(tmp_path / "a.json", b'[[1,"a"],[2,"b"]]'))
    assert 'orient="records"' in refusal(put(tmp_path / "a.json", b'[\n  [\n    1,\n    "a"\n  ]\n]'))


def test_a_wrong_encoding_is_placed_or_refused_at_once(tmp_path):
    path = put(tmp_path / "a.csv", b"text\n" + b"a\n" * 50_000 + b"\x81\n")
    assert "is not valid cp1252 (character maps to <undefined>, at byte 100,006)" in refusal(path, encoding="cp1252")
    for name in ("ansi", "hex"):
        with pytest.raises(SettingsError, match=f"--encoding cannot be '{name}'"):
            tokenmill.check(path, tokenizer=TOKENIZER, encoding=name)


def test_a_byte_order_mark_and_a_binary_format_ignore_the_encoding(tmp_path):
    files = {"a.csv": TABLE.encode("utf-8-sig"), "b.csv": TABLE.encode("utf-16"), "c.arrow": arrow_of(text=TEXTS)}
    paths = [put(tmp_path / name, data) for name, data in {**files, "d.pq": parquet_of(text=TEXTS)}.items()]
    assert all_values(*paths, encoding="cp1252") == TEXTS * 4


def test_a_second_byte_that_is_a_backslash_or_a_bar_is_neither(tmp_path):
    assert all_values(put(tmp_path / "a.jsonl", jsonl(["表ソ"]).decode().encode("cp932")), encoding="cp932") == ["表ソ"]
    assert all_values(put(tmp_path / "a.csv", "id|text\n1|ポ\n".encode("cp932")), encoding="cp932") == ["ポ"]


@pytest.mark.parametrize(
    ("name", "data", "flag", "results"),
    [
        ("a.jsonl", b'{"text": "\xe9"}\n', "--encoding", {"cp1252": ["é"], "windows-1251": ["й"]}),
        ("a.csv", b'id,text\n1,"a"\n', "--quoting", {"doubled": ["a"], "none": ['"a"']}),
        ("a.json", json.dumps(SPLITS).encode(), "--records-key", {"train": ["a"], "test": ["b"]}),
        ("a.txt", b"text\na", "--read-as", {"table": ["a"], "text": ["text\na"]}),
    ],
    ids=range(4),
)
def test_a_rerun_with_another_setting_keeps_no_old_text(tmp_path, name, data, flag, results):
    path = put(tmp_path / name, data)
    for value, texts in results.items():
        assert pack(path, tmp_path / "out", flag, value).json["tasks"] == {"run": 1, "reused": 0}
        assert documents_of(tmp_path / "out") == expected_ids(texts)


def test_the_command_for_carriage_returns(tmp_path):
    message = refusal(put(tmp_path / "it's mine.jsonl", jsonl(TEXTS).replace(b"\n", b"\r")))
    subprocess.run(message.partition("Convert it: ")[2], shell=True, check=True, cwd=tmp_path)
    assert all_values(tmp_path / "converted.jsonl") == TEXTS


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_the_command_for_an_indented_record_among_lines(tmp_path):
    data = jsonl("a") + json.dumps({"text": "b"}, indent=2).encode()
    command = re.search("`(.*)`", refusal(put(tmp_path / "a.jsonl", data)))[1]
    mended = subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout
    assert all_values(put(tmp_path / "b.jsonl", mended)) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.txt", "deep/A.TXT", "a.txt.gz", "a.md"])
def test_the_glob_for_what_was_passed_over(tmp_path, name):
    put(tmp_path / name, gzip.compress(b"a") if name.endswith(".gz") else b"a")
    put(tmp_path / ".hidden/b.csv", b"text\nb\n")
    glob = re.search("a glob such as '(.*)'", refusal(tmp_path))[1]
    assert all_values(glob.replace("FOLDER", str(tmp_path))) == ["a"]


def test_the_names_of_what_was_passed_over(tmp_path):
    put(tmp_path / "a.zip", archive({"a.jsonl": ["a"], "b.csv": b"text\nb\n", "_c.jsonl": ["c"]}))
    (warning,) = find_sources([str(tmp_path)], []).warnings
    names = re.search(r"like data: (.*)\. Name them as INPUT", warning)[1].split(", ")
    assert all_values(*(tmp_path / name for name in names)) == ["b", "c"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": jsonl(["a" * 9000])},
        {"a.json": json.dumps([{"text": "a" * 9000}]).encode()},
        {"a.json": json.dumps({"data": [{"text": "a" * 9000}]}).encode()},
        {"a.csv": b"text\n" + b"a" * 9000},
        {"a.txt": b"a" * 9000},
        {"a.parquet": parquet_of(text=["a" * 9000])},
    ],
    ids=range(6),
)
def test_a_higher_limit(tmp_path, files):
    (path,) = (put(tmp_path / name, data) for name, data in files.items())
    assert "aise --max-record-size" in refusal(path, max_record=5000)
    assert all_values(path, max_record=10_000) == ["a" * 9000]


def test_renaming_unpacking_and_decompressing(tmp_path):
    path = put(tmp_path / "in/a.jsonl.gz", archive({"a.jsonl": ["a"]}, "w:gz"))
    assert "Rename it to end in .zip or .tar" in refusal(path.parent)
    path.rename(path.with_suffix(".tar"))
    assert all_values(path.parent) == ["a"]

    nested = put(tmp_path / "nested.zip", archive({"inner.xz": archive({"b.txt": b"b"}, "w:xz")}))
    shutil.unpack_archive(re.search("Unpack (.*), and give the folder", refusal(nested))[1], tmp_path / "unpacked")
    assert all_values(tmp_path / "unpacked") == ["b"]

    data = parquet_of(text=["c"])
    assert "compressed once more on the outside: undo" in refusal(put(tmp_path / "c.gz", gzip.compress(data)))
    assert all_values(put(tmp_path / "c", data)) == ["c"]


def test_a_table_in_txt_is_known_with_any_names_and_long_rows(tmp_path):
    assert all_values(put(tmp_path / "a.txt", b"No.\t2024\tText\n1\t2\ta\n")) == ["a"]
    assert "--read-as table" in refusal(put(tmp_path / "a.txt", b"body\tid\n" + (b"a" * 9000 + b"\t1\n") * 3))


def test_check_takes_the_flags_and_a_late_bad_record_names_one(tmp_path):
    path = put(tmp_path / "a.csv", b"text\n" + b"plain\n" * 300_000 + "café\n".encode("cp1252"))
    pack(path, tmp_path / "out").refused("line 300002", "--encoding cp1252")
    path = put(tmp_path / "b.csv", TABLE.encode("cp1252"))
    assert tokenmill.check(path, tokenizer=TOKENIZER, encoding="cp1252").example.before in TEXTS
