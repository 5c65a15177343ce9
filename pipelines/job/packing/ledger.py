"""Add up the receipts of a job's tasks: by source, by split and in all."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from pipelines.job.packing.rejects import TaskWithRejects
from schemas.drops import DropList
from schemas.manifest import Finding, FindingKind, Records
from schemas.rules import in_order_of_reasons
from schemas.sources import Source
from schemas.stages import EncodeReceipt, EncodeTask, ShardEntry, Tally

# A shard, and how many lines of all the sources come before its task.
PlacedShard = tuple[ShardEntry, int]


@dataclass
class Ledger:
    """`tallies[i]` is what `sources[i]` held, and `shards` are by split."""

    sources: list[Source] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)
    shards: dict[str, list[PlacedShard]] = field(default_factory=lambda: defaultdict(list))
    with_rejects: list[TaskWithRejects] = field(default_factory=list)
    findings: dict[FindingKind, Finding] = field(default_factory=dict)
    drop_lists: list[DropList] = field(default_factory=list)
    dropped_by: Counter[str] = field(default_factory=Counter)
    total: Tally = field(default_factory=Tally)

    def add(self, task: EncodeTask, receipt: EncodeReceipt) -> None:
        """Enter a task. Tasks come in the order of the plan."""
        for shard in receipt.shards:
            self.shards[shard.split].append((shard, self.total.lines))
        if receipt.drops:
            lines = sum(tally.lines for tally in receipt.tallies)
            self.drop_lists.append(DropList(hash=receipt.drops, first_line=self.total.lines, lines=lines))
            self.dropped_by.update(receipt.dropped_by)
        rejected_before, first_lines = self.total.rejected, []
        for piece, tally in zip(task.pieces, receipt.tallies, strict=True):
            if not piece.start:
                self.sources.append(piece.source)
                self.tallies.append(Tally())
            first_lines.append(self.tallies[-1].lines)
            self.tallies[-1].add(tally)
            self.total.add(tally)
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
