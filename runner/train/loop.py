"""The training loop, and the validations and saves between its steps."""

import math

import msgspec

from runner.train.checkpoints import Checkpoints
from runner.train.feed import Supply
from runner.train.folder import Run
from runner.train.log import Moment, QueuedStep, StepLog
from runner.train.plan import Plan
from runner.train.ranks.stop import Stop, StoppedError
from runner.train.record.lines import Line
from runner.train.schedule import learning_rate
from runner.train.scoring import score
from runner.train.step import Trainer
from schemas.run import RunState
from schemas.train import TrainConfig


def _is_due(step: int, *intervals: int | None) -> bool:
    return any(interval and step % interval == 0 for interval in intervals)


class Validation:
    """A stop cuts a validation short, to leave its grace to the save. It is then `owed` to the resumed run."""

    def __init__(self, run: Run, plan: Plan, every: int | None, trainer: Trainer, micro_rows: int, stop: Stop) -> None:
        self._run, self._plan, self._every, self._trainer = run, plan, every, trainer
        self._micro_rows, self._stop = micro_rows, stop
        self.last_loss: float | None = None
        self.owed = False

    def is_due(self, step: int) -> bool:
        plan, length = self._plan, self._plan.state.length_at(step)
        every = max(length // 10, 50) if self._every is None else self._every
        return bool(plan.validation) and (_is_due(step, every, length) or plan.steps.course.ends_epoch(step))

    def measure(self, step: int) -> Line:
        """Measure the loss after a step, as keys for its line of metrics. Every rank must call."""
        model, stop, world = self._trainer.model, self._stop, self._trainer.world
        row_sets, most_tokens = self._plan.validation, self._plan.state.eval_tokens
        try:
            with self._trainer.randomness(step):
                scores = score(model, row_sets, most_tokens, self._micro_rows, world, stop.raise_if_agreed, stop.fail)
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


def train_steps(
    step: int,
    state: RunState,
    supply: Supply,
    trainer: Trainer,
    config: TrainConfig,
    log: StepLog,
    validation: Validation,
    checkpoints: Checkpoints,
    stop: Stop,
) -> int:
    """Train from after `step` to the last step or to a stop, and return the step that was reached and saved."""
    if validation.is_due(step):
        log.make_up_validation(step, validation.measure)
    if (readable := supply.start()) is not None:
        stop.end_after(step + readable)

    while not stop.ends_at(step):
        step += 1
        checkpoints.poll()
        started = Moment(trainer.world.device)
        batch, runs_out = supply.take()
        fed = Moment(trainer.world.device)
        lr = learning_rate(step, state)
        result = trainer.step(step, batch, lr, stop.heard, runs_out)
        log.record(QueuedStep(step, lr, started, fed, Moment(trainer.world.device), result))

        if validation.is_due(step):
            log.catch_up(validation.measure)
        if _is_due(step, config.save_every, config.keep_every) or stop.ends_at(step):
            log.catch_up()
            checkpoints.save(step, log)
            stop.confer()  # A request that came during the copy needs no other checkpoint.

    checkpoints.wait(is_last=True)
    log.finish()
    if supply.fault:
        stop.fail(supply.fault)
    stop.raise_fault(step)
    return step
