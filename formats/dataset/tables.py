"""A version's shards and sources, in columns, so that a million rows open without a loop.

They are not Parquet, so that a reader needs only numpy and no library's upgrade can change an id.
"""

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, offsets_of
from formats.shard.header import aligned

MAGIC = b"\x89TOKTABL"
_START = struct.Struct("<8sQ")
_COLUMN = struct.Struct("<16sQ")


def encode(columns: Mapping[str, Sequence[int] | bytes]) -> bytes:
    """Encode a table, each of whose columns is raw bytes or 64-bit numbers."""
    blobs = [data if isinstance(data, bytes) else np.asarray(data, "<u8").tobytes() for data in columns.values()]
    directory = [_COLUMN.pack(name.encode(), len(blob)) for name, blob in zip(columns, blobs, strict=True)]
    padded = [blob.ljust(aligned(len(blob)), b"\0") for blob in blobs]
    return b"".join([_START.pack(MAGIC, len(blobs)), *directory, *padded])


def encode_names(names: Sequence[str]) -> bytes:
    return "".join(name + "\0" for name in names).encode()


class Table:
    """Decoded columns. Every fault is a ValueError."""

    def __init__(self, data: bytes) -> None:
        if len(data) < _START.size or not data.startswith(MAGIC):
            raise ValueError("it does not start with a table's magic number")
        offset = _START.size + _START.unpack_from(data)[1] * _COLUMN.size
        if offset > len(data):
            raise ValueError("its directory runs past its end")
        self._columns = {}
        for name, size in _COLUMN.iter_unpack(data[_START.size : offset]):
            self._columns[name.rstrip(b"\0").decode("latin-1")] = memoryview(data)[offset:][:size]
            offset += aligned(size)
        if offset != len(data):
            raise ValueError("its columns do not account for its size")

    def hashes(self, name: str) -> NDArray[Any]:
        return np.frombuffer(self._column(name), "V16")

    def names(self, name: str) -> list[str]:
        return bytes(self._column(name)).decode().split("\0")[:-1]

    def numbers(self, name: str, rows: int) -> Int64:
        values = np.frombuffer(self._column(name), "<i8")
        if len(values) != rows or (values < 0).any() or values.sum(dtype=float) >= 2.0**63:
            raise ValueError(f"its column {name!r} does not hold a count for each row")
        return values

    def _column(self, name: str) -> memoryview:
        if name not in self._columns:
            raise ValueError(f"it has no column {name!r}")
        return self._columns[name]


@dataclass(frozen=True)
class ShardTable:
    """One split's shards, in order. `first_line` places a shard's task among the lines of all the sources."""

    hash: NDArray[Any]
    size: Int64
    documents: Int64
    tokens: Int64
    first_line: Int64

    @classmethod
    def decode(cls, data: bytes) -> "ShardTable":
        table = Table(data)
        hashes = table.hashes("hash")
        return cls(
            hashes, *(table.numbers(name, len(hashes)) for name in ("size", "documents", "tokens", "first_line"))
        )

    def __len__(self) -> int:
        return len(self.hash)

    def name(self, index: int) -> str:
        return bytes(self.hash[index]).hex()


@dataclass(frozen=True)
class SourceTable:
    """The input files, in order. `first_line` has one more entry than there are sources."""

    name: list[str]
    first_line: Int64
    documents: Int64
    tokens: Int64

    @classmethod
    def decode(cls, data: bytes) -> "SourceTable":
        table = Table(data)
        names = table.names("name")
        lines, documents, tokens = (table.numbers(name, len(names)) for name in ("lines", "documents", "tokens"))
        return cls(names, offsets_of(lines), documents, tokens)

    def named(self, file: str) -> list[str]:
        """Find the sources that FILE can mean: by its name, or by a longer or a shorter path that ends alike."""
        path = os.path.normpath(file)
        within = [name for name in self.name if name == file or f"/{path}".endswith(f"/{name}")]
        return [max(within, key=len)] if within else [name for name in self.name if name.endswith(f"/{path}")]

    def place(self, lines: Int64) -> tuple[Int64, Int64]:
        """Give, for lines among those of all the sources, each one's source and its line there, from 1."""
        numbers = np.searchsorted(self.first_line, lines, "right") - 1
        return numbers, lines - self.first_line[numbers] + 1


@dataclass(frozen=True)
class LocationTable:
    """For each source, a hash of its split and URL, its size and its split: enough to know it again, and no path."""

    hash: NDArray[Any]
    size: Int64
    split: list[str]

    @classmethod
    def decode(cls, data: bytes) -> "LocationTable":
        table = Table(data)
        hashes = table.hashes("hash")
        return cls(hashes, table.numbers("size", len(hashes)), table.names("split"))
