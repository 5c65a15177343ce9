"""Account for every record: what one task counts and rejects as it reads, and the sums over all tasks."""

import contextlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import msgspec
import numpy as np
import xxhash

from formats import storage
from formats.dataset.columns import Columns
from formats.dataset.layout import Layout, rejects_path
from formats.documents import Documents, Int64
from pipelines.curate.curators import in_order_of_reasons
from pipelines.encode.findings import dropped_reason
from pipelines.job.state import read_parts, write_parts
from pipelines.read.pieces import place
from pipelines.read.records import Notice, with_advice
from schemas.errors import InputError, without_quotes
from schemas.manifest import ColumnFiles, DropList, Finding, FindingKind, Kind, Records, TokenizerInfo
from schemas.sources import Piece, Source
from schemas.stages import EncodeReceipt, EncodeTask, RecordCounts, Reject, ShardEntry, TaskFinding
from schemas.stored import dump, load

_BY_SOURCE = "by_source"


class BatchRead(NamedTuple):
    """What a batch held when it was parsed. Its `records` went on to the encoder or were rejected before it."""

    piece: int
    counts: RecordCounts
    records: int


class Kept(NamedTuple):
    """A batch's documents for one split. There is at least one."""

    documents: Documents
    lines: Int64
    columns: Columns


class PieceCounts:
    """A batch is entered as it was read, and then as it was encoded. Lines count from the start of the task."""

    def __init__(self, pieces: int) -> None:
        self._by_piece = [RecordCounts() for _ in range(pieces)]
        self._first_lines: list[int] = []  # For each piece so far, the task's lines before it.
        self._lines = 0
        self._records = [0] * pieces
        self._documents = np.zeros(pieces, np.int64)
        self._tokens = np.zeros(pieces, np.int64)

    def enter_read(self, batches: Iterable[BatchRead]) -> None:
        for piece, counts, records in batches:
            while len(self._first_lines) <= piece:
                self._first_lines.append(self._lines)
            self._lines += counts.lines
            self._records[piece] += records
            self._by_piece[piece].add(counts)

    def enter_drops(self, lines: Iterable[int]) -> None:
        """Count the records that a curator has dropped since they were read."""
        for piece, _ in map(self._place, lines):
            self._by_piece[piece].dropped += 1
            self._records[piece] -= 1

    def enter_encoded(self, splits: Iterable[Kept], unknown_tokens: int) -> None:
        """Count each document for the piece of its line. Unknown tokens, of which only the sum is kept, go to one."""
        first_pieces = []
        for documents, lines, _ in splits:
            pieces = np.searchsorted(self._first_lines, lines, "right") - 1
            np.add.at(self._documents, pieces, 1)
            np.add.at(self._tokens, pieces, documents.lengths)
            first_pieces.append(pieces[0])
        if first_pieces:
            self._by_piece[min(first_pieces)].unknown_tokens += unknown_tokens

    def enter_rejects(self, rejects: Iterable[tuple[int, str]]) -> Iterator[tuple[int, int, str]]:
        """Count an encoded batch's rejects. Yield each in order: its piece, its line in that piece, and the reason."""
        for line, reason in sorted(rejects):
            piece, line_in_piece = self._place(line)
            self._by_piece[piece].rejected += 1
            yield piece, line_in_piece, reason

    def placed_notices(self, notices: Iterable[Notice]) -> Iterator[tuple[int, Notice]]:
        """Yield each of an encoded batch's notices with its piece, and its line counted from the start of that."""
        for notice in notices:
            piece, line_in_piece = self._place(notice.line)
            yield piece, notice._replace(line=line_in_piece)

    def _place(self, line: int) -> tuple[int, int]:
        piece = bisect_right(self._first_lines, line) - 1
        return piece, line - self._first_lines[piece]

    def finish(self) -> tuple[RecordCounts, ...]:
        """Give each piece's counts. A record of which the encoder made no document and no reject was empty."""
        found = zip(self._records, self._documents.tolist(), self._tokens.tolist(), strict=True)
        for counts, (records, documents, tokens) in zip(self._by_piece, found, strict=True):
            counts.documents, counts.tokens = documents, tokens
            counts.empty += records - documents - counts.rejected
        return tuple(self._by_piece)


class FindingLog:
    def __init__(self, task: EncodeTask, stops_at_dropped: bool) -> None:
        self._task, self._stops_at_dropped = task, stops_at_dropped
        self._counts: Counter[FindingKind] = Counter()
        self._firsts: dict[FindingKind, tuple[int, Notice]] = {}

    def add(self, notices: Iterable[tuple[int, Notice]]) -> None:
        """Enter notices in order, each with the number of its piece, from whose start its line counts."""
        for piece, notice in notices:
            if self._stops_at_dropped and notice.kind != "spelled":
                raise InputError(f"{place(self._task.pieces[piece], notice.line)}: {dropped_reason(notice.kind)}")
            self._counts[notice.kind] += 1
            self._firsts.setdefault(notice.kind, (piece, notice))

    def finish(self) -> dict[FindingKind, TaskFinding]:
        return {
            kind: TaskFinding(records=self._counts[kind], piece=piece, line=notice.line, token=notice.token)
            for kind, (piece, notice) in self._firsts.items()
        }


class RejectLog(contextlib.ExitStack):
    """Lists a task's rejects, or stops at the first. The list appears if it has an entry and the block ends well."""

    def __init__(self, layout: Layout, task: EncodeTask, skip_errors: bool) -> None:
        super().__init__()
        self._layout, self._task, self._skip_errors = layout, task, skip_errors
        self._file: IO[bytes] | None = None
        self._digest = xxhash.xxh3_128()

    @property
    def hash(self) -> str | None:
        """The list's hash, or None where it has no entry."""
        return None if self._file is None else self._digest.hexdigest()

    def add(self, piece: int, rejects: list[tuple[int, str]]) -> None:
        for line, reason in sorted(rejects):
            if not self._skip_errors:
                raise stopping_error(self._task.pieces[piece], line, reason)
            if self._file is None:
                self._file = self.enter_context(storage.writer(self._layout.url(rejects_path(self._task.key))))
            entry = dump([piece, line, without_quotes(reason)]) + b"\n"
            self._file.write(entry)
            self._digest.update(entry)


def stopping_error(piece: Piece, line: int, reason: str) -> InputError:
    return InputError(
        f"{place(piece, line)}: {with_advice(reason)}. Mend the record, or leave such records out with --on-error skip."
    )


class TaskWithRejects(NamedTuple):
    """`first_lines` has, for each piece, how many lines of its source come before it."""

    task: EncodeTask
    first_lines: list[int]


def read_rejects(layout: Layout, tasks: Sequence[TaskWithRejects]) -> Iterator[Reject]:
    """Read the tasks' lists. A task knows a line only from the start of its piece; here it gets its place."""
    listings = storage.in_parallel(storage.read, (layout.url(rejects_path(task.key)) for task, _ in tasks), layout.root)
    for (task, first_lines), listing in zip(tasks, listings, strict=True):
        for entry in listing.splitlines():
            piece, line, reason = load(entry, tuple[int, int, str])
            yield Reject(file=task.pieces[piece].source.name, line=first_lines[piece] + line + 1, reason=reason)


def write_rejects(layout: Layout, tasks: Sequence[TaskWithRejects]) -> str:
    """Write a version's list of rejects, and return its hash."""
    digest = xxhash.xxh3_128()
    with storage.staging(layout.url("rejects")) as path:
        with open(path, "r+b") as file:
            for reject in read_rejects(layout, tasks):
                line = dump(reject) + b"\n"
                file.write(line)
                digest.update(line)
        storage.publish(path, layout.rejects(digest.hexdigest()))
    return digest.hexdigest()


# A shard, and how many lines of all the sources come before its task.
PlacedShard = tuple[ShardEntry, int]


@dataclass
class Totals:
    """`by_source[i]` is what `sources[i]` held, and `shards` are by split."""

    sources: list[Source] = field(default_factory=list)
    by_source: list[RecordCounts] = field(default_factory=list)
    shards: dict[str, list[PlacedShard]] = field(default_factory=lambda: defaultdict(list))
    with_rejects: list[TaskWithRejects] = field(default_factory=list)
    findings: dict[FindingKind, Finding] = field(default_factory=dict)
    drop_lists: list[DropList] = field(default_factory=list)
    drop_columns: list[ColumnFiles] = field(default_factory=list)
    dropped_by: Counter[str] = field(default_factory=Counter)
    total: RecordCounts = field(default_factory=RecordCounts)

    def add(self, task: EncodeTask, receipt: EncodeReceipt) -> None:
        """Enter a task. Tasks come in the order of the plan."""
        for shard in receipt.shards:
            self.shards[shard.split].append((shard, self.total.lines))
        if receipt.drops:
            lines = sum(counts.lines for counts in receipt.by_piece)
            self.drop_lists.append(DropList(hash=receipt.drops, first_line=self.total.lines, lines=lines))
            self.drop_columns.append(receipt.drop_columns)
            self.dropped_by.update(receipt.dropped_by)
        rejected_before, first_lines = self.total.rejected, []
        for piece, counts in zip(task.pieces, receipt.by_piece, strict=True):
            if not piece.start:
                self.sources.append(piece.source)
                self.by_source.append(RecordCounts())
            first_lines.append(self.by_source[-1].lines)
            self.by_source[-1].add(counts)
            self.total.add(counts)
        if self.total.rejected > rejected_before:
            self.with_rejects.append(TaskWithRejects(task, first_lines))
        for kind, found in receipt.findings.items():
            file, line = task.pieces[found.piece].source.name, first_lines[found.piece] + found.line + 1
            first = self.findings.get(kind) or Finding(records=0, file=file, line=line, token=found.token)
            self.findings[kind] = msgspec.structs.replace(first, records=first.records + found.records)

    @property
    def records(self) -> Records:
        kept, empty, rejected = self.total.documents, self.total.empty, self.total.rejected
        return records_of(kept, empty, rejected, self.dropped_by)


def records_of(kept: int, empty: int, rejected: int, dropped_by: Mapping[str, int]) -> Records:
    dropped = sum(dropped_by.values())
    return Records(
        read=kept + empty + rejected + dropped,
        kept=kept,
        empty=empty,
        rejected=rejected,
        dropped=dropped,
        dropped_by=in_order_of_reasons(dropped_by),
    )


def added_unknowns(tokenizer: TokenizerInfo, kind: Kind) -> int:
    """Count the BOS and EOS of a document that are the unknown token. `pack` adds them, and does not count them."""
    if kind == "chat" or tokenizer.unk_id is None:
        return 0
    return [tokenizer.bos_id, tokenizer.eos_id].count(tokenizer.unk_id)


def write_source_counts(layout: Layout, key: str, sources: Int64, lengths: Int64) -> dict[str, int | None]:
    """Store how many of some documents and their tokens each source has, and return the file as a receipt lists it.

    A mixture's shard may have documents of every source, so these counts would make its receipt too large.
    """
    distinct, numbers, documents = np.unique(sources, return_inverse=True, return_counts=True)
    tokens = np.bincount(numbers, lengths).astype(np.int64)
    return write_parts(layout, key, 3, [distinct, documents, tokens], _BY_SOURCE)


def read_source_counts(layout: Layout, keys: Iterable[str], lines: Sequence[int]) -> list[RecordCounts]:
    """Add up what the tasks with these keys have stored, for sources that have so many `lines`."""
    counts = np.zeros((2, len(lines)), np.int64)
    for parts in storage.in_parallel(lambda key: read_parts(layout, key, 3, _BY_SOURCE), keys, layout.root):
        sources, *own = (np.frombuffer(part, "<i8") for part in parts)
        counts[:, sources] += own
    return [
        RecordCounts(lines=count, documents=documents, tokens=tokens)
        for count, documents, tokens in zip(lines, *counts.tolist(), strict=True)
    ]
