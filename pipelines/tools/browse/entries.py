"""Records as a list shows them: their place, a few of their fields, and an excerpt."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pipelines.tools.browse.dataset import BrowsedDataset, DropPart, ShardPart, Table
from pipelines.tools.browse.fields import Field
from pipelines.tools.browse.text import Document, Run, Stretch
from schemas.manifest import StoredDrop

_EXCERPT, _BEFORE_MATCH, _SYSTEM_PROMPT = 128, 24, 2048  # Tokens.
_MOST_SHOWN_FIELDS = 6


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
        file, line = dataset.snapshot.origin(part.place.first_line + shard.line(row))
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
            *dataset.snapshot.origin(line),
            drop.tokens,
            its_values,
            excerpt,
            drop=drop,
            copy=row - drops.first_row(line),
        )


def _excerpt(dataset: BrowsedDataset, stretch: Stretch, search: str = "") -> list[Run]:
    passage = dataset.text.passage(stretch, dataset.text.spans_of(search, stretch) if search else ())
    runs = [Run(" ") if run.is_special else run for turn in passage.turns for run in turn.runs]
    return runs and [*[Run("… ")] * (stretch.start > 0), *runs, *[Run(" …")] * (stretch.stop < stretch.length)]
