"""Cut the lines of all sources into the ranges that become the curated shards.

The cuts follow from each source's name, lines and tokens alone. So the shards, and with them the id, are the same
whatever tasks packed the tokens, and a new source moves few cuts.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from formats.dataset import Snapshot
from formats.hashes import hash_json
from formats.peers.arrays import even_edges
from pipelines.job.curating.decide import DECIDE
from pipelines.job.curating.opening import opened_dataset
from pipelines.job.curating.scan import scanned_shards
from pipelines.job.packing.plan import group_pieces
from pipelines.job.stage import FinishedStage, finished_stage
from schemas.curation_stages import CurationSettings, RewriteInput, RewriteTask
from schemas.drops import DropList
from schemas.job import Job
from schemas.sources import Piece, Source

T = TypeVar("T")

_LINE_BYTES = 64  # What a line weighs beside its tokens, so that short or dropped records fill a range too.
_LEAST_RANGE = 16_000  # Bytes.


class _LineIndex(Generic[T]):
    """Things that each cover some lines, and were added in the order of those."""

    def __init__(self) -> None:
        self._things: list[T] = []
        self._firsts: list[int] = []
        self._lasts: list[int] = []

    def add(self, thing: T, first: int, last: int) -> None:
        self._things.append(thing)
        self._firsts.append(first)
        self._lasts.append(last)

    def touching(self, start: int, stop: int) -> list[T]:
        return self._things[bisect_left(self._lasts, start) : bisect_right(self._firsts, stop - 1)]


def plan_rewrite(job: Job, earlier: Sequence[FinishedStage[Any, Any]]) -> Iterator[RewriteTask]:
    dataset = opened_dataset(job, earlier)
    shard_size = dataset.manifest.settings["shard_size"]
    inputs_by_split, decisions = _inputs(job, earlier)
    earlier_drops = _LineIndex[DropList]()
    for listed in dataset.drop_lists:
        earlier_drops.add(listed, listed.first_line, listed.first_line + listed.lines - 1)
    for index, (first_source, edges, size) in enumerate(_ranges(dataset, max(shard_size // 2, _LEAST_RANGE))):
        start, stop = edges[0], edges[-1]
        inputs = [found for split in inputs_by_split for found in split.touching(start, stop)]
        lists = earlier_drops.touching(start, stop)
        # No line in the key counts from the first source, so that a new file before these leaves it as it is.
        read = [(found.scanned.scan, found.scanned.first_line - start, decisions[found.number]) for found in inputs]
        carried = [(listed.hash, listed.first_line - start) for listed in lists]
        yield RewriteTask(
            index=index,
            key=hash_json(["rewrite", shard_size, [edge - start for edge in edges], read, carried]),
            size=size,
            edges=tuple(edges),
            first_source=first_source,
            inputs=tuple(inputs),
            root=dataset.layout.root,
            earlier_drops=tuple(lists),
            shard_size=shard_size,
        )


def _inputs(
    job: Job, earlier: Sequence[FinishedStage[Any, Any]]
) -> tuple[list[_LineIndex[RewriteInput]], Sequence[str | None]]:
    """Index each split's shards by their lines, and give for each shard the hash of its duplicates' verdicts."""
    shards = scanned_shards(job, earlier)
    decided: str | None = None
    decisions: Sequence[str | None] = [None] * len(shards)
    if CurationSettings.of(job).recipe.dedup:
        (receipt,) = finished_stage(job, earlier, DECIDE).receipts
        decided, decisions = receipt.key, receipt.decisions
    by_split: dict[str, _LineIndex[RewriteInput]] = defaultdict(_LineIndex)
    for number, (scanned, scan) in enumerate(shards):
        if scanned.split is not None:
            found = RewriteInput(scanned=scanned, number=number, decided=decided)
            by_split[scanned.split].add(
                found, scanned.first_line + scan.first_line, scanned.first_line + scan.last_line
            )
    return list(by_split.values()), decisions


def _ranges(dataset: Snapshot, range_size: int) -> Iterator[tuple[int, list[int], int]]:
    """Yield, for each range, its first source's number, the edges between its sources' lines, and its weight."""
    sources, width = dataset.sources, dataset.manifest.tokenizer.token_width
    first_lines, tokens = sources.first_line.tolist(), sources.tokens.tolist()

    def pieces_of(number: int) -> list[Piece]:
        first, lines = first_lines[number], first_lines[number + 1] - first_lines[number]
        source = Source(url="", name=sources.name[number], size=tokens[number] * width + lines * _LINE_BYTES, stamp="")
        cuts = even_edges(lines, source.size, range_size)
        size = source.size // len(cuts)
        return [Piece(source=source, size=size, start=first + start, stop=first + stop) for start, stop in cuts]

    number, previous = -1, None
    for group in group_pieces(map(pieces_of, range(len(tokens))), range_size):
        number += group[0].source is not previous
        yield number, [group[0].start, *(piece.stop or 0 for piece in group)], sum(piece.size for piece in group)
        number, previous = number + len(group) - 1, group[-1].source
