"""The raw files of a job, and the parts of them that its tasks read."""

from typing import Any

import msgspec

from schemas.stored import Frozen

# What planning learned of another tool's token file. "format" names the tool, whose module gives the other keys.
TokenFile = dict[str, Any]


class Source(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """One input file. `name` is relative to the INPUT that matched it; `stamp` changes when the file does."""

    url: str
    name: str
    size: int
    stamp: str
    split: str = "train"


class Piece(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A source, or its part from `start` to `stop`: bytes of JSONL, row groups of Parquet, or a token file's unit.

    `size` is the part's share of the stored bytes.
    """

    source: Source
    size: int
    start: int = 0
    stop: int | None = None
    token_file: TokenFile | None = msgspec.field(default=None, name="layout")
