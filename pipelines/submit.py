"""Run the job of `pack`, `import` or `curate`, from its config to its result."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from formats.dataset import Snapshot
from formats.dataset.manifest import check_not_a_version, parse_location
from formats.machine import available_cores
from formats.storage import urls
from pipelines.curate.curators import CurateConfig, PackConfig, most_dropped_warning
from pipelines.encode.findings import finding_warnings
from pipelines.execute.launch import JobRequest, launch
from pipelines.execute.runners import choose_runner
from pipelines.job.prepare import prepare_curate, prepare_import, prepare_pack
from pipelines.read.inputs import find_sources
from pipelines.read.token_files import find_token_files
from pipelines.tools import inspection
from schemas.errors import SettingsError, require_extra
from schemas.pack import ImportConfig
from schemas.reporter import Reporter, WarningKeeper
from schemas.results import PackResult, Submission, TaskCounts
from schemas.stages import CommitReceipt

AnyJobConfig = PackConfig | ImportConfig | CurateConfig

_COMMANDS = {PackConfig: "pack", ImportConfig: "import", CurateConfig: "curate"}


class _FoundWork(NamedTuple):
    request: JobRequest
    passed_over: list[str]
    expects_validation: bool


def run_job(
    config: AnyJobConfig,
    beam_options: Sequence[str],
    reporter: Reporter | None,
    wait: bool = True,
    importing_beam: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
) -> PackResult | Submission:
    """Run a job, or only submit it where `wait` or a Beam option says so."""
    keeper = WarningKeeper(reporter)
    require_extra("pack", f"`tokenmill {_COMMANDS[type(config)]}`", "apache_beam", "isal")
    if urls.is_http(output := urls.normalize(config.output)):
        raise SettingsError(f"--output {output} is read-only, as all HTTP is. Give a local path, s3:// or gs://.")
    check_not_a_version(output)
    if isinstance(beam_options, str):
        raise SettingsError(f"beam_options cannot be one string. Give a list, as in {beam_options.split()}.")
    read_by_workers = [config.url] if isinstance(config, CurateConfig) else [*config.inputs, *config.val]
    for url in getattr(config, "against", ()):
        parse_location(url)  # So that the pool, once it starts, is told of any credentials in it.
        read_by_workers.append(url)
    runner = choose_runner(beam_options, config.output, read_by_workers, wait)
    work = _find_dataset(config) if isinstance(config, CurateConfig) else _find_files(config, keeper)

    job, receipt = launch(work.request, runner, keeper, importing_beam)
    if not isinstance(receipt, CommitReceipt):
        return Submission(job=job.name, url=job.output)

    snapshot = Snapshot.open(f"{job.output}#{receipt.id}")
    manifest = snapshot.manifest
    for warning in finding_warnings(manifest.provenance.findings):
        keeper.warn(warning)
    if warning_of_loss := most_dropped_warning(manifest.records.dropped_by, manifest.records.read, "were dropped"):
        keeper.warn(warning_of_loss)
    if work.expects_validation and "val" not in manifest.splits:
        keeper.warn(
            "No document is left in validation, so there is no such split. Pack more into it, or drop less."
            if manifest.records.dropped
            else "No document went to validation, so there is no such split. Raise --val-fraction, or check --val."
        )
    return PackResult(
        **inspection.summary_fields(snapshot),
        tasks=TaskCounts(run=receipt.run, reused=receipt.reused),
        signatures=receipt.signatures and TaskCounts(run=receipt.signatures[0], reused=receipt.signatures[1]),
        passed_over=len(work.passed_over),
        passed_over_files=work.passed_over,
        input_bytes=receipt.input_bytes,
        warnings=keeper.warnings,
    )


def _find_files(config: PackConfig | ImportConfig, reporter: Reporter) -> _FoundWork:
    if isinstance(config, ImportConfig):
        inputs = find_token_files(config.inputs, config.val, config.reading)
    else:
        inputs = find_sources(config.inputs, config.val, reading=config.reading)
    for warning in inputs.warnings:
        reporter.warn(warning)
    locations = [urls.normalize(config.output), *(source.url for source in inputs.sources)]
    has_maps = isinstance(config, PackConfig) and bool(config.maps)  # A user's function may not be safe in threads.
    request = JobRequest(
        preparer=prepare_import if isinstance(config, ImportConfig) else prepare_pack,
        arguments=(config, inputs.sources),
        input_bytes=sum(source.size for source in inputs.sources),
        cores=config.workers or available_cores(),
        overlaps=not has_maps and not all(map(urls.is_local, locations)),
    )
    return _FoundWork(request, inputs.passed_over, bool(config.val or config.val_fraction))


def _find_dataset(config: CurateConfig) -> _FoundWork:
    dataset = Snapshot.open(config.url)
    request = JobRequest(
        preparer=prepare_curate,
        arguments=(config, dataset.url),
        input_bytes=sum(split.bytes for split in dataset.manifest.splits.values()),
        cores=config.workers or available_cores(),
    )
    return _FoundWork(request, [], "val" in dataset.manifest.splits)
