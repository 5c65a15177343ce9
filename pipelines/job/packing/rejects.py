"""Rejected records: a list for each task, which the commit joins into one with each record's place in its file."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import xxhash

from formats import storage
from formats.dataset.layout import Layout, rejects_path
from pipelines.read.pieces import place
from pipelines.read.records import with_advice
from schemas.errors import InputError
from schemas.quotes import without_quotes
from schemas.sources import Piece
from schemas.stages import EncodeTask, Reject
from schemas.stored import dump, load


class RejectLog(contextlib.ExitStack):
    """Lists a task's rejects, or stops at the first. The list appears if it has an entry and the block ends well."""

    def __init__(self, layout: Layout, task: EncodeTask, skip_errors: bool) -> None:
        super().__init__()
        self._layout, self._task, self._skip_errors = layout, task, skip_errors
        self._file: IO[bytes] | None = None
        self._digest = xxhash.xxh3_128()

    @property
    def hash(self) -> str | None:
        """The list's hash, or None where it has no entry."""
        return None if self._file is None else self._digest.hexdigest()

    def add(self, piece: int, rejects: list[tuple[int, str]]) -> None:
        for line, reason in sorted(rejects):
            if not self._skip_errors:
                raise stopping_error(self._task.pieces[piece], line, reason)
            if self._file is None:
                self._file = self.enter_context(storage.writer(self._layout.url(rejects_path(self._task.key))))
            entry = dump([piece, line, without_quotes(reason)]) + b"\n"
            self._file.write(entry)
            self._digest.update(entry)


def stopping_error(piece: Piece, line: int, reason: str) -> InputError:
    return InputError(
        f"{place(piece, line)}: {with_advice(reason)}. Mend the record, or leave such records out with --on-error skip."
    )


class TaskWithRejects(NamedTuple):
    """`first_lines` has, for each piece, how many lines of its source come before it."""

    task: EncodeTask
    first_lines: list[int]


def read_rejects(layout: Layout, tasks: Sequence[TaskWithRejects]) -> Iterator[Reject]:
    """Read the tasks' lists. A task knows a line only from the start of its piece; here it gets its place."""
    listings = storage.in_parallel(storage.read, (layout.url(rejects_path(task.key)) for task, _ in tasks), layout.root)
    for (task, first_lines), listing in zip(tasks, listings, strict=True):
        for entry in listing.splitlines():
            piece, line, reason = load(entry, tuple[int, int, str])
            yield Reject(file=task.pieces[piece].source.name, line=first_lines[piece] + line + 1, reason=reason)


def write_rejects(layout: Layout, tasks: Sequence[TaskWithRejects]) -> str:
    """Write a version's list of rejects, and return its hash."""
    digest = xxhash.xxh3_128()
    with storage.staging(layout.url("rejects")) as path:
        with open(path, "r+b") as file:
            for reject in read_rejects(layout, tasks):
                line = dump(reject) + b"\n"
                file.write(line)
                digest.update(line)
        storage.publish(path, layout.rejects(digest.hexdigest()))
    return digest.hexdigest()
