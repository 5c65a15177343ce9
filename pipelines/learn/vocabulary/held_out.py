"""The rows of the report, and the text that is held out for each."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from pipelines.learn.vocabulary.passages import Reservoir, text_hash
from schemas.sources import Source

_ROWS, _LEAST_ROW = 50, 20_000  # With more files and folders than rows, one below so many bytes gets none.
_HELD_OUT, _LEAST_HELD_OUT = 4_000_000, 64_000  # Bytes in all, and for a small source.
_ONE_IN = 20  # At most this fraction of a source is held out, or else one passage.

Rows = dict[tuple[str, str], list[Source]]  # By name and split.


@dataclass
class Group:
    """A row of the report. `seen` is the bytes of text that were read, and `estimated` those that its files have."""

    name: str
    sources: list[Source]
    candidates: Reservoir
    seen: int = 0
    estimated: int = 0
    sample_bytes: int = 0
    held_out: list[bytes] = field(default_factory=list)


def make_groups(sources: list[Source]) -> list[Group]:
    """Make a group for each file, or else for each folder, or else for each of the largest and one for the rest."""
    rows = {(source.name, source.split): [source] for source in sources}
    if len(sources) > _ROWS:
        rows = _by_folder(sources)
    ranked = sorted(rows, key=lambda row: (-_size(rows[row]), row))
    listed = {row for row in ranked[:_ROWS] if len(rows) <= _ROWS or _size(rows[row]) >= _LEAST_ROW}
    named = [(row[0], rows[row]) for row in sorted(listed)]
    for split, noun in (("train", "files"), ("val", "files of --val")):
        if rest := [source for row in ranked if row not in listed and row[1] == split for source in rows[row]]:
            named.append((f"{len(rest):,} {'other ' * bool(listed)}{noun}" if rest[1:] else rest[0].name, rest))
    total = _size(sources) or 1
    return [
        Group(name, files, Reservoir(max(_HELD_OUT * _size(files) // total, _LEAST_HELD_OUT))) for name, files in named
    ]


def _size(sources: list[Source]) -> int:
    return sum(source.size for source in sources)


def _by_folder(sources: list[Source]) -> Rows:
    """Go as far below the common folder as the rows allow, and at least one level."""
    paths = [source.url.encode(errors="replace").decode().split("/") for source in sources]
    common = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))
    rows: Rows = {}
    for depth in range(common + 1, max(map(len, paths)) + 2):
        deeper: Rows = defaultdict(list)
        for source, path in zip(sources, paths, strict=True):
            deeper["/".join(path[common:depth]) + "/" * (len(path) > depth), source.split].append(source)
        if rows and len(deeper) > _ROWS:
            break
        rows = deeper
    return rows


def hold_out(groups: list[Group], training: list[bytes], seed: int) -> None:
    """Choose each group's held-out passages. Their copies leave the training too, so those count against the limits."""
    candidates = [list(dict.fromkeys(group.candidates.choice().passages)) for group in groups]
    copies = Counter(filter({passage for own in candidates for passage in own}.__contains__, training))
    spare = sum(map(len, training)) // 4
    for group, own in zip(groups, candidates, strict=True):
        if group.sources[0].split == "val":
            group.held_out = own
            continue
        taken = 0
        for passage in own:
            cost = len(passage) * copies[passage]
            size = max(cost, len(passage))
            if taken:  # The hash limits the share of the distinct passages, which counts where a few fill the source.
                fits = (taken + size) * _ONE_IN <= group.seen and text_hash(passage, seed) < 1 / _ONE_IN
            else:
                fits = 4 * len(passage) <= group.seen
            if fits and cost <= spare:
                group.held_out.append(passage)
                taken, spare = taken + size, spare - cost
    if not any(group.held_out for group in groups):  # Each file is too short to divide.
        for group, own in list(zip(groups, candidates, strict=True))[_ONE_IN - 1 :: _ONE_IN]:
            group.held_out = [passage for passage in own if copies[passage] <= 1]
