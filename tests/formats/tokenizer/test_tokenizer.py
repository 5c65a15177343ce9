"""These also run on tokenizers 0.23, under `make test-compat`."""

import json

import numpy as np
import pytest
import sentencepiece

from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import HuggingFace, special_entry
from formats.tokenizer.export import transformers_files
from formats.tokenizer.resolve import resolve_tokenizer
from formats.tokenizer.tokenizer import PROBES, check_compatible
from schemas.errors import TokenizerError, TokenmillError
from tests.support.files import SENTENCEPIECE, TOKENIZER, library_encoder, put, stories

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def variant(tmp_path, change, name="variant.json"):
    spec = json.loads(TOKENIZER.read_text())
    change(spec)
    return str(put(tmp_path / name, json.dumps(spec).encode()))


def add_special(spec, *tokens):
    size = len(spec["model"]["vocab"])
    spec["added_tokens"] += [{"id": size + at, "content": token, **FLAGS} for at, token in enumerate(tokens)]


def test_ids_are_the_libraries_own():
    texts = [*stories(20), *PROBES]
    ours, encode = resolve_tokenizer(str(TOKENIZER)), library_encoder()
    assert [ours.encode(text).tolist() for text in texts] == list(map(encode, texts))
    assert [ours.decode(ours.encode(text)) for text in texts] == texts
    ours, theirs = resolve_tokenizer(str(SENTENCEPIECE)), sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE))
    assert [ours.encode(text).tolist() for text in texts] == theirs.encode(texts)
    assert (ours.info.bos_id, ours.info.eos_id) == (None, theirs.eos_id())
    assert ours.decode([*ours.encode("The otter"), ours.info.eos_id]) == "The otter</s>"


def test_the_fingerprint_is_the_same_on_every_library_version_and_follows_each_option():
    options = [{}, {"lowercase": True}, {"eos": "none"}, {"bos": "<|endoftext|>"}, {"add_tokens": ["<a>"]}]
    prints = [resolve_tokenizer(str(TOKENIZER), **option).info.fingerprint for option in options]
    assert prints[0] == "121fd40f6b392d244824f588844bb2c5"
    assert len(set(prints)) == len(options)


def test_saved_truncation_padding_and_dropout_are_switched_off(tmp_path):
    def change(spec):
        spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        spec["padding"] = {"strategy": {"Fixed": 512}, "direction": "Right", "pad_to_multiple_of": None}
        spec["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<|endoftext|>"}
        spec["model"]["dropout"] = 0.5

    text = stories(1)[0]
    assert resolve_tokenizer(variant(tmp_path, change)).encode(text).tolist() == library_encoder()(text)


def test_bos_and_eos_come_from_the_post_processor_and_are_not_in_the_encoding(tmp_path):
    def change(spec):
        add_special(spec, "<go>", "<stop>")
        single = [{"SpecialToken": {"id": "<go>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        single.append({"SpecialToken": {"id": "<stop>", "type_id": 0}})
        tokens = {
            token["content"]: {"id": token["content"], "ids": [token["id"]], "tokens": [token["content"]]}
            for token in spec["added_tokens"]
        }
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": pair,
            "special_tokens": tokens,
        }

    tokenizer = resolve_tokenizer(variant(tmp_path, change))
    assert tokenizer.decode([tokenizer.info.bos_id, *tokenizer.encode("a b"), tokenizer.info.eos_id]) == "<go>a b<stop>"


def test_a_spelled_special_token_is_text_even_where_the_model_holds_it_as_a_piece(tmp_path):
    pieces = [["<unk>", 0.0], ["</s>", 0.0], *([character, -3.0] for character in "ab</s>")]
    added = [{"id": at, "content": token, **FLAGS} for at, token in enumerate(["<unk>", "</s>"])]
    spec = {"version": "1.0", "added_tokens": added, "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces}}
    unigram = resolve_tokenizer(str(put(tmp_path / "unigram.json", json.dumps(spec).encode())))
    assert unigram.encode("a</s>b").tolist() == [2, 4, 5, 6, 7, 3]
    for path, text in ((TOKENIZER, "a<|endoftext|>b<new>"), (SENTENCEPIECE, "a</s>b<new>")):
        tokenizer = resolve_tokenizer(str(path), add_tokens=["<new>"])
        assert not np.isin(tokenizer.encode(text), list(tokenizer.engine.specials.values())).any()
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_eos_is_never_guessed(tmp_path):
    path = variant(tmp_path, lambda spec: add_special(spec, "</s>"), "tokenizer.json")
    with pytest.raises(TokenizerError, match=r"special tokens: <\|endoftext\|>, </s>.*--eos"):
        resolve_tokenizer(path)
    with pytest.raises(TokenizerError, match="'<end>' is not in the vocabulary"):
        resolve_tokenizer(path, eos="<end>")
    put(tmp_path / "tokenizer_config.json", b'{"eos_token": {"content": "</s>"}}')
    assert resolve_tokenizer(str(tmp_path)).info == resolve_tokenizer(path).info
    assert resolve_tokenizer(path).decode([resolve_tokenizer(path).info.eos_id]) == "</s>"


def test_a_sentencepiece_model_with_no_eos_is_refused(tmp_path):
    options = {"model_prefix": str(tmp_path / "bare"), "vocab_size": 80, "eos_id": -1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(stories(50)), **options)
    with pytest.raises(TokenizerError, match="special tokens: <unk>, <s>"):
        resolve_tokenizer(str(tmp_path / "bare.model"))
    assert resolve_tokenizer(str(tmp_path / "bare.model"), add_tokens=["<e>"], eos="<e>").info.eos_id == 80


@pytest.mark.parametrize("content", [b"", b"{}", b'{"model": {"vocab": 3}}', b"version https://git-lfs", b"\x01\x02"])
def test_a_file_that_is_no_tokenizer(tmp_path, content):
    with pytest.raises(TokenizerError, match="not a usable tokenizer"):
        resolve_tokenizer(str(put(tmp_path / "tokenizer.json", content)))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(TokenmillError, match="no such file"):
        resolve_tokenizer("missing/tokenizer.json")


def test_vocabularies_go_together_when_one_extends_the_other():
    base, warnings = resolve_tokenizer(str(TOKENIZER)), []
    check_compatible({"a": base, "b": base.changed(["<x>"]), "c": base.changed(["<x>", "<y>"])}, warnings.append)
    assert warnings == []
    check_compatible({"a": base, "b": Tokenizer.stand_in(base.info.vocab_size, 0)}, warnings.append)
    assert "only the vocabulary's size and EOS" in warnings[0]
    for other in (base.changed(["<y>"]), resolve_tokenizer(str(SENTENCEPIECE)), Tokenizer.stand_in(7, 0)):
        with pytest.raises(TokenizerError, match="a and b disagree"):
            check_compatible({"a": base.changed(["<x>"]), "b": other}, print)


@pytest.mark.parametrize("path", [TOKENIZER, SENTENCEPIECE])
def test_an_exported_tokenizer_keeps_ids_and_lower_casing(tmp_path, path):
    tokenizer = resolve_tokenizer(str(path), lowercase=True, add_tokens=["<x>"])
    for name, data in transformers_files(tokenizer, pytest.fail).items():
        put(tmp_path / name, data)
    encode = library_encoder(tmp_path / "tokenizer.json")
    assert [encode(text) for text in stories(20)] == [tokenizer.encode(text.lower()).tolist() for text in stories(20)]
    assert resolve_tokenizer(str(tmp_path)).engine.vocabulary == tokenizer.engine.vocabulary


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "bos", "eos"),
    [
        ("openai-community/gpt2", None, 50256),
        ("google-t5/t5-small", None, 1),
        pytest.param("FacebookAI/xlm-roberta-base", 0, 2, marks=pytest.mark.slow),
        ("sentence-transformers/all-MiniLM-L6-v2", 101, 102),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None, 2),
    ],
)
def test_real_tokenizers(hub, repository, bos, eos):
    encode, tokenizer = library_encoder(hub(repository)), resolve_tokenizer(repository)
    assert (tokenizer.info.bos_id, tokenizer.info.eos_id) == (bos, eos)
    texts = [" ".join(stories(10)), *PROBES[:4]]
    assert [tokenizer.encode(text).tolist() for text in texts] == list(map(encode, texts))
    assert eos not in tokenizer.encode(f"a{tokenizer.decode([eos])}b {tokenizer.decode([eos])}")
    if "gpt2" in repository:
        assert tokenizer.encode("a<|endoftext|>b").tolist() == [64, 27, 91, 437, 1659, 5239, 91, 29, 65]


@pytest.mark.parametrize("special", [False, True])
def test_added_tokens_with_the_ids_of_others_get_those_that_the_library_gives(tmp_path, special):
    def saved(special):
        entries = [{"id": at, "content": f"<new{at}>", **FLAGS, "special": special} for at in (1, 2)]
        return variant(tmp_path, lambda spec: spec["added_tokens"].extend(entries))

    ids = library_encoder(saved(special=False))("<new2>!<new1>")
    tokenizer = resolve_tokenizer(saved(special), warn=print)
    assert tokenizer.info.vocab_size == max(ids) + 1
    assert [tokenizer.engine.vocabulary[token] for token in ids] == ["<new2>", "!", "<new1>"]


@pytest.mark.parametrize(
    ("merges", "text", "ids"),
    [
        ([["<", "s>"], ["s", ">"]], "<s>", [0, 3]),
        ([["<s>", "s"], ["s", ">"]], "s>", [3]),
        ([["s", ">"]], "<s>", [0, 3]),
    ],
)
def test_no_merge_builds_or_uses_a_special_token(merges, text, ids):
    vocab = {"<": 0, "s": 1, ">": 2, "s>": 3, "<s>": 4, "<s>s": 5}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": merges}, "added_tokens": [special_entry("<s>", 4)]}
    assert HuggingFace(json.dumps(spec).encode(), (), False).encode([text])[0].tolist() == ids
