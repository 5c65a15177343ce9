"""A SentencePiece model and its additions as a `tokenizer.json`."""

import base64
import re
from typing import Any

from formats.tokenizer.sentence_piece.additions import AddedToken
from formats.tokenizer.sentence_piece.engine import SentencePiece
from formats.tokenizer.sentence_piece.model import SPACE, PieceModel, PieceType

_PREPEND_SCHEMES = {"unspaced": "always", "first": "first"}


def tokenizer_json(engine: SentencePiece) -> dict[str, Any]:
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
