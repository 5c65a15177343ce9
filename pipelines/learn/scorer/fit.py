"""Fit the linear model by dual coordinate descent, as LIBLINEAR does, which needs no learning rate.

Two sides take the squared hinge loss, and a column's ranks the squared error. A feature's weight is freer the more its
rates on the two sides differ, by the log-count ratio of Wang and Manning (2012).
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64
from pipelines.curate.compiled import kernel
from pipelines.curate.scoring.linear import Floats, Slots
from pipelines.learn.scorer.examples import Examples, Pairs
from schemas.reporter import Progress

COSTS = (0.125, 0.5, 2.0, 8.0)  # Of an error, against the size of the weights. Each starts from the last one's result.
EPOCHS = 2  # For each cost.
_BIAS = 0.3  # The value of the feature that every example has.

Table = NDArray[np.float32]  # A row for each feature: its weight, and how free that is.


class Fit:
    """A model of the `targets` of some examples, which are from -1 to 1. It reads them once to count their features.

    `rates` has the share of the examples with each feature, among those with a target up to 0 and among those above.
    """

    def __init__(
        self, examples: Examples, numbers: Int64, targets: Floats, has_sides: bool, progress: Progress
    ) -> None:
        self._examples, self._numbers, self._targets, self._progress = examples, numbers, targets, progress
        self._has_sides, self._times = has_sides, np.zeros(examples.features, np.uint32)
        counts, squares = np.zeros((examples.features, 2), np.int32), np.zeros(examples.features)
        for pairs in self._batches(numbers):
            _count(*pairs, targets, self._times, counts, squares)
        sides = np.maximum(np.bincount(targets[numbers] > 0, minlength=2), 1)
        self.rates = counts / sides
        self._importance = (len(numbers) / 2 / sides if has_sides else np.ones(2))[(targets > 0).astype(int)]
        # Two made-up examples pull the ratio of a rare feature toward 1.
        smoothed = counts / ((counts.sum(axis=0) + 1) / (counts.sum() + 2)) + 2
        freedom = np.log(smoothed[:, 1] / smoothed[:, 0]) ** 2 + 0.25
        self._table: Table = np.zeros((examples.features, 2), np.float32)
        self._table[:, 1] = freedom * len(numbers) / max((freedom * squares).sum(), 1)  # The mean square is then 1.
        self._duals, self.bias = np.zeros(len(examples)), 0.0

    @property
    def weights(self) -> NDArray[np.float32]:
        return self._table[:, 0]

    def train(self, cost: float, chance: np.random.Generator) -> None:
        state = self._targets, cost * self._importance, self._has_sides, self._duals, self._times, self._table
        for _ in range(EPOCHS):
            for numbers, offsets, features in self._batches(chance.permutation(self._numbers)):
                self.bias = _descend(numbers, offsets, features, *state, self.bias)

    def predict(self, numbers: Int64) -> Floats:
        sums = [_sums(pairs.offsets, pairs.features, self._table) for pairs in self._batches(numbers)]
        return np.concatenate(sums) + self.bias

    def _batches(self, numbers: Int64) -> Iterator[Pairs]:
        for pairs in self._examples.batches(numbers):
            yield pairs
            self._progress.advance(pairs.features.nbytes)


@kernel
def _count(
    numbers: Int64,
    offsets: Int64,
    all_features: Slots,
    targets: Floats,
    times: Slots,
    counts: NDArray[np.int32],
    squares: Floats,
) -> None:
    """Count the examples of each side that have a feature, and add up the squares of its values. `times` stays 0."""
    for place, number in enumerate(numbers):
        features, side = all_features[offsets[place] : offsets[place + 1]], int(targets[number] > 0)
        square = 2 / max(len(features), 2)
        for feature in features:
            counts[feature, side] += times[feature] == 0
            squares[feature] += (2 * times[feature] + 1) * square
            times[feature] += 1
        for feature in features:
            times[feature] = 0


@kernel
def _descend(
    numbers: Int64,
    offsets: Int64,
    all_features: Slots,
    targets: Floats,
    costs: Floats,
    has_sides: bool,
    duals: Floats,
    times: Slots,
    table: Table,
    bias: float,
) -> float:
    """Give each example's dual variable its best value in turn. Return the new bias."""
    for place, number in enumerate(numbers):
        features, target = all_features[offsets[place] : offsets[place + 1]], targets[number]
        value, total, square = 1 / np.sqrt(max(len(features) // 2, 1)), 0.0, 0.0
        for feature in features:
            total += table[feature, 0]
        error = target - (total * value + bias) - duals[number] / costs[number]
        if has_sides and duals[number] == 0 and error * target <= 0:
            continue
        for pair in range(0, len(features), 2):  # Only a token can come several times.
            slot, token = features[pair], features[pair + 1]
            square += table[slot, 1] + table[token, 1] * (2 * times[token] + 1)
            times[token] += 1
        step = error / (square * value * value + _BIAS * _BIAS + 1 / costs[number])
        if has_sides and (duals[number] + step) * target < 0:
            step = -duals[number]
        duals[number] += step
        bias += step * _BIAS * _BIAS
        change = np.float32(step * value)
        for pair in range(0, len(features), 2):
            slot, token = features[pair], features[pair + 1]
            table[slot, 0] += change * table[slot, 1]
            table[token, 0] += change * table[token, 1]
            times[token] = 0
    return bias


@kernel
def _sums(offsets: Int64, features: Slots, table: Table) -> Floats:
    sums = np.zeros(len(offsets) - 1)
    for place in range(len(sums)):
        for feature in features[offsets[place] : offsets[place + 1]]:
            sums[place] += table[feature, 0]
        sums[place] /= np.sqrt(max((offsets[place + 1] - offsets[place]) // 2, 1))
    return sums
