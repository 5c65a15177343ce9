"""Megatron's `.bin` of bare tokens and its `.idx`. Two parallel datasets, of inputs and of targets, are pairs."""

import contextlib
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from formats import storage
from formats.documents import Documents, Int64, offsets_of
from formats.peers import arrays
from formats.peers.arrays import INDEX_ENTRIES, Export, fault, read_array
from formats.sniff import MEGATRON_MAGIC
from schemas.errors import InputError, SettingsError
from schemas.sources import Piece, Source, TokenFile, pinned

INPUTS, TARGETS = "_inputs_document", "_targets_document"
ENDINGS = rf"({INPUTS}|{TARGETS})?\.(bin|idx)"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Side(NamedTuple):
    tokens_url: str
    tokens_size: int
    index_url: str
    dtype: str
    sequences: int
    documents: int
    stamps: str

    def at(self, tokens_url: str) -> "_Side":
        return self._replace(tokens_url=tokens_url, index_url=_index_url(tokens_url))


def _index_url(tokens_url: str) -> str:
    return tokens_url.removesuffix(".bin") + ".idx"


def _open(source: Source) -> _Side:
    index = arrays.companion(_index_url(source.address), source)
    head = storage.read(index.url, 0, _HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(MEGATRON_MAGIC):
        raise fault(index.url, "it does not start with a Megatron index's header")
    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != 1 or code not in _DTYPES:
        raise InputError(
            f"{index.url} has version {version} and dtype code {code}. Only version 1 with integers holds tokens."
        )
    size = _HEADER.size + 12 * sequences + 8 * boundaries
    if index.size not in (size, size + sequences) or not boundaries:
        raise fault(index.url, f"it has {index.size:,} bytes where its counts need {size:,}")
    if index.size > size and any(
        read_array(index.url, "i1", size + position, min(INDEX_ENTRIES, sequences - position)).any()
        for position in range(0, sequences, INDEX_ENTRIES)
    ):
        raise InputError(
            f"{index.url} is multimodal, and a Tokenmill dataset holds text alone. Import a text-only one."
        )
    side = _Side(
        source.address, source.size, index.url, _DTYPES[code], sequences, boundaries - 1, source.stamp + index.stamp
    )
    first, last = (read_array(index.url, "<i8", position, 1)[0] for position in (size - 8 * boundaries, size - 8))
    if (first, last) != (0, sequences):
        raise fault(index.url, f"its documents cover sequences {first:,} to {last:,}, of {sequences:,}")
    start, end = (
        int(_sequence_offsets(side, position, position)[0]) * np.dtype(side.dtype).itemsize
        for position in (0, sequences)
    )
    if (start, end) != (0, source.size):
        raise fault(source.url, f"it has {source.size:,} bytes, but its index covers bytes {start:,} to {end:,}")
    return side


def _sequence_offsets(side: _Side, start: int, stop: int) -> Int64:
    """Read the token offsets of sequences `start` to `stop`, both included, and check them against the one before."""
    if not side.sequences:
        return np.zeros(1, np.int64)
    first, width = max(start - 1, 0), np.dtype(side.dtype).itemsize
    count = max(stop - first, 1)
    lengths = read_array(side.index_url, "<i4", _HEADER.size + 4 * first, count)
    starts = read_array(side.index_url, "<i8", _HEADER.size + 4 * side.sequences + 8 * first, count)
    if not 0 <= starts[0] < 2**62 or (lengths < 0).any():
        raise fault(side.index_url, f"a length or an offset near sequence {first:,} is impossible")
    offsets: Int64 = offsets_of(lengths) + int(starts[0]) // width
    if len(wrong := np.flatnonzero(offsets[:-1] * width != starts)):
        raise fault(side.index_url, f"its offsets are not contiguous at sequence {first + wrong[0]:,}")
    return offsets[start - first : stop - first + 1]


def _document_offsets(side: _Side, start: int, stop: int) -> Int64:
    edges = read_array(side.index_url, "<i8", _HEADER.size + 12 * side.sequences + 8 * start, stop - start + 1)
    if edges[0] < 0 or edges[-1] > side.sequences or (edges[1:] < edges[:-1]).any():
        raise fault(side.index_url, f"its document boundaries are out of order after document {start:,}")
    offsets: Int64 = _sequence_offsets(side, int(edges[0]), int(edges[-1]))[edges - edges[0]]
    if offsets[-1] > side.tokens_size // np.dtype(side.dtype).itemsize:
        raise fault(side.index_url, f"its offsets run past the end of {side.tokens_url}")
    return offsets


def cut(source: Source, task_size: int, targets: Source | None = None) -> list[Piece]:
    sides = [_open(side).at(side.url) for side in (source, targets) if side]  # A task's key holds no commit.
    if sides[0].documents != sides[-1].documents:
        raise fault(sides[-1].tokens_url, f"it has {sides[-1].documents:,} targets for {sides[0].documents:,} inputs")
    return arrays.even_pieces(
        source, sides[0].documents, task_size, {"format": "megatron", "sides": list(map(list, sides))}
    )


def read(piece: Piece, token_file: TokenFile, max_record: int) -> Iterator[Documents]:
    sides = [_Side(*side) for side in token_file["sides"]]
    sides = [side.at(pinned(side.tokens_url, piece.source.commit)) for side in sides]
    for start, stop in arrays.index_runs(piece):
        offsets = [_document_offsets(side, start, stop) for side in sides]
        most = max_record // np.dtype(sides[0].dtype).itemsize
        for first, last in arrays.batch_edges(np.sum(offsets, axis=0), piece.source.url, most):
            runs = [
                arrays.read_run(side.tokens_url, side.dtype, 0, side_offsets[first : last + 1])
                for side, side_offsets in zip(sides, offsets, strict=True)
            ]
            yield Documents.paired(*runs) if len(runs) == 2 else runs[0]


def files(export: Export) -> list[str]:
    stems = [export.stem + INPUTS, export.stem + TARGETS] if export.kind == "pairs" and export.masked else [export.stem]
    return [stem + suffix for stem in stems for suffix in (".bin", ".idx")]


def is_foreign(file: storage.FileInfo) -> bool:
    """Tell whether a file that is named like an export is none, such as nanoGPT's `val.bin`, which has no index."""
    return file.url.endswith(".bin") and storage.stat(_index_url(file.url)) is None


def write(export: Export) -> list[str]:
    if export.tokenizer.vocab_size > 2**31:
        raise SettingsError("Megatron's widest token is a signed 32-bit integer, too narrow here. Export to parquet.")
    code = 8 if export.tokenizer.vocab_size < 65500 else 4
    written = files(export)
    with contextlib.ExitStack() as stack:
        pairs = zip(written[::2], written[1::2], strict=True)
        sides = [stack.enter_context(_side_writer(tokens, index, code, export.documents)) for tokens, index in pairs]
        for documents in export.batches:
            for add, part in zip(sides, documents.unpaired() if len(sides) == 2 else [documents], strict=True):
                add(part)
    return written


@contextlib.contextmanager
def _side_writer(tokens_url: str, index_url: str, code: int, count: int) -> Iterator[Callable[[Documents], None]]:
    with storage.writer(index_url) as index, storage.writer(tokens_url) as tokens, tempfile.TemporaryFile() as starts:

        def add(documents: Documents) -> None:
            if documents.lengths.max() >= 2**31:
                raise SettingsError(
                    "Megatron cannot hold the length of a document of 2^31 tokens. Export to datatrove."
                )
            data = documents.tokens.astype(_DTYPES[code], copy=False)
            index.write(documents.lengths.astype("<i4").data)
            starts.write((tokens.tell() + documents.offsets[:-1] * data.itemsize).astype("<i8").data)
            tokens.write(data.data)

        index.write(_HEADER.pack(MEGATRON_MAGIC, 1, code, count, count + 1))
        yield add
        starts.seek(0)
        shutil.copyfileobj(starts, index)
        for position in range(0, count + 1, INDEX_ENTRIES):
            index.write(np.arange(position, min(position + INDEX_ENTRIES, count + 1), dtype="<i8").data)
