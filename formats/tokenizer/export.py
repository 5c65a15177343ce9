"""A tokenizer as the files that `transformers` loads, with its added tokens, BOS and lower-casing built in."""

import base64
import json
from typing import Any

from formats.terminal import warn
from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.tokenizer import PROBES, Tokenizer

_SPACE = "\u2581"


def transformers_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    info = tokenizer.info
    engine = tokenizer.engine
    if not isinstance(engine, HuggingFace):
        converted = json.dumps(_from_sentencepiece(tokenizer.files["tokenizer.model"])).encode()
        engine = HuggingFace(converted, info.added_tokens, info.lowercase)
        if any(
            ids.tolist() != tokenizer.encode(text).tolist()
            for text, ids in zip(PROBES, engine.encode(PROBES), strict=True)
        ):
            warn(
                "The exported tokenizer.json splits some text differently from the SentencePiece model that it is made of."
            )
    own = {"bos_token": info.bos_id, "eos_token": info.eos_id, "unk_token": info.unk_id}
    named = {key: engine.vocabulary[at] for key, at in own.items() if at is not None}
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
        "tokenizer.json": json.dumps(engine.spec | {"post_processor": processor}),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **config}, indent=2
        ),
    }
    if tokenizer.chat_template is not None:
        files["chat_template.jinja"] = tokenizer.chat_template
    return {name: text.encode() for name, text in files.items()}


def _from_sentencepiece(data: bytes) -> dict[str, Any]:
    from sentencepiece import sentencepiece_model_pb2 as messages

    proto = messages.ModelProto.FromString(data)
    trainer, rules, pieces = proto.trainer_spec, proto.normalizer_spec, list(proto.pieces)
    model: dict[str, Any] = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.BPE:
        vocab = {piece.piece: at for at, piece in enumerate(pieces)}
        by_rank = [
            piece.piece for piece in sorted(pieces, key=lambda piece: -piece.score) if piece.type == piece.NORMAL
        ]
        halves = ((text[:cut], text[cut:]) for text in by_rank for cut in range(1, len(text)))
        merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
        model |= {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "unk_token": pieces[trainer.unk_id].piece,
            "fuse_unk": True,
        }
    else:
        model |= {
            "type": "Unigram",
            "unk_id": trainer.unk_id,
            "vocab": [[piece.piece, piece.score] for piece in pieces],
        }

    def replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": pattern, "content": content}

    steps: list[dict[str, Any]] = []
    if rules.precompiled_charsmap:
        steps.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules.precompiled_charsmap).decode()}
        )
    if rules.remove_extra_whitespaces:
        steps += [replace({"Regex": " {2,}"}, " "), replace({"Regex": r"\A | \z"}, "")]
    decoders = [replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if rules.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    reserved = [(at, piece) for at, piece in enumerate(pieces) if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    return {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": piece.piece, **flags} for at, piece in reserved],
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace({"String": " "}, _SPACE)]},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }
