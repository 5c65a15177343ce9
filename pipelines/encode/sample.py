"""A quick look at a corpus of any size: records from spots that are spread evenly over its bytes."""

import contextlib
import math
import random
import shlex
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress
from typing import Any, NamedTuple

import msgspec

from formats import storage
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.encode.findings import spelled_warning
from pipelines.read.pages import has_pages, is_whole_page
from pipelines.read.pieces import is_seekable, place, read_piece
from pipelines.read.records import RecordBatch, RecordParser, with_advice
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.stages import DatasetRecipe
from schemas.units import some

_EXCERPT = 4096  # Characters of one text.
_NEAR_START = 1 << 20  # Bytes of a compressed tar, whose later members cost too much to reach.
_PAGES_RANGE = 256 << 10  # The stored bytes in which the web pages of one look start.
_LOOKED_AT = 32  # Of each look, so many texts are tested for being HTML.
_MOST_PICKS, _MOST_PICKED_BYTES = 4000, 8_000_000


class SampledRecord(NamedTuple):
    """A whole record, and the number of the corpus's records that it stands for."""

    piece: Piece
    line: int
    value: Any
    weight: float


@dataclass
class Sample:
    """`texts` are excerpts. `characters`, `records` and `dropped_by` are estimates for the whole corpus."""

    picks: list[SampledRecord] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    with_pages: list[str] = field(default_factory=list)  # The names of the sources whose texts are HTML.
    read: int = 0
    rejects: list[tuple[Piece, int, str]] = field(default_factory=list)
    characters: float = 0.0
    records: float = 0.0
    dropped_by: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def edit(self, change: Callable[[list[str]], list[str]]) -> None:
        """Change what a message may show of the records."""
        self.texts = change(self.texts)
        reasons = change([reason for _, _, reason in self.rejects])
        self.rejects = [(piece, line, reason) for (piece, line, _), reason in zip(self.rejects, reasons, strict=True)]

    def first_reject(self) -> str:
        piece, line, reason = min(self.rejects, key=lambda reject: reject[0].start)
        return f"{quick_place(piece, line)}: {with_advice(reason)}"

    def spelled_warning(self, encoder: TokenizingEncoder) -> str | None:
        token = next(filter(None, map(encoder.spelled_in, self.texts)), None)
        return token and spelled_warning("Text in a sample", token)

    def html_warning(self, recipe: DatasetRecipe) -> str | None:
        if not self.with_pages or recipe.kind != "text":
            return None
        return (
            f"The texts of {some(self.with_pages)} are whole HTML pages, and would be packed with their tags. "
            f"To pack the main text of each, give --html-field {shlex.quote(recipe.fields[0])}."
        )

    def refuse_if_all_bad(self) -> None:
        if self.rejects and len(self.rejects) == self.read:
            raise InputError(
                f"All {self.read:,} sampled records are rejected, far past the ceiling of --max-rejected. "
                f"The first: {self.first_reject()}."
            )


def quick_place(piece: Piece, line: int) -> str:
    """Say where a sampled record lies. Its line is counted out only where that is quick."""
    return place(piece, line) if piece.start < 1 << 26 else f"{piece.source.url}, soon after byte {piece.start:,}"


class _Spot(NamedTuple):
    """A place to look at: a source by its number, and a byte in it."""

    source: int
    start: int


def draw_sample(
    sources: Sequence[Source], encoder: TokenizingEncoder, parser: RecordParser, max_record: int, thorough: bool
) -> Sample:
    """Draw a sample. A `thorough` one takes seconds and has picks for projections; the other a tenth of a second."""
    count, window, most_characters = (32, 2 << 20, 2_000_000) if thorough else (16, 128 << 10, 250_000)
    if are_pages := has_pages(sources):  # Each costs more, and neighbours are often of one site.
        count, window = (64, window // 2) if thorough else (4, window)
    spread = _spread(sources, count, _PAGES_RANGE if are_pages else window)
    seekable = _seekable(sources, sorted({spot.source for spot in spread if spot.start}))
    weights: Counter[_Spot] = Counter()
    substitutes = _substitutes(sources, {spot.source for spot in spread})
    for spot, weight in sorted(spread.items()):
        weights[spot if spot.source in seekable else _Spot(substitutes.get(spot.source, spot.source), 0)] += weight

    def look(spot: _Spot) -> tuple[Piece, RecordBatch]:
        source = sources[spot.source]
        if spot.source in seekable:
            stop = min(spot.start + _PAGES_RANGE, source.size) if are_pages else source.size
            piece = Piece(source=source, size=source.size, start=spot.start, stop=stop)
            return piece, _first_records(piece, parser, max_record, window)
        piece = Piece(source=source, size=source.size)  # All the looks that fall into it are spent at its start.
        return piece, _first_records(piece, parser, max_record, window * max(weights[spot] * thorough, 1))

    sample, weighed = Sample(), 0
    looks = storage.in_parallel(look, weights, sources[0].url)
    for weight, (piece, batch) in zip(weights.values(), looks, strict=True):
        if piece.source not in sample.sources[-1:]:
            sample.sources.append(piece.source)
        pages = sum(isinstance(value, str) and is_whole_page(value) for value in batch.values[:_LOOKED_AT])
        if 2 * pages > min(len(batch.values), _LOOKED_AT) and piece.source.name not in sample.with_pages:
            sample.with_pages.append(piece.source.name)
        sample.read += len(batch.values) + len(batch.rejects) + len(batch.drops) + batch.counts.empty
        sample.rejects += [(piece, *reject) for reject in batch.rejects]
        texts = [text for value in batch.values for text in encoder.texts(value)]
        characters = sum(map(len, texts))
        sample.texts += _excerpts(texts, stride=max(1, -(-characters * len(weights) // most_characters)))
        if batch.stored and batch.counts.lines:
            weighed += weight
            sample.characters += weight * characters / batch.stored
            sample.records += weight * len(batch.values) / batch.stored
            for _, reason in batch.drops:
                sample.dropped_by[reason] += weight / batch.stored
            if thorough and batch.values:
                sample.picks += _picks(piece, batch, weight / batch.stored, len(weights))
    scale = sum(source.size for source in sources) / max(weighed, 1)
    sample.characters *= scale
    sample.records *= scale
    for reason in sample.dropped_by:
        sample.dropped_by[reason] *= scale
    sample.picks = [pick._replace(weight=pick.weight * scale) for pick in sample.picks]
    return sample


def _picks(piece: Piece, batch: RecordBatch, weight: float, looks: int) -> list[SampledRecord]:
    """Pick evenly among a look's records. Their size as JSON corrects for picks that happen to be long or short."""
    sizes = [len(msgspec.json.encode(value, enc_hook=str)) for value in batch.values]
    stride = math.ceil(looks * max(len(sizes) / _MOST_PICKS, sum(sizes) / _MOST_PICKED_BYTES))
    # Seeded rather than every nth, since records may take turns by kind.
    others = random.Random(0).sample(range(1, len(sizes)), (len(sizes) - 1) // stride)
    chosen = [0, *sorted(others)]
    weight *= sum(sizes) / sum(sizes[number] for number in chosen)
    return [SampledRecord(piece, batch.lines[number], batch.values[number], weight) for number in chosen]


def _spread(sources: Sequence[Source], count: int, window: int) -> Counter[_Spot]:
    """Spread `count` looks evenly over the corpus's bytes, and count those that fall into each window."""
    edges = [0, *accumulate(source.size for source in sources)]
    total = edges[-1]
    if total < len(sources) * (64 << 10):  # Small files give little at each look.
        count *= 8
    spots: Counter[_Spot] = Counter()
    for look in range(count if total else 0):
        position = total * (2 * look + 1) // (2 * count)
        number = bisect_right(edges, position) - 1
        spots[_Spot(number, (position - edges[number]) // window * window)] += 1
    # A small corpus is looked at in full, and a large one at least at its start.
    for number in range(len(sources) if len(sources) <= count else 1):
        spots.setdefault(_Spot(number, 0), 0)
    return spots


def _substitutes(sources: Sequence[Source], numbers: set[int]) -> dict[int, int]:
    """For each of these sources that lies deep in a compressed tar, choose one near the tar's start."""
    near: defaultdict[str, list[int]] = defaultdict(list)
    substitutes = {}
    for number, source in enumerate(sources):
        if source.member and source.member.is_sequential:
            first = near[source.member.archive]
            if not first or source.member.offset < _NEAR_START:
                first.append(number)
            elif number in numbers:
                substitutes[number] = first[number % len(first)]
    return substitutes


def _seekable(sources: Sequence[Source], numbers: list[int]) -> set[int]:
    verdicts = storage.in_parallel(is_seekable, [sources[number] for number in numbers], sources[0].url)
    return set(compress(numbers, verdicts))


def _excerpts(texts: list[str], stride: int) -> list[str]:
    stretches = [(text, start) for text in texts for start in range(0, len(text), _EXCERPT)]
    return [text[start : start + _EXCERPT] for text, start in stretches[::stride]]


def _first_records(piece: Piece, parser: RecordParser, max_record: int, window: int) -> RecordBatch:
    merged = RecordBatch()
    with contextlib.closing(read_piece(piece, parser, max_record, 64 << 10, window)) as batches:
        for batch in batches:
            merged.values += batch.values
            merged.lines += batch.lines
            merged.rejects += batch.rejects
            merged.drops += batch.drops
            merged.counts.add(batch.counts)
            merged.size += batch.size
            merged.stored += batch.stored
            if merged.size >= window:
                break
    return merged
