"""`runner train` and `export` on one rank."""

import io
import json
import math
import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F

from examples import own_loop
from runner import cli
from runner.models.configs import PRESETS
from runner.models.decoder import Decoder
from runner.train.pretrained import open_pretrained
from tests.support.commands import losses, metrics, pack, runner
from tests.support.files import CHATML_FLAGS, ROOT, SAMPLE, SENTENCEPIECE, STORIES, put, stories
from tests.support.runs import TINY, last_state, train, train_arguments
from tokenmill import Loader, open_dataset


def test_the_loop_is_a_plain_adamw_loop_over_the_loader(story_data, tmp_path):
    assert train(
        story_data, tmp_path, "--steps", 6, "--warmup", 2, "--lr", "1e-2", "--seed", 5, *TINY, "--micro-batch-size", 4
    ).ok
    torch.manual_seed(5)
    loader = Loader(story_data, 32, 6, seed=5)
    model = Decoder(PRESETS["tiny"].architecture, loader.vocab_size)
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1)} for weight in model.parameters()]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    rates = [5e-3, 1e-2, *(1e-3 + 9e-3 * (1 + math.cos(math.pi * done / 4)) / 2 for done in range(1, 5))]
    for step, rate in enumerate(rates):
        batch = loader[step]
        loss = F.cross_entropy(model(batch.inputs, batch.positions, None).flatten(0, 1), batch.targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)
    assert losses(tmp_path, "lr") == pytest.approx(rates)


def test_it_learns_and_keeps_a_record(trained):
    lines = metrics(trained)
    assert [line["step"] for line in lines] == list(range(1, 151))
    assert [line["step"] for line in lines if "val_loss" in line] == [50, 100, 150]
    assert lines[149]["val_loss"] < lines[49]["val_loss"] < lines[0]["loss"] / 2
    assert {"grad_norm", "tokens_per_second", "data_wait"} < lines[0].keys()
    paths = [
        element.get("d") for element in ElementTree.parse(trained / "loss.svg").iter() if element.get("fill") == "none"
    ]
    assert [path.count("L") for path in paths] == [150, 3]


def test_epochs_see_each_target_once_and_end_in_validation(pair_data, tmp_path):
    plan = train(pair_data, tmp_path, "--epochs", 2, "--seq-len", 64, "--schedule", "wsd", "--tensorboard").ok.out
    (pairs,), steps, lines = open_dataset(pair_data).batches(), len(Loader(pair_data, 64, 6)), metrics(tmp_path)
    assert [(line["step"], line["tokens"]) for line in lines if "val_loss" in line] == [
        (steps * n, pairs.targets.sum() * n) for n in (1, 2)
    ]
    assert f"padding {1 - (len(pairs.tokens) - len(pairs)) / (steps * 6 * 64):.2%}" in plan
    assert (lines[steps]["lr"], lines[-1]["lr"]) == pytest.approx((3e-3, 3e-4))
    assert b"grad_norm" in next(tmp_path.glob("tensorboard/events*")).read_bytes()


def test_a_dry_run_prints_the_plan_of_the_real_one_and_writes_nothing(story_data, pair_data, tmp_path):
    flags = ("--tokens", 1000, "--seq-len", 20, "--weights", "2,1", "--overlong", "drop")
    plan = train([story_data, pair_data], tmp_path / "run", *flags, "--dry-run").ok.out
    assert not (tmp_path / "run").exists()
    overlong = sum(len(ids) > 21 for ids in open_dataset(pair_data))
    for part in ("9 of 6 x 20", "epochs", "parameters", "memory", f"{overlong} documents longer than a row: dropped"):
        assert part in plan
    assert train([story_data, pair_data], tmp_path / "run", *flags).ok.out.startswith(plan)
    validation = metrics(tmp_path / "run")[-1]["validation"]
    assert [scores["url"] for scores in validation] == [
        str(story_data),
        str(pair_data),
    ]


def test_the_plan_says_when_a_model_for_a_gpu_would_train_on_the_cpu(story_data, tmp_path, monkeypatch):
    def plan(*flags):
        return train(story_data, tmp_path, "--dry-run", *flags).ok.out

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for model in ("125m", "350m", "1b"):
        assert "trains on the CPU, since torch finds no GPU" in plan("--model", model, "--device", "auto")
    assert "trains on the CPU\n" in plan("--model", "125m", "--device", "cpu")
    assert "warning" not in plan("--model", "small", "--device", "auto")
    for part in ("8 (cuda, bf16, compiled)", "would be refused"):
        assert part in plan("--model", "125m", "--device", "cuda", "--nproc", 8)


def test_mistakes_are_refused_before_step_1(story_data, trained, tmp_path):
    train(STORIES, tmp_path / "run").refused("raw JSONL", "tokenmill pack")
    other = tmp_path / "other"
    assert pack(put(tmp_path / "a.jsonl", stories(9)), other, tokenizer=SENTENCEPIECE).ok
    for data, flags in (
        ([story_data, other], ()),
        (story_data, ("--val-data", other)),
        (other, ("--init-from", trained)),
    ):
        train(data, tmp_path / "run", *flags).refused("vocabularies", "disagree")
    runner("eval", trained, other, "--split", "train").refused("disagree")
    train(story_data, tmp_path / "run", "--model", "tinny").refused("Did you mean tiny")
    train(story_data, tmp_path / "run", "--model", "nowhere:build").refused("cannot be imported")
    train(story_data, tmp_path / "run", "--steps", 5, "--warmup", 5).refused("--warmup")
    train(story_data, story_data).refused("is a dataset")
    assert not (tmp_path / "run/run.json").exists()


def test_after_a_failed_run_the_built_in_model_and_then_a_users_own_train_in_one_process(
    story_data, pair_data, tmp_path, monkeypatch
):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    codes = []
    for name, flags in {
        "failed": ("--lr", "1e30"),
        "ours": (),
        "own": ("--model", "examples.own_model:build", "--lr", 0.01),
    }.items():
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, train_arguments([story_data, pair_data], tmp_path / name, "--steps", 30, *flags))))
        codes.append(stop.value.code)
        assert sys.stderr is screen
    assert codes == [1, 0, 0]
    assert (
        screen.getvalue().count("\x1b[?25l") == screen.getvalue().count("\x1b[?25h") == 3
    )  # The cursor is given back.
    assert losses(tmp_path / "own")[-1] < losses(tmp_path / "own")[0] - 2
    assert runner("sample", tmp_path / "own", "--prompt", "The", "--max-tokens", 40).ok.out.startswith("The")
    runner("export", tmp_path / "own", "--output", tmp_path / "exported").refused("model of your own")


def test_the_plain_loop_example(story_data):
    history = own_loop.main(str(story_data))
    assert history[-1] < history[0] / 2


def test_from_pretraining_to_chat_with_a_tokenizer_that_has_no_template(trained, chat_data, tmp_path):
    runner("sample", trained, "--chat", "--prompt", "Hi").refused("no chat template")
    runner("eval", trained, chat_data).refused("--init-from")
    assert train(chat_data, tmp_path / "start", "--init-from", trained, "--seq-len", 64, "--steps", 1, "--lr", 0).ok
    old, grown = (last_state(run)["embedding.weight"] for run in (trained, tmp_path / "start"))
    assert torch.equal(grown[:-2], old)
    assert train(chat_data, tmp_path / "chat", "--init-from", trained, "--seq-len", 64, "--steps", 60, "--lr", 3e-3).ok
    question = json.loads((SAMPLE / "chats.jsonl").read_text().splitlines()[0])["messages"][0]["content"]
    assert re.fullmatch(
        r"By the [a-z ]+\.\n",
        runner("sample", tmp_path / "chat", "--chat", "--prompt", question, "--temperature", 0).ok.out,
    )
    assert "assistant\n[target|By the" in runner("batch", tmp_path / "chat", "--step", 1).ok.out


def test_an_export_is_the_same_model_with_its_sentinels_and_lower_casing(tmp_path):
    data, run, exported = tmp_path / "data", tmp_path / "run", tmp_path / "exported"
    assert pack(put(tmp_path / "a.jsonl", stories(30)), data, "--lowercase", "--val-fraction", 0.2, *CHATML_FLAGS).ok
    assert train(data, run, "--steps", 3, "--objective", "span", "--seq-len", 64).ok
    assert runner("export", run, "--output", exported).ok
    runner("export", run, "--output", exported).refused("--overwrite")
    model = open_pretrained(str(exported))
    assert model.tokenizer.engine.vocabulary[-5:] == ["<|im_end|>", "<span_sep>", "<span_0>", "<span_1>", "<span_2>"]
    assert (model.vocab_size, model.tokenizer.decode(model.tokenizer.encode("The"))) == (
        len(model.tokenizer.engine.vocabulary),
        "the",
    )
    scores = runner("eval", exported, data, "--objective", "span", "--seq-len", 64, "--json").json
    assert scores["loss"] == pytest.approx(metrics(run)[-1]["val_loss"], rel=1e-6)
    assert runner("sample", run, "--prompt", "The OTTER").ok.out.startswith("the otter")
    assert "<span_0>" in runner("batch", run, "--step", 1).ok.out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"model_type": "qwen2"}, "k_proj.bias is missing"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"num_hidden_layers": 1}, "is extra"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"intermediate_size": 8}, "do not fit"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(trained, story_data, tmp_path, change, cause):
    assert runner("export", trained, "--output", tmp_path).ok
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    train(story_data, tmp_path / "run", "--init-from", tmp_path, "--steps", 1).refused(cause)


def test_the_golden_run_opens_and_resumes(tmp_path):
    run, data = shutil.copytree(ROOT / "tests/golden/run", tmp_path / "run"), ROOT / "tests/golden/dataset"
    recorded = losses(run)
    flags = (
        "--init-from",
        "start",
        "--seq-len",
        8,
        "--batch-size",
        1,
        "--steps",
        6,
        "--lr",
        0.05,
        "--objective",
        "prefix",
    )
    assert train(data, run, *flags).ok
    assert losses(run)[:3] == recorded
    assert losses(run) == pytest.approx(json.loads((ROOT / "tests/golden/run-losses.json").read_text()), rel=1e-4)


def test_the_golden_run_of_version_4_resumes_with_its_extension_and_its_skip(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/golden")
    run = shutil.copytree("run-4", tmp_path / "run")
    flags = ("--model", "run-4-model.json", "--seq-len", 8, "--batch-size", 1, "--lr", 0.05, "--steps", 8)
    assert "Resuming from step 4" in train("dataset", run, *flags).ok.err
    assert losses(run) == pytest.approx(json.loads((ROOT / "tests/golden/run-4-losses.json").read_text()), rel=1e-4)
