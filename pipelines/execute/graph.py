"""The Beam graph. For each stage: read its plan, do its tasks, gather the receipts. It carries no text or tokens."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.shared import Shared

from formats.dataset.layout import Layout
from formats.machine import available_cores
from formats.storage import urls
from pipelines.execute.pool import Pool
from pipelines.execute.runners import RunnerChoice, warn_of_deadlocks
from pipelines.job.stage import stages_of
from pipelines.job.state import PlanSlice, read_job, read_plan
from pipelines.job.worker import Done, Worker, threads_for
from schemas import errors
from schemas.errors import without_quotes
from schemas.job import Job, Task
from schemas.reporter import Reporter
from schemas.stored import dump, load

# Runners hand back a worker's error as text. This carries one of ours through it.
_CARRIED = re.compile(r"tokenmill-error:(\w+):([0-9a-f]+)")

_MOST_PARTITIONS = 2048

Bounds = tuple[int, int, int]  # A `PlanSlice` as the plain tuple that every runner can encode.


@dataclass(frozen=True)
class _Address:
    """All that the graph holds of a job. `credentials` is empty unless every worker is on this machine."""

    output: str
    name: str
    is_on_this_machine: bool
    credentials: urls.Credentials


@lru_cache(maxsize=2)
def _worker(output: str, name: str) -> Worker:
    """Keep a job's worker, with its tools, from one bundle to the next."""
    try:
        return Worker(read_job(Layout(output), name))
    except errors.NotFoundError:
        raise errors.StorageError(
            f"A worker cannot find its job in {output}. "
            "Give an --output that every worker can reach, such as s3:// or gs://."
        ) from None


@contextlib.contextmanager
def _working(address: _Address) -> Iterator[Worker]:
    urls.remember(address.credentials)
    try:
        yield _worker(address.output, address.name)
    except errors.TokenmillError as error:
        logged = without_quotes(str(error))  # Beam logs an error, and a cluster keeps its logs.
        carried = dump(str(error) if address.is_on_this_machine else logged).hex()
        raise RuntimeError(f"tokenmill-error:{type(error).__name__}:{carried} {logged!a}") from None


def _plan(gathered: tuple[int, Iterable[Done]], address: _Address, stage: int, is_pooled: bool) -> list[Bounds]:
    with _working(address) as worker:
        return _bounds(worker.plan(stage, gathered[1]), is_pooled)


def _read_slice(bounds: Bounds, address: _Address, stage: int) -> list[tuple[bytes, int]]:
    start, stop, stage_size = bounds
    with _working(address) as worker:
        return [(task, stage_size) for task in read_plan(worker.job, stage, start, stop)]


def _do_task(element: tuple[bytes, int], address: _Address, stage: int) -> tuple[int, Done]:
    task, stage_size = element
    with _working(address) as worker:
        return 0, worker.do_task(stage, task, threads_for(load(task, Task), available_cores(), stage_size))


class _DoInPool(beam.DoFn):  # type: ignore[misc]
    """Hands a bundle's tasks to the pool all together. On the local runner, a stage's tasks are one bundle."""

    def __init__(self, address: _Address, stage: int, pool: Shared) -> None:
        self._address, self._stage, self._pool = address, stage, pool

    def start_bundle(self) -> None:
        self._tasks: list[bytes] = []

    def process(self, element: tuple[bytes, int]) -> None:
        self._tasks.append(element[0])

    def finish_bundle(self) -> Iterator[Any]:
        pool: Pool = self._pool.acquire(lambda: None)
        with _working(self._address) as worker:
            for done in pool.run(worker.job, self._stage, self._tasks):
                yield GlobalWindows.windowed_value((0, done))


def _commit(gathered: tuple[int, Iterable[Done]], address: _Address) -> None:
    with _working(address) as worker:
        worker.commit(gathered[1])


def _bounds(slices: Sequence[PlanSlice], is_pooled: bool) -> list[Bounds]:
    """The pool takes all of a stage's tasks together, so its plan is read in one request."""
    if is_pooled and slices:
        return [(slices[0].start, slices[-1].stop, slices[0].stage_size)]
    return [(start, stop, stage_size) for start, stop, stage_size in slices]


class _Pipeline(beam.Pipeline):  # type: ignore[misc]
    """A pipeline whose steps Beam does not take for a notebook user's.

    Under IPython, a step that is applied at the root starts Beam's interactive environment, which needs pandas,
    prints, and searches the notebook's variables. Beam asks for the root at that time only to compare with it.
    """

    is_being_built = False

    def _root_transform(self) -> Any:
        return None if self.is_being_built else super()._root_transform()


def build(job: Job, first_slices: Sequence[PlanSlice], runner: RunnerChoice, pool: Pool | None) -> beam.Pipeline:
    """Build the job's graph. Without a `pool`, the runner's workers do the tasks."""
    options = PipelineOptions(list(runner.options))
    try:
        pipeline = _Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise errors.SettingsError(f"Beam refused the options after `--`: {error}") from None
    credentials = urls.known_credentials() if runner.is_on_this_machine else {}
    address = _Address(job.output, job.name, runner.is_on_this_machine, credentials)
    handle = Shared()  # Beam copies a graph's functions even on the local runner. A handle's copy finds the same pool.
    handle.acquire(lambda: pool)

    pipeline.is_being_built = True
    *spread_stages, last = stages_of(job)
    receipts: list[beam.PCollection] = []
    for number, stage in enumerate(spread_stages):
        if number == 0:
            slices = pipeline | "Slices" >> beam.Create(_bounds(first_slices, pool is not None), reshuffle=False)
        else:
            gathered = _gather(receipts, stage.name, runner)
            slices = gathered | f"Plan {stage.name}" >> beam.FlatMap(_plan, address, number, pool is not None)
            if runner.name == "dask":
                slices = slices | f"Partitions of {stage.name}" >> _Partitions(min(job.width, _MOST_PARTITIONS))
        tasks = slices | f"Tasks of {stage.name}" >> beam.FlatMap(_read_slice, address, number)
        if pool:
            receipts.append(tasks | stage.name >> beam.ParDo(_DoInPool(address, number, handle)))
        else:
            tasks = tasks | f"Spread {stage.name}" >> beam.Reshuffle()
            receipts.append(tasks | stage.name >> beam.Map(_do_task, address, number))
    _ = _gather(receipts, last.name, runner) | last.name >> beam.Map(_commit, address)
    pipeline.is_being_built = False
    return pipeline


def _gather(receipts: list[beam.PCollection], name: str, runner: RunnerChoice) -> beam.PCollection:
    """Bring the receipts of all stages so far to one worker, once the last of them is there."""
    joined = receipts[0] if len(receipts) == 1 else tuple(receipts) | f"Join for {name}" >> beam.Flatten()
    if runner.name == "dask":
        joined = joined | f"One partition for {name}" >> _Partitions(1)
    return joined | f"Gather for {name}" >> beam.GroupByKey()


class _Partitions(beam.PTransform):  # type: ignore[misc]
    """Joins or splits a Dask bag's partitions.

    Dask groups by shuffling all partitions against each other, with dozens of its tasks for each, although receipts
    have one key. And a stage that one worker has planned would stay in one partition, and so on that worker.
    Beam has no transform that changes their number, so this one enters itself in the runner's table.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def expand(self, receipts: beam.PCollection) -> beam.PCollection:
        from apache_beam.runners.dask.transform_evaluator import TRANSLATIONS, DaskBagOp

        class Repartition(DaskBagOp):  # type: ignore[misc]
            def apply(self, input_bag: Any, side_inputs: Any = None) -> Any:
                return input_bag.repartition(npartitions=self.transform.count)

        TRANSLATIONS[_Partitions] = Repartition
        return beam.PCollection.from_(receipts)


def check_options(runner: RunnerChoice) -> None:
    """Refuse an option that Beam does not know. It would ignore it, and run without what the user meant by it."""
    if runner.name == "dask":
        from apache_beam.runners.dask import dask_runner  # noqa: F401  (It declares its options on import.)
    given = PipelineOptions(list(runner.options))
    unknown = given.get_all_options(retain_unknown_options=True).keys() - given.get_all_options().keys()
    if unknown:
        raise errors.SettingsError(f"Beam has no option --{min(unknown)}. Tokenmill's flags go before the `--`.")


def run(
    job: Job, first_slices: Sequence[PlanSlice], runner: RunnerChoice, pool: Pool | None, reporter: Reporter
) -> None:
    """Submit the job's graph, and wait for it unless the runner only submits."""
    with _errors_as_they_were(runner):
        result = build(job, first_slices, runner, pool).run()
        if not runner.waits:
            return
        if runner.name == "dataflow":
            reporter.note(f"Dataflow job {result.job_id()} is running. Ctrl-C cancels it.")
        try:
            if runner.name == "dask":
                warn_of_deadlocks(result.client, reporter)
            result.wait_until_finish()
        except KeyboardInterrupt:
            with contextlib.suppress(Exception):  # Not every runner can cancel.
                result.cancel()
            raise
        finally:
            if runner.name == "dask":
                result.client.close()


@contextlib.contextmanager
def _errors_as_they_were(runner: RunnerChoice) -> Iterator[None]:
    """Unwrap what Beam has wrapped."""
    try:
        yield
    except errors.TokenmillError:
        raise
    except Exception as error:
        if str(error).startswith("KeyboardInterrupt"):  # The local runner wraps even that.
            raise KeyboardInterrupt from None
        if carried := _CARRIED.search(str(error)):
            raise errors.rebuilt(carried[1], load(bytes.fromhex(carried[2]), str)) from None
        if runner.name == "local":
            raise
        raise errors.TokenmillError(
            f"The {runner.name} runner failed: {error}\nMend that and run the command again: finished tasks are kept."
        ) from None
