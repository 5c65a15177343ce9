"""The stage that copies the documents that stay into new shards, and lists those that go."""

import contextlib
import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter, itemgetter

import numpy as np
from numpy.typing import NDArray

from formats.dataset.drops import DropWriter
from formats.dataset.layout import Layout, drops_path, shard_path
from formats.documents import Documents, Int64
from formats.hashes import check_file
from pipelines.curate.verdicts import Verdicts
from pipelines.job.curating.drop_records import drops_among, earlier_drops
from pipelines.job.curating.places import open_shard
from pipelines.job.curating.rewrite_plan import plan_rewrite
from pipelines.job.curating.signature_files import SignatureFile, SignedRun, taker_of, write_signatures
from pipelines.job.curating.work_files import read_part
from pipelines.job.packing.evidence import check_header
from pipelines.job.packing.shards import ShardSeries
from pipelines.job.stage import Stage, TaskContext
from schemas.curation_stages import CurationSettings, RewriteInput, RewriteReceipt, RewriteTask
from schemas.drops import StoredDrop
from schemas.errors import DamagedError, NotFoundError
from schemas.job import Job

_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 21, 8192


class _SplitCopy(contextlib.ExitStack):
    """Copies what stays of one split in a task's lines. `documents` and `tokens` count it by source."""

    def __init__(self, task: RewriteTask, split: str, context: TaskContext) -> None:
        super().__init__()
        self._task, self._layout, self._settings = task, Layout(context.job.output), CurationSettings.of(context.job)
        self._inputs = [found for found in task.inputs if found.scanned.split == split]
        self.series = self.enter_context(ShardSeries(self._layout, self._settings.tokenizer, task.shard_size, split))
        self._edges = np.array(task.edges) - task.edges[0]
        self.documents, self.tokens = np.zeros((2, len(task.edges) - 1), np.int64)
        self.lost_unknown = 0
        self._copied: list[tuple[RewriteInput, int, NDArray[np.bool_]]] = []  # With each run's start, and what stays.

    def copy(self) -> Iterator[StoredDrop]:
        """Write the shards, and meanwhile yield the drops in order."""
        for found in self._inputs:
            shard, verdicts = open_shard(found.scanned.shard, self._settings.tokenizer), self._verdicts(found)
            lines = shard.lines(0, len(shard)) + self._shift(found)
            first, last = np.searchsorted(lines, [0, self._edges[-1]]).tolist()
            for start, stop in shard.runs(first, last, _RUN_TOKENS, _RUN_DOCUMENTS):
                documents, stays = shard.documents(start, stop), verdicts.keeps(start, stop)
                self._add(documents, stays, lines[start:stop])
                self._copied.append((found, start, stays))
                yield from drops_among(verdicts, start, documents, lines[start:stop])
        self.series.finish()

    def copy_signatures(self, kind: str) -> dict[str, int | None]:
        """Store the new shards' signatures, so that a later job need not compute them."""
        files: dict[str, int | None] = {}
        take = taker_of(self._signatures(kind))
        for entry in self.series.entries:
            files |= write_signatures(self._layout, entry.hash, kind, take(entry.documents))
        return files

    def _add(self, documents: Documents, stays: NDArray[np.bool_], lines: Int64) -> None:
        kept = documents.select(stays)
        self.series.add(kept, lines[stays])
        sources = np.searchsorted(self._edges, lines[stays], "right") - 1
        np.add.at(self.documents, sources, 1)
        np.add.at(self.tokens, sources, kept.lengths)
        if (unknown := self._settings.tokenizer.unk_id) is not None and not stays.all():
            self.lost_unknown += int(np.count_nonzero(documents.select(~stays).tokens == unknown))

    def _verdicts(self, found: RewriteInput) -> Verdicts:
        parts = [read_part(self._layout, found.scanned.scan)]
        if found.decided:
            parts.append(read_part(self._layout, found.decided, found.number))
        return Verdicts.joined(list(map(Verdicts.decode, parts)))

    def _signatures(self, kind: str) -> Iterator[SignedRun]:
        for found, runs in groupby(self._copied, key=itemgetter(0)):
            stored = SignatureFile(found.scanned.signatures, found.scanned.shard, kind)
            for _, start, stays in runs:
                rows, lines = stored.read(start, start + len(stays))
                yield rows[stays], lines[stays] + self._shift(found)

    def _shift(self, found: RewriteInput) -> int:
        """Give what makes a line of an old shard one of the new ones."""
        return found.scanned.first_line - self._task.edges[0]


def _run(task: RewriteTask, context: TaskContext) -> RewriteReceipt:
    layout, kind = Layout(context.job.output), CurationSettings.of(context.job).recipe.dedup
    dropped_by, dropped_tokens = Counter[str](), Counter[str]()
    with contextlib.ExitStack() as stack:
        splits = sorted({str(found.scanned.split) for found in task.inputs})
        copies = [stack.enter_context(_SplitCopy(task, split, context)) for split in splits]
        writer = stack.enter_context(DropWriter(layout))
        drops = heapq.merge(earlier_drops(task), *(copy.copy() for copy in copies), key=attrgetter("line"))
        while some_drops := list(islice(drops, _RUN_DOCUMENTS)):
            writer.add(some_drops)
            for drop in some_drops:
                dropped_by[drop.reason] += 1
                dropped_tokens[drop.reason] += drop.tokens
        drop_list = writer.finish()
    shards = tuple(entry for copy in copies for entry in copy.series.entries)
    files: dict[str, int | None] = {shard_path(entry.hash): entry.size for entry in shards}
    if drop_list:
        files[drops_path(drop_list)] = None
    if kind:
        for copy in copies:
            files |= copy.copy_signatures(kind)
    context.advance(task.size)
    nothing = np.zeros(len(task.edges) - 1, np.int64)
    return RewriteReceipt(
        key=task.key,
        job=context.job.name,
        files=files,
        shards=shards,
        documents=tuple(sum((copy.documents for copy in copies), nothing).tolist()),
        tokens=tuple(sum((copy.tokens for copy in copies), nothing).tolist()),
        drops=drop_list,
        dropped_by=dict(dropped_by),
        dropped_tokens=dict(+dropped_tokens),
        lost_unknown=sum(copy.lost_unknown for copy in copies),
    )


def _accepts(job: Job, task: RewriteTask, receipt: RewriteReceipt) -> bool:
    layout, tokenizer = Layout(job.output), CurationSettings.of(job).tokenizer
    try:
        for shard in receipt.shards:
            check_header(layout, shard, tokenizer)
        if receipt.drops:
            check_file(layout.drops(receipt.drops), receipt.drops)
    except (DamagedError, NotFoundError):
        return False
    return True


REWRITE = Stage(
    name="Rewrite",
    activity="Writing",
    task_type=RewriteTask,
    receipt_type=RewriteReceipt,
    plan=plan_rewrite,
    run=_run,
    accepts=_accepts,
)
