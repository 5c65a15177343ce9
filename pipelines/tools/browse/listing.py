"""A page of documents or drops: those that meet a filter and have a text, in stored, sorted or random order."""

import contextlib
import re
import time
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from formats.dataset.drops import read_rejects
from formats.documents import Int64, Mask, offsets_of
from formats.search import Searcher
from pipelines.curate.curators import is_of_kind
from pipelines.curate.sql import names_in, with_quoted_names
from pipelines.tools.browse.conditions import ConditionRunner, Meets
from pipelines.tools.browse.dataset import Batch, BrowsedDataset, DropPart, Part, ShardPart, Table, columns_of
from pipelines.tools.browse.entries import Entry, entries_at
from pipelines.tools.browse.fields import field_named
from pipelines.tools.browse.ranking import Ranked, first_in_order, merged
from schemas.errors import SettingsError
from schemas.stages import Reject

PAGE = 25
DEEPEST = 10_000  # The records that a sorted or a random list reaches.
_FIRST_PAGES = 8 * PAGE  # A sort finds their records at once.
_COUNTING_SECONDS, _ALWAYS_COUNTED = 0.15, 100_000  # On a disk, a full page goes on counting so long, or so far.


class Selection(NamedTuple):
    """`where` is a condition in SQL, and `search` a text. A `seed` shuffles. Drops may be chosen by `reason`."""

    where: str = ""
    search: str = ""
    reason: str = ""
    sort: str = ""
    descending: bool = False
    seed: int | None = None
    page: int = 1
    counts_all: bool = False


class Listing(NamedTuple):
    """`total` records were found in the share of the dataset that was `scanned`."""

    entries: list[Entry]
    total: int
    scanned: float
    last_page: int


class _Matches(NamedTuple):
    """The rows of a part that a selection keeps. `bits` is None where that is all."""

    total: int
    bits: Any = None

    def rows(self) -> Int64:
        return np.arange(self.total) if self.bits is None else np.flatnonzero(np.unpackbits(self.bits))


class _Found(NamedTuple):
    matches: _Matches
    ranked: Ranked | None


class _Scan:
    """Finds a selection's matches in each part, and where it is sorted, those that come first there."""

    def __init__(self, dataset: BrowsedDataset, table: Table, selection: Selection, known_total: int | None) -> None:
        self._dataset, self._table, self._selection, self._known_total = dataset, table, selection, known_total
        self.condition = with_quoted_names(re.sub(r"(?i)^where\s+", "", selection.where), table.schema.names)
        self.names = names_in(self.condition, table.schema.names)
        sortable = (field for field in table.fields if field.is_sortable)
        is_sorted = selection.sort and selection.seed is None
        self.order = field_named(selection.sort, sortable, "sort by") if is_sorted else None
        self.is_stored_order = not is_sorted and selection.seed is None
        self._found, self._started = 0, time.monotonic()

    def run(self, runner: ConditionRunner) -> list[_Found]:
        """Give a result for each part that was read."""
        if self._table is self._dataset.documents and not (self.condition or self._selection.search or self.order):
            return [_Found(_Matches(part.rows), None) for part in self._table.parts]
        has_enough = self._has_enough if self.is_stored_order and not self._selection.counts_all else None
        is_batched = self._table is self._dataset.documents and self.condition and not self._selection.search
        batches: Sequence[Batch] = self._dataset.batches if is_batched else [(part,) for part in self._table.parts]
        with runner.lent() if self.condition else contextlib.nullcontext() as meets:
            by_batch = self._dataset.scan(partial(self._examine, meets), batches, has_enough)
        return [found for batch in by_batch for found in batch]

    def _has_enough(self, batch: list[_Found]) -> bool:
        self._found += sum(found.matches.total for found in batch)
        if self._known_total is not None:
            return self._found >= min(self._selection.page * PAGE, self._known_total)
        is_small = self._dataset.manifest.records.read <= _ALWAYS_COUNTED
        counts_on = self._dataset.is_local and (is_small or time.monotonic() - self._started < _COUNTING_SECONDS)
        return self._found > self._selection.page * PAGE and not counts_on

    def _examine(self, meets: Meets | None, parts: Batch) -> list[_Found]:
        key = parts, self.condition, self._selection.search, self._selection.reason
        matches = self._dataset.results.get(
            key, lambda: self._matches(meets, parts), lambda _: sum(part.rows for part in parts) // 8
        )
        return [_Found(its, self._ranked(key, part, its)) for part, its in zip(parts, matches, strict=True)]

    def _matches(self, meets: Meets | None, parts: Batch) -> list[_Matches]:
        """A search and a reason come with one part at a time."""
        part, search, reason = parts[0], self._selection.search, self._selection.reason
        if not (meets or search or reason):
            return [_Matches(part.rows)]
        if isinstance(part, DropPart) and reason:
            keeps = part.drops().of_reason(reason)
        else:
            keeps = np.ones(sum(part.rows for part in parts), bool)
        if meets and keeps.any():
            rows = columns_of(parts, self.names or ["tokens"])
            keeps = keeps & meets(self.condition, self._table.schema.names, rows)
        if isinstance(part, ShardPart) and search and keeps.any():
            keeps = keeps & self._has_text(part)
        by_part = np.split(keeps, offsets_of([part.rows for part in parts])[1:-1])
        return [_Matches(int(np.count_nonzero(its)), np.packbits(its)) for its in by_part]

    def _has_text(self, part: ShardPart) -> Mask:
        pattern, has_text = self._dataset.text.pattern(self._selection.search), np.zeros(part.rows, bool)
        places, _ = Searcher(self._dataset.snapshot, part.place.split, pattern, part.table).search(part.index)
        if len(places):
            has_text[part.open().documents_at(places)] = True
        return has_text

    def _ranked(self, key: Hashable, part: Part, matches: _Matches) -> Ranked | None:
        if (order := self.order) is None:
            return None
        depth = _FIRST_PAGES if self._selection.page * PAGE <= _FIRST_PAGES else DEEPEST
        descending = self._selection.descending

        def rank() -> Ranked:
            rows = None if matches.bits is None else matches.rows()
            return first_in_order(next(part.fields([order])), rows, depth, descending)

        return self._dataset.results.get((key, part, order.path, descending, depth), rank, lambda ranked: ranked.size)


def list_documents(dataset: BrowsedDataset, runner: ConditionRunner, selection: Selection) -> Listing:
    if selection.search:
        dataset.text.pattern(selection.search)  # Made once, before the threads that share it.
    return _listing(dataset, dataset.documents, runner, selection._replace(reason=""), None)


def list_drops(dataset: BrowsedDataset, runner: ConditionRunner, selection: Selection) -> Listing:
    by_reason = dataset.manifest.records.dropped_by
    known = sum(count for reason, count in by_reason.items() if is_of_kind(reason, selection.reason or reason))
    if not known:
        return Listing([], 0, 1.0, 1)
    return _listing(dataset, dataset.drops, runner, selection._replace(search=""), None if selection.where else known)


def list_rejects(dataset: BrowsedDataset, page: int) -> tuple[list[Reject], Listing]:
    first, count = (page - 1) * PAGE, dataset.manifest.records.rejected
    rejects = islice(read_rejects(dataset.snapshot.layout, dataset.manifest), first, first + PAGE)
    return list(rejects), Listing([], count, 1.0, -(-count // PAGE))


def _listing(
    dataset: BrowsedDataset, table: Table, runner: ConditionRunner, selection: Selection, known_total: int | None
) -> Listing:
    scan, stop = _Scan(dataset, table, selection, known_total), selection.page * PAGE
    if stop > DEEPEST and not scan.is_stored_order:
        raise SettingsError(f"A sorted or random list ends after {DEEPEST:,} records. Narrow it with a filter.")
    results = scan.run(runner)
    total, scanned = sum(matches.total for matches, _ in results), len(results) / len(table.parts)
    if scan.order:
        places = merged([ranked for _, ranked in results if ranked], stop, selection.descending)[stop - PAGE :]
    elif selection.seed is None:
        places = _places(results, np.arange(min(stop - PAGE, total), min(stop, total)))
    else:
        shuffled = np.random.default_rng(selection.seed).choice(total, min(total, DEEPEST), replace=False)
        places = _places(results, shuffled[stop - PAGE : stop])
    if scan.is_stored_order and known_total is not None and total >= min(stop, known_total):
        total, scanned = known_total, 1.0
    shown = [*filter(None, [scan.order]), *(field for field in table.stored if field.path[0] in scan.names)]
    last_page = -(-(total if scan.is_stored_order else min(total, DEEPEST)) // PAGE)
    return Listing(entries_at(dataset, table, places, shown, selection.search), total, scanned, last_page)


def _places(results: list[_Found], numbers: Int64) -> list[tuple[int, int]]:
    """Give the part and the row of some matches, by their numbers among all."""
    firsts = offsets_of([matches.total for matches, _ in results])
    parts, rows = firsts.searchsorted(numbers, "right") - 1, np.zeros_like(numbers)
    for part in np.unique(parts).tolist():
        rows[parts == part] = results[part].matches.rows()[numbers[parts == part] - firsts[part]]
    return list(zip(parts.tolist(), rows.tolist(), strict=True))
