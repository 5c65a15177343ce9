"""Short training runs."""

import contextlib
import json
import os
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch

from formats.hashes import with_checksum
from runner.train.step import Trainer
from tests.support.commands import metrics, runner
from tests.support.files import ROOT
from tests.support.forks import fork

SMALL = ("--seq-len", 32, "--batch-size", 6, "--device", "cpu")
NARROW = ROOT / "tests/support/narrow.json"  # Its steps take a fifth of the time of `tiny`'s.
TINY = ("--model", "tiny")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "runner"]


def train_arguments(data, output, *flags):
    """The model is `NARROW`, unless the flags choose one."""
    model = () if {"--model", "--init-from", "--fork"} & {*flags} else ("--model", NARROW)
    return ["train", *(data if isinstance(data, list) else [data]), "--output", output, *SMALL, *model, *flags]


def train(*arguments):
    return runner(*train_arguments(*arguments))


def start_training(*arguments, **options):
    """Train in forked processes. The options are those of `Forked`."""
    return fork("runner", *train_arguments(*arguments), **options)


def train_forked(*arguments, **options):
    return start_training(*arguments, **options).finish()


def train_on(ranks, *arguments):
    """Train in this process, or on several forked ranks."""
    return train(*arguments) if ranks == 1 else train_forked(*arguments, ranks=ranks)


def saved_steps(run):
    path = run / "run.json"
    return [checkpoint["step"] for checkpoint in json.loads(path.read_text())["checkpoints"]] if path.exists() else []


def as_version_3(run):
    """Rewrite a run's state as the release that wrote version 3 would have it."""
    state = json.loads((run / "run.json").read_text())
    last = [{key: extension[key] for key in ("step", "lr")} for extension in state["extensions"][-1:]]
    kept = {key: state[key] for key in state if key not in ("checksum", "extensions", "eval_tokens", "init_checkpoint")}
    (run / "run.json").write_text(json.dumps(with_checksum(kept | {"version": 3, "extension": next(iter(last), None)})))
    (run / "run-copy.json").unlink()


def last_state(run):
    """The latest checkpoint's weights and optimizer state."""
    files = sorted(run.glob(f"checkpoints/{saved_steps(run)[-1]:08}-*"))
    return {name: value for path in files for name, value in safetensors.torch.load_file(path).items()}


def record(run):
    return [[line.get(key) for key in ("step", "loss", "lr", "tokens", "val_loss")] for line in metrics(run)]


def same_bits(first, second):
    a, b = last_state(first), last_state(second)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def run_in_turn(commands, folder):
    """As one rank, run a command that fails and then others. Each must release its process group."""
    for number, arguments in enumerate(commands):
        os.environ["TOKENMILL_RENDEZVOUS"] = f"{folder}/store-{number}"
        result = runner(*arguments)
        assert (result.code, torch.distributed.is_initialized()) == (number == 0, False), result.err


def slow(*values):
    """A case of a parametrized test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@contextlib.contextmanager
def recorded_targets(inputs=None):
    """Collect each step's rows of targets, and of `inputs`, as the trainer gets them in this process."""
    seen, step = {}, Trainer.step

    def recording(trainer, number, batch, *arguments):
        seen[number] = [row for micro in batch for row in micro.targets.tolist()]
        if inputs is not None:
            inputs[number] = [row for micro in batch for row in micro.inputs.tolist()]
        return step(trainer, number, batch, *arguments)

    with mock.patch.object(Trainer, "step", recording):
        yield seen


def targets_of(loader, step):
    """A step's rows of targets, without those that only pad an epoch's last step."""
    batch = loader[step]
    return batch.targets[batch.segments[:, 0] > 0].tolist()
