"""A quick look at a corpus of any size: records from spots that are spread evenly over its bytes."""

import contextlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from formats import storage
from formats.sniff import HEAD_SIZE, Content, sniff
from pipelines.batch import Batch
from pipelines.kinds import Chat, Pairs, Text
from pipelines.reading import place, read_piece
from schemas.errors import InputError
from schemas.job import Piece, Source

_EXCERPT = 4096  # Characters of one text.


@dataclass
class Sample:
    """`texts` are excerpts. `characters` and `records` are estimates for the whole corpus."""

    values: list[Any] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    read: int = 0
    rejects: list[tuple[Piece, int, str]] = field(default_factory=list)
    characters: float = 0.0
    records: float = 0.0

    def first_reject(self) -> str:
        """Its place is counted out only where that is quick."""
        piece, line, reason = min(self.rejects, key=lambda reject: reject[0].start)
        near = f"{piece.source.url}, soon after byte {piece.start:,}"
        return f"{place(piece, line) if piece.start < 1 << 26 else near}: {reason}"

    def refuse_if_all_bad(self) -> None:
        if self.rejects and len(self.rejects) == self.read:
            raise InputError(
                f"All {self.read:,} sampled records are rejected, far past the ceiling of --max-rejected. "
                f"The first: {self.first_reject()}."
            )


def draw_sample(sources: Sequence[Source], kind: Text | Pairs | Chat, max_record: int, thorough: bool) -> Sample:
    """A `thorough` sample takes seconds and supports projections. The other kind takes a tenth of one."""
    spots, window, budget = (32, 2 << 20, 2_000_000) if thorough else (16, 128 << 10, 250_000)
    edges = [0, *accumulate(source.size for source in sources)]
    total, sample = edges[-1], Sample()
    if total < len(sources) * (64 << 10):
        spots *= 8
    chosen: Counter[tuple[int, int]] = Counter()
    for spot in range(spots if total else 0):
        position = total * (2 * spot + 1) // (2 * spots)
        at = bisect_right(edges, position) - 1
        chosen[at, (position - edges[at]) // window * window] += 1
    # A small corpus is looked at in full, and a large one at least at its start.
    for at in range(len(sources) if len(sources) <= spots else 1):
        chosen[at, 0] += 0

    def is_plain(at: int) -> bool:
        return sniff(storage.read(sources[at].url, 0, HEAD_SIZE), sources[at].name) is Content.JSONL

    cut = sorted({at for at, start in chosen if start})
    plain = {at for at, verdict in zip(cut, storage.in_parallel(is_plain, cut, sources[0].url), strict=True) if verdict}
    weights: Counter[tuple[int, int]] = Counter()
    for (at, start), weight in sorted(chosen.items()):
        weights[at, start if at in plain else 0] += weight

    def look(spot: tuple[int, int]) -> tuple[Piece, Batch]:
        source, start = sources[spot[0]], spot[1]
        stop = source.size if spot[0] in plain else None
        piece = Piece(source=source, size=source.size, start=start, stop=stop)
        return piece, _first_records(piece, kind, max_record, window)

    weighed = 0
    for weight, (piece, batch) in zip(
        weights.values(), storage.in_parallel(look, weights, sources[0].url), strict=True
    ):
        sample.sources += [] if piece.source in sample.sources[-1:] else [piece.source]
        sample.read += len(batch.values) + len(batch.rejects) + batch.tally.empty
        sample.rejects += [(piece, *reject) for reject in batch.rejects]
        texts = [kind.texts(value) for value in batch.values]
        if batch.stored and batch.tally.lines:
            weighed += weight
            sample.characters += weight * sum(len(text) for own in texts for text in own) / batch.stored
            sample.records += weight * len(batch.values) / batch.stored
        stretches = [(text, at) for own in texts for text in own for at in range(0, len(text), _EXCERPT)]
        stride = max(1, -(-sum(len(text) for own in texts for text in own) * len(weights) // budget))
        sample.values += batch.values[:1]
        sample.texts += [text[at : at + _EXCERPT] for text, at in stretches[::stride]]
    sample.characters *= total / max(weighed, 1)
    sample.records *= total / max(weighed, 1)
    return sample


def _first_records(piece: Piece, kind: Text | Pairs | Chat, max_record: int, window: int) -> Batch:
    merged = Batch()
    with contextlib.closing(read_piece(piece, kind, max_record, 64 << 10)) as batches:
        for batch in batches:
            merged.values += batch.values
            merged.rejects += batch.rejects
            merged.tally.add(batch.tally)
            merged.size, merged.stored = merged.size + batch.size, merged.stored + batch.stored
            if merged.size >= window:
                break
    return merged
