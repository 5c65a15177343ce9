"""The settings that name steps of a run: `--stage STEP:W,W` and `--skip-steps A-B`. In them, steps count from 1."""

import math
from collections.abc import Sequence
from itertools import pairwise

from schemas.errors import SettingsError
from schemas.manifest import Count
from schemas.stored import Frozen
from schemas.units import parse_count


class Weighting(Frozen, frozen=True, kw_only=True):
    """The mixture's weights once `step` steps are done. None of them means by size.

    Where a fork has added datasets since, `datasets` counts those that there were.
    """

    step: Count
    weights: tuple[float, ...]
    datasets: int | None = None

    def __str__(self) -> str:
        return f"{self.step + 1}:{','.join(f'{weight:g}' for weight in self.weights) or 'by size'}"

    def as_flag(self) -> str:
        """Spell it so that `--stage` reads these very weights."""
        return f"{self.step + 1}:{','.join(map(repr, self.weights))}"

    def mixes_like(self, other: "Weighting") -> bool:
        return (self.step, shares(self.weights)) == (other.step, shares(other.weights))


class Skip(Frozen, frozen=True, kw_only=True):
    """The run passes over the data that steps `first` to `last` would have, so `first` has what follows that."""

    first: Count
    last: Count

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    def overlaps(self, other: "Skip") -> bool:
        return self.first <= other.last and other.first <= self.last


def shares(weights: Sequence[float]) -> list[float] | str:
    """Give weights in a form that compares, and shows, what they mean."""
    return [round(weight / (sum(weights) or 1), 9) for weight in weights] or "by size"


def check_weights(weights: Sequence[float], datasets: int, setting: str) -> None:
    in_range = all(0 <= weight < math.inf for weight in weights)
    if len(weights) != datasets or not in_range or not any(weights):
        raise SettingsError(
            f"{setting} cannot be {list(weights)} for {datasets} datasets. "
            "Give one for each, none negative and not all 0."
        )


def parse_stages(texts: Sequence[str]) -> tuple[Weighting, ...]:
    stages = sorted(map(_parse_stage, texts), key=lambda stage: stage.step)
    for stage, following in pairwise(stages):
        if stage.step == following.step:
            raise SettingsError(f"--stage names step {stage.step + 1:,} twice. Keep one.")
    return tuple(stages)


def parse_skips(texts: Sequence[str]) -> tuple[Skip, ...]:
    skips = sorted(set(map(_parse_skip, texts)), key=lambda skip: skip.first)
    for skip, following in pairwise(skips):
        if skip.overlaps(following):
            raise SettingsError(f"--skip-steps {skip} and {following} overlap. Give one range for both.")
    return tuple(skips)


def _parse_stage(text: str) -> Weighting:
    step, _, weights = text.partition(":")
    try:
        return Weighting(step=_parse_step(step) - 1, weights=tuple(map(float, weights.split(","))))
    except ValueError:
        raise SettingsError(
            f"--stage cannot be {text!r}. Give a step from 1 and a weight for each dataset, as in 900:1,3."
        ) from None


def _parse_skip(text: str) -> Skip:
    first, dash, last = text.partition("-")
    try:
        skip = Skip(first=_parse_step(first), last=_parse_step(last if dash else first))
    except ValueError:
        skip = None
    if skip is None or skip.first > skip.last:
        raise SettingsError(f"--skip-steps cannot be {text!r}. Give the first and the last step from 1, as in 500-520.")
    return skip


def _parse_step(text: str) -> int:
    step = parse_count(text)
    if not 1 <= step <= 10**12:
        raise ValueError("no run has this step")
    return step
