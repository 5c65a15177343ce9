"""The three stages that find duplicates. Documents are taken in blocks, so that memory does not grow with the corpus.

Whether a document goes depends on whether its earlier twin stayed, so one task decides the blocks in order. A kept
document's signature is copied to the next block that has one of its bucket keys, and from there to the next. The result
is that of one pass over the whole corpus in memory, wherever the blocks are cut.

The two stages before it find those next blocks. They exchange only 8-byte keys, each once for a block, so a bucket of a
million copies is a few entries.
"""

import os
import struct
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from formats import storage
from formats.dataset.layout import Layout, signatures_path
from formats.dataset.open import read_table
from formats.dataset.tables import SourceTable
from formats.hashes import hash_bytes, hash_json
from formats.storage.faults import reporting
from pipelines.curate.batch import Verdicts
from pipelines.job.curating.scan import datasets_of, scanned_shards
from pipelines.job.curating.signature_files import SignatureFile
from pipelines.job.stage import Earlier, Stage, TaskContext
from pipelines.job.state import read_part, write_parts
from schemas.curation_stages import (
    CurationSettings,
    DecideReceipt,
    DecideTask,
    GroupTask,
    MatchTask,
    ScannedShard,
    ShardSlice,
)
from schemas.job import Job, Receipt
from schemas.manifest import Counterpart

if TYPE_CHECKING:
    from pipelines.curate.twins import Twins

BLOCK_DOCUMENTS = 100_000
_PARTITION_KEYS = 4_000_000
_KEYS_A_DOCUMENT = {"exact": 1, "near": 21}  # They only size the partitions.
SHARED_KEY = np.dtype([("key", "<u8"), ("block", "<u4"), ("next_block", "<u4")])
_HEAD = struct.Struct("<qq")  # Where the queue's previous chunk lies, and the size of this one.
_NO_CHUNK = -1

Members = NDArray[Any]  # A row for each document: its shard's number, its own there, its line, and its signature.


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
    return hash_json(["group keys", corpus, block])


def _plan_grouping(job: Job, earlier: Earlier) -> Iterator[GroupTask]:
    kind, shards = CurationSettings.of(job).dedup, [scanned for scanned, _ in scanned_shards(job, earlier)]
    blocks = list(blocks_of(shards, BLOCK_DOCUMENTS))
    if len(blocks) == 1:
        return
    partitions = -(-len(blocks) * BLOCK_DOCUMENTS * _KEYS_A_DOCUMENT[str(kind)] // _PARTITION_KEYS)
    signed = [signatures_path(scanned.shard.hash, str(kind)) for scanned in shards]
    corpus = hash_json([BLOCK_DOCUMENTS, partitions, signed])
    for index, slices in enumerate(blocks):
        size = sum(part.scanned.signed_bytes(part.stop - part.start) for part in slices)
        key = _keys_name(corpus, index)
        yield GroupTask(index=index, key=key, size=size, slices=slices, corpus=corpus, partitions=partitions)


def _group_keys(task: GroupTask, context: TaskContext) -> Receipt:
    from pipelines.curate.twins import bucket_keys  # It brings numba.

    kind, found = str(CurationSettings.of(context.job).dedup), []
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


def _plan_matching(job: Job, earlier: Earlier) -> Iterator[MatchTask]:
    grouped = earlier[GROUP_KEYS]
    if not grouped.tasks:
        return
    corpus, partitions = grouped.tasks[0].corpus, grouped.tasks[0].partitions
    size = sum(size or 0 for receipt in grouped.receipts for size in receipt.files.values()) // partitions
    for index in range(partitions):
        key = hash_json(["match keys", corpus, index])
        yield MatchTask(index=index, key=key, size=size, corpus=corpus, blocks=len(grouped.tasks))


def _match_keys(task: MatchTask, context: TaskContext) -> Receipt:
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
    matches = np.empty(len(shared), SHARED_KEY)
    matches["key"], matches["block"], matches["next_block"] = keys[shared], blocks[shared], blocks[shared + 1]
    context.advance(task.size)
    return Receipt(key=task.key, job=context.job.name, files=write_parts(layout, task.key, 1, [matches.tobytes()]))


def _plan_deciding(job: Job, earlier: Earlier) -> list[DecideTask]:
    shards = tuple(scanned for scanned, _ in scanned_shards(job, earlier))
    datasets = datasets_of(job, earlier)
    placed = [(scanned.scan, scanned.dataset, scanned.first_line) for scanned in shards]
    task = DecideTask(
        index=0,
        key=hash_json(["decide", placed, [snapshot.manifest.id for snapshot in datasets]]),
        size=sum(scanned.signed_bytes(scanned.shard.documents) for scanned in shards),
        shards=shards,
        block_size=BLOCK_DOCUMENTS,
        matches=tuple(matched.key for matched in earlier[MATCH_KEYS].tasks),
        sources=tuple((snapshot.layout.root, snapshot.manifest.sources) for snapshot in datasets),
    )
    return [task]


def _decide(task: DecideTask, context: TaskContext) -> DecideReceipt:
    layout, settings, decisions = Layout(context.job.output), CurationSettings.of(context.job), []

    def parts() -> Iterator[bytes]:
        with reporting("write to", tempfile.gettempdir()), tempfile.TemporaryFile() as scratch:
            for verdicts in _Decider(layout, task, settings, scratch).verdicts(context.advance):
                part = verdicts.encode()
                decisions.append(hash_bytes(part))
                yield part

    files = write_parts(layout, task.key, len(task.shards), parts())
    return DecideReceipt(key=task.key, job=context.job.name, files=files, decisions=tuple(decisions))


class _Decider:
    """Takes the blocks in order, with one of them in memory."""

    def __init__(self, layout: Layout, task: DecideTask, settings: CurationSettings, scratch: IO[bytes]) -> None:
        from pipelines.curate.signatures import ROW_SIZES

        assert settings.dedup
        self._layout, self._task, self._kind = layout, task, settings.dedup
        self._dataset_ids = [None, *settings.recipe.get("against", [])]
        self._sources = [read_table(Layout(root), name, SourceTable.decode) for root, name in task.sources]
        self._datasets = np.array([scanned.dataset for scanned in task.shards])
        self._is_training = np.array([scanned.split == "train" for scanned in task.shards])
        places = [(name, "<i8") for name in ("shard", "document", "line")]
        self._member_type = np.dtype([*places, ("is_blocked", "?"), ("signature", "<u2", (ROW_SIZES[self._kind],))])
        self._kept_earlier, self._shared_keys = (
            _BlockQueues(scratch, self._member_type),
            _BlockQueues(scratch, SHARED_KEY),
        )

    def verdicts(self, advance: Callable[[int], None]) -> Iterator[Verdicts]:
        """Yield the verdicts on each shard in turn."""
        for key in self._task.matches:
            matches = np.frombuffer(read_part(self._layout, key), SHARED_KEY)
            self._shared_keys.add(matches["block"], matches, np.arange(len(matches)))
        pending: dict[int, list[Verdicts]] = defaultdict(list)
        for block, slices in enumerate(blocks_of(self._task.shards, self._task.block_size)):
            for part, verdicts in zip(slices, self._decide(block, slices), strict=True):
                pending[part.number].append(verdicts)
                advance(part.scanned.signed_bytes(part.stop - part.start))
                if part.stop == part.scanned.shard.documents:
                    yield Verdicts.joined(pending.pop(part.number))

    def _decide(self, block: int, slices: Sequence[ShardSlice]) -> list[Verdicts]:
        from pipelines.curate.twins import find_twins

        kept_earlier = self._kept_earlier.take(block)
        _, distinct = np.unique(kept_earlier[["shard", "document"]], return_index=True)
        members = np.concatenate([kept_earlier[distinct], *map(self._members_of, slices)])
        must_stay = ~self._is_training[members["shard"]] | members["is_blocked"]
        must_stay[: len(distinct)] = True
        twins = find_twins(members["signature"].copy(), must_stay)
        self._copy_to_later_blocks(block, members, twins)
        going = np.flatnonzero(twins.twin >= 0)
        shards = members["shard"][going]
        return [self._verdicts_on(going[shards == part.number], members, twins) for part in slices]

    def _members_of(self, part: ShardSlice) -> Members:
        """Read the documents of a slice that the scan has left, and those that it blocked: their copies go too."""
        scanned = part.scanned
        signatures, lines = SignatureFile(scanned.signatures, scanned.shard, self._kind).read(part.start, part.stop)
        verdicts = Verdicts.decode(read_part(self._layout, scanned.scan))
        is_blocked = ~verdicts.of_reason("blocked").keeps(part.start, part.stop)
        left = np.flatnonzero(verdicts.keeps(part.start, part.stop) | is_blocked)
        members = np.empty(len(left), self._member_type)
        members["shard"], members["document"] = part.number, part.start + left
        members["line"], members["signature"] = scanned.first_line + lines[left], signatures[left]
        members["is_blocked"] = is_blocked[left]
        return members

    def _copy_to_later_blocks(self, block: int, members: Members, twins: "Twins") -> None:
        matches = self._shared_keys.take(block)
        if not len(matches):
            return
        matches = matches[np.argsort(matches["key"])]
        sorted_keys, keys = matches["key"].copy(), twins.keys[twins.is_held]
        holders, _ = np.nonzero(twins.is_held)
        found = np.minimum(np.searchsorted(sorted_keys, keys), len(matches) - 1)
        is_shared = sorted_keys[found] == keys
        routes = np.unique(matches["next_block"][found[is_shared]].astype(np.int64) * len(members) + holders[is_shared])
        self._kept_earlier.add(routes // len(members), members, routes % len(members))

    def _verdicts_on(self, going: NDArray[Any], members: Members, twins: "Twins") -> Verdicts:
        from pipelines.curate.signatures import BINS
        from pipelines.curate.twins import EXACT

        verdicts = Verdicts.on(members["document"][going], "exact-duplicate", "near-duplicate")
        rows, files, agreement = verdicts.rows, verdicts.counterparts, twins.agreement[going]
        is_exact = agreement == EXACT
        rows["reason"] = ~is_exact
        rows["measure"] = np.where(is_exact, np.nan, agreement / BINS)
        datasets, lines = self._datasets[members["shard"][twins.twin[going]]], members["line"][twins.twin[going]]
        for dataset in np.unique(datasets).tolist():
            sources, is_there = self._sources[dataset], datasets == dataset
            numbers, rows["line"][is_there] = sources.place(lines[is_there])
            distinct, places = np.unique(numbers, return_inverse=True)
            rows["counterpart"][is_there] = len(files) + places
            names = (sources.name[number] for number in distinct)
            files += [Counterpart(file=name, line=0, dataset=self._dataset_ids[dataset]) for name in names]
        return verdicts


class _BlockQueues:
    """Rows that wait on a local disk for a later block. Each block's are a linked list of chunks in one shared file."""

    def __init__(self, file: IO[bytes], row_type: np.dtype[Any]) -> None:
        self._file, self._row_type = file, row_type
        self._newest: dict[int, int] = {}

    def add(self, blocks: NDArray[Any], rows: NDArray[Any], chosen: NDArray[Any]) -> None:
        """Queue each of the `chosen` rows for the block that is at its place in `blocks`."""
        order = np.argsort(blocks, kind="stable")
        names, starts = np.unique(blocks[order], return_index=True)
        for block, places in zip(names.tolist(), np.split(order, starts[1:]), strict=False):
            chunk, position = rows[chosen[places]].tobytes(), self._file.seek(0, os.SEEK_END)
            self._file.write(_HEAD.pack(self._newest.get(block, _NO_CHUNK), len(chunk)))
            self._file.write(chunk)
            self._newest[block] = position

    def take(self, block: int) -> NDArray[Any]:
        """Empty a block's queue. Its rows come in no order."""
        content, position = bytearray(), self._newest.pop(block, _NO_CHUNK)
        while position != _NO_CHUNK:
            self._file.seek(position)
            position, size = _HEAD.unpack(self._file.read(_HEAD.size))
            content += self._file.read(size)
        return np.frombuffer(content, self._row_type)


GROUP_KEYS = Stage(
    name="Group keys",
    activity="Grouping keys",
    task_type=GroupTask,
    receipt_type=Receipt,
    plan=_plan_grouping,
    run=_group_keys,
)
MATCH_KEYS = Stage(
    name="Match keys",
    activity="Matching keys",
    task_type=MatchTask,
    receipt_type=Receipt,
    plan=_plan_matching,
    run=_match_keys,
)
DECIDE = Stage(
    name="Decide",
    activity="Deduplicating",
    task_type=DecideTask,
    receipt_type=DecideReceipt,
    plan=_plan_deciding,
    run=_decide,
)
