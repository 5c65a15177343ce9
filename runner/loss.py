"""The summed cross-entropy of a micro-batch. For the built-in model, only a chunk of the logits exists at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.attention import block_mask, dense_mask
from runner.data.objectives import IGNORE
from runner.model import Decoder

# Logits at a time. A GPU wants large matrices; a CPU wants them near its cache.
CHUNK = {"cuda": 1 << 28, "cpu": 1 << 23}

ChunkLoss = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


class MicroBatch(NamedTuple):
    """`segments` and `prefix` are None for plain causal rows."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor
    segments: Tensor | None = None
    prefix: Tensor | None = None


def _chunk_loss(logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient in the rows that have a target. Columns past `vocab_size` are padding."""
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
        rows = max(CHUNK[device] // len(head) // 128, 1) * 128
        logits = head.new_empty(min(rows, len(features)), len(head))  # One buffer: fresh memory costs page faults.
        for hidden, own in zip(features.to(dtype).split(rows), targets.split(rows), strict=True):
            loss, gradient = chunk_loss(torch.mm(hidden, head.T, out=logits[: len(own)]), own, vocab_size)
            total += loss
            if learning:
                counted = (own != IGNORE)[:, None]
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


class Scorer(nn.Module):
    """A model with its loss: what DDP wraps. A user's model gets `(inputs, positions, mask)` and returns logits."""

    def __init__(self, model: nn.Module, bf16: bool = False, compiled: bool = False) -> None:
        super().__init__()
        self.model, self.bf16, self.fixed_shapes = model, bf16, compiled
        self._chunk_loss: ChunkLoss = torch.compile(_chunk_loss, dynamic=False) if compiled else _chunk_loss
        if compiled:  # Layer by layer: one graph serves them all, and DDP's hooks fire between them.
            for part in (*model.layers, model.norm) if isinstance(model, Decoder) else (model,):
                part.compile(dynamic=False)

    def forward(self, batch: MicroBatch) -> Tensor:
        model, inputs, targets = self.model, batch.inputs, batch.targets.flatten()
        masker = block_mask if inputs.is_cuda and isinstance(model, Decoder) else dense_mask
        mask = None if batch.segments is None or batch.prefix is None else masker(batch.segments, batch.prefix)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bf16):
            if not isinstance(model, Decoder):
                logits = model(inputs, batch.positions, mask)
                return F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORE, reduction="sum")
            features = model.features(inputs, batch.positions, mask).flatten(0, 1)
            if not inputs.is_cuda and not self.fixed_shapes:  # On a GPU this would wait for the device.
                features, targets = features[targets != IGNORE], targets[targets != IGNORE]
            apply: Callable[..., Tensor] = _HeadLoss.apply
            return apply(features, model.head_weight, targets, self._chunk_loss, torch.is_grad_enabled())
