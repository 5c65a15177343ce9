"""After which steps a run validates and saves."""

from runner.train.plan import Plan
from schemas.train import TrainConfig


class Timetable:
    def __init__(self, config: TrainConfig, plan: Plan) -> None:
        self._config, self._plan = config, plan
        self.last_step = config.last_step(plan.recipe.steps)

    def validates(self, step: int) -> bool:
        plan, every, length = self._plan, self._config.eval_every, self._plan.state.length_at(step)
        is_due = _is_due(
            step, max(length // 10, 50) if every is None else every, length
        ) or plan.steps.course.ends_epoch(step)
        return bool(plan.validation) and is_due

    def saves(self, step: int) -> bool:
        return _is_due(step, self._config.save_every, self._config.keep_every, self.last_step)


def _is_due(step: int, *intervals: int | None) -> bool:
    return any(interval and step % interval == 0 for interval in intervals)
