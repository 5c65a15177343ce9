"""A user's model, from `--model package.module:factory`. It gets `(inputs, positions, mask)` and returns logits."""

import importlib
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from formats.imports import importing_from
from runner.data.objectives import IGNORE
from runner.models.attention import VisibleKeys, dense_mask, visible_in_text
from runner.models.model import MicroBatch, Model, Predictor
from schemas.errors import SettingsError


class CustomModel(Model):
    draws_random_numbers = True

    def __init__(self, factory: str, vocab_size: int, seq_len: int) -> None:
        with importing_from(os.getcwd()):
            super().__init__(_call_factory(factory, vocab_size, seq_len))
        self._seq_len = seq_len

    def forward(self, batch: MicroBatch) -> Tensor:
        return self._loss(batch, "sum")

    def token_losses(self, batch: MicroBatch) -> Tensor:
        return self._loss(batch, "none")

    def predictor(self, prefix_length: int, device: torch.device) -> Predictor:
        """Read the last row's worth of tokens again at each call."""

        def predict(ids: list[int]) -> Tensor:
            start = max(len(ids) - self._seq_len, 0)
            inputs = torch.tensor([ids[start:]], device=device)
            positions = torch.arange(inputs.shape[1], device=device)[None]
            return self._logits(inputs, positions, visible_in_text(inputs, prefix_length - start))[0, -1]

        return predict

    def _logits(self, inputs: Tensor, positions: Tensor, visible: VisibleKeys | None) -> Tensor:
        logits: Tensor = self.network(inputs, positions, dense_mask(visible, inputs.shape[1]) if visible else None)
        return logits

    def _loss(self, batch: MicroBatch, reduction: str) -> Tensor:
        with self._autocast(batch):
            logits = self._logits(batch.inputs, batch.positions, batch.visible()).flatten(0, 1).float()
            return F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORE, reduction=reduction)

    def _compile_parts(self) -> None:
        self.network.compile(dynamic=False)


def _call_factory(factory: str, vocab_size: int, seq_len: int) -> nn.Module:
    module, _, name = factory.partition(":")
    try:
        make = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"--model {factory} cannot be imported: {error}. Install it, or run from the folder that has it."
        ) from None
    network = make(vocab_size=vocab_size, seq_len=seq_len)
    if not isinstance(network, nn.Module):
        raise SettingsError(f"--model {factory} returned {type(network).__name__}. It must return a torch.nn.Module.")
    return network
