"""The manual's way to benchmark accuracy: `runner export`, then lm-evaluation-harness. `make test-peers` runs this."""

import json
import os
import re
import shlex
import subprocess

import pytest

import tokenmill
from tests.support.commands import runner
from tests.support.files import ROOT, TOKENIZER, put, stories


def test_the_harness_scores_an_exported_model_as_the_runner_does(trained, tmp_path):
    """Each story's opening has to be told from the same words backwards."""
    openings = list(dict.fromkeys(story.split(". ")[0] for story in stories(40)))
    items = [{"choices": [" ".join(text.split()[::-1]), text], "label": 1} for text in openings]
    task = {
        "task": "openings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(put(tmp_path / "items.jsonl", items))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "target_delimiter": "",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    put(tmp_path / "tasks/openings.yaml", json.dumps(task).encode())
    assert runner("export", trained, "--output", tmp_path / "out/model").ok
    _, *arguments = shlex.split(re.search(r"^lm_eval .*", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE)[0])
    arguments[arguments.index("--tasks") + 1] = "openings"
    arguments += ["--include_path", "tasks", "--device", "cpu", "--log_samples", "--output_path", "results"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    subprocess.run([ROOT / ".venv-harness/bin/lm_eval", *arguments], cwd=tmp_path, env=os.environ | offline, check=True)

    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())
    assert results["results"]["openings"]["acc,none"] == 1
    samples = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines())
    theirs = -sum(float(sample["filtered_resps"][1][0]) for sample in samples)
    flags = {"tokenizer": TOKENIZER, "bos": "<|endoftext|>", "eos": "none"}  # The harness starts from that token.
    data = tokenmill.pack(put(tmp_path / "openings.jsonl", openings), output=tmp_path / "data", **flags)
    ours = tokenmill.evaluate(trained, data.url, split="train", packing="whole")
    assert theirs == pytest.approx(ours.loss * ours.tokens, rel=1e-3)
