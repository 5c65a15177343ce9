"""A SentencePiece folder against what `transformers` makes of it. `make test-compat` runs these."""

import importlib
import random
import shutil

import pytest
import transformers
from transformers.utils import sentencepiece_model_pb2_new

from formats.tokenizer.chat import ChatTemplate
from formats.tokenizer.export import transformers_files
from formats.tokenizer.resolve import resolve_tokenizer
from tests.support.files import put, stories
from tests.support.sentence_pieces import LIKE_LLAMA, LIKE_T5, LLAMA, model_folder, token, trained_model

T5 = {"tokenizer_class": "T5Tokenizer"}
GEMMA = {"tokenizer_class": "GemmaTokenizer"}
LIKE_GEMMA = LIKE_LLAMA | {"add_dummy_prefix": False, "bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}
WITH_SYMBOLS = {"user_defined_symbols": "<u>,<turn>"}
ADDED = {"<b>": 501, "<a>": 500, "<a>x": 502}
DECODER = {
    "502": token("<end>", special=True),
    "0": token("<unk>", special=True),
    "500": token("<a>"),
    "501": token("<b>", lstrip=True, rstrip=True),
    "503": token("ott", single_word=True),
}
RESERVED = ("<s>", "</s>", "<unk>")

FOLDERS = {
    "no config": (LIKE_LLAMA, {}),
    "llama's defaults": (LIKE_LLAMA, {"tokenizer_config": LLAMA}),
    "llama by its model type": (LIKE_LLAMA, {"config": {"model_type": "llama"}, "added_tokens": ADDED}),
    "add_bos_token": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"add_bos_token": True}}),
    "add_bos_token with no class": (LIKE_LLAMA, {"tokenizer_config": {"add_bos_token": True}}),
    "a new BOS": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"add_bos_token": True, "bos_token": "<go>"}}),
    "added_tokens.json alone": (LIKE_LLAMA, {"added_tokens": ADDED}),
    "added_tokens.json": (LIKE_LLAMA, {"tokenizer_config": LLAMA, "added_tokens": ADDED}),
    "legacy": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"legacy": True}, "added_tokens": ADDED}),
    "not legacy, with no class": (LIKE_LLAMA, {"tokenizer_config": {"legacy": False}, "added_tokens": ADDED}),
    "mistral": (
        LIKE_LLAMA,
        {"tokenizer_config": LLAMA | {"legacy": True}, "config": {"model_type": "mistral"}, "added_tokens": ADDED},
    ),
    "no prefix space": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"add_prefix_space": False}}),
    "ids with gaps": (LIKE_LLAMA, {"tokenizer_config": LLAMA, "added_tokens": {"<b>": 700, "<a>": 600, "he": 800}}),
    "an added EOS": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"eos_token": "<b>"}, "added_tokens": ADDED}),
    "the map over the config": (
        LIKE_LLAMA,
        {
            "tokenizer_config": LLAMA | {"eos_token": "</s>"},
            "special_tokens_map": {"eos_token": {"content": "<b>"}, "pad_token": "<pad>"},
            "added_tokens": ADDED,
        },
    ),
    "the decoder": (LIKE_LLAMA, {"tokenizer_config": LLAMA | {"added_tokens_decoder": DECODER, "eos_token": "<end>"}}),
    "the decoder over the other files": (
        LIKE_LLAMA,
        {
            "tokenizer_config": {"added_tokens_decoder": DECODER},
            "special_tokens_map": {"eos_token": "<end>"},
            "added_tokens": {"<c>": 504},
        },
    ),
    "tokens with no id": (
        LIKE_LLAMA,
        {
            "tokenizer_config": LLAMA
            | {
                "additional_special_tokens": ["<z>", "<y>"],
                "image_token": "<i>",
                "pad_token": "<p>",
                "eos_token": "<e>",
            }
        },
    ),
    "additional tokens with ids": (
        LIKE_LLAMA,
        {"tokenizer_config": LLAMA | {"additional_special_tokens": ["<z>", "<b>"]}, "added_tokens": ADDED},
    ),
    "extra tokens by name": (LIKE_LLAMA, {"tokenizer_config": {"extra_special_tokens": {"eoi_token": "<eoi>"}}}),
    "a piece's id for llama": (
        LIKE_LLAMA,
        {"tokenizer_config": LLAMA | {"added_tokens_decoder": {"300": token("<a>")}}},
    ),
    "a piece's id with no class": (
        LIKE_LLAMA | WITH_SYMBOLS,
        {"tokenizer_config": {"added_tokens_decoder": {"3": token("<a>"), "4": token("<end>", special=True)}}},
    ),
    "a model that squeezes spaces": (
        LIKE_LLAMA | {"remove_extra_whitespaces": True},
        {"tokenizer_config": LLAMA, "added_tokens": ADDED},
    ),
    "code llama": (LIKE_LLAMA, {"tokenizer_config": {"tokenizer_class": "CodeLlamaTokenizer"}}),
    "gemma": (
        LIKE_GEMMA | WITH_SYMBOLS,
        {"tokenizer_config": GEMMA | {"added_tokens_decoder": {"4": token("<u>"), "5": token("<turn>", special=True)}}},
    ),
    "t5's defaults": (LIKE_T5, {"config": {"model_type": "t5"}}),
    "t5's extra ids": (LIKE_T5, {"tokenizer_config": T5 | {"extra_ids": 3}, "added_tokens": {"<a>": 153}}),
    "t5 with none": (LIKE_T5, {"tokenizer_config": T5 | {"extra_ids": 0, "add_bos_token": True, "bos_token": "<s>"}}),
    "unigram with no class": (LIKE_T5, {"added_tokens": {"<a>": 150}}),
}


@pytest.fixture(autouse=True)
def own_protobuf_module(monkeypatch):
    """sentencepiece's generated module needs a newer protobuf than Beam allows, so transformers uses its own."""
    converters = importlib.import_module("transformers.convert_slow_tokenizer")
    monkeypatch.setattr(converters, "import_protobuf", lambda *arguments: sentencepiece_model_pb2_new)


def written(folder, case):
    options, configs = FOLDERS[case]
    name = "spiece.model" if case.startswith("t5") else "tokenizer.model"
    return model_folder(folder, trained_model(**options), name, **configs)


def exported(tokenizer, folder):
    for name, data in transformers_files(tokenizer, lambda message: None).items():
        put(folder / name, data)
    return transformers.AutoTokenizer.from_pretrained(folder)


def mixed_texts(specials):
    """Texts that spell no special token. None starts with a space, where the model and the Llama class differ."""
    rng = random.Random(0)
    tokens = [text for text in ("<a>", "<b>", "<c>", "<u>", "ott") if text not in specials]
    words = [*tokens, "the", "otter", "x", ".", " ", " ", "  "]
    texts = ("".join(rng.choices(words, k=rng.randint(1, 9))).lstrip() for _ in range(300))
    return [*stories(3), *filter(None, texts)]


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_and_its_export_give_the_ids_of_transformers(tmp_path, case):
    folder = written(tmp_path / "folder", case)
    ours, theirs = resolve_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert ours.engine.vocabulary == theirs.convert_ids_to_tokens(range(len(theirs)))
    marked = {added.content for added in theirs.added_tokens_decoder.values() if added.special}
    assert {*ours.engine.specials, *RESERVED} == {*marked, *RESERVED}
    assert ours.info.eos_id == theirs.eos_token_id
    first = theirs("the").input_ids[0]
    assert ours.info.bos_id == (first if first == theirs.bos_token_id else None)

    again = exported(ours, tmp_path / "exported")
    assert (len(again), again.eos_token_id) == (len(theirs), theirs.eos_token_id)
    bos = [] if ours.info.bos_id is None else [ours.info.bos_id]
    for text in mixed_texts(ours.engine.specials):
        ids = ours.encode(text).tolist()
        assert ids == theirs(text, add_special_tokens=False).input_ids, text
        assert again(text).input_ids == [*bos, *ids], text


@pytest.mark.parametrize("settings", [LLAMA, LLAMA | {"legacy": True}, {}, {"legacy": False}])
def test_a_chat_gets_the_ids_of_apply_chat_template(tmp_path, settings):
    template = (
        "{{ bos_token }}{% for m in messages %}<|turn|> {{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    )
    decoder = {"500": token("<|turn|>", special=True, rstrip=True), "501": token("<a>")}
    config = settings | {"added_tokens_decoder": decoder, "chat_template": template}
    folder = model_folder(tmp_path / "folder", trained_model(**LIKE_LLAMA), tokenizer_config=config)
    chat = [{"role": "user", "content": "the <a> otter"}, {"role": "assistant", "content": "the<a>heron"}]
    ours = resolve_tokenizer(folder, needs_eos=False)
    ids, targets = ChatTemplate(ours).encode(chat)
    for theirs in (transformers.AutoTokenizer.from_pretrained(folder), exported(ours, tmp_path / "exported")):
        assert ids.tolist() == theirs.apply_chat_template(chat)["input_ids"]
    assert ours.decode(ids[targets]).replace(" ", "") == "the<a>heron</s>"


@pytest.mark.hub
def test_t5s_model_with_its_config_has_the_vocabulary_of_its_tokenizer_json(hub, tmp_path):
    for name in ("spiece.model", "tokenizer_config.json", "config.json"):
        shutil.copy(hub("google-t5/t5-small", name), tmp_path)
    ours, converted = resolve_tokenizer(str(tmp_path)), resolve_tokenizer(hub("google-t5/t5-small"))
    assert (ours.engine.vocabulary, ours.engine.specials) == (converted.engine.vocabulary, converted.engine.specials)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [*ours.encode(stories(1)[0]), ours.info.eos_id] == theirs(stories(1)[0]).input_ids
