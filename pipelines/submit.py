"""Run the job of `pack`, `import`, `curate`, `annotate` or `mix`, from its config to its result."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from formats.dataset import Snapshot
from formats.dataset.manifest import check_not_a_version, parse_location
from formats.dataset.verify import forget_damaged_columns
from formats.machine import available_cores
from formats.storage import urls
from pipelines.curate.curators import AnnotateConfig, CurateConfig, PackConfig, chosen_curators, most_dropped_warning
from pipelines.encode.findings import finding_warnings
from pipelines.execute.launch import JobRequest, Startup, launch
from pipelines.execute.pool import Overlap
from pipelines.execute.runners import choose_runner
from pipelines.job.mixing.commit import mixture_warnings
from pipelines.job.mixing.prepare import finished_mixture, prepare_mix
from pipelines.job.prepare import prepare_annotate, prepare_curate, prepare_import, prepare_pack
from pipelines.read.inputs import find_sources
from pipelines.read.pages import has_pages
from pipelines.read.token_files import find_token_files
from pipelines.tools import inspection
from schemas.errors import SettingsError, require_extra
from schemas.manifest import Manifest
from schemas.mix import MixConfig
from schemas.pack import ImportConfig, JobConfig
from schemas.reporter import Reporter, WarningKeeper
from schemas.results import CommonLine, PackResult, RepeatedLines, Submission, TaskCounts
from schemas.stages import CommitReceipt

AnyJobConfig = PackConfig | ImportConfig | CurateConfig | AnnotateConfig | MixConfig

_COMMANDS = {
    PackConfig: "pack",
    ImportConfig: "import",
    CurateConfig: "curate",
    AnnotateConfig: "annotate",
    MixConfig: "mix",
}
_PAGE_COST = 4  # A byte of web pages counts as so many of text, in choosing how many processes to start.


class _FoundWork(NamedTuple):
    request: JobRequest
    passed_over: list[str]
    expects_validation: bool


def run_job(
    config: AnyJobConfig,
    beam_options: Sequence[str],
    reporter: Reporter | None,
    wait: bool = True,
    startup: Startup | None = None,
) -> PackResult | Submission:
    """Run a job, or only submit it where `wait` or a Beam option says so."""
    keeper = WarningKeeper(reporter)
    require_extra("pack", f"`tokenmill {_COMMANDS[type(config)]}`", "apache_beam", "isal")
    given_output = re.sub("#[0-9a-f]{32}$", "", config.url) if isinstance(config, AnnotateConfig) else config.output
    if urls.is_http(output := urls.normalize(given_output)):
        name = output if isinstance(config, AnnotateConfig) else f"--output {output}"
        raise SettingsError(f"{name} is read-only, as all HTTP is. Give a local path, s3:// or gs://.")
    check_not_a_version(output)
    if isinstance(beam_options, str):
        raise SettingsError(f"beam_options cannot be one string. Give a list, as in {beam_options.split()}.")
    read_by_workers = _read_by_workers(config)
    for url in getattr(config, "against", ()):
        parse_location(url)  # So that the pool, once it starts, is told of any credentials in it.
        read_by_workers.append(url)
    runner = choose_runner(beam_options, given_output, read_by_workers, wait)
    if isinstance(config, AnnotateConfig) and config.forget_damaged:
        forget_damaged_columns(Snapshot.open(config.url), keeper.warn)
        if not chosen_curators(config, "annotate"):
            return _result(Snapshot.open(config.url), None, [], keeper)
    if isinstance(config, MixConfig):
        datasets = list(map(Snapshot.open, config.urls))
        if runner.waits and (mixture := finished_mixture(config, datasets)):
            _warn_of_outcome(mixture.manifest, False, keeper)
            return _result(mixture, None, [], keeper)
        work = _find_datasets(config, datasets)
    else:
        work = _find_files(config, keeper) if isinstance(config, JobConfig) else _find_dataset(config)

    job, receipt = launch(work.request, runner, keeper, startup)
    if not isinstance(receipt, CommitReceipt):
        return Submission(job=job.name, url=job.output)

    snapshot = Snapshot.open(f"{job.output}#{receipt.id}")
    if not isinstance(config, AnnotateConfig):
        _warn_of_outcome(snapshot.manifest, work.expects_validation, keeper)
    return _result(snapshot, receipt, work.passed_over, keeper)


def _read_by_workers(config: AnyJobConfig) -> list[str]:
    if isinstance(config, JobConfig):
        return [*config.inputs, *config.val]
    return [*config.urls] if isinstance(config, MixConfig) else [config.url]


def _warn_of_outcome(manifest: Manifest, expects_validation: bool, keeper: Reporter) -> None:
    for warning in (*finding_warnings(manifest.provenance.findings), *mixture_warnings(manifest)):
        keeper.warn(warning)
    if warning_of_loss := most_dropped_warning(manifest.records.dropped_by, manifest.records.read, "were dropped"):
        keeper.warn(warning_of_loss)
    if expects_validation and "val" not in manifest.splits:
        keeper.warn(
            "No document is left in validation, so there is no such split. Pack more into it, or drop less."
            if manifest.records.dropped
            else "No document went to validation, so there is no such split. Raise --val-fraction, or check --val."
        )


def _result(
    snapshot: Snapshot, receipt: CommitReceipt | None, passed_over: list[str], keeper: WarningKeeper
) -> PackResult:
    signatures = receipt.signatures if receipt else None
    return PackResult(
        **inspection.summary_fields(snapshot),
        tasks=TaskCounts(run=receipt.run, reused=receipt.reused) if receipt else TaskCounts(run=0, reused=0),
        signatures=signatures and TaskCounts(run=signatures[0], reused=signatures[1]),
        repeated_lines=_repeated_lines(receipt),
        passed_over=len(passed_over),
        passed_over_files=passed_over,
        input_bytes=receipt.input_bytes if receipt else 0,
        warnings=keeper.warnings,
    )


def _repeated_lines(receipt: CommitReceipt | None) -> RepeatedLines | None:
    if receipt is None or receipt.removed_lines is None:
        return None
    commonest = [CommonLine(line=entry.line, documents=entry.documents) for entry in receipt.commonest_lines]
    return RepeatedLines(removed=receipt.removed_lines, commonest=commonest)


def _find_files(config: PackConfig | ImportConfig, reporter: Reporter) -> _FoundWork:
    if isinstance(config, ImportConfig):
        inputs = find_token_files(config.inputs, config.val, config.reading)
    else:
        inputs = find_sources(config.inputs, config.val, reading=config.reading)
    for warning in inputs.warnings:
        reporter.warn(warning)
    locations = [urls.normalize(config.output), *(source.url for source in inputs.sources)]
    overlap = Overlap.WRITES if all(map(urls.is_local, locations)) else Overlap.READS_AND_WRITES
    has_maps = isinstance(config, PackConfig) and bool(config.maps)  # A user's function may not be safe in threads.
    request = JobRequest(
        preparer=prepare_import if isinstance(config, ImportConfig) else prepare_pack,
        arguments=(config, inputs.sources),
        input_bytes=sum(source.size for source in inputs.sources) * (_PAGE_COST if has_pages(inputs.sources) else 1),
        cores=config.workers or available_cores(),
        overlap=Overlap.NOTHING if has_maps else overlap,
    )
    return _FoundWork(request, inputs.passed_over, bool(config.val or config.val_fraction))


def _find_dataset(config: CurateConfig | AnnotateConfig) -> _FoundWork:
    dataset = Snapshot.open(config.url)
    request = JobRequest(
        preparer=prepare_curate if isinstance(config, CurateConfig) else prepare_annotate,
        arguments=(config, dataset.url),
        input_bytes=sum(split.bytes for split in dataset.manifest.splits.values()),
        cores=config.workers or available_cores(),
    )
    return _FoundWork(request, [], "val" in dataset.manifest.splits)


def _find_datasets(config: MixConfig, datasets: list[Snapshot]) -> _FoundWork:
    held = sum(split.bytes for dataset in datasets for split in dataset.manifest.splits.values())
    request = JobRequest(
        preparer=prepare_mix,
        arguments=(config, [dataset.url for dataset in datasets]),
        input_bytes=max(held, 2 * (config.tokens or 0)),
        cores=config.workers or available_cores(),
    )
    return _FoundWork(request, [], False)
