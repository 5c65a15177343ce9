"""The families of `transformers` models that the decoder computes, and their names for its sizes and weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

from schemas.run import Architecture

ConfigKeys = dict[str, Any]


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
    fixed: ConfigKeys
    defaults: ConfigKeys
    always: ConfigKeys
    options: tuple[Option, ...]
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
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

# By `model_type`.
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM", fixed={"mlp_bias": False, "sliding_window": None}, defaults={}, always={}, options=(_BIAS,)
    ),
    "mistral": Family(
        "MistralForCausalLM",
        fixed={"layer_types": None},
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        always={},
        options=(_WINDOW,),
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        fixed={},
        defaults=_QWEN_DEFAULTS,
        always={"qkv_bias": True},
        options=(_WINDOW_BY_LAYER,),
        forced_split=r"\p{L}+|\p{N}| ?",
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        fixed={},
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        always={"qk_norm": True},
        options=(_BIAS, _WINDOW_BY_LAYER),
    ),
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
