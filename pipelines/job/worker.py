"""One process's part in a job: planning a stage, doing a task or committing, for any list of stages."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from formats import storage
from formats.dataset.layout import Layout
from pipelines.job import state
from pipelines.job.stage import ANY_CORE, Core, Earlier, FinishedStage, PlannedJob, TaskContext, stages_of
from pipelines.job.state import PlanSlice, has_its_files, read_receipt
from schemas.errors import DatasetError
from schemas.job import Job, Task
from schemas.stored import dump, load

# A finished task as it travels: its stage's number, its index there, and its encoded receipt.
Done = tuple[int, int, bytes]


def _ignore(size: int) -> None:
    pass


class Worker:
    """Stages are numbered from 0. Several threads may share a worker."""

    def __init__(self, job: Job) -> None:
        self.job, self.stages = job, stages_of(job)
        self._layout = Layout(job.output)
        self._tools: dict[int, Any] = {}
        self._loading = threading.Lock()

    @classmethod
    def start(cls, planned: PlannedJob) -> tuple["Worker", list[PlanSlice]]:
        """Store a new job, and return a worker for it with the slices of its first plan."""
        worker = cls(planned.job)
        if planned.tools is not None:
            worker._tools[0] = planned.tools
        slices = state.write_plan(planned.job, 0, planned.tasks)
        state.write_document(worker._layout.job(planned.job.name), planned.job)
        for path in planned.job.files:  # After the job that names them, so that gc spares them.
            storage.write(worker._layout.url(path), planned.contents[path])
        return worker, slices

    def tools(self, stage: int) -> Any:
        """Load a stage's tools once. They take the place of an earlier stage's."""
        with self._loading:
            if stage not in self._tools:
                self.unload()
                self._tools = {stage: self.stages[stage].load(self.job)}
            return self._tools[stage]

    def unload(self) -> None:
        for stage, tools in self._tools.items():
            self.stages[stage].unload(tools)

    def do_task(
        self, stage: int, encoded: bytes, threads: int, advance: Callable[[int], None] = _ignore, core: Core = ANY_CORE
    ) -> Done:
        """Reuse a task's receipt from an earlier run if it still holds, and else run the task."""
        definition = self.stages[stage]
        task = load(encoded, definition.task_type)
        receipt = read_receipt(self._layout, task.key, definition.receipt_type)
        if receipt and definition.accepts(self.job, task, receipt) and has_its_files(self._layout, receipt):
            advance(task.size)
        else:
            receipt = definition.run(task, TaskContext(self.job, self.tools(stage), threads, advance, core))
            state.write_document(self._layout.receipt(receipt.key), receipt)
        return stage, task.index, dump(receipt)

    def plan(self, stage: int, earlier: Iterable[Done]) -> list[PlanSlice]:
        """Plan and store the tasks of a stage between the first and the last."""
        return state.write_plan(self.job, stage, self._tasks(stage, earlier))

    def commit(self, earlier: Iterable[Done]) -> None:
        """Run the last stage, once: a replay that came after a later job's commit would put the older version back."""
        done_url = self._layout.job_done(self.job.name)
        if storage.stat(done_url):
            return
        stage = len(self.stages) - 1
        (task,) = self._tasks(stage, earlier)
        receipt = self.stages[stage].run(task, TaskContext(self.job, self.tools(stage), 1, _ignore))
        state.write_document(done_url, receipt)

    def _tasks(self, stage: int, earlier: Iterable[Done]) -> list[Task]:
        receipts: list[dict[int, bytes]] = [{} for _ in range(stage)]
        for number, index, receipt in earlier:  # A task that ran twice counts once.
            receipts[number][index] = receipt
        plan = self.stages[stage].plan
        assert plan, "only a first stage has no plan"
        finished = {self.stages[number]: self._finished(number, receipts[number]) for number in range(stage)}
        return list(plan(self.job, Earlier(finished)))

    def _finished(self, stage: int, receipts: dict[int, bytes]) -> FinishedStage[Any, Any]:
        definition = self.stages[stage]
        tasks = [load(line, definition.task_type) for line in state.read_plan(self.job, stage)]
        if missing := len(tasks) - len(receipts):
            raise DatasetError(
                f"{missing:,} tasks returned no receipt, so nothing was committed. Run the command again."
            )
        return FinishedStage(tasks, [load(receipts[task.index], definition.receipt_type) for task in tasks])


def threads_for(task: Task, cores: int, bytes_left: int) -> int:
    """Give a task its share of the cores: all of them when it is the one huge file that cannot be cut."""
    return max(1, min(cores, round(cores * task.size / max(bytes_left, 1))))
