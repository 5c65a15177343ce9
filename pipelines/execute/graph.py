"""The Beam graph. For each stage: gather the receipts that it needs, plan it, and do its tasks.

It carries plans, receipts and the chunks of the exchange, and no text or tokens.

It holds a plan as at most 2,048 byte ranges of a stored file, and each later stage is planned on a worker. So the graph
does not grow with the corpus.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils.shared import Shared

from formats.dataset.layout import Layout
from formats.machine import available_cores
from formats.storage import urls
from pipelines.execute.pool import Pool
from pipelines.execute.runners import RunnerChoice, submitting, warn_of_deadlocks
from pipelines.job import exchange
from pipelines.job.stage import Stage, needed_by, sender_of, stages_of
from pipelines.job.state import PlanSlice, read_job, read_plan
from pipelines.job.worker import Done, Worker, in_brief, threads_for
from pipelines.process import use_hub_token
from schemas import errors
from schemas.errors import without_quotes
from schemas.job import Job, Task
from schemas.reporter import Reporter
from schemas.stored import dump, load

# Runners hand back a worker's error as text. This carries one of ours through it.
_CARRIED = re.compile(r"tokenmill-error:(\w+):([0-9a-f]+)")

_MOST_PARTITIONS = 2048  # Of a bag on Dask.
# Its `GroupByKey` makes dozens of Dask's tasks for each partition, so an exchange has one for so many bytes of input.
_EXCHANGE_BYTES, _LEAST_EXCHANGE_PARTITIONS, _MOST_EXCHANGE_PARTITIONS = 128_000_000, 6, 256
_NO_TASK: Done = (-1, -1, b"")
_THE_TASK = -1

# What the exchange brings a task: a sender's index and its chunk, or `_THE_TASK`, the task itself and its stage's size.
Sent = tuple[int, bytes, int]
Bounds = tuple[int, int, int]  # A `PlanSlice` as the plain tuple that every runner can encode.


@dataclass(frozen=True)
class _Address:
    """All that the graph holds of a job. `credentials` is empty unless every worker is on this machine."""

    output: str
    name: str
    is_on_this_machine: bool
    credentials: urls.Credentials
    hub_token_secret: str  # Its name alone.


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
        if address.hub_token_secret:
            use_hub_token(address.hub_token_secret)
        yield _worker(address.output, address.name)
    except errors.TokenmillError as error:
        logged = without_quotes(str(error))  # Beam logs an error, and a cluster keeps its logs.
        carried = dump(str(error) if address.is_on_this_machine else logged).hex()
        raise RuntimeError(f"tokenmill-error:{type(error).__name__}:{carried} {logged!a}") from None


def _plan(gathered: tuple[int, Iterable[Done]], address: _Address, stage: int) -> list[Bounds]:
    with _working(address) as worker:
        return _bounds(worker.plan(stage, _finished(gathered)))


def _finished(gathered: tuple[int, Iterable[Done]]) -> Iterator[Done]:
    return (done for done in gathered[1] if done != _NO_TASK)


def _read_slice(bounds: Bounds, address: _Address, stage: int) -> list[tuple[bytes, int]]:
    start, stop, stage_size = bounds
    with _working(address) as worker:
        return [(task, stage_size) for task in read_plan(worker.job, stage, start, stop)]


def _do_task(
    element: tuple[bytes, int], address: _Address, stage: int, received: Iterable[bytes] = ()
) -> tuple[int, Done]:
    task, stage_size = element
    with _working(address) as worker:
        threads = threads_for(load(task, Task), available_cores(), stage_size)
        done = worker.do_task(stage, task, threads, received=received)
        _count(worker, [done])
        return 0, done


def _chunks(element: tuple[int, Done], address: _Address) -> Iterator[tuple[int, Sent]]:
    _, done = element
    with _working(address) as worker:
        for receiver, chunk in worker.sent_by(done):
            yield receiver, (done[1], chunk, 0)


def _by_index(element: tuple[bytes, int]) -> tuple[int, Sent]:
    task, stage_size = element
    return load(task, Task).index, (_THE_TASK, task, stage_size)


def _do_receiving_task(grouped: tuple[int, Iterable[Sent]], address: _Address, stage: int) -> tuple[int, Done]:
    _, arrived = grouped
    task = next((content, stage_size) for sender, content, stage_size in arrived if sender == _THE_TASK)
    chunks = ((sender, content) for sender, content, _ in arrived if sender != _THE_TASK)
    return _do_task(task, address, stage, exchange.in_order(chunks))


def _in_brief(element: tuple[int, Done]) -> tuple[int, Done]:
    return 0, in_brief(element[1])


def _commit(gathered: tuple[int, Iterable[Done]], address: _Address) -> None:
    with _working(address) as worker:
        worker.commit(_finished(gathered))


def _run_in_pool(
    earlier: tuple[int, list[Done]], address: _Address, stage: int, pool: Shared
) -> tuple[int, list[Done]]:
    with _working(address) as worker:
        done = pool.acquire(lambda: None).run_stage(worker, stage, earlier[1])
        _count(worker, done)
        return 0, earlier[1] + done


def _count(worker: Worker, finished: Iterable[Done]) -> None:
    for done in finished:
        for name, count in worker.counters(done).items():
            Metrics.counter("tokenmill", name).inc(count)


def _bounds(slices: Sequence[PlanSlice]) -> list[Bounds]:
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
    address = _Address(job.output, job.name, runner.is_on_this_machine, credentials, runner.hub_token_secret)
    pipeline.is_being_built = True
    if pool:
        gathered = _pooled_stages(pipeline, job, address, pool)
    else:
        gathered = _spread_stages(pipeline, job, address, first_slices, runner.name == "dask")
    _ = gathered | job.stages[-1] >> beam.Map(_commit, address)
    pipeline.is_being_built = False
    return pipeline


def _pooled_stages(pipeline: beam.Pipeline, job: Job, address: _Address, pool: Pool) -> beam.PCollection:
    """Make each stage one step. The pool spreads its tasks, and the disk is their exchange."""
    handle = Shared()  # Beam copies a graph's functions even on the local runner. A handle's copy finds the same pool.
    handle.acquire(lambda: pool)
    finished = pipeline | "Start" >> beam.Create([(0, [])], reshuffle=False)
    for number, name in enumerate(job.stages[:-1]):
        finished = finished | name >> beam.Map(_run_in_pool, address, number, handle)
    return finished


def _spread_stages(
    pipeline: beam.Pipeline, job: Job, address: _Address, first_slices: Sequence[PlanSlice], is_dask: bool
) -> beam.PCollection:
    """Have the runner's workers do the tasks. Return what the last stage needs."""
    stages = stages_of(job)
    receipts: list[beam.PCollection] = []

    def created(name: str, elements: Sequence[Any]) -> beam.PCollection:
        """Dask names data by its content, and fails a job that has a name which it is forgetting from the last one."""
        if not is_dask:
            return pipeline | name >> beam.Create(elements, reshuffle=False)
        own = pipeline | name >> beam.Create([(job.name, element) for element in elements], reshuffle=False)
        return own | f"Elements of {name}" >> beam.Values()

    # Without it, nothing would be gathered after stages with no task, and the next would not be planned.
    no_task = created("No task", [(0, _NO_TASK)])

    def in_partitions(elements: beam.PCollection, count: int, name: str) -> beam.PCollection:
        return elements | f"Partitions of {name}" >> _Partitions(count) if is_dask else elements

    def gather(stage: int, awaited: Iterable[int]) -> beam.PCollection:
        """Bring the receipts that a stage needs to one worker, once the `awaited` stages have ended too."""
        name, needed = stages[stage].name, needed_by(stages, stage)
        parts = [no_task, *(receipts[number] for number in needed)]
        for number in sorted({*awaited}.difference(needed)):
            parts.append(receipts[number] | f"{stages[number].name} in brief for {name}" >> beam.Map(_in_brief))
        joined = in_partitions(parts | f"Join for {name}" >> beam.Flatten(), 1, f"receipts for {name}")
        return joined | f"Gather for {name}" >> beam.GroupByKey()

    for number, stage in enumerate(stages[:-1]):
        name, sender = stage.name, sender_of(stages, number)
        width = _dask_partitions(job, stage, sender is not None)
        if number == 0:
            slices = created("Slices", _bounds(first_slices))
        else:
            slices = gather(number, [number - 1]) | f"Plan {name}" >> beam.FlatMap(_plan, address, number)
            if sender is None:
                slices = in_partitions(slices, width, name)
        tasks = slices | f"Tasks of {name}" >> beam.FlatMap(_read_slice, address, number)
        if sender is not None:
            chunks = receipts[sender] | f"Chunks for {name}" >> beam.FlatMap(_chunks, address)
            sent = (chunks, tasks | f"Indexes of {name}" >> beam.Map(_by_index)) | f"Send to {name}" >> beam.Flatten()
            grouped = in_partitions(sent, width, name) | f"Exchange for {name}" >> beam.GroupByKey()
            receipts.append(grouped | name >> beam.Map(_do_receiving_task, address, number))
        else:
            tasks = tasks | f"Spread {name}" >> beam.Reshuffle()
            receipts.append(tasks | name >> beam.Map(_do_task, address, number))
    return gather(len(receipts), range(len(receipts)))


def _dask_partitions(job: Job, stage: Stage[Any, Any], receives: bool) -> int:
    """Choose how many parts a stage's work has. Dask must know before the stage is planned."""
    count = min(job.width, _MOST_PARTITIONS)
    if receives:
        count = min(count, _LEAST_EXCHANGE_PARTITIONS + job.size // _EXCHANGE_BYTES, _MOST_EXCHANGE_PARTITIONS)
    return -(-count // 4) if stage.is_light else count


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


def import_runner(runner: RunnerChoice) -> None:
    """Load now what Beam would load only once it has a graph."""
    if runner.pooled:
        from apache_beam.runners.portability.fn_api_runner import fn_runner  # noqa: F401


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
        pipeline = build(job, first_slices, runner, pool)
        with submitting(runner):
            result = pipeline.run()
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
