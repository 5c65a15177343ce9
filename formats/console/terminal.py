"""Show users' text on a terminal as text: escapes and markup in it are displayed, never obeyed."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

from formats.storage.faults import explain
from formats.text import bracketed, one_line, visible
from schemas.results import Passage

_STYLES = {"heading": "1", "target": "32", "prefix": "36", "plain": "2"}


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
