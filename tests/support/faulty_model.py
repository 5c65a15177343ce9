"""`--model tests.support.faulty_model:build`: a small model whose last rank meets the fault that FAULT names."""

import atexit
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch import nn

from runner.train.ranks import world
from schemas.errors import RunError

MODEL = "tests.support.faulty_model:build"


def _hang(what):
    print(f"hanging in {what}", file=sys.stderr, flush=True)
    time.sleep(600)


def _spoil_shards(data, cut):
    for path in Path(data).glob("shards/*"):
        with open(path, "r+b") as file:
            file.seek(4096)
            if cut:
                file.truncate()
            else:
                file.write(bytes(path.stat().st_size // 2))


class Faulty(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        self.fault, self.passes, self.validation_passes = os.environ.get("FAULT") if is_last else None, 0, 0

    def forward(self, inputs, positions, mask):
        self.passes += 1
        if self.fault == "error" and self.passes == 3:
            raise RunError("The model broke.")
        if self.fault == "bug" and self.passes == 3:
            raise ZeroDivisionError
        if self.fault == "full disk" and self.passes in (3, 30):  # From the one pass to the other, no file can grow.
            resource.setrlimit(resource.RLIMIT_FSIZE, (0 if self.passes == 3 else -1, -1))
        if self.fault in ("cut shards", "overwrite shards") and self.passes == 20:
            _spoil_shards(os.environ["FAULT_DATA"], self.fault == "cut shards")
        if not self.training:
            self.validation_passes += 1
            if self.fault == "signal in validation" and self.validation_passes == 2:
                signal.raise_signal(signal.SIGTERM)
        return self.layers(inputs)

    def state_dict(self, *arguments, **options):
        if self.fault == "signal in save":
            signal.raise_signal(signal.SIGTERM)
        return super().state_dict(*arguments, **options)


def build(vocab_size, seq_len):
    if os.environ.get("HANG_ON_LEAVING"):  # As nccl can, while another rank is inside a collective.
        dist.destroy_process_group = lambda: _hang("destroy")
        world._abort_process_group = lambda: _hang("abort")
        world._ABORT_SECONDS = 0.1
        atexit.register(_hang, "exit")
    return Faulty(vocab_size)
