"""One optimizer step over all ranks, and the state that a checkpoint holds."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.data.objectives import IGNORE
from runner.data.order import derive
from runner.models.model import BuiltInModel, MicroBatch, Model, seeded
from runner.models.weights import Tensors
from runner.train.prefetch import to_device
from runner.train.ranks.world import World
from schemas.run import RunRecipe

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class StepResult(NamedTuple):
    """The same on every rank.

    `stop_requests` counts the ranks that were asked to stop, and `running_out` those that cannot read step N + 2.
    """

    loss: float
    targets: float
    stop_requests: float
    running_out: float
    grad_norm: float


class Trainer:
    def __init__(self, model: Model, recipe: RunRecipe, world: World, shard_optimizer: bool) -> None:
        self.model = model.to(world.device).train().configure(world.bf16, world.compiled)
        self._recipe, self.world = recipe, world
        # DDP fails on a weight that a pass leaves unused, so a single rank spares a user's model that.
        self._has_ddp = world.size > 1 or (world.has_group and isinstance(model, BuiltInModel))
        self._parallel: Any = DistributedDataParallel(model, gradient_as_bucket_view=True) if self._has_ddp else model
        self._weights = {name: weight for name, weight in model.network.named_parameters() if weight.requires_grad}
        self._sharded = shard_optimizer and world.size > 1
        self._optimizer = _adamw(list(self._weights.values()), recipe, self._sharded)
        self._local_optimizer = self._optimizer.optim if self._sharded else self._optimizer

    def randomness(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Seed what a user's model draws within a block, such as its dropout, by the step and the rank."""
        seed = derive(self._recipe.seed, step, self.world.rank)
        return seeded(seed, self.world.device) if self.model.draws_random_numbers else contextlib.nullcontext()

    def settle_ddp_buckets(self, padding: MicroBatch) -> None:
        """Make one pass that changes no weight, so that a resumed run adds exactly as an unbroken one does.

        DDP regroups its buckets after its first pass, which moves the rounding of their sums.
        """
        if self._has_ddp:
            with self.randomness(0):
                self._parallel(to_device(padding, self.world.device)).backward()
            self._zero_gradients()

    def step(
        self, number: int, batch: list[MicroBatch], lr: float, stop_is_requested: bool, runs_out: bool = False
    ) -> Callable[[], StepResult]:
        """Queue a step. On CUDA nothing here waits for the device; calling the result does."""
        batch = [to_device(micro, self.world.device) for micro in batch]
        targets = self.world.sum(torch.stack([(micro.targets != IGNORE).sum() for micro in batch]).sum())
        divisor = targets.clamp(min=1)
        with self.randomness(number):
            loss = self._accumulate_gradients(batch, divisor)
        norm = self._update(lr)
        flags = [torch.full_like(loss, int(flag)) for flag in (stop_is_requested, runs_out)]
        loss, *counts = self.world.sum(torch.stack([loss, *flags]))
        return _read_later(torch.stack([loss / divisor, targets.double(), *counts, norm.double()]))

    def _accumulate_gradients(self, batch: list[MicroBatch], divisor: Tensor) -> Tensor:
        """Run each micro-batch forward and backward, and return this rank's summed loss."""
        world = self.world
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for number, micro in enumerate(batch, 1):
            delays_sync = self._has_ddp and number < len(batch)
            with self._parallel.no_sync() if delays_sync else contextlib.nullcontext():
                loss = self._parallel(micro)
                (loss * world.size / divisor).backward()  # DDP averages over the ranks.
            total += loss.detach()
        return total

    def _update(self, lr: float) -> Tensor:
        """Clip the gradients and apply them. Return their norm before clipping."""
        norm = nn.utils.get_total_norm([weight.grad for weight in self._weights.values() if weight.grad is not None])
        if self._recipe.clip:
            nn.utils.clip_grads_with_norm_(self._weights.values(), self._recipe.clip, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._zero_gradients()
        return norm

    def _zero_gradients(self) -> None:
        """Under DDP the gradients are views of its buckets. Freeing them would have the next passes make a copy."""
        self._optimizer.zero_grad(set_to_none=not self._has_ddp)

    def is_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self._weights.values()]).all())

    def state(self) -> dict[str, Tensors]:
        """Copy a checkpoint's two parts to rank 0's host. They suit any world size. Every rank must call."""
        optimizer: Tensors = {}
        for name, weight in self._weights.items():
            moments = self._local_optimizer.state.get(weight, {})
            for moment in _MOMENTS:
                value: Tensor | None = moments.get(moment)
                if self._sharded:  # One rank has it, so the sum is that rank's.
                    nothing = weight.new_zeros(() if moment == "step" else weight.shape)
                    value = self.world.sum(nothing if value is None else value.clone())
                if value is not None and self.world.is_main:
                    optimizer[f"{name}/{moment}"] = value.to("cpu", copy=True)
        weights = self.model.network.state_dict() if self.world.is_main else {}
        copies = {name: weight.to("cpu", copy=True).contiguous() for name, weight in weights.items()}
        return {"model": copies, "optimizer": optimizer}

    def load_optimizer(self, saved: Tensors) -> None:
        on_this_rank = {weight for group in self._local_optimizer.param_groups for weight in group["params"]}
        for name, weight in self._weights.items():
            if weight in on_this_rank and f"{name}/step" in saved:
                moments = {moment: saved[f"{name}/{moment}"].to(weight.device, copy=True) for moment in _MOMENTS}
                self._local_optimizer.state[weight] = moments


def _adamw(weights: list[nn.Parameter], recipe: RunRecipe, sharded: bool) -> Any:
    matrices = [weight for weight in weights if weight.dim() > 1]
    vectors = [weight for weight in weights if weight.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": recipe.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    options: dict[str, Any] = {"lr": recipe.lr, "betas": (recipe.beta1, recipe.beta2), "fused": True}
    if not sharded:
        return torch.optim.AdamW(groups, **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)


def _read_later(values: Tensor) -> Callable[[], StepResult]:
    """Start to copy a step's result to the host, and return what waits for it."""
    on_host = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read() -> StepResult:
        if copied is not None:
            copied.synchronize()
        return StepResult(*on_host.tolist())

    return read
