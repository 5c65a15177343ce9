"""Turn each step's result into its line of metrics. A result is read while the next step runs, so no GPU waits."""

import math
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from runner.train.folder import Run
from runner.train.ranks.stop import Stop
from runner.train.ranks.world import World
from runner.train.record.lines import Line
from runner.train.record.metrics import Metrics
from runner.train.step import StepResult
from schemas.errors import StorageError

# Dense bf16 TFLOP/s by the makers' data sheets. The first pattern that fits whole words of a card's name counts.
_PEAKS = {"H100 PCIe": 756, "H[12]00 NVL": 835, "G?H[12]00": 989, "GB200": 2500, "B200": 2250, "A100": 312, "L40S": 362}
_REPORTED = {"loss", "lr", "tokens", "data_wait", "seconds", "step_tokens", "grad_norm", "tokens_per_second"}


class Moment:
    """A point in a step's work. On CUDA it is when the device gets there, which may be a step after the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        if not (self._event and earlier._event):
            return self._on_host - earlier._on_host
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


class QueuedStep(NamedTuple):
    """A step that the device may still be working on. `fed` is when its batch came."""

    step: int
    lr: float
    started: Moment
    fed: Moment
    ended: Moment
    result: Callable[[], StepResult]


class StepLog:
    """Every rank keeps one, since all must meet a divergence or a stop together. Only rank 0's has `metrics`."""

    def __init__(
        self,
        run: Run,
        metrics: Metrics | None,
        tokens: int,
        step_size: int,
        flops_a_token: int | None,
        stop: Stop,
        world: World,
    ) -> None:
        """Start after `tokens` targets. `step_size` counts the places in a step's rows."""
        self.metrics, self.tokens = metrics, tokens
        self.last_loss: float | None = None
        self._run, self._step_size, self._stop, self._world = run, step_size, stop, world
        peak = peak_flops(torch.cuda.get_device_name(world.device)) if world.device.type == "cuda" and world.bf16 else 0
        self._mfu_a_token = flops_a_token / (peak * world.size) if flops_a_token and peak else None
        self._queued: QueuedStep | None = None

    def record(self, queued: QueuedStep) -> None:
        """Take a step, and write the line of the one before."""
        if self._queued:
            self._write(self._line(self._queued))
        self._queued = queued

    def catch_up(self, validate: Callable[[int], Line] = lambda step: {}) -> None:
        """Wait for the last step, and write its line with what `validate` adds to it."""
        queued, self._queued = self._queued, None
        if queued:
            line = self._line(queued)
            self._write(line | validate(queued.step))

    def make_up_validation(self, step: int, validate: Callable[[int], Line]) -> None:
        """Validate the step that the run resumes after, if its line lacks that. Every rank must call."""
        line = self.metrics.unvalidated if self.metrics else None
        if not self._world.any(line is not None):
            return
        scores = validate(step)
        if self.metrics and line and scores:
            self.metrics.add_validation(scores)
            if line.keys() >= _REPORTED and line["seconds"] > 0:  # The stored line may have been edited.
                self._world.reporter.step(line | scores)

    def finish(self) -> None:
        """Publish the record. No rank leaves before that, since a scheduler may then end the others."""
        if self.metrics:
            try:
                self.metrics.finish()
            except StorageError as error:
                self._world.reporter.warn(
                    f"The run is saved, but its metrics and plot are behind until it runs again. {error}"
                )
        self._world.wait()

    def _line(self, queued: QueuedStep) -> Line:
        """Read a step's result, and take note if any rank had been asked to stop or is running out of data."""
        loss, targets, stop_requests, running_out, grad_norm = queued.result()
        self._stop.agreed |= bool(stop_requests)
        if running_out:
            self._stop.end_after(queued.step + 1)
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise self._run.diverged(queued.step, f"the loss is {loss} and the gradient norm {grad_norm}")
        self.tokens += int(targets)
        self.last_loss = loss if targets else self.last_loss
        seconds = queued.ended.seconds_since(queued.started)
        speed = self._step_size / seconds
        line = {
            "step": queued.step,
            **({"loss": loss} if targets else {}),
            "lr": queued.lr,
            "tokens": self.tokens,
            "data_wait": queued.fed.seconds_since(queued.started),
            "seconds": seconds,
            "step_tokens": int(targets),
            "grad_norm": grad_norm,
            "tokens_per_second": speed,
        }
        if self._mfu_a_token:
            line["mfu"] = speed * self._mfu_a_token
        return line

    def _write(self, line: Line) -> None:
        if self.metrics:
            self.metrics.add(line)
        self._world.reporter.step(line)


def peak_flops(card: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", card)), None)
