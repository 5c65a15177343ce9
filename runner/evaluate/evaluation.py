"""`runner eval` on one rank."""

import contextlib

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.storage import urls
from formats.tokenizer.tokenizer import check_compatible
from runner.data.objectives import OBJECTIVES
from runner.data.rows import RowSet
from runner.data.shards import cached
from runner.evaluate.documents import DocumentLosses
from runner.train import feed
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.stop_request import StopRequest
from runner.train.ranks.world import joined
from runner.train.scoring import score
from runner.train.vocabulary import check_covers
from schemas.errors import DatasetError, RunError
from schemas.reporter import Reporter
from schemas.run_results import EvalResult
from schemas.train import EvalConfig


def evaluate(config: EvalConfig, reporter: Reporter, request: StopRequest) -> EvalResult:
    """Measure a model's loss. It has nothing to save, so it leaves a signal to end it, and never heeds `request`."""
    with joined(config, reporter) as world, contextlib.ExitStack() as stack:
        snapshots, trained = list(map(Snapshot.open, config.data)), open_pretrained(config.model, world)
        check_compatible(tokenizers_of(snapshots) | {trained.name: trained.tokenizer}, world.reporter.warn)
        row_sets = [_rows_for(trained, snapshot, config, world.reporter) for snapshot in snapshots]
        breakdowns = {row_set: DocumentLosses(row_set) for row_set in row_sets if config.per_document}
        file = None
        if config.per_document and world.leads:  # Opened first, so that a bad location costs no evaluation.
            file = stack.enter_context(storage.writer(urls.normalize(config.per_document)))
        stack.enter_context(cached((), [rows.shards for rows in row_sets], 0, config.cache_dir, config.cache_size))
        model = trained.model().to(world.device).configure(world.bf16, world.compiled)
        most_rows = max(int(row_set.counts.sum()) for row_set in row_sets)
        micro_rows = feed.micro_batch_size(config.micro_batch_size, most_rows, row_sets[0].config.seq_len, world)
        result = score(model, row_sets, config.eval_tokens, micro_rows, world, breakdowns=breakdowns)
        for breakdown in breakdowns.values():
            breakdown.write(file, world)
        return result


def _rows_for(trained: Pretrained, snapshot: Snapshot, config: EvalConfig, reporter: Reporter) -> RowSet:
    """Make a split's rows as the model was trained on, apart from what the settings change."""
    root = snapshot.layout.root
    check_covers(trained.vocab_size, snapshot)
    if config.split == "val" and "val" not in snapshot.manifest.splits:
        raise DatasetError(f"{root} has no val split. Give --split train, or pack with --val-fraction.")
    given = {name: getattr(config, name) for name in ("seq_len", "objective", "packing", "document_mask", "overlong")}
    rows = msgspec.structs.replace(trained.rows, **{name: value for name, value in given.items() if value is not None})
    objective = OBJECTIVES[rows.objective]
    first_extra = trained.state.first_sentinel if trained.state else objective.first_extra_id_in(trained.tokenizer)
    row_set = RowSet(snapshot, config.split, rows, first_extra, lambda: trained.tokenizer)
    extra_ids = row_set.objective.extra_ids()
    if extra_ids and first_extra + extra_ids > trained.useful_ids(rows.objective, first_extra):
        raise RunError(
            f"{trained.name} lacks the sentinels for {rows.objective} rows of {rows.seq_len}. "
            "Use the objective and length of its run."
        )
    if row_set.overlong and row_set.overlong_rule != "split":
        reporter.warn(
            f"{row_set.overlong:,} examples of {root} are longer than a row: {row_set.overlong_rule}. "
            "Raise --seq-len to count them whole."
        )
    return row_set
