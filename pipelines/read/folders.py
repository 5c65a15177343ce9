"""Choose which files of a folder, an archive or a glob are read, and refuse a download that is not finished."""

import base64
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from formats import storage
from formats.dataset.layout import FOLDERS
from formats.sniff import Content
from formats.storage import FileInfo, urls
from pipelines.read.file_format import FileRank
from pipelines.read.heads import CODEC_SUFFIX, Head, fetch_head, suffix_of
from pipelines.read.pieces import FILE_FORMATS, format_by
from pipelines.read.warc import Warc
from schemas.errors import InputError
from schemas.sources import Source
from schemas.units import some

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_SLOW_CODEC = ".bz2"  # Its first byte costs a block of 900 kB, which is too much to ask of each file.
_RANKS = {suffix: file_format.rank for file_format in FILE_FORMATS for suffix in file_format.suffixes}
_RECORDS_SUFFIXES = [suffix for suffix, rank in _RANKS.items() if rank is FileRank.RECORDS]
_OTHER_SUFFIXES = tuple(suffix for suffix in _RANKS if suffix not in _RECORDS_SUFFIXES)
_RECORDS_NAME = re.compile(rf"({'|'.join(map(re.escape, _RECORDS_SUFFIXES))})({CODEC_SUFFIX})?$", re.IGNORECASE)
_RECORDS_MAGIC = tuple(magic for known in FILE_FORMATS if known.rank is FileRank.RECORDS for magic in known.magic)
_CODEC_NAME = re.compile(rf"(^|/)[^./]+{CODEC_SUFFIX}$", re.IGNORECASE)
_ENDING = re.compile(rf"\.[^./]+({CODEC_SUFFIX})?$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|_(?![^/]*=[^/]*/))")  # A partition's field may start with an underscore.
NOTE_NAME = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice|changelog)(\.(txt|md))?$", re.IGNORECASE)
_SITE_NOTE = re.compile(rf"{NOTE_NAME.pattern}|(^|/)(robots|humans|ads|security|llms)\.txt$", re.IGNORECASE)
_NOT_DATA = re.compile(
    rf"(^|/)({'|'.join(FOLDERS)})/[0-9a-f]{{32}}"  # The files of a Tokenmill dataset, such as the output's.
    r"|(^|/)(manifest|dataset_infos?|dataset_dict|state|metadata|croissant|tokenizer|tokenizer_config)\.json$"
    r"|(^|/)cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$"  # What `datasets` computed from the files beside it.
    r"|\.(py|ipynb|ya?ml|crc|lock|incomplete|crdownload|part|tmp|bak)$|~$",
    re.IGNORECASE,
)
DOWNLOAD_RECORDS = re.compile(r"(^|/)\.cache/huggingface/((download|upload|trees)/|\.gitignore|CACHEDIR\.TAG)")
_SNAPSHOT = re.compile(r"(.*/datasets--[^/]+)/snapshots/([0-9a-f]{40})")


FileRanker = Callable[[FileInfo, str], FileRank | None]


def rank_of(file: FileInfo, name: str) -> FileRank | None:
    """Rank a file by its name and its first bytes. None means that it is not data."""
    return rank_by(name, lambda: fetch_head(Source(url=file.url, name=name, size=file.size, stamp=file.stamp)))


def rank_by(name: str, look: Callable[[], Head]) -> FileRank | None:
    """Rank a file by its name, and `look` at it only where that does not tell."""
    if _RECORDS_NAME.search(name):
        return FileRank.RECORDS
    if name.lower().endswith(".md"):
        return FileRank.TEXT
    suffix = suffix_of(name)
    if _RANKS.get(suffix) is FileRank.CRAWL:
        return FileRank.CRAWL
    if suffix in ARCHIVE_SUFFIXES:
        return FileRank.ARCHIVE
    if suffix not in _OTHER_SUFFIXES and name.endswith(_SLOW_CODEC):
        return FileRank.RECORDS
    try:
        head = look()
    except InputError:  # It is compressed, and damaged. Its reader says so.
        return FileRank.RECORDS
    if head.has_magic(Warc.magic):
        return FileRank.CRAWL
    has_magic = head.has_magic(_RECORDS_MAGIC)
    may_be_json = head.content is Content.JSONL or head.is_compressed
    if suffix in _OTHER_SUFFIXES:
        is_misnamed = has_magic or (may_be_json and format_by(head).rank is FileRank.RECORDS)
        return FileRank.RECORDS if is_misnamed else _RANKS[suffix]
    if head.content is Content.ARCHIVE:  # With a suffix of its own, it is a workbook, a model or the like.
        return FileRank.ARCHIVE if head.is_compressed or not suffix else None
    return FileRank.RECORDS if has_magic or may_be_json or _CODEC_NAME.search(name) else None


def is_archive(source: Source) -> bool:
    """Tell whether a file that is an INPUT itself is an archive. A remote one is trusted to be named as what it is."""
    is_named_as_data = _RECORDS_NAME.search(source.name) or suffix_of(source.name) in _OTHER_SUFFIXES
    if is_named_as_data and (source.name.endswith(_SLOW_CODEC) or not storage.is_local(source.url)):
        return False
    try:
        return fetch_head(source).content is Content.ARCHIVE
    except InputError:
        return False


def choose_files(
    names: Sequence[str], glob: str, ranks_of: Callable[[list[int]], Iterable[FileRank | None]], takes_any_suffix: bool
) -> list[FileRank | None]:
    """Give the rank of each file that is read, and None for the others. `ranks_of` ranks files by their numbers.

    A glob that spells out a suffix or a hidden name gets those files. The suffix must be a known one, unless it
    `takes_any_suffix` because the user has said how to read it.
    """
    asks_for_hidden, suffix = _HIDDEN.search(glob), suffix_of(glob)
    asks_for_suffix = suffix in _OTHER_SUFFIXES or (takes_any_suffix and suffix not in ("", *ARCHIVE_SUFFIXES))
    ranks: list[FileRank | None] = [None] * len(names)
    unranked = []
    for number, name in enumerate(names):
        if _NOT_DATA.search(name) or (_HIDDEN.search(name) and not asks_for_hidden):
            continue
        if asks_for_suffix and suffix_of(name) == suffix:
            ranks[number] = FileRank.RECORDS
        else:
            unranked.append(number)
    for number, rank in zip(unranked, ranks_of(unranked), strict=True):
        ranks[number] = rank
    first = _rank_to_read(names, ranks, bool(glob))
    crawls = [name for name, rank in zip(names, ranks, strict=True) if rank is FileRank.CRAWL]
    warcs = {_stem(name) for name in crawls if suffix_of(name) == ".warc"}
    return [
        rank if rank is first and not (warcs and suffix_of(name) == ".wet" and _stem(name) in warcs) else None
        for name, rank in zip(names, ranks, strict=True)
    ]


def _rank_to_read(names: Sequence[str], ranks: Sequence[FileRank | None], takes_texts: bool) -> FileRank:
    """Pages give way to texts that are asked for, and to more texts than they are. A site's notes do not count."""
    first = min([FileRank.TEXT if takes_texts else FileRank.ARCHIVE, *filter(None, ranks)])
    pages = ranks.count(FileRank.PAGE)
    if not pages or (first in ranks and first is not FileRank.TEXT):
        return first
    texts = sum(rank is FileRank.TEXT and not _SITE_NOTE.search(name) for name, rank in zip(names, ranks, strict=True))
    return first if texts > (0 if takes_texts else pages) else FileRank.PAGE


def _stem(name: str) -> str:
    """Give the name that a WARC shares with its WET file, which has the same pages."""
    return urls.base_name(name).lower().partition(".warc")[0].partition(".wet")[0]


def is_named_like_data(name: str) -> bool:
    is_other_data = (
        _RANKS.get(suffix_of(name)) in (FileRank.CRAWL, FileRank.TABLE) or suffix_of(name) in ARCHIVE_SUFFIXES
    )
    is_data = is_other_data or _RECORDS_NAME.search(name) or _CODEC_NAME.search(name)
    return bool(is_data) and not _NOT_DATA.search(name) and "/._" not in f"/{name}"


def how_to_read(names: Iterable[str]) -> str:
    """Say how files that were passed over can be read."""
    readable = (name for name in names if suffix_of(name) in _OTHER_SUFFIXES + ARCHIVE_SUFFIXES)
    visible = (name for name in readable if not (_NOT_DATA.search(name) or _HIDDEN.search(name)))
    endings = Counter(match[0] for match in map(_ENDING.search, visible) if match)
    glob = f", or a glob such as 'FOLDER/**/*{endings.most_common(1)[0][0]}'" if endings else ""
    return f"To read one, give it as INPUT{glob}."


def check_downloaded(root: str, listed: Iterable[str], kept: list[str], is_wanted: Callable[[str], bool]) -> None:
    """Refuse an unfinished `hf download` that holds `root` or lies in it, by the records that it keeps.

    `listed` are all the files below `root`, and `kept` those that are read. `is_wanted` tests a URL against the INPUT.
    """
    if not storage.is_local(root):
        return
    folders = {url[: match.start()] for url in listed if "/.cache/" in url and (match := DOWNLOAD_RECORDS.search(url))}
    for folder in {root, *map(urls.parent, kept)}:
        while folder not in folders and folder != "/":
            folders.add(folder)
            folder = urls.parent(folder)
    suffixes = set(map(suffix_of, kept))

    def would_be_read(url: str) -> bool:
        return is_wanted(url) and (suffix_of(url) in suffixes if kept else is_named_like_data(urls.base_name(url)))

    for folder in sorted(folders):
        absent = sorted({url for url in _absent_files(folder) if would_be_read(url)})
        if absent or any(is_wanted(url) for url in _unfinished_beside(folder, kept)):
            lacks = some([url[len(folder) + 1 :] for url in absent]) or "a file that was begun and not finished"
            raise InputError(
                f"{folder} is a partial `hf download`: it lacks {lacks}. Run that command again to finish it. To "
                "read only the files that are there, name them as INPUT, as the shell does for a glob without quotes."
            )


def _records(folder: str) -> str:
    return f"{folder}/.cache/huggingface/download"


def _absent_files(folder: str) -> Iterator[str]:
    """Yield the files that the repository has, or that were begun, and that never arrived."""
    if snapshot := _SNAPSHOT.fullmatch(folder):
        names = _tree(f"{snapshot[1]}/trees/{snapshot[2]}.json")
    elif os.path.isdir(f"{folder}/.cache/huggingface"):
        trees = storage.walk(f"{folder}/.cache/huggingface/trees", "*.json")
        records = (file.url[len(_records(folder)) + 1 :] for file in storage.walk(_records(folder)))
        begun = [name.removesuffix(".lock") for name in records if name.endswith(".lock")]
        names = _tree(max(trees, key=lambda tree: tree.modified).url) if trees else begun
    else:
        return
    for name in names:
        # A file that arrived has its metadata, even if its user has since unpacked or removed it.
        is_here = os.path.exists(f"{folder}/{name}") or os.path.exists(f"{_records(folder)}/{name}.metadata")
        if not is_here and is_named_like_data(name):
            yield f"{folder}/{name}"


def _tree(path: str) -> list[str]:
    """List a commit's files. `hf` passes over a list that it cannot read, and so does this."""
    try:
        with open(path, "rb") as file:
            return list(json.load(file)["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _unfinished_beside(folder: str, kept: list[str]) -> Iterator[str]:
    """Yield a likely URL for each file that is there in part. A part is named by a hash, and outlives a second try."""
    suffix = re.sub(r"^[^.]*", "", urls.base_name(kept[0])) if kept else ""
    if snapshot := _SNAPSHOT.fullmatch(folder):
        if not os.path.exists(f"{snapshot[1]}/trees/{snapshot[2]}.json"):
            blobs = {urls.base_name(file.url) for file in storage.walk(f"{snapshot[1]}/blobs")}
            if any(name.endswith(".incomplete") and name.partition(".")[0] not in blobs for name in blobs):
                yield from kept[:1]
        return
    for part in storage.walk(_records(folder)):
        name = urls.base_name(part.url)
        if name.endswith(".incomplete") and name.count(".") > 1:
            target = folder + urls.parent(part.url).removeprefix(_records(folder))
            present = os.listdir(target) if os.path.isdir(target) else []
            if not any(name.startswith((f"{file}.", f"{_name_hash(file)}.")) for file in present):
                yield next((url for url in kept if urls.parent(url) == target), f"{target}/part{suffix}")


def _name_hash(name: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha1(os.fsencode(f"{name}.metadata")).digest()).decode()
