"""Exact evaluation: each target counts once, whatever the number of ranks."""

import contextlib
import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from formats.documents import offsets_of
from runner.data.batch import assemble
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet
from runner.data.steps import rank_share
from runner.models.model import MicroBatch, Model
from runner.train import feed
from runner.train.ranks.world import World
from schemas.errors import TokenmillError
from schemas.results import DatasetScore, EvalResult

_PASSES_A_CHECK = 16


def _raise(fault: TokenmillError) -> None:
    raise fault


def score(
    model: Model,
    row_sets: Sequence[RowSet],
    most_tokens: int | None,
    micro_rows: int,
    world: World,
    check_in: Callable[[], None] = lambda: None,
    on_fault: Callable[[TokenmillError], None] = _raise,
) -> EvalResult:
    """Measure the loss on each set of rows, and over all of them.

    `check_in` is called every few passes, equally often on every rank. It may raise to end the evaluation.
    `on_fault` hears of data that this rank cannot read. If it returns, the ranks stay in step, and the result is void.
    """
    was_training = model.training
    model.eval()
    try:
        on_this_rank = [
            _sums(model, row_set, most_tokens, micro_rows, world, check_in, on_fault) for row_set in row_sets
        ]
    finally:
        model.train(was_training)
    losses, targets = world.sum(torch.stack(on_this_rank)).T.tolist()
    datasets = [
        DatasetScore(
            url=row_set.snapshot.layout.root, split=row_set.split, overlong=row_set.overlong, **_mean(loss, count)
        )
        for row_set, loss, count in zip(row_sets, losses, targets, strict=True)
    ]
    return EvalResult(datasets=datasets, **_mean(sum(losses), sum(targets)))


def _mean(summed_loss: float, targets: float) -> dict[str, Any]:
    loss = summed_loss / max(targets, 1)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": int(targets)}


@torch.no_grad()
def _sums(
    model: Model,
    row_set: RowSet,
    most_tokens: int | None,
    micro_rows: int,
    world: World,
    check_in: Callable[[], None],
    on_fault: Callable[[TokenmillError], None],
) -> torch.Tensor:
    """Sum this rank's loss and targets. A limit takes evenly spaced rows, in order: one shard at a time."""
    first_row, seq_len = offsets_of(row_set.counts), row_set.config.seq_len
    total = int(first_row[-1])
    count = min(total, -(-most_tokens // seq_len)) if most_tokens else total
    share, shard_in_focus = rank_share(count, world.rank, world.size), None

    def make(start: int) -> list[MicroBatch]:
        nonlocal shard_in_focus
        rows = [number * total // count for number in range(start, min(start + micro_rows, share.stop))]
        shards = (np.searchsorted(first_row, rows, "right") - 1).tolist()
        if shard_in_focus != shards[0]:
            shard_in_focus = shards[0]
            row_set.shards.focus(shards[:1], [])
        picks = [(row_set, shard, row - int(first_row[shard]), 0, row) for shard, row in zip(shards, rows, strict=True)]
        batch = assemble(picks, len(picks), seq_len, row_set.pad)
        return feed.micro_batches(batch, micro_rows, row_set.is_masked, world)

    sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    largest_share = rank_share(count, 0, world.size)
    with contextlib.closing(feed.read_ahead(make, share[::micro_rows])) as batches:
        for _ in largest_share[:: micro_rows * _PASSES_A_CHECK]:
            check_in()
            try:
                for (on_host,) in islice(batches, _PASSES_A_CHECK):
                    micro = feed.to_device(on_host, world.device)
                    sums += torch.stack([model(micro).double(), (micro.targets != IGNORE).sum().double()])
            except feed.DATA_FAULTS as fault:
                on_fault(fault)
    row_set.shards.focus([], [])
    return sums
