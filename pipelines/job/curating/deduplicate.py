"""The stages that find duplicates, in rounds. The result is that of one loop over the corpus, wherever it is cut.

In each round, the blocks of documents send their bucket keys to be matched. They then route each document that shares
a bucket to the task that compares it, and settle what the answers make certain. Most documents are settled after one
round. One task takes what is open once that fits a block, or else in the last round.

A task imports the compiled loops when it runs, since the launcher and the plans need none.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from formats.dataset.layout import Layout
from formats.hashes import hash_bytes, hash_json
from pipelines.curate.batch import Verdicts
from pipelines.job import exchange
from pipelines.job.curating.opening import OPEN
from pipelines.job.curating.scan import SCAN, datasets_of, scanned_shards
from pipelines.job.stage import Earlier, Stage, Stages, TaskContext
from pipelines.job.state import read_part, read_parts, write_parts
from schemas.curation_stages import (
    BlockTask,
    CurationSettings,
    DecidedSlice,
    OpenCount,
    PartitionTask,
    ScannedShard,
    SettleReceipt,
    ShardSlice,
)
from schemas.job import Job, Receipt

BLOCK_DOCUMENTS = 100_000
ROUNDS = 4
_VERSION = 1  # It goes up when what the stages store or send changes.

Settle = Stage[BlockTask, SettleReceipt]
Compare = Stage[PartitionTask, OpenCount]


def blocks_of(shards: Sequence[ScannedShard], size: int) -> Iterator[tuple[ShardSlice, ...]]:
    """Cut the shards' documents into blocks of one size, but for the last."""
    slices, room = list[ShardSlice](), size
    for number, scanned in enumerate(shards):
        start = 0
        while start < scanned.shard.documents:
            stop = min(start + room, scanned.shard.documents)
            slices.append(ShardSlice(number=number, scanned=scanned, start=start, stop=stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield tuple(slices)
                slices, room = [], size
    if slices:
        yield tuple(slices)


def _plan_blocks(job: Job, earlier: Earlier) -> Iterator[BlockTask]:
    shards, datasets = [scanned for scanned, _ in scanned_shards(job, earlier)], datasets_of(job, earlier)
    placed = [(scanned.scan, scanned.dataset, scanned.first_line) for scanned in shards]
    ids, threshold = [snapshot.manifest.id for snapshot in datasets], CurationSettings.of(job).dedup_threshold
    corpus = hash_json(["deduplicate", _VERSION, BLOCK_DOCUMENTS, ROUNDS, threshold, placed, ids])
    sources = tuple((snapshot.layout.root, snapshot.manifest.sources) for snapshot in datasets)
    blocks = list(blocks_of(shards, BLOCK_DOCUMENTS))
    shared: dict[str, Any] = {"round": corpus, "blocks": len(blocks), "partitions": len(blocks), "sources": sources}
    for index, slices in enumerate(blocks):
        size = sum(part.scanned.signed_bytes(part.stop - part.start) for part in slices)
        yield BlockTask(index=index, key=hash_json([corpus, "settle", index]), size=size, slices=slices, **shared)


def _open_blocks(earlier: Earlier, settle: Settle) -> list[BlockTask]:
    """List the blocks that a stage has left open, each with the key under which it has stored them."""
    settled = zip(earlier[settle].tasks, earlier[settle].receipts, strict=True)
    return [msgspec.structs.replace(task, stored=task.key) for task, receipt in settled if receipt.open]


def _plan_settling(settle: Settle, compare: Compare, is_last: bool, job: Job, earlier: Earlier) -> Iterator[BlockTask]:
    """`is_last` says that the round which these tasks begin must settle all."""
    partitions = -(-sum(receipt.open for receipt in earlier[compare].receipts) // BLOCK_DOCUMENTS)
    for task in _open_blocks(earlier, settle):
        name = hash_json([task.round, "next"])
        key = hash_json([name, "settle", task.index])
        yield msgspec.structs.replace(task, key=key, round=name, partitions=1 if is_last else partitions)


def _plan_routing(settle: Settle, job: Job, earlier: Earlier) -> Iterator[BlockTask]:
    for task in _open_blocks(earlier, settle):
        yield msgspec.structs.replace(task, key=hash_json([task.round, "route", task.index]))


def _plan_partitions(settle: Settle, name: str, least: int, job: Job, earlier: Earlier) -> Iterator[PartitionTask]:
    """Plan a task for each of the round's partitions, if it has at `least` so many."""
    blocks = _open_blocks(earlier, settle)
    if not blocks or (partitions := blocks[0].partitions) < least:
        return
    first, size = blocks[0], sum(task.size for task in blocks) // partitions
    for index in range(partitions):
        key = hash_json([first.round, name, index])
        yield PartitionTask(index=index, key=key, size=size, blocks=first.blocks, most_members=BLOCK_DOCUMENTS)


def _joined(chunks: Iterable[bytes], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(bytearray().join(chunks), dtype)


def _settle(task: BlockTask, context: TaskContext) -> SettleReceipt:
    """Take the last round's answers. Then store the verdicts, or begin the next round by sending the keys."""
    from pipelines.curate.buckets import summaries_of
    from pipelines.curate.members import STATE, take_answers
    from pipelines.curate.twins import compare
    from pipelines.job.curating.blocks import Block

    layout, block = Layout(context.job.output), Block(context.job, task)
    if task.stored:
        take_answers(block.states, _joined(context.received, STATE))
    elif task.blocks == 1:
        take_answers(block.states, compare(block.open_members(), block.bands))
    members = block.open_members()
    parts = [] if len(members.states) else [verdicts.encode() for verdicts in block.verdicts()]
    files = write_parts(layout, task.key, len(parts), parts) if parts else block.store(members)
    if task.partitions > 1:
        summaries = summaries_of(members, block.bands)
        places = exchange.by_receiver(summaries["key"] % np.uint64(task.partitions), task.partitions)
        chunks = (exchange.with_sender(task.index, summaries.take(chosen)) for chosen in places)
        files |= exchange.send(layout, task.key, task.partitions, chunks)
    context.advance(task.size)
    decisions = tuple(map(hash_bytes, parts))
    return SettleReceipt(key=task.key, job=context.job.name, files=files, open=len(members.states), decisions=decisions)


def _compile_ahead() -> None:
    from pipelines.curate.members import STATE, Bands, Members, give_roles, take_answers
    from pipelines.curate.signatures import minhashes
    from pipelines.curate.text.words import Words
    from pipelines.curate.twins import compare

    bands = Bands.of("near", 0.8)
    members = Members(np.zeros(1, STATE), np.zeros((1, bands.row_size), np.uint16))
    minhashes(Words(np.zeros(0, np.uint32), np.zeros(1, np.int64)))
    give_roles(members, bands)
    take_answers(members.states, compare(members, bands))


def _match_keys(task: PartitionTask, context: TaskContext) -> Receipt:
    from pipelines.curate.buckets import SUMMARY, match

    blocks, summaries = exchange.with_senders(context.received, SUMMARY)
    places, answers = match(summaries, task.most_members)
    files = exchange.send_rows(Layout(context.job.output), task.key, task.blocks, blocks[places], answers)
    context.advance(task.size)
    return Receipt(key=task.key, job=context.job.name, files=files)


def _route(task: BlockTask, context: TaskContext) -> Receipt:
    from pipelines.curate.buckets import SHARED, routes_of
    from pipelines.curate.members import Members
    from pipelines.job.curating.blocks import Block

    block = Block(context.job, task)
    members = block.open_members()
    chunks: Iterable[Members] = [members]
    if task.partitions > 1:
        routes = routes_of(members, block.bands, _joined(context.received, SHARED), task.index, task.partitions)
        chunks = (
            Members(routes.states.take(chosen), members.signatures.take(routes.members[chosen], axis=0))
            for chosen in exchange.by_receiver(routes.tasks, task.partitions)
        )
    files = exchange.send(Layout(context.job.output), task.key, task.partitions, map(Members.encode, chunks))
    context.advance(task.size)
    return Receipt(key=task.key, job=context.job.name, files=files)


def _compare(task: PartitionTask, context: TaskContext) -> OpenCount:
    from pipelines.curate.members import BLOCK_SHIFT, Bands, Members, is_open
    from pipelines.curate.twins import compare

    settings = CurationSettings.of(context.job)
    assert settings.dedup
    bands = Bands.of(settings.dedup, settings.dedup_threshold)
    answers = compare(Members.decode(context.received, bands), bands)
    blocks = answers["number"] >> BLOCK_SHIFT
    files = exchange.send_rows(Layout(context.job.output), task.key, task.blocks, blocks, answers)
    context.advance(task.size)
    return OpenCount(key=task.key, job=context.job.name, files=files, open=int(is_open(answers).sum()))


def _round(number: int, begun: Settle) -> Stages:
    """Make the stages that follow the one which has `begun` a round. The last of them begins the next."""
    match = Stage(
        name=f"Match keys {number}",
        activity=f"Matching keys, round {number}",
        task_type=PartitionTask,
        receipt_type=Receipt,
        plan=partial(_plan_partitions, begun, "match", 2),
        run=_match_keys,
        needs=(begun,),
        receives=begun,
        is_light=number > 1,
    )
    route = Stage(
        name=f"Route {number}",
        activity=f"Routing, round {number}",
        task_type=BlockTask,
        receipt_type=Receipt,
        plan=partial(_plan_routing, begun),
        run=_route,
        needs=(begun,),
        receives=match,
        is_light=number > 1,
    )
    compare = Stage(
        name=f"Compare {number}",
        activity=f"Comparing, round {number}",
        task_type=PartitionTask,
        receipt_type=OpenCount,
        plan=partial(_plan_partitions, begun, "compare", 1),
        run=_compare,
        needs=(begun,),
        receives=route,
        is_light=number > 1,
    )
    settle = Stage(
        name=f"Settle {number}",
        activity=f"Settling, round {number}",
        task_type=BlockTask,
        receipt_type=SettleReceipt,
        plan=partial(_plan_settling, begun, compare, number + 1 >= ROUNDS),
        run=_settle,
        needs=(begun, compare),
        receives=compare,
        is_light=number > 1,
    )
    return [match, route, compare, settle]


def _rounds() -> Stages:
    stages: Stages = [SEND_KEYS]
    for number in range(1, ROUNDS + 1):
        stages += _round(number, stages[-1])
    return stages


SEND_KEYS = Stage(
    "Send keys",
    "Deduplicating",
    BlockTask,
    SettleReceipt,
    _plan_blocks,
    _settle,
    needs=(OPEN, SCAN),
    compile_ahead=_compile_ahead,
)
DEDUPLICATE = _rounds()
SETTLING: list[Settle] = [stage for stage in DEDUPLICATE if stage.run is _settle]


def decided_slices(earlier: Earlier, shards: int) -> list[list[DecidedSlice]]:
    """List, for each shard in the order of precedence, where the verdicts on its slices are."""
    by_shard: list[list[DecidedSlice]] = [[] for _ in range(shards)]
    if SEND_KEYS not in earlier:
        return by_shard
    assert not any(receipt.open for receipt in earlier[SETTLING[-1]].receipts), "the last round settles all"
    for stage in SETTLING:
        for task, receipt in zip(earlier[stage].tasks, earlier[stage].receipts, strict=True):
            for number, (part, name) in enumerate(zip(task.slices, receipt.decisions, strict=False)):
                by_shard[part.number].append(DecidedSlice(part.start, part.stop, task.key, number, name))
    return [sorted(slices, key=lambda decided: decided.start) for slices in by_shard]


def read_verdicts(layout: Layout, scanned: ScannedShard, decided: Iterable[DecidedSlice]) -> Verdicts:
    """Read the verdicts of a shard's scan, and those on the duplicates in some of its slices."""
    parts = [*read_parts(layout, scanned.scan, 1), *(read_part(layout, each.key, each.part) for each in decided)]
    return Verdicts.joined(list(map(Verdicts.decode, parts)))
