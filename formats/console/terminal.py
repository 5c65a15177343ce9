"""Print results, warnings and progress. Escapes and markup in a user's text are displayed, never obeyed."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self, TextIO

from formats.storage.faults import explain
from formats.text import bracketed, one_line, visible
from schemas.reporter import Reporter
from schemas.results import Passage
from schemas.units import format_duration, format_size

_STYLES = {"heading": "1", "target": "32", "prefix": "36", "plain": "2"}
Bar = Callable[[float, str], None]  # Takes how much is done, and a status.

_BAR_INTERVAL, _PLAIN_INTERVAL = 0.1, 5.0  # Seconds.
_LEAST_MEASURED, _MOST_MEASURED = 1.0, 60.0  # The seconds over which a rate is taken.


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def styled(text: str, style: str) -> str:
    """Make a text safe, and colour it where standard output shows colour."""
    return f"\x1b[{_STYLES[style]}m{visible(text)}\x1b[0m" if has_colour() else visible(text)


def roles_text(passages: Iterable[Passage]) -> str:
    """Join passages with the targets and the prefix marked: by colour, or without it by labelled brackets."""
    if not has_colour():
        return bracketed(passages)
    return "".join(styled(passage.text, passage.role) for passage in passages)


def roles_legend() -> str:
    if not has_colour():
        return "[target|takes loss] [prefix|attends both ways]"
    return " ".join([styled("takes loss", "target"), styled("prefix", "prefix"), styled("neither", "plain")])


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> str:
    """Align safe text in columns. Those in `right` are flush right."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    lines = ("  ".join(padded(column, cell) for column, cell in enumerate(row)) for row in cells)
    return "\n".join("  " + line.rstrip() for line in lines)


def sections(bodies: Mapping[str, str]) -> str:
    """Put each text under its title."""
    return "\n\n".join(f"{styled(title, 'heading')}\n{body}" for title, body in bodies.items())


def show(result: str) -> None:
    """Print a command's result. One that cannot be written is an error, unless the pipe was closed."""
    try:
        print(result, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise explain("write to", "standard output", error) from None


def note(message: str) -> None:
    log(visible(message), sys.stderr)


def log(text: str, stream: TextIO) -> None:
    """Print a line of progress. A full disk or a closed pipe loses the text, and stops no work."""
    with contextlib.suppress(OSError):
        print(text, file=stream, flush=True)


def drop_unwritten(stream: TextIO | None) -> None:
    """Discard output that cannot be written, or Python tries again at its exit and fails with status 120."""
    if stream is None:  # The process was started with it closed.
        return
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class ConsoleReporter(Reporter):
    """Shows progress on a bar, or as lines where standard error is no terminal. Its `with` block removes the bar."""

    def __init__(self) -> None:
        self.bar: Bar | None = None
        self._bars = contextlib.ExitStack()
        self._activity = ""
        self._shown = 0.0
        self._reports = list[tuple[float, int]]()  # The recent times, each with the bytes done by then.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bars.close()

    def warn(self, message: str) -> None:
        note(f"warning: {message}")

    def note(self, message: str) -> None:
        self._reports = []  # It may be of a wait, which says nothing of the rate.
        note(message)

    def progress(self, activity: str, done: int, total: int) -> None:
        self.begin(activity, total)
        if not done:
            return
        now = time.monotonic()
        since, done_before = self._oldest_report(now, done)
        if now - self._shown < (_BAR_INTERVAL if self.bar else _PLAIN_INTERVAL):
            return
        self._shown = now
        status = f"{format_size(done)} of {format_size(total)}"
        if now - since >= _LEAST_MEASURED and done_before < done < total:
            rate = (done - done_before) / (now - since)
            status += f", {format_size(round(rate))}/s, {format_duration((total - done) / rate)} left"
        if self.bar:
            self.bar(done, status)
        else:
            note(f"{activity} {status}")

    def _oldest_report(self, now: float, done: int) -> tuple[float, int]:
        """A rate counts from an activity's first bytes, since before them it loads models and compiles loops."""
        reports = [report for report in self._reports if now - report[0] < _MOST_MEASURED] or self._reports[-1:]
        if not reports or now - reports[-1][0] > _LEAST_MEASURED:
            reports.append((now, done))
        self._reports = reports
        return reports[0]

    def begin(self, activity: str, total: int) -> None:
        """Put an activity's bar in the place of the last one, unless it is there already."""
        if activity == self._activity:
            return
        self._bars.close()
        self._activity = activity
        self._shown, self._reports = time.monotonic(), []
        if sys.stderr.isatty():
            self.bar = self._bars.enter_context(_live_bar(activity, total))


@contextlib.contextmanager
def _live_bar(label: str, total: float) -> Iterator[Bar]:
    from rich import console, progress

    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
    )
    screen = console.Console(stderr=True, markup=False, highlight=False)
    with progress.Progress(*columns, console=screen, redirect_stdout=False, transient=True) as bar:
        task = bar.add_task("", total=total, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status)
