"""Text, columns and origins come out again, and a copy to publish has nothing else."""

import json

import pyarrow.parquet
import pytest

import tokenmill
from tests.support.commands import tokenmill as command
from tests.support.curation import made_up, rewrapped, texts_of
from tests.support.files import SAMPLE, SENTENCEPIECE, STORIES, put
from tests.support.pages import as_parquet, packed, pages, rows, stored_text
from tests.support.sentence_pieces import LIKE_T5, trained_model
from tests.support.without_beam import pack

TEXTS = ["def f():\r\n\treturn  1\n", " 日本語の文。\u2028", "<|endoftext|> \x00 e\u0301 🙂", "مرحبا\n\n"]


def exported(url, folder, *flags):
    assert command("export", url, "--to", "jsonl", "--output", folder, *flags).ok
    return [
        json.loads(line) for path in sorted(folder.glob("train/*.jsonl")) for line in path.read_bytes().splitlines()
    ]


def test_jsonl_has_the_very_text_and_packs_to_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("formats.peers.jsonl._FILE_DOCUMENTS", 3)
    records = [{"text": text, "meta": {"n": number}} for number, text in enumerate(TEXTS)]
    out = packed(put(tmp_path / "a.jsonl", records), tmp_path / "out", keep_field="meta", shard_size=40)
    expected = [record | {"file": "a.jsonl", "line": line} for line, record in enumerate(records, 1)]
    assert exported(out, tmp_path / "text") == expected
    assert texts_of(packed(tmp_path / "text/train", tmp_path / "again")) == texts_of(out)

    command("export", out, "--to", "jsonl", "--output", tmp_path / "text").refused("--overwrite")
    smaller = packed(put(tmp_path / "b.jsonl", ["one"]), tmp_path / "smaller")
    assert [row["text"] for row in exported(smaller, tmp_path / "text", "--overwrite")] == ["one"]
    own = put(tmp_path / "mine/train/train-00000.jsonl", ["raw"])
    command("export", out, "--to", "jsonl", "--output", tmp_path / "mine", "--overwrite").refused(
        own, "no export wrote"
    )


def test_a_sentencepiece_model_that_keeps_all_gives_the_very_text(tmp_path):
    tokenmill.pack(put(tmp_path / "a.jsonl", TEXTS), output=tmp_path / "out", tokenizer=SENTENCEPIECE)
    assert [row["text"] for row in exported(tmp_path / "out", tmp_path / "text")] == TEXTS


@pytest.mark.parametrize("is_like_t5", [False, True])
def test_a_tokenizer_that_loses_text_is_refused_unless_told(tmp_path, is_like_t5):
    options = {"tokenizer": put(tmp_path / "t5.model", trained_model(**LIKE_T5))} if is_like_t5 else {"lowercase": True}
    source = put(tmp_path / "a.jsonl", ["One  Two\nThree"])
    tokenmill.pack(source, output=tmp_path / "out", **{"tokenizer": SAMPLE / "tokenizer.json"} | options)
    command("export", tmp_path / "out", "--to", "jsonl", "--output", tmp_path / "text").refused(
        "loses", "--allow-lossy"
    )
    assert not (tmp_path / "text").exists()
    assert exported(tmp_path / "out", tmp_path / "text", "--allow-lossy")[0]["text"] != "One  Two\nThree"


def test_a_chat_comes_with_the_spans_that_take_loss(chat_data, tmp_path):
    chats = (SAMPLE / "chats.jsonl").read_text().splitlines()
    for row in exported(chat_data, tmp_path)[:20]:
        turns = json.loads(chats[row["line"] - 1])["messages"]
        spans = [row["text"][start:stop].removesuffix("<|im_end|>") for start, stop in row["loss_spans"]]
        assert spans == [turn["content"] for turn in turns if turn["role"] == "assistant"]


def test_parquet_has_the_columns_and_origins_and_imports_again(tmp_path):
    records = [record | {"labels": "a tag"} for record in pages(30)]
    out = packed(as_parquet(tmp_path / "a.parquet", records), tmp_path / "out", keep_field="*", shard_size="2kB")
    (file,) = tokenmill.export(out, to="parquet", output=tmp_path / "ids").files
    table, data = pyarrow.parquet.read_table(file), tokenmill.open_dataset(out)
    assert table.column_names == ["input_ids", "file", "line", "url", "language", "score", "field_labels"]
    assert table["input_ids"].to_pylist() == [ids.tolist() for ids in data]
    assert table.select(["file", "line", "url"]).equals(data.columns("file", "line", "url"))
    tokenmill.import_(file, output=tmp_path / "again", tokenizer=SAMPLE / "tokenizer.json")
    assert texts_of(tmp_path / "again") == texts_of(out)


def test_a_copy_to_publish_has_one_version_a_card_and_no_dropped_text_or_path(tmp_path):
    records = [*pages(20), {"text": "zq marker", "url": "zq-marker"}, {"text": rewrapped(pages(20)[1]["text"])}]
    bench = put(tmp_path / "bench.jsonl", [{"question": "zq marker " + made_up(77, 30)}])
    put(tmp_path / "in/<b>|`a.jsonl", [*records, {"text": made_up(77, 30)}])
    flags = ("--keep-field", "url", "--min-tokens", 12, "--dedup", "near", "--decontaminate", bench)
    assert pack(tmp_path / "in", tmp_path / "out", *flags).ok
    put(tmp_path / "in/b.jsonl", [made_up(99)])
    summary = pack(tmp_path / "in", tmp_path / "out", *flags).json
    assert "zq marker" in stored_text(tmp_path / "out")

    public = tmp_path / "public"
    arguments = ("export", tmp_path / "out", "--to", "tokenmill", "--output", public, "--json")
    assert command(*arguments).json["files"] == [f"{public}/manifest.json", f"{public}/README.md"]
    assert {path.name for path in public.iterdir()} == {
        *("README.md", "manifest.json", "manifests", "tables", "shards", "tokenizers", "drops", "columns")
    }
    assert tokenmill.gc(public, keep=1, grace=0).files == {}
    assert "marker" not in stored_text(public)
    assert str(tmp_path) not in stored_text(public)
    assert texts_of(public) == texts_of(tmp_path / "out")
    for sql in ("FROM documents", "SELECT file, line, reason FROM drops"):
        assert rows(public, sql) == rows(tmp_path / "out", sql)
    card = (public / "README.md").read_text()
    assert f"# Dataset {tokenmill.verify(public).id}" in card
    assert "| `` <b>\\|`a.jsonl `` |" in card
    assert f"| `contaminated` | -1 | -{summary['dropped_tokens']['contaminated']} |" in card
    assert '"min_tokens": 12' in card

    command(*arguments).refused("--overwrite")
    plain = packed(STORIES, tmp_path / "plain")
    tokenmill.export(plain, to="tokenmill", output=public, overwrite=True)
    assert tokenmill.verify(public).id == tokenmill.verify(plain).id
    assert tokenmill.gc(public, keep=1, grace=0).files == {}
    for taken in (tmp_path / "out", public):
        command("export", public, "--to", "tokenmill", "--output", taken, "--overwrite").refused("another --output")


def test_a_copy_to_publish_does_not_name_what_its_conditions_removed(tmp_path):
    source = put(tmp_path / "a.jsonl", [{"text": "t", "who": who, "n": 2} for who in ("a", "zq1", "zq2", "zq'3")])
    raw = packed(source, tmp_path / "raw", keep_field="*", where=["who != zq1", "n >= 1"])
    tokenmill.curate(
        raw, output=tmp_path / "cut", where="who not in [zq2]", select="who != 'zq''3' AND who != $$zq4$$ AND n < 9"
    )
    tokenmill.export(tmp_path / "cut", to="tokenmill", output=tmp_path / "public")
    assert "zq" not in (tmp_path / "public/README.md").read_text() + (tmp_path / "public/manifest.json").read_text()
    settings = tokenmill.verify(tmp_path / "public").settings
    assert [condition["value"] for condition in settings["where"]] == ["...", 1]
    assert settings["curation"][0]["select"] == ["who != '...' AND who != '...' AND n < 9"]
