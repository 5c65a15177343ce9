"""The training loop."""

import time
from collections.abc import Iterator

from runner.models.model import MicroBatch
from runner.train.checkpoints import Checkpoints
from runner.train.log import QueuedStep, StepLog
from runner.train.ranks.stop import Stop
from runner.train.schedule import learning_rate
from runner.train.step import Trainer
from runner.train.timetable import Timetable
from runner.train.validation import Validation
from schemas.run import RunState


def train_steps(
    step: int,
    state: RunState,
    batches: Iterator[list[MicroBatch]],
    trainer: Trainer,
    timetable: Timetable,
    log: StepLog,
    validation: Validation,
    checkpoints: Checkpoints,
    stop: Stop,
) -> int:
    """Train from after `step` to the last step or to a stop, and return the step that was reached and saved."""
    if timetable.validates(step):
        log.make_up_validation(step, validation.measure)

    while step < timetable.last_step and not stop.agreed:
        step += 1
        started = time.perf_counter()
        batch = next(batches)
        fed = time.perf_counter()
        lr = learning_rate(step, state.recipe, state.extension)
        result = trainer.step(step, batch, lr, stop.heard)
        log.record(QueuedStep(step, lr, started, fed, result))

        if timetable.validates(step):
            log.catch_up(validation.measure)
        if timetable.saves(step) or stop.agreed:
            log.catch_up()
            is_last = step == timetable.last_step or stop.agreed
            if checkpoints.save(step, log, is_last):
                stop.confer()  # A request that came during this save needs no other.

    log.finish()
    return step
