"""From the INPUTs that a user names to a list of sources: each file once, in a stable order."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from formats.storage import urls
from pipelines.read.folders import FileRanker, is_named_like_data, rank_of
from pipelines.read.matches import Finder, Match, printable
from schemas.errors import InputError
from schemas.sources import DEFAULT_READING, ReadingOptions, Source
from schemas.units import some

_HELD_OUT = re.compile(r"(?=[vt])(?<![a-z])(validation|valid|val|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Inputs:
    sources: list[Source]
    passed_over: list[str]
    warnings: list[str]


def find_sources(
    inputs: Iterable[str], val: Iterable[str], rank: FileRanker = rank_of, reading: ReadingOptions = DEFAULT_READING
) -> Inputs:
    """Expand the INPUTs into sources. A file that both `inputs` and `val` match goes to validation alone."""
    chosen: dict[str, Match] = {}  # By the file's real place, whatever links lead to it.
    finder = Finder(rank, reading)
    for split, patterns in (("val", val), ("train", inputs)):
        for pattern in patterns:
            for match in finder.expand(urls.normalize(pattern), split):
                place = match.file.target or match.file.url
                if place not in chosen or match.is_better_than(chosen[place]):
                    chosen[place] = match
    finder.check_named_files()
    passed = finder.passed
    # This order is part of a dataset's id, so it never changes: by split, then by the bytes of the whole location.
    # An archive's members keep its own order.
    matches = sorted(chosen.values(), key=Match.order)
    names = _distinct(matches)
    sources = [match.as_source(printable(name), reading) for match, name in zip(matches, names, strict=True)]
    if not any(source.split == "train" for source in sources):
        raise InputError("--val matches every input file, which leaves nothing to train on. Narrow --val.")
    for source in sources:
        passed.pop(source.url, None)
    passed_over = sorted(map(printable, passed.values()))
    return Inputs(sources, passed_over, list(_warnings(sources, passed_over)))


def _warnings(sources: list[Source], passed_over: list[str]) -> Iterator[str]:
    if empty := [source.name for source in sources if not source.size]:
        yield f"Empty, so they add nothing: {some(empty)}. Check that they were downloaded whole."
    train = [source.name for source in sources if source.split == "train"]
    if len(train) > 1 and (held_out := [name for name in train if _HELD_OUT.search(name)]):
        yield (
            f"Named like validation or test data, yet they would be trained on: {some(held_out)}. "
            "Give them to --val, or narrow INPUT."
        )
    if unread := list(filter(is_named_like_data, passed_over)):
        yield f"Passed over, though named like data: {some(unread)}. Name them as INPUT to read them."


def _distinct(matches: list[Match]) -> list[str]:
    """Put as many folders in front of equal names as it takes to tell them apart."""
    names = [match.name for match in matches]
    for _ in range(64):
        counts = Counter(names)
        clashes = [index for index, name in enumerate(names) if counts[name] > 1]
        if not clashes:
            break
        for index in clashes:
            depth = names[index].count("/") + 2
            names[index] = "/".join(matches[index].file.url.split("/")[-depth:]).lstrip("/")
    return names
