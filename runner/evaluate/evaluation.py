"""`runner eval` on one rank, with each document's mean loss for `--per-document`."""

import contextlib
import json
from collections.abc import Sequence
from typing import IO

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.open import tokenizers_of
from formats.documents import Int64, offsets_of
from formats.shard.reader import Shard
from formats.storage import urls
from formats.tokenizer.tokenizer import check_compatible
from runner.data.assembly import Pick
from runner.data.objectives import IGNORE, OBJECTIVES
from runner.data.rows import ADDED, RowSet
from runner.data.shards import attach_cache
from runner.train import feed
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.stop_request import StopRequest
from runner.train.ranks.world import World, joined
from runner.train.scoring import score
from runner.train.vocabulary import check_covers
from schemas.errors import DatasetError, RunError
from schemas.reporter import Reporter
from schemas.run_results import EvalResult
from schemas.train import EvalConfig

Sums = NDArray[np.float64]  # Rows of a document's number, its summed loss, and its count of targets.


def evaluate(config: EvalConfig, reporter: Reporter, request: StopRequest) -> EvalResult:
    """Measure a model's loss. It has nothing to save, so it leaves a signal to end it, and never heeds `request`."""
    with joined(config, reporter) as world, contextlib.ExitStack() as stack:
        snapshots, trained = list(map(Snapshot.open, config.data)), open_pretrained(config.model, world)
        check_compatible(tokenizers_of(snapshots) | {trained.name: trained.tokenizer}, world.reporter.warn)
        row_sets = [_rows_for(trained, snapshot, config, world.reporter) for snapshot in snapshots]
        breakdowns = {row_set: DocumentLosses(row_set) for row_set in row_sets if config.per_document}
        file = None
        if config.per_document and world.leads:  # Opened first, so that a bad location costs no evaluation.
            file = stack.enter_context(storage.writer(urls.normalize(config.per_document)))
        if cache := attach_cache((), [rows.shards for rows in row_sets], 0, config.cache_dir, config.cache_size):
            stack.callback(cache.close)
        model = trained.model().to(world.device).configure(world.bf16, world.compiled)
        most_rows = max(int(row_set.counts.sum()) for row_set in row_sets)
        micro_rows = feed.micro_batch_size(config.micro_batch_size, most_rows, row_sets[0].config.seq_len, world)
        result = score(model, row_sets, config.eval_tokens, micro_rows, world, breakdowns=breakdowns)
        for breakdown in breakdowns.values():
            breakdown.write(file, world)
        return result


def _rows_for(trained: Pretrained, snapshot: Snapshot, config: EvalConfig, reporter: Reporter) -> RowSet:
    """Make a split's rows as the model was trained on, apart from what the settings change."""
    root = snapshot.layout.root
    check_covers(trained.vocab_size, snapshot)
    if config.split == "val" and "val" not in snapshot.manifest.splits:
        raise DatasetError(f"{root} has no val split. Give --split train, or pack with --val-fraction.")
    given = {name: getattr(config, name) for name in ("seq_len", "objective", "packing", "document_mask", "overlong")}
    rows = msgspec.structs.replace(trained.rows, **{name: value for name, value in given.items() if value is not None})
    objective = OBJECTIVES[rows.objective]
    first_extra = trained.state.first_sentinel if trained.state else objective.first_extra_id_in(trained.tokenizer)
    row_set = RowSet(snapshot, config.split, rows, first_extra, lambda: trained.tokenizer)
    extra_ids = row_set.objective.extra_ids()
    if extra_ids and first_extra + extra_ids > trained.useful_ids(rows.objective, first_extra):
        raise RunError(
            f"{trained.name} lacks the sentinels for {rows.objective} rows of {rows.seq_len}. "
            "Use the objective and length of its run."
        )
    if row_set.overlong and row_set.overlong_rule != "split":
        reporter.warn(
            f"{row_set.overlong:,} examples of {root} are longer than a row: {row_set.overlong_rule}. "
            "Raise --seq-len to count them whole."
        )
    return row_set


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
