"""`--model CONFIG.json`, and sliding windows. `make test-compat` holds the families against `transformers`."""

import json

import pytest
import torch

from runner.models import decoder
from runner.models.configs import architecture_of, config_of
from runner.models.decoder import block_mask
from runner.train.pretrained import open_pretrained
from tests.support.commands import losses, runner
from tests.support.files import put
from tests.support.models import micro_batch, small_model
from tests.support.runs import train, train_forked

QWEN = {"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
QWEN |= {"num_attention_heads": 6, "num_key_value_heads": 2, "attention_bias": True}
QWEN |= {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


def config_file(folder, config):
    return put(folder / "Shape.JSON", json.dumps(config).encode())


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_shape_survives_its_config(family):
    config = QWEN | {"model_type": family, "max_position_embeddings": 64}
    shape = architecture_of(config | {"sliding_window": None} if family == "llama" else config, "it")
    assert architecture_of(config_of(shape, 100, 32), "it") == shape
    assert shape.sliding_layers == {"llama": (), "mistral": (0, 1)}.get(family, (1,))


def test_a_config_is_trained_on_any_ranks_and_its_run_outlives_the_file(story_data, tmp_path):
    file, run = config_file(tmp_path, QWEN), tmp_path / "run"
    flags = ("--model", file, "--steps", 8, "--eval-tokens", 64)
    assert train(story_data, tmp_path / "unbroken", *flags).ok
    assert train_forked(story_data, run, *flags, "--stop-after", 3, "--activation-checkpointing", ranks=2).ok
    config_file(tmp_path, QWEN | {"sliding_window": 6})
    train(story_data, run, *flags).refused("sliding_window")
    file.unlink()
    assert train(story_data, run, *flags).ok
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)
    assert train(story_data, tmp_path / "branch", "--fork", f"{run}#3", "--stop-after", 4).ok

    assert runner("export", run, "--output", tmp_path / "model").ok
    ours, exported = (open_pretrained(str(location)).weights() for location in (run, tmp_path / "model"))
    assert {"layers.1.qkv.bias", "layers.1.key_norm.weight"} <= ours.keys()
    torch.testing.assert_close(ours, exported)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "llama, mistral, qwen2, qwen3"),
        ({"hidden_size": None}, "hidden_size is None"),
        ({"num_hidden_layers": 10**12}, "over 10,000 layers"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"head_dim": 7}, "even head_dim"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"rope_scaling": "yarn"}, "yarn"),
    ],
)
def test_a_config_that_describes_no_such_model_is_refused(story_data, tmp_path, change, message):
    train(story_data, tmp_path / "run", "--model", config_file(tmp_path, QWEN | change)).refused(message, "Shape.JSON")


@pytest.mark.parametrize("options", [{"document_mask": True}, {"objective": "prefix"}])
def test_a_window_limits_what_a_token_sees_on_both_paths(request, monkeypatch, options):
    batch = micro_batch(request, "story_data", options)
    model = small_model(sliding_window=4, sliding_layers=(0, 1))
    with torch.no_grad():
        logits = model(batch.inputs, batch.positions, batch.visible())
        changed = model(batch.inputs.index_fill(1, torch.tensor([40]), 699), batch.positions, batch.visible())
        monkeypatch.setattr(decoder, "dense_mask", block_mask)
        flex = model(batch.inputs, batch.positions, batch.visible())
    torch.testing.assert_close(flex, logits, atol=1e-4, rtol=1e-4)
    affected = (changed != logits).any(2).any(0).nonzero()
    assert (affected.min() >= 40 - 6, affected.max()) == (True, 40 + 6)
