"""Architectures of the built-in decoder: the named presets, and the `config.json` of each `transformers` family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from formats.storage.model_files import ModelFiles
from schemas.errors import RunError
from schemas.run import Architecture
from schemas.train import is_config_file, preset_name

ConfigKeys = dict[str, Any]
_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_MOST_LAYERS = 10_000


class Option(NamedTuple):
    """A part of the shape that a family's config sets: `read` gives our fields from its keys, and `write` the keys."""

    read: Callable[[ConfigKeys], ConfigKeys]
    write: Callable[[Architecture], ConfigKeys]


class Family(NamedTuple):
    """`fixed` is what its config must say, where it says anything, and `defaults` what counts where it does not.

    `always` has the fields of `Architecture` that are the same in all its models. `AutoTokenizer` loads some
    families' tokenizers with a `forced_split`, whatever their files say: this is a telling part of its pattern.
    """

    model_class: str
    options: tuple[Option, ...]
    fixed: ConfigKeys = {}
    defaults: ConfigKeys = {}
    always: ConfigKeys = {}
    forced_split: str = ""


def _read_bias(config: ConfigKeys) -> ConfigKeys:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias") or False)


def _read_window(config: ConfigKeys) -> ConfigKeys:
    return _sliding(config["sliding_window"], list(range(config["num_hidden_layers"])))


def _read_window_by_layer(config: ConfigKeys) -> ConfigKeys:
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    if kinds is None:
        return _sliding(window, list(layers[config["max_window_layers"] :]))
    if len(kinds) != len(layers) or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ValueError("layer_types must be full_attention or sliding_attention, for each layer")
    return _sliding(window, [layer for layer in layers if kinds[layer] == "sliding_attention"])


def _sliding(window: int | None, layers: list[int]) -> ConfigKeys:
    return {"sliding_window": window, "sliding_layers": layers} if window is not None and layers else {}


def _write_window_by_layer(shape: Architecture) -> ConfigKeys:
    is_sliding = [layer in shape.sliding_layers for layer in range(shape.layers)]
    return {
        "use_sliding_window": any(is_sliding),
        "sliding_window": shape.sliding_window,
        "max_window_layers": min(shape.sliding_layers, default=shape.layers),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in is_sliding],
    }


_BIAS = Option(_read_bias, lambda shape: {"attention_bias": shape.qkv_bias})
_WINDOW = Option(_read_window, lambda shape: {"sliding_window": shape.sliding_window})
_WINDOW_BY_LAYER = Option(_read_window_by_layer, _write_window_by_layer)
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN2 = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3 = _QWEN2 | {"head_dim": 128}

# By `model_type`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", (_BIAS,), fixed={"mlp_bias": False, "sliding_window": None}),
    "mistral": Family("MistralForCausalLM", (_WINDOW,), fixed={"layer_types": None}, defaults=_MISTRAL),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        (_WINDOW_BY_LAYER,),
        defaults=_QWEN2,
        always={"qkv_bias": True},
        forced_split=r"\p{L}+|\p{N}| ?",
    ),
    "qwen3": Family("Qwen3ForCausalLM", (_BIAS, _WINDOW_BY_LAYER), defaults=_QWEN3, always={"qk_norm": True}),
}

# What the decoder takes for granted of any family. A config that says otherwise is refused.
ASSUMED = {"hidden_act": "silu", "quantization_config": None, "partial_rotary_factor": 1.0, "rope_interleaved": False}

CONFIG_KEYS = {
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "feed_forward": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "context": "max_position_embeddings",
}
_QKV = ("q_proj", "k_proj", "v_proj")


def weight_names(shape: Architecture) -> dict[str, list[str]]:
    """Map each of our weights to those of theirs that it stacks."""
    names = {"embedding.weight": ["model.embed_tokens.weight"], "norm.weight": ["model.norm.weight"]}
    if not shape.tied:
        names["head.weight"] = ["lm_head.weight"]
    for layer in range(shape.layers):
        for ours, theirs in _names_in_a_layer(shape).items():
            names[f"layers.{layer}.{ours}"] = [f"model.layers.{layer}.{name}" for name in theirs]
    return names


def _names_in_a_layer(shape: Architecture) -> dict[str, list[str]]:
    names = {
        "attention_norm.weight": ["input_layernorm.weight"],
        "qkv.weight": [f"self_attn.{part}.weight" for part in _QKV],
        "out.weight": ["self_attn.o_proj.weight"],
        "feed_forward_norm.weight": ["post_attention_layernorm.weight"],
        "gate.weight": ["mlp.gate_proj.weight"],
        "up.weight": ["mlp.up_proj.weight"],
        "down.weight": ["mlp.down_proj.weight"],
    }
    if shape.qkv_bias:
        names["qkv.bias"] = [f"self_attn.{part}.bias" for part in _QKV]
    if shape.out_bias:
        names["out.bias"] = ["self_attn.o_proj.bias"]
    if shape.qk_norm:
        names |= {"query_norm.weight": ["self_attn.q_norm.weight"], "key_norm.weight": ["self_attn.k_norm.weight"]}
    return names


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
    return PRESETS[preset_name(model)]


def preset_like(shape: Architecture) -> Preset:
    """Give a shape the settings of the preset that is nearest to it in width."""
    by_width = {preset.architecture.hidden: preset for preset in PRESETS.values() if preset.architecture}
    nearest = min(by_width, key=lambda width: max(width / shape.hidden, shape.hidden / width))
    return by_width[nearest]._replace(architecture=shape)
