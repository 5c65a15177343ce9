"""The raw files of a job, and the parts of them that its tasks read."""

import re
from typing import Any, Literal

import msgspec

from schemas.stored import Frozen

# What planning learned of another tool's token file. "format" names the tool, whose module gives the other keys.
TokenFile = dict[str, Any]

Quoting = Literal["doubled", "backslash", "none"]
ReadAs = Literal["table", "text"]
Extractor = Literal["fast", "precise"]
# The fields that all of a file's records have from its partition, as text or null.
PartitionFields = tuple[tuple[str, str | None], ...]

# A dataset on the Hub: its repository, the revision if one is named, and the path from its slash on.
HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(/.*)?", re.DOTALL)


def pinned(url: str, commit: str) -> str:
    """Give the URL of a Hub file as it is in one commit. With no commit, give the URL itself."""
    match = HUB_URL.fullmatch(url) if commit else None
    return f"hf://datasets/{match[1]}@{commit}{match[3] or ''}" if match else url


class ReadingOptions(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """How the user asks for files to be read, where they cannot tell it themselves. No `encoding` means UTF-8."""

    encoding: str = ""
    quoting: Quoting | None = None
    records_key: str | None = None
    read_as: ReadAs | None = None
    extract: Extractor = "fast"
    html_field: str = ""


DEFAULT_READING = ReadingOptions()


class ZipEntry(Frozen, frozen=True, kw_only=True):
    """What a zip's index says of a member."""

    method: int
    stored_size: int
    crc: int


class Member(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """Where a file lies in an archive. One that `is_sequential` is reached only by decompressing all before it."""

    archive: str
    archive_size: int
    offset: int
    zip: ZipEntry | None = None
    is_sequential: bool = False


class Source(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """One input file. `name` is relative to the INPUT that matched it; `stamp` changes when the file does.

    A file on the Hub has the `commit` that planning saw. It is no part of `url`, so a later job knows the file again.
    A `member` of an archive has the archive's `stamp`, and its `url` goes on from the archive's as from a folder's.
    """

    url: str
    name: str
    size: int
    stamp: str
    split: str = "train"
    commit: str = ""
    member: Member | None = None
    partition: PartitionFields = ()
    reading: ReadingOptions = DEFAULT_READING

    @property
    def address(self) -> str:
        """Where to read the file, or its archive."""
        url = self.member.archive if self.member else self.url
        return pinned(url, self.commit) if self.commit else url


class Piece(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A source, or its part from `start` to `stop`: bytes, row groups of Parquet, or a token file's unit.

    `size` is the part's share of the stored bytes.
    """

    source: Source
    size: int
    start: int = 0
    stop: int | None = None
    token_file: TokenFile | None = msgspec.field(default=None, name="layout")
