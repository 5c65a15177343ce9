"""What a person sees of a run: its plan, its progress, and the results of the `runner` command."""

import math
import shlex
import sys
import time
from typing import Any

from formats.console import terminal
from formats.console.progress import ConsoleReporter
from formats.text import one_line, visible
from schemas.results import BatchResult, DatasetScore, EvalResult, PlannedSplit, RunPlan, TrainResult
from schemas.units import format_duration, format_size, plural

_PLAIN_INTERVAL = 10.0  # Seconds.
_OVERLONG = {"split": "split over rows", "drop": "dropped", "truncate": "truncated"}


class RunReporter(ConsoleReporter):
    """Shows each step on a live bar. Without a terminal it prints one at times, and each that validates or saves."""

    def __init__(self) -> None:
        super().__init__()
        self._steps, self._pace = 0, 0.0
        self._unprinted, self._printed_at = "", -math.inf

    def plan(self, plan: RunPlan) -> None:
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
            f"loss {line['loss']:.4f}",
            f"{line['tokens_per_second']:,.0f} tokens/s",
        ]
        if "mfu" in line:
            parts.append(f"MFU {line['mfu']:.1%}")
        parts += [f"norm {line['grad_norm']:.2f}", f"data wait {line['data_wait'] / seconds:.0%}"]
        return "  ".join([*parts, f"{format_duration(self._pace * (self._steps - line['step']))} left"])


def planned(plan: RunPlan) -> str:
    rows = []
    for split in plan.data:
        text = f"{split.url}#{split.id}: {split.tokens:,} tokens, {split.packing}, {split.epochs:.3g} epochs"
        rows += [("data", text), *_overlong(split)]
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
    if plan.warning:
        rows.append(("warning", plan.warning))
    return terminal.table(rows)


def _overlong(split: PlannedSplit) -> list[tuple[str, str]]:
    text = f"{plural(split.overlong, 'document')} longer than a row: {_OVERLONG[split.overlong_rule]}"
    return [("", text)] if split.overlong else []


def trained(result: TrainResult) -> str:
    measured = {"loss": result.loss, "val loss": result.val_loss}
    losses = "".join(f", {name} {loss:.4f}" for name, loss in measured.items() if loss is not None)
    if result.step < result.steps or result.interrupted:
        return f"Saved step {result.step:,} of {result.steps:,}{losses}. Run the command again to resume."
    next_command = f"runner sample {shlex.quote(result.url)} --prompt TEXT"
    return visible(f"Finished {result.steps:,} steps{losses}. Next: {next_command}")


def evaluated(result: EvalResult) -> str:
    entries: list[tuple[str, DatasetScore | EvalResult]] = [(scores.url, scores) for scores in result.datasets]
    if len(entries) > 1:
        entries.append(("all", result))
    rows = [(name, f"{scores.loss:.4f}", f"{scores.perplexity:,.2f}", f"{scores.tokens:,}") for name, scores in entries]
    return terminal.table([("dataset", "loss", "perplexity", "tokens"), *rows], right=(1, 2, 3))


def traced(result: BatchResult) -> str:
    lines = [terminal.roles_legend()]
    for number, row in enumerate(result.rows):
        lines.append("\n" + terminal.styled(f"row {number}: {one_line(row.url)}", "heading"))
        for origin in row.documents:
            lines.append(f"  document {origin.document}: {one_line(origin.file)}, line {origin.line}")
        lines += map(terminal.roles_text, row.texts)
    return "\n".join(lines)
