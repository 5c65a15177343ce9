"""The two ways to make rows of a shard's tokens.

`concat` cuts them at a fixed stride, so that the shard table gives the number of rows. Where the objective adds
markers, the stride is over slots: a token has one, and the markers' lie between documents.

`whole` fits documents into rows without cutting any that fits, from the shard's index alone.

No row crosses a shard, so each needs one file. That costs one padded row in each shard.
"""

from bisect import bisect_left, bisect_right, insort
from typing import NamedTuple

import numpy as np

from formats.dataset.tables import ShardTable
from formats.documents import Int64, offsets_of, spread
from formats.shard.reader import Shard
from runner.data.objectives import Geometry
from runner.data.order import greedy_edges, shuffled


def count_concat(table: ShardTable, geometry: Geometry) -> tuple[Int64, int]:
    """Count each shard's rows, and the slots of all."""
    lengths = table.tokens + geometry.markers * (table.documents - 1)
    rows = geometry.pieces(lengths)
    full = int(geometry.slots(np.array([geometry.stride + geometry.overlap]))[0])
    last = (lengths - (rows - 1) * geometry.stride)[rows > 0]
    return rows, int(rows.sum() - len(last)) * full + int(geometry.slots(last).sum())


def concat_range(shard: Shard, number: int, geometry: Geometry) -> tuple[int, int]:
    """Give the stretch of a shard's tokens that a row is made of."""
    start, end = (_token_at(shard, row * geometry.stride, geometry.markers) for row in (number, number + 1))
    return start, min(end + geometry.overlap, shard.header.tokens)


def concat_rows_of(shard: Shard, places: Int64, geometry: Geometry) -> Int64:
    """List the rows that have the token at any of these places. The last may be one more than the shard has."""
    slots = next_slots = places
    if geometry.markers:
        slots = places + geometry.markers * shard.documents_at(places)
        next_slots = places + geometry.markers * shard.documents_at(places + 1)
    return np.union1d(np.maximum(slots - geometry.overlap, 0) // geometry.stride, next_slots // geometry.stride)


def _token_at(shard: Shard, slot: int, markers: int) -> int:
    """Find the token that has a slot, or else the last one before it."""
    if not markers:
        return slot
    offsets = shard.offsets
    document = bisect_right(range(len(shard)), slot, key=lambda number: offsets.item(number) + markers * number) - 1
    last_token: int = offsets.item(document + 1) - 1
    return min(slot - markers * document, last_token)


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
