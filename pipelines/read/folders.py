"""Choose which of the files in a folder, or of those that a glob matches, are read."""

import re
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from formats import storage
from formats.dataset.layout import FOLDERS
from formats.sniff import Content
from formats.storage import FileInfo
from pipelines.read.heads import CODEC_SUFFIX, TABLE_SUFFIXES, TEXT_SUFFIXES, fetch_head, fetch_plain_head, suffix_of

_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_OTHER_SUFFIXES = _ARROW_SUFFIXES + TABLE_SUFFIXES + TEXT_SUFFIXES
_DATA_NAME = re.compile(
    rf"\.(jsonl|json|ndjson|jl|parquet|pq)({CODEC_SUFFIX})?$|(^|/)[^./]+{CODEC_SUFFIX}$", re.IGNORECASE
)
_HIDDEN = re.compile(r"(^|/)[._]")
_NOT_DATA = re.compile(
    rf"(^|/)({'|'.join(FOLDERS)})/[0-9a-f]{{32}}"  # The files of a Tokenmill dataset, such as the output's.
    r"|(^|/)(manifest|dataset_infos?|dataset_dict|state|metadata|croissant|tokenizer|tokenizer_config)\.json$"
    r"|(^|/)cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$"  # What `datasets` computed from the files beside it.
    r"|\.(py|ipynb|ya?ml|crc|lock|incomplete|crdownload|part|tmp|bak)$|~$",
    re.IGNORECASE,
)


class FileRank(IntEnum):
    """Only the files of the first rank that is there are read.

    A table beside JSONL is as a rule a copy or an index of it, and a text beside either is a note about it.
    """

    RECORDS = 1
    TABLE = 2
    TEXT = 3


FileRanker = Callable[[FileInfo, str], FileRank | None]


def rank_of(file: FileInfo, name: str) -> FileRank | None:
    """Rank a file by its name and its first bytes. None means that it is not data."""
    if _DATA_NAME.search(name):
        return FileRank.RECORDS
    if name.lower().endswith(".md"):
        return FileRank.TEXT
    suffix = suffix_of(name)
    if suffix in _OTHER_SUFFIXES:
        head = fetch_head(file.url, name, file.size)
        may_be_jsonl = head.content is Content.JSONL or (head.is_compressed and head.content is not Content.ARROW)
        if head.content is Content.PARQUET or (may_be_jsonl and not head.goes_by_name(TABLE_SUFFIXES + TEXT_SUFFIXES)):
            return FileRank.RECORDS
        return FileRank.TEXT if suffix in TEXT_SUFFIXES else FileRank.TABLE
    plain = fetch_plain_head(file.url, name, file.size)
    return FileRank.RECORDS if plain is None or plain.content in (Content.JSONL, Content.PARQUET) else None


def choose_files(files: Sequence[tuple[FileInfo, str]], root: str, glob: str, rank: FileRanker) -> list[bool]:
    """Say of each file, given with its name below `root`, whether it is read. What a glob spells out is wanted."""
    asks_for_hidden = _HIDDEN.search(glob)
    asks_for_suffix = suffix_of(glob) in _OTHER_SUFFIXES

    def rank_entry(entry: tuple[FileInfo, str]) -> FileRank | None:
        file, name = entry
        if _NOT_DATA.search(name) or (_HIDDEN.search(name) and not asks_for_hidden):
            return None
        if asks_for_suffix and suffix_of(name) == suffix_of(glob):
            return FileRank.RECORDS
        return rank(file, name)

    ranks = list(storage.in_parallel(rank_entry, files, root))
    last = FileRank.TEXT if glob else FileRank.TABLE
    first = min([last, *filter(None, ranks)])
    return [found is first for found in ranks]


def is_named_like_data(name: str) -> bool:
    is_table = suffix_of(name) in _ARROW_SUFFIXES + TABLE_SUFFIXES
    return bool(is_table or _DATA_NAME.search(name)) and not _NOT_DATA.search(name)


def how_to_read(names: Iterable[str]) -> str:
    """Say how files that were passed over can be read."""
    suffixes = [suffix_of(name) for name in names if not _NOT_DATA.search(name)]
    commonest = max(_OTHER_SUFFIXES, key=suffixes.count)
    glob = f", or a glob such as 'FOLDER/**/*{commonest}'" if commonest in suffixes else ""
    return f"To read one, give it as INPUT{glob}."
