"""The subcommands. Each imports the library when it runs, so that `--help` does not wait for it."""

import contextlib
import json
import sys
import time
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import click

from formats.console import terminal
from formats.console.command import (
    Keywords,
    application,
    json_flag,
    print_json,
    run_application,
    show_result,
    text_argument,
    with_flags,
)
from formats.console.terminal import ConsoleReporter
from formats.keywords import configure
from formats.text import one_line
from pipelines.cli import display, scorer, vocabulary
from pipelines.cli.recipe import built
from pipelines.cli.startup import quick_startup, tune_process
from pipelines.curate.curators import AnnotateConfig, CurateConfig, PackConfig
from pipelines.learn.vocabulary.config import TokenizerConfig
from schemas.errors import require_extra
from schemas.mix import MixConfig
from schemas.pack import WRITING_SETTINGS, ImportConfig
from schemas.results import Submission
from schemas.scorer import ScorerConfig
from schemas.units import plural

if TYPE_CHECKING:
    from pipelines.submit import AnyJobConfig

app = application("Turn raw text into a checksummed token dataset, and look after it.")

_LISTED, _SHOWN_ROWS = 20, 1000
_EXPORT_FORMATS = ("megatron", "modalities", "datatrove", "llmc", "parquet", "jsonl", "tokenmill")

url_argument = click.argument("url", help="The dataset's folder or URL. URL#ID names an earlier version.")


class _Invocation(NamedTuple):
    beam_options: list[str]
    has_the_process: bool


def _invocation() -> _Invocation:
    invocation: _Invocation = click.get_current_context().obj
    return invocation


@app.command()
@with_flags(PackConfig)
@json_flag
def pack(flags: Keywords, as_json: bool) -> None:
    """Tokenize JSONL, JSON, Parquet, Arrow, CSV, text, WARC or HTML files, or archives of them, into a dataset.

    A rerun resumes, and appends new files. Options after `--` go to Beam.
    """
    _run_job(configure(PackConfig, flags), as_json)


@app.command()
@with_flags(PackConfig, omit=(*WRITING_SETTINGS, "output"))
@json_flag
def check(flags: Keywords, as_json: bool) -> None:
    """Show, from a sample, what a pack would make of the inputs."""
    from pipelines import api

    result = api.check(**flags)
    show_result(result, as_json, display.checked)


@app.command()
@with_flags(CurateConfig)
@json_flag
def curate(flags: Keywords, as_json: bool) -> None:
    """Filter, deduplicate and decontaminate a dataset into a new one, without reading its raw files again.

    Options after `--` go to Beam.
    """
    _run_job(configure(CurateConfig, flags), as_json)


@app.command()
@with_flags(AnnotateConfig)
@json_flag
def annotate(flags: Keywords, as_json: bool) -> None:
    """Add columns to a dataset. No shard is rewritten, and the id stays.

    Options after `--` go to Beam.
    """
    _run_job(configure(AnnotateConfig, flags), as_json)


@app.command()
@with_flags(MixConfig)
@json_flag
def mix(flags: Keywords, as_json: bool) -> None:
    """Write several datasets as one, shuffled by document, with a given share of the tokens for each.

    Options after `--` go to Beam.
    """
    _run_job(configure(MixConfig, flags), as_json)


@app.command()
@click.argument("recipe", metavar="RECIPE.yaml", help="The datasets to make, and the trials to run.")
@click.option("--dry-run", is_flag=True, help="Only say what would be built, and why.")
@click.option("--update-lock", is_flag=True, help="Take the files and the Hub's models as they are now.")
@json_flag
def build(recipe: str, dry_run: bool, update_lock: bool, as_json: bool) -> None:
    """Make a recipe's datasets in turn, and run its trials. Only what an edit has changed is made again.

    Options after `--` go to Beam.
    """
    from pipelines import api

    with ConsoleReporter() as reporter:
        options = _invocation().beam_options
        result = api.build(recipe, dry_run=dry_run, update_lock=update_lock, beam_options=options, reporter=reporter)
    show_result(result, as_json, built)


@app.command("train-tokenizer")
@with_flags(TokenizerConfig)
@json_flag
def train_tokenizer(flags: Keywords, as_json: bool) -> None:
    """Train a byte-level BPE on a sample of the inputs, and measure it on held-out text."""
    from pipelines import api

    with ConsoleReporter() as reporter:
        result = api.train_tokenizer(reporter=reporter, **flags)
    show_result(result, as_json, vocabulary.trained)


@app.command("train-scorer")
@with_flags(ScorerConfig)
@json_flag
def train_scorer(flags: Keywords, as_json: bool) -> None:
    """Learn a quality score for --score, from good and bad datasets or from a column."""
    from pipelines import api

    with ConsoleReporter() as reporter:
        result = api.train_scorer(reporter=reporter, **flags)
    show_result(result, as_json, scorer.trained)


@app.command()
@url_argument
@click.argument("sql", help="A SELECT on `documents`, `drops`, or both as `records`.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each row.")
def query(url: str, sql: str, as_json: bool) -> None:
    """Run SQL, in DuckDB's dialect, on a dataset's columns."""
    require_extra("curate", "`tokenmill query`", "duckdb", "pyarrow")
    from formats.dataset import Snapshot
    from formats.dataset.column_types import json_line
    from pipelines.tools.query import rows_in, run_query

    with contextlib.closing(run_query(Snapshot.open(url), sql)) as batches:
        names = next(batches).schema.names
        if as_json:
            for batch in filter(len, batches):
                terminal.show(display.safe_json(b"".join(map(json_line, rows_in(batch))).decode().rstrip("\n")))
            return
        rows = list(islice((row for batch in batches for row in rows_in(batch)), _SHOWN_ROWS + 1))
    terminal.show(display.queried(names, rows[:_SHOWN_ROWS]))
    if len(rows) > _SHOWN_ROWS:
        terminal.note(f"These are the first {_SHOWN_ROWS:,} rows. --json prints them all.")


@app.command()
@url_argument
@click.option("--reason", help="Only those of this reason, or of this filter.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each.")
def drops(url: str, reason: str | None, as_json: bool) -> None:
    """List the records that were dropped, each with its reason."""
    from pipelines import api

    found = api.drops(url, reason=reason)
    lines = (json.dumps(drop.as_dict()) for drop in found) if as_json else map(display.drop_line, found)
    is_empty = True
    while some_lines := list(islice(lines, 1000)):
        terminal.show("\n".join(some_lines))
        is_empty = False
    if is_empty:
        terminal.note("No record was dropped" + (" for that reason." if reason else "."))


@app.command()
@url_argument
@click.argument("record", metavar="FILE:LINE", help="A source file and a line or row of it from 1, or a page's URL.")
@json_flag
def why(url: str, record: str, as_json: bool) -> None:
    """Tell what became of one record, with its twin or the benchmark item that it quotes."""
    from pipelines import api

    result = api.why(url, record)
    show_result(result, as_json, display.fate)


@app.command()
@url_argument
@text_argument
@click.option("--limit", type=int, metavar="N", help=f"List so many matches. Default: {_LISTED}, and all with --json.")
@json_flag
def find(url: str, text: str, limit: int | None, as_json: bool) -> None:
    """Find a text in a dataset's tokens, with the file and line of each match."""
    from pipelines import api

    if limit is None and not as_json:
        limit = _LISTED
    with ConsoleReporter() as reporter:
        result = api.find(url, text, limit=limit, reporter=reporter)
    show_result(result, as_json, display.found)


@app.command()
@url_argument
@json_flag
def inspect(url: str, as_json: bool) -> None:
    """Show a dataset's counts, drops, sources, lengths, columns and tokenizer."""
    from pipelines import api

    result = api.inspect(url, details=not as_json)
    show_result(result, as_json, display.inspected)
    for warning in result.warnings:
        terminal.note(f"warning: {warning}")


@app.command()
@url_argument
@json_flag
def verify(url: str, as_json: bool) -> None:
    """Read every byte of a dataset and check it."""
    from pipelines import api

    with ConsoleReporter() as reporter:
        result = api.verify(url, reporter=reporter)
    if as_json:
        print_json(result)
        return
    terminal.log(f"OK: {plural(result.shards, 'shard')}, {result.tokens:,} tokens, id {result.id}", sys.stdout)


@app.command()
@url_argument
@click.option("--doc", default=0, metavar="N", help="The document's number. Default: 0, the first.")
@click.option("--split", default="train", help="train or val. Default: train.")
@click.option("--ids", is_flag=True, help="Print the ids in place of the text.")
@json_flag
def show(url: str, doc: int, split: str, ids: bool, as_json: bool) -> None:
    """Decode a document, and name its source file and line."""
    from pipelines import api

    result = api.show(url, doc=doc, split=split, ids=ids)
    if as_json:
        print_json(result)
        return
    heading = f"{split} document {doc}: {one_line(result.file)}, line {result.line}, {len(result.ids):,} tokens"
    terminal.log(heading, sys.stderr if ids else sys.stdout)
    terminal.show(display.document(result))


@app.command()
@url_argument
@click.option("--port", default=0, metavar="N", help="The port on 127.0.0.1. Default: a free one.")
@json_flag
def view(url: str, port: int, as_json: bool) -> None:
    """Look at a dataset in the browser: its documents, its drops, and the effect of a threshold."""
    from pipelines import api

    with api.view(url, port=port, reporter=ConsoleReporter()) as viewer:
        terminal.show(json.dumps(viewer.as_dict()) if as_json else viewer.address)
        terminal.note("Open this address in a browser. Ctrl-C ends the viewer.")
        viewer.wait()


@app.command("import")
@with_flags(ImportConfig)
@json_flag
def import_(flags: Keywords, as_json: bool) -> None:
    """Convert another tool's token files into a dataset.

    It reads Megatron, Modalities, datatrove and llm.c files, and Parquet, Arrow or JSON that holds ids.
    """
    _run_job(configure(ImportConfig, flags), as_json)


@app.command()
@url_argument
@click.option("--to", type=click.Choice(_EXPORT_FORMATS), required=True, help="The format to write.")
@click.option("--output", metavar="DIR", required=True, help="The folder or URL for the files.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export there.")
@click.option("--drop-masks", is_flag=True, help="Write the tokens without their loss mask.")
@click.option("--allow-lossy", is_flag=True, help="Write text although the tokenizer changed it.")
@json_flag
def export(url: str, to: str, output: str, overwrite: bool, drop_masks: bool, allow_lossy: bool, as_json: bool) -> None:
    """Write a dataset in another tool's format, as text, or as a copy to publish."""
    from pipelines import api

    with ConsoleReporter() as reporter:
        result = api.export(
            url,
            to=to,
            output=output,
            overwrite=overwrite,
            drop_masks=drop_masks,
            allow_lossy=allow_lossy,
            reporter=reporter,
        )
    show_result(result, as_json, lambda result: "\n".join(map(one_line, result.files)))


@app.command("gc")
@url_argument
@click.option("--keep", type=int, metavar="N", help="Keep the last N versions. Default: all.")
@click.option(
    "--grace",
    default=24.0,
    metavar="HOURS",
    help="Spare an unfinished job until it has been idle this long. Default: 24.",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option("--yes", is_flag=True, help="Do not ask first, as it does on a terminal.")
@json_flag
def collect_garbage(url: str, keep: int | None, grace: float, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Remove the files that no kept version names."""
    from pipelines import api

    asks = not (yes or dry_run) and sys.stdin.isatty()
    with ConsoleReporter() as reporter:
        result = api.gc(url, keep=keep, grace=grace, dry_run=dry_run or asks, reporter=reporter)
    if dry_run and not as_json:
        terminal.show(display.garbage(result))
    elif asks or not as_json:
        terminal.log(display.garbage(result), sys.stderr if as_json else sys.stdout)
    if asks and result.files:
        click.confirm("Remove them?", abort=True, err=True)
        result = api.gc(url, keep=keep, grace=grace, only=result.files)  # A job may have started meanwhile.
    if as_json:
        print_json(result)
    elif result.files and not dry_run:
        terminal.log(f"Removed {plural(len(result.files), 'file')}.", sys.stdout)


def _run_job(config: "AnyJobConfig", as_json: bool) -> None:
    from pipelines.submit import run_job

    started, (beam_options, has_the_process) = time.monotonic(), _invocation()
    with (
        quick_startup(config) if has_the_process else contextlib.nullcontext() as startup,
        ConsoleReporter() as reporter,
    ):
        result = run_job(config, beam_options, reporter, startup=startup)
    if isinstance(result, Submission):
        terminal.note(f"Job {result.job} was built and not waited for. Its commit writes {result.url}/manifest.json.")
    elif as_json:
        print_json(result)
    else:
        terminal.log(display.packed(result, time.monotonic() - started), sys.stdout)


def main(arguments: list[str] | None = None) -> None:
    has_the_process = arguments is None
    if has_the_process:
        tune_process()
    arguments = sys.argv[1:] if arguments is None else arguments
    beam_options: list[str] = []
    if arguments[:1] in (["pack"], ["import"], ["curate"], ["annotate"], ["mix"], ["build"]) and "--" in arguments:
        separator = arguments.index("--")
        arguments, beam_options = arguments[:separator], arguments[separator + 1 :]
    run_application(app, "tokenmill", arguments, _Invocation(beam_options, has_the_process))
