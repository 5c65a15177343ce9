"""The `tokenmill` command's work as functions. docs/library.md describes them.

Each imports what it needs when it is called, so that none waits for another's libraries.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from formats.dataset import Snapshot, open_dataset
from formats.dataset.manifest import parse_location
from formats.keywords import Location, Locations, configure, notes_waits, takes_settings
from pipelines.curate.curators import AnnotateConfig, CurateConfig, PackConfig
from pipelines.learn.vocabulary.config import TokenizerConfig
from pipelines.tools import inspection
from schemas.errors import DamagedError, SettingsError, require_extra
from schemas.mix import MixConfig
from schemas.pack import WRITING_SETTINGS, ImportConfig
from schemas.recipe import BuildResult
from schemas.reporter import Progress, Reporter, WarningKeeper
from schemas.results import (
    CheckResult,
    DatasetSummary,
    Drop,
    ExportResult,
    FindResult,
    GcResult,
    InspectResult,
    PackResult,
    ShowResult,
    Submission,
    WhyResult,
)
from schemas.scorer import ScorerConfig, ScorerResult
from schemas.units import plural
from schemas.vocabulary import TokenizerResult

if TYPE_CHECKING:
    from pipelines.submit import AnyJobConfig
    from pipelines.tools.query import QueryResult
    from pipelines.view.server import Viewer


@notes_waits
@takes_settings(PackConfig)
def pack(
    inputs: Locations = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Tokenize raw files into a dataset. A second call resumes, and appends new files.

    The keywords are the flags of `tokenmill pack`, and `beam_options` what follows its `--`.
    """
    return _committed(configure(PackConfig, {"inputs": inputs, **settings}), beam_options, reporter)


@notes_waits
@takes_settings(ImportConfig)
def import_(
    inputs: Locations = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Convert another tool's token files into a dataset. The keywords are the flags of `tokenmill import`."""
    return _committed(configure(ImportConfig, {"inputs": inputs, **settings}), beam_options, reporter)


@notes_waits
@takes_settings(CurateConfig)
def curate(
    url: Location | None = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Make a dataset of what stays of another, with no tokenizing. The keywords are the flags of `tokenmill curate`."""
    return _committed(configure(CurateConfig, {"url": url, **settings}), beam_options, reporter)


@notes_waits
@takes_settings(AnnotateConfig)
def annotate(
    url: Location | None = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Add columns to a dataset. Its shards and its id stay. The keywords are the flags of `tokenmill annotate`."""
    return _committed(configure(AnnotateConfig, {"url": url, **settings}), beam_options, reporter)


@notes_waits
@takes_settings(MixConfig)
def mix(
    urls: Locations = None, *, beam_options: Sequence[str] = (), reporter: Reporter | None = None, **settings: Any
) -> PackResult:
    """Write several datasets as one, shuffled by document. The keywords are the flags of `tokenmill mix`."""
    return _committed(configure(MixConfig, {"urls": urls, **settings}), beam_options, reporter)


@notes_waits
def build(
    recipe: Location,
    *,
    dry_run: bool = False,
    update_lock: bool = False,
    beam_options: Sequence[str] = (),
    reporter: Reporter | None = None,
) -> BuildResult:
    """Make the datasets of a recipe that are not up to date, and run its trials. A second call resumes."""
    from pipelines.recipe.build import build

    return build(os.fspath(recipe), dry_run, update_lock, beam_options, WarningKeeper(reporter))


@notes_waits
@takes_settings(TokenizerConfig)
def train_tokenizer(inputs: Locations = None, *, reporter: Reporter | None = None, **settings: Any) -> TokenizerResult:
    """Train a byte-level BPE on a sample of raw files. The keywords are the flags of `tokenmill train-tokenizer`."""
    from pipelines.learn.vocabulary.process import train_tokenizer

    return train_tokenizer(configure(TokenizerConfig, {"inputs": inputs, **settings}), reporter)


@notes_waits
@takes_settings(ScorerConfig)
def train_scorer(url: Location | None = None, *, reporter: Reporter | None = None, **settings: Any) -> ScorerResult:
    """Learn a score from two sides or from a column. The keywords are the flags of `tokenmill train-scorer`."""
    config = configure(ScorerConfig, {"url": url, **settings})
    require_extra("curate", "`tokenmill train-scorer`", "numba", "pyarrow")
    from pipelines.learn.scorer.train import train_scorer

    return train_scorer(config, WarningKeeper(reporter))


def query(url: Location, sql: str) -> "QueryResult":
    """Run DuckDB's SQL on the tables `documents` and `drops`. The result lists dicts, and has an Arrow `table`."""
    require_extra("curate", "`tokenmill query`", "duckdb", "pyarrow")
    from pipelines.tools.query import query

    return query(Snapshot.open(url), sql)


@notes_waits
@takes_settings(PackConfig, omit=(*WRITING_SETTINGS, "output"))
def check(inputs: Locations = None, *, reporter: Reporter | None = None, **settings: Any) -> CheckResult:
    """Find, from a sample, what a pack would make of the inputs. The keywords are the flags of `tokenmill check`."""
    from pipelines.tools.check import check

    config = configure(PackConfig, {"inputs": inputs, **settings}, omit=WRITING_SETTINGS, output="")
    return check(config, WarningKeeper(reporter))


def inspect(url: Location, *, details: bool = True) -> InspectResult:
    """Give a dataset's counts, columns and tokenizer. Without `details`, its sources and rejects are not read."""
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


def drops(url: Location, *, reason: str | None = None) -> Iterator[Drop]:
    """Yield the dropped records in the order of the sources: all, or those of one `reason` or filter."""
    from pipelines.tools.fates import list_drops

    return list_drops(Snapshot.open(url), reason)


def why(url: Location, record: str) -> WhyResult:
    """Tell what became of the `record` at FILE:LINE, or of the page that has it as its URL."""
    from pipelines.tools.fates import why

    return why(Snapshot.open(url), record)


@notes_waits
def find(url: Location, text: str, *, limit: int | None = None, reporter: Reporter | None = None) -> FindResult:
    """Find a text in a dataset's tokens, however it was split. It counts all matches, and lists up to `limit`."""
    from pipelines.tools.inspection import find

    return find(Snapshot.open(url), text, limit, WarningKeeper(reporter))


@notes_waits
def view(url: Location, *, port: int = 0, reporter: Reporter | None = None) -> "Viewer":
    """Serve a dataset to a browser on this machine, until the result is closed. Port 0 is any that is free."""
    require_extra("view", "`tokenmill view`", "cachetools", "duckdb", "jinja2", "pyarrow", "rapidfuzz", "regex")
    from pipelines.view.server import Viewer

    return Viewer(url, port, reporter or Reporter())


@notes_waits
def export(
    url: Location,
    *,
    to: str,
    output: Location,
    overwrite: bool = False,
    drop_masks: bool = False,
    allow_lossy: bool = False,
    reporter: Reporter | None = None,
) -> ExportResult:
    """Write a dataset as megatron, modalities, datatrove, llmc, parquet or jsonl, or to publish as tokenmill."""
    from formats.dataset.publish import publish
    from formats.peers.export import export

    keeper = WarningKeeper(reporter)
    if to == "tokenmill":
        files = publish(Snapshot.open(url), os.fspath(output), overwrite, keeper)
    else:
        files = export(Snapshot.open(url), to, os.fspath(output), overwrite, drop_masks, allow_lossy, keeper)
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


def _committed(
    config: "AnyJobConfig",
    beam_options: Sequence[str],
    reporter: Reporter | None,
) -> PackResult:
    from pipelines.submit import run_job

    outcome = run_job(config, beam_options, reporter)
    if isinstance(outcome, Submission):
        raise SettingsError(
            f"Job {outcome.job} was built and not run, as the Beam options ask, so it has no result. "
            "Leave out --dry_run and --template_location, or use the command."
        )
    return outcome
