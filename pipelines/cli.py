"""The `tokenmill` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

import gc
import os
import sys
import time
from enum import StrEnum
from typing import Annotated, NamedTuple

import typer

from formats import terminal
from formats.command import AsJson, application, configured, print_json, run_application
from schemas.errors import DamagedError, SettingsError
from schemas.pack import ImportConfig, PackConfig
from schemas.units import format_duration, format_size, plural

app = application("Turn raw text into a checksummed token dataset, and look after it.")

Url = Annotated[
    str, typer.Argument(metavar="URL", help="The dataset's folder or URL. URL#ID names an earlier version.")
]
_WRITING = ("val_fraction", "on_error", "max_rejected", "task_size", "shard_size", "overwrite")


class _Invocation(NamedTuple):
    beam_options: list[str]
    own_process: bool


class Target(StrEnum):
    megatron = "megatron"
    modalities = "modalities"
    datatrove = "datatrove"
    llmc = "llmc"
    parquet = "parquet"


@app.command()
@configured(PackConfig)
def pack(config: PackConfig, context: typer.Context, as_json: AsJson = False) -> None:
    """Tokenize JSONL or Parquet into a dataset.

    A rerun resumes, and appends new files. Options after `--` go to Beam.
    """
    _run_job(config, context.obj, as_json)


@app.command()
@configured(PackConfig, omit=_WRITING, output="")
def check(config: PackConfig, as_json: AsJson = False) -> None:
    """Show, from a sample, what a pack would make of the inputs."""
    from pipelines.check import check, render

    findings = check(config)
    if as_json:
        print_json(findings)
        return
    print(render(findings))
    for warning in findings["warnings"]:
        print(terminal.visible(f"\nwarning: {warning}"))


@app.command()
def inspect(url: Url, as_json: AsJson = False) -> None:
    """Show a dataset's counts, sources, lengths and tokenizer."""
    from formats.dataset import Snapshot
    from pipelines import report

    snapshot = Snapshot.open(url)
    if as_json:
        print_json(report.facts(snapshot))
    else:
        print(report.inspection(snapshot))


@app.command()
def verify(url: Url) -> None:
    """Read every byte of a dataset and check it."""
    from formats.dataset import Snapshot
    from formats.verify import verify
    from pipelines import report

    snapshot = Snapshot.open(url)
    totals = report.facts(snapshot)
    with terminal.byte_progress("Verifying", totals["bytes"]) as advance:
        faults = verify(snapshot, advance)
    if faults:
        raise DamagedError("\n".join([f"{plural(len(faults), 'file')} failed the check.", *faults]))
    print(f"OK: {plural(totals['shards'], 'shard')}, {totals['tokens']:,} tokens, id {totals['id']}")


@app.command()
def show(
    url: Url,
    doc: Annotated[int, typer.Option(metavar="N", help="The document's number, from 0.")] = 0,
    split: Annotated[str, typer.Option(help="train or val.")] = "train",
    ids: Annotated[bool, typer.Option("--ids", help="Print the ids in place of the text.")] = False,
) -> None:
    """Decode a document, and name its source file and line."""
    from formats.dataset import Dataset, Snapshot
    from pipelines import report

    data = Dataset(Snapshot.open(url), split)
    if not 0 <= doc < len(data):
        raise SettingsError(f"--doc {doc} is out of range. Split {split!r} has documents 0 to {len(data) - 1}.")
    origin, body = data.origin(doc), report.document(data, doc, ids)
    heading = f"{split} document {doc}: {terminal.one_line(origin.file)}, line {origin.line}, {len(data[doc]):,} tokens"
    print(heading, file=sys.stderr if ids else sys.stdout)
    print(body)


@app.command("import")
@configured(ImportConfig)
def import_(config: ImportConfig, context: typer.Context, as_json: AsJson = False) -> None:
    """Convert another tool's token files into a dataset.

    It reads Megatron, Modalities, datatrove and llm.c files, and Parquet or JSONL that holds ids.
    """
    _run_job(config, context.obj, as_json)


@app.command()
def export(
    url: Url,
    to: Annotated[Target, typer.Option(help="The format to write.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder or URL for the files.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export there.")] = False,
    drop_masks: Annotated[bool, typer.Option("--drop-masks", help="Write the tokens without their loss mask.")] = False,
) -> None:
    """Write a dataset in another tool's format."""
    from formats.dataset import Snapshot
    from formats.peers.export import export

    for written in export(Snapshot.open(url), to.value, output, overwrite, drop_masks):
        print(terminal.one_line(written))


@app.command("gc")
def collect_garbage(
    url: Url,
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the last N versions. Default: all.")
    ] = None,
    grace: Annotated[
        float, typer.Option(metavar="HOURS", min=0, help="Spare an unfinished job until it has been idle this long.")
    ] = 24.0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first, as it does on a terminal.")] = False,
) -> None:
    """Remove the files that no kept version names."""
    from formats.layout import Layout
    from formats.manifest import parse_location
    from pipelines.garbage import find_garbage, remove

    root, version = parse_location(url)
    if version:
        raise SettingsError("gc works on a whole dataset, not on one version. Leave out the #ID.")
    layout = Layout(root)
    garbage = find_garbage(layout, keep, grace * 3600)
    for file in garbage.files:
        print(f"{format_size(file.size):>10}  {terminal.one_line(file.url)}")
    print(
        f"{plural(len(garbage.files), 'file')} to remove, {format_size(sum(file.size for file in garbage.files))}. "
        "Versions: "
        f"{len(garbage.kept)} kept, {len(garbage.retired)} retired. Unfinished jobs spared: {garbage.jobs_spared}.",
        flush=True,
    )
    if dry_run or not garbage.files:
        return
    files = garbage.files
    if not yes and sys.stdin.isatty():
        typer.confirm("Remove them?", abort=True, err=True)
        still = set(find_garbage(layout, keep, grace * 3600).files)  # A job may have started meanwhile.
        files = [file for file in files if file in still]
    remove(layout, files)
    print(f"Removed {plural(len(files), 'file')}.")


def _run_job(config: PackConfig | ImportConfig, invocation: _Invocation, as_json: bool) -> None:
    from formats.dataset import Snapshot
    from pipelines import report
    from pipelines.inputs import some
    from pipelines.launch import launch

    started = time.monotonic()
    launched = launch(config, invocation.beam_options, own_process=invocation.own_process)
    job, outcome = launched.job, launched.outcome
    if outcome is None:
        terminal.note(f"Job {job.name} was built and not waited for. Its commit writes {job.output}/manifest.json.")
        return
    snapshot = Snapshot.open(f"{job.output}#{outcome.id}")
    if (config.val or config.val_fraction) and "val" not in snapshot.manifest.splits:
        terminal.warn(
            "No document went to validation, so there is no such split. Raise --val-fraction, or check --val."
        )
    if as_json:
        tasks = {"run": outcome.run, "reused": outcome.reused}
        print_json(report.facts(snapshot) | {"tasks": tasks, "passed_over": len(launched.passed_over)})
        return
    seconds = time.monotonic() - started
    rate = "" if outcome.reused else f", {job.size / seconds / 1e6:,.1f} MB/s"
    rows = [("tasks", f"{outcome.run:,} run, {outcome.reused:,} reused, in {format_duration(seconds)}{rate}")]
    if launched.passed_over:
        rows.append(("passed over", f"{plural(len(launched.passed_over), 'file')}: {some(launched.passed_over)}"))
    print(report.overview(snapshot, [*rows, ("next", report.next_command(snapshot))]))


def main(arguments: list[str] | None = None) -> None:
    if own_process := arguments is None:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here multiplies matrices, and its threads spin.
        gc.set_threshold(200_000)
    arguments = sys.argv[1:] if arguments is None else arguments
    at = arguments.index("--") if arguments[:1] in (["pack"], ["import"]) and "--" in arguments else len(arguments)
    run_application(app, "tokenmill", arguments[:at], _Invocation(arguments[at + 1 :], own_process))
