"""datatrove's `.ds` of bare tokens, with `.ds.index` (each document's end), `.ds.loss` and `.ds.metadata`."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from formats import storage
from formats.documents import Documents
from formats.peers import arrays
from formats.peers.arrays import Export, fault, read_array
from schemas.sources import Piece, Source, TokenFile

COMPANIONS = (".index", ".loss", ".metadata")
ENDINGS = r"\.ds(\.index|\.loss|\.metadata)?"


def cut(source: Source, task_size: int) -> list[Piece]:
    index = arrays.companion(source.address + ".index", source)
    if index.size % 8:
        raise fault(index.url, "it ends inside an entry")
    tokens = int(read_array(index.url, "<u8", index.size - 8, 1)[0]) if index.size else 0
    if source.size not in (2 * tokens, 4 * tokens):
        raise fault(source.address, f"it has {source.size:,} bytes, where its index counts {tokens:,} tokens of 2 or 4")
    width = source.size // tokens if tokens else 2
    # An index or a file that was cut to half can pass for another width. The metadata, where there is one, tells.
    if storage.stat(metadata := source.address + ".metadata"):
        stated = re.match(rb".*\|(\d)\r?\n(\d{1,20})\b", storage.read(metadata, 0, 4096))
        if stated and tokens and (int(stated[1]), int(stated[2])) != (width, tokens):
            raise fault(
                source.address,
                f"its metadata states {int(stated[2]):,} tokens of {int(stated[1])} bytes, its index {tokens:,}",
            )
    loss = storage.stat(source.address + ".loss")
    if loss and loss.size != tokens:
        raise fault(loss.url, f"it has {loss.size:,} flags for {tokens:,} tokens")
    token_file = {"format": "datatrove", "width": width, "index": index.stamp, "loss": loss.stamp if loss else None}
    return arrays.even_pieces(source, index.size // 8, task_size, token_file)


def read(piece: Piece, token_file: TokenFile, max_record: int) -> Iterator[Documents]:
    url, width = piece.source.address, token_file["width"]
    for start, stop in arrays.index_runs(piece):
        ends = read_array(url + ".index", "<i8", 8 * max(start - 1, 0), stop - max(start - 1, 0))
        offsets = np.concatenate([np.zeros(0 if start else 1, np.int64), ends])
        if offsets[0] < 0 or offsets[-1] > piece.source.size // width or (offsets[1:] < offsets[:-1]).any():
            raise fault(url + ".index", f"its offsets are out of order after document {start:,}")
        for first, last in arrays.batch_edges(offsets, url, max_record // width):
            documents = arrays.read_run(url, f"<u{width}", 0, offsets[first : last + 1])
            if token_file["loss"] is not None:
                flags = read_array(url + ".loss", "u1", int(offsets[first]), len(documents.tokens))
                if (flags > 1).any():
                    raise fault(url + ".loss", "it holds a flag that is neither 0 nor 1")
                documents = replace(documents, targets=flags.view(bool))
            yield documents


def files(export: Export) -> list[str]:
    return [export.stem + ".ds" + suffix for suffix in ("", *COMPANIONS)]


def write(export: Export) -> list[str]:
    tokens_url, index_url, loss_url, metadata_url = files(export)
    count = 0
    with (
        storage.writer(index_url) as index,
        storage.writer(loss_url) if export.masked else contextlib.nullcontext() as loss,
        storage.writer(tokens_url) as tokens,
    ):
        for documents in export.batches:
            tokens.write(documents.tokens.data)
            index.write((count + documents.offsets[1:]).astype("<u8").data)
            count += len(documents.tokens)
            if loss:
                loss.write(documents.target_flags().data)
    metadata = f"{export.tokenizer_name}|{export.tokenizer.token_width}\n{count}\n{count:,} tokens"
    storage.write(metadata_url, os.fsencode(metadata))
    return [url for url in files(export) if export.masked or url != loss_url]
