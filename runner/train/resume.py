"""What a run that is there already asks of the settings that resume it, and the changes that it allows."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import parse_location
from runner.models.presets import is_config_file
from runner.train.data_plan import changed_mixture, merged_skips
from runner.train.folder import STATE_COPY, Run
from runner.train.schedule import learning_rate
from schemas.errors import SettingsError
from schemas.run import Extension, RunState
from schemas.settings import differences
from schemas.steps import shares
from schemas.train import TrainConfig, TrainRequest


def saved_state(run: Run, warn: Callable[[str], None]) -> RunState | None:
    """Read the run that is to resume. Before its first checkpoint a run has nothing to lose, and counts as none."""
    state = run.state_or_copy(lambda fault: warn(f"{fault}. Going on from its copy, {STATE_COPY}."))
    if state is None and storage.stat(Layout(run.url).manifest()):
        raise SettingsError(f"--output {run.url} is a dataset. Give the run a folder of its own.")
    return state if state and state.checkpoints else None


def open_datasets(request: TrainRequest, earlier: RunState | None) -> tuple[list[Snapshot], list[Snapshot]]:
    """Open the datasets to train on and those to validate on, in the versions that an `earlier` state pinned.

    A fork validates on what its parent did, and on the datasets that it adds.
    """
    pins = earlier.recipe.data if earlier else ()
    training = [_pinned(location, pins[number : number + 1]) for number, location in enumerate(request.data)]
    validation_pins = {url: str(parse_location(url)[1]) for url in earlier.validation} if earlier else {}
    if request.val_data:
        return training, [_pinned(location, list(validation_pins.values())) for location in request.val_data]
    if not (earlier and (request.fork or earlier.fork)):
        return training, _with_val_split(training)
    by_id = {snapshot.manifest.id: snapshot for snapshot in training}
    inherited = [by_id.get(pin) or Snapshot.open(url) for url, pin in validation_pins.items()]
    added = [snapshot for snapshot in training[len(pins) :] if snapshot.manifest.id not in validation_pins.values()]
    return training, inherited + _with_val_split(added)


def _with_val_split(snapshots: list[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in snapshots if "val" in snapshot.manifest.splits]


def _pinned(location: str, pins: Sequence[str]) -> Snapshot:
    """Open the first of these versions that the location has, or else the one that it names."""
    root, version = parse_location(location)
    for pin in () if version else pins:
        if storage.stat(Layout(root).manifest(pin)):
            return Snapshot.open(f"{root}#{pin}")
    return Snapshot.open(location)


def resumed_state(run: Run, saved: RunState, fresh: RunState, config: TrainConfig) -> RunState:
    """Carry a saved run on under today's settings, or refuse with both side by side."""
    before, now, done = repeated_settings(saved), repeated_settings(fresh), saved.saved_step
    is_longer = now["steps"] > before["steps"]
    is_reweighted = (now["weights"], now["stages"]) != (before["weights"], before["stages"])
    changes: dict[str, Any] = {"recipe": fresh.recipe, "locations": fresh.locations, "validation": fresh.validation}
    remedies = ["Repeat the saved settings to resume it, or give another --output."]
    if is_longer and config.extend:
        changes["extension"] = Extension(step=done, lr=learning_rate(done, saved.recipe, saved.extension))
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
