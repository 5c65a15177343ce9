"""`runner train` on one rank: plan the run, set its parts up, and hand them to the loop."""

import contextlib
import importlib
import os
from functools import partial

import torch

from formats import storage
from runner.data.assembly import assemble
from runner.data.batch import Batch
from runner.data.shards import attach_cache
from runner.data.steps import rank_share
from runner.models.building import build_model
from runner.models.model import MicroBatch, Model
from runner.train import feed
from runner.train.checkpoints import Checkpoints
from runner.train.feed import Supply
from runner.train.folder import Run, check_not_a_checkpoint, locked
from runner.train.log import StepLog
from runner.train.loop import Validation, train_steps
from runner.train.plan import Plan, make_plan, summarize
from runner.train.ranks.launch import is_under_torchrun
from runner.train.ranks.stop import Stop, warn_of_short_grace
from runner.train.ranks.stop_request import StopRequest
from runner.train.ranks.world import World, joined, planned_world
from runner.train.record.metrics import Metrics
from runner.train.record.trackers import Trackers
from runner.train.record.weights_and_biases import WeightsAndBiases
from runner.train.step import Trainer
from runner.train.writer import RunWriter
from schemas.errors import RunError, require_extra
from schemas.reporter import Reporter
from schemas.run_results import RunPlan, TrainResult
from schemas.train import TrainConfig, TrainRequest

_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def train(config: TrainRequest, reporter: Reporter, request: StopRequest) -> TrainResult:
    for tracker in ("tensorboard", "wandb"):
        if getattr(config, tracker) and not config.dry_run:
            require_extra(tracker, f"--{tracker}", tracker)
    _import_compiler()
    with contextlib.ExitStack() as stack:
        stack.enter_context(storage.attended(reporter.note, is_stopping=lambda: request.is_made))
        if config.dry_run and not is_under_torchrun():
            world = planned_world(config, reporter)
        else:
            world = stack.enter_context(joined(config, reporter))
        check_not_a_checkpoint(config.output)
        run, writer = Run(config.output), None
        if not config.dry_run:
            writer = _take_run(run, world, stack)
        plan = make_plan(config, run, world)
        shuffled = [row_set.shards for row_set in plan.steps.row_sets]
        in_turn = [row_set.shards for row_set in plan.validation]
        if cache := attach_cache(shuffled, in_turn, config.shuffle_window, config.cache_dir, config.cache_size):
            stack.callback(cache.close)

        model = _build_model(plan, config.dry_run, world)
        most_rows = len(rank_share(plan.recipe.batch_size, 0, world.size))
        micro_rows = feed.micro_batch_size(config.micro_batch_size, most_rows, plan.recipe.rows.seq_len, world)
        summary = summarize(plan, config, model, micro_rows, world)
        world.reporter.plan(summary)
        if config.dry_run:
            return TrainResult(url=run.url, step=plan.state.saved_step, steps=plan.recipe.steps, plan=summary)

        warn_of_short_grace(world)
        _check_ranks_agree(plan, world)
        return _run_plan(config, run, writer, plan, summary, model, request, world, stack)


def _take_run(run: Run, world: World, stack: contextlib.ExitStack) -> RunWriter | None:
    """Make rank 0 the run's writer, before any rank reads it."""
    writer = None
    if world.leads:
        stack.enter_context(locked(run))
        writer = RunWriter(run)
    world.wait()
    return writer


def _run_plan(
    config: TrainConfig,
    run: Run,
    writer: RunWriter | None,
    plan: Plan,
    summary: RunPlan,
    model: Model,
    request: StopRequest,
    world: World,
    stack: contextlib.ExitStack,
) -> TrainResult:
    recipe, micro_rows, seq_len = plan.recipe, summary.micro_batch_size, plan.recipe.rows.seq_len
    is_masked = any(row_set.is_masked for row_set in plan.steps.row_sets)
    share = rank_share(recipe.batch_size, world.rank, world.size)

    def read(step: int) -> list[MicroBatch]:
        return feed.micro_batches(Batch(*plan.steps.rows(step, share)), micro_rows, is_masked, world)

    if config.activation_checkpointing and not model.recompute_activations():
        world.reporter.warn("--activation-checkpointing applies to the built-in model only.")
    if plan.start:
        model.load_weights(plan.start.resized(plan.state.vocab_size, plan.kept_ids), plan.start.name)
    trainer = Trainer(model, recipe, world, config.shard_optimizer)
    (padding,) = feed.micro_batches(Batch(*assemble([], 0, seq_len, 0)), micro_rows, is_masked, world)
    trainer.rehearse(padding)
    last_step = config.last_step(recipe.steps)
    stop = Stop(request, last_step, world)
    checkpoints = Checkpoints(run, writer, plan.state, trainer, config, world)
    stack.callback(checkpoints.close)
    resumed = checkpoints.start_from(plan.trunk) if plan.trunk else checkpoints.restore()
    step, tokens = (resumed.step, resumed.tokens) if resumed else (0, 0)

    metrics = _begin_record(config, run, writer, plan, step, world, stack) if writer else None
    log = StepLog(run, metrics, tokens, recipe.batch_size * seq_len, model.flops_a_token(seq_len), stop, world)
    validation = Validation(run, plan, config.eval_every, trainer, micro_rows, stop)

    stack.enter_context(request.listening())
    with contextlib.closing(feed.read_ahead(read, range(step, last_step))) as batches:
        step = train_steps(
            step, plan.state, Supply(batches, world), trainer, config, log, validation, checkpoints, stop
        )
    if step == recipe.steps and not log.tokens:
        raise RunError("No step of the run had a target, so it learned nothing. Raise --seq-len, or lengthen the run.")
    interrupted = step < last_step or validation.owed
    return TrainResult(
        url=run.url,
        step=step,
        steps=recipe.steps,
        plan=summary,
        loss=log.last_loss,
        val_loss=validation.last_loss,
        interrupted=interrupted,
        signal=request.first_signal if interrupted else None,
    )


def _begin_record(
    config: TrainConfig, run: Run, writer: RunWriter, plan: Plan, step: int, world: World, stack: contextlib.ExitStack
) -> Metrics:
    """Write the run's state, and take up its record after `step`."""
    plan.tokenizer.save(run.url)
    writer.begin(plan.state, step)
    trackers = Trackers(world.reporter.warn)
    if config.wandb:
        start = partial(WeightsAndBiases, config.wandb, run, plan.state, world.reporter.note)
        if tracker := trackers.start("Weights & Biases", start):
            stack.callback(tracker.close)
    parent = plan.trunk.run if plan.trunk else None
    return Metrics(run, step, config.tensorboard, stack, writer.check_alone, trackers, parent)


def _build_model(plan: Plan, dry_run: bool, world: World) -> Model:
    """Build the model. A dry run only counts the built-in one's weights, and may plan for a GPU that is not here."""
    state, recipe = plan.state, plan.recipe
    device = torch.device("cpu") if dry_run else world.device
    with torch.device("meta") if dry_run and state.architecture else contextlib.nullcontext():
        return build_model(state.architecture, recipe.model, state.vocab_size, recipe.rows.seq_len, recipe.seed, device)


def _check_ranks_agree(plan: Plan, world: World) -> None:
    state = plan.state
    if not world.all_have(repr((state.recipe, state.mixture, state.skips, state.saved_step, state.checkpoints))):
        raise RunError(
            "The ranks see different data, settings or checkpoints. "
            "Give all the same command, and an --output that all can read."
        )


def _import_compiler() -> None:
    """Import torch's compiler, as its optimizers would, and take back the default that it puts in the environment."""
    was_set = _COMPILER_CACHE in os.environ
    importlib.import_module("torch._dynamo")
    if not was_set:
        os.environ.pop(_COMPILER_CACHE, None)
