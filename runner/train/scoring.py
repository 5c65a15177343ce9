"""Exact evaluation: each target counts once, whatever the number of ranks."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from formats.documents import Int64, offsets_of
from runner.data.assembly import Pick, assemble
from runner.data.batch import Batch
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet
from runner.data.steps import rank_share
from runner.models.model import MicroBatch, Model
from runner.train import feed
from runner.train.ranks.world import World
from schemas.errors import TokenmillError
from schemas.run_results import DatasetScore, EvalResult

_PASSES_A_CHECK = 16


class Breakdown(Protocol):
    """Hears each target's loss, beside the owner that it gave the target."""

    def owners(self, picks: Sequence[Pick]) -> Int64: ...

    def add(self, owners: Int64, losses: Tensor) -> None: ...


class _Pass(NamedTuple):
    micro: MicroBatch
    text_bytes: int
    owners: Int64 | None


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
    breakdowns: Mapping[RowSet, Breakdown] = {},
) -> EvalResult:
    """Measure the loss on each set of rows, and over all of them.

    `check_in` is called every few passes, equally often on every rank. It may raise to end the evaluation.
    `on_fault` hears of data that this rank cannot read. If it returns, the ranks stay in step, and the result is void.
    """
    was_training = model.training
    model.eval()
    try:
        on_this_rank = [
            _sums(model, row_set, most_tokens, micro_rows, world, check_in, on_fault, breakdowns.get(row_set))
            for row_set in row_sets
        ]
    finally:
        model.train(was_training)
    sums = world.sum(torch.stack(on_this_rank))
    datasets = [
        DatasetScore(
            url=row_set.snapshot.layout.root, split=row_set.split, overlong=row_set.overlong, **_means(*of_set)
        )
        for row_set, of_set in zip(row_sets, sums.tolist(), strict=True)
    ]
    losses, targets, text_bytes = sums.T.tolist()
    all_bytes = sum(text_bytes) if all(text_bytes) else 0
    return EvalResult(datasets=datasets, **_means(sum(losses), sum(targets), all_bytes))


def _means(summed_loss: float, targets: float, text_bytes: float) -> dict[str, Any]:
    loss = summed_loss / max(targets, 1)
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": summed_loss / math.log(2) / text_bytes if text_bytes else None,
        "tokens": int(targets),
    }


@torch.no_grad()
def _sums(
    model: Model,
    row_set: RowSet,
    most_tokens: int | None,
    micro_rows: int,
    world: World,
    check_in: Callable[[], None],
    on_fault: Callable[[TokenmillError], None],
    breakdown: Breakdown | None,
) -> Tensor:
    """Sum this rank's loss, targets and their bytes. A limit takes evenly spaced rows, in order: a shard at a time."""
    first_row, seq_len = offsets_of(row_set.counts), row_set.config.seq_len
    total = int(first_row[-1])
    count = min(total, -(-most_tokens // seq_len)) if most_tokens else total
    share, shard_in_focus = rank_share(count, world.rank, world.size), None

    def make(start: int) -> _Pass:
        nonlocal shard_in_focus
        rows = [number * total // count for number in range(start, min(start + micro_rows, share.stop))]
        shards = (np.searchsorted(first_row, rows, "right") - 1).tolist()
        if shard_in_focus != shards[0]:
            shard_in_focus = shards[0]
            row_set.shards.focus(shards[:1], [])
        picks = [(row_set, shard, row - int(first_row[shard]), 0, row) for shard, row in zip(shards, rows, strict=True)]
        padded = assemble(picks, len(picks), seq_len, row_set.pad)
        (micro,) = feed.micro_batches(Batch(*padded), micro_rows, row_set.is_masked, world)
        return _Pass(micro, row_set.text_size.of(padded), breakdown.owners(picks) if breakdown else None)

    def summed_loss(micro: MicroBatch, owners: Int64 | None) -> Tensor:
        if breakdown is None or owners is None:
            loss: Tensor = model(micro)
            return loss.double()
        losses = model.token_losses(micro).double()
        breakdown.add(owners, losses)
        return losses.sum()

    sums = torch.zeros(3, dtype=torch.float64, device=world.device)
    largest_share = rank_share(count, 0, world.size)
    with contextlib.closing(feed.read_ahead(make, share[::micro_rows])) as passes:
        for _ in largest_share[:: micro_rows * _PASSES_A_CHECK]:
            check_in()
            try:
                for on_host, text_bytes, owners in islice(passes, _PASSES_A_CHECK):
                    micro = feed.to_device(on_host, world.device)
                    sums[:2] += torch.stack([summed_loss(micro, owners), (micro.targets != IGNORE).sum().double()])
                    sums[2] += text_bytes
            except feed.DATA_FAULTS as fault:
                on_fault(fault)
    row_set.shards.focus([], [])
    return sums
