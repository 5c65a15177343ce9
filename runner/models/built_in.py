"""The built-in decoder as a `Model`. Its head and loss are fused, so only a chunk of the logits exists at a time."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.objectives import IGNORE
from runner.models.attention import visible_in_text
from runner.models.decoder import Decoder, Past
from runner.models.model import MicroBatch, Model, Predictor

# A GPU wants large matrices; a CPU wants them near its cache.
LOGITS_AT_ONCE = {"cuda": 1 << 28, "cpu": 1 << 23}

ChunkLoss = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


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

    def _compiler_settings(self, batch: MicroBatch) -> Any:
        """Change two of the compiler's settings for one pass. On CUDA a mask is compiled even where nothing else is."""
        if not (self._has_fixed_shapes or batch.inputs.is_cuda):
            return contextlib.nullcontext()
        # DDP would cut each layer into a graph for each bucket of gradients. And every model in a process counts
        # toward one limit of recompiles, 8 by default, past which a layer runs uncompiled.
        return torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=256)

    def _compile_parts(self) -> None:
        """Compile layer by layer: one graph serves them all, and DDP's hooks fire between them."""
        self._chunk_loss = torch.compile(loss_of_chunk, dynamic=False)
        self._has_fixed_shapes = True
        for part in (*self.network.layers, self.network.norm):
            part.compile(dynamic=False)


def loss_of_chunk(logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Give the summed loss, and its gradient in rows with a target. Columns past `vocab_size` are padding."""
    scores, labels = logits.float(), targets.clamp(min=0)[:, None]
    if not torch.compiler.is_compiling():  # In place, since each pass over the logits is a trip to memory.
        scores[:, vocab_size:] = -torch.inf
        chosen = torch.log_softmax(scores, 1, out=scores).gather(1, labels)
        gradient = scores.exp_().scatter_(1, labels, chosen.exp() - 1)
    else:  # As one expression, which becomes a kernel that never stores a float32 logit.
        columns = torch.arange(scores.shape[1], device=scores.device)
        scores = scores.masked_fill(columns >= vocab_size, -torch.inf).log_softmax(1)
        chosen, gradient = scores.gather(1, labels), scores.exp() - (columns == labels).float()
    return -torch.where(targets != IGNORE, chosen[:, 0], 0).sum(), gradient.to(logits.dtype)


class _HeadLoss(torch.autograd.Function):
    """The head and the loss together. Both gradients are made in the forward pass, so no logit is kept or redone."""

    @staticmethod
    def forward(
        context: Any, features: Tensor, weight: Tensor, targets: Tensor, chunk_loss: ChunkLoss, learning: bool
    ) -> Tensor:
        device, vocab_size = features.device.type, len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        head = weight.to(dtype)
        if device == "cuda":  # Tensor cores need aligned sizes.
            head = F.pad(head, (0, 0, 0, -vocab_size % 128))
        total, pieces = features.new_zeros((), dtype=torch.float32), []
        head_gradient = torch.zeros_like(head, dtype=torch.float32) if learning else total
        rows = max(LOGITS_AT_ONCE[device] // len(head) // 128, 1) * 128
        logits = head.new_empty(min(rows, len(features)), len(head))  # One buffer: fresh memory costs page faults.
        for hidden, chunk_targets in zip(features.to(dtype).split(rows), targets.split(rows), strict=True):
            chunk_logits = torch.mm(hidden, head.T, out=logits[: len(hidden)])
            loss, gradient = chunk_loss(chunk_logits, chunk_targets, vocab_size)
            total += loss
            if learning:
                counted = (chunk_targets != IGNORE)[:, None]
                pieces.append(gradient @ head * counted)
                if dtype == torch.float32:
                    head_gradient.addmm_(gradient.T, hidden * counted)
                else:
                    head_gradient += gradient.T @ (hidden * counted)
        if learning:
            context.save_for_backward(torch.cat(pieces).to(features.dtype), head_gradient[:vocab_size])
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = context.saved_tensors
        return features * scale, weight * scale, None, None, None


def head_loss(features: Tensor, weight: Tensor, targets: Tensor, chunk_loss: ChunkLoss) -> Tensor:
    """Sum the cross-entropy of a linear head. `chunk_loss` is `loss_of_chunk`, or that compiled."""
    apply: Callable[..., Tensor] = _HeadLoss.apply
    return apply(features, weight, targets, chunk_loss, torch.is_grad_enabled())


def head_losses(features: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Give each target's cross-entropy under a linear head, for evaluation."""
    rows = max(LOGITS_AT_ONCE[features.device.type] // len(weight), 1)
    losses = [
        F.cross_entropy(F.linear(hidden, weight).float(), chunk_targets, ignore_index=IGNORE, reduction="none")
        for hidden, chunk_targets in zip(features.split(rows), targets.split(rows), strict=True)
    ]
    return torch.cat(losses)
