"""Small SentencePiece models, trained on the spot, and folders with configs around them."""

import io
import json
from functools import cache

import sentencepiece

from tests.support.files import put, stories

LIKE_LLAMA = {
    "model_type": "bpe",
    "vocab_size": 500,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
LIKE_T5 = {"model_type": "unigram", "vocab_size": 150, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


@cache
def trained_model(**options):
    """A model's bytes. `user_defined_symbols` are one string, with commas between them."""
    model = io.BytesIO()
    sentences = iter(stories(60))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, minloglevel=2, num_threads=1, **options
    )
    return model.getvalue()


def model_folder(folder, model, name="tokenizer.model", **configs):
    """Write a model, and each config as a JSON file of its name."""
    put(folder / name, model)
    for config, content in configs.items():
        put(folder / f"{config}.json", json.dumps(content).encode())
    return str(folder)


def token(content, special=False, **rules):
    return {"content": content, "special": special, "normalized": False, **rules}
