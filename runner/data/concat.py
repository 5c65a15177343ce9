"""`concat` packing: cut a shard's tokens into rows at a fixed stride, so that the shard table gives their number.

Where the objective adds markers, the stride is over slots: a token has one, and the markers' lie between documents.
"""

from bisect import bisect_right

import numpy as np

from formats.dataset.tables import ShardTable
from formats.documents import Int64
from formats.shard.reader import Shard
from runner.data.objectives import Geometry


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
