"""Loss curves as SVG, drawn here so that a training image needs no plotting library."""

import html
import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Points = dict[str, NDArray[np.float64]]  # For each series, rows of a step and a loss.

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 400, 56, 696, 36, 356
_SERIES = {"loss": ("training", "#3572b0"), "val_loss": ("validation", "#d9622b")}
_COLOURS = ("#3572b0", "#d9622b", "#2f8f5b", "#a347a3", "#b8931a", "#1a9aa8", "#c23b5a", "#555555")
_MOST_POINTS = 1000
_EARLY_SHARE = 0.2  # Of the steps.


class _Stroke(NamedTuple):
    points: NDArray[np.float64]
    colour: str
    width: float
    opacity: float = 1


class Curves:
    """A run's losses so far, in constant memory. Each point is the mean of some steps, and neighbours may merge."""

    def __init__(self) -> None:
        self._sums = {key: np.zeros((_MOST_POINTS, 3)) for key in _SERIES}  # Of steps, of values, and their count.
        self._counts, self._per_point = dict.fromkeys(_SERIES, 0), dict.fromkeys(_SERIES, 1)

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        for key, sums in self._sums.items():
            if key in values and math.isfinite(values[key]):
                if self._counts[key] == _MOST_POINTS * self._per_point[key]:
                    merged = sums[::2] + sums[1::2]
                    sums[:] = np.concatenate([merged, np.zeros_like(merged)])
                    self._per_point[key] *= 2
                sums[self._counts[key] // self._per_point[key]] += step, values[key], 1
                self._counts[key] += 1

    def points(self) -> Points:
        """Give a copy, which another thread may draw. Series without a point are left out."""
        used = {key: sums[sums[:, 2] > 0] for key, sums in self._sums.items()}
        return {key: sums[:, :2] / sums[:, 2:] for key, sums in used.items() if len(sums)}


def loss_plot(curves: Points) -> str:
    strokes, legend = [], []
    for number, (key, points) in enumerate(curves.items()):
        label, colour = _SERIES[key]
        strokes.append(_Stroke(points, colour, 1.5 + number))
        legend.append(_text(_LEFT + 130 * number, 22, f"{label} loss", "start", colour))
    return _drawn(strokes, legend)


def comparison_plot(runs: Mapping[str, Points]) -> str:
    """Draw each run in a colour, with its validation loss over its training loss, and the first run on top."""
    training, validation = [], []
    legend = [_text(_LEFT, 22, "training loss (pale) and validation loss", "start")]
    for number, ((name, curves), colour) in enumerate(zip(runs.items(), cycle(_COLOURS))):
        if "loss" in curves:
            training.append(_Stroke(curves["loss"], colour, 1, opacity=0.45))
        if "val_loss" in curves:
            validation.append(_Stroke(curves["val_loss"], colour, 2.5))
        legend.append(_text(_RIGHT - 8, _TOP + 18 * (number + 1), name, "end", colour))
    return _drawn(_without_early_losses([*reversed(training), *reversed(validation)]), legend)


def _without_early_losses(strokes: list[_Stroke]) -> list[_Stroke]:
    """Leave out the losses above all that come after the first steps, which would flatten the differences."""
    if not strokes:
        return []
    every = np.concatenate([stroke.points for stroke in strokes])
    shortest = min(stroke.points[-1, 0] for stroke in strokes)
    highest = every[every[:, 0] >= _EARLY_SHARE * shortest, 1].max()
    return [stroke._replace(points=stroke.points[stroke.points[:, 1] <= highest]) for stroke in strokes]


def _drawn(strokes: list[_Stroke], legend: list[str]) -> str:
    every = np.concatenate([stroke.points for stroke in strokes] or [np.zeros((1, 2))])
    xs, ys = _ticks(0, max(every[:, 0].max(), 5)), _ticks(every[:, 1].min(), every[:, 1].max())

    def place(step: float, loss: float) -> tuple[float, float]:
        across = np.interp(step, xs[[0, -1]], [_LEFT, _RIGHT])
        down = np.interp(loss, ys[[0, -1]], [_BOTTOM, _TOP])
        return float(across), float(down)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_RIGHT, _HEIGHT - 8, "step", "end")]
    parts += [_text(place(x, 0)[0], _BOTTOM + 18, f"{x:,.0f}", "middle") for x in xs]
    for y in ys:
        level = place(0, y)[1]
        parts += [
            f'<path d="M{_LEFT} {level:.1f}H{_RIGHT}" stroke="#ddd"/>',
            _text(_LEFT - 8, level + 4, f"{y:g}", "end"),
        ]
    for points, colour, width, opacity in strokes:
        path = "L".join("{:.1f} {:.1f}".format(*place(*point)) for point in [points[0], *points])
        style = f'stroke="{colour}" stroke-width="{width}" stroke-opacity="{opacity}" stroke-linecap="round"'
        parts.append(f'<path d="M{path}" fill="none" {style}/>')
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts + legend)}</svg>\n'


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#444") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{html.escape(text)}</text>'


def _ticks(low: float, high: float) -> Any:
    """Choose round values that span the range."""
    rough = max(high - low, 1e-3) / 6
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return np.arange(math.floor(low / gap), max(math.ceil(high / gap), math.floor(low / gap) + 1) + 1) * gap
