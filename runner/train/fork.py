"""`--fork RUN#STEP`: what a new run takes from its parent, and what it may change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from runner.train.data_plan import changed_mixture, merged_skips, weighting_at
from runner.train.folder import Run, parse_run
from runner.train.resume import repeated_settings
from runner.train.schedule import learning_rate
from schemas.errors import SettingsError
from schemas.run import Checkpoint, Extension, ForkPoint, RunState
from schemas.settings import differences, displaced_by, settings_of
from schemas.train import TrainConfig, TrainRequest

_SCHEDULE = ("steps", "lr", "schedule", "warmup", "decay_share", "min_lr_ratio")
_MIXTURE = ("data", "weights", "stages")
_NOTABLE_FALL = 0.9  # Of the learning rate, at the fork.


class Trunk(NamedTuple):
    """The run and the checkpoint that a fork starts from. It is only read."""

    run: Run
    state: RunState
    checkpoint: Checkpoint


def open_trunk(location: str, output: Run, begun: RunState | None) -> Trunk:
    """Find the checkpoint. A fork that has `begun` and not saved keeps its own, though the parent has trained on."""
    run, step = parse_run(location)
    if step is None and begun and begun.fork and begun.fork.run == run.url:
        step = begun.fork.step
    if run.url == output.url:
        raise SettingsError(f"--fork and --output both name {run.url}. Give the fork a folder of its own.")
    state = run.existing_state()
    return Trunk(run, state, run.checkpoint(state, step))


def check_is_fork_of(saved: RunState, location: str, output: Run) -> None:
    """Refuse to resume a run under a `--fork` that it did not come from. Its parent need not be there any more."""
    run, step = parse_run(location)
    if saved.fork is None or run.url != saved.fork.run or step not in (None, saved.fork.step):
        origin = f"a fork of {saved.fork}" if saved.fork else "a run that is no fork"
        raise SettingsError(f"{output.url} is {origin}. Leave out --fork to resume it, or give another --output.")


def inheriting(request: TrainRequest, source: RunState, trunk: Trunk | None) -> TrainRequest:
    """Fill in the settings that were not given, from a new fork's `trunk` or from the fork that resumes."""
    inherited = source.recipe.flat() | {"data": source.locations}
    if trunk is None or not _sets_mixture(request):
        inherited["weights"] = source.mixture_settings.weights
        inherited["stages"] = tuple(stage.as_flag() for stage in source.mixture_settings.stages)
    elif weights := weighting_at(source, trunk.checkpoint.step).weights:
        inherited["weights"] = (*weights, *[0.0] * (len(request.data) - len(weights)))
    settled = {*request.given, *displaced_by(request.given, settings_of(TrainConfig))}
    return msgspec.structs.replace(request, **{name: inherited[name] for name in inherited.keys() - settled})


def forked_state(trunk: Trunk, fresh: RunState, request: TrainRequest, warn: Callable[[str], None]) -> RunState:
    """Make the state of a new fork, from its parent's and from the one that its settings describe."""
    parent, done = trunk.state, trunk.checkpoint.step
    _check_changes(trunk, fresh, request)
    changes: dict[str, Any] = {
        "recipe": fresh.recipe,
        "locations": fresh.locations,
        "validation": fresh.validation,
        "skips": merged_skips(parent.skips, fresh.skips, done),
        "extensions": _extensions(trunk, fresh, request, warn),
        "eval_tokens": fresh.eval_tokens,
        "fork": ForkPoint(run=trunk.run.url, step=done, model=trunk.checkpoint.model),
        "wandb_id": None,
        "checkpoints": (),
    }
    if _sets_mixture(request) or fresh.recipe.data != parent.recipe.data:
        changes["mixture"] = changed_mixture(parent, fresh.mixture_settings, done, len(fresh.recipe.data))
        changes["mixture_settings"] = fresh.mixture_settings
    return msgspec.structs.replace(parent, **changes)


def _sets_mixture(request: TrainRequest) -> bool:
    return "weights" in request.given or "stages" in request.given


def _check_changes(trunk: Trunk, fresh: RunState, request: TrainRequest) -> None:
    parent, done = trunk.state, trunk.checkpoint.step
    name, earlier_data = f"{trunk.run.url}#{done}", parent.recipe.data
    if fresh.recipe.data[: len(earlier_data)] != earlier_data:
        raise SettingsError(
            f"A fork of {name} must start with its datasets, in their order: {' '.join(parent.locations)}. "
            "Add others after them, and give one the weight 0 to leave it out."
        )
    before, now = _fixed_settings(parent), _fixed_settings(fresh)
    before["overlong"] = before["overlong"] or now["overlong"]  # The parent had no overlong example.
    if table := differences(before, now):
        raise SettingsError(
            f"A fork may change the mixture, the length and the schedule, and these differ from {name}:\n{table}\n"
            "Leave them out to inherit them, or take the weights alone with --init-from."
        )
    is_weighted = any(weighting.weights for weighting in parent.mixture)
    if fresh.recipe.data != earlier_data and is_weighted and not _sets_mixture(request):
        raise SettingsError(f"{name} has weights for fewer datasets. Give --weights, with one for each.")
    last_step = request.last_step(fresh.recipe.steps)
    if last_step <= done:
        raise SettingsError(
            f"A fork of {name} that ends at step {last_step:,} has nothing to train. "
            f"Its steps count on from its parent's, so give --steps, and any --stop-after, above {done:,}."
        )


def _fixed_settings(state: RunState) -> dict[str, Any]:
    return {name: value for name, value in repeated_settings(state).items() if name not in (*_SCHEDULE, *_MIXTURE)}


def _extensions(
    trunk: Trunk, fresh: RunState, request: TrainRequest, warn: Callable[[str], None]
) -> tuple[Extension, ...]:
    """Keep the parent's schedules, or lead from its learning rate up to the fork's, and warn if that lies far below."""
    parent, done = trunk.state, trunk.checkpoint.step
    is_recorded = all(later.length for later in parent.extensions if later.step > done)
    if not is_recorded and not {"steps", "epochs", "tokens"} & {*request.given}:
        raise SettingsError(
            f"{trunk.run.url} was extended after step {done:,} by a release that did not record its length until then. "
            "Give --steps with that length, and the fork follows the schedule that its parent had."
        )
    recipe, same = fresh.recipe, all(parent.recipe.flat()[name] == fresh.recipe.flat()[name] for name in _SCHEDULE)
    if same and is_recorded:
        return parent.extensions
    rate, fork_rate = learning_rate(done, parent if is_recorded else fresh), learning_rate(done, fresh)
    if fork_rate < _NOTABLE_FALL * rate and recipe.lr == parent.recipe.lr:
        warn(
            f"At the fork the learning rate falls from {rate:.3g} to {fork_rate:.3g}, since a schedule runs from step "
            f"1. To decay from here, give --schedule wsd --lr {rate:.6g} --decay-share {1 - done / recipe.steps:.6g}."
        )
    return (Extension(step=done, lr=rate),)
