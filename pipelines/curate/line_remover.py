"""Remove from one shard's documents the lines that were counted in too many.

Lines are counted and removed in the tokens, so that `pack` and `curate` give the same id and no page is extracted
twice.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.documents import Mask
from pipelines.curate.batch import Batch
from pipelines.curate.repeated_lines import COLUMN, REASON
from pipelines.curate.text.lines import LineEditor, Lines
from schemas.stages import LISTED_LINES, RepeatedLine

LINE_COUNT = np.dtype([("hash", "<u8"), ("documents", "<u4")])
_LISTED_CHARACTERS = 200


class LineRemover:
    """`removed` counts the lines so far, and `commonest` lists those that most documents of the corpus have."""

    def __init__(self, editor: LineEditor, repeated: NDArray[Any], adds_up: bool) -> None:
        """`repeated` is sorted by hash. Where it `adds_up`, the documents have a count from an earlier job."""
        self._editor, self._adds_up = editor, adds_up
        self._hashes, self._counts = repeated["hash"].copy(), repeated["documents"].astype(np.int64)
        self._is_known, self._has_letter, self._was_listed = np.zeros((3, len(repeated)), bool)
        self.removed, self.commonest = 0, list[RepeatedLine]()

    def apply(self, batch: Batch) -> None:
        """Edit the documents that were dropped too, so that a blocked page still matches its copies."""
        import pyarrow as pa

        documents, is_left = batch.reading.documents, np.isin(np.arange(len(batch.lengths)), batch.left)
        lines = self._editor.lines_of(documents)
        goes = self._going(lines, is_left)
        counts = np.bincount(lines.documents[goes], minlength=len(documents))
        self.removed += int(counts[is_left].sum())
        if self._adds_up:
            counts += np.asarray(batch.column(COLUMN).fill_null(0))
        batch.add_column(COLUMN, pa.array(counts))
        if goes.any():
            numbers, edited, emptied = self._editor.without(documents, lines, goes)
            batch.drop(emptied, REASON)
            batch.replace(numbers, edited)

    def _going(self, lines: Lines, is_left: Mask) -> Mask:
        goes = np.zeros(len(lines.hashes), bool)
        if not len(self._hashes):
            return goes
        entries = np.minimum(np.searchsorted(self._hashes, lines.hashes), len(self._hashes) - 1)
        found = np.flatnonzero(self._hashes[entries] == lines.hashes)
        for entry, line in _first_of_each(entries, found[~self._is_known[entries[found]]]):
            self._is_known[entry], self._has_letter[entry] = True, any(map(str.isalpha, lines.text(line)))
        goes[found] = self._has_letter[entries[found]]
        # An earlier step may have dropped a document for privacy, so none of its text is listed.
        listable = np.flatnonzero(goes & is_left[lines.documents] & ~self._was_listed[entries])
        ranked = sorted(_first_of_each(entries, listable), key=lambda first: -self._counts[first[0]])
        self._was_listed[entries[listable]] = True
        self.commonest += [
            RepeatedLine(
                line=lines.text(line)[:_LISTED_CHARACTERS],
                documents=int(self._counts[entry]),
                hash=int(self._hashes[entry]),
            )
            for entry, line in ranked[:LISTED_LINES]
        ]
        self.commonest = RepeatedLine.commonest(self.commonest)
        return goes


def _first_of_each(entries: NDArray[Any], lines: NDArray[Any]) -> list[tuple[int, int]]:
    """Give each entry that some of these lines have, with the first of those."""
    distinct, firsts = np.unique(entries[lines], return_index=True)
    return list(zip(distinct.tolist(), lines[firsts].tolist(), strict=True))
