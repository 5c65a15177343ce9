"""The stage that copies the documents that stay into new shards, and lists those that go.

Each task has a range of the sources' lines. The cuts follow from each source's name, lines and tokens alone. So the
shards, and with them the id, are the same whatever tasks packed the tokens, and a new source moves few cuts.
A mixture's documents are in no order of lines, so there each task has one shard.
"""

import contextlib
import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from formats.dataset import Snapshot
from formats.dataset.columns import ColumnReader, Columns, rows_of, without_prose
from formats.dataset.drops import DropWriter, read_drops
from formats.dataset.layout import Layout
from formats.dataset.open import read_table
from formats.dataset.tables import SourceTable
from formats.documents import Documents, Int64
from formats.hashes import hash_json
from formats.peers.arrays import even_edges
from pipelines.curate.batch import NO_COUNTERPART, OPENING_TOKENS, Verdicts, stored_number
from pipelines.job.curating.cut import RANKING, cut_of
from pipelines.job.curating.deduplicate import SETTLING, decided_slices, read_verdicts
from pipelines.job.curating.edits import Edits
from pipelines.job.curating.opening import OPEN, READ_AHEAD, open_shard, opened_dataset
from pipelines.job.curating.ranks import Ranks
from pipelines.job.curating.scan import SCAN, scanned_shards
from pipelines.job.curating.signature_files import SignatureFile, SignatureWriter, SignedRun, taker_of
from pipelines.job.packing.counts import write_source_counts
from pipelines.job.packing.plan import group_pieces
from pipelines.job.packing.shards import SPARE_CACHE_FROM, ShardSeries, files_of, is_intact
from pipelines.job.stage import Earlier, Stage, TaskContext
from schemas.curation_stages import CurationSettings, Dedup, RewriteInput, RewriteReceipt, RewriteTask
from schemas.job import Job
from schemas.manifest import ColumnFiles, Counterpart, DropList, StoredDrop
from schemas.sources import Piece, Source

T = TypeVar("T")

_LINE_BYTES = 64  # What a line weighs beside its tokens, so that short or dropped records fill a range too.
_LEAST_RANGE = 16_000  # Bytes.
_RUN_TOKENS, _RUN_DOCUMENTS = 1 << 21, 8192


class _LineIndex(Generic[T]):
    """Things that each cover some lines, and were added in the order of those."""

    def __init__(self) -> None:
        self.things: list[T] = []
        self._firsts: list[int] = []
        self._lasts: list[int] = []

    def add(self, thing: T, first: int, last: int) -> None:
        self.things.append(thing)
        self._firsts.append(first)
        self._lasts.append(last)

    def touching(self, start: int, stop: int) -> list[T]:
        return self.things[bisect_left(self._lasts, start) : bisect_right(self._firsts, stop - 1)]


class _Portion(NamedTuple):
    """What one task covers: see `RewriteTask`."""

    first_source: int
    edges: list[int]
    size: int
    inputs: list[RewriteInput]
    lists: list[tuple[DropList, ColumnFiles]]


def _portions(job: Job, earlier: Earlier, dataset: Snapshot) -> Iterator[_Portion]:
    inputs_by_split, lists = _inputs(job, earlier), _LineIndex[tuple[DropList, ColumnFiles]]()
    for listed, files in zip(dataset.drop_lists, dataset.column_files[None], strict=True):
        lists.add((listed, files), listed.first_line, listed.first_line + listed.lines - 1)
    if dataset.manifest.is_mixture:
        edges = [0, int(dataset.sources.first_line[-1])]
        yield from (_Portion(0, edges, 0, [], [entry]) for entry in lists.things)
        for split in inputs_by_split:
            yield from (_Portion(0, edges, found.scanned.shard.size, [found], []) for found in split.things)
        return
    for first_source, edges, size in _ranges(dataset, max(dataset.manifest.settings["shard_size"] // 2, _LEAST_RANGE)):
        inputs = [found for split in inputs_by_split for found in split.touching(edges[0], edges[-1])]
        yield _Portion(first_source, edges, size, inputs, lists.touching(edges[0], edges[-1]))


def plan_rewrite(job: Job, earlier: Earlier) -> Iterator[RewriteTask]:
    dataset, is_private, cut = opened_dataset(earlier), CurationSettings.of(job).is_private, cut_of(job, earlier)
    shard_size, is_shuffled = dataset.manifest.settings["shard_size"], dataset.manifest.is_mixture
    for index, (first_source, edges, size, inputs, lists) in enumerate(_portions(job, earlier, dataset)):
        start = edges[0]
        # No line in the key counts from the first source, so that a new file before these leaves it as it is.
        read = [
            (found.scanned.scan, found.scanned.first_line - start, [part.hash for part in found.decided])
            for found in inputs
        ]
        carried = [(listed.hash, listed.first_line - start) for listed, _ in lists]
        columns = msgspec.to_builtins(
            [[found.columns, found.added] for found in inputs] + [files for _, files in lists]
        )
        key = ["rewrite", shard_size, [edge - start for edge in edges], read, carried, columns, is_private]
        if is_shuffled:  # It counts its documents by source.
            key.append(dataset.manifest.sources)
        yield RewriteTask(
            index=index,
            key=hash_json([*key, cut, start] if cut else key),  # Ties go by the line among those of all sources.
            size=size,
            edges=tuple(edges),
            first_source=first_source,
            inputs=tuple(inputs),
            root=dataset.layout.root,
            earlier_drops=tuple(lists),
            shard_size=shard_size,
            spares_cache=sum(split.bytes for split in dataset.manifest.splits.values()) >= SPARE_CACHE_FROM,
            cut=cut,
            sources=dataset.manifest.sources,
            is_shuffled=is_shuffled,
        )


def _inputs(job: Job, earlier: Earlier) -> list[_LineIndex[RewriteInput]]:
    """Index each split's shards by their lines."""
    shards = scanned_shards(job, earlier)
    decided = decided_slices(earlier, len(shards))
    by_split: dict[str, _LineIndex[RewriteInput]] = defaultdict(_LineIndex)
    columns = {split: iter(files) for split, files in opened_dataset(earlier).column_files.items()}
    for number, (scanned, scan) in enumerate(shards):
        if scanned.split is not None:
            found = RewriteInput(
                scanned=scanned,
                decided=tuple(decided[number]),
                columns=next(columns[scanned.split]),
                added=scan.columns,
            )
            by_split[scanned.split].add(
                found, scanned.first_line + scan.first_line, scanned.first_line + scan.last_line
            )
    return list(by_split.values())


def _ranges(dataset: Snapshot, range_size: int) -> Iterator[tuple[int, list[int], int]]:
    """Yield, for each range, its first source's number, the edges between its sources' lines, and its weight."""
    sources, width = dataset.sources, dataset.manifest.tokenizer.token_width
    first_lines, tokens = sources.first_line.tolist(), sources.tokens.tolist()

    def pieces_of(number: int) -> list[Piece]:
        first, lines = first_lines[number], first_lines[number + 1] - first_lines[number]
        source = Source(url="", name=sources.name[number], size=tokens[number] * width + lines * _LINE_BYTES, stamp="")
        cuts = even_edges(lines, source.size, range_size)
        size = source.size // len(cuts)
        return [Piece(source=source, size=size, start=first + start, stop=first + stop) for start, stop in cuts]

    number, previous = -1, None
    for group in group_pieces(map(pieces_of, range(len(tokens))), range_size):
        number += group[0].source is not previous
        yield number, [group[0].start, *(piece.stop or 0 for piece in group)], sum(piece.size for piece in group)
        number, previous = number + len(group) - 1, group[-1].source


def _earlier_drops(task: RewriteTask, writer: DropWriter, is_private: bool) -> Iterator[StoredDrop]:
    """Carry over the dataset's drops. Any of them may be a page that is now taken down, or a copy of one."""
    layout, start, stop = Layout(task.root), task.edges[0], task.edges[-1]
    for listed, files in task.earlier_drops:
        lines = []
        for line, drop in read_drops(layout, listed):
            lines.append(line - start)
            if start <= line < stop:
                yield msgspec.structs.replace(drop, line=line - start, opening=[] if is_private else drop.opening)
        rows = np.arange(*np.searchsorted(lines, [0, stop - start]))
        writer.add_columns(
            _of_drops(ColumnReader(layout, files, len(lines)).stored(), rows, is_private), np.array(lines)[rows]
        )


def _of_drops(columns: Columns, rows: Int64, is_private: bool) -> Columns:
    return without_prose(rows_of(columns, rows)) if is_private else rows_of(columns, rows)


def _drops_among(
    verdicts: Verdicts, start: int, documents: Documents, lines: Int64, is_private: bool
) -> Iterator[StoredDrop]:
    """Record the drops among some documents, of which the first has the number `start`."""
    rows = verdicts.between(start, start + len(documents))
    numbers = rows["document"] - start
    places = zip(*(column[numbers].tolist() for column in (lines, documents.offsets, documents.lengths)), strict=True)
    for row, (line, offset, length) in zip(rows.tolist(), places, strict=True):
        _, code, counterpart, its_line, measure, threshold = row
        reason, other = verdicts.reasons[code], None
        if counterpart != NO_COUNTERPART:
            other = msgspec.structs.replace(verdicts.counterparts[counterpart], line=its_line)
        shown = min(length, OPENING_TOKENS) if _needs_opening(reason, other) and not is_private else 0
        yield StoredDrop(
            line=line,
            reason=reason,
            tokens=length,
            measure=stored_number(measure),
            threshold=stored_number(threshold),
            twin=None if reason == "contaminated" else other,
            item=other if reason == "contaminated" else None,
            opening=documents.tokens[offset : offset + shown].tolist() if shown else [],
        )


def _needs_opening(reason: str, other: Counterpart | None) -> bool:
    """Tell whether a drop is worth its first tokens: not if its text was no cause, nor if the dataset has that text."""
    has_copy_here = reason == "exact-duplicate" and other is not None and other.dataset is None
    return reason not in ("sample", "length") and not has_copy_here


class _SplitCopy(contextlib.ExitStack):
    """Copies what stays of one split in a task's lines. `documents` and `tokens` count it by source."""

    def __init__(self, task: RewriteTask, split: str, context: TaskContext) -> None:
        super().__init__()
        self._task, self._layout, self._settings = task, Layout(context.job.output), CurationSettings.of(context.job)
        self._inputs = [found for found in task.inputs if found.scanned.split == split]
        self.series = self.enter_context(
            ShardSeries(self._layout, self._settings.tokenizer, task.shard_size, split, task.spares_cache)
        )
        self._edges = np.array(task.edges) - task.edges[0]
        self.documents, self.tokens = np.zeros((2, len(task.edges) - 1), np.int64)
        self.lost_unknown = self.edited_out = 0
        self.kept: list[Int64] = []  # In a mixture, the lines and the lengths of what stays.
        self._copied: list[tuple[RewriteInput, int, NDArray[np.bool_]]] = []  # With each run's start, and what stays.

    def copy(self, drops: DropWriter) -> Iterator[StoredDrop]:
        """Write the shards, and meanwhile yield the drops in order. Their columns go straight to the writer."""
        for found in self._inputs:
            shard, edits = open_shard(found.scanned.shard, self._settings.tokenizer), Edits(self._layout, found.scanned)
            lines = shard.lines(0, len(shard)) + self._shift(found)
            first, last = (int(np.count_nonzero(lines < edge)) for edge in (0, self._edges[-1]))
            verdicts = self._verdicts(found, first, last)
            columns = ColumnReader(Layout(found.scanned.shard.root), found.columns, len(shard)).stored()
            columns |= ColumnReader(self._layout, found.added, len(shard)).stored()
            is_private, going = self._settings.is_private, verdicts.between(first, last)["document"].copy()
            drops.add_columns(_of_drops(columns, going, is_private), lines[going])
            for start, stop in shard.runs(first, last, _RUN_TOKENS, _RUN_DOCUMENTS):
                documents, stays = edits.applied_to(shard.documents(start, stop), start), verdicts.keeps(start, stop)
                self.edited_out += int(shard.offsets[stop] - shard.offsets[start]) - len(documents.tokens)
                self._add(documents, stays, lines[start:stop], rows_of(columns, start + np.flatnonzero(stays)))
                self._copied.append((found, start, stays))
                yield from _drops_among(verdicts, start, documents, lines[start:stop], is_private)
        self.series.finish()

    def copy_signatures(self, kind: Dedup) -> dict[str, int | None]:
        """Store the new shards' signatures, so that a later job need not compute them."""
        files: dict[str, int | None] = {}
        take = taker_of(self._signatures(kind))
        for entry in self.series.entries:
            with SignatureWriter(self._layout, entry.hash, kind) as writer:
                for rows, lines in take(entry.documents):
                    writer.add(rows, lines)
                files |= writer.finish()
        return files

    def _add(self, documents: Documents, stays: NDArray[np.bool_], lines: Int64, columns: Columns) -> None:
        kept = documents.select(stays)
        self.series.add(kept, lines[stays], columns)
        if self._task.is_shuffled:
            self.kept.append(np.stack([lines[stays], kept.lengths]))
        sources = np.searchsorted(self._edges, lines[stays], "right") - 1
        np.add.at(self.documents, sources, 1)
        np.add.at(self.tokens, sources, kept.lengths)
        if (unknown := self._settings.tokenizer.unk_id) is not None and not stays.all():
            self.lost_unknown += int(np.count_nonzero(documents.select(~stays).tokens == unknown))

    def _verdicts(self, found: RewriteInput, start: int, stop: int) -> Verdicts:
        """Read at least the verdicts on the documents from `start` to `stop`."""
        touched = [decided for decided in found.decided if decided.start < stop and start < decided.stop]
        verdicts = read_verdicts(self._layout, found.scanned, touched)
        if self._task.cut is None:
            return verdicts
        ranks = Ranks(self._layout, found.scanned, self._settings)
        return Verdicts.joined([verdicts, ranks.verdicts(self._task.cut, verdicts.keeps(start, stop), start)])

    def _signatures(self, kind: str) -> Iterator[SignedRun]:
        for found, runs in groupby(self._copied, key=itemgetter(0)):
            stored = SignatureFile.of(found.scanned, kind, READ_AHEAD)
            for _, start, stays in runs:
                rows, lines = stored.read(start, start + len(stays))
                yield rows[stays], lines[stays] + self._shift(found)

    def _shift(self, found: RewriteInput) -> int:
        """Give what makes a line of an old shard one of the new ones."""
        return found.scanned.first_line - self._task.edges[0]


def _run(task: RewriteTask, context: TaskContext) -> RewriteReceipt:
    layout, settings = Layout(context.job.output), CurationSettings.of(context.job)
    with contextlib.ExitStack() as stack:
        splits = sorted({str(found.scanned.split) for found in task.inputs})
        copies = [stack.enter_context(_SplitCopy(task, split, context)) for split in splits]
        writer = stack.enter_context(DropWriter(layout))
        drops: Iterator[StoredDrop] = heapq.merge(
            _earlier_drops(task, writer, settings.is_private),
            *(copy.copy(writer) for copy in copies),
            key=attrgetter("line"),
        )
        if task.is_shuffled:
            drops = iter(sorted(drops, key=attrgetter("line")))
        while some_drops := list(islice(drops, _RUN_DOCUMENTS)):
            writer.add(some_drops)
        drop_list, drop_columns = writer.finish(), writer.finish_columns()
    shards = tuple(entry for copy in copies for entry in copy.series.entries)
    files = files_of(shards, drop_list, drop_columns)
    if settings.dedup:
        for copy in copies:
            files |= copy.copy_signatures(settings.dedup)
    context.advance(task.size)
    counts = sum((np.stack([copy.documents, copy.tokens]) for copy in copies), np.zeros((2, len(task.edges) - 1), int))
    if task.is_shuffled:
        lines, lengths = np.hstack([np.empty((2, 0), np.int64), *(kept for copy in copies for kept in copy.kept)])
        sources, _ = read_table(Layout(task.root), task.sources, SourceTable.decode).place(lines)
        files, counts = files | write_source_counts(layout, task.key, sources, lengths), counts[:, :0]
    return RewriteReceipt(
        key=task.key,
        job=context.job.name,
        files=files,
        shards=shards,
        documents=tuple(counts[0].tolist()),
        tokens=tuple(counts[1].tolist()),
        drops=drop_list,
        drop_columns=drop_columns,
        dropped_by=dict(writer.counts),
        dropped_tokens=dict(+writer.tokens),
        lost_unknown=sum(copy.lost_unknown for copy in copies),
        edited_out=sum(copy.edited_out for copy in copies),
    )


def _accepts(job: Job, task: RewriteTask, receipt: RewriteReceipt) -> bool:
    return is_intact(Layout(job.output), receipt, receipt.shards, CurationSettings.of(job).tokenizer)


REWRITE = Stage(
    name="Rewrite",
    activity="Writing",
    task_type=RewriteTask,
    receipt_type=RewriteReceipt,
    plan=plan_rewrite,
    run=_run,
    needs=(OPEN, SCAN, *SETTLING, *RANKING),
    accepts=_accepts,
)
