"""A tokenizer as the files that `transformers` loads, with its added tokens, BOS and lower-casing built in."""

import base64
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.tokenizer import PROBES, Tokenizer

_SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL = 1, 2, 3


class _VocabularyEntry(NamedTuple):
    text: str
    score: float
    type: int


def transformers_files(tokenizer: Tokenizer, warn: Callable[[str], None]) -> dict[str, bytes]:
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
                "The exported tokenizer.json splits some text differently from the SentencePiece model that it is "
                "made of."
            )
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
        "tokenizer.json": json.dumps(engine.spec | {"post_processor": processor}),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **config}, indent=2
        ),
    }
    if tokenizer.chat_template is not None:
        files["chat_template.jinja"] = tokenizer.chat_template
    return {name: text.encode() for name, text in files.items()}


def _fields(message: bytes) -> list[tuple[int, Any]]:
    from google.protobuf import empty_pb2, unknown_fields

    return [
        (field.field_number, field.data)
        for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    ]


def _as_float(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])


def _from_sentencepiece(data: bytes) -> dict[str, Any]:
    # Fields are read by their numbers in sentencepiece_model.proto: its generated module needs a newer
    # protobuf than Beam allows.
    top = _fields(data)
    trainer, rules = (dict(_fields(dict(top).get(number, b""))) for number in (2, 3))
    entries = (dict(_fields(value)) for number, value in top if number == 1)
    pieces = [
        _VocabularyEntry(entry[1].decode(), _as_float(entry.get(2, 0)), entry.get(3, _NORMAL)) for entry in entries
    ]
    is_bpe, unknown, byte_fallback = trainer.get(3) == 2, trainer.get(40, 0), bool(trainer.get(35))
    charsmap, dummy_prefix, squeezes_spaces = rules.get(2), rules.get(3, True), rules.get(4, True)

    model: dict[str, Any] = {"byte_fallback": byte_fallback}
    if is_bpe:
        vocab = {piece.text: token_id for token_id, piece in enumerate(pieces)}
        by_rank = [piece.text for piece in sorted(pieces, key=lambda piece: -piece.score) if piece.type == _NORMAL]
        halves = ((text[:cut], text[cut:]) for text in by_rank for cut in range(1, len(text)))
        merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
        model |= {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": pieces[unknown].text, "fuse_unk": True}
    else:
        model |= {"type": "Unigram", "unk_id": unknown, "vocab": [[piece.text, piece.score] for piece in pieces]}

    def replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": pattern, "content": content}

    steps: list[dict[str, Any]] = []
    if charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if squeezes_spaces:
        steps += [replace({"Regex": " {2,}"}, " "), replace({"Regex": r"\A | \z"}, "")]
    decoders = [replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if dummy_prefix:
        steps.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    reserved = [(token_id, piece) for token_id, piece in enumerate(pieces) if piece.type in (_CONTROL, _UNKNOWN)]
    return {
        "version": "1.0",
        "added_tokens": [{"id": token_id, "content": piece.text, **flags} for token_id, piece in reserved],
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace({"String": " "}, _SPACE)]},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }
