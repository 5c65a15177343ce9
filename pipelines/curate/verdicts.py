"""Why some of a shard's documents go, in the form in which one stage tells another."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.drops import Counterpart
from schemas.rules import REASONS
from schemas.stored import dump, load

# A code holds only within one process. What is stored names its reasons, since a release may add one anywhere.
REASON_CODES = {reason: code for code, reason in enumerate(REASONS)}
KEPT = NO_COUNTERPART = -1
# `line` is the counterpart's, so that all the twins in one file share an entry. A `measure` of NaN is none.
_VERDICT = np.dtype(
    [("document", "<i8"), ("reason", "<i4"), ("counterpart", "<i4"), ("line", "<i8"), ("measure", "<f8")]
)


def blank_verdicts(documents: NDArray[Any]) -> NDArray[Any]:
    """Make a verdict for each of these documents, which so far keeps it."""
    rows = np.zeros(len(documents), _VERDICT)
    rows["document"], rows["reason"], rows["counterpart"], rows["measure"] = documents, KEPT, NO_COUNTERPART, np.nan
    return rows


class Verdicts(NamedTuple):
    """A row for each document that goes, in order. Its `counterpart` is a place in `counterparts`."""

    rows: NDArray[Any]
    counterparts: list[Counterpart]

    @classmethod
    def joined(cls, parts: Sequence["Verdicts"]) -> "Verdicts":
        """Join verdicts on different documents of one shard."""
        rows, counterparts = [np.empty(0, _VERDICT)], list[Counterpart]()
        for part in parts:
            rows.append(part.rows.copy())
            rows[-1]["counterpart"][part.rows["counterpart"] != NO_COUNTERPART] += len(counterparts)
            counterparts += part.counterparts
        whole = np.concatenate(rows)
        return cls(whole[np.argsort(whole["document"], kind="stable")], counterparts)

    @classmethod
    def decode(cls, data: bytes) -> "Verdicts":
        names, _, stored = data.partition(b"\n")
        reasons, counterparts = load(names, tuple[list[str], list[Counterpart]])
        rows = np.frombuffer(stored, _VERDICT).copy()
        rows["reason"] = np.array([REASON_CODES[reason] for reason in reasons], np.int32)[rows["reason"]]
        return cls(rows, counterparts)

    def encode(self) -> bytes:
        rows = self.rows.copy()
        codes, rows["reason"] = np.unique(self.rows["reason"], return_inverse=True)
        return dump([[REASONS[code] for code in codes], self.counterparts]) + b"\n" + rows.tobytes()

    def between(self, start: int, stop: int) -> NDArray[Any]:
        first, last = (bisect_left(self.rows["document"], edge) for edge in (start, stop))
        return self.rows[first:last]

    def keeps(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Tell, for each document from `start` to `stop`, whether it stays."""
        stays = np.ones(stop - start, bool)
        stays[self.between(start, stop)["document"] - start] = False
        return stays
