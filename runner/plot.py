"""The loss curve as SVG, drawn here so that a training image needs no plotting library."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 400, 56, 696, 36, 356
_SERIES = {"loss": ("training", "#3572b0"), "val_loss": ("validation", "#d9622b")}
_MOST_POINTS = 1000


def loss_plot(lines: Iterable[dict[str, Any]]) -> str:
    points: dict[str, list[tuple[int, float]]] = {key: [] for key in _SERIES}
    for line in lines:
        for key in points.keys() & line.keys():
            if math.isfinite(line[key]):
                points[key].append((line["step"], line[key]))
    # A long run is drawn as the means of equal stretches.
    curves = {
        key: np.array([part.mean(0) for part in np.array_split(np.array(own), min(len(own), _MOST_POINTS))])
        for key, own in points.items()
        if own
    }
    every = np.concatenate([*curves.values()] or [np.zeros((1, 2))])
    xs, ys = _ticks(0, max(every[:, 0].max(), 5)), _ticks(every[:, 1].min(), every[:, 1].max())

    def place(step: float, loss: float) -> tuple[float, float]:
        return float(np.interp(step, xs[[0, -1]], [_LEFT, _RIGHT])), float(
            np.interp(loss, ys[[0, -1]], [_BOTTOM, _TOP])
        )

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_RIGHT, _HEIGHT - 8, "step", "end")]
    parts += [_text(place(x, 0)[0], _BOTTOM + 18, f"{x:,.0f}", "middle") for x in xs]
    for y in ys:
        at = place(0, y)[1]
        parts += [f'<path d="M{_LEFT} {at:.1f}H{_RIGHT}" stroke="#ddd"/>', _text(_LEFT - 8, at + 4, f"{y:g}", "end")]
    for number, (key, curve) in enumerate(curves.items()):
        label, colour = _SERIES[key]
        path = "L".join("{:.1f} {:.1f}".format(*place(*point)) for point in [curve[0], *curve])
        parts.append(
            f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="{1.5 + number}" stroke-linecap="round"/>'
        )
        parts.append(_text(_LEFT + 130 * number, 22, f"{label} loss", "start", colour))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>\n'


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#444") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _ticks(low: float, high: float) -> Any:
    """Round values that span the range."""
    rough = max(high - low, 1e-3) / 6
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return np.arange(math.floor(low / gap), max(math.ceil(high / gap), math.floor(low / gap) + 1) + 1) * gap
