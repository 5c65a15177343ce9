"""What travels through a pipeline: the job, its tasks and their receipts."""

import json
from typing import Any, Literal, TypeVar

import msgspec

from schemas.manifest import Frozen, Hash, Kind, TokenizerInfo

T = TypeVar("T")


class Recipe(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The settings, beside the tokenizer, that decide a dataset's bytes."""

    command: Literal["pack", "import"]
    kind: Kind
    task_size: int
    shard_size: int
    fields: tuple[str, ...] = ()
    roles: dict[str, str] = {}
    val_fraction: float = 0.0
    append_eos: bool = False


class Source(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """One input file. `name` is relative to the INPUT that matched it; `stamp` changes when the file does."""

    url: str
    name: str
    size: int
    stamp: str
    split: str = "train"


class Piece(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A source, or its part from `start` to `stop`: bytes of JSONL, row groups of Parquet, or a token file's own unit.

    `size` is the part's share of the stored bytes. `layout` is what planning learned of a token file.
    """

    source: Source
    size: int
    start: int = 0
    stop: int | None = None
    layout: dict[str, Any] | None = None


class Task(Frozen, frozen=True, kw_only=True):
    """`key` is a hash of all that decides the task's output, and names its receipt."""

    index: int
    key: str
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Job(Frozen, frozen=True, kw_only=True):
    """All that a worker needs beside its task. `plan` is the hash of the task list, `size` the bytes to read."""

    name: str
    output: str
    recipe: Recipe
    tokenizer: TokenizerInfo
    plan: Hash
    tasks: int
    size: int
    skip_errors: bool
    max_rejected: float
    max_record_size: int
    overwrite: bool
    accelerate: bool


class ShardEntry(Frozen, frozen=True, kw_only=True):
    hash: Hash
    split: str
    size: int
    documents: int
    tokens: int
    lengths: tuple[int, ...]


class Tally(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one piece held. `lines` counts blank lines too; in Parquet and token files it counts rows."""

    lines: int = 0
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    rejected: int = 0
    repaired: int = 0
    unknown_tokens: int = 0

    def add(self, other: "Tally") -> None:
        self.lines += other.lines
        self.documents += other.documents
        self.tokens += other.tokens
        self.empty += other.empty
        self.rejected += other.rejected
        self.repaired += other.repaired
        self.unknown_tokens += other.unknown_tokens


class Receipt(Frozen, frozen=True, kw_only=True):
    """What a task produced, with a tally for each of its pieces. `job` names the job that ran it."""

    key: str
    job: str
    shards: tuple[ShardEntry, ...]
    tallies: tuple[Tally, ...]


class Outcome(Frozen, frozen=True, kw_only=True):
    """What a job committed, and how many of its tasks it ran and reused."""

    id: Hash
    run: int
    reused: int


class Reject(Frozen, frozen=True, kw_only=True):
    """A record that was left out."""

    file: str
    line: int
    reason: str


def dump(document: Any) -> bytes:
    """One line of JSON. A path that is not UTF-8 survives it, which msgspec alone refuses."""
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(document)).encode()


def load(data: bytes, kind: type[T]) -> T:
    """The inverse of `dump`. Raises ValueError on anything else."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), kind)
