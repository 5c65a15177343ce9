"""The result of `tokenmill build` as text."""

from formats.console.terminal import sections, table
from formats.text import one_line
from schemas.recipe import BuildResult, Comparison, TrialArm, Verdict
from schemas.units import plural

_UNEQUAL = 1.05


def built(result: BuildResult) -> str:
    verb = "would be built" if result.dry_run else "built"
    rows = [
        (name, (each.id or "")[:8], each.url, f"{verb}: {each.reason}" if each.built else each.reason)
        for name, each in result.datasets.items()
    ]
    bodies = {"Datasets": table(rows)} if rows else {}
    for name, verdict in result.verdicts.items():
        if result.dry_run and verdict.trained:
            bodies[f"Trial {name}"] = f"  {plural(verdict.trained, 'model')} would be trained and scored."
        else:
            bodies[f"Trial {name}"] = _trial(result.trials[name], verdict)
    return sections(bodies)


def _trial(arms: dict[str, TrialArm], verdict: Verdict) -> str:
    rows = [("dataset", "bits per byte", "spread", "tokens", "epochs", "by seed")]
    lines = [f"Judged on {verdict.judged_on}. Lower is better.", *map(_comparison, verdict.comparisons)]
    for name, arm in arms.items():
        spread = "" if arm.spread is None else f"{arm.spread:.4f}"
        by_seed = " ".join(f"{bits:.4f}" for bits in arm.bits_per_byte)
        rows.append((name, f"{arm.mean:.4f}", spread, f"{arm.tokens:,}", f"{arm.epochs:.2f}", by_seed))
        epochs, repeats = arm.epochs or 0, arm.repeats or 1
        if round(epochs, 2) > 1:
            lines.append(f"{name} is too small for the budget, so it was repeated for {epochs:,.2f} epochs to fill it.")
        if repeats > 1 and round(epochs * repeats, 2) > 1:
            lines.append(
                f"{name} is a mixture with repeats: a part of it was repeated for {epochs * repeats:,.2f} epochs."
            )
    tokens = [arm.tokens or 0 for arm in arms.values()]
    if max(tokens) > _UNEQUAL * min(tokens):
        lines.append(
            "The rows had unequal padding, so the datasets got unequal tokens. `tokens` in place of `steps` evens them."
        )
    lines += [f"The plot is {verdict.plot}."] if verdict.plot else []
    return "\n".join([table(rows, right=(1, 2, 3, 4)), "", *(f"  {one_line(line)}" for line in lines)])


def _comparison(each: Comparison) -> str:
    size, pair = f"{abs(each.difference):.4f}", f"{each.first} and {each.second}"
    if each.same_id:
        return f"No difference between {pair}, which are one dataset: seeds alone have put them {size} apart."
    if each.noise is None:
        return f"{pair} are {size} apart, but one seed cannot tell that from noise. Give `seeds: 3` or more."
    if each.better is None:
        return f"No difference between {pair}: {size} is within the seeds' noise of {each.noise:.4f}."
    worse = each.first if each.better == each.second else each.second
    return f"{each.better} is better than {worse} by {size}, which is beyond the seeds' noise of {each.noise:.4f}."
