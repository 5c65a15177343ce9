"""`whole` packing: fit a shard's documents into rows without cutting any that fits, from its index alone."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from formats.documents import Int64, offsets_of, spread
from runner.data.objectives import Geometry
from runner.data.order import greedy_edges
from runner.data.shuffle import shuffled


class Packed(NamedTuple):
    """Row r holds the token ranges `first[r]` to `first[r + 1]`. `overlong` counts documents that no row can hold."""

    starts: Int64
    lengths: Int64
    first: Int64
    overlong: int


def pack_whole(offsets: Int64, geometry: Geometry, overlong: str) -> Packed:
    """Pack a shard's documents. `overlong` is split, drop or truncate."""
    pieces = geometry.pieces(np.diff(offsets))
    too_long = pieces > 1
    if overlong != "split":
        pieces[too_long] = overlong == "truncate"
    owners, numbers = spread(pieces)
    starts = offsets[owners] + numbers * geometry.stride
    lengths = np.minimum(offsets[owners + 1] - starts, geometry.stride + geometry.overlap)
    rows = assign_rows(geometry.slots(lengths), geometry.seq_len)
    order = np.argsort(rows, kind="stable")
    return Packed(starts[order], lengths[order], offsets_of(np.bincount(rows)), int(too_long.sum()))


def assign_rows(sizes: Int64, capacity: int) -> Int64:
    """Choose the row of each item: by best fit, longest first, or in order where that happens to take fewer rows."""
    # Equal sizes are taken in a fixed shuffle, so that neighbours in the file do not always share a row.
    mixed = shuffled(0, len(sizes))
    order = mixed[np.argsort(-sizes[mixed], kind="stable")]
    rooms: list[int] = []  # The distinct amounts of room that open rows have, rising.
    open_rows: dict[int, list[int]] = {}
    chosen, count = [], 0
    for size in sizes[order].tolist():
        best = bisect_left(rooms, size)
        if best == len(rooms):
            row, room = count, capacity
            count += 1
        else:
            room = rooms[best]
            row = open_rows[room].pop()
            if not open_rows[room]:
                del rooms[best], open_rows[room]
        chosen.append(row)
        if room := room - size:
            if room not in open_rows:
                open_rows[room] = []
                insort(rooms, room)
            open_rows[room].append(row)
    edges = greedy_edges(sizes, capacity)
    if len(edges) - 1 < count:
        return np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    rows = np.empty(len(sizes), np.int64)
    rows[order] = chosen
    return rows
