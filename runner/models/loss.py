"""The built-in model's head and cross-entropy in one, so that only a chunk of the logits exists at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.objectives import IGNORE

# A GPU wants large matrices; a CPU wants them near its cache.
LOGITS_AT_ONCE = {"cuda": 1 << 28, "cpu": 1 << 23}

ChunkLoss = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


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
