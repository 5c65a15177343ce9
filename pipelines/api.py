"""The `tokenmill` command's work as functions. docs/library.md describes them.

Each imports what it needs when it is called, so that none waits for another's libraries.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from formats.dataset import Snapshot, open_dataset
from formats.dataset.manifest import check_not_a_version, parse_location
from formats.keywords import Location, Locations, configure, notes_waits, takes_settings
from formats.storage import urls
from pipelines.tools import inspection
from schemas.errors import DamagedError, SettingsError, require_extra
from schemas.pack import WRITING_SETTINGS, ImportConfig, PackConfig
from schemas.reporter import Progress, Reporter, WarningKeeper
from schemas.results import (
    CheckResult,
    DatasetSummary,
    ExportResult,
    GcResult,
    InspectResult,
    PackResult,
    ShowResult,
    Submission,
    TaskCounts,
)
from schemas.stages import CommitReceipt
from schemas.units import plural


@notes_waits
@takes_settings(PackConfig)
def pack(
    inputs: Locations = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Tokenize raw files into a dataset. A second call resumes, and appends new files.

    The keywords are the flags of `tokenmill pack`, and `beam_options` what follows its `--`.
    """
    return _committed(run_job(configure(PackConfig, {"inputs": inputs, **settings}), beam_options, reporter))


@notes_waits
@takes_settings(ImportConfig)
def import_(
    inputs: Locations = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Convert another tool's token files into a dataset. The keywords are the flags of `tokenmill import`."""
    return _committed(run_job(configure(ImportConfig, {"inputs": inputs, **settings}), beam_options, reporter))


@notes_waits
@takes_settings(PackConfig, omit=(*WRITING_SETTINGS, "output"))
def check(inputs: Locations = None, *, reporter: Reporter | None = None, **settings: Any) -> CheckResult:
    """Find, from a sample, what a pack would make of the inputs. The keywords are the flags of `tokenmill check`."""
    from pipelines.tools.check import check

    config = configure(PackConfig, {"inputs": inputs, **settings}, omit=WRITING_SETTINGS, output="")
    return check(config, WarningKeeper(reporter))


def inspect(url: Location, *, details: bool = True) -> InspectResult:
    """Give a dataset's counts and tokenizer. Without `details`, its sources and rejects are not read."""
    return inspection.inspect(Snapshot.open(url), details)


@notes_waits
def verify(url: Location, *, reporter: Reporter | None = None) -> DatasetSummary:
    """Read every byte of a dataset. Raises `DamagedError`, which names each file that fails."""
    from formats.dataset.verify import verify

    snapshot = Snapshot.open(url)
    summary = DatasetSummary(**inspection.summary_fields(snapshot))
    faults = verify(snapshot, Progress(WarningKeeper(reporter), "Verifying", summary.bytes).advance)
    if faults:
        raise DamagedError("\n".join([f"{plural(len(faults), 'file')} failed the check.", *faults]))
    return summary


def show(url: Location, *, doc: int = 0, split: str = "train", ids: bool = False) -> ShowResult:
    """Decode a document, and name its source file and line. With `ids`, leave it undecoded."""
    return inspection.show(open_dataset(url, split), doc, ids)


@notes_waits
def export(
    url: Location,
    *,
    to: str,
    output: Location,
    overwrite: bool = False,
    drop_masks: bool = False,
    reporter: Reporter | None = None,
) -> ExportResult:
    """Write a dataset in another tool's format: megatron, modalities, datatrove, llmc or parquet."""
    from formats.peers.export import export

    keeper = WarningKeeper(reporter)
    files = export(Snapshot.open(url), to, os.fspath(output), overwrite, drop_masks, keeper)
    return ExportResult(files=files, warnings=keeper.warnings)


@notes_waits
def gc(
    url: Location,
    *,
    keep: int | None = None,
    grace: float = 24.0,
    dry_run: bool = False,
    only: Collection[str] | None = None,
    reporter: Reporter | None = None,
) -> GcResult:
    """Remove the files that none of the last `keep` versions names, sparing jobs active in the last `grace` hours.

    `only` limits it to those files, such as the ones that a dry run found and someone has approved.
    """
    from formats.dataset.layout import Layout
    from pipelines.tools.garbage import find_garbage, remove

    root, version = parse_location(url)
    if version:
        raise SettingsError("gc works on a whole dataset, not on one version. Leave out the #ID.")
    if keep is not None and keep < 1:
        raise SettingsError(f"--keep cannot be {keep}. Keep 1 version or more.")
    if not grace >= 0:
        raise SettingsError(f"--grace cannot be {grace}. Give 0 hours or more.")
    layout = Layout(root)
    garbage = find_garbage(layout, keep, grace * 3600, WarningKeeper(reporter).warn)
    if only is not None:
        approved = set(only)
        files = {file: size for file, size in garbage.files.items() if file in approved}
        garbage = msgspec.structs.replace(garbage, files=files)
    if not dry_run:
        remove(layout, garbage.files)
    return garbage


def run_job(
    config: PackConfig | ImportConfig,
    beam_options: Sequence[str],
    reporter: Reporter | None,
    wait: bool = True,
    importing_beam: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
) -> PackResult | Submission:
    """Run a pack or an import, or only submit it where `wait` or a Beam option says so."""
    from formats.machine import available_cores
    from pipelines.encode.findings import finding_warnings
    from pipelines.execute.launch import JobRequest, launch
    from pipelines.execute.runners import choose_runner
    from pipelines.read.inputs import find_sources
    from pipelines.read.token_files import find_token_files

    is_pack, keeper = isinstance(config, PackConfig), WarningKeeper(reporter)
    command = "pack" if is_pack else "import"
    require_extra("pack", f"`tokenmill {command}`", "apache_beam", "isal")
    if urls.is_http(output := urls.normalize(config.output)):
        raise SettingsError(f"--output {output} is read-only, as all HTTP is. Give a local path, s3:// or gs://.")
    check_not_a_version(output)
    if isinstance(beam_options, str):
        raise SettingsError(f"beam_options cannot be one string. Give a list, as in {beam_options.split()}.")
    runner = choose_runner(beam_options, config.output, (*config.inputs, *config.val), wait)
    inputs = find_sources(config.inputs, config.val) if is_pack else find_token_files(config.inputs, config.val)
    for warning in inputs.warnings:
        keeper.warn(warning)

    request = JobRequest(
        preparer=f"pipelines.job.packing.prepare:prepare_{command}",
        arguments=(config, inputs.sources),
        input_bytes=sum(source.size for source in inputs.sources),
        cores=config.workers or available_cores(),
    )
    job, receipt = launch(request, runner, keeper, importing_beam)
    if not isinstance(receipt, CommitReceipt):
        return Submission(job=job.name, url=job.output)

    snapshot = Snapshot.open(f"{job.output}#{receipt.id}")
    for warning in finding_warnings(snapshot.manifest.provenance.findings):
        keeper.warn(warning)
    if (config.val or config.val_fraction) and "val" not in snapshot.manifest.splits:
        keeper.warn("No document went to validation, so there is no such split. Raise --val-fraction, or check --val.")
    return PackResult(
        **inspection.summary_fields(snapshot),
        tasks=TaskCounts(run=receipt.run, reused=receipt.reused),
        passed_over=len(inputs.passed_over),
        passed_over_files=inputs.passed_over,
        input_bytes=receipt.input_bytes,
        warnings=keeper.warnings,
    )


def _committed(outcome: PackResult | Submission) -> PackResult:
    if isinstance(outcome, Submission):
        raise SettingsError(
            f"Job {outcome.job} was built and not run, as the Beam options ask, so it has no result. "
            "Leave out --dry_run and --template_location, or use the command."
        )
    return outcome
