"""Each family's logits against those of `transformers`, on small random models, in and out."""

import json
from functools import partial

import pytest
import torch
import transformers

from runner.train.pretrained import open_pretrained
from tests.support.commands import pack, runner
from tests.support.files import TOKENIZER, put, stories
from tests.support.runs import train
from tokenmill import open_dataset

SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}
CONFIGS = [
    {"model_type": "llama", "attention_bias": True},
    {"model_type": "mistral", "sliding_window": 7, "head_dim": 16},
    {"model_type": "mistral", "sliding_window": None},
    {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 7, "max_window_layers": 1},
    {"model_type": "qwen2", **SLIDING, "max_window_layers": 1, "rope_theta": 1e6},
    {"model_type": "qwen3"},
    {"model_type": "qwen3", "head_dim": 8, "attention_bias": True, **SLIDING}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
]
INPUTS = torch.randint(500, (2, 40), generator=torch.Generator().manual_seed(0))


def our_logits(location):
    return open_pretrained(str(location)).model().network(INPUTS, torch.arange(40).expand(2, -1), None)


def their_logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model(INPUTS).logits


def assert_close(first, second):
    assert first.std() > 0.1
    torch.testing.assert_close(first, second, atol=1e-3, rtol=0)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_a_model_comes_in_is_trained_and_goes_out(story_data, tmp_path, config):
    torch.manual_seed(0)
    vocab_size = open_dataset(story_data).vocab_size
    described = {"vocab_size": vocab_size, "eos_token_id": 0, **SIZES, **config}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**described))
    for weight in model.parameters():  # Biases start at 0 and norms at 1, where a mistake would not show.
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "theirs")
    expected = model(INPUTS).logits
    assert_close(our_logits(tmp_path / "theirs"), expected)
    put(tmp_path / "theirs/config.json", json.dumps(described).encode())  # It leaves the rest to their defaults.
    assert_close(our_logits(tmp_path / "theirs"), expected)

    predict = open_pretrained(str(tmp_path / "theirs")).model().predictor(0, torch.device("cpu"))
    assert_close(torch.stack([predict(INPUTS[0, :count].tolist()) for count in range(12, 41)]), expected[0, 11:])

    assert train(story_data, tmp_path / "run", "--init-from", tmp_path / "theirs", "--steps", 2, "--lr", 1e-2).ok
    assert runner("export", tmp_path / "run", "--output", tmp_path / "out").ok
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [type(model).__name__]
    assert_close(their_logits(tmp_path / "out"), our_logits(tmp_path / "run"))


@pytest.mark.parametrize("config", CONFIGS[1::2], ids=lambda config: config["model_type"])
def test_a_config_file_is_trained_from_scratch_and_goes_out_with_its_tokenizer(story_data, tmp_path, config):
    file = put(tmp_path / "shape.json", json.dumps(SIZES | config).encode())
    assert train(story_data, tmp_path / "run", "--model", file, "--steps", 4, "--objective", "fim").ok
    assert not runner("export", tmp_path / "run", "--output", tmp_path / "out").ok.err
    assert_close(their_logits(tmp_path / "out"), our_logits(tmp_path / "run"))
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), open_dataset(story_data)
    text = stories(1)[0] + " 12345"
    assert tokenizer(text).input_ids == open_pretrained(str(tmp_path / "run")).tokenizer.encode(text).tolist()
    for trusts in (True, False):
        load = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=trusts)
        load(tmp_path / "out").save_pretrained(tmp_path / f"saved-{trusts}")
        assert load(tmp_path / f"saved-{trusts}")(text) == tokenizer(text)
    assert tokenizer("<|fim_prefix|><|fim_middle|>").input_ids == [data.vocab_size, data.vocab_size + 2]


def test_a_qwen_with_its_own_tokenizer_and_spare_embeddings_is_fine_tuned_for_fim(tmp_path):
    """As in the published models, its markers are added tokens that are not special."""
    sample = json.loads(TOKENIZER.read_text())["model"]
    tokenizer = transformers.Qwen2Tokenizer(vocab=sample["vocab"], merges=list(map(tuple, sample["merges"])))
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    tokenizer.save_pretrained(tmp_path / "qwen")
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=640, **SIZES)).save_pretrained(tmp_path / "qwen")
    source, data = put(tmp_path / "a.jsonl", stories(20)), tmp_path / "data"
    assert pack(source, data, tokenizer=tmp_path / "qwen").ok
    assert train(data, tmp_path / "run", "--init-from", tmp_path / "qwen", "--objective", "fim", "--steps", 2).ok
    assert f" {len(tokenizer) - 2}" in runner("batch", tmp_path / "run", "--step", 1, "--ids").ok.out
    assert runner("export", tmp_path / "run", "--output", tmp_path / "out").ok.err == ""
    assert their_logits(tmp_path / "out").shape[-1] == 640
    exported, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "<|fim_prefix|>an otter 123"
    assert (len(exported), exported(text).input_ids) == (len(tokenizer), tokenizer(text).input_ids)
