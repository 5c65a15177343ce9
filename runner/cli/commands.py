"""The subcommands. `api` imports numpy and torch only when a function is called, so `--help` does not wait."""

import json
import os
import signal
import sys

import click

from formats.console import terminal
from formats.console.command import (
    Keywords,
    application,
    json_flag,
    run_application,
    show_result,
    text_argument,
    with_flags,
)
from formats.console.terminal import ConsoleReporter
from formats.keywords import configure
from formats.text import one_line, visible
from runner import api
from runner.cli import display
from runner.train.ranks import launch, process
from schemas.train import EvalConfig, MachineConfig, SampleConfig, TrainConfig

app = application("Train, evaluate and sample language models on Tokenmill datasets.")

run_argument = click.argument("run", help="A run's folder or URL. RUN#STEP names a checkpoint.")


@app.command()
@with_flags(TrainConfig)
@json_flag
def train(flags: Keywords, as_json: bool) -> None:
    """Train a model. The same command again resumes the run."""
    config = api.train_request(flags)
    _get_ready_for(config)
    with ConsoleReporter() if as_json else display.RunReporter() as reporter:
        result = api.run_training(config, reporter, process.SignalStopRequest())
    if _is_first_rank() and (as_json or not config.dry_run):
        terminal.log(json.dumps(result.as_dict(), indent=2) if as_json else display.trained(result), sys.stdout)
    if _is_first_rank() and result.interrupted:  # A scheduler must not take the run for a finished one.
        sys.exit(128 + (result.signal or signal.SIGTERM))  # Without a signal here, another rank had one.


@app.command("eval")
@with_flags(EvalConfig)
@json_flag
def evaluate(flags: Keywords, as_json: bool) -> None:
    """Measure loss, perplexity and bits per byte, counting every target once."""
    config = configure(EvalConfig, flags)
    _get_ready_for(config)
    with ConsoleReporter() as reporter:
        result = api.run_evaluation(config, reporter, process.SignalStopRequest())
    if _is_first_rank():
        show_result(result, as_json, display.evaluated)


@app.command()
@with_flags(SampleConfig)
def sample(flags: Keywords) -> None:
    """Generate text."""
    process.import_from_current_folder()
    terminal.show(visible(api.sample(**flags).text))


@app.command()
@run_argument
@click.option("--step", type=int, metavar="N", required=True, help="The step, from 1, as in metrics.jsonl.")
@click.option("--ids", is_flag=True, help="Print the ids in place of the text.")
def batch(run: str, step: int, ids: bool) -> None:
    """Show a step's rows as text, with each document's source file and line."""
    terminal.show(display.traced(api.batch(run, step=step, ids=ids)))


@app.command()
@run_argument
@text_argument
@json_flag
def find(run: str, text: str, as_json: bool) -> None:
    """List the steps so far that trained on a text."""
    with ConsoleReporter() as reporter:
        result = api.find_steps(run, text, reporter=reporter)
    show_result(result, as_json, display.found)


@app.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, help="The runs. RUN#STEP ends one at that step.")
@click.option("--output", default="comparison.svg", metavar="FILE.svg", help="Where to draw. Default: comparison.svg.")
@json_flag
def compare(runs: tuple[str, ...], output: str, as_json: bool) -> None:
    """Show the settings in which runs differ and their losses, and draw their curves on one plot."""
    result = api.compare(runs, output=output)
    show_result(result, as_json, display.compared)


@app.command()
@run_argument
@click.option("--output", metavar="DIR", required=True, help="The folder or URL for the model.")
@click.option("--overwrite", is_flag=True, help="Replace a model that is there.")
def export(run: str, output: str, overwrite: bool) -> None:
    """Write a run's model and tokenizer for `transformers`."""
    with ConsoleReporter() as reporter:
        result = api.export_model(run, output=output, overwrite=overwrite, reporter=reporter)
    for file in result.files:
        terminal.show(one_line(file))


def _get_ready_for(config: MachineConfig) -> None:
    launch.require_torch()
    process.import_from_current_folder()
    if launch.runs_here(config) and "torch" not in sys.modules:
        process.import_torch_quickly(config)


def _is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def main(arguments: list[str] | None = None) -> None:
    run_application(app, "runner", sys.argv[1:] if arguments is None else arguments)
