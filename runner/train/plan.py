"""Settle all that decides a run before step 1: its data, model, length and schedule, and whether it may resume."""

import math
from dataclasses import dataclass
from fractions import Fraction

import msgspec

from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.storage import urls
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import check_compatible
from runner.data.rows import RowSet
from runner.data.steps import ORDERS, Steps
from runner.models.presets import Preset, preset_for
from runner.train.folder import Run
from runner.train.pretrained import Pretrained, open_pretrained
from runner.train.ranks.world import World
from runner.train.resume import open_datasets, resumed_state, saved_state
from runner.train.vocabulary import check_covers, check_templates, first_extra_id, widest_tokenizer
from schemas.errors import DamagedError, SettingsError
from schemas.run import ORDER_VERSION, RunRecipe, RunState, Weighting
from schemas.train import RowConfig, TrainConfig


@dataclass(frozen=True)
class Plan:
    """`start` is the model that a new run begins from, of whose embeddings the first `kept_ids` stay."""

    state: RunState
    tokenizer: Tokenizer
    steps: Steps
    validation: list[RowSet]
    start: Pretrained | None
    kept_ids: int

    @property
    def recipe(self) -> RunRecipe:
        return self.state.recipe


def make_plan(config: TrainConfig, run: Run, world: World) -> Plan:
    saved = saved_state(run, world.reporter.warn)
    training, held_out = open_datasets(config, saved)
    preset = preset_for(_model_name(config))
    start = None if saved else _open_start(config, world)
    tokenizer = _choose_tokenizer(run, saved, start, training, held_out, world)
    first_extra = saved.first_sentinel if saved else first_extra_id(tokenizer, config.objective)

    rows = _row_config(config, preset)
    row_sets = [RowSet(snapshot, "train", rows, first_extra, config.shuffle_window) for snapshot in training]
    order = ORDERS[saved.order_version if saved else ORDER_VERSION]
    steps = order(row_sets, config.batch_size or preset.batch_size, config.seed, config.shuffle_window, config.weights)
    recipe = _recipe(config, preset, steps, saved)

    kept_ids = start.useful_ids(rows.objective, first_extra) if start else 0
    state = RunState(
        recipe=recipe,
        locations=tuple(snapshot.url for snapshot in training),
        validation=tuple(snapshot.url for snapshot in held_out),
        architecture=start.architecture if start else preset.architecture,
        vocab_size=max(tokenizer.info.vocab_size, first_extra + row_sets[0].objective.extra_ids(), kept_ids),
        first_sentinel=first_extra,
        tokenizer=tokenizer.info,
        mixture=(Weighting(step=0, weights=config.weights),),
    )
    if saved:
        state = resumed_state(run, saved, state, config)
    apply_mixture(steps, state)
    steps.horizon = list(steps.taken(last_step(config, recipe)))
    return Plan(state, tokenizer, steps, [_validation_rows(snapshot, state) for snapshot in held_out], start, kept_ids)


def apply_mixture(steps: Steps, state: RunState) -> None:
    for weighting in state.mixture:
        steps.reweight(weighting.step, weighting.weights)


def last_step(config: TrainConfig, recipe: RunRecipe) -> int:
    """Give the step after which this call ends: the run's last, or `--stop-after`."""
    return min(recipe.steps, config.stop_after or recipe.steps)


def _model_name(config: TrainConfig) -> str | None:
    return None if config.init_from else config.model or "tiny"


def _open_start(config: TrainConfig, world: World) -> Pretrained | None:
    if not config.init_from:
        return None
    start = open_pretrained(config.init_from, world)
    if start.architecture is None:
        raise SettingsError(f"--init-from takes a Llama-architecture model, and {start.name} is a model of your own.")
    return start


def _choose_tokenizer(
    run: Run,
    saved: RunState | None,
    start: Pretrained | None,
    training: list[Snapshot],
    held_out: list[Snapshot],
    world: World,
) -> Tokenizer:
    """Keep a saved run's tokenizer or choose a new run's, after checking that all that meet in it go together."""
    tokenizers = tokenizers_of([*training, *held_out])
    check_templates([*training, *held_out], world.reporter.warn)
    if saved:
        tokenizers[run.url] = _saved_tokenizer(run, saved, training, world)
        # With other data, the comparison of settings refuses the run, and says more.
        if saved.recipe.data == tuple(snapshot.manifest.id for snapshot in training):
            check_compatible(tokenizers, world.reporter.warn)
        return tokenizers[run.url]
    if start:
        tokenizers[start.name] = start.tokenizer
    check_compatible(tokenizers, world.reporter.warn)
    return widest_tokenizer(list(tokenizers.values()), training)


def _saved_tokenizer(run: Run, saved: RunState, training: list[Snapshot], world: World) -> Tokenizer:
    """Load the run's tokenizer, or if that is damaged the same from a dataset. The run then stores it anew."""
    try:
        return run.tokenizer(saved)
    except DamagedError:
        for snapshot in training:
            if snapshot.manifest.tokenizer == saved.tokenizer:
                world.reporter.warn(f"The tokenizer in {run.url} is damaged. Taking it from {snapshot.layout.root}.")
                return snapshot.tokenizer
        raise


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
    init_from = config.init_from
    if init_from and not urls.is_local(init_from):  # A path stays as it was typed, since it may be a Hub id.
        init_from = urls.normalize(init_from)
    settings = msgspec.structs.asdict(config)
    settings |= {
        "data": tuple(row_set.snapshot.manifest.id for row_set in steps.row_sets),
        "model": _model_name(config),
        "init_from": init_from,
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


def _validation_rows(snapshot: Snapshot, state: RunState) -> RowSet:
    check_covers(state.vocab_size, snapshot)
    split = "val" if "val" in snapshot.manifest.splits else "train"
    return RowSet(snapshot, split, state.recipe.rows, state.first_sentinel)
