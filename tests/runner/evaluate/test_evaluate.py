"""`runner eval`, `sample` and `batch`."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from runner.train.pretrained import open_pretrained
from tests.support.commands import metrics, runner
from tests.support.files import stories
from tokenmill import Loader, open_dataset


def test_eval_counts_every_target_once_and_agrees_with_training(trained, story_data):
    model, total, count = open_pretrained(str(trained)).model().network, 0.0, 0
    for batch in Loader(story_data, 32, 16, split="val"):
        total += F.cross_entropy(
            model(batch.inputs, batch.positions, None).flatten(0, 1), batch.targets.flatten(), reduction="sum"
        ).item()
        count += int((batch.targets != -100).sum())
    found = runner("eval", trained, story_data, "--json", "--micro-batch-size", 5).json
    assert (found["tokens"], found["loss"]) == (count, pytest.approx(total / count, rel=1e-5))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert runner("eval", f"{trained}#100", story_data, "--json").json["loss"] == pytest.approx(
        metrics(trained)[99]["val_loss"], rel=1e-5
    )
    assert runner("eval", trained, story_data, "--json", "--eval-tokens", 320).json["tokens"] in range(289, 321)
    runner("eval", f"{trained}#7", story_data).refused("100, 150")


def test_greedy_sampling_follows_the_models_own_logits(trained):
    source = open_pretrained(str(trained))
    model, ids = source.model().network, source.tokenizer.encode("The shy otter").tolist()
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids]), torch.arange(len(ids))[None], None)[0, -1].argmax()))
    shown = runner("sample", trained, "--prompt", "The shy otter", "--temperature", 0, "--max-tokens", 8).ok.out
    assert shown == source.tokenizer.decode(ids) + "\n"
    assert " lived by the" in shown


def test_a_step_leads_back_to_its_files_and_lines(trained, story_data):
    rows, data = runner("batch", trained, "--step", 9).ok.out.split("\nrow ")[1:], open_dataset(story_data)
    batch = Loader(story_data, 32, 6)[8]
    for shown, inputs, targets in zip(rows, batch.inputs, batch.targets, strict=True):
        text = data.decode([*inputs, targets[-1]])
        assert f"{data.decode(inputs[:1])}[target|{data.decode(targets)}]" in shown
        assert text in "".join(
            stories()[int(line) - 1] + "<|endoftext|>" for line in re.findall(r"stories.jsonl, line (\d+)", shown)
        )
    runner("batch", trained, "--step", 0).refused("1 to 150")
