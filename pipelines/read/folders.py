"""Choose which of the files in a folder or an archive, or of those that a glob matches, are read."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from formats import storage
from formats.dataset.layout import FOLDERS
from formats.sniff import Content
from formats.storage import FileInfo
from pipelines.read.heads import CODEC_SUFFIX, TABLE_SUFFIXES, TEXT_SUFFIXES, Head, fetch_head, suffix_of
from schemas.errors import InputError
from schemas.sources import Source

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
_SLOW_CODEC = ".bz2"  # Its first byte costs a block of 900 kB, which is too much to ask of each file.
_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_OTHER_SUFFIXES = _ARROW_SUFFIXES + TABLE_SUFFIXES + TEXT_SUFFIXES
_RECORDS_NAME = re.compile(rf"\.(jsonl|json|ndjson|jl|parquet|pq)({CODEC_SUFFIX})?$", re.IGNORECASE)
_CODEC_NAME = re.compile(rf"(^|/)[^./]+{CODEC_SUFFIX}$", re.IGNORECASE)
_ENDING = re.compile(rf"\.[^./]+({CODEC_SUFFIX})?$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|_(?![^/]*=[^/]*/))")  # A partition's field may start with an underscore.
_NOTE = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice|changelog)(\.(txt|md))?$", re.IGNORECASE)
_NOT_DATA = re.compile(
    rf"(^|/)({'|'.join(FOLDERS)})/[0-9a-f]{{32}}"  # The files of a Tokenmill dataset, such as the output's.
    r"|(^|/)(manifest|dataset_infos?|dataset_dict|state|metadata|croissant|tokenizer|tokenizer_config)\.json$"
    r"|(^|/)cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$"  # What `datasets` computed from the files beside it.
    r"|\.(py|ipynb|ya?ml|crc|lock|incomplete|crdownload|part|tmp|bak)$|~$",
    re.IGNORECASE,
)


class FileRank(IntEnum):
    """Only the files of the first rank that is there are read.

    A table beside JSONL is as a rule a copy or an index of it, and a text beside either is a note about it. An
    archive beside either is what they were unpacked from.
    """

    RECORDS = 1
    TABLE = 2
    ARCHIVE = 3
    TEXT = 4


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
    if suffix in ARCHIVE_SUFFIXES:
        return FileRank.ARCHIVE
    if suffix not in _OTHER_SUFFIXES and name.endswith(_SLOW_CODEC):
        return FileRank.RECORDS
    try:
        head = look()
    except InputError:  # It is compressed, and damaged. Its reader says so.
        return FileRank.RECORDS
    if suffix in _OTHER_SUFFIXES:
        may_be_jsonl = head.content is Content.JSONL or (head.is_compressed and head.content is not Content.ARROW)
        if head.content is Content.PARQUET or (may_be_jsonl and not head.goes_by_name(TABLE_SUFFIXES + TEXT_SUFFIXES)):
            return FileRank.RECORDS
        return FileRank.TEXT if suffix in TEXT_SUFFIXES else FileRank.TABLE
    if head.content is Content.ARCHIVE:  # With a suffix of its own, it is a workbook, a model or the like.
        return FileRank.ARCHIVE if head.is_compressed or not suffix else None
    is_data = head.is_compressed or head.content in (Content.JSONL, Content.PARQUET) or _CODEC_NAME.search(name)
    return FileRank.RECORDS if is_data else None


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
    """Give the rank of each file that is read, and None for the others. What a glob spells out is wanted.

    `ranks_of` ranks the files of some numbers. A glob may end in any suffix if the user has said how to read it.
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
    first = min([FileRank.TEXT if glob else FileRank.ARCHIVE, *filter(None, ranks)])
    return [rank if rank is first else None for rank in ranks]


def is_note(name: str) -> bool:
    return bool(_NOTE.search(name))


def is_named_like_data(name: str) -> bool:
    is_other_data = suffix_of(name) in _ARROW_SUFFIXES + TABLE_SUFFIXES + ARCHIVE_SUFFIXES
    is_data = is_other_data or _RECORDS_NAME.search(name) or _CODEC_NAME.search(name)
    return bool(is_data) and not _NOT_DATA.search(name) and "/._" not in f"/{name}"


def how_to_read(names: Iterable[str]) -> str:
    """Say how files that were passed over can be read."""
    readable = (name for name in names if suffix_of(name) in _OTHER_SUFFIXES + ARCHIVE_SUFFIXES)
    visible = (name for name in readable if not (_NOT_DATA.search(name) or _HIDDEN.search(name)))
    endings = Counter(match[0] for match in map(_ENDING.search, visible) if match)
    glob = f", or a glob such as 'FOLDER/**/*{endings.most_common(1)[0][0]}'" if endings else ""
    return f"To read one, give it as INPUT{glob}."
