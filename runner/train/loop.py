"""The training loop."""

from runner.train.checkpoints import Checkpoints
from runner.train.log import QueuedStep, StepLog
from runner.train.ranks.stop import Stop
from runner.train.schedule import learning_rate
from runner.train.step import Trainer
from runner.train.supply import Supply
from runner.train.timetable import Timetable
from runner.train.validation import Validation
from schemas.run import RunState


def train_steps(
    step: int,
    state: RunState,
    supply: Supply,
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
    if (readable := supply.start()) is not None:
        stop.end_after(step + readable)

    while not stop.ends_at(step):
        step += 1
        checkpoints.poll()
        timer = log.start_timer()
        batch, runs_out = supply.take()
        data_wait = timer.on_host()
        lr = learning_rate(step, state)
        result = trainer.step(step, batch, lr, stop.heard, runs_out)
        log.record(QueuedStep(step, lr, data_wait, timer.stop(), result))

        if timetable.validates(step):
            log.catch_up(validation.measure)
        if timetable.saves(step) or stop.ends_at(step):
            log.catch_up()
            checkpoints.save(step, log)
            stop.confer()  # A request that came during the copy needs no other checkpoint.

    checkpoints.wait(is_last=True)
    log.finish()
    if supply.fault:
        stop.fail(supply.fault)
    stop.raise_fault(step)
    return step
