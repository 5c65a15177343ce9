"""`runner find`: the steps that trained on a text. It goes from the text's rows back through the order."""

import numpy as np

from formats.documents import Int64, spread
from formats.search import pattern_for, scan
from formats.tokenizer import Tokenizer
from runner.data.rows import RowSet
from runner.data.steps import Steps
from runner.train.data_plan import recorded_steps
from runner.train.folder import Run
from schemas.errors import SettingsError
from schemas.reporter import Progress, WarningKeeper
from schemas.run_results import StepsResult

# For each shard that has matches, the places of their first tokens and of their last.
Matches = dict[int, tuple[Int64, Int64]]


def find_steps(run: Run, last_step: int | None, text: str, reporter: WarningKeeper) -> StepsResult:
    """Find the steps up to `last_step`, or else up to the last checkpoint, whose rows had a token of a match."""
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
    for drawn in steps.drawn(dataset, shards, rows, last_step):
        columns = (drawn.steps + 1, shards[drawn.rows], rows[drawn.rows], drawn.positions)
        for step, shard, row, position in zip(*(column.tolist() for column in columns), strict=True):
            if found.get(step):
                continue
            seed = row_set.seed(steps.keys[dataset], position)
            inputs, targets, _ = row_set.shards.read(shard, row_set.traced_row, shard, row, seed)
            first, last = matches[shard]
            for is_target, places in enumerate((inputs, targets)):
                if (first.searchsorted(places, "right") > last.searchsorted(places)).any():
                    found[step] = bool(is_target)
