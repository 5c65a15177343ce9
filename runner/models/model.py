"""What training, evaluation and sampling know of a model."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from runner.models.attention import VisibleKeys, visible_keys
from runner.models.tensors import Tensors
from schemas.errors import RunError

# From all the ids so far to the logits of the next. Each call's ids continue the last call's.
Predictor = Callable[[list[int]], Tensor]

CPU = torch.device("cpu")
_generator_lock = threading.RLock()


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

    def randomness(self, seed: int, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Seed the passes within a block, if they draw random numbers."""
        return seeded(seed, device) if self.draws_random_numbers else contextlib.nullcontext()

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
