"""A model's `config.json` for `transformers`, to and from the decoder's `Architecture`."""

import msgspec

from runner.models.families import ASSUMED, CONFIG_KEYS, FAMILIES, ConfigKeys, Family
from schemas.errors import RunError
from schemas.run import Architecture

_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_MOST_LAYERS = 10_000


def architecture_of(config: ConfigKeys, origin: str) -> Architecture:
    """Read the shape that a config describes, or refuse one that the decoder does not compute."""
    if cause := _unsupported(config):
        raise RunError(
            f"The runner would compute {origin} wrongly: {cause}. "
            f"Give a plain model of {', '.join(FAMILIES)}, or one of your own as --model package.module:factory."
        )
    try:
        family = FAMILIES[config["model_type"]]
        return _read(family.defaults | config, family)
    except (TypeError, ValueError) as error:
        cause = str(error).replace("`", "")
        for ours, theirs in CONFIG_KEYS.items():
            cause = cause.replace(f"$.{ours}", theirs)
        raise RunError(f"The config of {origin} describes no model ({cause}). Mend it, or fetch it again.") from None


def config_of(shape: Architecture, vocab_size: int, seq_len: int) -> ConfigKeys:
    family = FAMILIES[shape.family]
    config = {
        "architectures": [family.model_class],
        "model_type": shape.family,
        "hidden_act": ASSUMED["hidden_act"],
        **{key: value for key, value in family.fixed.items() if value is not None},
        **{theirs: getattr(shape, ours) for ours, theirs in CONFIG_KEYS.items()},
        "max_position_embeddings": max(shape.context, seq_len),
        "vocab_size": vocab_size,
        "rope_theta": shape.rope_theta,
        "rope_scaling": shape.rope_scaling and {"rope_type": "llama3", **msgspec.to_builtins(shape.rope_scaling)},
        "torch_dtype": "float32",
    }
    for option in family.options:
        config |= option.write(shape)
    return config


def _unsupported(config: ConfigKeys) -> str | None:
    """Say what of a config the decoder does not compute, if anything."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return f"model_type is {config['model_type']!r}" if "model_type" in config else "it has no model_type"
    rope = _rope(config)
    settings = config | rope
    if wrong := [key for key, value in (family.fixed | ASSUMED).items() if settings.get(key, value) != value]:
        return ", ".join(f"{key} is {settings[key]!r}" for key in wrong)
    return None if rope["rope_type"] in ("default", "llama3") else f"its RoPE scaling is {rope['rope_type']!r}"


def _rope(config: ConfigKeys) -> ConfigKeys:
    """Give the settings of RoPE, under either of their names and with their `rope_type`."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        return {"rope_type": rope}
    return {"rope_type": rope.get("type", "default")} | rope


def _read(config: ConfigKeys, family: Family) -> Architecture:
    for key in _REQUIRED:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"{key} is {config.get(key)!r}, and must be a whole number above 0")
    if config["num_hidden_layers"] > _MOST_LAYERS:
        raise ValueError(f"it has over {_MOST_LAYERS:,} layers")
    heads, rope = config["num_attention_heads"], _rope(config)
    fields = {"kv_heads": heads, "head_dim": config["hidden_size"] // heads, "norm_eps": 1e-6, "tied": False}
    fields |= {ours: config[theirs] for ours, theirs in CONFIG_KEYS.items() if config.get(theirs) is not None}
    fields |= {
        "family": config["model_type"],
        "rope_theta": (config | rope).get("rope_theta", 10_000.0),
        "rope_scaling": rope if rope["rope_type"] == "llama3" else None,
        **family.always,
    }
    for option in family.options:
        fields |= option.read(config)
    shape = msgspec.convert(fields, Architecture)
    if shape.heads % shape.kv_heads:
        raise ValueError(f"num_key_value_heads, {shape.kv_heads}, does not divide num_attention_heads, {shape.heads}")
    if shape.head_dim % 2:
        raise ValueError(f"RoPE needs an even head_dim, and it is {shape.head_dim}")
    return shape
