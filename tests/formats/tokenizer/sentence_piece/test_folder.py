"""A SentencePiece model with configs beside it. tests/compat holds many more folders against `transformers`."""

import json
import shutil

import pytest
import sentencepiece

from formats.tokenizer.resolve import resolve_tokenizer
from schemas.errors import TokenizerError
from tests.support.commands import pack, runner
from tests.support.files import SENTENCEPIECE, documents_of, library_encoder, put, stories
from tests.support.runs import train
from tests.support.sentence_pieces import LLAMA, model_folder, token
from tokenmill import open_dataset

MODEL = SENTENCEPIECE.read_bytes()
LIBRARY = sentencepiece.SentencePieceProcessor(model_proto=MODEL)
SIZE, BOS = LIBRARY.get_piece_size(), LIBRARY.bos_id()
TOOL, END = SIZE, SIZE + 1
FRAME = {"add_bos_token": True, "eos_token": "<end>"}
DECODER = {str(TOOL): token("<tool>"), str(END): token("<end>", special=True)}
OLD_STYLE = {"tokenizer_config": FRAME, "added_tokens": {"<end>": END, "<tool>": TOOL}}
NEW_STYLE = {"tokenizer_config": FRAME | {"added_tokens_decoder": DECODER}}


@pytest.mark.parametrize("configs", [OLD_STYLE, NEW_STYLE])
def test_added_tokens_eos_and_bos_come_from_the_configs(tmp_path, configs):
    tokenizer = resolve_tokenizer(model_folder(tmp_path, MODEL, **configs))
    assert (tokenizer.info.vocab_size, tokenizer.info.bos_id, tokenizer.info.eos_id) == (SIZE + 2, BOS, END)
    assert tokenizer.encode("The<tool>vole<end>").tolist() == [
        *LIBRARY.encode("The"),
        TOOL,
        *LIBRARY.encode("vole<end>"),
    ]
    chosen = resolve_tokenizer(str(tmp_path), bos="none", eos="</s>", add_tokens=["<new>"])
    assert (chosen.info.bos_id, chosen.info.eos_id, chosen.engine.specials["<new>"]) == (
        None,
        LIBRARY.eos_id(),
        END + 1,
    )


def test_the_dataset_decodes_without_the_folder_and_the_export_agrees(tmp_path):
    configs = {"tokenizer_config": NEW_STYLE["tokenizer_config"] | LLAMA}
    folder, texts = (
        model_folder(tmp_path / "folder", MODEL, **configs),
        [f"{text}<tool>x <tool> y" for text in stories(9)],
    )
    assert pack(put(tmp_path / "a.jsonl", texts), tmp_path / "data", tokenizer=folder).ok
    shutil.rmtree(folder)
    data = open_dataset(tmp_path / "data")
    assert [data.decode(ids) for ids in data] == [f"<s> {text}<end>" for text in texts]

    assert train(tmp_path / "data", tmp_path / "run", "--steps", 1).ok
    assert "differently" not in runner("export", tmp_path / "run", "--output", tmp_path / "exported").ok.err
    encode = library_encoder(tmp_path / "exported/tokenizer.json")
    assert documents_of(tmp_path / "data") == [[BOS, *encode(text), END] for text in texts]
    config = json.loads((tmp_path / "exported/tokenizer_config.json").read_text())
    assert (config["bos_token"], config["eos_token"]) == ("<s>", "<end>")


def test_where_the_configs_change_no_token_the_fingerprint_is_the_releases(tmp_path):
    def fingerprint(spec, **options):
        return resolve_tokenizer(str(spec), **options).info.fingerprint

    alone = model_folder(tmp_path / "alone", MODEL)
    assert fingerprint(SENTENCEPIECE) == fingerprint(alone) == "18c973943b85e64d037fc991e715b8c2"
    template = put(tmp_path / "own.jinja", b"{{ bos_token }}{{ messages }}")
    assert fingerprint(alone, chat_template=str(template), needs_eos=False) == "eb0da13ffa5e4d6b412cce58a4d45625"
    reserved = {str(token_id): token(LIBRARY.id_to_piece(token_id), special=True) for token_id in range(3)}
    config = LLAMA | {"eos_token": "</s>", "add_bos_token": False, "added_tokens_decoder": reserved}
    assert (
        fingerprint(model_folder(tmp_path / "llama", MODEL, tokenizer_config=config))
        == "dd0574f801a7cf303d77df1760d7178d"
    )


def test_a_model_that_is_named_itself_is_read_as_in_the_release_with_a_warning(tmp_path):
    warnings = []
    model_folder(tmp_path, MODEL, **OLD_STYLE)
    tokenizer = resolve_tokenizer(str(tmp_path / "tokenizer.model"), warn=warnings.append)
    assert tokenizer.info.fingerprint == "945251496de3166f12791ead13963775"
    assert "give its folder" in warnings[0]


@pytest.mark.parametrize("name", ["XLNetTokenizer", "XLMRobertaTokenizerFast"])
def test_a_class_with_rules_of_its_own_is_refused(tmp_path, name):
    model_folder(tmp_path, MODEL, tokenizer_config={"tokenizer_class": name})
    with pytest.raises(TokenizerError, match=f"{name.removesuffix('Fast')}, whose ids may not be.*name the .model"):
        resolve_tokenizer(str(tmp_path))
    assert resolve_tokenizer(str(tmp_path / "tokenizer.model")).info.vocab_size == SIZE


@pytest.mark.parametrize(
    "configs",
    [
        {"added_tokens": ["<a>"]},
        {"added_tokens": {"<a>": "one"}},
        {"added_tokens": {"\ud800": SIZE}},
        {"tokenizer_config": {"added_tokens_decoder": {"one": token("<a>")}}},
        {"tokenizer_config": {"added_tokens_decoder": {"600": "<a>"}}},
        {"tokenizer_config": {"additional_special_tokens": [3]}},
        {"tokenizer_config": {"eos_token": {"content": 3}}},
        {"tokenizer_config": {"tokenizer_class": "T5Tokenizer", "extra_ids": -1}},
    ],
)
def test_a_malformed_config_is_named(tmp_path, configs):
    with pytest.raises(TokenizerError, match=f"{next(iter(configs))}.json.*Mend it"):
        resolve_tokenizer(model_folder(tmp_path, MODEL, **configs))
