"""`runner train` on one rank: plan the run, build its model, optimizer and logs, and start the loop."""

import importlib
import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch

from formats import storage
from runner.data.batch import Batch, assemble
from runner.data.shards import attach_cache
from runner.data.steps import rank_share
from runner.models.model import CPU, MicroBatch, Model, build_model, seeded
from runner.train.checkpoints import Checkpoints, RunWriter
from runner.train.folder import Run, check_not_a_checkpoint, locked
from runner.train.loop import Loop, StepLog
from runner.train.plan import Plan, make_plan, summarize
from runner.train.prefetch import micro_batch_size, micro_batches
from runner.train.ranks.launch import StopRequest, is_under_torchrun
from runner.train.ranks.world import Stop, World, joined, local_world, warn_of_short_grace
from runner.train.record.metrics import Metrics
from runner.train.record.trackers import Trackers, WeightsAndBiases
from runner.train.step import Trainer
from schemas.errors import RunError, require_extra
from schemas.reporter import Reporter
from schemas.run import RunState
from schemas.run_results import TrainResult
from schemas.train import TrainConfig, TrainRequest

_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def train(config: TrainRequest, reporter: Reporter, request: StopRequest) -> TrainResult:
    for tracker in ("tensorboard", "wandb"):
        if getattr(config, tracker) and not config.dry_run:
            require_extra(tracker, f"--{tracker}", tracker)
    _import_compiler()
    with ExitStack() as stack:
        stack.enter_context(storage.attended(reporter.note, is_stopping=lambda: request.is_made))
        if config.dry_run and not is_under_torchrun():
            world = replace(local_world(config, 0, config.nproc, dry_run=True), reporter=reporter)
        else:
            world = stack.enter_context(joined(config, reporter))
        check_not_a_checkpoint(config.output)
        run, writer = Run(config.output), None
        if not config.dry_run:
            if world.is_main:
                stack.enter_context(locked(run))
                writer = RunWriter(run)
            world.wait()  # No rank reads the run before rank 0 is its writer.
        plan = make_plan(config, run, world)
        shuffled = [row_set.shards for row_set in plan.steps.row_sets]
        in_turn = [row_set.shards for row_set in plan.validation]
        if cache := attach_cache(shuffled, in_turn, config.shuffle_window, config.cache_dir, config.cache_size):
            stack.callback(cache.close)
        return _run_plan(config, plan, writer, request, world, stack)


def _run_plan(
    config: TrainConfig, plan: Plan, writer: RunWriter | None, request: StopRequest, world: World, stack: ExitStack
) -> TrainResult:
    run, recipe, seq_len = plan.run, plan.state.recipe, plan.state.recipe.rows.seq_len
    model = _build_model(plan.state, config.dry_run, world)
    most_rows = len(rank_share(recipe.batch_size, 0, world.size))
    micro_rows = micro_batch_size(config.micro_batch_size, most_rows, seq_len, world)
    summary = summarize(plan, config, model, micro_rows, world)
    world.reporter.plan(summary)
    if config.dry_run:
        return TrainResult(url=run.url, step=plan.state.saved_step, steps=recipe.steps, plan=summary)

    warn_of_short_grace(world)
    _check_ranks_agree(plan.state, world)
    is_masked = any(row_set.is_masked for row_set in plan.steps.row_sets)
    share = rank_share(recipe.batch_size, world.rank, world.size)

    def read(step: int) -> list[MicroBatch]:
        return micro_batches(Batch(*plan.steps.rows(step, share)), micro_rows, is_masked, world)

    if config.activation_checkpointing and not model.recompute_activations():
        world.reporter.warn("--activation-checkpointing applies to the built-in model only.")
    if plan.start:
        model.load_weights(plan.start.resized(plan.state.vocab_size, plan.kept_ids), plan.start.name)
    trainer = Trainer(model, recipe, world, config.shard_optimizer)
    (padding,) = micro_batches(Batch(*assemble([], 0, seq_len, 0)), micro_rows, is_masked, world)
    trainer.settle_ddp_buckets(padding)
    checkpoints = Checkpoints(run, writer, plan.state, trainer, config)
    stack.callback(checkpoints.close)
    resumed = checkpoints.load(plan.parent.run, plan.parent.checkpoint) if plan.parent else checkpoints.restore()
    step, tokens = (resumed.step, resumed.tokens) if resumed else (0, 0)

    metrics = _begin_record(config, plan, writer, step, world.reporter, stack) if writer else None
    log = StepLog(metrics, tokens, recipe.batch_size * seq_len, model.flops_a_token(seq_len), world)
    last_step = config.last_step(recipe.steps)
    loop = Loop(config, plan, trainer, micro_rows, checkpoints, log, Stop(request, last_step, world))
    stack.enter_context(request.listening())
    step = loop.run(step, read)
    if step == recipe.steps and not log.tokens:
        raise RunError("No step of the run had a target, so it learned nothing. Raise --seq-len, or lengthen the run.")
    interrupted = step < last_step or loop.validation_was_cut
    return TrainResult(
        url=run.url,
        step=step,
        steps=recipe.steps,
        plan=summary,
        loss=log.last_loss,
        val_loss=loop.val_loss,
        interrupted=interrupted,
        signal=request.first_signal if interrupted else None,
    )


def _begin_record(
    config: TrainConfig, plan: Plan, writer: RunWriter, step: int, reporter: Reporter, stack: ExitStack
) -> Metrics:
    """Write the run's state, and continue its metrics after `step`."""
    plan.tokenizer.save(plan.run.url)
    writer.begin(plan.state, step)
    trackers = Trackers(reporter.warn)
    if config.wandb:
        start = partial(WeightsAndBiases, config.wandb, plan.run, plan.state, reporter.note)
        if tracker := trackers.start("Weights & Biases", start):
            stack.callback(tracker.close)
    parent = plan.parent.run if plan.parent else None
    return Metrics(plan.run, step, config.tensorboard, stack, writer.check_alone, trackers, parent)


def _build_model(state: RunState, dry_run: bool, world: World) -> Model:
    """Build the model. A dry run only counts the built-in one's weights, and may plan for a GPU that is not here."""
    recipe, device = state.recipe, CPU if dry_run else world.device
    with torch.device("meta") if dry_run and state.architecture else nullcontext(), seeded(recipe.seed, device):
        return build_model(state.architecture, recipe.model, state.vocab_size, recipe.rows.seq_len)


def _check_ranks_agree(state: RunState, world: World) -> None:
    if not world.all_have(repr((state.recipe, state.mixture, state.skips, state.saved_step, state.checkpoints))):
        raise RunError(
            "The ranks see different data, settings or checkpoints. "
            "Give all the same command, and an --output that all can read."
        )


def _import_compiler() -> None:
    """Import torch's compiler, as its optimizers would, and remove the default that it puts in the environment."""
    was_set = _COMPILER_CACHE in os.environ
    importlib.import_module("torch._dynamo")
    if not was_set:
        os.environ.pop(_COMPILER_CACHE, None)
