"""llm.c's and modded-nanogpt's `.bin`: 256 integers, then tokens. A delimiter comes before each document."""

import contextlib
import struct
from collections.abc import Iterator

import numpy as np

from formats import storage
from formats.documents import Documents, Ids
from formats.peers import arrays
from formats.peers.arrays import BATCH_TOKENS, Export, fault, read_array
from formats.sniff import LLMC_VERSIONS
from schemas.errors import SettingsError
from schemas.manifest import TokenizerInfo
from schemas.sources import Piece, Source, TokenFile

FILE_TOKENS = 10**8
ENDINGS = r"_\d{6}\.bin"
_HEADER_SIZE = 1024


def delimiter(tokenizer: TokenizerInfo) -> int:
    token = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if token is None:
        raise SettingsError(
            "llm.c files part documents by a token, and this tokenizer has no BOS or EOS. Give one with --eos."
        )
    return token


def cut(source: Source, task_size: int, tokenizer: TokenizerInfo) -> list[Piece]:
    magic, version, count = read_array(source.address, "<i4", 0, 3).tolist()
    width = LLMC_VERSIONS[magic, version]
    if count < 0 or source.size != _HEADER_SIZE + count * width:
        raise fault(
            source.address, f"it has {source.size:,} bytes, where its header counts {count:,} tokens of {width}"
        )
    return arrays.even_pieces(
        source, count, task_size, {"format": "llmc", "width": width, "delimiter": delimiter(tokenizer)}
    )


def read(piece: Piece, token_file: TokenFile, max_record: int) -> Iterator[Documents]:
    """Read the documents that start in the piece, at a delimiter or the file's start. Tokens keep their order."""
    url, width = piece.source.address, token_file["width"]
    total, stop = (piece.source.size - _HEADER_SIZE) // width, piece.stop or 0
    held: list[Ids] = []  # A document whose end is not read yet.
    position = piece.start
    while position < (total if held else stop):
        count = min(BATCH_TOKENS, stop - position) if position < stop else min(1 << 16, total - position)
        tokens = read_array(url, f"<u{width}", _HEADER_SIZE + position * width, count)
        is_start = tokens == token_file["delimiter"]
        is_start[0] |= position == 0
        starts = np.flatnonzero(is_start)[: 1 if position >= stop else None]
        if held:
            held.append(tokens[: starts[0] if len(starts) else None])
            if (length := sum(map(len, held))) * width > max_record:
                raise arrays.too_long(url, length)
        if len(starts):
            if held:
                yield Documents.of([np.concatenate(held)], tokens.dtype)
            if len(starts) > 1:
                yield Documents(tokens[starts[0] : starts[-1]], np.diff(starts))
            held = [tokens[starts[-1] :]] if position < stop else []
        position += count
    if held:
        yield Documents.of([np.concatenate(held)], held[0].dtype)


def files(export: Export, number: int = 0) -> list[str]:
    return [f"{export.stem}_{number:06}.bin"]


def write(export: Export) -> list[str]:
    token, width = delimiter(export.tokenizer), export.tokenizer.token_width
    magic = next(key for key, size in LLMC_VERSIONS.items() if size == width)
    written: list[str] = []
    count = FILE_TOKENS
    with contextlib.ExitStack() as current:
        for documents in export.batches:
            tokens = _delimiter_first(documents, token)
            while len(tokens):
                if count == FILE_TOKENS:
                    current.close()
                    written += files(export, len(written))
                    file, count = current.enter_context(storage.writer(written[-1])), 0
                part, tokens = tokens[: FILE_TOKENS - count], tokens[FILE_TOKENS - count :]
                file.seek(_HEADER_SIZE + count * width)
                file.write(part.data)
                count += len(part)
                file.seek(0)
                file.write(struct.pack("<iii", *magic, count))
    return written


def _delimiter_first(documents: Documents, token: int) -> Ids:
    """Give each document the delimiter at its start, and none at its end."""
    tokens, starts, lasts = documents.tokens, documents.offsets[:-1], documents.offsets[1:] - 1
    closing = lasts[(tokens[lasts] == token) & (documents.lengths > 1)]
    opening = starts[tokens[starts] != token]
    return np.insert(np.delete(tokens, closing), opening - np.searchsorted(closing, opening), token)
