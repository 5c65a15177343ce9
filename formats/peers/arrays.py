"""What the token formats share: arrays of integers at known places in a file that may be damaged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from formats import storage
from formats.documents import Documents, Ids, Int64
from schemas.errors import InputError
from schemas.manifest import Kind, TokenizerInfo
from schemas.sources import Piece, Source, TokenFile

INDEX_ENTRIES = 1 << 16  # Read at a time.
BATCH_TOKENS = 1 << 21


@dataclass(frozen=True)
class Export:
    """One split on its way out. `stem` is its files' location without a suffix.

    `tokenizer_name` is what `AutoTokenizer.from_pretrained` takes, where the dataset has its tokenizer.
    """

    stem: str
    batches: Iterable[Documents]
    tokenizer: TokenizerInfo
    tokenizer_name: str
    kind: Kind
    documents: int
    masked: bool
    # For the formats that hold them: each batch's origins and stored columns, as Arrow arrays by name.
    columns: Iterable[dict[str, Any]] = ()


def fault(url: str, what: str) -> InputError:
    return InputError(f"{url} is damaged: {what}. Copy it again, or make it again with the tool that wrote it.")


def companion(url: str, of: Source) -> storage.FileInfo:
    found = storage.stat(url)
    if found is None or found.is_folder:
        raise InputError(
            f"{of.url} has no index: {url} is missing, as after an interrupted run. Put it beside the file."
        )
    return found


def read_array(url: str, dtype: Any, offset: int, count: int) -> Ids:
    size = count * np.dtype(dtype).itemsize
    data = storage.read(url, offset, offset + size)
    if len(data) != size:
        raise fault(url, f"it ends before byte {offset + size:,}")
    return np.frombuffer(data, dtype)


def even_edges(total: int, size: int, task_size: int) -> list[tuple[int, int]]:
    """Cut `total` units that take `size` bytes into equal runs of about `task_size` bytes at most."""
    count = max(1, min(total, -(-size // task_size)))
    return list(pairwise(total * number // count for number in range(count + 1)))


def even_pieces(source: Source, total: int, task_size: int, token_file: TokenFile) -> list[Piece]:
    edges = even_edges(total, source.size, task_size)
    size = source.size // len(edges)
    return [Piece(source=source, size=size, start=start, stop=stop, token_file=token_file) for start, stop in edges]


def index_runs(piece: Piece) -> Iterator[tuple[int, int]]:
    assert piece.stop is not None
    for start in range(piece.start, piece.stop, INDEX_ENTRIES):
        yield start, min(start + INDEX_ENTRIES, piece.stop)


def batch_edges(offsets: Int64, url: str, most_tokens: int) -> Iterator[tuple[int, int]]:
    """Yield runs of documents, each small enough to hold at once."""
    if len(offsets) > 1 and (longest := int(np.diff(offsets).max())) > most_tokens:
        raise too_long(url, longest)
    start = 0
    while start < len(offsets) - 1:
        stop = min(int(np.searchsorted(offsets, offsets[start] + BATCH_TOKENS)), len(offsets) - 1)
        yield start, stop
        start = stop


def too_long(url: str, tokens: int) -> InputError:
    return InputError(
        f"{url} has a document of at least {tokens:,} tokens, which is over the limit. Raise --max-record-size."
    )


def read_run(url: str, dtype: Any, base: int, offsets: Int64) -> Documents:
    """Read the documents between these token offsets, in a file whose tokens start at byte `base`."""
    first, last = int(offsets[0]), int(offsets[-1])
    return Documents(read_array(url, dtype, base + first * np.dtype(dtype).itemsize, last - first), np.diff(offsets))
