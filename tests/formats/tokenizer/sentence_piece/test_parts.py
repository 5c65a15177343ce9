"""A long text is encoded in parts, with the ids that the library gives the whole."""

import random
import subprocess
import sys

import pytest
import sentencepiece

from formats.tokenizer.resolve import resolve_tokenizer
from formats.tokenizer.sentence_piece import engine
from tests.support.commands import pack
from tests.support.files import CHATML_FLAGS, ROOT, SENTENCEPIECE, put, stories
from tests.support.sentence_pieces import LIKE_LLAMA, LIKE_T5, trained_model

NORMALIZING = {"model_type": "bpe", "vocab_size": 200}
PLAIN = NORMALIZING | {"normalization_rule_name": "identity"}
# Spaces, and what a normalizer joins, changes or drops.
AWKWARD = [*" \n\t\u2581\xa0\u3000\0\u200b\u0301\ufb01\uff76\uff9e\u1100\u1161你好😀", "  ", "e\u0301", "<u>", "<s>"]
MEASURE = """
import re, sys
from pathlib import Path
from formats.tokenizer.resolve import resolve_tokenizer

def kilobytes(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

tokenizer, text = resolve_tokenizer(sys.argv[1]), sys.stdin.read()
before = kilobytes("VmRSS")
tokenizer.encode(text)
print((kilobytes("VmHWM") - before) * 1024)
"""


def test_a_large_document_takes_under_ten_times_its_size():
    text = " ".join(stories()) * 8
    command = [sys.executable, "-c", MEASURE, SENTENCEPIECE]
    growth = subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout
    assert int(growth) < 10 * len(text)


@pytest.mark.parametrize(
    "options",
    [
        LIKE_LLAMA,
        pytest.param(NORMALIZING, marks=pytest.mark.slow),  # It lists the 225,000 rules of NFKC.
        PLAIN | {"add_dummy_prefix": False},
        PLAIN | {"treat_whitespace_as_suffix": True},
        PLAIN | {"split_by_whitespace": False},
        PLAIN | {"user_defined_symbols": "<u>,ott,\u2581\u2581"},
    ],
)
def test_the_ids_are_the_librarys_wherever_the_text_is_cut(tmp_path, monkeypatch, options):
    model, rng = trained_model(**options), random.Random(0)
    library = sentencepiece.SentencePieceProcessor(model_proto=model)
    tokenizer = resolve_tokenizer(str(put(tmp_path / "own.model", model)))
    words = [*stories(1)[0].split(), *" " * 30, *AWKWARD]
    monkeypatch.setattr(engine, "WHOLE_UP_TO", 0)
    for _ in range(60):
        monkeypatch.setattr(engine, "PART", rng.randint(1, 9))
        text = "".join(rng.choices(words, k=100))
        assert tokenizer.encode(text).tolist() == library.encode(text), text
    assert engine.PartEncoder(model).longest_part(text * 5) < len(text), "it was not cut"


@pytest.mark.parametrize("size", ["170.0 kB", pytest.param("17.0 MB", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["text", "pairs", "chat"])
def test_a_unigram_model_stops_at_a_text_over_the_limit_and_says_how_to_raise_it(tmp_path, monkeypatch, kind, size):
    def record(text):
        chat = [{"role": "assistant", "content": text}]
        return {"text": {"text": text}, "pairs": {"inputs": "a", "targets": text}, "chat": {"messages": chat}}[kind]

    repeats, flags = 1_700_000, ("--kind", kind, *CHATML_FLAGS, "--on-error", "skip")
    if size == "170.0 kB":
        monkeypatch.setattr("pipelines.encode.encoder._LEAST_UNCUT_LIMIT", 0)
        repeats, flags = 17_000, (*flags, "--max-record-size", "2MB")
    path = put(tmp_path / "a.jsonl", [record("otter"), record("the otter " * repeats)])
    model = put(tmp_path / "own.model", trained_model(**LIKE_T5))
    result = pack(path, tmp_path / "out", *flags, tokenizer=model).refused("a.jsonl, line 2", size, "shorter")
    if kind == "text":
        enough = result.err.rpartition("--max-record-size to ")[2].strip(".\n")
        assert pack(path, tmp_path / "out", *flags, "--max-record-size", enough, tokenizer=model).json["documents"] == 2
