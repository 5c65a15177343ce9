"""The Beam graph: read the plan, run each task, gather the receipts, commit. It carries no text and no tokens."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.window import GlobalWindows

from formats import terminal
from formats.machine import available_cores
from pipelines import stages
from pipelines.pool import pools
from pipelines.runners import RunnerChoice
from schemas import errors
from schemas.job import Job, Task, dump, load

# Runners hand back a worker's error as text. This carries one of ours through it.
_CARRIED = re.compile(r"tokenmill-error:(\w+):([0-9a-f]+)")


@contextlib.contextmanager
def _carrying_errors() -> Iterator[None]:
    try:
        yield
    except errors.TokenmillError as error:
        raise RuntimeError(f"tokenmill-error:{type(error).__name__}:{dump(str(error)).hex()} {error!a}") from None


def _read_slice(bounds: tuple[int, int], output: str, name: str) -> list[bytes]:
    with _carrying_errors():
        stages.load_job(output, name)
        return stages.read_plan(output, name, *bounds)


class _RunTasks(beam.DoFn):  # type: ignore[misc]
    """A worker does each task as it comes. On the local runner, a bundle's tasks share the machine's pool."""

    def __init__(self, output: str, name: str) -> None:
        self._output, self._name = output, name

    def start_bundle(self) -> None:
        self._pooled: list[Task] = []

    def process(self, encoded: bytes) -> Iterator[tuple[int, tuple[int, bytes]]]:
        task = load(encoded, Task)
        if self._name in pools:
            self._pooled.append(task)
            return
        with _carrying_errors():
            job = stages.load_job(self._output, self._name)
            receipt = stages.do_task(job, task, stages.threads_for(task, available_cores(), job.size))
        yield 0, (task.index, dump(receipt))

    def finish_bundle(self) -> Iterator[Any]:
        if self._pooled:
            with _carrying_errors():
                for task, receipt in pools[self._name].run(stages.load_job(self._output, self._name), self._pooled):
                    yield GlobalWindows.windowed_value((0, (task.index, dump(receipt))))


def _commit(gathered: tuple[int, Iterable[tuple[int, bytes]]], output: str, name: str) -> None:
    with _carrying_errors():
        stages.finish(stages.load_job(output, name), gathered[1])


def build(job: Job, slices: Sequence[tuple[int, int]], runner: RunnerChoice) -> beam.Pipeline:
    options = PipelineOptions(list(runner.options))
    try:
        pipeline = beam.Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise errors.SettingsError(f"Beam refused the options after `--`: {error}") from None
    address = job.output, job.name
    tasks = pipeline | "Slices" >> beam.Create(slices, reshuffle=False) | "Plan" >> beam.FlatMap(_read_slice, *address)
    if not runner.pooled:
        tasks = tasks | "Spread" >> beam.Reshuffle()
    receipts = tasks | "Tokenize" >> beam.ParDo(_RunTasks(*address))
    _ = receipts | "Gather" >> beam.GroupByKey() | "Commit" >> beam.Map(_commit, *address)
    return pipeline


def check_options(runner: RunnerChoice) -> None:
    """Beam ignores an option that it does not know, and the job would run without what the user meant by it."""
    if runner.name == "dask":
        from apache_beam.runners.dask import dask_runner  # noqa: F401  (It declares its options on import.)
    with _quiet():
        given = PipelineOptions(list(runner.options))
        unknown = given.get_all_options(retain_unknown_options=True).keys() - given.get_all_options().keys()
    if unknown:
        raise errors.SettingsError(f"Beam has no option --{min(unknown)}. Tokenmill's own flags go before the `--`.")


def run(job: Job, slices: Sequence[tuple[int, int]], runner: RunnerChoice, wait: bool) -> None:
    try:
        with _quiet() if runner.name != "dataflow" else contextlib.nullcontext():
            result = build(job, slices, runner).run()
            if runner.name == "dataflow" and not runner.submits_only:
                terminal.note(f"Dataflow job {result.job_id()} is running. Ctrl-C cancels it.")
            try:
                if wait:
                    result.wait_until_finish()
            except KeyboardInterrupt:
                with contextlib.suppress(Exception):  # Not every runner can cancel.
                    result.cancel()
                raise
            finally:
                if wait and runner.name == "dask":
                    result.client.close()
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


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Beam logs the traceback of each error that it also raises."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
