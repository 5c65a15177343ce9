"""The order of `--top`: what a scan stores of each document, the rank that follows, and the verdicts for a cut."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from formats.dataset.layout import Layout
from formats.documents import Int64, Mask
from pipelines.curate.batch import Verdicts
from pipelines.job.state import read_part, write_parts
from schemas.curation_stages import CurationSettings, Rank, ScannedShard

_KIND = "ranked"
_ROW = np.dtype([("value", "<f8"), ("tokens", "<i8"), ("line", "<i8")])
_SIGN = np.uint64(1 << 63)
# 2^64 over the golden ratio. No two lines have the same multiple, and the lowest ones are spread evenly over them all.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


def ranked_rows(values: NDArray[np.float64], lengths: Int64, lines: Int64) -> NDArray[Any]:
    rows = np.empty(len(values), _ROW)
    rows["value"], rows["tokens"], rows["line"] = values, lengths, lines
    return rows


def write_ranked(layout: Layout, scan: str, rows: Sequence[NDArray[Any]]) -> dict[str, int | None]:
    return write_parts(layout, scan, 1, [np.concatenate(rows).tobytes()], _KIND)


class Ranks:
    """The rank of each document of a shard, as its `keys` and its `ties`, and its `tokens` once it is edited."""

    def __init__(self, layout: Layout, scanned: ScannedShard, settings: CurationSettings) -> None:
        assert settings.top
        rows = np.frombuffer(read_part(layout, scanned.scan, 0, _KIND), _ROW)
        self._values, self.tokens, self._sign = rows["value"], rows["tokens"], 1 if "lowest" in settings.top else -1
        bits = (self._sign * self._values + 0.0).view(np.uint64)  # The sum makes 0 of -0.
        self.keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)  # These rise as the floats do.
        self.ties = (rows["line"] + scanned.first_line + 1).astype(np.uint64) * _SPREAD

    def come_after(self, rank: Rank) -> Mask:
        key, tie = map(np.uint64, rank)
        is_after: Mask = (self.keys > key) | ((self.keys == key) & (self.ties > tie))
        return is_after

    def verdicts(self, cut: Rank, stays: Mask, start: int) -> Verdicts:
        """Drop what comes after the cut, among the documents from `start` on that would stay."""
        going = start + np.flatnonzero(stays & self.come_after(cut)[start : start + len(stays)])
        key, verdicts = np.uint64(cut[0]), Verdicts.on(going, "top")
        verdicts.rows["measure"] = self._values[going]
        verdicts.rows["threshold"] = self._sign * (key ^ _SIGN if key & _SIGN else ~key).view(np.float64) + 0.0
        return verdicts
