"""What a run that is there already asks of the settings that resume it, and the changes that it allows."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import parse_location, read_manifest
from runner.models.presets import is_config_file
from runner.train.data_plan import changed_mixture, merged_skips, open_recorded
from runner.train.folder import STATE_COPY, Run
from runner.train.schedule import learning_rate
from schemas.errors import SettingsError
from schemas.run import Extension, RunState
from schemas.settings import differences
from schemas.steps import shares
from schemas.train import TrainConfig, TrainRequest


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
        root = snapshot.layout.root
        latest = read_manifest(snapshot.layout)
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
    changes: dict[str, Any] = {"recipe": fresh.recipe, "locations": fresh.locations, "validation": fresh.validation}
    changes["eval_tokens"] = fresh.eval_tokens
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
