"""A tokenizer as the files that `transformers` loads, with its added tokens, BOS and lower-casing built in."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.sentence_piece.engine import SentencePiece
from formats.tokenizer.sentence_piece.model import SPACE, AddedToken, PieceModel, PieceType
from formats.tokenizer.tokenizer import PROBES, TOOL_TEMPLATE_FILE, Tokenizer

_PREPEND_SCHEMES = {"unspaced": "always", "first": "first"}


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
    converted = HuggingFace(json.dumps(_tokenizer_json(engine)).encode(), info.added_tokens, info.lowercase)
    tokens = [token.content for token in engine.additions.tokens.values() if not token.special]
    texts = [*PROBES, *(f"{token}a {token} b{token}" for token in tokens)]
    if not all(map(np.array_equal, converted.encode(texts), engine.encode(texts))):
        warn(
            "The exported tokenizer.json splits some text differently from the SentencePiece model that it is made of."
        )
    return converted


def _tokenizer_json(engine: SentencePiece) -> dict[str, Any]:
    """Describe a SentencePiece model and its additions as a `tokenizer.json`."""
    model = PieceModel(engine.data)
    steps: list[dict[str, Any]] = []
    if model.charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.charsmap).decode()})
    if model.squeezes_spaces:
        steps += [_replace({"Regex": " {2,}"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    splitters: list[dict[str, Any]] = []
    if scheme := _PREPEND_SCHEMES.get(engine.additions.dummy_prefix):
        splitters.append({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False})
    elif model.dummy_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE})
    if kept_whole := _kept_whole(model):
        pattern = "|".join(map(re.escape, sorted(kept_whole, key=len, reverse=True)))
        splitters.append({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False})
    decoders = [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if model.dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(model, engine),
        "normalizer": {"type": "Sequence", "normalizers": [*steps, _replace({"String": " "}, SPACE)]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _model(model, engine.unk_id),
    }


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _kept_whole(model: PieceModel) -> list[str]:
    """List the pieces that BPE takes as they are, where no merge may lead to them."""
    return [piece.text for piece in model.pieces if model.is_bpe and piece.type is PieceType.USER_DEFINED]


def _added_tokens(model: PieceModel, engine: SentencePiece) -> list[dict[str, Any]]:
    reserved = {
        token_id: AddedToken(content=piece.text, special=True)
        for token_id, piece in enumerate(model.pieces)
        if piece.is_reserved
    }
    return [
        {"id": token_id, "normalized": False, **{key: token[key] for key in AddedToken.__struct_fields__}}
        for token_id, token in sorted((reserved | engine.additions.tokens).items())
    ]


def _model(model: PieceModel, unk_id: int | None) -> dict[str, Any]:
    pieces, shared = model.pieces, {"byte_fallback": model.byte_fallback}
    if not model.is_bpe:
        return shared | {"type": "Unigram", "unk_id": unk_id, "vocab": [[piece.text, piece.score] for piece in pieces]}
    vocab = {piece.text: token_id for token_id, piece in enumerate(pieces)}
    by_rank = [piece.text for piece in sorted(pieces, key=lambda piece: -piece.score) if piece.type is PieceType.NORMAL]
    halves = ((text[:cut], text[cut:]) for text in by_rank for cut in range(1, len(text)))
    merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
    if _kept_whole(model):
        shared["ignore_merges"] = True
    unk_token = pieces[unk_id or 0].text
    return shared | {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": unk_token, "fuse_unk": True}
