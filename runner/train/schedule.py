"""What a run does at each step: its learning rate, its mixture and its skips, and how a resume or fork changes them."""

import math
from collections.abc import Sequence

import msgspec

from formats.dataset import Snapshot
from formats.dataset.manifest import RESTORE_VERSION
from formats.tokenizer import Tokenizer
from runner.data.rows import RowSet
from runner.data.steps import ORDERS, Steps
from schemas.errors import MissingVersionError, SettingsError
from schemas.run import MixtureSettings, RunState
from schemas.steps import Skip, Weighting, check_weights, shares


def learning_rate(step: int, state: RunState) -> float:
    """Give the rate of a step, from 1. It peaks at the end of the warm-up, and reaches its floor at the last step."""
    recipe, length = state.recipe, state.length_at(step)
    if step <= recipe.warmup:
        return recipe.lr * step / recipe.warmup
    start = max(recipe.warmup, 1)
    if recipe.schedule == "wsd":
        start = max(start, length - round(length * recipe.decay_share))
    done = max(step - start, 0) / max(length - start, 1)
    height = 1 - done if recipe.schedule == "wsd" else (1 + math.cos(math.pi * done)) / 2
    rate = recipe.lr * (recipe.min_lr_ratio + (1 - recipe.min_lr_ratio) * height)
    extension = next((earlier for earlier in reversed(state.extensions) if earlier.step < step), None)
    if extension and recipe.warmup <= extension.step and step < extension.step + recipe.warmup and extension.lr < rate:
        # A run that had decayed climbs to the longer schedule over a second warm-up.
        return extension.lr + (rate - extension.lr) * (step - extension.step) / recipe.warmup
    return rate


def open_recorded(url: str) -> Snapshot:
    """Open the version of a dataset that a run has recorded."""
    try:
        return Snapshot.open(url)
    except MissingVersionError:
        raise MissingVersionError(
            f"The run uses {url}, which is gone: `tokenmill gc` may have retired it. {RESTORE_VERSION} `runner train` "
            "then records its new place. To train these weights on other data, start a new run with --init-from."
        ) from None


def recorded_steps(state: RunState, tokenizer: Tokenizer) -> Steps:
    """Open the data of a run, as it was or will be trained on."""
    recipe = state.recipe
    row_sets = [
        RowSet(snapshot, "train", recipe.rows, state.first_sentinel, lambda: tokenizer, recipe.shuffle_window)
        for snapshot in map(open_recorded, state.locations)
    ]
    steps = ORDERS[state.order_version](row_sets, recipe.batch_size, recipe.seed, recipe.shuffle_window)
    apply_schedule(steps, state)
    return steps


def apply_schedule(steps: Steps, state: RunState) -> None:
    for skip in state.skips:
        steps.schedule.skip(range(skip.first - 1, skip.last))
    for weighting in state.mixture:
        steps.reweight(weighting.step, weighting.weights, weighting.datasets)


def weighting_at(state: RunState, done: int) -> Weighting:
    """Find what mixes the step after the first `done`."""
    return [weighting for weighting in state.mixture if weighting.step <= done][-1]


def changed_mixture(earlier: RunState, wanted: MixtureSettings, done: int, datasets: int) -> tuple[Weighting, ...]:
    """Keep the mixture of a run's first `done` steps, and follow other settings from there, with so many `datasets`."""
    past = [stage for stage in wanted.stages if stage.step < done]
    coming = [stage for stage in wanted.stages if stage.step >= done]
    history = [weighting for weighting in earlier.mixture if weighting.step < done]
    for stage in past:
        if not any(stage.mixes_like(weighting) for weighting in history):
            raise _too_late(f"--stage {stage}", done)
    earlier_datasets = len(earlier.recipe.data)
    if datasets > earlier_datasets:
        history = [msgspec.structs.replace(old, datasets=old.datasets or earlier_datasets) for old in history]
    if coming and coming[0].step == done:
        return (*history, *coming)
    if datasets == earlier_datasets:  # New weights would start the interleaving anew, even if they were the same.
        if past and shares(wanted.weights) == shares(earlier.mixture_settings.weights):
            return (*history, *coming)
        in_force = weighting_at(earlier, done)
        if shares(wanted.weights) == shares(in_force.weights):
            return (*history, *([in_force] if in_force.step == done else []), *coming)
    return (*history, Weighting(step=done, weights=wanted.weights), *coming)


def merged_skips(recorded: Sequence[Skip], given: Sequence[Skip], done: int) -> tuple[Skip, ...]:
    """Add skips to those of a run that has `done` steps. One that has not begun gives way to any that overlaps it."""
    added = [skip for skip in given if skip not in recorded]
    for skip in added:
        if skip.first <= done:
            raise _too_late(f"--skip-steps {skip}", done)
    kept = [skip for skip in recorded if skip.first <= done or not any(map(skip.overlaps, added))]
    return tuple(sorted([*kept, *added], key=lambda skip: skip.first))


def check_additions(state: RunState, earlier: RunState | None) -> None:
    """Refuse a stage or a skip that cannot act, unless the run has it from an `earlier` state."""
    length, known_stages = state.recipe.steps, earlier.mixture if earlier else ()
    stages = [stage for stage in state.mixture_settings.stages if not any(map(stage.mixes_like, known_stages))]
    for stage in stages:
        check_weights(stage.weights, len(state.recipe.data), f"The weights of --stage {stage.step + 1}")
    skips = [skip for skip in state.skips if not earlier or skip not in earlier.skips]
    late = [f"--stage {stage}" for stage in stages if stage.step >= length]
    late += [f"--skip-steps {skip}" for skip in skips if skip.first > length]
    if late:
        raise SettingsError(f"{late[0]} comes after the run's last step, {length:,}. Move it, or lengthen the run.")


def _too_late(setting: str, done: int) -> SettingsError:
    return SettingsError(
        f"{setting} would change steps that are trained: the run goes on after step {done:,}. "
        "Name a later step, or start a new run from an earlier checkpoint with --fork RUN#STEP."
    )
