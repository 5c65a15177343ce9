"""The examples of docs/extending.md, each added to a copy of the source."""

import gzip
import re
import shutil

import pytest

from tests.support.commands import pack_arguments, spawn
from tests.support.files import ROOT, archive, documents_of, expected_ids, put
from tokenmill import open_dataset, query, why


def extended_source(folder, heading):
    """Copy the source, and apply a section's code. A block's first line names its file, which a diff adds lines to."""
    for package in ("schemas", "formats", "pipelines"):
        shutil.copytree(ROOT / package, folder / package)
    section = (ROOT / "docs/extending.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for language, name, code in re.findall(r"(?s)```(python|diff)\n# (\S+)\n(.*?)```", section):
        if language == "diff":
            text = (folder / name).read_text()
            for hunk in code.strip("\n").split("\n\n"):
                old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", hunk + "\n")) for sign in "-+")
                assert text.count(old) == 1, old
                text = text.replace(old, new)
            code = text
        (folder / name).write_text(code)
    return folder


def subtitles(*texts):
    cues = (b"%d\n00:0%d.000 --> 00:09.000\n%b\n" % (number, number, text) for number, text in enumerate(texts))
    return b"\n".join([b"WEBVTT\n", b"NOTE no cue\n", *cues])


@pytest.fixture(scope="module")
def with_webvtt(tmp_path_factory):
    source = extended_source(tmp_path_factory.mktemp("source"), "A file format")
    return lambda *arguments: spawn("tokenmill", *arguments, cwd=source)


def test_a_file_format_is_read_from_folders_compressed_files_and_archives(tmp_path, with_webvtt):
    put(tmp_path / "in/a.vtt", subtitles(b"one", b"two\nlines", b"\xff", b"late"))
    put(tmp_path / "in/b.en.vtt.gz", gzip.compress(subtitles(b"three")[:9]) + gzip.compress(subtitles(b"three")[9:]))
    put(tmp_path / "in/c-no-suffix", subtitles(b"four").replace(b"\n", b"\r\n"))
    put(tmp_path / "in/d.jsonl", [{"text": "five", "start": ""}])
    put(tmp_path / "in/notes.txt", b"No data.")
    put(tmp_path / "more.tar", archive({"WEBVTT/e.vtt": subtitles(b"six")}, "w"))
    inputs, out = [tmp_path / "in", tmp_path / "more.tar"], tmp_path / "out"
    flags = ("--where", 'start != "00:03.000"', "--on-error", "skip", "--max-rejected", 0.2)

    assert with_webvtt(*pack_arguments(inputs, out, *flags)).json["passed_over"] == 1
    assert documents_of(out) == expected_ids(["one", "two\nlines", "three", "four", "five", "six"])
    assert open_dataset(out).origin(1) == ("a.vtt", 2)
    assert [why(out, f"a.vtt:{cue}").fate for cue in (3, 4)] == ["rejected", "dropped"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "told"),
    [(subtitles(b"a", b"\xff"), "talk.vtt, cue 2: it is not"), (b"\x89PNG\0", "Give JSON, WebVTT, CSV, Parquet")],
    ids=["a bad record", "an unknown file"],
)
def test_messages_know_the_file_format(tmp_path, with_webvtt, data, told):
    with_webvtt(*pack_arguments(put(tmp_path / "talk.vtt", data), tmp_path / "out")).refused(told)


@pytest.mark.slow
def test_a_curator_has_its_flag_its_reason_and_its_column(tmp_path):
    source = extended_source(tmp_path / "source", "A curator")
    records, out = put(tmp_path / "a.jsonl", ["Quiet words", "LOUD WORDS", "ΔΥΝΑΤΑ", "静か"]), tmp_path / "out"
    result = spawn("tokenmill", *pack_arguments(records, out, "--max-capitals", 0.5), cwd=source).json
    assert (result["dropped_by"], result["settings"]["curation"]) == ({"capitals": 2}, [{"max_capitals": 0.5}])
    assert documents_of(out) == expected_ids(["Quiet words", "静か"])
    rows = query(out, "SELECT reason, capitals FROM records ORDER BY line")
    assert [tuple(row.values()) for row in rows] == [(None, 1 / 11), ("capitals", 0.9), ("capitals", 1), (None, 0)]
    assert "--max-capitals" in spawn("tokenmill", "curate", "--help", cwd=source).ok.out
