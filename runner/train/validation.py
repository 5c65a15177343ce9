"""Validation during a run."""

import math

import msgspec

from runner.train.folder import Run
from runner.train.plan import Plan
from runner.train.ranks.stop import Stop, StoppedError
from runner.train.ranks.world import World
from runner.train.record.lines import Line
from runner.train.scoring import score
from runner.train.step import Trainer


class Validation:
    """A stop cuts a validation short, to leave its grace to the save. It is then `owed` to the resumed run."""

    def __init__(self, run: Run, plan: Plan, trainer: Trainer, micro_rows: int, stop: Stop, world: World) -> None:
        self._run, self._row_sets, self._trainer = run, plan.validation, trainer
        self._most_tokens, self._micro_rows, self._stop, self._world = plan.state.eval_tokens, micro_rows, stop, world
        self.last_loss: float | None = None
        self.owed = False

    def measure(self, step: int) -> Line:
        """Measure the loss after a step, as keys for its line of metrics. Every rank must call."""
        model, stop, world = self._trainer.model, self._stop, self._world
        try:
            with self._trainer.randomness(step):
                scores = score(
                    model, self._row_sets, self._most_tokens, self._micro_rows, world, stop.raise_if_agreed, stop.fail
                )
            if world.any(stop.fault is not None):  # It came after the last check-in.
                stop.raise_if_agreed()
        except StoppedError:
            self.owed = True
            return {}
        if not math.isfinite(scores.loss):
            raise self._run.diverged(step, f"the validation loss is {scores.loss}")
        self.last_loss = scores.loss
        by_dataset = msgspec.to_builtins(scores.datasets)
        return {"val_loss": scores.loss, "val_perplexity": scores.perplexity, "validation": by_dataset}
