"""The stages that find the last document that `--top` keeps, exactly, with no task that holds all the ranks.

In each round, a shard sorts its documents that may still be that one, and answers with marks: some of them at even
steps of tokens, each with the sum so far. That bounds the tokens up to any rank, and so narrows the range for the next
round. A shard with few documents in the range marks them all, so most jobs need one round or two.

A sort of all values would need the exchange, and a histogram would not be exact.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from formats.dataset.layout import Layout
from formats.documents import Int64
from formats.hashes import hash_json
from pipelines.job.curating.deduplicate import SETTLING, decided_slices, read_verdicts
from pipelines.job.curating.opening import OPEN
from pipelines.job.curating.ranks import Ranks
from pipelines.job.curating.scan import SCAN, scanned_shards
from pipelines.job.stage import Earlier, Stage, Stages, TaskContext
from schemas.curation_stages import CurationSettings, Rank, RankReceipt, RankTask
from schemas.job import Job

ROUNDS = 4
MARKS, LEAST_MARKS = 200_000, 32  # Of all shards in a round, and of each. With 32, a sixteenth of the tokens is left.
# `gap` is the tokens between a mark and the shard's one before it, and `tokens` the marked document's own.
_MARK = np.dtype([("key", "<u8"), ("tie", "<u8"), ("gap", "<i8"), ("tokens", "<i8")])

Round = Stage[RankTask, RankReceipt]


class _Range(NamedTuple):
    """The cut comes `after` one rank, and is at most the `last`. Once it `is_found`, it is that."""

    after: Rank | None
    last: Rank | None
    is_found: bool


def _rank(task: RankTask, context: TaskContext) -> RankReceipt:
    layout = Layout(context.job.output)
    ranks = Ranks(layout, task.scanned, CurationSettings.of(context.job))
    stays = read_verdicts(layout, task.scanned, task.decided).keeps(0, len(ranks.tokens))
    is_late = stays & ranks.come_after(task.after) if task.after else stays
    (inside,) = (is_late & ~ranks.come_after(task.last) if task.last else is_late).nonzero()
    inside = inside[np.lexsort((ranks.ties[inside], ranks.keys[inside]))]
    sums = ranks.tokens[inside].cumsum()
    places = np.arange(len(inside))
    if task.most and len(inside) > task.most:
        places = np.unique(np.searchsorted(sums, -(-sums[-1] * np.arange(1, task.most + 1) // task.most)))
    marks, marked = np.empty(len(places), _MARK), inside[places]
    marks["key"], marks["tie"], marks["tokens"] = ranks.keys[marked], ranks.ties[marked], ranks.tokens[marked]
    marks["gap"] = np.diff(sums[places], prepend=0) - marks["tokens"]
    context.advance(task.size)
    tokens, before = (int(ranks.tokens[chosen].sum()) for chosen in (stays, stays & ~is_late))
    return RankReceipt(key=task.key, job=context.job.name, tokens=tokens, before=before, marks=marks.tobytes())


def _narrowed(job: Job, earlier: Earlier, stage: Round) -> _Range:
    """Join a round's marks. Every shard answers in each round, so that the counts are of all."""
    tasks, receipts, top = earlier[stage].tasks, earlier[stage].receipts, CurationSettings.of(job).top
    assert top
    share = Fraction(repr(top["share"]))
    wanted = math.ceil(share * sum(receipt.tokens for receipt in receipts)) - sum(each.before for each in receipts)
    by_shard = [np.frombuffer(receipt.marks, _MARK) for receipt in receipts]
    marks = np.concatenate(by_shard)
    if not len(marks):  # The other curators have left nothing.
        return _Range(None, None, True)
    order = np.lexsort((marks["tie"], marks["key"]))
    # Up to a mark, a shard has at least the tokens to its own last mark, and at most its next gap as well.
    least = (marks["gap"] + marks["tokens"])[order].cumsum()
    next_gaps = np.concatenate([_next_gaps(some) for some in by_shard])
    first_gaps = sum(int(some["gap"][0]) for some in by_shard if len(some))
    most = first_gaps + (marks["tokens"] + next_gaps)[order].cumsum()
    first, last = (int(np.searchsorted(sums, wanted)) for sums in (most, least))
    after = _rank_of(marks[order[first - 1]]) if first else tasks[0].after
    return _Range(after, _rank_of(marks[order[last]]), not marks["gap"].any())


def _next_gaps(marks: NDArray[Any]) -> Int64:
    return np.append(marks["gap"], 0)[1:]


def _rank_of(mark: Any) -> Rank:
    return int(mark["key"]), int(mark["tie"])


def _keyed(task: RankTask) -> RankTask:
    read = [task.scanned.scan, task.scanned.first_line, [part.hash for part in task.decided]]
    return msgspec.structs.replace(task, key=hash_json(["rank", read, task.after, task.last, task.most]))


def _plan_first(job: Job, earlier: Earlier) -> Iterator[RankTask]:
    shards = [scanned for scanned, _ in scanned_shards(job, earlier)]
    ours = [entry for entry in zip(shards, decided_slices(earlier, len(shards)), strict=True) if entry[0].split]
    shared: dict[str, Any] = {"key": "", "after": None, "last": None, "most": max(MARKS // len(ours), LEAST_MARKS)}
    for index, (scanned, decided) in enumerate(ours):
        yield _keyed(RankTask(index=index, size=scanned.shard.size, scanned=scanned, decided=tuple(decided), **shared))


def _plan_next(before: Round, is_last: bool, job: Job, earlier: Earlier) -> Iterator[RankTask]:
    tasks = earlier[before].tasks
    if not tasks or (found := _narrowed(job, earlier, before)).is_found:
        return
    for task in tasks:
        most = None if is_last else task.most
        yield _keyed(msgspec.structs.replace(task, after=found.after, last=found.last, most=most))


def _rounds() -> Stages:
    stages: Stages = [Stage("Rank 1", "Ranking", RankTask, RankReceipt, _plan_first, _rank, (OPEN, SCAN, *SETTLING))]
    for number in range(2, ROUNDS + 1):
        name, plan = f"Rank {number}", partial(_plan_next, stages[-1], number == ROUNDS)
        activity = f"Ranking, round {number}"
        stages.append(Stage(name, activity, RankTask, RankReceipt, plan, _rank, needs=(stages[-1],), is_light=True))
    return stages


RANKING = _rounds()


def cut_of(job: Job, earlier: Earlier) -> Rank | None:
    """Give the rank of the last document that stays, in a job with `--top`."""
    if RANKING[0] not in earlier:
        return None
    return _narrowed(job, earlier, next(stage for stage in reversed(RANKING) if earlier[stage].tasks)).last
