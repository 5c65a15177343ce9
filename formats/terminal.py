"""Show users' text on a terminal as text: escapes and markup in it are displayed, never obeyed."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Any

from schemas.units import format_duration, format_size

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
STYLES = {"heading": "1", "target": "32", "prefix": "36", "plain": "2"}
_PLAIN_INTERVAL = 5.0


def visible(text: str) -> str:
    """`text` with its control characters, other than line feed and tab, spelled as escapes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 0) -> str:
    shown = text if not limit or len(text) <= limit else text[:limit] + "..."
    return visible(shown).replace("\n", "\\n").replace("\t", "\\t")


def has_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def styled(text: str, style: str | None) -> str:
    """Safe text, coloured where standard output shows colour."""
    return f"\x1b[{STYLES[style]}m{visible(text)}\x1b[0m" if style and has_colour() else visible(text)


def roles_text(decode: Callable[[Any], str], tokens: Any, targets: Any, prefix: Any, colour: bool = True) -> str:
    """Decoded tokens with the targets and the prefix marked: by colour, or without it by labelled brackets."""
    flags = zip(tokens, targets, repeat(False) if prefix is None else prefix, strict=False)
    roles = ["prefix" if both_ways else "target" if loss else "plain" for _, loss, both_ways in flags]
    parts, start = [], 0
    for role, run in groupby(roles):
        stop = start + len(list(run))
        # A few tokens before the run are decoded with it: a decoder spaces a token by its neighbour.
        context = max(start - 8, 0)
        before, text = (decode(tokens[context:end]) for end in (start, stop))
        # A character that a run leaves unfinished goes with the next.
        part = (text.rstrip("\ufffd") if stop < len(roles) else text)[len(before.rstrip("\ufffd")) :]
        if colour and has_colour():
            parts.append(styled(part, role))
        else:
            parts.append(visible(part) if role == "plain" else f"[{role}|{visible(part)}]")
        start = stop
    return "".join(parts)


def roles_legend() -> str:
    if not has_colour():
        return "[target|takes loss] [prefix|attends both ways]"
    return " ".join([styled("takes loss", "target"), styled("prefix", "prefix"), styled("neither", "plain")])


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> str:
    """Aligned columns of safe text. The columns in `right` are flush right."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    )
    return "\n".join("  " + line.rstrip() for line in lines)


def note(message: str) -> None:
    print(visible(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


@contextlib.contextmanager
def live_bar(label: str, total: float, *columns: Any) -> Iterator[Callable[..., None] | None]:
    """A bar on standard error that is always taken down again, or None when that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    start = (progress.TextColumn(label, markup=False), progress.BarColumn(), progress.TaskProgressColumn())
    status = progress.TextColumn("{task.fields[status]}", markup=False)
    screen = console.Console(stderr=True, markup=False, highlight=False)
    with progress.Progress(*start, status, *columns, console=screen, redirect_stdout=False, transient=True) as bar:
        task = bar.add_task("", total=total, status="")
        yield lambda done, text: bar.update(task, completed=done, status=text)


@contextlib.contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function that counts bytes done, from any thread: a bar with MB/s and time left, or a plain line at times."""
    lock, done = threading.Lock(), 0
    started = reported = time.monotonic()
    with live_bar(label, total) as bar:

        def advance(size: int) -> None:
            nonlocal done, reported
            with lock:
                done, now = min(done + size, total), time.monotonic()
                if not done or now - reported < (0.1 if bar else _PLAIN_INTERVAL):
                    return
                reported, rate = now, done / (now - started)
                left = format_duration((total - done) / rate)
                status = f"{format_size(done)} of {format_size(total)}, {rate / 1e6:,.1f} MB/s, {left} left"
                if bar:
                    bar(done, status)
                else:
                    note(f"{label} {status}")

        yield advance
