"""The named sizes of the built-in model, and the settings that each kind of model starts from."""

import difflib
from typing import NamedTuple

from formats.storage.model_files import ModelFiles
from runner.models.configs import architecture_of
from schemas.errors import SettingsError
from schemas.run import Architecture


class Preset(NamedTuple):
    """An architecture, and the settings that it gets unless a run gives others."""

    architecture: Architecture | None
    seq_len: int
    batch_size: int
    lr: float


def _shape(hidden: int, layers: int, heads: int, kv_heads: int, feed_forward: int) -> Architecture:
    sizes = {"hidden": hidden, "layers": layers, "heads": heads, "kv_heads": kv_heads, "feed_forward": feed_forward}
    return Architecture(head_dim=hidden // heads, **sizes)  # type: ignore[arg-type]


# The names count parameters with GPT-2's vocabulary.
PRESETS = {
    "tiny": Preset(_shape(128, 2, 4, 2, 384), 256, 16, 3e-3),
    "small": Preset(_shape(384, 6, 6, 2, 1024), 512, 32, 1.5e-3),
    "125m": Preset(_shape(768, 12, 12, 4, 2432), 2048, 256, 6e-4),
    "350m": Preset(_shape(1024, 24, 16, 4, 3200), 2048, 256, 4e-4),
    "1b": Preset(_shape(2048, 20, 16, 4, 5632), 2048, 512, 3e-4),
}
FINE_TUNING = Preset(None, 1024, 16, 5e-5)
CUSTOM = Preset(None, 256, 16, 1e-3)


def preset_for(model: str | None) -> Preset:
    """Find the preset of a `--model`, or with None that of `--init-from`."""
    if model is None:
        return FINE_TUNING
    if is_config_file(model):
        files = ModelFiles(model, "model config")
        return preset_like(architecture_of(files.json(files.file or "config.json"), str(files)))
    if ":" in model:
        return CUSTOM
    if model.lower() not in PRESETS:
        near = difflib.get_close_matches(model.lower(), PRESETS, n=1)
        hint = f"Did you mean {near[0]}?" if near else "A trained model goes to --init-from."
        raise SettingsError(
            f"--model {model} is none of {', '.join(PRESETS)}, nor CONFIG.json or package.module:factory. {hint}"
        )
    return PRESETS[model.lower()]


def is_config_file(model: str) -> bool:
    return model.partition("?")[0].lower().endswith(".json")


def preset_like(shape: Architecture) -> Preset:
    """Give a shape the settings of the preset that is nearest to it in width."""
    by_width = {preset.architecture.hidden: preset for preset in PRESETS.values() if preset.architecture}
    nearest = min(by_width, key=lambda width: max(width / shape.hidden, shape.hidden / width))
    return by_width[nearest]._replace(architecture=shape)
