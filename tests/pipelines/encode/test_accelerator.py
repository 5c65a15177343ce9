"""gigatoken against `tokenizers`, the reference."""

import json
import random
import unicodedata
from functools import cache

import msgspec
import numpy as np
import pytest

from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import is_fast_api
from formats.tokenizer.resolve import resolve_tokenizer
from formats.tokenizer.tiktoken import BYTE_LETTERS, PATTERNS, for_oniguruma
from formats.tokenizer.tokenizer import make_engine
from pipelines.encode.accelerator import Accelerator, Gigatoken, load_accelerator, translate, try_accelerator
from pipelines.encode.choice import choose_accelerator
from schemas.pack import PackConfig
from tests.support.files import SENTENCEPIECE, TOKENIZER, stories

LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
LLAMA3 += r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
O200K = PATTERNS["o200k_base"]
NEMOTRON = O200K.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
NFC = {"type": "NFC"}


def in_turn(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def by(*splits):
    return in_turn(*splits, BYTE_LEVEL | {"use_regex": False})


SHAPES = {
    "gpt2": {"pre_tokenizer": BYTE_LEVEL},
    "neox": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}, "normalizer": NFC},
    "llama3": {"pre_tokenizer": by(split(LLAMA3)), "model": {"ignore_merges": True}},
    "olmo2": {"pre_tokenizer": by(split(LLAMA3, "Removed", invert=True))},
    "qwen2": {"pre_tokenizer": by(split(QWEN2)), "normalizer": NFC},
    "qwen3.5": {"pre_tokenizer": by(split(QWEN35)), "normalizer": NFC},
    "smollm2": {"pre_tokenizer": in_turn(DIGITS, BYTE_LEVEL)},
    "cl100k": {"pre_tokenizer": by(split(for_oniguruma(PATTERNS["cl100k_base"]))), "model": {"ignore_merges": True}},
    "o200k": {"pre_tokenizer": by(split(O200K)), "model": {"ignore_merges": True}},
    "nemotron": {"pre_tokenizer": by(split(NEMOTRON))},
    "deepseek": {"pre_tokenizer": by(*map(split, DEEPSEEK)), "normalizer": {"type": "Sequence", "normalizers": []}},
}
FRAGMENTS = [
    *["a", "Z", "'s", "'LL", "'\u017f", "9", "007", "²", "½", "٣", "ß", "İ", "...", "--", "{}", "/", "   "],
    *["<|endoftext|>", "<|endoftext|", "<|im_end|>", "<new>", "<think>", "unmerged"],
    *["Привет", "你好", "こんにちは", "한국어", "مرحبا", "שלום", "हिन्दी", "ไทย", "\u0295"],
    *["😀", "🫠", "👩\u200d👩\u200d👧", "\ufeff", "\u200b", "\U0010ffff", "\x00", "\x04", "\x7f"],
    # Not in NFC: marks that compose or are sorted, Hangul's parts, and characters that NFC replaces.
    *["\u00e9", "e\u0301", "\u0301", "\u0323", "\u0338", "\u1112", "\u1161", "\u11ab", "\u212b", "\u095b", "\u037e"],
    # Marks and pairs that only newer tables know.
    *["\u0898", "\u1acf", "\U00011935\U00011930", "\U000105d2\u0307", "\U00016d67", "\U0001611e"],
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u2028\u3000",
]
EVERY_CHARACTER = [chr(point) for point in [*range(0xD800), *range(0xE000, 0x20100), *range(0x32300, 0x33500)]]


@cache
def merging_any_two_bytes():
    """A model in which any two bytes merge, in a seeded order, so that a cut in another place gives other ids."""
    used = sorted({*"".join(FRAGMENTS).encode(), *b"1tA", *range(0x80, 0xF5)})
    merges = [[BYTE_LETTERS[left], BYTE_LETTERS[right]] for left in used for right in used]
    random.Random(0).shuffle(merges)
    vocab = {token: number for number, token in enumerate([*BYTE_LETTERS, *map("".join, merges), "unmerged"])}
    return {"type": "BPE", "vocab": vocab, "merges": merges}


def shaped(changes, think=None):
    """A tokenizer with that model and these changes to its JSON. `think` changes its one ordinary added token."""
    return _shaped(json.dumps([changes, think or {}]))


@cache
def _shaped(arguments):
    changes, think = json.loads(arguments)
    spec = json.loads(TOKENIZER.read_text()) | changes
    spec["model"] = merging_any_two_bytes() | changes.get("model", {})
    size = len(spec["model"]["vocab"])
    end = spec["added_tokens"][0] | {"id": size, "content": "<|endoftext|>", "normalized": False}
    spec["added_tokens"] = [end, end | {"id": size + 1, "content": "<think>", "special": False} | think]
    spec["post_processor"] = None
    files = {"tokenizer.json": msgspec.json.encode(spec)}
    return Tokenizer.create(files, make_engine(files, ["<new>"], False), added_tokens=("<new>",), eos_id=size)


@cache
def mixed_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count)]


def differing(encoder, tokenizer, texts):
    both = zip(texts, encoder.encode(texts), tokenizer.engine.encode(texts), strict=True)
    return [text for text, ours, theirs in both if not np.array_equal(ours, theirs)]


@pytest.fixture
def handed_back(monkeypatch):
    """The texts that the accelerator leaves to the reference."""
    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: texts.append(text) or encode(self, text))
    return texts


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gets_the_references_ids_on_mixed_scripts_marks_and_spelled_tokens(shape, handed_back):
    tokenizer, texts = shaped(SHAPES[shape]), mixed_texts(5000)
    assert differing(try_accelerator(tokenizer, stories(5)), tokenizer, texts) == []
    assert len(handed_back) < 0.6 * len(texts)


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", ["llama3", "qwen2", "smollm2", "o200k", "deepseek"])
def test_every_character_gets_the_references_ids_and_few_are_left_to_it(shape, stride, handed_back):
    tokenizer = shaped(SHAPES[shape])
    letters = EVERY_CHARACTER[::stride]
    texts = [f"{letter}Z's9{letter}  {letter}{letter}'t\u0301{letter}\u0323-{letter}" for letter in letters]
    assert differing(Accelerator(tokenizer), tokenizer, texts) == []
    # Digits of other scripts are left where digits are split first, and new marks under NFC.
    known = [text[0] for text in handed_back if unicodedata.category(text[0])[0] not in "CNM"]
    assert len(known) < 10, known


@pytest.mark.parametrize("shape", ["gpt2", "llama3", "qwen2", "smollm2", "o200k"])
def test_emoji_newer_letters_and_text_that_is_not_in_nfc_stay_with_gigatoken(shape, handed_back):
    texts = ["ok 😀🥰🫠🩷 🇺🇦", "₹5 ₿", "ẞ ߒߞߏ ⵜⴰⵎⴰⵣⵉⵖⵜ ᱥᱟᱱᱛᱟᱲᱤ ൽ", "Vie\u0323\u0302t \u095b \u1112\u1161\u11ab"]
    tokenizer = shaped(SHAPES[shape])
    assert differing(Accelerator(tokenizer), tokenizer, texts) == []
    assert handed_back == []


def test_gigatoken_alone_would_get_some_characters_wrong():
    tokenizer = shaped(SHAPES["qwen2"])
    alone = Gigatoken(translate(tokenizer.files["tokenizer.json"], ["<new>"]).json)
    texts = ["a\u088f's", "a\u0c5c's"]  # Letters of Unicode 17.
    assert differing(alone, tokenizer, texts) == texts
    assert differing(Accelerator(tokenizer), tokenizer, texts) == []


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.slow),
    ],
)
def test_published_tokenizers_get_the_references_ids(name, hub):
    """SmolLM2 has no token for some control bytes. SmolLM3 has Llama 3's vocabulary and pattern."""
    tokenizer = resolve_tokenizer(hub(name), needs_eos=False)
    texts = [*mixed_texts(3000), *(f"th{chr(point)}e 1{chr(point)}" for point in range(0x250)), *stories(50)]
    assert differing(try_accelerator(tokenizer, stories(5)), tokenizer, texts) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"normalizer": {"type": "NFKC"}},
        {"normalizer": {"type": "Sequence", "normalizers": [NFC, {"type": "NFD"}]}},
        {"pre_tokenizer": in_turn(DIGITS | {"individual_digits": False}, BYTE_LEVEL)},
        {"pre_tokenizer": by(DIGITS, split(LLAMA3))},
        {"pre_tokenizer": by(split(LLAMA3, "Contiguous"))},
        {"pre_tokenizer": by(split(r"\w+|\W"))},
        {"pre_tokenizer": in_turn(split(LLAMA3), BYTE_LEVEL)},
        {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}},
    ],
)
def test_any_other_shape_is_refused_whatever_the_sample(changes, monkeypatch):
    tokenizer = shaped(changes)
    monkeypatch.setattr(Tokenizer, "is_encoded_by", lambda self, encode: bool(encode(["a"])))
    assert load_accelerator(tokenizer) is None
    assert load_accelerator(shaped(SHAPES["gpt2"]))


@pytest.mark.parametrize(
    ("shape", "size", "beats_1_0"), [("qwen2", 10**9, True), ("qwen2", 10**6, False), ("smollm2", 10**9, False)]
)
def test_pack_chooses_it_where_it_beats_the_installed_library(shape, size, beats_1_0):
    config = PackConfig(inputs=("in.jsonl",), output="out", tokenizer="any")
    chosen = choose_accelerator(config, shaped(SHAPES[shape]), stories(5), size)
    assert bool(chosen) == (beats_1_0 or not is_fast_api())


@pytest.mark.skipif(not is_fast_api(), reason="tokenizers 0.23 refuses these files")
@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        in_turn({"type": "Digits"}, BYTE_LEVEL),
        in_turn(DIGITS, {"type": "ByteLevel"}),
        {"type": "Sequence"},
        {"type": "Sequence", "pretokenizers": None},
    ],
)
def test_a_pre_tokenizer_that_omits_a_setting_is_left_to_the_library(pre_tokenizer):
    config = PackConfig(inputs=("in.jsonl",), output="out", tokenizer="any")
    tokenizer = shaped({"pre_tokenizer": pre_tokenizer})
    assert choose_accelerator(config, tokenizer, stories(5), 10**9) is None


def test_it_is_not_used_where_it_cannot_load_or_differs(monkeypatch):
    assert try_accelerator(resolve_tokenizer(str(SENTENCEPIECE)), stories(5)) is None
    assert try_accelerator(resolve_tokenizer(str(TOKENIZER), lowercase=True), stories(5)) is None
    assert try_accelerator(shaped(SHAPES["qwen2"], think={"normalized": True}), []) is None
    assert try_accelerator(shaped(SHAPES["gpt2"], think={"single_word": True, "content": "think"}), []) is None
    honest = Accelerator.encode
    monkeypatch.setattr(
        Accelerator, "encode", lambda self, texts: honest(self, [text.replace("otter", "heron") for text in texts])
    )
    assert try_accelerator(resolve_tokenizer(str(TOKENIZER)), ["a vole"])
    assert try_accelerator(resolve_tokenizer(str(TOKENIZER)), ["a vole", "an otter"]) is None
