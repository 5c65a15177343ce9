"""A page of documents or drops: those that meet a filter and have a text, in stored, sorted or random order."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formats.dataset.columns import chunks_of
from formats.dataset.drops import read_rejects
from formats.documents import Int64, Mask, offsets_of
from formats.search import Searcher
from pipelines.curate.curator import without_text
from pipelines.curate.curators import is_of_kind
from pipelines.curate.sql import names_in, with_quoted_names
from pipelines.tools.browse.conditions import ConditionRunner
from pipelines.tools.browse.dataset import BrowsedDataset, DropPart, Part, ShardPart, Table
from pipelines.tools.browse.fields import Field, field_named, plain
from pipelines.tools.browse.text import Document, Run, Stretch
from schemas.errors import SettingsError
from schemas.manifest import StoredDrop
from schemas.stages import Reject

PAGE = 25
DEEPEST = 10_000  # The records that a sorted or a random list reaches.
_COUNTING_SECONDS, _ALWAYS_COUNTED = 0.15, 100_000  # On a disk, a full page goes on counting so long, or so far.
_EXCERPT, _BEFORE_MATCH, _SYSTEM_PROMPT = 128, 24, 2048  # Tokens.
_MOST_SHOWN_FIELDS = 6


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


class Entry(NamedTuple):
    """A document with its `split` and `number`, or a `drop` and which `copy` of its line it is."""

    file: str
    line: int
    tokens: int
    values: dict[str, Any]
    excerpt: list[Run]
    split: str | None = None
    number: int | None = None
    drop: StoredDrop | None = None
    copy: int = 0
    damage: str | None = None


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


class Ranked(NamedTuple):
    """Some `rows` of a part, with their `values` in the field by which they are sorted."""

    rows: Int64
    values: Any


def list_documents(dataset: BrowsedDataset, runner: ConditionRunner, selection: Selection) -> Listing:
    if selection.search:
        if not dataset.text.has_text:
            raise without_text("The dataset")
        dataset.text.pattern(selection.search)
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
    dataset: BrowsedDataset, table: Table, runner: ConditionRunner, selection: Selection, known_count: int | None
) -> Listing:
    sortable = (field for field in table.fields if field.is_sortable)
    order = field_named(selection.sort, sortable, "sort by") if selection.sort and selection.seed is None else None
    is_stored_order = order is None and selection.seed is None
    start, stop = (selection.page - 1) * PAGE, selection.page * PAGE
    if stop > DEEPEST and not is_stored_order:
        raise SettingsError(f"A sorted or random list ends after {DEEPEST:,} records. Narrow it with a filter.")
    condition = with_quoted_names(re.sub(r"(?i)^where\s+", "", selection.where), table.schema.names)
    depth = next(size for size in (200, DEEPEST, stop) if size >= stop)  # The next pages then find their rows kept.
    found, started, is_large = 0, time.monotonic(), dataset.manifest.records.read > _ALWAYS_COUNTED

    def has_enough(result: tuple[_Matches, Ranked | None]) -> bool:
        nonlocal found
        found += result[0].total
        if known_count is not None:
            return found >= min(stop, known_count)
        return found > stop and (not dataset.is_local or (is_large and time.monotonic() - started > _COUNTING_SECONDS))

    with runner.lent() if condition else contextlib.nullcontext() as meets:

        def examine(part: Part) -> tuple[_Matches, Ranked | None]:
            key = part, condition, selection.search, selection.reason
            matches = dataset.results.get(
                key, lambda: _matches(dataset, table, part, selection, condition, meets), lambda _: part.rows // 8
            )
            if order is None:
                return matches, None

            def rank() -> Ranked:
                rows = None if matches.bits is None else matches.rows()
                return first_in_order(next(part.fields([order])), rows, depth, selection.descending)

            return matches, dataset.results.get((*key, order.path, selection.descending, depth), rank, size_of_ranked)

        if table is dataset.documents and not (condition or selection.search or order):
            results: list[tuple[_Matches, Ranked | None]] = [(_Matches(part.rows), None) for part in table.parts]
        else:
            may_stop = is_stored_order and not selection.counts_all
            results = dataset.scan(examine, table.parts, has_enough if may_stop else None)
    first_ranks = offsets_of([matches.total for matches, _ in results])
    count, scanned = int(first_ranks[-1]), len(results) / len(table.parts)
    if order:
        places = merged([ranked for _, ranked in results if ranked], stop, selection.descending)[start:]
    else:
        ranks = np.arange(min(start, count), min(stop, count))
        if selection.seed is not None:
            ranks = np.random.default_rng(selection.seed).choice(count, min(count, DEEPEST), replace=False)[start:stop]
        parts = first_ranks.searchsorted(ranks, "right") - 1
        rows = np.zeros_like(ranks)
        for part in np.unique(parts).tolist():
            rows[parts == part] = results[part][0].rows()[ranks[parts == part] - first_ranks[part]]
        places = list(zip(parts.tolist(), rows.tolist(), strict=True))
    if is_stored_order and known_count is not None and count >= min(stop, known_count):
        count, scanned = known_count, 1.0
    named = names_in(condition, table.schema.names)
    shown = [*filter(None, [order]), *(field for field in table.stored if field.path[0] in named)]
    entries = entries_at(dataset, table, places, shown, selection.search)
    return Listing(entries, count, scanned, -(-(count if is_stored_order else min(count, DEEPEST)) // PAGE))


def _matches(
    dataset: BrowsedDataset,
    table: Table,
    part: Part,
    selection: Selection,
    condition: str,
    meets: Callable[[str, list[str], pa.Table], Mask] | None,
) -> _Matches:
    if not (meets or selection.search or selection.reason):
        return _Matches(part.rows)
    keeps = (
        part.drops().of_reason(selection.reason)
        if isinstance(part, DropPart) and selection.reason
        else np.ones(part.rows, bool)
    )
    if meets and keeps.any():
        names = names_in(condition, table.schema.names) or ["tokens"]
        keeps = keeps & meets(condition, table.schema.names, part.columns(names))
    if isinstance(part, ShardPart) and selection.search and keeps.any():
        searcher = Searcher(dataset.snapshot, part.place.split, dataset.text.pattern(selection.search), part.table)
        has_text = np.zeros(part.rows, bool)
        if len(places := searcher.search(part.index)[0]):
            has_text[part.open().documents_at(places)] = True
        keeps &= has_text
    return _Matches(int(np.count_nonzero(keeps)), np.packbits(keeps))


def first_in_order(values: Any, rows: Int64 | None, count: int, descending: bool) -> Ranked:
    """Choose, of some rows or all, the `count` that come first. Ties stay in order, and missing values go last."""
    values = plain(values if rows is None else values.take(rows))
    places = np.arange(len(values))
    if len(values) > count:
        sample = values.take(places[:: max(int((len(values) / count) ** 0.5), 1)])
        bound = sample.take(_order_of(sample, descending)[count - 1 : count])
        if bound[0].is_valid and bound[0].as_py() == bound[0].as_py():  # All that come first are within it.
            is_before = (pc.greater if descending else pc.less)(values, bound[0])
            equal = pc.indices_nonzero(pc.equal(values, bound[0]))[:count]
            places = np.union1d(pc.indices_nonzero(is_before).to_numpy(), equal.to_numpy()).astype(np.int64)
    places = places[_order_of(values.take(places), descending)[:count]]
    return Ranked(places if rows is None else rows[places], values.take(places))


def _order_of(values: Any, descending: bool) -> Int64:
    order = pc.array_sort_indices(values, order="descending" if descending else "ascending")
    return np.asarray(order.to_numpy(), np.int64)


def size_of_ranked(ranked: Ranked) -> int:
    return int(ranked.rows.nbytes + ranked.values.nbytes)


def merged(by_part: Sequence[Ranked], count: int, descending: bool) -> list[tuple[int, int]]:
    """Give the part and the row of the `count` that come first of all."""
    heads = [(ranked.rows[:count], ranked.values[:count]) for ranked in by_part]
    chunks = [chunk for _, values in heads for chunk in chunks_of(values)]
    first = first_in_order(pa.chunked_array(chunks, by_part[0].values.type), None, count, descending).rows
    parts = offsets_of([len(rows) for rows, _ in heads]).searchsorted(first, "right") - 1
    return list(zip(parts.tolist(), np.concatenate([rows for rows, _ in heads])[first].tolist(), strict=True))


def entries_at(
    dataset: BrowsedDataset, table: Table, places: Sequence[tuple[int, int]], fields: Sequence[Field], search: str = ""
) -> list[Entry]:
    """Read the records at some parts and rows, with these fields and those that say where a record is from."""
    usual = table.labels("url", "language", dataset.manifest.provenance.source_column)
    shown = [field for field in dict.fromkeys([*fields[:_MOST_SHOWN_FIELDS], *usual]) if field in table.stored]

    def read(wanted: tuple[int, list[int]]) -> list[Entry]:
        part, rows = table.parts[wanted[0]], wanted[1]
        values, damage = part.values(shown, np.array(rows))
        if isinstance(part, DropPart):
            entries = _drop_entries(dataset, part, rows, values)
        else:
            assert isinstance(part, ShardPart)
            entries = _document_entries(dataset, part, rows, values, search)
        return [entry._replace(damage=damage) for entry in entries]

    in_order = sorted(places)
    by_part = [(part, [row for _, row in its]) for part, its in groupby(in_order, lambda place: place[0])]
    entries = (entry for some in dataset.scan(read, by_part, is_timed=False) for entry in some)
    return list(map(dict(zip(in_order, entries, strict=True)).__getitem__, places))


def _document_entries(
    dataset: BrowsedDataset, part: ShardPart, rows: list[int], values: list[dict[str, Any]], search: str
) -> Iterator[Entry]:
    shard, text = part.open(), dataset.text
    for row, its_values in zip(rows, values, strict=True):
        document, start = Document.of(shard, row), 0
        if search:
            start = max(int(text.matches(document, search)[0]) - _BEFORE_MATCH, 0)
        elif dataset.manifest.kind == "chat":  # Many chats have one system prompt.
            turns = text.turns_in(text.read(document, 0, _SYSTEM_PROMPT))
            start = next((first for first, speaker in turns if speaker == "user"), 0)
        stretch = text.read(document, start, _EXCERPT + len(search.encode()))
        file, line = dataset.origin(part.place.first_line + shard.line(row))
        number = part.place.first_document + row
        yield Entry(
            file, line, document.length, its_values, _excerpt(dataset, stretch, search), part.place.split, number
        )


def _drop_entries(
    dataset: BrowsedDataset, part: DropPart, rows: list[int], values: list[dict[str, Any]]
) -> Iterator[Entry]:
    drops = part.drops()
    for row, its_values in zip(rows, values, strict=True):
        line, drop = drops.at(row)
        excerpt = _excerpt(dataset, dataset.text.opening_of(drop))
        yield Entry(
            *dataset.origin(line), drop.tokens, its_values, excerpt, drop=drop, copy=row - drops.first_row(line)
        )


def _excerpt(dataset: BrowsedDataset, stretch: Stretch, search: str = "") -> list[Run]:
    passage = dataset.text.passage(stretch, dataset.text.spans_of(search, stretch) if search else ())
    runs = [Run(" ") if run.is_special else run for turn in passage.turns for run in turn.runs]
    return runs and [*[Run("… ")] * (stretch.start > 0), *runs, *[Run(" …")] * (stretch.stop < stretch.length)]
