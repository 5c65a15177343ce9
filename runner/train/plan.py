"""Resolve a run's settings, data, tokenizer and model before step 1, and summarize them with a memory estimate."""

import contextlib
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import msgspec
import torch

from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import check_compatible
from runner.data.objectives import OBJECTIVES
from runner.data.rows import RowSet
from runner.data.steps import ORDERS, Steps
from runner.models.configs import Preset, preset_for, preset_like
from runner.models.model import LOGITS_AT_ONCE, Model
from runner.train import resume
from runner.train.folder import Run
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.world import World
from runner.train.schedule import apply_schedule, check_additions
from schemas.errors import DamagedError, NotFoundError, RunError, SettingsError
from schemas.run import ORDER_VERSION, MixtureSettings, RunRecipe, RunState
from schemas.run_results import PlannedSplit, RunPlan
from schemas.steps import Weighting, parse_skips, parse_stages
from schemas.train import USEFUL_EPOCHS, RowConfig, TrainConfig, TrainRequest, is_config_file

_GPU_SIZED = 80_000_000  # Parameters. `125m` has more with any vocabulary.


@dataclass(frozen=True)
class Plan:
    """`start` is the model of `--init-from`. A new run keeps the first `kept_ids` of its embeddings.

    A fork has a `parent` until it has a checkpoint of its own.
    """

    run: Run
    state: RunState
    tokenizer: Tokenizer
    steps: Steps
    validation: list[RowSet]
    start: Pretrained | None
    kept_ids: int
    parent: resume.Parent | None


def make_plan(config: TrainRequest, run: Run, world: World) -> Plan:
    warn = world.reporter.warn
    stored = resume.stored_state(run, config, warn)
    saved = stored if stored and stored.checkpoints else None
    if saved and config.fork:
        resume.check_is_fork_of(saved, config.fork, run)
    parent = resume.open_parent(config.fork, run, stored) if config.fork and not saved else None
    earlier = parent.state if parent else saved
    if earlier and (parent or earlier.fork):
        config = resume.inheriting(config, earlier, parent)
    if earlier:
        stored_rule = earlier.chosen_overlong if config.data[len(earlier.locations) :] else earlier.recipe.rows.overlong
        overlong, limit = config.overlong or stored_rule, config.eval_tokens or earlier.eval_tokens
        config = msgspec.structs.replace(config, overlong=overlong, eval_tokens=limit)

    training, held_out = resume.open_datasets(config, earlier, warn)
    preset = _preset(config, earlier)
    start = None if earlier else _open_start(config, stored, training, world)
    _check_templates([*training, *held_out], warn)
    if earlier:
        tokenizer = _kept_tokenizer(parent.run if parent else run, earlier, training, held_out, warn)
    else:
        tokenizers = tokenizers_of([*training, *held_out]) | ({start.name: start.tokenizer} if start else {})
        check_compatible(tokenizers, warn)
        tokenizer = _widest_tokenizer(list(tokenizers.values()), training)
    first_extra = earlier.first_sentinel if earlier else OBJECTIVES[config.objective].first_extra_id_in(tokenizer)

    of_rows = {name: getattr(config, name) for name in RowConfig.__struct_fields__}
    of_rows["seq_len"] = config.seq_len or preset.seq_len
    rows, window = RowConfig(**of_rows), config.shuffle_window
    row_sets = [RowSet(snapshot, "train", rows, first_extra, lambda: tokenizer, window) for snapshot in training]
    order = ORDERS[earlier.order_version if earlier else ORDER_VERSION]
    steps = order(row_sets, config.batch_size or preset.batch_size, config.seed, window)
    kept_ids = start.useful_ids(rows.objective, first_extra) if start else 0
    stages = parse_stages(config.stages)
    state = RunState(
        recipe=_recipe(config, preset, steps, saved),
        locations=tuple(snapshot.url for snapshot in training),
        validation=tuple(snapshot.url for snapshot in held_out),
        architecture=start.architecture if start else preset.architecture,
        vocab_size=max(tokenizer.info.vocab_size, first_extra + row_sets[0].objective.extra_ids(), kept_ids),
        first_sentinel=first_extra,
        tokenizer=tokenizer.info,
        mixture=(Weighting(step=0, weights=config.weights), *stages),
        mixture_settings=MixtureSettings(weights=config.weights, stages=stages),
        skips=parse_skips(config.skip_steps),
        eval_tokens=config.eval_tokens,
        init_checkpoint=start.name if start and start.state else None,
    )
    if parent:
        state = resume.forked_state(parent, state, config, warn)
    elif saved:
        state = resume.resumed_state(run, saved, state, config)
    check_additions(state, earlier)
    if earlier and state.recipe.steps > earlier.recipe.steps:
        resume.warn_of_newer_versions(training, parent.run if parent else run, warn)
    if config.wandb and not state.wandb_id:
        state = msgspec.structs.replace(state, wandb_id=secrets.token_hex(8))

    apply_schedule(steps, state)
    steps.prefetch_limit = list(steps.reached(config.last_step(state.recipe.steps)))
    validation = [_validation_rows(snapshot, state, tokenizer) for snapshot in held_out]
    return Plan(run, state, tokenizer, steps, validation, start, kept_ids, parent)


def _model_name(config: TrainConfig) -> str | None:
    return None if config.init_from else config.model or "tiny"


def _preset(config: TrainRequest, earlier: RunState | None) -> Preset:
    """Find the model's preset. A run that has its shape from a config file goes on without that file."""
    name = _model_name(config)
    if not (earlier and earlier.architecture and name and is_config_file(name)):
        return preset_for(name)
    if "model" in config.given:
        with contextlib.suppress(NotFoundError):
            return preset_for(name)
    return preset_like(earlier.architecture)


def _open_start(
    config: TrainConfig, begun: RunState | None, training: list[Snapshot], world: World
) -> Pretrained | None:
    """Open the model to start from. A run that has `begun` keeps its checkpoint, though that one's run has gone on."""
    if not config.init_from:
        return None
    location = config.init_from
    if begun and begun.init_checkpoint and begun.init_checkpoint.rpartition("#")[0] == Run(location).url:
        location = begun.init_checkpoint
    start = open_pretrained(location, world)
    if start.architecture is None:
        raise SettingsError(f"--init-from takes a built-in model, and {start.name} is one of your own. Use --fork.")
    trained_on = start.state.recipe.data if start.state else ()
    if repeated := [snapshot.layout.root for snapshot in training if snapshot.manifest.id in trained_on]:
        world.reporter.warn(
            f"{start.name} was trained on {repeated[0]}, and --init-from reads that from its start again. To go on "
            f"with the place in the data, the optimizer and the schedule, give --fork {start.name} in its place."
        )
    return start


def _recipe(config: TrainConfig, preset: Preset, steps: Steps, saved: RunState | None) -> RunRecipe:
    """Fill in what the settings leave to the model, to the data, or to the saved run."""
    length = _length(config, steps)
    warmup = config.warmup
    if warmup is None:
        warmup = saved.recipe.warmup if saved else min(length // 20, 2000)
    if warmup >= length and not saved:
        raise SettingsError(f"--warmup {warmup} is not shorter than the run's {length:,} steps. Lower it.")
    settings = msgspec.structs.asdict(config)
    settings |= {
        "data": tuple(row_set.snapshot.manifest.id for row_set in steps.row_sets),
        "model": _without_credentials(_model_name(config)),
        "init_from": _without_credentials(config.init_from),
        "rows": steps.row_sets[0].config,
        "batch_size": steps.batch_size,
        "steps": length,
        "lr": preset.lr if config.lr is None else config.lr,
        "warmup": warmup,
    }
    return RunRecipe(**{name: settings[name] for name in RunRecipe.__struct_fields__})


def _length(config: TrainConfig, steps: Steps) -> int:
    if config.steps:
        return config.steps
    if config.tokens:
        return -(-config.tokens // (steps.batch_size * steps.row_sets[0].config.seq_len))
    return math.ceil(Fraction(str(config.epochs or 1)) * steps.schedule.epoch_steps)


def _without_credentials(location: str | None) -> str | None:
    """Make a model's location fit to be stored. What is no URL stays as it was typed, since it may be a Hub id."""
    return urls.normalize(location) if location and not urls.is_local(location) else location


def _validation_rows(snapshot: Snapshot, state: RunState, tokenizer: Tokenizer) -> RowSet:
    check_covers(state.vocab_size, snapshot)
    split = "val" if "val" in snapshot.manifest.splits else "train"
    return RowSet(snapshot, split, state.recipe.rows, state.first_sentinel, lambda: tokenizer)


def _kept_tokenizer(
    run: Run, state: RunState, training: list[Snapshot], held_out: list[Snapshot], warn: Callable[[str], None]
) -> Tokenizer:
    """Load the tokenizer of a run that is resumed or forked, after checking that the datasets go with it."""
    tokenizer, pins = _saved_tokenizer(run, state, training, warn), state.recipe.data
    # With other data, the comparison of settings refuses the run, and says more.
    if pins == tuple(snapshot.manifest.id for snapshot in training[: len(pins)]):
        check_compatible(tokenizers_of([*training, *held_out]) | {run.url: tokenizer}, warn)
        for added in training[len(pins) :]:
            check_covers(tokenizer.info.vocab_size, added)
    return tokenizer


def _saved_tokenizer(run: Run, state: RunState, training: list[Snapshot], warn: Callable[[str], None]) -> Tokenizer:
    """Load the run's tokenizer, or if that is damaged the same from a dataset. The run then stores it anew."""
    try:
        return run.tokenizer(state)
    except DamagedError:
        for snapshot in training:
            if snapshot.manifest.tokenizer == state.tokenizer:
                warn(f"The tokenizer in {run.url} is damaged. Taking it from {snapshot.layout.root}.")
                return snapshot.tokenizer
        raise


def _widest_tokenizer(tokenizers: Sequence[Tokenizer], datasets: Sequence[Snapshot]) -> Tokenizer:
    """Choose the vocabulary that holds all the others, with the template that the run's chats were rendered with."""
    widest = max(tokenizers, key=lambda tokenizer: (bool(tokenizer.files), tokenizer.info.vocab_size))
    of_chats = next((snapshot.tokenizer for snapshot in datasets if snapshot.manifest.kind == "chat"), widest)
    if of_chats.template_files in ({}, widest.template_files):
        return widest
    return widest.changed(files=of_chats.template_files)


def _check_templates(datasets: Sequence[Snapshot], warn: Callable[[str], None]) -> None:
    """Warn where a run's chats were rendered with different templates."""
    chats = [snapshot for snapshot in datasets if snapshot.manifest.kind == "chat" and snapshot.tokenizer.chat_template]
    for other in chats[1:]:
        if other.tokenizer.chat_template != chats[0].tokenizer.chat_template:
            warn(
                f"{chats[0].layout.root} and {other.layout.root} were packed with different chat templates. The model "
                "learns both, and `sample` and `export` use the first. Pack them with the same --chat-template."
            )
            return


def check_covers(vocab_size: int, snapshot: Snapshot) -> None:
    if (size := snapshot.manifest.tokenizer.vocab_size) > vocab_size:
        raise RunError(
            f"{snapshot.layout.root} has a vocabulary of {size:,} tokens, and the model only {vocab_size:,}. "
            "Training on it with --init-from grows the model to match."
        )


def summarize(plan: Plan, config: TrainConfig, model: Model, micro_rows: int, world: World) -> RunPlan:
    recipe, steps = plan.state.recipe, plan.steps
    parameters = sum(weight.numel() for weight in model.parameters())
    data, tokens = [], 0.0
    for row_set, order, taken in zip(steps.row_sets, steps.orders, steps.taken(recipe.steps), strict=True):
        tokens += taken * row_set.slots / order.total
        data.append(_split(row_set, int(row_set.shards.table.tokens.sum()), epochs=taken / order.total))
    device_warning = _device_warning(config, parameters, world)
    warnings = [device_warning, *(_repeat_warning(split) for split in data if split.epochs > USEFUL_EPOCHS)]
    return RunPlan(
        data=data,
        validation=[_split(row_set, row_set.slots, epochs=1.0) for row_set in plan.validation],
        model=str(recipe.model or recipe.init_from),
        parameters=parameters,
        vocab_size=plan.state.vocab_size,
        objective=recipe.rows.objective,
        document_mask=recipe.rows.document_mask,
        steps=recipe.steps,
        epoch_steps=steps.schedule.epoch_steps,
        batch_size=recipe.batch_size,
        seq_len=recipe.rows.seq_len,
        tokens=round(tokens),
        padding=1 - tokens / (recipe.steps * recipe.batch_size * recipe.rows.seq_len),
        schedule=recipe.schedule,
        lr=recipe.lr,
        warmup=recipe.warmup,
        ranks=world.size,
        device=world.device.type,
        bf16=world.bf16,
        compiled=world.compiled,
        micro_batch_size=micro_rows,
        memory=_memory(plan, config, parameters, micro_rows * recipe.rows.seq_len, world),
        warning=device_warning,
        warnings=[warning for warning in warnings if warning],
        fork=str(plan.state.fork) if plan.state.fork else None,
        mixture=list(plan.state.mixture),
        skips=list(plan.state.skips),
    )


def _split(row_set: RowSet, tokens: int, epochs: float) -> PlannedSplit:
    return PlannedSplit(
        url=row_set.snapshot.layout.root,
        id=row_set.snapshot.manifest.id,
        split=row_set.split,
        tokens=tokens,
        packing=row_set.packing,
        epochs=epochs,
        run_tokens=round(epochs * row_set.slots),
        overlong=row_set.overlong,
        overlong_rule=row_set.overlong_rule,
    )


def _repeat_warning(split: PlannedSplit) -> str:
    return (
        f"the run repeats {split.url} for {split.epochs:,.1f} epochs, and beyond {USEFUL_EPOCHS} a model gains less "
        "and less from data. Lower its weight, shorten the run, or add data"
    )


def _device_warning(config: TrainConfig, parameters: int, world: World) -> str | None:
    if world.device.type == "cuda":
        return None if torch.cuda.is_available() else "torch finds no GPU here, so the run itself would be refused"
    if parameters < _GPU_SIZED:
        return None
    warning = "this model is sized for a GPU, and trains on the CPU"
    if config.device == "auto":
        return f"{warning}, since torch finds no GPU. Give --device cuda to fail instead"
    return warning


def _memory(plan: Plan, config: TrainConfig, parameters: int, tokens: int, world: World) -> float:
    """Estimate a rank's bytes: weights, gradients, two moments, what the backward pass keeps, and logits in hand."""
    moment_holders = world.size if config.shard_optimizer else 1
    state = parameters * (8 + 8 / moment_holders + 2 * world.bf16)
    shape, vocab_size = plan.state.architecture, plan.state.vocab_size
    if shape is None:
        return state + 12 * tokens * vocab_size
    activation_bytes = 2 if world.bf16 else 4
    layer = 8 * shape.hidden + activation_bytes * (6 * shape.hidden + 4 * shape.feed_forward)
    kept = 4 * shape.hidden * shape.layers + layer if config.activation_checkpointing else layer * shape.layers
    head = 8 * min(tokens * vocab_size, LOGITS_AT_ONCE[world.device.type]) + 8 * vocab_size * shape.hidden
    return state + tokens * kept + head
