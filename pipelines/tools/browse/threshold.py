"""What a cut on a column of numbers would keep, the documents nearest to it, and the command that makes it."""

import math
import re
import shlex
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formats.dataset.columns import chunks_of
from formats.documents import Mask, offsets_of
from pipelines.tools.browse.dataset import Batch, BrowsedDataset, columns_of
from pipelines.tools.browse.entries import Entry, entries_at
from pipelines.tools.browse.fields import FILE, SPLIT, TOKENS, Field, field_named
from pipelines.tools.browse.histograms import Histogram, column_histograms
from pipelines.tools.browse.ranking import Ranked, first_in_order, merged
from schemas.conditions import Condition, parse_condition
from schemas.errors import SettingsError

_NEAREST, _MOST_GROUPS = 5, 20
_LARGEST_WHOLE = 1 << 62


class Counts(NamedTuple):
    """Those of a group, and what would stay of them. `condition` selects that."""

    documents: int
    tokens: int
    kept_documents: int
    kept_tokens: int
    label: str = ""
    condition: str = ""


class Cut(NamedTuple):
    """`stops` are values to try, as many in each bar. `staying` and `going` are the documents nearest to the cut.

    The counts are of the share that was `scanned`.
    """

    field: Field
    value: float
    keeps_high: bool
    group: Field
    histogram: Histogram
    stops: list[float]
    total: Counts
    groups: list[Counts]
    missing: int
    staying: list[Entry]
    going: list[Entry]
    going_condition: str
    scanned: float
    command: str


class _BatchCut(NamedTuple):
    """`counts` has a row for each group, with the first four fields of `Counts`."""

    counts: dict[str | None, Any]
    missing: int
    staying: Ranked
    going: Ranked


def cut_fields(dataset: BrowsedDataset) -> list[Field]:
    """List the fields to cut on: scores and fields first, since a rule has cut on most measures already."""
    measures = dataset.manifest.column_names("measure")
    numbers = [field for field in dataset.documents.stored if field.kind == "number"]
    return [*sorted(numbers, key=lambda field: field.path[0] in measures and "score" not in field.name), TOKENS]


def group_fields(dataset: BrowsedDataset) -> list[Field]:
    table = dataset.documents
    usual = table.labels(dataset.manifest.provenance.source_column, "language")
    others = [field for field in table.stored if field.kind == "label" and field not in table.labels("url")]
    return list(dict.fromkeys([*usual, FILE, *others, SPLIT]))


def try_cut(dataset: BrowsedDataset, column: str, value: str, keeps_high: bool, group_by: str) -> Cut:
    """Without a `column`, a `value` or a field to `group_by`, take the likeliest, and the median."""
    fields, groups = cut_fields(dataset), group_fields(dataset)
    field = field_named(column, fields, "cut on") if column else fields[0]
    group = field_named(group_by, groups, "group by") if group_by else groups[0]
    sampled = dataset.documents.stored if field in dataset.documents.stored else [field]
    histogram = column_histograms(dataset, sampled).by_name[field.name]
    cut = _number_in(value, field) if value.strip() else _middle(histogram)
    labels = None if group in (FILE, SPLIT) else _commonest(dataset, group)

    def examine(parts: Batch) -> _BatchCut:
        count = partial(_cut_batch, parts, field, cut, keeps_high, group, labels)
        key = parts, field.path, cut, keeps_high, group.path
        return dataset.results.get(key, count, lambda found: 200 * len(found.counts))

    results = dataset.scan(examine, dataset.batches)
    by_label: dict[str | None, Any] = {}
    for label, counts in (entry for result in results for entry in result.counts.items()):
        by_label[label] = by_label.get(label, 0) + counts
    stays, goes = (field.compared(sign, cut) for sign in ((">=", "<") if keeps_high else ("<=", ">")))
    total = _summed(by_label.values(), condition=stays)
    largest = sorted((label for label in by_label if label is not None), key=lambda label: -by_label[label][1])
    rows = [
        _summed([by_label.pop(label)], label, f"{stays} AND {group.has(_typed(label, group))}")
        for label in largest[:_MOST_GROUPS]
    ]
    rows += [_summed(by_label.values())] if by_label else []
    staying = merged([result.staying for result in results], _NEAREST, not keeps_high)
    going = merged([result.going for result in results], _NEAREST, keeps_high)
    nearest = entries_at(dataset, dataset.documents, list(_places(dataset, [*staying, *going])), [field])
    return Cut(
        field=field,
        value=cut,
        keeps_high=keeps_high,
        group=group,
        histogram=histogram,
        stops=_stops(histogram),
        total=total,
        groups=rows,
        missing=sum(result.missing for result in results),
        staying=nearest[: len(staying)],
        going=nearest[len(staying) :],
        going_condition=goes,
        scanned=len(results) / len(dataset.batches),
        command=_command(dataset, field, cut, keeps_high, stays),
    )


def _summed(rows: Iterable[Any], label: str = "", condition: str = "") -> Counts:
    return Counts._make([*np.sum(list(rows), axis=0).tolist(), label, condition])


def _number_in(text: str, field: Field) -> float:
    """Read a number as `--where` does, so that the command keeps what the page counts."""
    try:
        number = parse_condition(f"x >= {text}").value
    except SettingsError as error:
        if ambiguity := re.search(r"\S+ can be \S+ or \S+\. Write one of those\.", str(error)):
            raise SettingsError(ambiguity[0]) from None
        number = None
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e99:
        raise SettingsError(f"The threshold of {field.name} cannot be {text!r}. Write one number, as 0.5 or 1200.")
    return int(number) if number == int(number) and abs(number) < _LARGEST_WHOLE else number


def _middle(histogram: Histogram) -> float:
    """Give the edge of a bar that has about half of the values on each side."""
    counts = np.cumsum([0, *(bar.documents for bar in histogram.bars)])
    edges = [(abs(2 * before - counts[-1]), bar.low) for before, bar in zip(counts, histogram.bars, strict=False)]
    _, edge = min([(distance, edge) for distance, edge in edges if edge is not None], default=(0, 0))
    return int(edge) if edge == int(edge) and abs(edge) < _LARGEST_WHOLE else edge


def _stops(histogram: Histogram) -> list[float]:
    """Divide each bar into ten, or into its whole numbers. One that has no end counts as wide as its neighbour."""
    closed = [(bar.low, bar.high) for bar in histogram.bars if bar.low is not None and bar.high is not None]
    if not closed:
        return []
    (first, second), (last_but_one, last) = closed[0], closed[-1]
    before = [(2 * first - second, first)] * (histogram.bars[0].low is None)
    after = [(last, 2 * last - last_but_one)] * (histogram.bars[-1].high is None)
    ranges, is_whole = [*before, *closed, *after], pa.types.is_integer(histogram.field.type)
    steps = min(max(int(high - low) for low, high in closed), 10) if is_whole else 10
    stops = [low + (high - low) * step / steps for low, high in ranges for step in range(steps)] + [ranges[-1][1]]
    return [round(stop) if is_whole else float(f"{stop:.15g}") for stop in stops]


def _commonest(dataset: BrowsedDataset, group: Field) -> list[str] | None:
    """Choose the labels that get a row, where there are too many to count them all."""
    histogram = column_histograms(dataset, dataset.documents.stored).by_name[group.name]
    return [bar.label for bar in histogram.bars] if (histogram.distinct or 0) > 1000 else None


def _typed(label: str, group: Field) -> str | bool:
    return label == "true" if pa.types.is_boolean(group.type) else label


def _places(dataset: BrowsedDataset, in_batches: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Turn a batch and a row of it into a shard and a row of that."""
    for batch, row in in_batches:
        firsts = offsets_of([part.rows for part in dataset.batches[batch]]).tolist()
        place = bisect_right(firsts, row) - 1
        yield sum(map(len, dataset.batches[:batch])) + place, row - firsts[place]


def _cut_batch(
    parts: Batch, field: Field, cut: float, keeps_high: bool, group: Field, labels: list[str] | None
) -> _BatchCut:
    columns = columns_of(parts, list({each.path[0] for each in (field, TOKENS, group)}))
    values, tokens, names = (each.within(columns[each.path[0]]) for each in (field, TOKENS, group))
    stays, goes = _sides(values, cut, keeps_high)
    if labels is None:
        names = names.cast(pa.string()) if pa.types.is_boolean(names.type) else names
        encoded = pa.chunked_array(chunks_of(names)).dictionary_encode().combine_chunks()
        codes, labels = encoded.indices, encoded.dictionary.to_pylist()
    else:
        codes = pc.index_in(names, pa.array(labels, pa.string()))
    keys = np.asarray(codes.fill_null(len(labels)), np.int64) * 2 + stays
    documents, lengths = (
        np.bincount(keys, weights, 2 * len(labels) + 2).astype(np.int64).reshape(-1, 2)
        for weights in (None, np.asarray(tokens))
    )
    rows = np.stack([documents.sum(1), lengths.sum(1), documents[:, 1], lengths[:, 1]], axis=1)
    counts = {label: row for label, row in zip([*labels, None], rows, strict=True) if row[0]}
    staying, going = (
        first_in_order(values, np.flatnonzero(side), _NEAREST, descending)
        for side, descending in ((stays, not keeps_high), (goes, keeps_high))
    )
    return _BatchCut(counts, len(values) - int(np.count_nonzero(stays | goes)), staying, going)


def _sides(values: Any, cut: float, keeps_high: bool) -> tuple[Mask, Mask]:
    """Tell which values stay and which go, compared in their own type. A missing one is on neither side."""
    if pa.types.is_floating(values.type):
        bound = pa.scalar(float(cut), pa.float64()).cast(values.type, safe=False)
    else:
        scale = getattr(values.type, "scale", 0)
        units = (math.ceil if keeps_high else math.floor)(Fraction(str(cut)) * 10**scale)
        try:
            bound = pa.scalar(Decimal(f"{units}e-{scale}") if pa.types.is_decimal(values.type) else units, values.type)
        except (OverflowError, pa.ArrowInvalid):  # It is beyond all that the type holds.
            values, bound = pc.multiply(values.cast(pa.float64(), safe=False), 0), float(np.sign(float(cut)))
    tests = (pc.greater_equal, pc.less) if keeps_high else (pc.less_equal, pc.greater)
    stays, goes = (np.asarray(test(values, bound).fill_null(False)) for test in tests)
    return stays, goes


def _command(dataset: BrowsedDataset, field: Field, cut: float, keeps_high: bool, as_sql: str) -> str:
    condition = Condition(field=field.name, operator=">=" if keeps_high else "<=", value=cut)
    try:
        flag = ["--where", str(condition)] if parse_condition(str(condition)) == condition else ["--select", as_sql]
    except SettingsError:  # The column's name has a quote.
        flag = ["--select", as_sql]
    return shlex.join(["tokenmill", "curate", dataset.location, "--output", dataset.beside("cut"), *flag])
