"""From a step to its text (`runner batch`), and from a text back through the order to its steps (`runner find`)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from formats.dataset import Dataset
from formats.documents import Int64, spread
from formats.search import pattern_for, scan
from formats.shard.reader import Shard
from formats.text import passages
from formats.tokenizer import Tokenizer
from runner.data.assembly import Pick, assemble
from runner.data.batch import Batch
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet
from runner.data.steps import Steps
from runner.train.data_plan import recorded_steps
from runner.train.folder import Run
from runner.train.vocabulary import with_extra_tokens
from schemas.errors import SettingsError
from schemas.reporter import Progress, WarningKeeper
from schemas.results import Passage
from schemas.run_results import BatchResult, StepsResult, TracedDocument, TracedRow

Decode = Callable[[Any], str]
# For each shard that has matches, the places of their first tokens and of their last.
Matches = dict[int, tuple[Int64, Int64]]


def trace(run: Run, step: int, as_ids: bool) -> BatchResult:
    """Trace a step, which counts from 1 as in `metrics.jsonl`."""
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
    row_set, shard, row, _, _ = pick
    before_shard = int(row_set.shards.table.documents[:shard].sum())
    traced = []
    for in_shard in row_set.shards.read(shard, _documents_in, row_set, shard, row):
        file, line = data.origin(before_shard + in_shard)
        traced.append(TracedDocument(document=before_shard + in_shard, file=file, line=line))
    return traced


def _documents_in(shard: Shard, row_set: RowSet, index: int, row: int) -> list[int]:
    documents: list[int] = []
    for start, stop in row_set.ranges(shard, index, row):
        documents += range(shard.offsets.searchsorted(start, "right") - 1, shard.offsets.searchsorted(stop))
    return documents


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
