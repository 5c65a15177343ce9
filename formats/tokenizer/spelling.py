"""The bytes that each token spells, so that a shard's text can be read with no call of a decoder."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.sentence_piece.model import SPACE
from formats.tokenizer.tiktoken import BYTE_LETTERS
from formats.tokenizer.tokenizer import Tokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in enumerate(BYTE_LETTERS)}


class Spelling(NamedTuple):
    """`pieces[id]` is a token's bytes, and empty for the `specials`. Some tokenizers put a space before each text."""

    pieces: list[bytes]
    specials: list[int]
    adds_space: bool

    def of(self, ids: Any) -> bytes:
        return b"".join(self.pieces[token] for token in ids)


def spelling_of(tokenizer: Tokenizer) -> Spelling:
    engine = tokenizer.engine
    spell: Callable[[str], bytes] = _spell_sentence_piece
    added: dict[int, bytes] = {}
    adds_space = True
    if isinstance(engine, HuggingFace):
        spell, adds_space = _speller(engine.spec)
        added = {entry["id"]: _spell_sentence_piece(entry["content"]) for entry in engine.spec["added_tokens"]}
    specials = sorted(engine.specials.values())
    added |= dict.fromkeys(specials, b"")
    pieces = [added[token] if token in added else spell(piece or "") for token, piece in enumerate(engine.vocabulary)]
    return Spelling(pieces, specials, adds_space)


def _speller(spec: dict[str, Any]) -> tuple[Callable[[str], bytes], bool]:
    """Choose how a tokenizer.json's tokens are spelled, and tell whether its texts start with a space of its own."""
    model = spec["model"]
    steps = [step for part in ("normalizer", "pre_tokenizer", "decoder") for step in _steps(spec.get(part))]
    kinds = {step.get("type") for step in steps}
    is_byte_level = "ByteLevel" in kinds
    spell = _spell_byte_level if is_byte_level else _spell_sentence_piece
    if prefix := model.get("continuing_subword_prefix"):
        return lambda piece: spell(piece[len(prefix) :]) if piece.startswith(prefix) else b" " + spell(piece), True
    if suffix := model.get("end_of_word_suffix"):
        return lambda piece: spell(piece[: -len(suffix)]) + b" " if piece.endswith(suffix) else spell(piece), False
    if is_byte_level:
        return spell, any(step.get("add_prefix_space") for step in _steps(spec.get("pre_tokenizer")))
    if "Metaspace" not in kinds and kinds & {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"}:
        return lambda piece: b" " + piece.encode(), True  # Nothing marks where a word ends, so each token is one.
    return spell, bool(kinds & {"Metaspace", "Prepend"})


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    """Yield a part of a tokenizer.json, and all the steps within it."""
    if isinstance(part, dict):
        yield part
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            yield from _steps(inner)


def _spell_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
    except UnicodeEncodeError:  # It was put into the vocabulary as plain text.
        return piece.encode()


def _spell_sentence_piece(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(SPACE, " ").encode()
