"""`runner batch`: a step's rows as text, each with the files and lines that it came from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from formats import terminal
from formats.dataset import Dataset, Snapshot
from formats.shard import Shard
from runner.data.batch import assemble
from runner.data.loader import Steps
from runner.data.objectives import IGNORE
from runner.data.source import Source
from runner.plan import apply_mixture
from runner.pretrained import with_sentinels
from runner.run import Run
from schemas.errors import SettingsError


def trace(run: Run, step: int, as_ids: bool) -> Iterator[str]:
    """`step` counts from 1, as in `metrics.jsonl`."""
    state = run.existing_state()
    recipe, tokenizer = state.recipe, with_sentinels(run.tokenizer(state), state)
    if not 1 <= step <= recipe.steps:
        raise SettingsError(f"--step {step} is out of range. The run has steps 1 to {recipe.steps}.")
    sources = [Source(Snapshot.open(url), "train", recipe.rows, state.first_sentinel) for url in state.locations]
    datasets = {source: Dataset(source.snapshot, "train") for source in sources}
    steps = Steps(sources, recipe.batch_size, recipe.seed, recipe.shuffle_window, ())
    apply_mixture(steps, state)
    decode: Callable[[Any], str] = tokenizer.decode if tokenizer.files and not as_ids else _as_ids

    yield terminal.roles_legend()
    for number, pick in enumerate(steps.picks(step - 1, range(recipe.batch_size))):
        source, shard, row, _, _ = pick
        yield "\n" + terminal.styled(f"row {number}: {terminal.one_line(source.snapshot.layout.root)}", "heading")
        first = int(source.shards.table.documents[:shard].sum())
        for document in source.shards.read(shard, _documents, source.ranges(shard, row)):
            origin = datasets[source].origin(first + document)
            yield f"  document {first + document}: {terminal.one_line(origin.file)}, line {origin.line}"
        batch = assemble([pick], 1, recipe.rows.seq_len, source.pad)
        inputs, targets, segments, prefix = (
            own[0].numpy() for own in (batch.inputs, batch.targets, batch.segments, batch.prefix)
        )
        parts = (
            [segments > 0] if source.packing == "concat" else [segments == at for at in range(1, segments.max() + 1)]
        )
        for own in parts:  # A token takes loss where it is the target of the one before it.
            last = targets[own][-1:]
            tokens = np.concatenate([inputs[own], last[last != IGNORE]])
            yield terminal.roles_text(decode, tokens, [False, *(targets[own] != IGNORE)], [*prefix[own], False])


def _as_ids(ids: Any) -> str:
    return "".join(f" {token}" for token in ids)


def _documents(shard: Shard, ranges: list[tuple[int, int]]) -> list[int]:
    edges = (
        (shard.offsets.searchsorted(start, "right") - 1, shard.offsets.searchsorted(stop)) for start, stop in ranges
    )
    return [document for first, last in edges for document in range(first, last)]
