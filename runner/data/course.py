"""Which global positions each step takes. Steps count from 0.

Positions are cut into draws of a batch each, of which an epoch's last may be short. A step takes the next draw, after
those that a skip passes over. Where datasets join, an epoch of the new size starts.
"""

from typing import NamedTuple

import numpy as np

from formats.documents import Int64

SKIPPED = -1


class _Era(NamedTuple):
    """From `first_draw` on, epochs have this size."""

    first_draw: int
    first_position: int
    epoch_rows: int
    epoch_draws: int


class Course:
    def __init__(self, batch_size: int, epoch_rows: int) -> None:
        self._batch_size = batch_size
        self._eras = [self._new_era(0, 0, epoch_rows)]
        self._skips: list[range] = []

    @property
    def epoch_steps(self) -> int:
        return self._eras[-1].epoch_draws

    def skip(self, steps: range) -> None:
        """Pass over what these steps would take. Skips come in order, and before any `resize`."""
        self._skips.append(steps)

    def resize(self, step: int, epoch_rows: int) -> None:
        """Start an epoch of another size once `step` steps are done, unless epochs have that size by then."""
        draw = self._draws_before(step)
        if self._era_of(draw).epoch_rows != epoch_rows:
            earlier = [era for era in self._eras if era.first_draw < draw]
            self._eras = [*earlier, self._new_era(draw, self._position(draw), epoch_rows)]

    def positions(self, step: int) -> range:
        draw = self._draws_before(step + 1) - 1
        return range(self._position(draw), self._position(draw + 1))

    def reached(self, steps: int) -> int:
        """Give the position after the first `steps` steps."""
        return self._position(self._draws_before(steps))

    def skipped(self, steps: int) -> list[range]:
        """List the positions that the first `steps` steps pass over."""
        starts = [skip.start for skip in self._skips if skip.start < steps]
        return [range(self.reached(step), self.positions(step).start) for step in starts]

    def ends_epoch(self, steps: int) -> bool:
        """Tell whether the last of the first `steps` steps takes an epoch's last draw."""
        draws = self._draws_before(steps)
        era = self._era_of(max(draws - 1, 0))
        return (draws - era.first_draw) % era.epoch_draws == 0

    def steps_of(self, positions: Int64) -> Int64:
        """Find the step that takes each position, or `SKIPPED`."""
        steps = np.empty_like(positions)
        for era in self._eras:
            from_here = positions >= era.first_position
            epochs, within = np.divmod(positions[from_here] - era.first_position, era.epoch_rows)
            steps[from_here] = era.first_draw + epochs * era.epoch_draws + within // self._batch_size
        for skip in self._skips:
            steps[(skip.start <= steps) & (steps < skip.stop)] = SKIPPED
            steps[steps >= skip.stop] -= len(skip)
        return steps

    def _draws_before(self, steps: int) -> int:
        draws = steps
        for skip in self._skips:
            if skip.start < steps:
                draws += len(skip)
        return draws

    def _position(self, draw: int) -> int:
        era = self._era_of(draw)
        epoch, within = divmod(draw - era.first_draw, era.epoch_draws)
        return era.first_position + epoch * era.epoch_rows + within * self._batch_size

    def _era_of(self, draw: int) -> _Era:
        for era in self._eras[:0:-1]:
            if era.first_draw <= draw:
                return era
        return self._eras[0]

    def _new_era(self, first_draw: int, first_position: int, epoch_rows: int) -> _Era:
        return _Era(first_draw, first_position, epoch_rows, -(-epoch_rows // self._batch_size))
