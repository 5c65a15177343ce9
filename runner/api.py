"""The `runner` command's work as functions. docs/library.md describes them.

torch is imported by the call that needs it, and never in a process that only starts ranks.
"""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from formats.keywords import Location, Locations, configure, given_settings, notes_waits, takes_settings
from runner.train.ranks.launch import StopRequest, require_torch, run_on_ranks
from schemas.reporter import Reporter, WarningKeeper
from schemas.results import ExportResult
from schemas.run_results import BatchResult, CompareResult, EvalResult, SampleResult, StepsResult, TrainResult
from schemas.settings import completed
from schemas.train import EvalConfig, SampleConfig, TrainConfig, TrainRequest


@takes_settings(TrainConfig)
def train(
    data: Locations = None, *, reporter: Reporter | None = None, stop: threading.Event | None = None, **settings: Any
) -> TrainResult:
    """Train a model. The same call again resumes the run.

    The keywords are the flags of `runner train`. Once `stop` is set, the run saves within two steps and returns.
    """
    return run_training(train_request({"data": data, **settings}), reporter, StopRequest(stop))


@notes_waits
@takes_settings(EvalConfig)
def evaluate(
    model: Location | None = None, data: Locations = None, *, reporter: Reporter | None = None, **settings: Any
) -> EvalResult:
    """Measure loss and perplexity, counting every target once. The keywords are the flags of `runner eval`."""
    return run_evaluation(configure(EvalConfig, {"model": model, "data": data, **settings}), reporter, StopRequest())


@takes_settings(SampleConfig)
def sample(model: Location | None = None, **settings: Any) -> SampleResult:
    """Generate text. The keywords are the flags of `runner sample`."""
    config = configure(SampleConfig, {"model": model, **settings})
    require_torch()
    from runner.evaluate.evaluation import sample

    return SampleResult(text=sample(config))


def batch(run: Location, *, step: int, ids: bool = False) -> BatchResult:
    """Give a step's rows as text, or as `ids`, with each document's source file and line. Steps count from 1."""
    from runner.evaluate.inspection import trace

    return trace(os.fspath(run), step, ids)


@notes_waits
def find_steps(run: Location, text: str, *, reporter: Reporter | None = None) -> StepsResult:
    """Give the steps that trained on a text, as `runner find` does: up to the last checkpoint, or to `RUN#STEP`."""
    from runner.evaluate.inspection import find_steps

    return find_steps(os.fspath(run), text, WarningKeeper(reporter))


def compare(runs: Location | Iterable[Location], *, output: Location | None = None) -> CompareResult:
    """Give the settings in which runs differ, and their losses. With an `output`, draw their curves there as SVG."""
    from runner.evaluate.inspection import compare

    locations = [runs] if isinstance(runs, str | os.PathLike) else runs
    return compare([os.fspath(location) for location in locations], None if output is None else os.fspath(output))


@notes_waits
def export_model(
    run: Location, *, output: Location, overwrite: bool = False, reporter: Reporter | None = None
) -> ExportResult:
    """Write a run's model and tokenizer for `transformers`, as `runner export` does."""
    require_torch()
    from runner.train.pretrained import export_run

    keeper = WarningKeeper(reporter)
    files = export_run(os.fspath(run), os.fspath(output), overwrite, keeper.warn)
    return ExportResult(files=files, warnings=keeper.warnings)


def train_request(keywords: Mapping[str, Any]) -> TrainRequest:
    given = given_settings(TrainConfig, keywords)
    return completed(TrainRequest, given | {"given": tuple(name for name in given if name != "data" or given[name])})


def run_training(config: TrainRequest, reporter: Reporter | None, stop: StopRequest) -> TrainResult:
    keeper = WarningKeeper(reporter)
    result = run_on_ranks("runner.train.training:train", config, TrainResult, keeper, stop)
    return msgspec.structs.replace(result, warnings=result.plan.warnings + keeper.warnings)


def run_evaluation(config: EvalConfig, reporter: Reporter | None, stop: StopRequest) -> EvalResult:
    keeper = WarningKeeper(reporter)
    result = run_on_ranks("runner.evaluate.evaluation:evaluate", config, EvalResult, keeper, stop)
    return msgspec.structs.replace(result, warnings=keeper.warnings)
