"""`runner compare`: the settings in which runs differ, their losses, and their curves on one plot."""

from collections.abc import Sequence
from typing import Any

from formats import storage
from formats.dataset.manifest import parse_location
from formats.storage import urls
from formats.text import one_line
from runner.train.folder import Run, parse_run
from runner.train.record.lines import Line, stored_lines
from runner.train.record.plot import Curves, Points, comparison_plot
from schemas.errors import SettingsError
from schemas.run import RunState
from schemas.run_results import ComparedRun, CompareResult


def compare(locations: Sequence[str], output: str | None) -> CompareResult:
    """Compare runs as far as their metrics go, or for `RUN#STEP` up to that step."""
    if not locations:
        raise SettingsError("RUN is missing. Name the --output of each `runner train` to compare.")
    if output is not None and not output.lower().endswith(".svg"):
        raise SettingsError(f"--output {urls.normalize(output)} is to be a plot in SVG. Give a name that ends in .svg.")
    runs, curves, settings = [], [], []
    for location in locations:
        run, step = parse_run(location)
        state = run.existing_state()
        name = run.url if step is None else f"{run.url}#{step}"
        losses, points = _losses(run, state, name, state.recipe.steps if step is None else step)
        runs.append(losses)
        curves.append(points)
        settings.append(state.settings())
    same_validation = len({frozenset(run.validated_on.values()) for run in runs if run.validated_on}) <= 1
    for points in () if same_validation else curves:
        points.pop("val_loss", None)
    plot = None if output is None else urls.normalize(output)
    if plot:
        names = map(one_line, urls.short_names([run.url for run in runs]))
        storage.write(plot, comparison_plot(dict(zip(names, curves, strict=True))).encode())
    return CompareResult(runs=runs, settings=_differing(settings), plot=plot, same_validation=same_validation)


def _losses(run: Run, state: RunState, name: str, last_step: int) -> tuple[ComparedRun, Points]:
    curves = Curves()
    last: Line = {}
    validated: Line = {}
    for _, last in stored_lines(run, last_step):
        curves.add(last["step"], last)
        if "val_loss" in last:
            validated = last
    losses = ComparedRun(
        url=name,
        step=last.get("step", 0),
        loss=last.get("loss"),
        val_step=validated.get("step"),
        val_loss=validated.get("val_loss"),
        validation={scores["url"]: scores["loss"] for scores in validated.get("validation", ())},
        validated_on={scores["url"]: _text_of(scores, state) for scores in validated.get("validation", ())},
    )
    return losses, curves.points()


def _text_of(scores: Line, state: RunState) -> str:
    """Describe what a loss was measured on. A sample is of whole rows, so it depends on their length."""
    version = dict(map(parse_location, state.validation)).get(scores["url"])
    sample = f" in rows of {state.recipe.rows.seq_len:,}" if state.eval_tokens else ""
    return f"{scores.get('tokens', 0):,} targets{sample} of #{version[:8] if version else scores['url']}"


def _differing(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for of_run in settings for name in of_run)
    values = {name: [of_run.get(name) for of_run in settings] for name in names}
    return {name: of_runs for name, of_runs in values.items() if len(set(of_runs)) > 1}
