"""The two stages that find, for each bucket of a block of documents, the next block that has it too.

Duplicates are decided block by block. These links say which of the documents that stay must be shown to a later
block. Only 8-byte keys are exchanged, each once for a block, so a bucket of a million copies is a few entries.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from formats import storage
from formats.dataset.layout import Layout, signatures_path
from formats.hashes import hash_json
from pipelines.job.curating.scan import scanned_shards
from pipelines.job.curating.signature_files import SignatureFile
from pipelines.job.curating.work_files import read_part, write_parts
from pipelines.job.stage import FinishedStage, Stage, TaskContext
from schemas.curation_stages import CurationSettings, KeysTask, LinkTask, ScannedShard, ShardSlice
from schemas.job import Job, Receipt

BLOCK_DOCUMENTS = 100_000
_PARTITION_KEYS = 4_000_000
_KEYS_A_DOCUMENT = {"exact": 1, "near": 21}  # They only size the partitions.
LINK = np.dtype([("key", "<u8"), ("block", "<u4"), ("next_block", "<u4")])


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


def _keys_name(corpus: str, block: int) -> str:
    return hash_json(["keys", corpus, block])


def _plan_keys(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> Iterator[KeysTask]:
    kind, shards = CurationSettings.of(job).recipe.dedup, [scanned for scanned, _ in scanned_shards(job, earlier)]
    blocks = list(blocks_of(shards, BLOCK_DOCUMENTS))
    if len(blocks) == 1:
        return
    partitions = -(-len(blocks) * BLOCK_DOCUMENTS * _KEYS_A_DOCUMENT[str(kind)] // _PARTITION_KEYS)
    signed = [signatures_path(scanned.shard.hash, str(kind)) for scanned in shards]
    corpus = hash_json([BLOCK_DOCUMENTS, partitions, signed])
    for index, slices in enumerate(blocks):
        size = sum(part.scanned.signed_bytes(part.stop - part.start) for part in slices)
        key = _keys_name(corpus, index)
        yield KeysTask(index=index, key=key, size=size, slices=slices, corpus=corpus, partitions=partitions)


def _deal_keys(task: KeysTask, context: TaskContext) -> Receipt:
    from pipelines.curate.twins import bucket_keys  # It brings numba.

    kind, found = str(CurationSettings.of(context.job).recipe.dedup), []
    for part in task.slices:
        rows, _ = SignatureFile(part.scanned.signatures, part.scanned.shard, kind).read(part.start, part.stop)
        found.append(bucket_keys(rows.copy()).ravel())
    keys = np.sort(np.concatenate(found))
    keys = keys[np.diff(keys, prepend=np.uint64(0)) != 0].astype("<u8")  # Each once, and without the 0 that is none.
    lowest = np.array([(number << 64) // task.partitions for number in range(task.partitions)], np.uint64)
    edges = [*np.searchsorted(keys, lowest), len(keys)]
    parts = (keys[start:stop].tobytes() for start, stop in pairwise(edges))
    files = write_parts(Layout(context.job.output), task.key, task.partitions, parts)
    context.advance(task.size)
    return Receipt(key=task.key, job=context.job.name, files=files)


def _plan_links(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> Iterator[LinkTask]:
    dealt = earlier[-1]
    if not dealt.tasks:
        return
    corpus, partitions = dealt.tasks[0].corpus, dealt.tasks[0].partitions
    size = sum(size for receipt in dealt.receipts for size in receipt.files.values()) // partitions
    for index in range(partitions):
        key = hash_json(["links", corpus, index])
        yield LinkTask(index=index, key=key, size=size, corpus=corpus, blocks=len(dealt.tasks))


def _link(task: LinkTask, context: TaskContext) -> Receipt:
    layout = Layout(context.job.output)

    def keys_of(block: int) -> Any:
        return np.frombuffer(read_part(layout, _keys_name(task.corpus, block), task.index), "<u8")

    by_block = list(storage.in_parallel(keys_of, range(task.blocks), layout.root))
    blocks = np.repeat(np.arange(task.blocks, dtype=np.uint32), list(map(len, by_block)))
    keys = np.concatenate(by_block)
    del by_block
    order = np.argsort(keys, kind="stable")
    keys, blocks = keys[order], blocks[order]
    shared = np.flatnonzero(keys[:-1] == keys[1:])
    links = np.empty(len(shared), LINK)
    links["key"], links["block"], links["next_block"] = keys[shared], blocks[shared], blocks[shared + 1]
    context.advance(task.size)
    return Receipt(key=task.key, job=context.job.name, files=write_parts(layout, task.key, 1, [links.tobytes()]))


KEYS = Stage(name="Deal", activity="Hashing", task_type=KeysTask, receipt_type=Receipt, plan=_plan_keys, run=_deal_keys)
LINKS = Stage(name="Link", activity="Linking", task_type=LinkTask, receipt_type=Receipt, plan=_plan_links, run=_link)
