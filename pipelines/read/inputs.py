"""From the INPUTs that a user names to a list of sources: each file once, in a stable order.

An INPUT is a file, a folder, a glob, a list of files, or an archive with perhaps a path or a glob within it.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from formats import storage
from formats.sniff import Content
from formats.storage import FileInfo, urls
from formats.text import printable
from pipelines.read import archives
from pipelines.read.file_format import FileRank
from pipelines.read.folders import (
    ARCHIVE_SUFFIXES,
    DOWNLOAD_RECORDS,
    NOTE_NAME,
    FileRanker,
    check_downloaded,
    choose_files,
    how_to_read,
    is_archive,
    is_named_like_data,
    rank_by,
    rank_of,
)
from pipelines.read.heads import CODEC_SUFFIX, Head, check_content, fetch_head, head_of, suffix_of
from pipelines.read.table_folders import find_lists, partition_fields, refuse_in_archive
from pipelines.read.url_lists import is_list, listed_files
from schemas.errors import InputError
from schemas.sources import DEFAULT_READING, HUB_URL, Member, PartitionFields, ReadingOptions, Source, pinned
from schemas.units import some

_HELD_OUT = re.compile(r"(?=[vt])(?<![a-z])(validation|valid|val|test)(?![a-z])", re.IGNORECASE)
_INTO_ARCHIVE = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))}|{CODEC_SUFFIX}))/(?P<inner>.+)", re.I | re.S
)


@dataclass(frozen=True)
class Inputs:
    sources: list[Source]
    passed_over: list[str]
    warnings: list[str]


class _Match(msgspec.Struct, frozen=True, gc=False):
    """A file that an INPUT matches. `name` is relative to the INPUT."""

    file: FileInfo
    name: str
    partition: PartitionFields = ()
    member: Member | None = None
    is_archive: bool = False
    split: str = "train"
    commit: str = ""

    def as_source(self, name: str, reading: ReadingOptions = DEFAULT_READING) -> Source:
        return Source(
            url=self.file.url,
            name=name,
            size=self.file.size,
            stamp=self.file.stamp,
            split=self.split,
            commit=self.commit,
            member=self.member,
            partition=self.partition,
            reading=reading,
        )

    def is_better_than(self, other: "_Match") -> bool:
        """Choose between two ways to one file within a split: the longer name, and then the earlier URL."""
        return self.split == other.split and (len(self.name), other.file.url) > (len(other.name), self.file.url)

    def order(self) -> tuple[bytes, int]:
        url, offset = (self.member.archive, self.member.offset) if self.member else (self.file.url, 0)
        return os.fsencode(f"{self.split} {url}"), offset


def find_sources(
    inputs: Iterable[str], val: Iterable[str], rank: FileRanker = rank_of, reading: ReadingOptions = DEFAULT_READING
) -> Inputs:
    """Expand the INPUTs into sources. A file that both `inputs` and `val` match goes to validation alone."""
    chosen: dict[str, _Match] = {}  # By the file's real place, whatever links lead to it.
    finder = _Finder(rank, reading)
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
    matches = sorted(chosen.values(), key=_Match.order)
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


class _RankedMember(NamedTuple):
    path: str
    size: int
    member: Member
    rank: FileRank | None


class _Finder:
    """Expands one INPUT after the other. `passed` has the name of each file that was passed over, by its URL."""

    def __init__(self, rank: FileRanker, reading: ReadingOptions) -> None:
        self._rank, self._reading = rank, reading
        self.passed: dict[str, str] = {}
        self._commits: dict[tuple[str, ...], str] = {}
        self._members: dict[str, list[_RankedMember]] = {}  # By the archive's URL.
        self._named: list[str] = []  # The local files that are INPUTs themselves.

    def expand(self, location: str, split: str) -> list[_Match]:
        commit, inner = self._commit_for(location), ""
        if (into := _INTO_ARCHIVE.fullmatch(location)) and self._leads_into_archive(location, into[1], commit):
            location, inner = into[1], into["inner"]
        found = [msgspec.structs.replace(match, split=split, commit=commit) for match in self._at(location, commit)]
        unlisted = [match for match in found if match.is_archive and match.file.url not in self._members]
        listings = storage.in_parallel(_list_members, unlisted, location)
        self._members.update(zip([match.file.url for match in unlisted], listings, strict=True))
        if not inner and not any(match.is_archive for match in found):
            return found
        passed: dict[str, str] = {}
        kept = [match for match in found if not (match.is_archive or inner)]
        kept += [member for match in found if match.is_archive for member in self._in_archive(match, inner, passed)]
        self.passed |= passed
        if not kept:
            raise _nothing_to_read(f"{location}/{inner}".rstrip("/"), passed, f"{location}/")
        return kept

    def check_named_files(self) -> None:
        """Refuse what a shell's glob has named against a folder's own list. One file alone is its user's choice."""
        by_root = defaultdict(list)
        for url in self._named if len(self._named) > 1 else ():
            if url.endswith((".arrow", ".parquet")):
                by_root[urls.parent(url)].append(url)
        for root, named in by_root.items():
            for listed in find_lists(root, named, is_listed_whole=False):
                if unlisted := [url for url in named if url not in listed.files]:
                    raise InputError(
                        f"{unlisted[0]} is left over from an earlier save: {listed.title} does not list it. "
                        f"Give the folder as INPUT in place of its files: {listed.folder}"
                    )

    def _commit_for(self, location: str) -> str:
        """Pin a Hub dataset's revision once, however many INPUTs name it."""
        match = HUB_URL.fullmatch(location)
        revision = match.group(1, 2) if match else ()
        if revision not in self._commits:
            self._commits[revision] = storage.pin(location)
        return self._commits[revision]

    def _leads_into_archive(self, location: str, outer: str, commit: str) -> bool:
        """A folder may be named like an archive, and on a web server a file may lie below anything."""
        if storage.stat(pinned(location, commit)):
            return False
        if found := storage.stat(pinned(outer, commit)):
            return not found.is_folder
        root, glob, info = storage.split_glob(pinned(outer, commit))
        return info is not None and any(storage.glob_pattern(glob).match(name) for _, name in _matching(root, glob))

    def _at(self, location: str, commit: str) -> list[_Match]:
        """List an INPUT's files as they are in a commit, under URLs that do not name it."""
        if not commit:
            return self._files(location, self.passed)
        address, passed = pinned(location, commit), dict[str, str]()
        path_length = len(address.partition(f"@{commit}")[2])
        repository = location[: len(location) - path_length]

        def unpinned(url: str) -> str:
            return repository + url.partition(f"@{commit}")[2]

        found = self._files(address, passed)
        self.passed.update({unpinned(url): name for url, name in passed.items()})
        return [
            msgspec.structs.replace(match, file=match.file._replace(url=unpinned(match.file.url))) for match in found
        ]

    def _files(self, location: str, passed: dict[str, str]) -> list[_Match]:
        """List the files of one INPUT with their relative names. A path that exists is never read as a glob."""
        root, glob, info = storage.split_glob(location)
        if info is None:
            raise InputError(
                f"No file matches {location}. Check the path; quote a glob, and write ** to cross folders."
            )
        if not (glob or info.is_folder):
            match = self._named_file(info)
            source = match.as_source(match.name, self._reading)
            if match.is_archive or self._rank is not rank_of or not is_list(source):
                return [match]
            return [_Match(file, urls.base_name(file.url)) for file in listed_files(source)]
        everything = _matching(root, glob)
        files = [(file, name) for file, name in everything if not DOWNLOAD_RECORDS.search(name)]
        is_wanted, passed_here = _matcher(root, glob), dict[str, str]()
        files, partitions = _by_own_lists(files, root, glob, is_wanted, passed_here)

        def ranks_of(numbers: list[int]) -> Iterable[FileRank | None]:
            return storage.in_parallel(lambda number: self._rank(*files[number]), numbers, root)

        ranks = choose_files([name for _, name in files], glob, ranks_of, bool(self._reading.read_as))
        kept, printable_root = [], printable(root)
        for (file, name), rank in zip(files, ranks, strict=True):
            if rank is None:
                passed_here[file.url] = name
            else:
                partition = partitions.get(file.url) or partition_fields(printable_root, printable(name))
                kept.append(_Match(file, name, partition, is_archive=rank is FileRank.ARCHIVE))
        check_downloaded(root, (file.url for file, _ in everything), [match.file.url for match in kept], is_wanted)
        passed |= passed_here
        if not kept:
            raise _nothing_to_read(location, passed_here, "FOLDER/")
        return kept

    def _named_file(self, file: FileInfo) -> _Match:
        name = urls.base_name(file.url)
        if storage.is_local(file.url):
            file = file._replace(target=os.path.realpath(file.url))
            self._named.append(file.url)
        match = _Match(file, name, partition_fields(printable(urls.parent(file.url)), ""))
        return msgspec.structs.replace(match, is_archive=is_archive(match.as_source(name)))

    def _in_archive(self, archive: _Match, inner: str, passed: dict[str, str]) -> Iterator[_Match]:
        """Choose among an archive's members as a glob does among files. `inner` is a path or a glob within it."""
        members = self._members[archive.file.url]
        if named := [member for member in members if member.path == inner]:
            members, verdicts = named, [True]
        else:
            if inner:
                matcher = storage.glob_pattern(inner)
                members = [member for member in members if any(map(matcher.match, _with_folders(member.path)))]
            ranks = choose_files(
                [member.path for member in members],
                inner or "**",
                lambda numbers: (members[number].rank for number in numbers),
                bool(self._reading.read_as),
            )
            verdicts = list(map(bool, ranks))
        file = archive.file
        for (path, size, member, _), is_read in zip(members, verdicts, strict=True):
            url, name = f"{file.url}/{path}", f"{archive.name}/{path}"
            if is_read:
                fields = dict(archive.partition) | dict(partition_fields("", printable(path)))
                inside = file._replace(url=url, size=size, target=file.target and f"{file.target}/{path}")
                yield _Match(inside, name, tuple(fields.items()), member, False, archive.split, archive.commit)
            else:
                passed[url] = name


def _list_members(archive: _Match) -> list[_RankedMember]:
    """List and rank an archive's members in one pass. Of two with one path, the later counts, as on unpacking."""
    source, members = archive.as_source(archive.name), {}
    if (content := fetch_head(source).content) is not Content.ARCHIVE:
        if content in (Content.LFS_POINTER, Content.HTML):
            check_content(content, source, "an archive")
        raise InputError(
            f"{source.url} is {content.value}, not an archive. Download it again, or rename it as what it is."
        )
    for listed in archives.list_members(source):

        def look(listed: archives.ListedMember = listed) -> Head:
            with listed.open() as file:
                url = f"{archive.file.url}/{listed.path}"
                return head_of(file, Source(url=url, name=listed.path, size=listed.size, stamp=""))

        rank = None if NOTE_NAME.search(listed.path) else rank_by(listed.path, look)
        if not DOWNLOAD_RECORDS.search(listed.path):
            members[listed.path] = _RankedMember(listed.path, listed.size, listed.member, rank)
    refuse_in_archive(archive.file.url, members)
    return list(members.values())


def _nothing_to_read(location: str, passed: dict[str, str], folder: str) -> InputError:
    names = sorted(passed.values())
    advice = how_to_read(names).replace("FOLDER/", folder)
    others = f" Passed over: {some(names)}. {advice}" if names else " Check the path."
    return InputError(f"No file to read matches {location}.{others}")


def _by_own_lists(
    files: list[tuple[FileInfo, str]], root: str, glob: str, is_wanted: Callable[[str], bool], passed: dict[str, str]
) -> tuple[list[tuple[FileInfo, str]], dict[str, PartitionFields | None]]:
    """Leave out the files that their folder's own list lacks. Give the rest, and the fields that a list has of them."""
    found = {file.url for file, _ in files}
    if suffix_of(glob) not in ("", ".arrow", ".parquet"):  # It asks for other files than those that a list has.
        return files, {}
    lists = {listed.folder: listed for listed in find_lists(root, list(found), is_listed_whole=not glob)}
    if not lists:
        return files, {}
    kept, partitions, used = [], {}, {}
    for file, name in files:
        folders = reversed(list(_with_folders(urls.parent(file.url))))
        listed = next((lists[folder] for folder in folders if folder in lists), None)
        if listed is None or file.url in listed.files:
            kept.append((file, name))
            partitions[file.url] = listed and listed.files[file.url]
        elif listed.title not in name.split("/")[:-1]:
            passed[file.url] = f"{name} (not listed in {listed.title})" if is_named_like_data(name) else name
        if listed:
            used[listed.folder] = listed
    for listed in used.values():
        if missing := sorted(url for url in listed.files if url not in found and is_wanted(url)):
            raise InputError(
                f"{listed.folder} lacks files that its {listed.title} lists: "
                f"{some([url[len(listed.folder) + 1 :] for url in missing])}. Copy or save it again."
            )
    return kept, partitions


def _matcher(root: str, glob: str) -> Callable[[str], bool]:
    """Make a test of whether a URL lies below a folder, and matches the glob if there is one."""
    prefix, pattern = f"{root.rstrip('/')}/", storage.glob_pattern(glob) if glob else None

    def matches(url: str) -> bool:
        return url.startswith(prefix) and (
            pattern is None or any(map(pattern.match, _with_folders(url[len(prefix) :])))
        )

    return matches


def _matching(root: str, glob: str) -> list[tuple[FileInfo, str]]:
    """List the files below a folder that a glob matches, or with no glob all of them."""
    name_start, matches = len(root.rstrip("/")) + 1, _matcher(root, glob)
    return [(file, file.url[name_start:]) for file in storage.walk(root, glob) if not glob or matches(file.url)]


def _with_folders(name: str) -> Iterable[str]:
    """Yield the path and each folder above it: a glob that matches a folder takes all that is in it."""
    while name:
        yield name
        name = name.rpartition("/")[0]
