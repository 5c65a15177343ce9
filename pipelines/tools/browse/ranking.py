"""The first few records in the order of a field: those of each part, and then of all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formats.dataset.columns import chunks_of
from formats.documents import Int64, offsets_of
from pipelines.tools.browse.fields import plain


class Ranked(NamedTuple):
    """Some `rows` of a part, with their `values` in the field by which they are sorted."""

    rows: Int64
    values: Any

    @property
    def size(self) -> int:
        return int(self.rows.nbytes + self.values.nbytes)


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


def merged(by_part: Sequence[Ranked], count: int, descending: bool) -> list[tuple[int, int]]:
    """Give the part and the row of the `count` that come first of all."""
    heads = [(ranked.rows[:count], ranked.values[:count]) for ranked in by_part]
    chunks = [chunk for _, values in heads for chunk in chunks_of(values)]
    first = first_in_order(pa.chunked_array(chunks, by_part[0].values.type), None, count, descending).rows
    parts = offsets_of([len(rows) for rows, _ in heads]).searchsorted(first, "right") - 1
    return list(zip(parts.tolist(), np.concatenate([rows for rows, _ in heads])[first].tolist(), strict=True))
