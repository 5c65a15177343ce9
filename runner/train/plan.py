"""Settle all that decides a run before step 1: its data, model, length and schedule, and whether it may resume."""

import contextlib
import math
import secrets
from dataclasses import dataclass
from fractions import Fraction

import msgspec

from formats.dataset import Snapshot
from formats.storage import urls
from formats.tokenizer import Tokenizer
from runner.data.objectives import OBJECTIVES
from runner.data.rows import RowSet
from runner.data.steps import ORDERS, Steps
from runner.models.presets import Preset, is_config_file, preset_for, preset_like
from runner.train.data_plan import check_additions, follow
from runner.train.folder import Run
from runner.train.fork import Trunk, check_is_fork_of, forked_state, inheriting, open_trunk
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.world import World
from runner.train.resume import open_datasets, resumed_state, stored_state, warn_of_newer_versions
from runner.train.vocabulary import check_covers, kept_tokenizer, new_tokenizer
from schemas.errors import NotFoundError, SettingsError
from schemas.run import ORDER_VERSION, MixtureSettings, RunRecipe, RunState
from schemas.steps import Weighting, parse_skips, parse_stages
from schemas.train import RowConfig, TrainConfig, TrainRequest


@dataclass(frozen=True)
class Plan:
    """`start` is the model that a new run begins from, of whose embeddings the first `kept_ids` stay.

    A fork has a `trunk` until it has a checkpoint of its own.
    """

    state: RunState
    tokenizer: Tokenizer
    steps: Steps
    validation: list[RowSet]
    start: Pretrained | None
    kept_ids: int
    trunk: Trunk | None

    @property
    def recipe(self) -> RunRecipe:
        return self.state.recipe


def make_plan(config: TrainRequest, run: Run, world: World) -> Plan:
    warn = world.reporter.warn
    stored = stored_state(run, config, warn)
    saved = stored if stored and stored.checkpoints else None
    if saved and config.fork:
        check_is_fork_of(saved, config.fork, run)
    trunk = open_trunk(config.fork, run, stored) if config.fork and not saved else None
    earlier = trunk.state if trunk else saved
    if earlier and (trunk or earlier.fork):
        config = inheriting(config, earlier, trunk)
    if earlier:
        overlong = config.overlong or earlier.recipe.rows.overlong
        config = msgspec.structs.replace(
            config, overlong=overlong, eval_tokens=config.eval_tokens or earlier.eval_tokens
        )

    training, held_out = open_datasets(config, earlier, warn)
    preset = _preset(config, earlier)
    start = None if earlier else _open_start(config, stored, training, world)
    if earlier:
        tokenizer = kept_tokenizer(trunk.run if trunk else run, earlier, training, held_out, warn)
    else:
        tokenizer = new_tokenizer({start.name: start.tokenizer} if start else {}, training, held_out, warn)
    first_extra = earlier.first_sentinel if earlier else OBJECTIVES[config.objective].first_extra_id_in(tokenizer)

    rows, window = _row_config(config, preset), config.shuffle_window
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
    if trunk:
        state = forked_state(trunk, state, config, warn)
    elif saved:
        state = resumed_state(run, saved, state, config)
    check_additions(state, earlier)
    if earlier and state.recipe.steps > earlier.recipe.steps:
        warn_of_newer_versions(training, trunk.run if trunk else run, warn)
    if config.wandb and not state.wandb_id:
        state = msgspec.structs.replace(state, wandb_id=secrets.token_hex(8))

    follow(steps, state)
    steps.horizon = list(steps.reached(config.last_step(state.recipe.steps)))
    validation = [_validation_rows(snapshot, state, tokenizer) for snapshot in held_out]
    return Plan(state, tokenizer, steps, validation, start, kept_ids, trunk)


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


def _row_config(config: TrainConfig, preset: Preset) -> RowConfig:
    settings = {name: getattr(config, name) for name in RowConfig.__struct_fields__}
    settings["seq_len"] = config.seq_len or preset.seq_len
    return RowConfig(**settings)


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
    return math.ceil(Fraction(str(config.epochs or 1)) * steps.epoch_steps)


def _without_credentials(location: str | None) -> str | None:
    """Make a model's location fit to be stored. What is no URL stays as it was typed, since it may be a Hub id."""
    return urls.normalize(location) if location and not urls.is_local(location) else location


def _validation_rows(snapshot: Snapshot, state: RunState, tokenizer: Tokenizer) -> RowSet:
    check_covers(state.vocab_size, snapshot)
    split = "val" if "val" in snapshot.manifest.splits else "train"
    return RowSet(snapshot, split, state.recipe.rows, state.first_sentinel, lambda: tokenizer)
