"""One record in full: a document with its columns, or a drop beside what it copies or quotes."""

from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from formats.storage.waiting import is_stopping
from pipelines.curate.thresholds import column_name
from pipelines.tools.browse.dataset import BrowsedDataset, Part, ShardPart
from pipelines.tools.browse.dropped_text import Stored, dropped_text, twin_text
from pipelines.tools.browse.fields import FILE, Field
from pipelines.tools.browse.overlap import differences, quotes, shift_between
from pipelines.tools.browse.text import WINDOW, Document, Passage, Run, Span, Stretch, TextReader
from pipelines.tools.fates import kept_at, overall_line, reject_at, threshold_of
from schemas.conditions import Condition
from schemas.curation_stages import USUAL_THRESHOLD
from schemas.errors import SettingsError
from schemas.manifest import StoredDrop
from schemas.units import some

_BEFORE_MARK = 200  # The tokens that a long document shows before what was looked for.
_LONGEST_QUOTE = 512  # Tokens.


class Value(NamedTuple):
    """`condition` selects the records that have the same label."""

    field: Field
    value: Any
    condition: str | None


class Values(NamedTuple):
    found: list[Value]
    damage: str | None


class DocumentView(NamedTuple):
    """`same_file` is a condition. A search has so many `matches`, and the page from `next_match` has the next."""

    split: str
    number: int
    documents: int
    file: str
    line: int
    same_file: str
    values: list[Value]
    edits: list[Value]
    damage: str | None
    passage: Passage
    matches: int = 0
    next_match: int | None = None


class Measure(NamedTuple):
    """What was measured of a drop, and the `threshold` that it is beyond."""

    name: str
    value: float
    threshold: float | None


class DropView(NamedTuple):
    """`absence` says why `passage` is not the whole text, and `twin_absence` why there is no `twin`."""

    file: str
    line: int
    drop: StoredDrop
    values: list[Value]
    damage: str | None
    conditions: list[str]
    measure: Measure | None
    passage: Passage | None
    absence: str | None
    twin: Passage | None
    twin_absence: str | None
    item: list[Run]


class Fate(NamedTuple):
    """A record that is no drop: a document of a `split`, one that was rejected for a `reason`, or none."""

    split: str | None = None
    number: int | None = None
    reason: str | None = None


def view_document(
    dataset: BrowsedDataset, split: str, number: int, start: int | None, search: str, has_borders: bool
) -> DocumentView:
    """Without a `start`, the text is from the first match of the `search`, or from its beginning."""
    part, row = _place_of(dataset, split, number)
    shard, text = part.open(), dataset.text
    document = Document.of(shard, row)
    matches = text.matches(document, search) if search else np.empty(0, np.int64)
    if start is None:
        start = _start_before(int(matches[0]), document) if len(matches) else 0
    stretch = text.read(document, _within(start, document))
    later = matches[matches >= stretch.stop]
    values, damage = _values(part, dataset.documents.stored, row)
    measures = dataset.manifest.column_names("measure")
    edits = [value for value in values if value.field.name in measures and _counts_edits(value.field.name)]
    file, line = dataset.snapshot.origin(part.place.first_line + shard.line(row))
    return DocumentView(
        split=split,
        number=number,
        documents=dataset.manifest.splits[split].documents,
        file=file,
        line=line,
        same_file=FILE.has(file),
        values=[value for value in values if value not in edits],
        edits=edits,
        damage=damage,
        passage=text.passage(stretch, text.spans_of(search, stretch) if search else (), has_borders),
        matches=len(matches),
        next_match=_start_before(int(later[0]), document) if len(later) else None,
    )


def view_record(dataset: BrowsedDataset, file: str, line: int, copy: int, start: int | None) -> DropView | Fate:
    """A mixture can drop a line several times, and `copy` chooses among those."""
    snapshot = dataset.snapshot
    if file not in snapshot.sources.name:
        raise SettingsError(f"The dataset has no source named {file!r}. It has: {some(snapshot.sources.name)}.")
    wanted = overall_line(snapshot, file, line)
    for part in dataset.drop_lists:
        if part.listed.first_line <= wanted < part.listed.first_line + part.listed.lines:
            drops = part.drops()
            if (row := drops.first_row(wanted) + copy) < part.rows and drops.at(row)[0] == wanted:
                return _view_drop(dataset, wanted, drops.at(row)[1], _values(part, dataset.drops.stored, row), start)
    if kept := kept_at(snapshot, wanted):
        return Fate(kept.data.split, kept.documents[0])
    reject = reject_at(snapshot, file, line)
    return Fate(reason=reject.reason if reject else None)


def _place_of(dataset: BrowsedDataset, split: str, number: int) -> tuple[ShardPart, int]:
    splits = dataset.manifest.splits
    if split not in splits:
        raise SettingsError(f"The dataset has no split {split!r}. Choose one of: {', '.join(splits)}.")
    for part in dataset.shards:
        if part.place.split == split and 0 <= (row := number - part.place.first_document) < part.rows:
            return part, row
    raise SettingsError(f"There is no document {number}. Split {split!r} has 0 to {splits[split].documents - 1:,}.")


def _values(part: Part, fields: list[Field], row: int) -> Values:
    (found,), damage = part.values(fields, np.array([row]))
    known = [(field, found[field.name]) for field in fields if found.get(field.name) is not None]
    return Values(
        [Value(each, value, each.has(value) if each.kind == "label" else None) for each, value in known], damage
    )


def _counts_edits(column: str) -> bool:
    return column.startswith("masked_") or column in ("c4_edits", "repeated_lines")


def _start_before(token: int, document: Document) -> int:
    return max(token - _BEFORE_MARK, 0) if document.length > WINDOW else 0


def _within(start: int, document: Document) -> int:
    if start >= document.length:
        raise SettingsError(f"There is no token {start:,}. The document has 0 to {document.length - 1:,}.")
    return start


def _view_drop(dataset: BrowsedDataset, line: int, drop: StoredDrop, values: Values, start: int | None) -> DropView:
    text, item = dataset.text, drop.item.text if drop.item else None
    document, absence, version = dropped_text(dataset.snapshot, line, drop)
    twin = twin_text(dataset.snapshot, drop.twin, drop.tokens, version) if drop.twin else Stored(None)
    if twin.document and not document and drop.reason == "exact-duplicate":
        document, absence = twin.document, None
    if document:
        start = _first_mark(text, document, twin.document, item) if start is None else _within(start, document)
        stretch = text.read(document, start)
    else:
        stretch = text.opening_of(drop)
    marks, twin_passage = list[Span](), None
    if twin.document:
        shown = text.read(twin.document, _matching_start(stretch, twin.document))
        marks = _differences(text, stretch, twin.document)
        twin_passage = text.passage(shown, _differences(text, shown, document) if document else [])
    elif item:
        marks = quotes(stretch.text, item)
    elif drop.item and document:  # Only `--decontaminate-whole` stores no text of an item.
        marks = [(0, len(stretch.text))]
    return DropView(
        *dataset.snapshot.origin(line),
        drop=drop,
        values=values.found,
        damage=values.damage,
        conditions=_conditions(dataset.manifest.settings, drop.reason),
        measure=_measure(dataset, drop),
        passage=text.passage(stretch, marks) if stretch.ids else None,
        absence=absence,
        twin=twin_passage,
        twin_absence=twin.absence,
        item=_runs_of(item, quotes(item, stretch.text)) if item else [],
    )


def _first_mark(text: TextReader, document: Document, twin: Document | None, item: str | None) -> int:
    """Choose where a long document's page starts: before its first difference from a twin, or its first quote."""
    if document.length <= WINDOW:
        return 0
    if twin:
        shared = min(document.length, twin.length)
        differs = np.append(document.tokens(0, shared) != twin.tokens(0, shared), document.length != twin.length)
        return _start_before(int(differs.argmax()), document)
    for start in range(0, document.length, WINDOW - _LONGEST_QUOTE) if item else ():
        if is_stopping():
            break
        if spans := quotes((stretch := text.read(document, start)).text, item or ""):
            return _start_before(stretch.token_at(spans[0][0]), document)
    return 0


def _matching_start(stretch: Stretch, other: Document) -> int:
    """Find where a near copy has what a stretch starts with."""
    if other.length <= WINDOW:
        return 0
    tokens = other.tokens(0, other.length)
    shift = shift_between(np.array(stretch.ids, tokens.dtype), stretch.start, tokens)
    return min(max(stretch.start + shift, 0), other.length - 1)


def _differences(text: TextReader, stretch: Stretch, other: Document) -> list[Span]:
    """Compare a stretch with the matching page of another document, and the pages on each side of that."""
    start = max(_matching_start(stretch, other) - WINDOW, 0)
    return differences(stretch.text, text.read(other, start, 3 * WINDOW).text, stretch.cuts)


def _runs_of(text: str, marks: list[Span]) -> list[Run]:
    edges = [0, *(edge for span in marks for edge in span), len(text)]
    return [Run(text[start:stop], is_marked=bool(place % 2)) for place, (start, stop) in enumerate(pairwise(edges))]


def _conditions(settings: dict[str, Any], reason: str) -> list[str]:
    """List those of `--where` or `--select`, of which a drop has failed one."""
    steps = [settings, *settings.get("curation", [])] if reason in ("where", "select") else []
    given = [each for step in steps for each in step.get(reason, ())]
    return [each if isinstance(each, str) else str(msgspec.convert(each, Condition)) for each in given]


def _measure(dataset: BrowsedDataset, drop: StoredDrop) -> Measure | None:
    curations = dataset.manifest.settings.get("curation", [])
    if drop.reason == "length":
        failed = [each["min_tokens"] for each in curations if drop.tokens < each.get("min_tokens", 0)]
        failed += [each["max_tokens"] for each in curations if drop.tokens > each.get("max_tokens", drop.tokens)]
        return Measure("tokens", drop.tokens, next(iter(failed), None))
    if drop.measure is None:
        return None
    if drop.twin:
        used = {each.get("dedup_threshold", USUAL_THRESHOLD) for each in curations if each.get("dedup") == "near"}
        return Measure("likeness", drop.measure, used.pop() if len(used) == 1 else None)
    tops = {each["top"]["column"] for each in curations if "top" in each}
    names = {"language": "language_score", "top": " or ".join(sorted(tops))}
    name = names.get(drop.reason) or column_name(drop.reason)
    return Measure(name, drop.measure, threshold_of(dataset.snapshot, drop))
