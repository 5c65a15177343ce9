"""Keep count of what each piece of a task held, although one batch may join the records of many."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from formats.documents import Documents, Int64
from pipelines.read.records import Notice, RecordBatch
from schemas.stages import Tally


class PieceTallies:
    """A batch is entered twice: as it was read, and once it is encoded. In between, its lines are the task's."""

    def __init__(self, pieces: int) -> None:
        self._tallies = [Tally() for _ in range(pieces)]
        self._first_lines: list[int] = []  # For each piece so far, the task's lines before it.
        self._lines = 0
        self._records = [0] * pieces  # Those that went on to the encoder or were rejected before it.
        self._documents = np.zeros(pieces, np.int64)
        self._tokens = np.zeros(pieces, np.int64)

    def enter_read(self, piece: int, batch: RecordBatch) -> RecordBatch:
        """Take over a batch's counts, and renumber its lines from the start of the task."""
        while len(self._first_lines) <= piece:
            self._first_lines.append(self._lines)
        self._lines += batch.tally.lines
        self._records[piece] += len(batch.lines) + len(batch.rejects)
        self._tallies[piece].add(batch.tally)
        batch.tally = Tally()
        if first := self._first_lines[piece]:
            batch.lines = [first + line for line in batch.lines]
            batch.rejects = [(first + line, reason) for line, reason in batch.rejects]
            if batch.drops:
                batch.drops = [(first + line, reason) for line, reason in batch.drops]
        return batch

    def enter_encoded(self, batch: RecordBatch, documents: Documents, lines: Int64) -> None:
        """Count each document for the piece of its line. Unknown tokens, of which only the sum is kept, go to one."""
        if not len(documents):
            return
        pieces = np.searchsorted(self._first_lines, lines, "right") - 1
        np.add.at(self._documents, pieces, 1)
        np.add.at(self._tokens, pieces, documents.lengths)
        self._tallies[pieces[0]].unknown_tokens += batch.tally.unknown_tokens

    def enter_rejects(self, batch: RecordBatch) -> Iterator[tuple[int, int, str]]:
        """Count an encoded batch's rejects. Yield each in order: its piece, its line in that piece, and the reason."""
        for line, reason in sorted(batch.rejects):
            piece, line_in_piece = self._place(line)
            self._tallies[piece].rejected += 1
            yield piece, line_in_piece, reason

    def placed_notices(self, batch: RecordBatch) -> Iterator[tuple[int, Notice]]:
        """Yield each of an encoded batch's notices with its piece, and its line counted from the start of that."""
        for notice in batch.notices:
            piece, line_in_piece = self._place(notice.line)
            yield piece, notice._replace(line=line_in_piece)

    def _place(self, line: int) -> tuple[int, int]:
        piece = bisect_right(self._first_lines, line) - 1
        return piece, line - self._first_lines[piece]

    def finish(self) -> tuple[Tally, ...]:
        """Give the tallies. A record of which the encoder made no document and no reject was empty."""
        counts = zip(self._records, self._documents.tolist(), self._tokens.tolist(), strict=True)
        for tally, (records, documents, tokens) in zip(self._tallies, counts, strict=True):
            tally.documents, tally.tokens = documents, tokens
            tally.empty += records - documents - tally.rejected
        return tuple(self._tallies)
