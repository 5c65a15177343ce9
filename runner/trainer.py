"""One optimizer step over all ranks, and the state that a checkpoint holds."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.data.objectives import IGNORE
from runner.data.shuffle import derive
from runner.feed import to_device
from runner.loss import MicroBatch, Scorer
from runner.run import Tensors
from runner.world import World
from schemas.run import Recipe

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class StepResult(NamedTuple):
    """The same on every rank. `stop` is the sum of the signals that the ranks have had."""

    loss: float
    targets: float
    stop: float
    grad_norm: float


class Trainer:
    def __init__(self, model: nn.Module, recipe: Recipe, world: World, shard_optimizer: bool) -> None:
        self.model, self._recipe, self._world = model.to(world.device).train(), recipe, world
        self.scorer = Scorer(model, world.bf16, world.compiled)
        self._parallel: Any = self.scorer
        if world.size > 1:
            self._parallel = DistributedDataParallel(self.scorer, gradient_as_bucket_view=True)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        matrices, others = (
            [own for own in self._weights.values() if (own.dim() > 1) == wanted] for wanted in (True, False)
        )
        groups = [{"params": matrices, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
        groups = [group for group in groups if group["params"]]
        options: dict[str, Any] = {"lr": recipe.lr, "betas": (recipe.beta1, recipe.beta2), "fused": True}
        self._sharded = shard_optimizer and world.size > 1
        self._optimizer: Any
        if self._sharded:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **options)
        else:
            self._optimizer = torch.optim.AdamW(groups, **options)
        self._local: Any = self._optimizer.optim if self._sharded else self._optimizer

    def rehearse(self, padding: MicroBatch) -> None:
        """One pass that changes no weight. DDP regroups its buckets after its first, which moves the rounding of
        their sums: with that behind it, a resumed run adds exactly as an unbroken one does."""
        if self._world.size > 1:
            self._parallel(to_device(padding, self._world.device)).backward()
            self._optimizer.zero_grad()

    def step(self, number: int, batch: list[MicroBatch], lr: float, stop: int) -> Callable[[], StepResult]:
        """Queue a step. On CUDA nothing here waits for the device; calling the result does."""
        world, device = self._world, self._world.device
        torch.manual_seed(derive(self._recipe.seed, number, world.rank))  # For a user's dropout.
        batch = [to_device(micro, device) for micro in batch]
        targets = world.sum(torch.stack([(micro.targets != IGNORE).sum() for micro in batch]).sum())
        divisor, loss = targets.clamp(min=1), torch.zeros((), dtype=torch.float64, device=device)
        for at, micro in enumerate(batch, 1):
            with self._parallel.no_sync() if world.size > 1 and at < len(batch) else contextlib.nullcontext():
                own = self._parallel(micro)
                (own * world.size / divisor).backward()  # DDP averages over the ranks.
            loss += own.detach()
        norm = nn.utils.get_total_norm([weight.grad for weight in self._weights.values() if weight.grad is not None])
        if self._recipe.clip:
            nn.utils.clip_grads_with_norm_(self._weights.values(), self._recipe.clip, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

        loss, stops = world.sum(torch.stack([loss, torch.full_like(loss, stop)]))
        values = torch.stack([loss / divisor, targets.double(), stops, norm.double()]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

        def result() -> StepResult:
            if copied is not None:
                copied.synchronize()
            return StepResult(*values.tolist())

        return result

    def is_finite(self) -> bool:
        return bool(torch.stack([weight.isfinite().all() for weight in self._weights.values()]).all())

    def state(self) -> dict[str, Tensors]:
        """A checkpoint's two parts, on rank 0. They do not depend on the world size. Every rank must call."""
        optimizer: Tensors = {}
        for name, weight in self._weights.items():
            own = self._local.state.get(weight, {})
            for moment in _MOMENTS:
                value: Tensor | None = own.get(moment)
                if self._sharded:  # One rank has it, so the sum is that rank's.
                    nothing = weight.new_zeros(() if moment == "step" else weight.shape)
                    value = self._world.sum(nothing if value is None else value.clone())
                if value is not None and self._world.leads:
                    optimizer[f"{name}/{moment}"] = value.cpu()
        weights = self.model.state_dict().items() if self._world.leads else ()
        return {"model": {name: own.to("cpu", copy=True).contiguous() for name, own in weights}, "optimizer": optimizer}

    def load_optimizer(self, saved: Tensors) -> None:
        ours = {weight for group in self._local.param_groups for weight in group["params"]}
        for name, weight in self._weights.items():
            if weight in ours and f"{name}/step" in saved:
                self._local.state[weight] = {
                    own: saved[f"{name}/{own}"].to(weight.device, copy=True) for own in _MOMENTS
                }
