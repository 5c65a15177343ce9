"""The datasets that a scorer learns from, and a seeded sample of their documents with the value of each."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from formats.dataset import Snapshot
from formats.dataset.column_types import as_floats, nested
from formats.dataset.columns import DocumentColumns
from formats.documents import Documents, Mask
from pipelines.curate.scoring.linear import Floats

_MOST_SHARDS = 256  # Of a large dataset, so that few are opened.
_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 19, 8192
_LEAST_RUNS = 1000  # In a sample, so that it comes from all over a dataset that is sorted.


class Size(NamedTuple):
    documents: int
    tokens: int


class Source:
    """A dataset whose documents all have one `value`, or else each that in the column at a `path`."""

    def __init__(self, dataset: Snapshot, value: float = 0.0, path: list[str] | None = None) -> None:
        self.dataset, self._value, self._path = dataset, value, path
        self._tables = {split: dataset.shards(split) for split in sorted(dataset.manifest.splits)}
        documents, tokens = (
            np.concatenate([getattr(table, name) for table in self._tables.values()]) for name in Size._fields
        )
        self._counts = documents
        if path:
            self._counts = np.array([np.isfinite(self._values(columns)).sum() for _, _, columns in self._shards()])
        self.size = Size(int(self._counts.sum()), round(float(tokens @ (self._counts / documents))))

    def sample(self, share: float, chance: np.random.Generator) -> Iterator[tuple[Documents, Floats]]:
        """Yield runs of documents that have a value, which make up about a share of all those."""
        shard_share = min(max(share, _MOST_SHARDS / np.count_nonzero(self._counts)), 1)
        takes_shard, takes_run = evenly(shard_share, chance), evenly(share / shard_share, chance)
        run_tokens = _RUN_TOKENS if share == 1 else min(int(share * self.size.tokens) // _LEAST_RUNS, _RUN_TOKENS)
        for count, (split, index, columns) in zip(self._counts.tolist(), self._shards(), strict=True):
            if not (count and next(takes_shard)):
                continue
            shard, values = self.dataset.open_shard(self._tables[split], index), self._values(columns)
            for start, stop in shard.runs(0, len(shard), run_tokens, _RUN_DOCUMENTS):
                has_value: Mask = np.isfinite(values[start:stop])
                if bool(has_value.any()) and next(takes_run):
                    yield shard.documents(start, stop).select(has_value), values[start:stop][has_value]

    def _shards(self) -> Iterator[tuple[str, int, DocumentColumns]]:
        for split in self._tables:
            for index, columns in enumerate(self.dataset.columns(split)):
                yield split, index, columns

    def _values(self, columns: DocumentColumns) -> Floats:
        if not self._path:
            return np.full(columns.rows, self._value)
        name, *keys = self._path
        floats: Floats = as_floats(reduce(nested, keys, columns[name]))
        return floats


def evenly(share: float, chance: np.random.Generator) -> Iterator[bool]:
    """Say yes at even steps, for that share of all answers."""
    credit = chance.random()
    while True:
        is_taken, credit = divmod(credit + share, 1)
        yield bool(is_taken)
