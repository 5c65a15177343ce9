"""What a person sees of a run: its plan, its progress, and the results of the `runner` command."""

import math
import shlex
import sys
import textwrap
import time
from typing import Any

from formats.console import terminal
from formats.console.terminal import ConsoleReporter
from formats.storage import urls
from formats.text import one_line, visible
from schemas import run_results
from schemas.steps import Weighting
from schemas.units import format_duration, format_size, plural

_PLAIN_INTERVAL = 10.0  # Seconds.
_OVERLONG = {"split": "split over rows", "drop": "dropped", "truncate": "truncated"}


class RunReporter(ConsoleReporter):
    """Shows each step on a live bar. Without a terminal it prints one at times, and each that validates or saves."""

    def __init__(self) -> None:
        super().__init__()
        self._steps, self._pace = 0, 0.0
        self._unprinted, self._printed_at = "", -math.inf

    def plan(self, plan: run_results.RunPlan) -> None:
        self._steps = plan.steps
        terminal.log(planned(plan), sys.stdout)

    def step(self, line: dict[str, Any]) -> None:
        self.begin("Training", self._steps)
        status = self._status(line)
        if self.bar:
            self.bar(line["step"], status)
        else:
            self._unprinted = status
        if "validation" in line or time.monotonic() - self._printed_at > _PLAIN_INTERVAL:
            self._print_status()
        for scores in line.get("validation", ()):
            terminal.note(
                f"step {line['step']:,}  validation loss {scores['loss']:.4f}  "
                f"perplexity {scores['perplexity']:,.1f}  {scores['url']}"
            )

    def save(self, step: int) -> None:
        self._print_status()

    def _print_status(self) -> None:
        if self._unprinted:
            terminal.note(self._unprinted)
            self._unprinted, self._printed_at = "", time.monotonic()

    def _status(self, line: dict[str, Any]) -> str:
        seconds = line["seconds"]
        # A running mean, which forgets a first step that compiled.
        self._pace = 0.9 * self._pace + 0.1 * seconds if 0 < self._pace < 3 * seconds else seconds
        parts = [
            f"step {line['step']:,}/{self._steps:,}",
            f"loss {line['loss']:.4f}" if "loss" in line else "no targets",
            f"{line['tokens_per_second']:,.0f} tokens/s",
        ]
        if "mfu" in line:
            parts.append(f"MFU {line['mfu']:.1%}")
        parts += [f"norm {line['grad_norm']:.2f}", f"data wait {line['data_wait'] / seconds:.0%}"]
        return "  ".join([*parts, f"{format_duration(self._pace * (self._steps - line['step']))} left"])


def planned(plan: run_results.RunPlan) -> str:
    rows = [("fork", f"of {plan.fork}")] if plan.fork else []
    for split in plan.data:
        text = f"{split.url}#{split.id}: {split.tokens:,} tokens, {split.packing}, {split.epochs:.3g} epochs"
        rows.append(("data", text))
        if len(plan.data) > 1:
            rows.append(("", f"gives the run {split.run_tokens:,} tokens, {split.run_tokens / plan.tokens:.1%} of all"))
        rows += _overlong(split)
    if len(plan.data) > 1:
        rows += [("mixture", _weighting(weighting)) for weighting in plan.mixture]
    rows += [("skip", f"the data of steps {skip.first:,} to {skip.last:,}") for skip in plan.skips]
    for split in plan.validation:
        rows += [("validation", f"{split.url} ({split.split}): {split.tokens:,} tokens"), *_overlong(split)]
    mode = f"{plan.device}, {'bf16' if plan.bf16 else 'fp32'}" + (", compiled" if plan.compiled else "")
    rows += [
        ("model", f"{plan.model}: {plan.parameters:,} parameters, vocabulary {plan.vocab_size:,}"),
        ("objective", plan.objective + (", document mask" if plan.document_mask else "")),
        ("steps", f"{plan.steps:,} of {plan.batch_size:,} x {plan.seq_len:,} ({plan.epoch_steps:,} an epoch)"),
        ("tokens", f"{plan.tokens:,}, padding {plan.padding:.2%}"),
        ("schedule", f"{plan.schedule}, peak {plan.lr:g} after {plural(plan.warmup, 'step')} of warm-up"),
        ("ranks", f"{plan.ranks} ({mode}), micro-batches of {plan.micro_batch_size}"),
        ("memory", f"about {format_size(plan.memory)} a rank"),
    ]
    return terminal.table([*rows, *(("warning", warning) for warning in plan.warnings)])


def _weighting(weighting: Weighting) -> str:
    total = sum(weighting.weights)
    shares = ", ".join(f"{weight / total:.1%}" for weight in weighting.weights) or "by size"
    among = f", of the first {plural(weighting.datasets, 'dataset')}" if weighting.datasets else ""
    return f"from step {weighting.step + 1:,}: {shares}{among}"


def _overlong(split: run_results.PlannedSplit) -> list[tuple[str, str]]:
    text = f"{plural(split.overlong, 'document')} longer than a row: {_OVERLONG[split.overlong_rule]}"
    return [("", text)] if split.overlong else []


def trained(result: run_results.TrainResult) -> str:
    measured = {"loss": result.loss, "val loss": result.val_loss}
    losses = "".join(f", {name} {loss:.4f}" for name, loss in measured.items() if loss is not None)
    if result.step < result.steps or result.interrupted:
        return f"Saved step {result.step:,} of {result.steps:,}{losses}. Run the command again to resume."
    next_command = f"runner sample {shlex.quote(result.url)} --prompt TEXT"
    return visible(f"Finished {result.steps:,} steps{losses}. Next: {next_command}")


def evaluated(result: run_results.EvalResult) -> str:
    entries: list[tuple[str, run_results.DatasetScore | run_results.EvalResult]] = [
        (scores.url, scores) for scores in result.datasets
    ]
    if len(entries) > 1:
        entries.append(("all", result))
    rows = [
        (name, _figure(scores.loss), f"{scores.perplexity:,.2f}", _figure(scores.bits_per_byte), f"{scores.tokens:,}")
        for name, scores in entries
    ]
    return terminal.table([("dataset", "loss", "perplexity", "bits per byte", "tokens"), *rows], right=(1, 2, 3, 4))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def found(result: run_results.StepsResult) -> str:
    if not result.count:
        return "The run's training data does not have this text."
    summary = (
        f"The training data has this text {plural(result.count, 'time')}. "
        f"Of {plural(result.last_step, 'step')}, {len(result.steps):,} trained on it"
    )
    if as_prompt := len(result.steps) - len(result.target_steps):
        summary += f", {as_prompt:,} of them with no loss on it, as on a prompt"
    return f"{summary}:\n{textwrap.fill(' '.join(map(str, result.steps)), 100)}" if result.steps else f"{summary}."


def compared(result: run_results.CompareResult) -> str:
    runs = result.runs
    names = urls.short_names([run.url for run in runs])
    texts = {text: url for run in runs for url, text in run.validated_on.items()}
    losses = [
        ("", *names),
        ("step", *(f"{run.step:,}" for run in runs)),
        ("training loss", *(_figure(run.loss) for run in runs)),
        ("validated at step", *(f"{run.val_step:,}" if run.val_step else "-" for run in runs)),
        ("validation loss", *(_figure(run.val_loss) if result.same_validation else "" for run in runs)),
    ]
    datasets = dict(zip(unique := list(dict.fromkeys(texts.values())), urls.short_names(unique), strict=True))
    by_text = [{text: run.validation[url] for url, text in run.validated_on.items()} for run in runs]
    for text, url in texts.items():
        name = datasets[url] if result.same_validation else f"{datasets[url]} ({text})"
        losses.append((f"  on {name}", *(_figure(of_run.get(text)) for of_run in by_text)))
    settings = [
        (setting if number == 0 else "", name, "-" if value is None else value)
        for setting, values in result.settings.items()
        for number, (name, value) in enumerate(zip(names, values, strict=True))
    ]
    sections = {
        "Settings that differ": terminal.table(settings) if settings else "  none",
        "Losses": terminal.table(losses, right=range(1, len(runs) + 1)),
    }
    note = "" if result.same_validation else "The runs validated on different text. Compare them with `runner eval`.\n"
    return f"{terminal.sections(sections)}\n\n{note}The curves are in {one_line(str(result.plot))}"


def traced(result: run_results.BatchResult) -> str:
    lines = [terminal.roles_legend()]
    for number, row in enumerate(result.rows):
        lines.append("\n" + terminal.styled(f"row {number}: {one_line(row.url)}", "heading"))
        for origin in row.documents:
            lines.append(f"  document {origin.document}: {one_line(origin.file)}, line {origin.line}")
        lines += map(terminal.roles_text, row.texts)
    return "\n".join(lines)
