"""From the INPUTs that a user names to a list of sources: each file once, in a stable order."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

import msgspec

from formats import storage
from formats.storage import FileInfo, urls
from pipelines.read.folders import FileRanker, choose_files, how_to_read, is_named_like_data, rank_of
from schemas.errors import InputError
from schemas.sources import HUB_URL, Source, pinned
from schemas.units import some

_HELD_OUT = re.compile(r"(?=[vt])(?<![a-z])(validation|valid|val|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Inputs:
    sources: list[Source]
    passed_over: list[str]
    warnings: list[str]


class _Match(msgspec.Struct, frozen=True, gc=False):
    split: str
    file: FileInfo
    name: str
    commit: str

    def as_source(self, name: str) -> Source:
        file = self.file
        return Source(url=file.url, name=name, size=file.size, stamp=file.stamp, split=self.split, commit=self.commit)

    def is_better_than(self, other: "_Match") -> bool:
        """Choose between two ways to one file within a split: the longer name, and then the earlier URL."""
        return self.split == other.split and (len(self.name), other.file.url) > (len(other.name), self.file.url)


def find_sources(inputs: Iterable[str], val: Iterable[str], rank: FileRanker = rank_of) -> Inputs:
    """Expand the INPUTs into sources. A file that both `inputs` and `val` match goes to validation alone."""
    chosen: dict[str, _Match] = {}  # By the file's real place, whatever links lead to it.
    passed: dict[str, str] = {}
    commits: dict[tuple[str, ...], str] = {}
    for split, patterns in (("val", val), ("train", inputs)):
        for pattern in patterns:
            location = urls.normalize(pattern)
            commit = _commit_for(location, commits)
            for file, name in _expand_at(location, commit, rank, passed):
                match, place = _Match(split, file, name, commit), file.target or file.url
                if place in chosen:
                    _check_same(chosen[place].file, file)
                if place not in chosen or match.is_better_than(chosen[place]):
                    chosen[place] = match
    # This order is part of a dataset's id, so it never changes: by split, then by the bytes of the whole location.
    matches = sorted(chosen.values(), key=lambda match: os.fsencode(f"{match.split} {match.file.url}"))
    names = _distinct(matches)
    sources = list(map(_Match.as_source, matches, map(_printable, names)))
    if not any(source.split == "train" for source in sources):
        raise InputError("--val matches every input file, which leaves nothing to train on. Narrow --val.")
    for source in sources:
        passed.pop(source.url, None)
    passed_over = sorted(map(_printable, passed.values()))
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


def _check_same(first: FileInfo, second: FileInfo) -> None:
    """Refuse two files that have one name. A signed URL is known by its path alone, since its query is secret."""
    has_stamps = not first.stamp.startswith(storage.UNKNOWN_STAMP)
    if urls.is_http(first.url) and (first.size != second.size or (has_stamps and first.stamp != second.stamp)):
        raise InputError(
            f"Two different files are at {first.url}, told apart only by a signed query, which is never stored. "
            "Download them, or give URLs whose paths differ."
        )


def _commit_for(location: str, commits: dict[tuple[str, ...], str]) -> str:
    """Pin a Hub dataset's revision once, however many INPUTs name it."""
    match = HUB_URL.fullmatch(location)
    revision = match.group(1, 2) if match else ()
    if revision not in commits:
        commits[revision] = storage.pin(location)
    return commits[revision]


def _expand_at(location: str, commit: str, rank: FileRanker, passed: dict[str, str]) -> list[tuple[FileInfo, str]]:
    """List an INPUT's files as they are in a commit, under URLs that do not name it."""
    if not commit:
        return _expand(location, rank, passed)
    address, passed_there = pinned(location, commit), dict[str, str]()
    path_length = len(address.partition(f"@{commit}")[2])
    repository = location[: len(location) - path_length]

    def unpinned(url: str) -> str:
        return repository + url.partition(f"@{commit}")[2]

    files = [(file._replace(url=unpinned(file.url)), name) for file, name in _expand(address, rank, passed_there)]
    passed.update({unpinned(url): name for url, name in passed_there.items()})
    return files


def _expand(location: str, rank: FileRanker, passed: dict[str, str]) -> list[tuple[FileInfo, str]]:
    """List the files of one INPUT with their relative names. A path that exists is never read as a glob."""
    info = storage.stat(location)
    if info and not info.is_folder:
        target = os.path.realpath(location) if storage.is_local(location) else None
        return [(info._replace(target=target), urls.base_name(location))]
    root, glob = location, ""
    while info is None and not urls.is_http(root) and re.search(r"[*?\[]", root.split("://")[-1]):
        root, glob = urls.parent(root), f"{urls.base_name(root)}/{glob}".rstrip("/")
        info = storage.stat(root)
    if info is None:
        raise InputError(f"No file matches {location}. Check the path; quote a glob, and write ** to cross folders.")
    files = _matching(root, glob)
    verdicts = choose_files(files, root, glob, rank)
    kept = list(compress(files, verdicts))
    passed.update({file.url: name for (file, name), verdict in zip(files, verdicts, strict=True) if not verdict})
    if not kept:
        names = sorted(name for _, name in files)
        others = f" Passed over: {some(names)}. {how_to_read(names)}" if files else " Check the path."
        raise InputError(f"No file to read matches {location}.{others}")
    return kept


def _matching(root: str, glob: str) -> list[tuple[FileInfo, str]]:
    """List the files below a folder that a glob matches, or with no glob all of them."""
    name_start = len(root.rstrip("/")) + 1
    files = [(file, file.url[name_start:]) for file in storage.walk(root, glob)]
    if not glob:
        return files
    matcher = storage.glob_pattern(glob)
    return [(file, name) for file, name in files if any(map(matcher.match, _with_folders(name)))]


def _with_folders(name: str) -> Iterable[str]:
    """Yield the path and each folder above it: a glob that matches a folder takes all that is in it."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def _distinct(matches: list[_Match]) -> list[str]:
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


def _printable(name: str) -> str:
    """Spell a name alike in every locale."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")
