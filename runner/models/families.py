"""The families of `transformers` models that the decoder computes, and their names for its sizes and weights."""

from typing import Any, NamedTuple

from schemas.run import Architecture


class Family(NamedTuple):
    """`fixed` is what its config must say, where it says anything. An export writes it out."""

    model_class: str
    fixed: dict[str, Any]


# By `model_type`.
FAMILIES = {"llama": Family("LlamaForCausalLM", {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False})}

# What the decoder takes for granted of any family. A config that says otherwise is refused.
ASSUMED = {"sliding_window": None, "quantization_config": None, "partial_rotary_factor": 1.0, "rope_interleaved": False}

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
_LAYER_NAMES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "feed_forward_norm": ["post_attention_layernorm"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def weight_names(shape: Architecture) -> dict[str, list[str]]:
    """Map each of our weights to those of theirs that it stacks."""
    names = {"embedding": ["model.embed_tokens"], "norm": ["model.norm"]}
    if not shape.tied:
        names["head"] = ["lm_head"]
    for layer in range(shape.layers):
        for ours, theirs in _LAYER_NAMES.items():
            names[f"layers.{layer}.{ours}"] = [f"model.layers.{layer}.{name}" for name in theirs]
    return {f"{ours}.weight": [f"{name}.weight" for name in theirs] for ours, theirs in names.items()}
