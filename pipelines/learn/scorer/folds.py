"""Deal the examples into folds, so that a document and its near copies always share one."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64
from pipelines.curate.compiled import ODD, Hashes, first_equals, helper, kernel
from pipelines.learn.scorer.examples import Examples

FOLDS = 5
# Below the 0.75 of `--dedup near`. Bands of 6 values bring 99% of the pairs at that likeness together.
_LIKENESS, _BAND = 0.7, 6


class Folds(NamedTuple):
    """The `distinct` examples have no earlier one with the same tokens and value. Of near copies, one is `judged`."""

    of_example: Int64
    distinct: Int64
    judged: Int64


def deal(examples: Examples, has_sides: bool, chance: np.random.Generator) -> Folds:
    """Each fold gets its share of each value. With sides, copies that are both good and bad are judged on both."""
    groups, values = _groups(examples.hashes, examples.minhashes), examples.values
    names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.lexsort((chance.random(len(names)), np.bincount(members, values) / sizes))
    of_group = np.empty(len(names), np.int64)
    # Each run of five groups is dealt in an order of its own, so that no fold has the lower values throughout.
    rounds = np.tile(np.arange(FOLDS), (-(-len(names) // FOLDS), 1))
    of_group[order] = chance.permuted(rounds, axis=1).ravel()[: len(names)]
    distinct = _firsts(first_equals(examples.hashes), values)
    return Folds(of_group[members], distinct, _firsts(groups, values) if has_sides else names)


def _firsts(groups: NDArray[np.integer], values: NDArray[np.float64]) -> Int64:
    """Give the first example of each group that has each value."""
    _, codes = np.unique(values, return_inverse=True)
    return np.sort(np.unique(groups.astype(np.int64) * len(values) + codes, return_index=True)[1])


@kernel
def _groups(hashes: Hashes, minhashes: NDArray[np.uint8]) -> Int64:
    """Give, for each example, the first one that a chain of copies links it to."""
    links = first_equals(hashes).astype(np.int64)
    signed = np.flatnonzero(np.array([row.any() for row in minhashes]))  # A text of a few words has no MinHash.
    keys, latest = np.empty(len(signed), np.uint64), np.empty(len(signed), np.int64)
    for start in range(0, minhashes.shape[1] - _BAND + 1, _BAND):
        for place, example in enumerate(signed):
            key = np.uint64(0)
            for value in minhashes[example, start : start + _BAND]:
                key = key * ODD + value
            keys[place] = key
        for place, first in enumerate(first_equals(keys)):
            if first != place:
                _link_if_alike(links, minhashes, signed[place], signed[first])
                _link_if_alike(links, minhashes, signed[place], latest[first])
            latest[first] = signed[place]
    for number in range(len(links)):
        links[number] = _first_of(links, number)
    return links


@helper
def _first_of(links: Int64, example: int) -> int:
    while links[example] != example:
        links[example] = links[links[example]]
        example = links[example]
    return example


@helper
def _link_if_alike(links: Int64, minhashes: NDArray[np.uint8], one: int, other: int) -> None:
    first, second, agreeing = _first_of(links, one), _first_of(links, other), 0
    if first != second:
        for place in range(minhashes.shape[1]):
            agreeing += minhashes[one, place] == minhashes[other, place]
        if agreeing >= _LIKENESS * minhashes.shape[1]:
            links[max(first, second)] = min(first, second)
