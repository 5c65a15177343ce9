"""The documents of the stages that curate: their settings, tasks and receipts."""

from typing import Any, Literal

import msgspec

from schemas.job import Job, Receipt, Task
from schemas.manifest import ColumnFiles, ColumnOrigin, DropList, Hash, Kind, Manifest, SplitName, TokenizerInfo
from schemas.stages import PackSummary, RepeatedLine, ShardEntry, document_counters
from schemas.stored import Frozen

_TRACED_DOCUMENTS = 8
Dedup = Literal["exact", "near"]
USUAL_THRESHOLD = 0.75  # Of `--dedup near`. It is not among the settings that decide an id.
# What a curator is given: a pack's raw records one by one, batches of its texts before tokenizing, or those of a shard.
WorksOn = Literal["records", "texts", "documents"]


class BenchmarkInfo(Frozen, frozen=True, kw_only=True):
    """The `hash` of the benchmarks' texts, their `items`, and how many of those are too short to be looked for."""

    hash: Hash
    items: int
    unchecked: int


class PlannedCurator(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A curator's class `name` and its `Plan`, with the hash of its `data`, which is among the job's files."""

    name: str
    settings: dict[str, Any]
    options: dict[str, Any]
    data: Hash | None
    reads_text: bool
    reads_columns: bool
    works_on: WorksOn
    is_private: bool
    origin: ColumnOrigin
    annotations: tuple[str, ...] = ()
    calls_function: bool = False


class CurationSettings(Frozen, frozen=True, kw_only=True):
    """What a job with curators has under `curation` in its settings.

    One that can drop documents `rewrites` the shards, and any other only adds columns. `measures` are the filters
    whose measures all its documents are to have.
    """

    curators: list[PlannedCurator]
    rewrites: bool
    measures: tuple[str, ...]
    tokenizer: TokenizerInfo
    overwrite: bool

    @classmethod
    def of(cls, job: Job) -> "CurationSettings":
        return msgspec.convert(job.settings["curation"], cls)

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that decide which documents go."""
        return {key: value for curator in self.curators for key, value in curator.settings.items()}

    @property
    def is_private(self) -> bool:
        """Whether the job may remove text for privacy or consent, and so stores no dropped text at all."""
        return any(curator.is_private for curator in self.curators)

    @property
    def dedup(self) -> Dedup | None:
        return self.recipe.get("dedup")

    @property
    def dedup_threshold(self) -> float:
        return float(self.recipe.get("dedup_threshold", USUAL_THRESHOLD))

    @property
    def max_line_repeats(self) -> int:
        """The limit, or 0 where no line is removed."""
        return int(self.recipe.get("max_line_repeats", 0))

    @property
    def top(self) -> dict[str, Any] | None:
        """The `column` and the `share` of `--top`, and whether its `lowest` values are best."""
        return self.recipe.get("top")

    @property
    def calls_function(self) -> bool:
        return any(curator.calls_function for curator in self.curators)

    @property
    def annotations(self) -> list[str]:
        return [name for curator in self.curators for name in curator.annotations]

    @property
    def against(self) -> list[str]:
        """The URLs of the datasets of `--against`."""
        return next((curator.options["urls"] for curator in self.curators if "dedup" in curator.settings), [])

    def applied_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Give the manifest's `settings` once a dataset is curated. Its shards are cut anew, so no task size counts."""
        curated = {key: value for key, value in settings.items() if key != "task_size" or not self.rewrites}
        if self.recipe:
            curated["curation"] = [*settings.get("curation", []), self.recipe]
        return curated


class OpenTask(Task, frozen=True, kw_only=True):
    """The dataset to curate. In a pack, its `manifest` is one that was never published."""

    root: str
    manifest: Manifest
    packed: PackSummary = PackSummary()


class ShardPlace(Frozen, frozen=True, kw_only=True):
    """A shard of the dataset at `root`, with what its header must say."""

    root: str
    hash: Hash
    size: int
    documents: int
    tokens: int


class ShardRows(Frozen, frozen=True, kw_only=True):
    """What gives a shard's documents their columns: its place in its split, the table of `sources`, and its `files`."""

    split: SplitName
    first_document: int
    first_line: int
    sources: Hash
    files: ColumnFiles


class CountLinesTask(Task, frozen=True, kw_only=True):
    shard: ShardPlace
    partitions: int


class SumLinesTask(Task, frozen=True, kw_only=True):
    """The hashes in the partition of the task's index, from so many `shards`."""

    shards: int


class ScanTask(Task, frozen=True, kw_only=True):
    """A shard of a `split`, or with None one of a dataset of `--against`, which has a `tokenizer` of its own."""

    shard: ShardPlace
    split: SplitName | None
    tokenizer: TokenizerInfo
    kind: Kind = "text"
    rows: ShardRows | None = None  # Only where a curator reads columns.
    removes_lines: bool = False

    @property
    def signed(self) -> Hash:
        """What names its signatures. Those of edited documents are not the shard's."""
        return self.key if self.removes_lines else self.shard.hash


class FunctionTrace(msgspec.Struct, kw_only=True):
    """The hashes of a user's function's `dependencies`, and some documents' `scores`, spelled as in Python."""

    dependencies: list[Hash] = []
    scores: list[tuple[int, str]] = []

    def add(self, other: "FunctionTrace") -> None:
        self.dependencies = sorted({*self.dependencies, *other.dependencies})
        self.scores += other.scores

    def thinned(self) -> "FunctionTrace":
        """Keep a few scores from all over the shard."""
        step = max(len(self.scores) // _TRACED_DOCUMENTS, 1)
        return FunctionTrace(dependencies=self.dependencies, scores=self.scores[::step])


class ScanReceipt(Receipt, frozen=True, kw_only=True):
    """The lines of a shard's first and last document, the `columns` that the curators added, and what they counted.

    Its signatures are in the job's output, unless they were found beside the shard, in another dataset's folder.
    """

    first_line: int
    last_line: int
    has_signatures_beside: bool = False
    has_signed: bool = False
    signatures_size: int = 0
    columns: ColumnFiles = ()
    curator_counts: dict[str, int] = {}
    removed_lines: int = 0
    commonest_lines: tuple[RepeatedLine, ...] = ()
    traces: dict[str, FunctionTrace] = {}


class ScannedShard(Frozen, frozen=True, kw_only=True):
    """A shard with its scan's key and findings. `first_line` places its lines among those of its `dataset`.

    That is 0 for the one that is curated, and counts those of `--against` from 1. `signatures` is the folder of the
    dataset that has them, and `signed` their name there.
    """

    shard: ShardPlace
    split: SplitName | None
    dataset: int
    first_line: int
    scan: Hash
    signatures: str
    signed: Hash
    signatures_size: int
    edits_size: int

    def signed_bytes(self, documents: int) -> int:
        """Give the share of the shard's bytes that so many of its documents stand for, as a measure of progress."""
        return self.shard.size * documents // self.shard.documents


class ShardSlice(Frozen, frozen=True, kw_only=True):
    """The documents from `start` to `stop` of a shard, which is the `number`th in the order of precedence."""

    number: int
    scanned: ScannedShard
    start: int
    stop: int


class BlockTask(Task, frozen=True, kw_only=True):
    """The block of documents that has the task's index among so many `blocks`, in one round of deduplication.

    `round` is a hash of the corpus and the round's number, in which `partitions` tasks match keys and compare.
    `stored` is the key of the task that last stored what is known of the block's documents.
    `sources` has, for each dataset, its folder and the hash of its table.
    """

    slices: tuple[ShardSlice, ...]
    blocks: int
    round: Hash
    partitions: int
    stored: Hash | None = None
    sources: tuple[tuple[str, Hash], ...]


class PartitionTask(Task, frozen=True, kw_only=True):
    """The buckets that so many `blocks` send to the task's index. One with over `most_members` is to be divided."""

    blocks: int
    most_members: int


class OpenCount(Receipt, frozen=True, kw_only=True):
    """How many of a task's documents are still `open`: their fate is not certain, or another's depends on them."""

    open: int


class SettleReceipt(OpenCount, frozen=True, kw_only=True):
    """Once none is open, `decisions` has a hash of the verdicts on each of the block's slices."""

    decisions: tuple[Hash, ...]


class DecidedSlice(Frozen, frozen=True, array_like=True):
    """The duplicates among a shard's documents from `start` to `stop` are in a `part` of the file of a task's `key`."""

    start: int
    stop: int
    key: Hash
    part: int
    hash: Hash


class RewriteInput(Frozen, frozen=True, kw_only=True):
    """A shard to read, and where its duplicates are listed.

    Its `columns` are beside it, and those that the scan `added` are in the job's output.
    """

    scanned: ScannedShard
    decided: tuple[DecidedSlice, ...]
    columns: ColumnFiles
    added: ColumnFiles


# A document's place in the order of `--top`: a key for its value, and one for its line. The lowest comes first.
Rank = tuple[int, int]


class RankTask(Task, frozen=True, kw_only=True):
    """The documents of a shard that come `after` one rank, up to the `last`. It tells of about `most` of them."""

    scanned: ScannedShard
    decided: tuple[DecidedSlice, ...]
    after: Rank | None
    last: Rank | None
    most: int | None


class RankReceipt(Receipt, frozen=True, kw_only=True):
    """The shard's `tokens`, those `before` the task's documents, and `marks`: see `job/curating/cut.py`."""

    tokens: int
    before: int
    marks: bytes


class RewriteTask(Task, frozen=True, kw_only=True):
    """The lines from `edges[0]` to `edges[-1]`. The edges part them by source, from the one numbered `first_source`.

    `earlier_drops` are the lists, in the dataset at `root`, that may have such lines, each with its columns.
    `cut` is the rank of the last document that `--top` keeps. A mixture's task `is_shuffled`: it covers all lines, and
    has one shard or one list. Only such a task reads the table of `sources`.
    """

    edges: tuple[int, ...]
    first_source: int
    inputs: tuple[RewriteInput, ...]
    root: str
    earlier_drops: tuple[tuple[DropList, ColumnFiles], ...]
    shard_size: int
    spares_cache: bool
    cut: Rank | None = None
    sources: Hash
    is_shuffled: bool = False


class RewriteReceipt(Receipt, frozen=True, kw_only=True):
    """The shards, the `documents` and `tokens` that each source keeps, and what went, by reason.

    `lost_unknown` counts the unknown tokens of the documents that went, and `edited_out` the tokens that edits saved.
    """

    shards: tuple[ShardEntry, ...]
    documents: tuple[int, ...]
    tokens: tuple[int, ...]
    drops: Hash | None
    drop_columns: ColumnFiles
    dropped_by: dict[str, int]
    dropped_tokens: dict[str, int]
    lost_unknown: int
    edited_out: int = 0

    def counters(self) -> dict[str, int]:
        return document_counters(sum(self.documents), sum(self.tokens), self.dropped_by)
