"""Inspect runs: a step's text (`runner batch`), a text's steps (`find`), how runs differ (`compare`)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from formats import storage
from formats.dataset import Dataset
from formats.dataset.manifest import parse_location
from formats.documents import Int64, spread
from formats.search import pattern_for, scan
from formats.shard.reader import Shard
from formats.storage import urls
from formats.text import one_line, passages
from formats.tokenizer import Tokenizer
from runner.data.batch import Batch, Pick, assemble
from runner.data.objectives import IGNORE, with_extra_tokens
from runner.data.rows import RowSet
from runner.data.steps import Steps
from runner.train.folder import Run, parse_run
from runner.train.record.metrics import stored_lines
from runner.train.record.plot import Curves, Points, comparison_plot
from runner.train.record.trackers import Line
from runner.train.schedule import recorded_steps
from schemas.errors import SettingsError
from schemas.reporter import Progress, WarningKeeper
from schemas.results import Passage
from schemas.run import RunState
from schemas.run_results import BatchResult, ComparedRun, CompareResult, StepsResult, TracedDocument, TracedRow

Decode = Callable[[Any], str]
# For each shard that has matches, the places of their first tokens and of their last.
Matches = dict[int, tuple[Int64, Int64]]


def trace(location: str, step: int, as_ids: bool) -> BatchResult:
    """Trace a step, which counts from 1 as in `metrics.jsonl`."""
    run, _ = parse_run(location)
    state = run.existing_state()
    recipe, stored_tokenizer = state.recipe, run.tokenizer(state)
    tokenizer = with_extra_tokens(stored_tokenizer, state)
    if not 1 <= step <= recipe.steps:
        raise SettingsError(f"--step {step} is out of range. The run has steps 1 to {recipe.steps}.")
    steps = recorded_steps(state, stored_tokenizer)
    datasets = {row_set: Dataset(row_set.snapshot, "train") for row_set in steps.row_sets}
    decode: Decode = tokenizer.decode if tokenizer.files and not as_ids else _as_ids
    rows = []
    for pick in steps.picks(step - 1, range(recipe.batch_size)):
        row_set = pick[0]
        documents = _origins(pick, datasets[row_set])
        rows.append(TracedRow(url=row_set.snapshot.layout.root, documents=documents, texts=_texts(pick, decode)))
    return BatchResult(step=step, rows=rows)


def _origins(pick: Pick, data: Dataset) -> list[TracedDocument]:
    row_set, index, row, _, _ = pick

    def documents_in(shard: Shard) -> list[int]:
        numbers: list[int] = []
        for start, stop in row_set.ranges(shard, index, row):
            numbers += range(shard.offsets.searchsorted(start, "right") - 1, shard.offsets.searchsorted(stop))
        return numbers

    before_shard = int(row_set.shards.table.documents[:index].sum())
    documents = [before_shard + number for number in row_set.shards.read(index, documents_in)]
    return [TracedDocument(document=number, **data.origin(number)._asdict()) for number in documents]


def _texts(pick: Pick, decode: Decode) -> list[list[Passage]]:
    row_set = pick[0]
    batch: Batch[np.ndarray] = Batch(*assemble([pick], 1, row_set.config.seq_len, row_set.pad), "numpy")
    inputs, targets, segments, prefix = (
        field[0] for field in (batch.inputs, batch.targets, batch.segments, batch.prefix)
    )
    if row_set.packing == "concat":
        parts = [segments > 0]
    else:
        parts = [segments == number for number in range(1, segments.max() + 1)]
    texts = []
    for part in parts:  # A token takes loss where it is the target of the one before it.
        last = targets[part][-1:]
        tokens = np.concatenate([inputs[part], last[last != IGNORE]])
        texts.append(passages(decode, tokens, [False, *(targets[part] != IGNORE)], [*prefix[part], False]))
    return texts


def _as_ids(ids: Any) -> str:
    return "".join(f" {token}" for token in ids)


def find_steps(location: str, text: str, reporter: WarningKeeper) -> StepsResult:
    """Find the steps whose rows had a token of a match, up to `RUN#STEP` or else to the last checkpoint."""
    run, last_step = parse_run(location)
    state = run.existing_state()
    if last_step is None:
        last_step = state.saved_step
    if last_step > state.saved_step:
        raise SettingsError(f"{run.url} is saved up to step {state.saved_step:,}. Name no later one.")
    tokenizer = run.tokenizer(state)
    steps = recorded_steps(state, tokenizer)
    progress = Progress(reporter, "Searching", sum(int(rows.shards.table.size.sum()) for rows in steps.row_sets))
    found: dict[int, bool] = {}
    count = 0
    for dataset, row_set in enumerate(steps.row_sets):
        matches, shards, rows = _search(row_set, text, tokenizer, progress, reporter)
        count += sum(len(first) for first, _ in matches.values())
        if len(rows):
            _add_steps(found, steps, dataset, matches, shards, rows, last_step)
    as_target = sorted(step for step in found if found[step])
    return StepsResult(
        steps=sorted(found), target_steps=as_target, count=count, last_step=last_step, warnings=reporter.warnings
    )


def _search(
    row_set: RowSet, text: str, of_run: Tokenizer, progress: Progress, reporter: WarningKeeper
) -> tuple[Matches, Int64, Int64]:
    """Find a dataset's matches, and the shard and the number of each row that has a token of one."""
    snapshot = row_set.snapshot
    tokenizer = snapshot.tokenizer if snapshot.tokenizer.files else of_run
    pattern = pattern_for(text, tokenizer, snapshot.layout.root, reporter.warn)
    matches: Matches = {}
    rows = [np.empty(0, np.int64)]
    for number, shard, first, last in scan(snapshot, row_set.split, pattern, progress.advance):
        owners, within = spread(last - first + 1)
        matches[number] = first, last
        rows.append(row_set.rows_with(shard, number, first[owners] + within))
    shards = np.repeat(np.array(list(matches), np.int64), list(map(len, rows[1:])))
    return matches, shards, np.concatenate(rows)


def _add_steps(
    found: dict[int, bool], steps: Steps, dataset: int, matches: Matches, shards: Int64, rows: Int64, last_step: int
) -> None:
    """Add each step that takes a token of a match in one of these rows, and whether that is a target."""
    row_set = steps.row_sets[dataset]
    for taken in steps.occurrences(dataset, shards, rows, last_step):
        columns = (taken.steps + 1, shards[taken.rows], rows[taken.rows], taken.positions)
        for step, shard, row, position in zip(*(column.tolist() for column in columns), strict=True):
            if found.get(step):
                continue
            seed = row_set.seed(steps.keys[dataset], position)
            inputs, targets, _ = row_set.shards.read(shard, row_set.traced_row, shard, row, seed)
            first, last = matches[shard]
            for is_target, places in enumerate((inputs, targets)):
                if (first.searchsorted(places, "right") > last.searchsorted(places)).any():
                    found[step] = bool(is_target)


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
