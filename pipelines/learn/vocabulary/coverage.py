"""Choose which files, and which parts of each, are read for a share of a corpus.

Each choice comes with its chance. The sample divides by that, so all text is as likely to be in it.
"""

import math
import random
from collections.abc import Sequence

from formats import storage
from pipelines.read.pieces import cut_records, is_seekable
from schemas.sources import Piece, Source

_FILES = 128  # Up to so many files are all read, and so is any file that is over this fraction of the corpus.
_WINDOW = 256 << 10  # Bytes that are read at one place of a file.
_LEAST_PARTS = 4


def choose_pieces(sources: Sequence[Source], share: float, seed: int) -> dict[Piece, float]:
    """Give pieces in the order of the sources, each with the chance that it had, which is at least `share`."""
    total = sum(source.size for source in sources) or 1
    chances: dict[Source, float] = {}
    position = random.Random(seed).random()
    for source in sorted(sources, key=lambda source: source.name):  # A name stays when the corpus is moved.
        chance = min(1.0, max(share, _FILES / len(sources), _FILES * source.size / total))
        if (position := position + chance) >= 1:
            position, chances[source] = position - 1, chance

    def parts(source: Source) -> dict[Piece, float]:
        pieces, chance = _parts_of(source, share / chances[source], random.Random(f"{seed} {source.name}").random())
        return dict.fromkeys(pieces, chance * chances[source])

    chosen = storage.in_parallel(parts, [source for source in sources if source in chances], sources[0].url)
    return {piece: chance for pieces in chosen for piece, chance in pieces.items()}


def _parts_of(source: Source, share: float, offset: float) -> tuple[list[Piece], float]:
    """Spread parts evenly over a file. One that cannot be cut is read to its end."""
    if share >= 1 or source.size <= _LEAST_PARTS * _WINDOW:
        return [Piece(source=source, size=source.size)], 1.0
    if is_seekable(source):
        count = source.size // _WINDOW
        edges = [(source.size * n // count, source.size * (n + 1) // count) for n in _spread(count, share, offset)]
        pieces = [Piece(source=source, size=stop - start, start=start, stop=stop) for start, stop in edges]
    else:
        count = len(whole := cut_records(source, _WINDOW))
        pieces = [whole[number] for number in _spread(count, share, offset)]
    return pieces, len(pieces) / count


def _spread(count: int, share: float, offset: float) -> list[int]:
    wanted = min(count, max(math.ceil(count * share), _LEAST_PARTS))
    return [int((number + offset) * count / wanted) for number in range(wanted)]
