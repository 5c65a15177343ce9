"""Run a job of any stages from start to end."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from formats.children import Child
from formats.imports import import_path
from pipelines.execute.pool import Overlap, Pool
from pipelines.execute.runners import RunnerChoice, capturing_beam_logs
from pipelines.execute.watch import watching
from pipelines.job.stage import PlannedJob
from pipelines.job.state import collect, remove_data
from schemas.errors import StorageError, TokenmillError
from schemas.job import Job, Receipt
from schemas.reporter import Reporter
from schemas.stages import CommitReceipt

# The input bytes that pay for starting a worker process.
_BYTES_A_PROCESS = 8_000_000


@dataclass(frozen=True)
class JobRequest:
    """`preparer` is a module's function that takes `arguments` and then `warn`.

    It may run in another process, so the arguments travel as JSON, and come back by its annotations.
    """

    preparer: Callable[..., PlannedJob]
    arguments: Sequence[Any]
    input_bytes: int
    cores: int
    overlap: Overlap = Overlap.NOTHING


@dataclass(frozen=True)
class Startup:
    """How a command, which has its process to itself, shortens a pooled job's start. The library leaves both out."""

    forked: Sequence[Child] = ()
    importing_beam: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext


def launch(
    request: JobRequest, runner: RunnerChoice, reporter: Reporter, startup: Startup | None = None
) -> tuple[Job, Receipt | None]:
    """Return the job and its last stage's receipt, which is None where the runner does not wait."""
    startup = startup or Startup()
    processes = min(request.cores, request.input_bytes // _BYTES_A_PROCESS) if runner.pooled else 0
    # Dataflow tells why a worker failed only through Beam's log.
    on_beam_warning = reporter.note if runner.name == "dataflow" else None
    pool = Pool(request.cores, processes, reporter, request.overlap, startup.forked)
    with contextlib.closing(pool), capturing_beam_logs(on_beam_warning):
        preparing = pool.prepare(import_path(request.preparer), request.arguments)
        if not processes:
            preparing.result()
        with startup.importing_beam() if runner.pooled else contextlib.nullcontext():
            from pipelines.execute import graph  # The pool prepares the job while Beam is imported.

            graph.import_runner(runner)
        job, slices = preparing.result()
        with _removing_data_on_error(job):
            if runner.has_user_options:
                graph.check_options(runner)
            if runner.pooled:
                graph.run(job, slices, runner, pool, reporter)
            else:
                reporter.note(f"Submitting the job to the {runner.name} runner.")
                with watching(job, reporter) if runner.waits else contextlib.nullcontext():
                    graph.run(job, slices, runner, None, reporter)
    if not runner.waits:
        return job, None
    receipt = collect(job)
    if receipt is None:
        raise TokenmillError(
            f"The {runner.name} runner ended without a commit. See its logs, then run the command again."
        )
    for warning in receipt.warnings if isinstance(receipt, CommitReceipt) else ():
        reporter.warn(warning)
    return job, receipt


@contextlib.contextmanager
def _removing_data_on_error(job: Job) -> Iterator[None]:
    """The data may be large, or a user's source with a key in it. A store that has failed is not asked again."""
    try:
        yield
    except StorageError:
        raise
    except TokenmillError:
        with contextlib.suppress(StorageError):
            remove_data(job)
        raise
