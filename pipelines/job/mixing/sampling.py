"""Choose a mixture's documents and their places, from their sizes alone.

The unit is a bundle: a random set of one shard's documents, or one long document. Chance comes from a hash and not
from numpy's generators, whose numbers may change with its version, as a mixture's id must not.

Drawing each document by chance would miss the shares by percents where a few have millions of tokens. One task can
balance the bundles exactly.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64, offsets_of, spread
from formats.hashes import hash_json

TENTHS = 10
_LARGE_SHARE = 100  # A bundle of over a hundredth of a group is placed on its own.
_MOST_FILLS = 64


def random_numbers(count: int, *seed: Any) -> NDArray[np.float64]:
    """Give numbers from 0 to 1, by SplitMix64."""
    values = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    values += np.uint64(int(hash_json(seed)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return (values >> np.uint64(11)) / 2.0**53


def shuffled(count: int, *seed: Any) -> Int64:
    return np.argsort(random_numbers(count, *seed), kind="stable")


def bundle_edges(lengths: Int64, bundle_tokens: int) -> Int64:
    """Cut documents into bundles of about so many tokens. A longer document is a bundle of its own."""
    starts_bundle = np.diff(offsets_of(lengths)[:-1] // bundle_tokens, prepend=-1) > 0
    return np.append(np.flatnonzero(starts_bundle | (lengths >= bundle_tokens)), len(lengths))


def choose(sizes_by_shard: Sequence[Int64], shard_tokens: Int64, wanted: int, *seed: Any) -> Int64:
    """Number the bundles, epoch by epoch, whose tokens come nearest to those `wanted`.

    No bundle comes again before all others have come. The last epoch takes the same share of each shard, since a
    shard may offer only a part of its tokens.
    """
    sizes = np.concatenate(sizes_by_shard)
    epochs, rest = divmod(wanted, int(shard_tokens.sum()))
    shards, _ = spread(np.array(list(map(len, sizes_by_shard))))
    before = np.concatenate([offsets_of(some)[:-1] for some in sizes_by_shard])
    in_turn = np.argsort((before + sizes * random_numbers(len(sizes), seed)) / shard_tokens[shards], kind="stable")
    last = in_turn[_nearest_subset(sizes[in_turn], rest)]
    whole = [shuffled(len(sizes), seed, epoch) for epoch in range(epochs)]
    return np.concatenate([*whole, last[shuffled(len(last), seed, epochs)]])


def _nearest_subset(sizes: Int64, wanted: int) -> Int64:
    """Take sizes in order where they fit, and then make the one exchange that brings their sum nearest to `wanted`."""
    is_taken, left, room = np.zeros(len(sizes), bool), np.arange(len(sizes)), wanted
    for _ in range(_MOST_FILLS):
        left = left[sizes[left] <= room]
        taken, left = np.split(left, [np.searchsorted(sizes[left].cumsum(), room, "right")])
        is_taken[taken] = True
        room -= int(sizes[taken].sum())
    taken, others = np.flatnonzero(is_taken), np.flatnonzero(~is_taken)
    if room and len(others):
        others = others[np.argsort(sizes[others], kind="stable")]
        ideal = np.append(0, sizes[taken]) + room  # The first stands for giving up none.
        above = np.searchsorted(sizes[others], ideal)
        nearby = others[np.clip([above - 1, above], 0, len(others) - 1)]
        misses = np.abs(sizes[nearby] - ideal)
        side, given_up = np.unravel_index(misses.argmin(), misses.shape)
        if misses[side, given_up] < room:
            is_taken[nearby[side, given_up]] = True
            is_taken[taken[given_up - 1 : given_up]] = False
    return np.flatnonzero(is_taken)


def partitions_of(sizes: Int64, count: int) -> Int64:
    """Give each bundle one of `count` partitions, a multiple of ten, so that they have equal tokens and keep the order.

    The tenths are balanced first: a long document may not fit into a partition, and still into a tenth.
    """
    tenths, each = _groups_of(sizes, TENTHS), count // TENTHS
    partitions = tenths * each
    for tenth in range(TENTHS):
        partitions[tenths == tenth] += _groups_of(sizes[tenths == tenth], each)
    return partitions


def _groups_of(sizes: Int64, count: int) -> Int64:
    """A large bundle goes to the group of its place if it fits, or else to the emptiest. The others fill the room."""
    quota = max(int(sizes.sum()), 1) / count
    groups: Int64 = ((sizes.cumsum() - sizes / 2) // quota).astype(np.int64)
    room, is_large = np.full(count, quota), sizes * _LARGE_SHARE > quota
    large = np.flatnonzero(is_large)
    for number in large[np.argsort(-sizes[large], kind="stable")].tolist():
        if room[groups[number]] < sizes[number] and room[groups[number]] < room.max():
            groups[number] = room.argmax()
        room[groups[number]] -= sizes[number]
    if len(small := sizes[~is_large]):
        ends = room.clip(0).cumsum()
        groups[~is_large] = np.searchsorted(ends[:-1], (small.cumsum() - small / 2) * (ends[-1] / small.sum()))
    return groups


def interleaved(lengths: Int64, datasets: Int64, *seed: Any) -> Int64:
    """Shuffle documents so that each dataset's tokens are spread evenly among the others'."""
    order = shuffled(len(lengths), *seed)
    order = order[np.argsort(datasets[order], kind="stable")]
    places = np.empty(len(order))
    for start, stop in pairwise(np.unique(offsets_of(np.bincount(datasets))).tolist()):
        own = lengths[order[start:stop]]
        places[start:stop] = (own.cumsum() - own / 2) / own.sum()
    return order[np.argsort(places, kind="stable")]
