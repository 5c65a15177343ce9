"""A signal's grace goes to the checkpoint."""

import os
import subprocess
import time

import pytest
import torch
import yaml

from runner.train.folder import Run
from tests.support.commands import finish, losses, metrics
from tests.support.faulty_model import MODEL
from tests.support.files import ROOT
from tests.support.runs import TORCHRUN, saved_steps, slow, train, train_arguments, train_forked


@pytest.mark.slow
def test_under_torchrun_a_store_may_take_longer_than_its_30_seconds(story_data, s3, s3_server):
    _, job = yaml.safe_load_all((ROOT / "deploy/kubernetes/train.yaml").read_text())
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    env = os.environ | {variable["name"]: variable["value"] for variable in variables if "value" in variable}
    arguments = train_arguments(story_data, f"{s3}/run", "--epochs", 999, "--save-every", 0)
    process = subprocess.Popen(
        [*TORCHRUN, *map(str, arguments)], cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert any(line.startswith("step 1/") for line in process.stderr)
    delays = [11, 11, 11]  # Each is short of the 15 s after which the client would try again.
    s3_server.fault = lambda method, path: time.sleep(delays.pop()) if method == "PUT" and delays else None
    s3_server.requests.clear()
    process.terminate()
    result = finish(process)
    written = [path.rpartition("/")[2] for method, path, _ in s3_server.requests if method == "PUT"]
    assert written.index("run.json") >= 3  # So the commit came after all the delays.
    (checkpoint,) = Run(f"{s3}/run").existing_state().checkpoints
    assert f"Saved step {checkpoint.step:,} of" in result.out
    steps = [line["step"] for line in metrics(f"{s3}/run")]
    assert steps == list(range(1, checkpoint.step + 1))


@pytest.mark.parametrize(("version", "warns"), [("2.11.0+cu128", True), ("2.12.0", False)])
def test_a_torchrun_too_old_for_a_longer_grace_is_named(story_data, tmp_path, monkeypatch, version, warns):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert ("Upgrade to torch 2.12" in train(story_data, tmp_path, "--steps", 1, "--eval-tokens", 32).ok.err) == warns


@pytest.mark.parametrize(("steps", "ranks"), [slow(6, 2), (3, 1)])
def test_a_signal_to_one_rank_cuts_a_validation_short_and_resuming_makes_it_up(story_data, tmp_path, steps, ranks):
    flags, run = ("--model", MODEL, "--steps", steps, "--eval-every", 3, "--micro-batch-size", 1), tmp_path / "run"
    assert train(story_data, tmp_path / "unbroken", *flags).ok
    stopped = train_forked(story_data, run, *flags, "--nproc", ranks, env={"FAULT": "signal in validation"})
    assert (stopped.code, saved_steps(run), losses(run, "val_loss")) == (143, [3], [])
    assert f"Saved step 3 of {steps}" in stopped.out
    assert "Finished" in train(story_data, run, *flags).ok.out
    assert [line.keys() for line in metrics(run)] == [line.keys() for line in metrics(tmp_path / "unbroken")]
    assert losses(run, "val_loss") == pytest.approx(losses(tmp_path / "unbroken", "val_loss"), rel=1e-4)


def test_a_signal_during_a_save_needs_no_second_one(story_data, tmp_path):
    assert (
        train_forked(story_data, tmp_path, "--model", MODEL, "--save-every", 4, env={"FAULT": "signal in save"}).code
        == 143
    )
    assert (saved_steps(tmp_path), len(metrics(tmp_path))) == ([4], 4)
