"""The result of `tokenmill build` as text."""

from formats.console.terminal import sections, table
from formats.text import one_line
from schemas.recipe import BuildResult, Comparison, TrialArm, Verdict
from schemas.units import plural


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
    rows = [("dataset", "bits per byte", "spread", "epochs", "by seed")]
    for name, arm in arms.items():
        spread, by_seed = (
            "" if arm.spread is None else f"{arm.spread:.4f}",
            " ".join(map("{:.4f}".format, arm.bits_per_byte)),
        )
        rows.append((name, f"{arm.mean:.4f}", spread, f"{arm.epochs:.2f}", by_seed))
    lines = [f"Each model saw about {verdict.tokens:,} tokens, and was judged on {verdict.judged_on}. Lower is better."]
    lines += map(_comparison, verdict.comparisons)
    lines += [
        f"{name} is smaller than that, so it was repeated for {arm.epochs:,.2f} epochs to fill the budget."
        for name, arm in arms.items()
        if round(arm.epochs or 0, 2) > 1
    ]
    lines += [f"The plot is {verdict.plot}."] if verdict.plot else []
    return "\n".join([table(rows, right=(1, 2, 3)), "", *(f"  {one_line(line)}" for line in lines)])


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
