"""gigatoken against `tokenizers`, the reference."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.encode.accelerator import Accelerator, try_accelerator
from tests.support.files import SENTENCEPIECE, TOKENIZER, put, stories

LLAMA3_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
LLAMA3_SPLIT += r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
FRAGMENTS = [
    *[
        "a",
        "Z",
        "'s",
        "'LL",
        "9",
        "007",
        "²",
        "½",
        "٣",
        "<|endoftext|>",
        "<|endoftext|",
        "<new>",
        "<think>",
        "é",
        "é",
        "ß",
        "İ",
        "Привет",
        "你好",
        "こんにちは",
        "한국어",
        "مرحبا",
        "שלום",
        "हिन्दी",
        "ไทย",
    ],
    *["😀", "👩\u200d👩\u200d👧", "\ufeff", "\u200b", "\U0010ffff", "...", "--", "{}", "\x00", "\x7f"],
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u2028\u3000",
    "   ",
]


def differing(tokenizer, texts):
    fast = Accelerator(tokenizer).encode(texts)
    return [
        text
        for text, ours, theirs in zip(texts, fast, tokenizer.engine.encode(texts), strict=True)
        if not np.array_equal(ours, theirs)
    ]


@pytest.mark.parametrize(
    "name", ["sample", *(pytest.param(name, marks=pytest.mark.hub) for name in ("gpt2", "llama3"))]
)
def test_the_same_ids_on_many_scripts_and_spelled_special_tokens(name, hub, tmp_path):
    spec = json.loads(Path(TOKENIZER if name == "sample" else hub("openai-community/gpt2")).read_text())
    if (
        name == "llama3"
    ):  # GPT-2's vocabulary under Llama 3's way of splitting, with an added token that is not special.
        split = {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated", "invert": False}
        spec["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [split, spec["pre_tokenizer"] | {"use_regex": False}],
        }
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 50257, "content": "<think>", "special": False})
    tokenizer = resolve_tokenizer(str(put(tmp_path / "own.json", json.dumps(spec).encode())), add_tokens=["<new>"])
    rng = random.Random(0)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 30))) for _ in range(3000)]
    # Each code point beside a letter, a digit and a space: the two libraries' Unicode tables must agree.
    points = [chr(point) for point in [*range(0xD800), *range(0xE000, 0x20100), *range(0x32300, 0x32400)]]
    texts += [f"a{point}'s1{point} {point}'t  {point}'{point}" for point in points]
    assert try_accelerator(tokenizer, stories(5))
    assert differing(tokenizer, texts) == []


def test_it_falls_back_where_it_cannot_load_or_differs(tmp_path, monkeypatch):
    spec = json.loads(TOKENIZER.read_text())
    spec["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]],
    }
    for path in (SENTENCEPIECE, put(tmp_path / "digits.json", json.dumps(spec).encode())):
        assert try_accelerator(resolve_tokenizer(str(path)), stories(5)) is None
    honest = Accelerator.encode
    monkeypatch.setattr(
        Accelerator, "encode", lambda self, texts: honest(self, [text.replace("otter", "heron") for text in texts])
    )
    assert try_accelerator(resolve_tokenizer(str(TOKENIZER)), ["a vole"])
    assert try_accelerator(resolve_tokenizer(str(TOKENIZER)), ["a vole", "an otter"]) is None
