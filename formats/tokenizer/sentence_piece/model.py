"""Read and change a `.model` file, and `additions.json`, which records what a folder's configs change about it.

A `.model` is a protobuf message. Its fields are read by their numbers in sentencepiece_model.proto, because the
generated module needs a newer protobuf than Beam allows. docs/format.md specifies `additions.json`.
"""

import struct
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

from schemas.manifest import TokenId
from schemas.stored import Frozen

SPACE = "\u2581"

_PIECE, _TRAINER, _NORMALIZER, _DENORMALIZER = 1, 2, 3, 5
_TEXT, _SCORE, _TYPE = 1, 2, 3  # Of a piece.
_MODEL_TYPE, _BYTE_FALLBACK, _BOS_PIECE, _EOS_PIECE = 3, 35, 46, 47  # Of the trainer.
_CHARSMAP, _DUMMY_PREFIX, _SQUEEZES_SPACES = 2, 3, 4  # Of the normalizer.
_BPE = 2
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5

# Added tokens cut a text into stretches. These get the model's dummy prefix: each one, each one that does not start
# with a space, the first one unless it starts with a space, or none.
DummyPrefix = Literal["each", "unspaced", "first", "none"]


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class ModelPiece(NamedTuple):
    text: str
    score: float
    type: PieceType

    @property
    def is_reserved(self) -> bool:
        return self.type in (PieceType.UNKNOWN, PieceType.CONTROL)


class PieceModel:
    """A file that the library has loaded, and so is well formed. Where a message repeats a field, the last counts."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._fields = list(_read_fields(data))
        trainer, normalizer = self._merged(_TRAINER), self._merged(_NORMALIZER)
        self.is_bpe: bool = trainer.get(_MODEL_TYPE) == _BPE
        self.byte_fallback = bool(trainer.get(_BYTE_FALLBACK))
        self.bos_piece: str = trainer.get(_BOS_PIECE, b"<s>").decode()
        self.eos_piece: str = trainer.get(_EOS_PIECE, b"</s>").decode()
        self.charsmap: bytes = normalizer.get(_CHARSMAP, b"")
        self.dummy_prefix = bool(normalizer.get(_DUMMY_PREFIX, True))
        self.squeezes_spaces = bool(normalizer.get(_SQUEEZES_SPACES, True))

    @cached_property
    def pieces(self) -> list[ModelPiece]:
        return [_read_piece(message) for number, message in self._fields if number == _PIECE]

    def with_pieces(self, changed: Mapping[int, ModelPiece]) -> bytes:
        """Give the file with other pieces at these ids."""
        messages = [message for number, message in self._fields if number == _PIECE]
        for token_id, piece in changed.items():
            messages[token_id] = _write_piece(piece)
        pieces = [_write_sized(_PIECE, message) for message in messages]
        # The library would refuse the model if its self-test, which is left out, no longer held.
        kept = (_TRAINER, _NORMALIZER, _DENORMALIZER)
        settings = [_write_sized(number, message) for number, message in self._fields if number in kept]
        return b"".join([*pieces, *settings])

    def _merged(self, wanted: int) -> dict[int, Any]:
        return dict(_read_fields(b"".join(message for number, message in self._fields if number == wanted)))


def without_dummy_prefix(data: bytes) -> bytes:
    return data + _write_sized(_NORMALIZER, _write_number(_DUMMY_PREFIX, 0))


def without_squeezing(data: bytes) -> bytes:
    return data + _write_sized(_NORMALIZER, _write_number(_SQUEEZES_SPACES, 0))


def _read_piece(message: bytes) -> ModelPiece:
    fields = dict(_read_fields(message))
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    return ModelPiece(fields[_TEXT].decode(), score, PieceType(fields.get(_TYPE, PieceType.NORMAL)))


def _write_piece(piece: ModelPiece) -> bytes:
    score = _write_varint(_SCORE << 3 | _FIXED_32) + struct.pack("<f", piece.score)
    return _write_sized(_TEXT, piece.text.encode()) + score + _write_number(_TYPE, piece.type)


def _read_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each field's number and its value: an integer for a varint, and bytes for the rest."""
    position = 0
    while position < len(message):
        key, position = _read_varint(message, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            value, position = _read_varint(message, position)
            yield number, value
            continue
        if wire_type == _SIZED:
            size, position = _read_varint(message, position)
        else:
            size = 8 if wire_type == _FIXED_64 else 4
        yield number, message[position : position + size]
        position += size


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    value, shift = 0, 0
    while True:
        byte = message[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position


def _write_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _write_varint(value >> 7)


def _write_number(number: int, value: int) -> bytes:
    return _write_varint(number << 3 | _VARINT) + _write_varint(value)


def _write_sized(number: int, value: bytes) -> bytes:
    return _write_varint(number << 3 | _SIZED) + _write_varint(len(value)) + value


class AddedToken(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A token that is found in the raw text, or a special one, which only a chat template can write.

    `lstrip` and `rstrip` take in the white space on one side. A `single_word` is not found inside a word.
    """

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def __post_init__(self) -> None:
        self.content.encode()  # JSON can spell a lone surrogate, which is no text.

    @property
    def has_rules(self) -> bool:
        return self.lstrip or self.rstrip or self.single_word


class Additions(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """`tokens` are in the order of their ids. Those beyond the model's follow it with no gap.

    `keeps_spaces` switches off the model's removal of extra spaces.
    """

    tokens: dict[TokenId, AddedToken] = {}
    dummy_prefix: DummyPrefix = "each"
    keeps_spaces: bool = False

    def applied_to(self, data: bytes) -> bytes:
        """Change a model so that its pieces have the tokens' names, and no text gives a special one."""
        if self.tokens:
            data = self._with_tokens(PieceModel(data))
        if self.dummy_prefix == "none":
            data = without_dummy_prefix(data)
        return without_squeezing(data) if self.keeps_spaces else data

    def _with_tokens(self, model: PieceModel) -> bytes:
        changed = {}
        for token_id, token in self.tokens.items():
            if token_id >= len(model.pieces):
                continue
            piece = model.pieces[token_id]._replace(text=token.content)
            if token.special and is_spelled(piece.text, piece.type):
                piece = piece._replace(type=PieceType.CONTROL)
            changed[token_id] = piece
        return model.with_pieces(changed)


def is_spelled(text: str, piece_type: PieceType) -> bool:
    """Tell whether text gives this piece, and could do without it. A single character could not."""
    return piece_type in (PieceType.NORMAL, PieceType.USER_DEFINED) and len(text) > 1
