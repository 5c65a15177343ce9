"""Read the lines of a run's metrics, which on an object store may be in a log and its tail."""

import io
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from formats import storage
from runner.train.folder import Run
from schemas.errors import NotFoundError

Line = dict[str, Any]

LOG, TAIL = "metrics.jsonl", "metrics-tail.jsonl"

_NUMBERS = ("loss", "val_loss", "tokens_per_second", "seconds", "data_wait", "grad_norm", "mfu")
# The types of what is used of a stored line.
_StoredScore = msgspec.defstruct("_StoredScore", [("url", str), ("loss", float), ("tokens", int, 0)])
_StoredLine = msgspec.defstruct(
    "_StoredLine",
    [
        ("step", int),
        ("validation", tuple[_StoredScore, ...], ()),  # type: ignore[valid-type]
        *((key, float, 0.0) for key in _NUMBERS),
    ],
)


def stored_lines(run: Run, last_step: int) -> Iterator[tuple[bytes, Line]]:
    """Yield the lines up to a step, as text and parsed. Where the log and the tail overlap, the tail counts."""
    tail = list(_lines_of(run.file(TAIL), last_step))
    last_of_log = tail[0][1]["step"] - 1 if tail else last_step
    yield from _lines_of(run.file(LOG), last_of_log)
    yield from tail


def _lines_of(url: str, last_step: int) -> Iterator[tuple[bytes, Line]]:
    """Yield a file's whole lines up to a step, as text and parsed. Any that no run could have written is left out."""
    try:
        stored = storage.read(url)
    except NotFoundError:
        return
    for text in io.BytesIO(stored):
        try:
            line = json.loads(text)
            msgspec.convert(line, _StoredLine)
        except (ValueError, RecursionError):
            continue
        if text.endswith(b"\n") and 0 < line["step"] <= last_step:
            yield text, line
