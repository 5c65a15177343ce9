"""What a stage is: a function from some earlier stages' receipts to its tasks, and one from a task to a receipt."""

import contextlib
import pkgutil
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from formats.imports import import_path
from schemas.job import Job, Receipt, Task

T = TypeVar("T", bound=Task)
R = TypeVar("R", bound=Receipt)
Item = TypeVar("Item")

# What a task holds while it computes: a lock where tasks share a core, and else `ANY_CORE`.
Core = contextlib.AbstractContextManager[Any]
ANY_CORE = contextlib.nullcontext()


@dataclass(frozen=True)
class TaskContext:
    """What a task has to work with. `tools` is what its stage loaded, and `advance` hears of the bytes done.

    `received` yields, once, the chunks that the exchange brought, in the order of their senders.
    """

    job: Job
    tools: Any
    threads: int
    advance: Callable[[int], None]
    core: Core = ANY_CORE
    received: Iterable[bytes] = ()

    def in_turn(self, items: Iterator[Item]) -> Generator[Item, None, None]:
        """Wait for the first item without the core, and then hold the core until the last has been dealt with."""
        first = list(islice(items, 1))
        with self.core:
            while first:
                yield first.pop()
            yield from items


@dataclass(frozen=True)
class FinishedStage(Generic[T, R]):
    """A stage's tasks in order, and the receipt of each."""

    tasks: list[T]
    receipts: list[R]


@dataclass(frozen=True, eq=False)
class Stage(Generic[T, R]):
    """One step of a job. Any of its functions may run twice, or late, and must then do no harm.

    The first stage has no `plan`: its tasks are planned from the inputs before the job starts. The last stage commits:
    it has one task, which runs where it was planned and is never stored.
    """

    name: str
    activity: str  # What progress calls it, such as "Packing".
    task_type: type[T]
    receipt_type: type[R]
    plan: Callable[[Job, "Earlier"], Iterable[T]] | None
    run: Callable[[T, TaskContext], R]
    # The stages whose tasks and receipts `plan` reads, where the job has them. No others reach its worker.
    needs: tuple["Stage[Any, Any]", ...] = ()
    # The stage whose tasks send chunks to this one's, through `exchange.send`, where the job has it.
    receives: "Stage[Any, Any] | None" = None
    # Makes what the stage's tasks share within a process. It is not called while every task can be reused.
    load: Callable[[Job], Any] = lambda job: None
    # Ends what `load` began and the garbage collector would not, such as processes.
    unload: Callable[[Any], None] = lambda tools: None
    # Runs its compiled loops on made-up data. A spare core does that while an earlier stage compiles its own.
    compile_ahead: Callable[[], None] | None = None
    # May refuse an earlier job's receipt, although its key fits and its files are there.
    accepts: Callable[[Job, T, R], bool] = lambda job, task, receipt: True
    # Its tasks compute within `TaskContext.in_turn`, so a process can hold others that wait for a store.
    takes_turns: bool = False
    # Its tasks only look at what is there now, so their receipts are neither stored nor counted.
    only_checks: bool = False
    is_light: bool = False  # It has little to do in most jobs.


class PlannedJob(NamedTuple):
    """A job that is ready to start: its first stage's tasks, the content of its `files`, and that stage's tools."""

    job: Job
    tasks: Sequence[Task]
    contents: Mapping[str, bytes]
    tools: Any = None


@dataclass(frozen=True)
class Earlier:
    """The finished stages that a stage `needs`. It names one, as in `earlier[SCAN]`, which is then read.

    The last stage also learns how many tasks of all stages this job has `run`, and how many it `reused`.
    """

    readers: Mapping[Stage[Any, Any], Callable[[], FinishedStage[Any, Any]]]
    run: int = 0
    reused: int = 0

    def __getitem__(self, stage: Stage[T, R]) -> FinishedStage[T, R]:
        return self.readers[stage]()

    def __contains__(self, stage: Stage[Any, Any]) -> bool:
        return stage in self.readers


Stages = list[Stage[Any, Any]]


def needed_by(stages: Stages, stage: int) -> list[int]:
    """Number the stages whose receipts a stage's plan reads."""
    return [number for number in range(stage) if stages[number] in stages[stage].needs]


def sender_of(stages: Stages, stage: int) -> int | None:
    return next((number for number in range(stage) if stages[number] is stages[stage].receives), None)


def new_job(pipeline: Callable[[Job], Stages], **fields: Any) -> Job:
    """Make a job with a name of its own. `pipeline` lists its stages, here and again in each worker."""
    job = Job(name=secrets.token_hex(16), pipeline=import_path(pipeline), **fields)
    return msgspec.structs.replace(job, stages=tuple(stage.name for stage in pipeline(job)))


def stages_of(job: Job) -> Stages:
    stages: Stages = pkgutil.resolve_name(job.pipeline)(job)
    return stages
