"""The raw files of a job, and the parts of them that its tasks read."""

import re
from typing import Any

import msgspec

from schemas.stored import Frozen

# What planning learned of another tool's token file. "format" names the tool, whose module gives the other keys.
TokenFile = dict[str, Any]

# A dataset on the Hub: its repository, the revision if one is named, and the path from its slash on.
HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(/.*)?", re.DOTALL)


def pinned(url: str, commit: str) -> str:
    """Give the URL of a Hub file as it is in one commit. With no commit, give the URL itself."""
    match = HUB_URL.fullmatch(url) if commit else None
    return f"hf://datasets/{match[1]}@{commit}{match[3] or ''}" if match else url


class Source(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """One input file. `name` is relative to the INPUT that matched it; `stamp` changes when the file does.

    A file on the Hub has the `commit` that planning saw. It is no part of `url`, so a later job knows the file again.
    """

    url: str
    name: str
    size: int
    stamp: str
    split: str = "train"
    commit: str = ""

    @property
    def address(self) -> str:
        """Where to read the file."""
        return pinned(self.url, self.commit)


class Piece(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A source, or its part from `start` to `stop`: bytes of JSONL, row groups of Parquet, or a token file's unit.

    `size` is the part's share of the stored bytes.
    """

    source: Source
    size: int
    start: int = 0
    stop: int | None = None
    token_file: TokenFile | None = msgspec.field(default=None, name="layout")
