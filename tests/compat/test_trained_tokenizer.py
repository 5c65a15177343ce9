"""A folder of `tokenmill train-tokenizer` under `transformers`, and beside the trainer of `tokenizers` 0.23."""

import subprocess
import sys

import pytest
import transformers

import tokenmill
from pipelines.learn.vocabulary.pattern import DEFAULT_PATTERN
from tests.support.commands import pack
from tests.support.files import ROOT, SAMPLE, STORIES, documents_of, library_encoder, put, stories
from tests.support.vocabularies import MULTILINGUAL

TEXTS = [*MULTILINGUAL, *stories(5), "a , b . don 't", "".join(map(chr, range(0x300)))]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"bos": "<s>", "eos": "<｜end▁of▁text｜>", "split_pattern": "cl100k_base"},
        {"split_pattern": r"\w+|\s+|[^\w\s]+"},
    ],
)
def test_transformers_gives_the_ids_of_a_pack(tmp_path, flags):
    source = put(tmp_path / "a.jsonl", TEXTS)
    result = tokenmill.train_tokenizer([STORIES, source], vocab_size=600, output=tmp_path / "own", **flags)
    theirs = transformers.AutoTokenizer.from_pretrained(result.url)
    assert (len(theirs), theirs.eos_token, theirs.bos_token) == (600, result.eos, flags.get("bos"))
    assert pack(source, tmp_path / "data", tokenizer=result.url).ok
    assert documents_of(tmp_path / "data") == [[*theirs.encode(text), theirs.eos_token_id] for text in TEXTS]
    assert [theirs.decode(theirs.encode(text), skip_special_tokens=True) for text in TEXTS] == TEXTS
    assert theirs.decode([theirs.eos_token_id]) == result.eos
    assert theirs.eos_token_id not in theirs.encode(result.eos, split_special_tokens=True)


def test_transformers_renders_a_chat_as_a_pack_does(tmp_path):
    result = tokenmill.train_tokenizer(SAMPLE / "chats.jsonl", kind="chat", vocab_size=350, output=tmp_path / "own")
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    source = put(tmp_path / "a.jsonl", [{"messages": chat}])
    assert pack(source, tmp_path / "data", "--kind", "chat", tokenizer=result.url).ok
    theirs = transformers.AutoTokenizer.from_pretrained(result.url)
    assert documents_of(tmp_path / "data") == [theirs.apply_chat_template(chat, return_dict=False)]


def test_it_compresses_as_well_as_the_librarys_own_trainer(tmp_path):
    source, script = put(tmp_path / "raw/a.jsonl", stories(800)), ROOT / "benchmarks/peers/train_tokenizers.py"
    tokenmill.train_tokenizer(source, vocab_size=450, output=tmp_path / "ours")
    subprocess.run([sys.executable, script, source.parent, "450", DEFAULT_PATTERN, tmp_path / "theirs"], check=True)
    ours, theirs = (
        sum(map(len, map(library_encoder(tmp_path / name / "tokenizer.json"), stories()[800:])))
        for name in ("ours", "theirs")
    )
    assert ours == pytest.approx(theirs, rel=0.01)
