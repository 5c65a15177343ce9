"""Modalities' `.pbin`: a header, the tokens, then a pickled list of (byte offset, byte length)."""

import base64
import contextlib
import io
import pickle
import pickletools
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from formats import storage
from formats.documents import Documents, Int64, offsets_of
from formats.peers import arrays
from formats.peers.arrays import Export, fault
from schemas.errors import InputError
from schemas.sources import Piece, Source, TokenFile

ENDINGS = r"\.pbin"

# Today's header, then those before April and February 2024.
_HEADERS = (struct.Struct("<QI"), struct.Struct(">QI"), struct.Struct(">Q"))
# The opcodes of a list of pairs of integers. An unpickler that forbids globals still allocates what an opcode claims.
_PLAIN_PICKLE = re.compile(
    rb"(?:[\](\x94\x86aet]|[\x80Kqh].|M..|J....|[rj]...\0|\x95.{8}|\x8a(?:\0|"
    + b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(1, 9))
    + rb"))*+\.",
    re.DOTALL,
)
_PAIR = np.dtype([("a", "S2"), ("offset", "<i8"), ("b", "S2"), ("length", "<i8"), ("tuple", "S1")])


class _NoGlobals(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a global")


def _header(source: Source) -> tuple[int, int, str]:
    """Read the header's size, the tokens' size in bytes, and their dtype."""
    head = storage.read(source.address, 0, 12).ljust(12, b"\xff")
    for header in _HEADERS:
        size, width, *_ = (*header.unpack_from(head), 4)
        end = header.size + size
        if size and width in (1, 2, 4) and end < source.size and storage.read(source.address, end, end + 1) == b"\x80":
            return header.size, size, f"{header.format[0]}u{width}"
    if not any(head[:8]):
        raise fault(source.address, "its header counts no tokens, so its writing was interrupted")
    raise fault(
        source.address,
        "no Modalities header fits it: the index is not where the header says, as when a file is cut short",
    )


def _entries(url: str, data: bytes) -> Int64:
    if not _PLAIN_PICKLE.fullmatch(data):
        with contextlib.suppress(ValueError, DeprecationWarning):  # It decodes any string that it meets.
            if any(op.name in ("GLOBAL", "STACK_GLOBAL", "INST") for op, _, _ in pickletools.genops(data)):
                raise InputError(
                    f"The index of {url} is a pickle that names a global, and could run code. Do not load this file."
                )
        raise fault(url, "its index is cut short, or is not a pickled list of offsets and lengths")
    try:
        pairs = _NoGlobals(io.BytesIO(data)).load()
        if all(len(pair) == 2 and type(pair[0]) is int and type(pair[1]) is int for pair in pairs):
            return np.array(pairs, np.int64).reshape(-1, 2)
    except (pickle.UnpicklingError, ValueError, TypeError, EOFError, AttributeError, OverflowError, MemoryError):
        pass
    raise fault(url, "its index is not a list of offsets and lengths")


def cut(source: Source, task_size: int) -> list[Piece]:
    """Plan the pieces. A pickle cannot be read in parts, so each piece carries its share of the index."""
    base, size, dtype = _header(source)
    width = np.dtype(dtype).itemsize
    starts, lengths = _entries(source.address, storage.read(source.address, base + size)).T
    if (
        not len(starts)
        or starts[0] not in (0, base)
        or ((lengths < 0) | (lengths > size) | (lengths % width > 0)).any()
    ):
        raise fault(source.address, "its index is empty, or has an impossible first offset or length")
    offsets = offsets_of(lengths)
    if len(wrong := np.flatnonzero(offsets[:-1] + starts[0] != starts)):
        raise fault(
            source.address, f"its offsets are not contiguous at document {wrong[0] + 1:,}, as after a faulty merge"
        )
    if offsets[-1] != size:
        raise fault(source.address, f"its index covers {offsets[-1]:,} of its {size:,} bytes of tokens")
    pieces = []
    for start, stop in arrays.even_edges(len(starts), source.size, task_size):
        packed = base64.b64encode(zlib.compress((lengths[start:stop] // width).astype("<i8").tobytes(), 1)).decode()
        token_file = {"format": "modalities", "dtype": dtype, "base": base + int(offsets[start]), "lengths": packed}
        pieces.append(
            Piece(
                source=source, size=int(offsets[stop] - offsets[start]), start=start, stop=stop, token_file=token_file
            )
        )
    return pieces


def read(piece: Piece, token_file: TokenFile, max_record: int) -> Iterator[Documents]:
    url, dtype = piece.source.address, np.dtype(token_file["dtype"])
    offsets = offsets_of(np.frombuffer(zlib.decompress(base64.b64decode(token_file["lengths"])), "<i8"))
    for start, stop in arrays.batch_edges(offsets, url, max_record // dtype.itemsize):
        yield arrays.read_run(url, dtype, token_file["base"], offsets[start : stop + 1])


def files(export: Export) -> list[str]:
    return [export.stem + ".pbin"]


def write(export: Export) -> list[str]:
    width, size = export.tokenizer.token_width, 0
    with storage.writer(files(export)[0]) as file, tempfile.TemporaryFile() as index:
        file.seek(_HEADERS[0].size)
        index.write(pickle.PROTO + b"\x02" + pickle.EMPTY_LIST)
        for documents in export.batches:
            # The pickle is spelled out, since `pickle.dump` needs the whole index as Python objects.
            pairs = np.empty(len(documents), _PAIR)
            pairs["a"] = pairs["b"] = pickle.LONG1 + b"\x08"
            pairs["offset"], pairs["length"] = size + documents.offsets[:-1] * width, documents.lengths * width
            pairs["tuple"] = pickle.TUPLE2
            index.write(pickle.MARK + pairs.tobytes() + pickle.APPENDS)
            size += file.write(documents.tokens.data)
        index.write(pickle.STOP)
        index.seek(0)
        shutil.copyfileobj(index, file)
        file.seek(0)
        file.write(_HEADERS[0].pack(size, width))
    return files(export)
