"""The built-in decoder as a `Model`."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.objectives import IGNORE
from runner.models.attention import visible_in_text
from runner.models.decoder import Decoder, Past
from runner.models.loss import ChunkLoss, head_loss, head_losses, loss_of_chunk
from runner.models.model import MicroBatch, Model, Predictor


class BuiltInModel(Model):
    network: Decoder
    draws_random_numbers = False

    def __init__(self, network: Decoder) -> None:
        super().__init__(network)
        self._chunk_loss: ChunkLoss = loss_of_chunk
        self._has_fixed_shapes = False

    def forward(self, batch: MicroBatch) -> Tensor:
        targets = batch.targets.flatten()
        with self._autocast(batch), self._compiler_settings(batch):
            features = self._features(batch)
            if not targets.is_cuda and not self._has_fixed_shapes:  # On a GPU this would wait for the device.
                features, targets = features[targets != IGNORE], targets[targets != IGNORE]
            return head_loss(features, self.network.head_weight, targets, self._chunk_loss)

    def token_losses(self, batch: MicroBatch) -> Tensor:
        with self._autocast(batch), self._compiler_settings(batch):
            return head_losses(self._features(batch), self.network.head_weight, batch.targets.flatten())

    def predictor(self, prefix_length: int, device: torch.device) -> Predictor:
        """Remember the keys and values of what was read, so that each later call reads one token."""
        pasts: list[Past] = [[] for _ in self.network.layers]

        def predict(ids: list[int]) -> Tensor:
            start = len(ids) - 1 if pasts[0] else 0
            inputs = torch.tensor([ids[start:]], device=device)
            positions = torch.arange(start, len(ids), device=device)[None]
            features = self.network.features(inputs, positions, visible_in_text(inputs, prefix_length - start), pasts)
            return F.linear(features[0, -1], self.network.head_weight)

        return predict

    def recompute_activations(self) -> bool:
        self.network.recompute = True
        return True

    def flops_a_token(self, seq_len: int) -> int:
        return self.network.flops_a_token(seq_len)

    def _features(self, batch: MicroBatch) -> Tensor:
        return self.network.features(batch.inputs, batch.positions, batch.visible()).flatten(0, 1)

    def _compiler_settings(self, batch: MicroBatch) -> contextlib.AbstractContextManager[object]:
        """Change two of the compiler's settings for one pass. On CUDA a mask is compiled even where nothing else is."""
        if not (self._has_fixed_shapes or batch.inputs.is_cuda):
            return contextlib.nullcontext()
        # DDP would cut each layer into a graph for each bucket of gradients. And every model in a process counts
        # toward one limit of recompiles, 8 by default, past which a layer runs uncompiled.
        settings: contextlib.AbstractContextManager[object] = torch._dynamo.config.patch(
            optimize_ddp=False, recompile_limit=256
        )
        return settings

    def _compile_parts(self) -> None:
        """Compile layer by layer: one graph serves them all, and DDP's hooks fire between them."""
        self._chunk_loss = torch.compile(loss_of_chunk, dynamic=False)
        self._has_fixed_shapes = True
        for part in (*self.network.layers, self.network.norm):
            part.compile(dynamic=False)
