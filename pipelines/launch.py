"""Run a pack or an import from start to end."""

import contextlib
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from formats import storage, terminal, urls
from formats.layout import Layout
from formats.machine import available_cores
from pipelines import importing
from pipelines.inputs import find_sources
from pipelines.pool import Pool, pools
from pipelines.runners import choose_runner
from pipelines.stages import collect, read_plan
from schemas.errors import SettingsError, TokenmillError, require_extra
from schemas.job import Job, Outcome, Task, load
from schemas.pack import ImportConfig, PackConfig
from schemas.settings import checked

# The input bytes that pay for starting a worker process.
_BYTES_A_PROCESS = 8_000_000
_WATCH_INTERVAL = 5.0  # Seconds.
_CLOUD_CLIENTS = ("google.cloud", "google.api_core", "google.auth", "apitools", "boto3", "pymongo", "bson", "pandas")


@dataclass(frozen=True)
class Launched:
    """`outcome` is None for a job that was only submitted."""

    job: Job
    outcome: Outcome | None
    passed_over: list[str]


def launch(
    config: PackConfig | ImportConfig, beam_options: Sequence[str] = (), wait: bool = True, own_process: bool = False
) -> Launched:
    """`own_process` says that this process does nothing else with Beam, which may then be loaded in part."""
    config = checked(config)
    command = "pack" if isinstance(config, PackConfig) else "import"
    require_extra("pack", f"`tokenmill {command}`", "apache_beam", "isal")
    output = urls.normalize(config.output)
    if urls.is_http(output):
        raise SettingsError(f"--output {output} is read-only, as all HTTP is. Give a local path, s3:// or gs://.")
    runner = choose_runner(beam_options, output, map(urls.normalize, (*config.inputs, *config.val)))
    inputs = (
        find_sources(config.inputs, config.val)
        if isinstance(config, PackConfig)
        else importing.find_token_files(config)
    )
    for warning in inputs.warnings:
        terminal.warn(warning)

    cores = config.workers or available_cores()
    worth = sum(source.size for source in inputs.sources) // _BYTES_A_PROCESS if runner.pooled else 0
    with contextlib.closing(Pool(cores, min(cores, worth), terminal.warn)) as pool:
        preparing = pool.prepare(command, config, inputs.sources)
        if not worth:
            preparing.result()
        with _quick_import(own_process and runner.pooled):
            from pipelines import graph  # Beam takes over a second to import, which the pool spends preparing.
        prepared = preparing.result()
        job = prepared.job
        if beam_options:
            graph.check_options(runner)
        waits = wait and not runner.submits_only
        if not runner.pooled:
            terminal.note(f"Submitting {job.tasks:,} tasks to the {runner.name} runner.")
        with (
            terminal.byte_progress("Packing" if command == "pack" else "Importing", job.size) as pool.advance,
            _pooled(job, pool) if runner.pooled else _watching(job, pool.advance),
        ):
            graph.run(job, prepared.slices, runner, waits)
    outcome = collect(job) if waits else None
    if waits and outcome is None:
        raise TokenmillError(
            f"The {runner.name} runner ended without a commit. See its logs, then run the command again."
        )
    return Launched(job, outcome, inputs.passed_over)


@contextlib.contextmanager
def _pooled(job: Job, pool: Pool) -> Iterator[None]:
    pools[job.name] = pool
    try:
        yield
    finally:
        del pools[job.name]


@contextlib.contextmanager
def _watching(job: Job, advance: Callable[[int], None]) -> Iterator[None]:
    """Follow a job that runs elsewhere by the receipts that appear, listing them a tenth of the time at most."""
    over, layout = threading.Event(), Layout(job.output)

    def watch() -> None:
        pause, sizes = _WATCH_INTERVAL, None
        while not over.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(TokenmillError):  # Progress is never worth a failed job.
                if sizes is None:
                    tasks = (load(line, Task) for line in read_plan(job.output, job.name))
                    sizes = {layout.receipt(task.key): task.size for task in tasks}
                advance(sum(sizes.pop(file.url, 0) for file in storage.walk(layout.at("receipts"))))
            pause = max(_WATCH_INTERVAL, 10 * (time.monotonic() - started))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join(2)


@contextlib.contextmanager
def _quick_import(local_only: bool) -> Iterator[None]:
    """Beam loads the client of every cloud that is installed, which can double its start-up, and all our storage
    goes through fsspec."""
    hidden = [name for name in _CLOUD_CLIENTS if name not in sys.modules] if local_only else []
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It warns of each client that it lacks.
    try:
        yield
    finally:
        logging.disable(silenced)
        for name in hidden:
            del sys.modules[name]
        if local_only:
            gc.freeze()  # The collector then passes over Beam's objects, at exit too.
