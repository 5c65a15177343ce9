"""Show warnings and progress on standard error: on a live bar, or as plain lines where that is not a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Self

from formats.console import terminal
from schemas.reporter import Reporter
from schemas.units import format_duration, format_size

Bar = Callable[[float, str], None]  # Takes how much is done, and a status.

_BAR_INTERVAL, _PLAIN_INTERVAL = 0.1, 5.0  # Seconds.


class ConsoleReporter(Reporter):
    """Use it in a `with` block, at whose end the bar is always taken down."""

    def __init__(self) -> None:
        self.bar: Bar | None = None
        self._bars = contextlib.ExitStack()
        self._activity = ""
        self._started = self._shown = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bars.close()

    def warn(self, message: str) -> None:
        terminal.note(f"warning: {message}")

    def note(self, message: str) -> None:
        terminal.note(message)

    def progress(self, activity: str, done: int, total: int) -> None:
        self.begin(activity, total)
        now = time.monotonic()
        interval = _BAR_INTERVAL if self.bar else _PLAIN_INTERVAL
        if not done or now - self._shown < interval:
            return
        self._shown = now
        rate = done / (now - self._started)
        time_left = format_duration((total - done) / rate)
        status = f"{format_size(done)} of {format_size(total)}, {rate / 1e6:,.1f} MB/s, {time_left} left"
        if self.bar:
            self.bar(done, status)
        else:
            terminal.note(f"{activity} {status}")

    def begin(self, activity: str, total: int) -> None:
        """Put an activity's bar in the place of the last one, unless it is there already."""
        if activity == self._activity:
            return
        self._bars.close()
        self._activity = activity
        self._started = self._shown = time.monotonic()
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
