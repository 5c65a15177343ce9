"""Go on from an earlier state: what a resumed run or a fork takes from it, and what each may change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import parse_location, read_manifest
from runner.train.folder import STATE_COPY, Run, parse_run
from runner.train.schedule import changed_mixture, learning_rate, merged_skips, open_recorded, weighting_at
from schemas.errors import SettingsError
from schemas.run import Checkpoint, Extension, ForkPoint, RunState
from schemas.settings import differences, displaced_by, settings_of
from schemas.steps import shares
from schemas.train import TrainConfig, TrainRequest, is_config_file

_SCHEDULE = ("steps", "lr", "schedule", "warmup", "decay_share", "min_lr_ratio")
_MIXTURE = ("data", "weights", "stages")
_FROM_SETTINGS = ("recipe", "locations", "validation", "eval_tokens")  # The rest of a state carries over.
_NOTABLE_FALL = 0.9  # Of the learning rate, at the fork.


def stored_state(run: Run, config: TrainConfig, warn: Callable[[str], None]) -> RunState | None:
    """Read the run that is there. Before its first checkpoint it has nothing to lose but where it starts from."""
    state = run.state_or_copy(lambda fault: warn(f"{fault}. Going on from its copy, {STATE_COPY}."))
    if state is None and storage.stat(Layout(run.url).manifest()):
        raise SettingsError(f"--output {run.url} is a dataset. Give the run a folder of its own.")
    if state and state.fork and not (state.checkpoints or config.fork):
        raise SettingsError(
            f"{run.url} is a fork that has no checkpoint yet. Give --fork {state.fork} again, or another --output."
        )
    return state


def open_datasets(
    request: TrainRequest, earlier: RunState | None, warn: Callable[[str], None]
) -> tuple[list[Snapshot], list[Snapshot]]:
    """Open the datasets to train on and those to validate on, in the versions that an `earlier` state pinned.

    A fork validates on what its parent did, and on the datasets that it adds.
    """
    pins, validation_pins = (earlier.locations, earlier.validation) if earlier else ((), ())
    training = [_pinned(location, pins[number : number + 1]) for number, location in enumerate(request.data)]
    if request.val_data:
        return training, [_pinned(location, validation_pins, warn) for location in request.val_data]
    if not (earlier and (request.fork or earlier.fork)):
        return training, _with_val_split(training)
    by_id = {snapshot.manifest.id: snapshot for snapshot in training}
    validation_ids = {url: str(parse_location(url)[1]) for url in validation_pins}
    inherited = [by_id.get(pin) or open_recorded(url) for url, pin in validation_ids.items()]
    added = [snapshot for snapshot in training[len(pins) :] if snapshot.manifest.id not in validation_ids.values()]
    return training, inherited + _with_val_split(added)


def _with_val_split(snapshots: list[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in snapshots if "val" in snapshot.manifest.splits]


def _pinned(location: str, pins: Sequence[str], warn: Callable[[str], None] | None = None) -> Snapshot:
    """Open the first of these versions that the location has. With `warn`, its latest may replace a retired one."""
    root, version = parse_location(location)
    if version:
        return open_recorded(location) if location in pins else Snapshot.open(location)
    for pinned_root, pin in map(parse_location, pins):
        if storage.stat(Layout(root).manifest(pin)) or (pinned_root == root and not warn):
            return open_recorded(f"{root}#{pin}")
    latest = Snapshot.open(location)
    if warn and latest.url not in pins and root in dict(map(parse_location, pins)):
        warn(f"The version of {root} that the run validated on is gone. Later losses are on {latest.url}.")
    return latest


def warn_of_newer_versions(training: list[Snapshot], run: Run, warn: Callable[[str], None]) -> None:
    """Tell a run that is made longer that it will not read what was added to its datasets."""
    for snapshot in training:
        root, latest = snapshot.layout.root, read_manifest(snapshot.layout)
        if latest and latest.id not in (other.manifest.id for other in training):
            warn(
                f"{root} has a newer version, and the run goes on reading #{snapshot.manifest.id}. To train on the "
                f"newer one, give --fork {run.url}, add {root}#{latest.id} after the run's datasets, and give "
                "--weights with 0 for the older one."
            )


def resumed_state(run: Run, saved: RunState, fresh: RunState, config: TrainConfig) -> RunState:
    """Carry a saved run on under today's settings, or refuse with both side by side."""
    before, now, done = repeated_settings(saved), repeated_settings(fresh), saved.saved_step
    is_longer = now["steps"] > before["steps"]
    is_reweighted = (now["weights"], now["stages"]) != (before["weights"], before["stages"])
    changes: dict[str, Any] = {name: fresh[name] for name in _FROM_SETTINGS}
    before["overlong"] = before["overlong"] or now["overlong"]  # It had no overlong example so far.
    remedies = ["Repeat the saved settings to resume it, or give another --output."]
    if is_longer and config.extend:
        extension = Extension(step=done, lr=learning_rate(done, saved), length=saved.length_at(done))
        changes["extensions"] = (*(earlier for earlier in saved.extensions if earlier.step < done), extension)
        before["steps"] = now["steps"]
    elif is_longer:
        remedies.append("--extend lengthens it.")
    if is_reweighted and config.reweight:
        changes["mixture"] = changed_mixture(saved, fresh.mixture_settings, done, len(saved.recipe.data))
        changes["mixture_settings"] = fresh.mixture_settings
        before |= {"weights": now["weights"], "stages": now["stages"]}
    elif is_reweighted:
        remedies.append("--reweight changes its weights and its stages to come.")
    if table := differences(before, now):
        raise SettingsError(f"{run.url} is a run with other settings, at step {done:,}:\n{table}\n{' '.join(remedies)}")
    return msgspec.structs.replace(saved, skips=merged_skips(saved.skips, fresh.skips, done), **changes)


def repeated_settings(state: RunState) -> dict[str, Any]:
    """Give the settings that a resumed run must repeat. A shape from a file, which can change, is among them."""
    recipe, mixing = state.recipe, state.mixture_settings
    stages = {stage.step + 1: shares(stage.weights) for stage in mixing.stages}
    settings = recipe.flat() | {"data": " ".join(recipe.data), "weights": shares(mixing.weights), "stages": stages}
    if state.architecture and is_config_file(recipe.model or ""):
        settings |= {"model": "a config file"} | msgspec.structs.asdict(state.architecture)
    return settings


class Parent(NamedTuple):
    """The run and the checkpoint that a fork starts from. It is only read."""

    run: Run
    state: RunState
    checkpoint: Checkpoint


def open_parent(location: str, output: Run, begun: RunState | None) -> Parent:
    """Find the checkpoint. A fork that has `begun` and not saved keeps its own, though the parent has trained on."""
    run, step = parse_run(location)
    if step is None and begun and begun.fork and begun.fork.run == run.url:
        step = begun.fork.step
    if run.url == output.url:
        raise SettingsError(f"--fork and --output both name {run.url}. Give the fork a folder of its own.")
    state = run.existing_state()
    return Parent(run, state, run.checkpoint(state, step))


def check_is_fork_of(saved: RunState, location: str, output: Run) -> None:
    """Refuse to resume a run under a `--fork` that it did not come from. Its parent need not be there any more."""
    run, step = parse_run(location)
    if saved.fork is None or run.url != saved.fork.run or step not in (None, saved.fork.step):
        origin = f"a fork of {saved.fork}" if saved.fork else "a run that is no fork"
        raise SettingsError(f"{output.url} is {origin}. Leave out --fork to resume it, or give another --output.")


def inheriting(request: TrainRequest, source: RunState, parent: Parent | None) -> TrainRequest:
    """Fill in the settings that were not given, from a new fork's `parent` or from the fork that resumes."""
    inherited = source.recipe.flat() | {"data": source.locations}
    if parent is None or not _sets_mixture(request):
        inherited["weights"] = source.mixture_settings.weights
        inherited["stages"] = tuple(stage.as_flag() for stage in source.mixture_settings.stages)
    elif weights := weighting_at(source, parent.checkpoint.step).weights:
        inherited["weights"] = (*weights, *[0.0] * (len(request.data) - len(weights)))
    settled = {"overlong", *request.given, *displaced_by(request.given, settings_of(TrainConfig))}
    return msgspec.structs.replace(request, **{name: inherited[name] for name in inherited.keys() - settled})


def forked_state(parent: Parent, fresh: RunState, request: TrainRequest, warn: Callable[[str], None]) -> RunState:
    """Make the state of a new fork, from its parent's and from the one that its settings describe."""
    earlier, done = parent.state, parent.checkpoint.step
    _check_changes(parent, fresh, request)
    changes: dict[str, Any] = {
        **{name: fresh[name] for name in _FROM_SETTINGS},
        "skips": merged_skips(earlier.skips, fresh.skips, done),
        "extensions": _extensions(parent, fresh, request, warn),
        "fork": ForkPoint(run=parent.run.url, step=done, model=parent.checkpoint.model),
        "wandb_id": None,
        "checkpoints": (),
    }
    if _sets_mixture(request) or fresh.recipe.data != earlier.recipe.data:
        changes["mixture"] = changed_mixture(earlier, fresh.mixture_settings, done, len(fresh.recipe.data))
        changes["mixture_settings"] = fresh.mixture_settings
    return msgspec.structs.replace(earlier, **changes)


def _sets_mixture(request: TrainRequest) -> bool:
    return "weights" in request.given or "stages" in request.given


def _check_changes(parent: Parent, fresh: RunState, request: TrainRequest) -> None:
    earlier, done = parent.state, parent.checkpoint.step
    name, earlier_data = f"{parent.run.url}#{done}", earlier.recipe.data
    if fresh.recipe.data[: len(earlier_data)] != earlier_data:
        raise SettingsError(
            f"A fork of {name} must start with its datasets, in their order: {' '.join(earlier.locations)}. "
            "Add others after them, and give one the weight 0 to leave it out."
        )
    before, now = _fixed_settings(earlier), _fixed_settings(fresh)
    before["overlong"] = now["overlong"] and (before["overlong"] or now["overlong"])  # With none, no example needs one.
    if table := differences(before, now):
        raise SettingsError(
            f"A fork may change the mixture, the length and the schedule, and these differ from {name}:\n{table}\n"
            "Leave them out to inherit them, or take the weights alone with --init-from."
        )
    is_weighted = any(weighting.weights for weighting in earlier.mixture)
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
    parent: Parent, fresh: RunState, request: TrainRequest, warn: Callable[[str], None]
) -> tuple[Extension, ...]:
    """Keep the parent's schedules, or lead from its learning rate up to the fork's, and warn if that lies far below."""
    earlier, done = parent.state, parent.checkpoint.step
    is_recorded = all(later.length for later in earlier.extensions if later.step > done)
    if not is_recorded and not {"steps", "epochs", "tokens"} & {*request.given}:
        raise SettingsError(
            f"{parent.run.url} was extended after step {done:,} by a release that did not record its length until "
            "then. Give --steps with that length, and the fork follows the schedule that its parent had."
        )
    recipe, same = fresh.recipe, all(earlier.recipe.flat()[name] == fresh.recipe.flat()[name] for name in _SCHEDULE)
    if same and is_recorded:
        return earlier.extensions
    rate, fork_rate = learning_rate(done, earlier if is_recorded else fresh), learning_rate(done, fresh)
    if fork_rate < _NOTABLE_FALL * rate and recipe.lr == earlier.recipe.lr:
        warn(
            f"At the fork the learning rate falls from {rate:.3g} to {fork_rate:.3g}, since a schedule runs from step "
            f"1. To decay from here, give --schedule wsd --lr {rate:.6g} --decay-share {1 - done / recipe.steps:.6g}."
        )
    return (Extension(step=done, lr=rate),)
