"""The training loop, with its logging, validations and saves.

A step's result is read while the next step runs, so that no GPU waits for the host.
"""

import contextlib
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch

from runner.models.model import MicroBatch
from runner.train.checkpoints import Checkpoints
from runner.train.plan import Plan
from runner.train.prefetch import Prefetcher
from runner.train.ranks.world import Stop, StoppedError, World
from runner.train.record.metrics import Metrics
from runner.train.record.trackers import Line
from runner.train.schedule import learning_rate
from runner.train.scoring import Scorer
from runner.train.step import StepResult, Trainer
from schemas.errors import StorageError
from schemas.train import TrainConfig

# Dense bf16 TFLOP/s by the makers' data sheets. The first pattern that fits whole words of a card's name counts.
_PEAKS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "G?H[12]00": 989, "GB200": 2500, "B200": 2250, "A100": 312, "L40S": 362}
_REPORTED = {"loss", "lr", "tokens", "data_wait", "seconds", "step_tokens", "grad_norm", "tokens_per_second"}
# A rank's fault reaches the others in a step's result, which they read during the next. So each looks this far ahead.
_STOP_DELAY = 2


class Timestamp:
    """A point in a step's work. On CUDA it is when the device gets there, which may be a step after the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if not (self._event and earlier._event):
            return self._on_host - earlier._on_host
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class QueuedStep(NamedTuple):
    """A step that the device may still be working on. `loaded` is when its batch was ready."""

    step: int
    lr: float
    started: Timestamp
    loaded: Timestamp
    ended: Timestamp
    result: Callable[[], StepResult]


class StepLog:
    """Makes each step's line of metrics, and writes it. Every rank has one, and only rank 0's has `metrics`."""

    def __init__(self, metrics: Metrics | None, tokens: int, step_size: int, flops: int | None, world: World) -> None:
        """Start after `tokens` targets. `step_size` is the tokens in a step's rows, and `flops` the cost of one."""
        self.metrics, self.tokens, self._step_size, self._world = metrics, tokens, step_size, world
        self.last_loss: float | None = None
        peak = peak_flops(torch.cuda.get_device_name(world.device)) if world.device.type == "cuda" and world.bf16 else 0
        self._mfu_a_token = flops / (peak * world.size) if flops and peak else None

    def line(self, queued: QueuedStep, result: StepResult) -> Line:
        self.tokens += int(result.targets)
        self.last_loss = result.loss if result.targets else self.last_loss
        seconds = queued.ended.seconds_since(queued.started)
        speed = self._step_size / seconds
        line = {
            "step": queued.step,
            **({"loss": result.loss} if result.targets else {}),
            "lr": queued.lr,
            "tokens": self.tokens,
            "data_wait": queued.loaded.seconds_since(queued.started),
            "seconds": seconds,
            "step_tokens": int(result.targets),
            "grad_norm": result.grad_norm,
            "tokens_per_second": speed,
        }
        if self._mfu_a_token:
            line["mfu"] = speed * self._mfu_a_token
        return line

    def write(self, line: Line) -> None:
        if self.metrics:
            self.metrics.add(line)
        self._world.reporter.step(line)

    def add_validation(self, scores: Line) -> None:
        """Add a late validation to the line of the step that the run resumes after."""
        if self.metrics and (line := self.metrics.unvalidated) and scores:
            self.metrics.add_validation(scores)
            if line.keys() >= _REPORTED and line["seconds"] > 0:  # The stored line may have been edited.
                self._world.reporter.step(line | scores)

    def finish(self) -> None:
        try:
            if self.metrics:
                self.metrics.finish()
        except StorageError as error:
            self._world.reporter.warn(
                f"The run is saved, but its metrics and plot are behind until it runs again. {error}"
            )


def peak_flops(card: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", card)), None)


@dataclass
class Loop:
    """Every rank runs one. A stop cuts a validation short, to leave time for the save. A resume then repeats it."""

    config: TrainConfig
    plan: Plan
    trainer: Trainer
    micro_rows: int
    checkpoints: Checkpoints
    log: StepLog
    stop: Stop
    val_loss: float | None = None
    validation_was_cut: bool = False

    def run(self, step: int, read: Callable[[int], list[MicroBatch]]) -> int:
        """Train from after `step` to the last step or to a stop, and return the step that was reached and saved."""
        world, metrics = self.trainer.world, self.log.metrics
        if self._validates_after(step) and world.any(bool(metrics and metrics.unvalidated)):
            self.log.add_validation(self._validate(step))
        with contextlib.closing(Prefetcher(read, range(step, self.stop.last_step))) as batches:
            for readable in range(_STOP_DELAY):
                if world.any(batches.fault_within(readable + 1) is not None):
                    self.stop.end_after(step + readable)
                    break
            step = self._take_steps(step, batches)
            self.checkpoints.wait(is_last=True)
            self.log.finish()
            world.wait()  # No rank exits before the metrics are stored, since a scheduler may then end the others.
            if batches.fault:
                self.stop.fail(batches.fault)
            self.stop.raise_fault(step)
        return step

    def _take_steps(self, step: int, batches: Prefetcher[list[MicroBatch]]) -> int:
        stop, log, device = self.stop, self.log, self.trainer.world.device
        queued: QueuedStep | None = None
        while not stop.ends_at(step):
            step += 1
            self.checkpoints.poll()
            started = Timestamp(device)
            batch, runs_out = batches.take(), batches.fault_within(_STOP_DELAY) is not None
            loaded = Timestamp(device)
            lr = learning_rate(step, self.plan.state)
            result = self.trainer.step(step, batch, lr, stop.is_requested, runs_out)
            previous, queued = queued, QueuedStep(step, lr, started, loaded, Timestamp(device), result)
            if previous:
                log.write(self._await(previous))

            validates = self._validates_after(step)
            if validates or self._saves_after(step):
                line, queued = self._await(queued), None
                log.write(line | (self._validate(step) if validates else {}))
            if self._saves_after(step):
                self.checkpoints.save(step, log.tokens, log.metrics)
                stop.synchronize()  # A request that came during the copy needs no other checkpoint.
        return step

    def _await(self, queued: QueuedStep) -> Line:
        """Wait for a step's result, act on a stop or a divergence in it, and return its line of metrics."""
        result = queued.result()
        self.stop.agreed |= bool(result.stop_requests)
        if result.running_out:
            self.stop.end_after(queued.step + 1)
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            cause = f"the loss is {result.loss} and the gradient norm {result.grad_norm}"
            raise self.plan.run.diverged(queued.step, cause)
        return self.log.line(queued, result)

    def _saves_after(self, step: int) -> bool:
        return _is_due(step, self.config.save_every, self.config.keep_every) or self.stop.ends_at(step)

    def _validates_after(self, step: int) -> bool:
        plan, length = self.plan, self.plan.state.length_at(step)
        every = max(length // 10, 50) if self.config.eval_every is None else self.config.eval_every
        return bool(plan.validation) and (_is_due(step, every, length) or plan.steps.schedule.ends_epoch(step))

    def _validate(self, step: int) -> Line:
        """Measure the loss after a step, as keys for its line of metrics."""
        plan, world = self.plan, self.trainer.world
        scorer = Scorer(self.trainer.model, plan.state.eval_tokens, self.micro_rows, world, self.stop)
        try:
            with self.trainer.randomness(step):
                scores = scorer.score(plan.validation)
            if world.any(self.stop.fault is not None):  # It came after the scorer's last check for a stop.
                self.stop.raise_if_agreed()
        except StoppedError:
            self.validation_was_cut = True
            return {}
        if not math.isfinite(scores.loss):
            raise plan.run.diverged(step, f"the validation loss is {scores.loss}")
        self.val_loss = scores.loss
        by_dataset = msgspec.to_builtins(scores.datasets)
        return {"val_loss": scores.loss, "val_perplexity": scores.perplexity, "validation": by_dataset}


def _is_due(step: int, *intervals: int | None) -> bool:
    return any(interval and step % interval == 0 for interval in intervals)
