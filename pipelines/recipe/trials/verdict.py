"""Say whether two datasets' results differ by more than their seeds' noise, and draw them.

The test is Welch's although the seeds are paired. A seed gives other batches on each dataset, so pairs share little,
and a paired test of three would have two degrees of freedom.
"""

import html
import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from formats.text import one_line
from schemas.recipe import Comparison

FALSE_ALARMS = 0.05  # The chance that a trial of equally good datasets finds any difference.
_GRID = 20_000


def compare(results: Mapping[str, Sequence[float]], ids: Mapping[str, str]) -> list[Comparison]:
    """Compare each pair by Welch's t-test, with Bonferroni's correction for their number.

    Of two with the same id neither is better, however unlikely their seeds have fallen.
    """
    pairs, comparisons = list(combinations(results, 2)), []
    for first, second in pairs:
        difference = statistics.fmean(results[second]) - statistics.fmean(results[first])
        noise, is_same = _noise(results[first], results[second], FALSE_ALARMS / len(pairs)), ids[first] == ids[second]
        differs = noise is not None and abs(difference) > noise and not is_same
        better = (second if difference < 0 else first) if differs else None
        comparisons.append(
            Comparison(first=first, second=second, difference=difference, noise=noise, same_id=is_same, better=better)
        )
    return comparisons


def _noise(first: Sequence[float], second: Sequence[float], chance: float) -> float | None:
    """Give the difference of the means that seeds alone exceed with this chance. One seed cannot tell."""
    if min(len(first), len(second)) < 2:
        return None
    variances = [(statistics.variance(results) / len(results), len(results) - 1) for results in (first, second)]
    total = sum(variance for variance, _ in variances)
    if not total:
        return 0.0
    freedom = 1 / sum((variance / total) ** 2 / own for variance, own in variances)
    return t_quantile(1 - chance, freedom) * math.sqrt(total)


def t_quantile(share: float, freedom: float) -> float:
    """Give the t within which Student's distribution has this share. As an angle, its density is a power of cos."""
    angles = np.linspace(0, math.pi / 2, _GRID + 1)
    areas = np.append(0, (np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1)).cumsum())
    return math.sqrt(freedom) * math.tan(np.interp(share, areas / areas[-1], angles))


def plot(title: str, results: Mapping[str, Sequence[float]]) -> str:
    """Draw a row for each dataset: a dot for each seed, the mean, and a band of one standard deviation around it."""
    means = {name: statistics.fmean(own) for name, own in results.items()}
    spreads = {name: statistics.stdev(own) if len(own) > 1 else 0 for name, own in results.items()}
    ends = [
        end for name, own in results.items() for end in (*own, means[name] - spreads[name], means[name] + spreads[name])
    ]
    margin = (max(ends) - min(ends)) / 10 or 0.01
    low, high = min(ends) - margin, max(ends) + margin
    left, bottom = 24 + 8 * max(map(len, results)), 44 + 36 * len(results)

    def x(value: float) -> str:
        return f"{left + 480 * (value - low) / (high - low):.1f}"

    def text(at: object, y: int, words: str, style: str = "") -> str:
        return f'<text x="{at}" y="{y}" {style}>{html.escape(one_line(words))}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>', text(12, 24, title, 'font-weight="bold"')]
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= (high - low) / 6)
    for tick in np.arange(math.ceil(low / step), high / step) * step:
        parts.append(f'<path d="M{x(tick)} 40V{bottom}" stroke="#e4e4e4"/>')
        parts.append(text(x(tick), bottom + 16, f"{tick:.8g}", 'text-anchor="middle"'))
    for row, (name, own) in enumerate(results.items()):
        y, mean, spread = 60 + 36 * row, means[name], spreads[name]
        parts.append(text(left - 12, y + 4, name, 'text-anchor="end"'))
        parts.append(f'<path d="M{x(mean - spread)} {y}H{x(mean + spread)}" stroke="#c6d9ee" stroke-width="16"/>')
        parts.append(f'<path d="M{x(mean)} {y - 12}v24" stroke="#3572b0" stroke-width="2"/>')
        parts += [f'<circle cx="{x(result)}" cy="{y}" r="3"/>' for result in own]
        parts.append(text(left + 492, y + 4, f"{mean:.4f}" + f" \u00b1 {spread:.4f}" * (len(own) > 1)))
    legend = "Bits per byte; lower is better. Dots are seeds, and a band is one standard deviation."
    parts.append(text(left, bottom + 38, legend))
    size = f'viewBox="0 0 {left + 620} {bottom + 50}" font-family="sans-serif" font-size="13" fill="#333"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>\n'
