"""`tokenmill find` against a search of the raw text."""

import random
import shutil

import psutil
import pytest

import tokenmill as library
from formats.search.pattern import MOST_BYTES
from tests.support.commands import pack, tokenmill
from tests.support.files import SENTENCEPIECE, TOKENIZER, flip, numbered, put, stories, write_dataset
from tokenmill import open_dataset

ODD = ["naïve Straße, 你好世界 😀😀😀", "def f(x):\n    return    x  # <|endoftext|> [red]", "aaaaa banana --flag"]


def places(result):
    return sorted((match.file, match.line) for match in result.matches)


def check_random_parts(folder, tokenizer, texts):
    put(folder / "in/a.jsonl", texts[:40])
    put(folder / "in/b.jsonl", texts[40:])
    assert pack(folder / "in", folder / "data", "--val-fraction", 0.2, "--shard-size", "3kB", tokenizer=tokenizer).ok
    lines = [("a.jsonl", number + 1) if number < 40 else ("b.jsonl", number - 39) for number in range(len(texts))]
    rng = random.Random(0)
    for text in rng.choices(texts, k=20) + texts[-3:] * 4:
        start = rng.randrange(len(text))
        part = text[start : start + rng.choice([1, 2, 5, 20, 200])]
        expected = [line for line, text in zip(lines, texts, strict=True) for _ in range(text.count(part))]
        result = library.find(folder / "data", part)
        assert (places(result), result.count) == (expected, len(expected)), part


@pytest.mark.parametrize(("tokenizer", "odd"), [(TOKENIZER, ODD), (SENTENCEPIECE, [])])
def test_any_part_of_a_text_is_found_wherever_it_is(tmp_path, tokenizer, odd, monkeypatch):
    monkeypatch.setattr("formats.search.shards._TOKENS_AT_ONCE", 300)
    check_random_parts(tmp_path, tokenizer, stories(90) + odd)


@pytest.mark.slow
@pytest.mark.hub
def test_the_same_with_gpt2s_tokens(tmp_path, hub):
    check_random_parts(tmp_path, hub("openai-community/gpt2"), stories(90) + ODD)


@pytest.mark.hub
@pytest.mark.parametrize("repository", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"])
def test_the_text_is_normalized_as_the_data_was(tmp_path, hub, repository):
    source = put(tmp_path / "a.jsonl", ["Other words.", "Well, the  Unbelievable\nOtter's den."])
    assert pack(source, tmp_path / "data", tokenizer=hub(repository)).ok
    for text in ("Well, the  Unbeli", "ievable\nOtter's", " den."):
        assert places(library.find(tmp_path / "data", text)) == [("a.jsonl", 2)]
    assert "has no token for" in library.find(tmp_path / "data", "den 😀").warnings[0]


def test_a_match_names_its_document_and_crosses_no_other(tmp_path):
    source = put(tmp_path / "a.jsonl", ["The Otter", "", "swam. The otter swam."])
    assert pack(source, tmp_path / "data", "--lowercase").ok
    found = tokenmill("find", tmp_path / "data", "OTTER SWAM", "--json").json
    token = found["matches"][0].pop("token")
    assert found == {"count": 1, "matches": [{"split": "train", "document": 1, "file": "a.jsonl", "line": 3}]}
    data = open_dataset(tmp_path / "data")
    assert data.decode(data[1][token:]).startswith(" otter swam")
    assert tokenmill("find", tmp_path / "data", "otterswam").ok.out == "Found 0 times.\n"


def test_a_limit_shortens_the_list_and_not_the_count(story_data):
    count = sum(text.count(" the ") for text in stories())
    shown = tokenmill("find", story_data, " the ").ok.out.splitlines()
    assert (len(shown), shown[-1]) == (21, f"Found {count:,} times. --limit lists more than 20.")
    assert shown[0].startswith("stories.jsonl:1  train document 0")
    assert len(tokenmill("find", story_data, " the ", "--json").json["matches"]) == count
    assert tokenmill("find", story_data, " the ", "--json", "--limit", 0).json == {"count": count, "matches": []}


def test_processes_find_what_threads_do_and_report_damage(story_data, tmp_path, monkeypatch):
    data = shutil.copytree(story_data, tmp_path / "data")
    expected = library.find(data, "tter lived")
    monkeypatch.setattr("formats.search.shards._TOKENS_FOR_PROCESSES", 0)
    monkeypatch.setattr("formats.search.shards.available_cores", lambda: 2)
    before = psutil.Process().children()
    assert library.find(data, "tter lived") == expected
    assert expected.count > 10
    largest = max(data.glob("shards/*"), key=lambda path: path.stat().st_size)
    flip(largest, 5000)
    tokenmill("find", data, "otter").refused(largest.name, "checksum")
    assert psutil.Process().children() == before


def test_on_an_object_store(s3, tmp_path):
    assert pack(put(tmp_path / "a.jsonl", stories(50)), s3, "--shard-size", "3kB").ok
    assert library.find(s3, "otter").count == sum(text.count("otter") for text in stories(50)) > 0


def test_what_cannot_be_searched_is_refused(story_data, tmp_path):
    tokenmill("find", story_data, "").refused("TEXT is empty")
    tokenmill("find", story_data, "caf\udce9").refused("not UTF-8")
    tokenmill("find", story_data, "a", "--limit", -1).refused("--limit")
    tokenmill("find", story_data, "a" * (MOST_BYTES + 1)).refused("10,000")
    tokenmill("find", write_dataset(tmp_path / "bare", numbered([[5]])), "a").refused("has no tokenizer")
    assert pack(put(tmp_path / "a.jsonl", stories(5)), tmp_path / "data").ok
    (shard,) = tmp_path.glob("data/shards/*")
    flip(shard, 4100)
    tokenmill("find", tmp_path / "data", "otter").refused(shard.name, "checksum")
