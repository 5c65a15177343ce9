"""Read the benchmarks of `--decontaminate`, from files in any format that `pack` reads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipelines.curate.contamination import LEAST_WORDS
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import words_of
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import common_fields, place, read_piece
from pipelines.read.records import BadRecord, MissingField, RecordParser, lookup
from schemas.drops import Counterpart
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size, some

_MOST_TEXT = 200_000_000  # Characters. Each worker holds them, with about 5 bytes of index for each.
_FLAG = "--decontaminate-field"


class Benchmarks(NamedTuple):
    """The `texts` that are long enough to look for, of so many `items`, of which the `unchecked` have none."""

    texts: list[Counterpart]
    items: int
    unchecked: int


class _ItemParser(RecordParser):
    """Gives the texts in the named fields, at any depth, or with none named in all."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self.paths, self.further_paths = fields, () if fields else None
        self.absent_fields = set(fields)

    def parse(self, record: Mapping[str, Any]) -> list[str]:
        if not self.paths:
            if any(len(name.split()) >= LEAST_WORDS for name in record):
                raise BadRecord("a field's name reads like an item, so the file seems to lack its header row")
            return list(_texts_in(record))
        values = {}
        for path in self.paths:
            with contextlib.suppress(MissingField):
                values[path] = lookup(record, path, _FLAG)
        if not values:
            raise MissingField(self.paths[0], _FLAG)
        self.absent_fields -= values.keys()
        return list(_texts_in(values))


def read_benchmarks(inputs: Sequence[str], fields: tuple[str, ...], warn: Callable[[str], None]) -> Benchmarks:
    found, parser = find_sources(inputs, ()), _ItemParser(fields)
    texts, items, checked, size = list[Counterpart](), 0, 0, 0
    for source in found.sources:
        items_before = items
        for lines, values in _batches(source, parser):
            size += sum(len(text) for item in values for text in item)
            if size > _MOST_TEXT:
                raise InputError(
                    f"The benchmarks have over {format_size(_MOST_TEXT)} of text, as of {source.url}. Name only their "
                    f"test files, or choose fields with {_FLAG}. To drop what another corpus has, use --against."
                )
            long_texts = _long_enough(source, lines, values)
            texts += long_texts
            items, checked = items + len(lines), checked + len({text.line for text in long_texts})
        if items == items_before:
            raise InputError(f"The benchmark {source.url} has no item. Check that it was downloaded whole.")
    if parser.absent_fields:
        raise InputError(
            f"No benchmark item has the field {min(parser.absent_fields)!r}. "
            f"Give {_FLAG} one of: {', '.join(common_fields(found.sources, fields))}."
        )
    if found.passed_over:
        warn(f"Not read as benchmarks: {some(found.passed_over)}. Name a file to have it read.")
    if checked < items:
        warn(
            f"{items - checked:,} of the benchmarks' {items:,} items have no text of {LEAST_WORDS} words or more. "
            "They are too short to look for, and stay unchecked."
        )
    return Benchmarks(texts, items, items - checked)


def _batches(source: Source, parser: _ItemParser) -> Iterator[tuple[list[int], list[list[str]]]]:
    piece = Piece(source=source, size=source.size)
    with contextlib.closing(read_piece(piece, parser, _MOST_TEXT)) as batches:
        for batch in batches:
            for line, reason in batch.rejects:
                raise InputError(f"The benchmark {place(piece, line)}: {reason}. Mend it, or it would go unchecked.")
            yield batch.lines, batch.values


def _long_enough(source: Source, lines: list[int], values: list[list[str]]) -> list[Counterpart]:
    placed = [(line, text) for line, item in zip(lines, values, strict=True) for text in item]
    word_counts = np.diff(words_of(Texts.of([text for _, text in placed])).edges)
    chosen = (placed[number] for number in np.flatnonzero(word_counts >= LEAST_WORDS))
    return [Counterpart(file=source.name, line=line + 1, text=text) for line, text in chosen]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(inner)
