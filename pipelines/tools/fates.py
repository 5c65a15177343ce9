"""`tokenmill drops` and `why`: what became of the records."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.columns import ColumnReader
from formats.dataset.drops import read_drops, read_rejects
from formats.dataset.tables import ShardTable
from formats.documents import Int64, offsets_of
from pipelines.curate.curators import REASONS, is_of_kind
from pipelines.tools.page_urls import is_url, places_of_page, text_column
from schemas.errors import SettingsError
from schemas.manifest import Counterpart, StoredDrop
from schemas.results import Drop, RecordPlace, WhyResult
from schemas.rules import Rule
from schemas.stages import Reject
from schemas.units import plural, some

_SHOWN_TOKENS, _SHOWN_OTHERS = 100, 20
_Row = tuple[ColumnReader, int]


class Kept(NamedTuple):
    """The `documents` of a line, by their numbers in a split. Only a mixture has several."""

    data: Dataset
    table: ShardTable
    documents: list[int]


def list_drops(snapshot: Snapshot, reason: str | None) -> Iterator[Drop]:
    """Check the `reason` at once, and give the drops as they are read."""
    known = dict.fromkeys([*REASONS, *snapshot.manifest.records.dropped_by])
    wanted = {name for name in known if reason is None or is_of_kind(name, reason.lower())}
    if not wanted:
        raise SettingsError(f"--reason cannot be {reason!r}. Give a filter's name, or one of: {', '.join(known)}.")
    return _drops(snapshot, wanted) if wanted & snapshot.manifest.records.dropped_by.keys() else iter(())


def _drops(snapshot: Snapshot, reasons: set[str]) -> Iterator[Drop]:
    names, first_lines = snapshot.sources.name, snapshot.sources.first_line.tolist()
    for listed in snapshot.drop_lists:
        for line, drop in read_drops(snapshot.layout, listed):
            if drop.reason in reasons:
                source = bisect_right(first_lines, line) - 1
                yield Drop(file=names[source], line=line - first_lines[source] + 1, **_told(drop))


def why(snapshot: Snapshot, record: str) -> WhyResult:
    """Tell the fate of the record at FILE:LINE, or of the page that has a URL."""
    (file, line), *others = places_named(snapshot, record)
    told: dict[str, Any] = {"file": file, "line": line}
    told["others"] = [RecordPlace(file=file, line=line) for file, line in others[:_SHOWN_OTHERS]]
    wanted = overall_line(snapshot, file, line)
    if kept := kept_at(snapshot, wanted):
        data, document = kept.data, kept.documents[0]
        row = _document_row(snapshot, data.split, document)
        told |= _page_columns(row, snapshot)
        if column := snapshot.manifest.provenance.source_column:
            told |= {"copies": len(kept.documents), "source": row[0][column][row[1]].as_py()}
        text = _excerpt(snapshot, data[document], len(data[document]))
        return WhyResult(**told, fate="kept", split=data.split, document=document, text=text)
    if dropped := _dropped(snapshot, wanted):
        drop, row = dropped
        told |= _page_columns(row, snapshot) | _told(drop)
        return WhyResult(
            **told,
            fate="dropped",
            threshold=threshold_of(snapshot, drop),
            text=_excerpt(snapshot, drop.opening, drop.tokens),
            twin_text=_twin_text(snapshot, drop.twin),
            item_text=drop.item.text if drop.item else None,
        )
    if reject := reject_at(snapshot, file, line):
        return WhyResult(**told, fate="rejected", reason=reject.reason)
    return WhyResult(**told, fate="unused" if snapshot.manifest.is_mixture else "empty")


def _told(drop: StoredDrop) -> dict[str, Any]:
    """Give the fields that a `Drop` and a `WhyResult` share."""
    twin, item = (other and RecordPlace(file=other.file, line=other.line) for other in (drop.twin, drop.item))
    against = drop.twin.dataset if drop.twin else None
    counts = {"tokens": drop.tokens or None, "measure": drop.measure}
    return {"reason": drop.reason, **counts, "twin": twin, "against": against, "item": item}


def places_named(snapshot: Snapshot, record: str) -> list[tuple[str, int]]:
    """Give the file and the line of FILE:LINE, or of each record that has a URL."""
    if is_url(snapshot, record):
        return places_of_page(snapshot, record)
    file, _, number = record.rpartition(":")
    if not (file and number.isdecimal() and len(number) < 20):
        raise SettingsError(f"The record cannot be {record!r}. Write FILE:LINE, as in part-0.jsonl:12.")
    names, matches = snapshot.sources.name, snapshot.sources.named(file)
    if len(matches) != 1:
        cause = "Several sources end in" if matches else f"{snapshot.layout.root} has no source named"
        raise SettingsError(f"{cause} {file!r}. Give one of: {some(matches or names)}.")
    return [(matches[0], int(number))]


def overall_line(snapshot: Snapshot, file: str, line: int) -> int:
    """Count a source's line among those of all the sources, from 0."""
    source = snapshot.sources.name.index(file)
    first, stop = snapshot.sources.first_line[source : source + 2].tolist()
    if not 1 <= line <= stop - first:
        raise SettingsError(f"{file} has no line {line}. It has {plural(stop - first, 'line')}, which count from 1.")
    return int(first + line - 1)


def kept_at(snapshot: Snapshot, line: int) -> Kept | None:
    for split in snapshot.manifest.splits:
        table = snapshot.shards(split)
        data = Dataset(snapshot, split, table)
        if snapshot.manifest.is_mixture:
            documents = list(_documents_of_line(snapshot, table, line))
        else:
            start, stop = _documents_near(table, line)
            first = bisect_left(range(stop), line, start, key=data.line)
            documents = [first] if first < stop and data.line(first) == line else []
        if documents:
            return Kept(data, table, documents)
    return None


def reject_at(snapshot: Snapshot, file: str, line: int) -> Reject | None:
    rejects = read_rejects(snapshot.layout, snapshot.manifest)
    return next((each for each in rejects if (each.file, each.line) == (file, line)), None)


def _documents_near(table: ShardTable, line: int) -> tuple[int, int]:
    """Give the range of the documents of the last task that starts at or before a line."""
    stop = int(table.first_line.searchsorted(line, "right"))
    start = int(table.first_line.searchsorted(table.first_line[stop - 1])) if stop else 0
    return int(table.documents[:start].sum()), int(table.documents[:stop].sum())


def _documents_of_line(snapshot: Snapshot, table: ShardTable, line: int) -> Iterator[int]:
    first_documents = offsets_of(table.documents)

    def in_shard(index: int) -> Int64:
        shard = snapshot.open_shard(table, index)
        is_its = shard.lines(0, len(shard)) + table.first_line[index] == line
        return np.flatnonzero(is_its) + int(first_documents[index])

    for documents in storage.in_parallel(in_shard, range(len(table)), snapshot.layout.root):
        yield from documents.tolist()


def _dropped(snapshot: Snapshot, line: int) -> tuple[StoredDrop, _Row] | None:
    for listed, files in zip(snapshot.drop_lists, snapshot.column_files[None], strict=True):
        if listed.first_line <= line < listed.first_line + listed.lines:
            drops = list(read_drops(snapshot.layout, listed))
            for row, (its_line, drop) in enumerate(drops):
                if its_line == line:
                    return drop, (ColumnReader(snapshot.layout, files, len(drops)), row)
    return None


def _document_row(snapshot: Snapshot, split: str, document: int) -> _Row:
    for columns in snapshot.columns(split):
        if document < columns.rows:
            break
        document -= columns.rows
    return columns, document


def _page_columns(row: _Row, snapshot: Snapshot) -> dict[str, Any]:
    columns, number = row
    return {
        name: columns[found][number].as_py() for name in ("url", "language") if (found := text_column(snapshot, name))
    }


def threshold_of(snapshot: Snapshot, drop: StoredDrop) -> float | None:
    """Find the threshold that a drop failed, in the first curation that would have dropped it."""
    if drop.threshold is not None:
        return drop.threshold
    for curation in snapshot.manifest.settings.get("curation", []):
        threshold: float | None = curation.get("thresholds", {}).get(drop.reason)
        if threshold is None or drop.measure is None:
            continue
        is_floor = Rule(drop.reason, threshold).is_floor
        if drop.measure <= threshold if is_floor else drop.measure >= threshold:
            return threshold
    return None


def _twin_text(snapshot: Snapshot, twin: Counterpart | None) -> str | None:
    if twin is None or twin.dataset is not None:
        return None
    kept = kept_at(snapshot, overall_line(snapshot, twin.file, twin.line))
    if kept is None:  # A later curation has dropped it too.
        return None
    ids = kept.data[kept.documents[0]]
    return _excerpt(snapshot, ids, len(ids))


def _excerpt(snapshot: Snapshot, ids: Any, tokens: int) -> str | None:
    """Decode the first ids of a document that has so many `tokens`, or none if it was never tokenized."""
    shown = ids[:_SHOWN_TOKENS]
    if not len(shown) or not snapshot.manifest.tokenizer.files:
        return None
    return snapshot.tokenizer.decode(shown) + " ..." * (len(shown) != tokens)
