"""The subcommands. `api` imports numpy and torch only when a function is called, so `--help` does not wait."""

import json
import os
import signal
import sys
from typing import Annotated

import typer

from formats.console import terminal
from formats.console.command import AsJson, Keywords, SearchText, application, run_application, show_result, with_flags
from formats.console.terminal import ConsoleReporter
from formats.keywords import configure
from formats.text import one_line, visible
from runner import api
from runner.cli import display
from runner.train.ranks import launch, process
from schemas.train import EvalConfig, MachineConfig, SampleConfig, TrainConfig

app = application("Train, evaluate and sample language models on Tokenmill datasets.")

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL. RUN#STEP names a checkpoint.")]


@app.command()
@with_flags(TrainConfig)
def train(flags: Keywords, as_json: AsJson = False) -> None:
    """Train a model. The same command again resumes the run."""
    config = api.train_request(flags)
    _get_ready_for(config)
    with ConsoleReporter() if as_json else display.RunReporter() as reporter:
        result = api.run_training(config, reporter, process.SignalStopRequest())
    if _is_first_rank() and (as_json or not config.dry_run):
        terminal.log(json.dumps(result.as_dict(), indent=2) if as_json else display.trained(result), sys.stdout)
    if _is_first_rank() and result.interrupted:  # A scheduler must not take the run for a finished one.
        raise typer.Exit(128 + (result.signal or signal.SIGTERM))  # Without a signal here, another rank had one.


@app.command("eval")
@with_flags(EvalConfig)
def evaluate(flags: Keywords, as_json: AsJson = False) -> None:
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
def batch(
    run: RunArgument,
    step: Annotated[int, typer.Option(metavar="N", help="The step, from 1, as in metrics.jsonl.")],
    ids: Annotated[bool, typer.Option("--ids", help="Print the ids in place of the text.")] = False,
) -> None:
    """Show a step's rows as text, with each document's source file and line."""
    terminal.show(display.traced(api.batch(run, step=step, ids=ids)))


@app.command()
def find(run: RunArgument, text: SearchText, as_json: AsJson = False) -> None:
    """List the steps so far that trained on a text."""
    with ConsoleReporter() as reporter:
        result = api.find_steps(run, text, reporter=reporter)
    show_result(result, as_json, display.found)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="The runs. RUN#STEP ends one at that step.")],
    output: Annotated[str, typer.Option(metavar="FILE.svg", help="Where to draw the curves.")] = "comparison.svg",
    as_json: AsJson = False,
) -> None:
    """Show the settings in which runs differ and their losses, and draw their curves on one plot."""
    result = api.compare(runs, output=output)
    show_result(result, as_json, display.compared)


@app.command()
def export(
    run: RunArgument,
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder or URL for the model.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is there.")] = False,
) -> None:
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
