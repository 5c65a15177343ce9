"""The stream under Lightning, the `Trainer` of transformers, and torchdata."""

import json
import subprocess
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

from runner.data import Loader
from tests.support.commands import pack
from tests.support.files import ROOT, put, stories
from tests.support.runs import TORCHRUN


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """In the examples, an epoch of it has 10 steps, and in the last the second rank has only padding."""
    folder = tmp_path_factory.mktemp("trainers")
    assert pack(put(folder / "a.jsonl", stories(132)), folder / "data").ok
    assert len(Loader(folder / "data", 64, 16)) == 10
    assert not Loader(folder / "data", 64, 16, rank=1, world_size=2)[9].segments.any()
    return folder / "data"


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_two_ranks_see_each_row_once_an_epoch_in_a_new_order_across_resumes(data, tmp_path, trainer):
    """It stops within the first epoch, at its end, and within the third."""
    command = [*TORCHRUN[:-1], "tests.support.trainers", trainer, data, tmp_path / "run", "5,10,25"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    of_ranks = [map(json.loads, (tmp_path / f"run-{rank}.jsonl").read_text().splitlines()) for rank in (0, 1)]
    steps = [first + second for first, second in zip(*of_ranks, strict=True)]
    loader = Loader(data, 64, 16)
    assert steps == [loader[step].inputs.tolist() for step in range(30)]
    epochs = [[row for step in steps[start : start + 10] for row in step] for start in (0, 10, 20)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_causal_model_gives_a_packed_batch_the_loss_of_its_examples_one_by_one(pair_data):
    loader = Loader(pair_data, 128, 2)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=loader.vocab_size, initializer_range=0.3, use_cache=False, **sizes)
    model, batch = transformers.LlamaForCausalLM(config), loader[0]
    assert batch.segments.max() > 1
    examples = batch.cu_seqlens.diff().tolist()
    logits = torch.cat([model(inputs[None]).logits[0] for inputs in batch.inputs.flatten().split(examples)])
    found = model(**next(iter(loader.stream(style="transformers")))).loss
    torch.testing.assert_close(found, F.cross_entropy(logits, batch.targets.flatten()))


@pytest.mark.parametrize("workers", [0, 3])
def test_torchdata_resumes_a_stream(data, workers):
    loader = Loader(data, 64, 16)
    first, second = (StatefulDataLoader(loader.stream(), batch_size=None, num_workers=workers) for _ in range(2))
    first.dataset.set_epoch(1)
    batches = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    batches += second
    assert [batch.inputs.tolist() for batch in batches] == [loader[step].inputs.tolist() for step in range(10, 20)]
