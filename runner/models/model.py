"""`Model`, a network with its loss, and its two kinds: the built-in decoder and a user's own."""

import contextlib
import importlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from formats.imports import importing_from
from runner.data.objectives import IGNORE
from runner.models.decoder import Decoder, Past, VisibleKeys, dense_mask, visible_in_text, visible_keys
from runner.models.weights import Tensors
from schemas.errors import RunError, SettingsError
from schemas.run import Architecture

# From all the ids so far to the logits of the next. Each call's ids continue the last call's.
Predictor = Callable[[list[int]], Tensor]
ChunkLoss = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]

CPU = torch.device("cpu")
_generator_lock = threading.RLock()
# A GPU wants large matrices; a CPU wants them near its cache.
LOGITS_AT_ONCE = {"cuda": 1 << 28, "cpu": 1 << 23}


class MicroBatch(NamedTuple):
    """`segments` and `prefix` are None for plain causal rows."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor
    segments: Tensor | None = None
    prefix: Tensor | None = None

    def visible(self) -> VisibleKeys | None:
        return None if self.segments is None or self.prefix is None else visible_keys(self.segments, self.prefix)


class Model(nn.Module, ABC):
    """A network with its loss: what DDP wraps. A checkpoint holds the state of `network`."""

    draws_random_numbers: bool  # In a pass, as dropout does.

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.bf16 = network, False

    def configure(self, bf16: bool, compiled: bool) -> Self:
        self.bf16 = bf16
        if compiled:
            self._compile_parts()
        return self

    def load_weights(self, weights: Tensors, origin: str) -> None:
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise RunError(
                f"The weights of {origin} do not fit the model ({cause}). Use the model code that made them."
            ) from None

    @abstractmethod
    def forward(self, batch: MicroBatch) -> Tensor:
        """Sum the cross-entropy over the batch's targets."""

    @abstractmethod
    def token_losses(self, batch: MicroBatch) -> Tensor:
        """Give the cross-entropy at each place of the flattened rows, and 0 where there is no target."""

    @abstractmethod
    def predictor(self, prefix_length: int, device: torch.device) -> Predictor:
        """Start to read one text, whose first `prefix_length` tokens attend both ways."""

    def recompute_activations(self) -> bool:
        """Switch activation checkpointing on, and tell whether this model has it."""
        return False

    def flops_a_token(self, seq_len: int) -> int | None:
        return None

    @abstractmethod
    def _compile_parts(self) -> None: ...

    def _autocast(self, batch: MicroBatch) -> torch.autocast:
        return torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=self.bf16)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's generators for a block, then put them back as they were. They are global, so threads take turns."""
    gpus = [device] if device.type == "cuda" else []
    with _generator_lock, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


class BuiltInModel(Model):
    """The built-in decoder. Its head and loss are fused, so only a chunk of the logits exists at a time."""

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
            head_loss: Callable[..., Tensor] = _HeadLoss.apply
            return head_loss(features, self.network.head_weight, targets, self._chunk_loss, torch.is_grad_enabled())

    def token_losses(self, batch: MicroBatch) -> Tensor:
        weight = self.network.head_weight
        rows = max(LOGITS_AT_ONCE[weight.device.type] // len(weight), 1)
        with self._autocast(batch), self._compiler_settings(batch):
            chunks = zip(self._features(batch).split(rows), batch.targets.flatten().split(rows), strict=True)
            losses = [
                F.cross_entropy(F.linear(hidden, weight).float(), targets, ignore_index=IGNORE, reduction="none")
                for hidden, targets in chunks
            ]
            return torch.cat(losses)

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


class CustomModel(Model):
    """From `--model package.module:factory`. Its network gets `(inputs, positions, mask)` and returns logits."""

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


def build_model(architecture: Architecture | None, factory: str | None, vocab_size: int, seq_len: int) -> Model:
    """Build the decoder, or with no `architecture` call the factory. Call it within `seeded`."""
    if architecture:
        return BuiltInModel(Decoder(architecture, vocab_size))
    return CustomModel(str(factory), vocab_size, seq_len)
