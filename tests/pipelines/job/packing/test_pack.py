import gzip
import json
import shutil

import numpy as np
import pytest
import sentencepiece

from formats.dataset import Snapshot
from tests.support.commands import pack, tokenmill
from tests.support.files import (
    CHATML_FLAGS,
    PEER_SAMPLES,
    ROOT,
    SENTENCEPIECE,
    STORIES,
    documents_of,
    expected_ids,
    jsonl,
    library_encoder,
    needs_peer_samples,
    put,
    stories,
)
from tokenmill import open_dataset

GOLDEN = ROOT / "tests/golden"


def test_documents_are_the_tokenizers_own_ids_and_know_their_lines(tmp_path):
    found = pack(STORIES, tmp_path, "--task-size", "70kB", "--shard-size", "10kB").json
    data = open_dataset(tmp_path)
    assert documents_of(tmp_path) == expected_ids(stories())
    assert [data.origin(at) for at in range(1000)] == [("stories.jsonl", line) for line in range(1, 1001)]
    assert 2 * Snapshot.open(tmp_path).shards("train").tokens.max() in range(9_800, 10_001)
    assert found == tokenmill("inspect", tmp_path, "--json").json | {"tasks": {"run": 5, "reused": 0}, "passed_over": 0}


def test_sentencepiece_with_bos(tmp_path):
    texts = [*stories(30), "spelled </s> and <s>"]
    assert pack(put(tmp_path / "a.jsonl", texts), tmp_path / "out", "--bos", "<s>", tokenizer=SENTENCEPIECE).ok
    model = sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE))
    assert documents_of(tmp_path / "out") == model.encode(texts, add_bos=True, add_eos=True)


def test_the_golden_inputs_give_the_golden_bytes(tmp_path):
    flags = ("--kind", "pairs", "--on-error", "skip", "--max-rejected", 0.5)
    found = pack(GOLDEN / "pairs.jsonl", tmp_path, *flags, tokenizer=GOLDEN / "words.json").json
    assert found["id"] == open_dataset(GOLDEN / "dataset").id
    (shard,) = (GOLDEN / "dataset/shards").iterdir()
    assert (tmp_path / "shards" / shard.name).read_bytes() == shard.read_bytes()


def test_the_id_depends_on_neither_workers_nor_places_nor_the_engine(tmp_path):
    data = gzip.compress(STORIES.read_bytes() * 60, 0)
    put(tmp_path / "one/a.jsonl.gz", data)
    shutil.copytree(tmp_path / "one", tmp_path / "elsewhere")
    flags = ("--shard-size", "1MB", "--val-fraction", 0.1)
    first = pack(tmp_path / "one", tmp_path / "a", *flags, "--workers", 1, "--engine", "reference").json
    assert first["shards"] > 5
    assert pack(tmp_path / "elsewhere", tmp_path / "b", *flags, "--workers", 3).json == first


def test_duplicates_fall_on_one_side_of_the_split(tmp_path):
    assert pack(
        put(tmp_path / "a.jsonl", stories() * 2), tmp_path / "out", "--val-fraction", 0.2, "--task-size", "99kB"
    ).ok
    train, val = (list(map(tuple, documents_of(tmp_path / "out", split))) for split in ("train", "val"))
    assert not set(train) & set(val)
    assert sorted(train + val) == sorted(map(tuple, expected_ids(stories() * 2)))
    assert 320 < len(val) < 480


@pytest.mark.parametrize(("added", "width"), [((), 2), (("--add-token", "<e>", "--eos", "<e>"), 4)])
def test_the_highest_id_sets_the_width(tmp_path, added, width):
    model = {"type": "WordLevel", "unk_token": "w0", "vocab": {f"w{at}": at for at in range(65536)}}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    tokenizer = put(tmp_path / "words.json", json.dumps(spec).encode())
    found = pack(
        put(tmp_path / "a.jsonl", ["w65535 x", "  "]), tmp_path / "out", "--eos", "w1", *added, tokenizer=tokenizer
    ).json
    (ids,) = open_dataset(tmp_path / "out")
    assert (ids.itemsize, ids.tolist()) == (width, [65535, 0, 65536 if added else 1])
    assert (found["unknown_tokens"], found["records"]["empty"]) == (1, 1)


def test_pairs(tmp_path):
    records = [{"q": "The otter", "a": " lived"}, {"q": "", "a": "alone"}, {"q": "", "a": ""}, {"q": "x", "a": ""}]
    flags = ("--kind", "pairs", "--input-field", "q", "--target-field", "a", "--on-error", "skip", "--max-rejected", 1)
    found = pack(put(tmp_path / "a.jsonl", records), tmp_path / "out", *flags).json
    assert found["records"] == {"read": 4, "kept": 2, "empty": 1, "rejected": 1}
    first, encode = open_dataset(tmp_path / "out").document(0), library_encoder()
    assert first.tokens[first.prefix].tolist() == encode("The otter")
    assert first.tokens[first.targets].tolist() == [*encode(" lived"), 0]
    assert "[prefix|The otter][target| lived<|endoftext|>]" in tokenmill("show", tmp_path / "out", "--doc", 0).ok.out


def test_chat_in_each_spelling(tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "GPT ", "value": "Ho"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "bot", "content": "Ho"}]},
    ]
    path, flags = put(tmp_path / "a.jsonl", records), ("--kind", "chat", *CHATML_FLAGS)
    pack(path, tmp_path / "out", "--kind", "chat").refused("no chat template", "--add-token")
    pack(path, tmp_path / "out", *flags).refused("line 3", "unknown role 'bot'", "--role bot=assistant")
    assert pack(path, tmp_path / "out", *flags, "--role", "bot=assistant").ok
    for number in range(3):
        shown = tokenmill("show", tmp_path / "out", "--doc", number).ok.out
        assert shown.endswith(
            "[prefix|<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n][target|Ho<|im_end|>]\n\n"
        )
    template = put(tmp_path / "own.jinja", b"{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    pack(path, tmp_path / "out", *flags, "--role", "bot=assistant", "--chat-template", template).refused(
        "chat_template.jinja", "--overwrite"
    )


def test_a_config_file_and_the_summary(tmp_path):
    config = put(tmp_path / "pack.yaml", f"inputs: [{STORIES}]\ntokenizer: {SENTENCEPIECE}\noutput: unused\n".encode())
    summary = tokenmill("pack", "--config", config, "--output", tmp_path / "my data").ok.out
    found = tokenmill("inspect", tmp_path / "my data", "--json").json
    for part in (found["id"], "1,000 kept", f"{found['tokens']:,}", f"runner train '{tmp_path}/my data'"):
        assert part in summary


def test_inspect_shows_sources_and_lengths(tmp_path):
    put(tmp_path / "in/a.jsonl", ["\x01" * 3, "\x01" * 4])
    put(tmp_path / "in/b.jsonl", ["\x01" * 20])
    assert pack(tmp_path / "in", tmp_path / "out").ok
    lines = [line.split() for line in tokenmill("inspect", tmp_path / "out").ok.out.splitlines()]
    for row in (
        "a.jsonl 2 9 30.0%",
        "b.jsonl 1 21 70.0%",
        f"4 to 7 2 {'#' * 40}",
        "8 to 15 0",
        f"16 to 31 1 {'#' * 20}",
    ):
        assert row.split() in lines


def test_escapes_and_markup_in_users_text_are_shown_not_obeyed(tmp_path):
    hostile = "\x1b[2J\x9b1m[bold red]x[/] \u202e"
    path = put(tmp_path / "\x1b[31m[red].jsonl", jsonl([hostile, {hostile: 1}]))
    results = [pack(path, tmp_path / "out"), tokenmill("check", path, "--tokenizer", SENTENCEPIECE)]
    assert pack(path, tmp_path / "out", "--on-error", "skip", "--max-rejected", 1).ok
    results += [tokenmill("show", tmp_path / "out", "--doc", 0), tokenmill("inspect", tmp_path / "out")]
    for result in results:
        assert "\\x1b[2J\\x9b1m[bold red]x[/] \\u202e" in result.out + result.err
        assert not set("\x1b\x9b\u202e") & set(result.out + result.err)


def test_show_colours_targets_and_prefix_on_a_terminal(pair_data, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "live?\x1b[0m\x1b[32m By the" in tokenmill("show", pair_data, "--doc", 0).ok.out
    assert tokenmill("show", pair_data, "--doc", 1, "--ids").ok.out.split() == list(
        map(str, open_dataset(pair_data)[1])
    )
    tokenmill("show", pair_data, "--doc", 999).refused("out of range")


@pytest.mark.hub
@needs_peer_samples
def test_lorem_ipsum_gives_the_tokens_that_modalities_wrote(tmp_path, hub):
    hub("openai-community/gpt2")
    assert pack(PEER_SAMPLES / "lorem_ipsum.jsonl", tmp_path, tokenizer="openai-community/gpt2").json["tokens"] == 7989
    theirs = np.frombuffer((PEER_SAMPLES / "lorem_ipsum.pbin").read_bytes(), "<u2", 7989, 12)
    assert np.concatenate(list(open_dataset(tmp_path))).tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("least_size", "flags", "frees_pages"), [(1, (), True), (10**9, (), False), (1, ("--min-tokens", 2), False)]
)
def test_only_a_large_pack_that_does_not_curate_frees_its_pages(tmp_path, monkeypatch, least_size, flags, frees_pages):
    starts = []
    monkeypatch.setattr("pipelines.job.packing.shards.SPARE_CACHE_FROM", least_size)
    monkeypatch.setattr("pipelines.job.packing.shards._WRITE_AHEAD", 1)
    monkeypatch.setattr("formats.storage.write_ahead", lambda file, start: starts.append(start))
    assert pack(put(tmp_path / "in.jsonl", stories() * 8), tmp_path / "out", *flags).ok
    assert len(starts) > 1
    assert any(starts) != frees_pages
