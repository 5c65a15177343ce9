"""Make the stored record of each drop: from this job's verdicts, or from the lists of an earlier one."""

import math
from collections.abc import Iterator

import msgspec

from formats.dataset.drops import read_drops
from formats.dataset.layout import Layout
from formats.documents import Documents, Int64
from pipelines.curate.verdicts import NO_COUNTERPART, Verdicts
from schemas.curation_stages import RewriteTask
from schemas.drops import Counterpart, StoredDrop
from schemas.rules import REASONS

_OPENING_TOKENS = 32


def earlier_drops(task: RewriteTask) -> Iterator[StoredDrop]:
    start, stop = task.edges[0], task.edges[-1]
    for listed in task.earlier_drops:
        for line, drop in read_drops(Layout(task.root), listed):
            if start <= line < stop:
                yield msgspec.structs.replace(drop, line=line - start)


def drops_among(verdicts: Verdicts, start: int, documents: Documents, lines: Int64) -> Iterator[StoredDrop]:
    """Record the drops among some documents, of which the first has the number `start`."""
    rows = verdicts.between(start, start + len(documents))
    numbers = rows["document"] - start
    places = zip(*(column[numbers].tolist() for column in (lines, documents.offsets, documents.lengths)), strict=True)
    for (_, code, counterpart, its_line, measure), (line, offset, length) in zip(rows.tolist(), places, strict=True):
        reason, other = REASONS[code], None
        if counterpart != NO_COUNTERPART:
            other = msgspec.structs.replace(verdicts.counterparts[counterpart], line=its_line)
        shown = min(length, _OPENING_TOKENS) if _needs_opening(reason, other) else 0
        yield StoredDrop(
            line=line,
            reason=reason,
            tokens=length,
            measure=None if math.isnan(measure) else round(measure, 6),
            twin=None if reason == "contaminated" else other,
            item=other if reason == "contaminated" else None,
            opening=documents.tokens[offset : offset + shown].tolist() if shown else [],
        )


def _needs_opening(reason: str, other: Counterpart | None) -> bool:
    """Tell whether a drop is worth its first tokens: not if its text was no cause, nor if the dataset has that text."""
    has_copy_here = reason == "exact-duplicate" and other is not None and other.dataset is None
    return reason not in ("sample", "length") and not has_copy_here
