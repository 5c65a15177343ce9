"""Read and change a `.model` file, which is a protobuf message.

Fields go by their numbers in sentencepiece_model.proto: its generated module needs a newer protobuf than Beam allows.
"""

import struct
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

SPACE = "\u2581"

_PIECE, _TRAINER, _NORMALIZER, _DENORMALIZER = 1, 2, 3, 5
_TEXT, _SCORE, _TYPE = 1, 2, 3  # Of a piece.
_MODEL_TYPE, _BYTE_FALLBACK, _BOS_PIECE, _EOS_PIECE = 3, 35, 46, 47  # Of the trainer.
_CHARSMAP, _DUMMY_PREFIX, _SQUEEZES_SPACES = 2, 3, 4  # Of the normalizer.
_BPE = 2
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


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
