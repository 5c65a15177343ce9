"""What a run that is there already asks of the settings that resume it, and the two changes that it allows."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import parse_location
from runner.train.folder import STATE_COPY, Run
from runner.train.schedule import learning_rate
from schemas.errors import SettingsError
from schemas.run import Extension, RunRecipe, RunState, Weighting
from schemas.settings import differences
from schemas.train import TrainConfig


def saved_state(run: Run, warn: Callable[[str], None]) -> RunState | None:
    """Read the run that is to resume. Before its first checkpoint a run has nothing to lose, and counts as none."""
    state = run.state_or_copy(lambda fault: warn(f"{fault}. Going on from its copy, {STATE_COPY}."))
    if state is None and storage.stat(Layout(run.url).manifest()):
        raise SettingsError(f"--output {run.url} is a dataset. Give the run a folder of its own.")
    return state if state and state.checkpoints else None


def open_datasets(config: TrainConfig, saved: RunState | None) -> tuple[list[Snapshot], list[Snapshot]]:
    """Open the datasets to train on and those to validate on, in the versions that a saved run pinned."""
    pins = saved.recipe.data if saved else ()
    training = [_pinned(location, pins[number : number + 1]) for number, location in enumerate(config.data)]
    validation_pins = [str(parse_location(url)[1]) for url in saved.validation] if saved else []
    held_out = [_pinned(location, validation_pins) for location in config.val_data]
    return training, held_out or [snapshot for snapshot in training if "val" in snapshot.manifest.splits]


def _pinned(location: str, pins: Sequence[str]) -> Snapshot:
    """Open the first of these versions that the location has, or else the one that it names."""
    root, version = parse_location(location)
    for pin in () if version else pins:
        if storage.stat(Layout(root).manifest(pin)):
            return Snapshot.open(f"{root}#{pin}")
    return Snapshot.open(location)


def resumed_state(run: Run, saved: RunState, fresh: RunState, config: TrainConfig) -> RunState:
    """Carry a saved run on under today's settings, or refuse with both side by side."""
    before, now = _flat(saved.recipe, saved.mixture[-1].weights), _flat(fresh.recipe, config.weights)
    is_longer, is_reweighted = now["steps"] > before["steps"], now["weights"] != before["weights"]
    done = saved.checkpoints[-1].step
    changes: dict[str, Any] = {"recipe": fresh.recipe, "locations": fresh.locations, "validation": fresh.validation}
    remedies = ["Repeat the saved settings to resume it, or give another --output."]
    if is_longer and config.extend:
        changes["extension"] = Extension(step=done, lr=learning_rate(done, saved.recipe, saved.extension))
        before["steps"] = now["steps"]
    elif is_longer:
        remedies.append("--extend lengthens it.")
    if is_reweighted and config.reweight:
        earlier = [weighting for weighting in saved.mixture if weighting.step < done]
        changes["mixture"] = (*earlier, Weighting(step=done, weights=config.weights))
        before["weights"] = now["weights"]
    elif is_reweighted:
        remedies.append("--reweight changes its weights.")
    if table := differences(before, now):
        raise SettingsError(f"{run.url} is a run with other settings, at step {done:,}:\n{table}\n{' '.join(remedies)}")
    return msgspec.structs.replace(saved, **changes)


def _flat(recipe: RunRecipe, weights: tuple[float, ...]) -> dict[str, Any]:
    settings = msgspec.to_builtins(recipe)
    shares = [round(weight / sum(weights), 9) for weight in weights] or "by size"
    return {**settings.pop("rows"), **settings, "data": " ".join(recipe.data), "weights": shares}
