"""A tokenizer as the files that `transformers` loads, with its added tokens, BOS and lower-casing built in."""

import json
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.sentence_piece.convert import tokenizer_json
from formats.tokenizer.sentence_piece.engine import SentencePiece
from formats.tokenizer.tokenizer import PROBES, TOOL_TEMPLATE_FILE, Tokenizer


def transformers_files(tokenizer: Tokenizer, warn: Callable[[str], None]) -> dict[str, bytes]:
    info = tokenizer.info
    engine = tokenizer.engine
    if isinstance(engine, SentencePiece):
        engine = _converted(tokenizer, engine, warn)
    assert isinstance(engine, HuggingFace)
    special_ids = {"bos_token": info.bos_id, "eos_token": info.eos_id, "unk_token": info.unk_id}
    named = {key: engine.vocabulary[token_id] for key, token_id in special_ids.items() if token_id is not None}
    config = named | {key: token for key, token in info.template_tokens.items() if token in engine.specials}
    processor = None
    if info.bos_id is not None:  # A prompt gets the BOS that documents had, and no EOS.
        bos = named["bos_token"]
        parts: list[Any] = [
            {"SpecialToken": {"id": bos, "type_id": 0}},
            *({"Sequence": {"id": n, "type_id": 0}} for n in "AB"),
        ]
        tokens = {bos: {"id": bos, "ids": [info.bos_id], "tokens": [bos]}}
        processor = {"type": "TemplateProcessing", "single": parts[:2], "pair": parts, "special_tokens": tokens}
    files = {
        "tokenizer.json": msgspec.json.encode(engine.spec | {"post_processor": processor}).decode(),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **config}, indent=2
        ),
    }
    if tokenizer.chat_template is not None:
        files["chat_template.jinja"] = tokenizer.chat_template
    if tokenizer.tool_template is not None:
        files[TOOL_TEMPLATE_FILE] = tokenizer.tool_template
    return {name: text.encode() for name, text in files.items()}


def _converted(tokenizer: Tokenizer, engine: SentencePiece, warn: Callable[[str], None]) -> HuggingFace:
    info = tokenizer.info
    converted = HuggingFace(json.dumps(tokenizer_json(engine)).encode(), info.added_tokens, info.lowercase)
    tokens = [token.content for token in engine.additions.tokens.values() if not token.special]
    texts = [*PROBES, *(f"{token}a {token} b{token}" for token in tokens)]
    if not all(map(np.array_equal, converted.encode(texts), engine.encode(texts))):
        warn(
            "The exported tokenizer.json splits some text differently from the SentencePiece model that it is made of."
        )
    return converted
