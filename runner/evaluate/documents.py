"""`runner eval --per-document`: each document's mean loss, with its file and line."""

import json
from collections.abc import Sequence
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formats.dataset import Dataset
from formats.documents import Int64, offsets_of
from formats.shard.reader import Shard
from runner.data.assembly import Pick
from runner.data.objectives import IGNORE
from runner.data.rows import ADDED, RowSet
from runner.train.ranks.world import World

Sums = NDArray[np.float64]  # Rows of a document's number, its summed loss, and its count of targets.


class DocumentLosses:
    """Adds up this rank's losses by the document of a set of rows that each target is from."""

    def __init__(self, row_set: RowSet) -> None:
        self._row_set, self._first_documents = row_set, offsets_of(row_set.shards.table.documents)
        self._sums: list[Sums] = [np.empty((0, 3))]

    def owners(self, picks: Sequence[Pick]) -> Int64:
        """Give the document of each place of the flattened rows, or `IGNORE` where it has no target."""
        row_set = self._row_set
        owners = np.full((len(picks), row_set.config.seq_len), IGNORE)
        for of_row, (_, index, number, key, position) in zip(owners, picks, strict=True):
            documents = row_set.shards.read(index, self._owners_in_row, index, number, row_set.seed(key, position))
            of_row[: len(documents)] = documents
        return owners.ravel()

    def add(self, owners: Int64, losses: Tensor) -> None:
        by_place = np.column_stack([owners, losses[: len(owners)].cpu().numpy(), np.ones(len(owners))])
        self._sums.append(_merged(by_place[owners != IGNORE]))

    def write(self, file: IO[bytes] | None, world: World) -> None:
        """Write a line for each document that had a target. Every rank must call, and rank 0 has the file."""
        sums = _merged(world.gathered(torch.from_numpy(np.concatenate(self._sums))).numpy())
        if file is None:
            return
        snapshot, split = self._row_set.snapshot, self._row_set.split
        origins = Dataset(snapshot, split).origins(sums[:, 0].astype(np.int64))
        for (document, loss, targets), origin in zip(sums, origins, strict=True):
            line = {"url": snapshot.layout.root, "split": split, "document": int(document), **origin._asdict()}
            file.write(json.dumps(line | {"tokens": int(targets), "loss": loss / targets}).encode() + b"\n")

    def _owners_in_row(self, shard: Shard, index: int, number: int, seed: int) -> Int64:
        """Find each target's document. An id that the objective adds goes with its text's next target, or last."""
        _, places, lengths = self._row_set.traced_row(shard, index, number, seed)
        for text in np.split(places, np.cumsum(lengths)[:-1]):
            added, stored = np.flatnonzero(text == ADDED), np.flatnonzero(text >= 0)
            text[added] = text[stored.take(stored.searchsorted(added), mode="clip")]
        documents = self._first_documents[index] + shard.documents_at(places)
        return np.where(places == IGNORE, IGNORE, documents)


def _merged(sums: Sums) -> Sums:
    """Make one row of those of each document, in the documents' order."""
    documents, groups = np.unique(sums[:, 0], return_inverse=True)
    return np.column_stack([documents, np.bincount(groups, sums[:, 1]), np.bincount(groups, sums[:, 2])])
