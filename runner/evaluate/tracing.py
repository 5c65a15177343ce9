"""`runner batch`: a step's rows as text, each with the files and lines that it came from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from formats.dataset import Dataset
from formats.shard.reader import Shard
from formats.text import passages
from runner.data import Batch
from runner.data.assembly import Pick, assemble
from runner.data.objectives import IGNORE
from runner.data.rows import RowSet
from runner.train.data_plan import recorded_steps
from runner.train.folder import Run
from runner.train.vocabulary import with_extra_tokens
from schemas.errors import SettingsError
from schemas.results import Passage
from schemas.run_results import BatchResult, TracedDocument, TracedRow

Decode = Callable[[Any], str]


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
