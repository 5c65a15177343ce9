"""Histograms of a dataset's columns. Each bar has the condition that selects its documents."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formats.dataset.column_types import as_written
from formats.dataset.columns import chunks_of, take_rising
from pipelines.tools.browse.dataset import BrowsedDataset, ShardPart
from pipelines.tools.browse.fields import FILE, TOKENS, Field, plain, quoted
from schemas.results import InspectResult

_SAMPLED_ROWS = 100_000
# For a disk and for a store: the values that a sample may decode, and the shards that it may open.
_LOCAL_LIMITS, _REMOTE_LIMITS = (16_000_000, 256), (4_000_000, 32)
_FEWEST_SHARDS = 4
_BINS, _LABELS = 24, 12
_TAIL = 0.005  # The share at each end that may lie beyond the even bins.
_BEFORE_HOST, _AFTER_HOST = r"^(?:(?:\w+:)?//)?(?:[^/@]*@)?", r"(?::\d*)?(?:[/?#]|$)"
_HOST = r"(?P<host>\[[0-9a-fA-F:.]{2,45}\]|localhost|[^/:?#@\s.]*\.[^/:?#@\s]+)"
_TIME_UNITS = ("s", "m", "h", "D", "M", "Y")


class Bar(NamedTuple):
    """A range has the values from `low` up to `high`. Either is None where it has no end."""

    label: str
    documents: int
    condition: str
    low: float | None = None
    high: float | None = None


class Histogram(NamedTuple):
    """`bars` are ranges in their order, or the commonest of so many `distinct` labels. They count of `documents`."""

    field: Field
    documents: int
    bars: list[Bar]
    missing: Bar | None = None
    distinct: int | None = None


class Histograms(NamedTuple):
    """They are of so many `documents` from so many `shards`, which in a large dataset are a sample.

    In a dataset with no `domain`, that of `url` counts hosts.
    """

    by_name: dict[str, Histogram]
    documents: int
    shards: int


def column_histograms(dataset: BrowsedDataset, fields: Sequence[Field], of_all_shards: bool = False) -> Histograms:
    fields, parts = [field for field in fields if field.kind != "other"], dataset.shards
    if not fields:
        return Histograms({}, 0, 0)
    if not of_all_shards:
        values, most = _LOCAL_LIMITS if dataset.is_local else _REMOTE_LIMITS
        affordable = values * len(parts) // (sum(part.rows for part in parts) * len(fields))
        parts = _spread(parts, min(max(affordable, _FEWEST_SHARDS), most))
    share, paths = _SAMPLED_ROWS / sum(part.rows for part in parts), tuple(field.path for field in fields)

    urls = [] if dataset.documents.labels("domain") else dataset.documents.labels("url")

    def sample_of(part: ShardPart) -> list[Any]:
        def read() -> list[Any]:
            count = min(math.ceil(part.rows * share), part.rows)
            rows = np.sort(np.random.default_rng(part.index).choice(part.rows, count, replace=False))
            return [plain(take_rising([values], rows)) for values in part.fields(fields)]

        return dataset.results.get((part, paths, share), read, lambda arrays: sum(array.nbytes for array in arrays))

    def make() -> tuple[Histograms, bool]:
        # In this order, what is read before the time is up is still spread over the dataset.
        samples = dataset.scan(sample_of, [parts[place] for place in np.random.default_rng(0).permutation(len(parts))])
        columns = [[chunk for array in arrays for chunk in chunks_of(array)] for arrays in zip(*samples, strict=True)]
        arrays = [pa.chunked_array(its, field.type) for field, its in zip(fields, columns, strict=True)]
        found = [
            _hosts(field, values) if field in urls else _histogram(field, values)
            for field, values in zip(fields, arrays, strict=True)
        ]
        histograms = Histograms({each.field.name: each for each in found}, found[0].documents, len(samples))
        return histograms, len(samples) == len(parts)

    return dataset.results.get((paths, len(parts)), make, lambda made: 10_000 * len(fields) if made[1] else None)[0]


def length_histogram(summary: InspectResult) -> Histogram:
    field, first = TOKENS, next(power for power, count in enumerate(summary.lengths) if count)
    ranges = enumerate(summary.lengths[first:], first)
    return Histogram(field, summary.documents, [_range(field, 2**power, 2 ** (power + 1), n) for power, n in ranges])


def source_histogram(summary: InspectResult) -> Histogram:
    field, sources = FILE, summary.sources[:_LABELS]
    bars = [Bar(source.name, source.documents, field.has(source.name)) for source in sources]
    return Histogram(field, summary.documents, bars, distinct=len(summary.sources) + summary.other_sources)


def _spread(parts: Sequence[ShardPart], count: int) -> list[ShardPart]:
    count = min(count, len(parts))
    return [parts[(2 * number + 1) * len(parts) // (2 * count)] for number in range(count)]


def _histogram(field: Field, values: Any) -> Histogram:
    known = values.filter(pc.invert(pc.is_nan(values))) if pa.types.is_floating(field.type) else values.drop_null()
    missing = Bar("no value", len(values) - len(known), field.has(None)) if len(known) < len(values) else None
    if not len(known):
        return Histogram(field, len(values), [], missing)
    if field.kind == "number":
        return Histogram(field, len(values), list(_number_bars(field, known)), missing)
    if field.kind == "time":
        return Histogram(field, len(values), list(_time_bars(field, known)), missing)
    if field.kind == "labels":  # A document counts once for each, however often its list has it.
        lists = known.combine_chunks()
        pairs = pa.table({"row": pc.list_parent_indices(lists), "label": lists.flatten()}).drop_null()
        known = pairs.group_by(["row", "label"], use_threads=False).aggregate([])["label"]
    counts = pc.value_counts(known)
    commonest = counts.take(pc.array_sort_indices(counts.field("counts"), order="descending")[:_LABELS]).to_pylist()
    bars = [Bar(_label(each["values"]), each["counts"], field.has(each["values"])) for each in commonest]
    return Histogram(field, len(values), bars, missing, len(counts))


def _hosts(field: Field, urls: Any) -> Histogram:
    """Count URLs by their hosts. Arrow and DuckDB both match with RE2, which is slow at extracting."""

    def matching(host: str) -> str:
        return f"regexp_matches({field.sql}, {quoted(_BEFORE_HOST + host + _AFTER_HOST)}, 'i')"

    hosts = pc.struct_field(pc.extract_regex(urls, f"(?i){_BEFORE_HOST}{_HOST}{_AFTER_HOST}"), "host")
    found = _histogram(field, pc.utf8_lower(hosts))
    bars = [bar._replace(condition=matching(re.escape(bar.label))) for bar in found.bars]
    missing = found.missing and found.missing._replace(condition=f"{matching(_HOST)} IS NOT TRUE")
    return found._replace(bars=bars, missing=missing)


def _label(value: str | bool) -> str:
    return value if isinstance(value, str) else str(value).lower()


def _number_bars(field: Field, values: Any) -> Iterator[Bar]:
    numbers = np.sort(as_written(values))
    if numbers[0] == numbers[-1] and abs(only := float(numbers[0])) < 1e15:
        only = int(only) if only.is_integer() else only
        yield Bar(f"{only:,}", len(numbers), field.compared("=", only), only)
        return
    finite = numbers[np.isfinite(numbers)]
    edges = _edges(finite if len(finite) else np.zeros(1), field.type)
    counts = np.diff([0, *numbers.searchsorted(edges), len(numbers)]).tolist()
    for (low, high), count in zip(pairwise([None, *edges, None]), counts, strict=True):
        if count or None not in (low, high):
            yield _range(field, low, high, count)


def _edges(numbers: Any, value_type: pa.DataType) -> list[float]:
    """Choose round edges for sorted numbers: even ones, or 1, 2, 5, 10 and so on where a few are far above the rest."""
    tail, is_whole = int(len(numbers) * _TAIL), pa.types.is_integer(value_type)
    low, middle, high = (float(numbers[place]) for place in (tail, len(numbers) // 2, -1 - tail))
    if low == high:
        low, high = float(numbers[0]), float(numbers[-1])
    if low > 0 and high > 20 * middle and high < low * 10 ** (_BINS // 3):
        series = _round_numbers(low / 10, high * 10)
        edges = series[np.searchsorted(series, low, "right") - 1 : np.searchsorted(series, high, "right") + 1]
    else:
        precision = 1e-6 if value_type == pa.float32() else 1e-12  # A step stays far above it.
        least = max(high / _BINS - low / _BINS, max(-low, high) * precision, is_whole, 1e-30)
        least = least if low < high or is_whole else max(abs(low), 1.0) / 100
        step = next(step for step in _round_numbers(least, least * 10) if step >= least)
        edges = [float(f"{n * step:.15g}") for n in range(math.floor(low / step), math.floor(high / step + 1e-9) + 2)]
    edges = [edge for edge in edges if math.isfinite(edge)]
    return [int(edge) for edge in edges] if is_whole else edges


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), min(math.ceil(math.log10(min(high, 1e308))), 307) + 1)
    return [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]


def _range(field: Field, low: float | None, high: float | None, count: int) -> Bar:
    is_whole = pa.types.is_integer(field.type)
    start, stop = (f"{edge or 0:,}".removesuffix(".0") for edge in (low, high))
    if low is None:
        assert high is not None
        label, condition = f"under {stop}", field.compared("<", high)
    elif high is None:
        label, condition = f"{start} or more", field.compared(">=", low)
    elif is_whole and high - low == 1:
        label, condition = start, field.compared("=", low)
    else:
        label, condition = f"{start} to {high - 1:,}" if is_whole else f"{start} to {stop}", field.between(low, high)
    return Bar(label, count, condition, low, high)


def _time_bars(field: Field, values: Any) -> Iterator[Bar]:
    times = np.sort(values.to_numpy().astype("datetime64[us]"))
    for unit in _TIME_UNITS[_TIME_UNITS.index("D") if pa.types.is_date(field.type) else 0 :]:
        first, last = times[[0, -1]].astype(f"datetime64[{unit}]")
        if (units := int((last - first).astype(int)) + 1) <= 2 * _BINS:
            break
    step = -(-units // (2 * _BINS))
    edges = np.arange(first, last + step + 1, step)
    for (low, high), count in zip(pairwise(edges), np.diff(times.searchsorted(edges)).tolist(), strict=True):
        start, stop = (edge.astype("datetime64[D]" if unit in "DMY" else "datetime64[s]") for edge in (low, high))
        label = str(low if unit in "DMY" else start).replace("T", " ") + f" to {high - 1}" * (step > 1)
        yield Bar(label, count, f"{field.sql} >= '{start}' AND {field.sql} < '{stop}'")
