import gzip

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.commands import pack, tokenmill
from tests.support.files import (
    CHATML_FLAGS,
    PEER_SAMPLES,
    ROOT,
    SAMPLE,
    STORIES,
    TOKENIZER,
    needs_peer_samples,
    put,
    stories,
)

WORDS = ROOT / "tests/golden/words.json"


def check(source, tokenizer, *flags):
    return tokenmill("check", source, "--tokenizer", tokenizer, *flags)


@pytest.mark.parametrize("form", ["plain", "gzip", "parquet"])
def test_the_projection_is_near_the_real_pack(tmp_path, form):
    path, data = tmp_path / "corpus", STORIES.read_bytes() * 12
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": stories() * 12}), path, row_group_size=500)
    else:
        put(path, gzip.compress(data, 1) if form == "gzip" else data)
    found, packed = check(path, TOKENIZER, "--json").json, pack(path, tmp_path / "out").json
    assert (found["fields"], found["lost_share"], found["warnings"]) == (["text"], 0, [])
    assert found["example"]["after"] == found["example"]["before"] + "<|endoftext|>"
    for key in ("tokens", "documents", "bytes"):
        assert found["projected"][key] == pytest.approx(packed[key], rel=0.15)


def test_the_sample_is_drawn_across_a_file(tmp_path):
    path = put(tmp_path / "a.jsonl", ["one two " * 100] * 5000 + ["four " * 100] * 5000)
    assert check(path, WORDS, "--json").json["unknown_rate"] > 0.1


def test_lost_text_is_shown_before_packing_and_lowercase_mends_it(tmp_path):
    path = put(tmp_path / "a.jsonl", ["One two three"])
    packed = pack(path, tmp_path / "out", tokenizer=WORDS)
    for shown in (check(path, WORDS).ok.out, packed.ok.err):
        for part in ("[-One-] two three", "{+<unk>+} two three", "33.33% of the tokens are unknown", "--lowercase"):
            assert part in shown
    mended = pack(path, tmp_path / "lower", "--lowercase", tokenizer=WORDS)
    assert (packed.json["unknown_tokens"], mended.json["unknown_tokens"]) == (1, 0)
    assert "loses" not in mended.err + check(path, WORDS, "--lowercase").ok.out


def test_bad_records_and_a_wrong_field(tmp_path):
    path = put(tmp_path / "a.jsonl", ["a", {"story": "b"}])
    assert "1 of 2 sampled records are bad" in check(path, TOKENIZER).ok.out
    check(path, TOKENIZER, "--text-field", "body").refused("line 1", "fields found: text", "--text-field")


def test_a_chat_is_shown_as_its_document():
    assert "[target|By the" in check(SAMPLE / "chats.jsonl", TOKENIZER, "--kind", "chat", *CHATML_FLAGS).ok.out


@needs_peer_samples
def test_a_lower_case_vocabulary_loses_the_first_word(tmp_path):
    path, tokenizer = put(tmp_path / "a.jsonl", ["In a magical forest"]), PEER_SAMPLES / "stories-3072.json"
    assert check(path, tokenizer, "--json").json["example"]["after"] == "{+[UNK]+} a magical forest[EOS]"
    assert "--lowercase" in pack(path, tmp_path / "out", tokenizer=tokenizer).ok.err
    assert check(path, tokenizer, "--lowercase", "--json").json["example"]["after"] == "in a magical forest[EOS]"


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "name", "text", "lost"),
    [
        ("google-t5/t5-small", "spiece.model", "a {b}\nc", ["'{'", r"'\n'"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", "a\x04b", [r"'\x04'"]),
    ],
)
def test_real_tokenizers_that_lose_text(tmp_path, hub, repository, name, text, lost):
    warning = pack(
        put(tmp_path / "a.jsonl", [text]), tmp_path / "out", "--eos", "none", tokenizer=hub(repository, name)
    ).ok.err
    assert all(part in warning for part in ["loses text", "before:", *lost])
    assert "--lowercase" not in warning
