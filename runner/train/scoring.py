"""Measure a model's loss, in all and by document. Each target counts once, whatever the number of ranks."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formats.dataset import Dataset
from formats.documents import Int64, offsets_of
from formats.shard.reader import Shard
from runner.data.batch import Batch, Pick, assemble
from runner.data.objectives import IGNORE
from runner.data.rows import ADDED, RowSet
from runner.data.steps import rank_share
from runner.models.model import MicroBatch, Model
from runner.train.prefetch import Prefetcher, micro_batches, to_device
from runner.train.ranks.world import Stop, World
from schemas.run_results import DatasetScore, EvalResult

Sums = NDArray[np.float64]  # Rows of a document's number, its summed loss, and its count of targets.

_PASSES_A_CHECK = 16


class DocumentLosses:
    """Adds up this rank's losses on a set of rows, by the document that each target is from."""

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


@dataclass
class Scorer:
    """Measures a model's loss, on about `most_tokens` of each set of rows. Every rank must call.

    During training it has the run's `stop`, which it checks every few passes. Data that this rank cannot read is then
    reported to `stop` and not raised, so that the ranks stay in step, and the result is void.
    """

    model: Model
    most_tokens: int | None
    micro_rows: int
    world: World
    stop: Stop | None = None

    def score(self, row_sets: Sequence[RowSet], by_document: Mapping[RowSet, DocumentLosses] = {}) -> EvalResult:
        """Measure the loss on each set of rows, and over all of them."""
        was_training = self.model.training
        self.model.eval()
        try:
            on_this_rank = [self._sums(row_set, by_document.get(row_set)) for row_set in row_sets]
        finally:
            self.model.train(was_training)
        sums = self.world.sum(torch.stack(on_this_rank))
        datasets = [
            DatasetScore(url=rows.snapshot.layout.root, split=rows.split, overlong=rows.overlong, **_means(*of_set))
            for rows, of_set in zip(row_sets, sums.tolist(), strict=True)
        ]
        losses, targets, text_bytes = sums.T.tolist()
        all_bytes = sum(text_bytes) if all(text_bytes) else 0
        return EvalResult(datasets=datasets, **_means(sum(losses), sum(targets), all_bytes))

    @torch.no_grad()
    def _sums(self, row_set: RowSet, documents: DocumentLosses | None) -> Tensor:
        """Sum this rank's loss, targets and their bytes. A limit takes evenly spaced rows, a shard at a time."""
        world, micro_rows, stop = self.world, self.micro_rows, self.stop
        first_row, seq_len = offsets_of(row_set.counts), row_set.config.seq_len
        total = int(first_row[-1])
        count = min(total, -(-self.most_tokens // seq_len)) if self.most_tokens else total
        share, current_shard = rank_share(count, world.rank, world.size), None

        def read(start: int) -> tuple[MicroBatch, int, Int64 | None]:
            nonlocal current_shard
            rows = [number * total // count for number in range(start, min(start + micro_rows, share.stop))]
            shards = (np.searchsorted(first_row, rows, "right") - 1).tolist()
            if current_shard != shards[0]:
                current_shard = shards[0]
                row_set.shards.keep(shards[:1], [])
            picks = [(row_set, at, row - int(first_row[at]), 0, row) for at, row in zip(shards, rows, strict=True)]
            padded = assemble(picks, len(picks), seq_len, row_set.pad)
            (micro,) = micro_batches(Batch(*padded), micro_rows, row_set.is_masked, world)
            text_bytes = row_set.text_size.of(padded.inputs, padded.targets)
            return micro, text_bytes, documents.owners(picks) if documents else None

        sums = torch.zeros(3, dtype=torch.float64, device=world.device)
        starts, most_passes = share[::micro_rows], len(rank_share(count, 0, world.size)[::micro_rows])
        with contextlib.closing(Prefetcher(read, starts)) as passes:
            for number in range(most_passes):
                if stop and number % _PASSES_A_CHECK == 0:  # Equally often on every rank.
                    stop.raise_if_agreed()
                if stop and (fault := passes.fault_within(1)):
                    stop.fail(fault)
                elif number < len(starts):
                    on_host, text_bytes, owners = passes.take()
                    micro = to_device(on_host, world.device)
                    if documents and owners is not None:
                        losses = self.model.token_losses(micro).double()
                        documents.add(owners, losses)
                        loss = losses.sum()
                    else:
                        loss = self.model(micro).double()
                    sums[:2] += torch.stack([loss, (micro.targets != IGNORE).sum().double()])
                    sums[2] += text_bytes
        row_set.shards.keep([], [])
        return sums


def _means(summed_loss: float, targets: float, text_bytes: float) -> dict[str, Any]:
    loss = summed_loss / max(targets, 1)
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": summed_loss / math.log(2) / text_bytes if text_bytes else None,
        "tokens": int(targets),
    }
