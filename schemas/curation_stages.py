"""The documents of the stages that curate: their settings, tasks and receipts."""

from typing import Any, Literal

import msgspec

from schemas.job import Job, Receipt, Task
from schemas.manifest import ColumnFiles, ColumnOrigin, DropList, Hash, Kind, Manifest, SplitName, TokenizerInfo
from schemas.stages import ShardEntry
from schemas.stored import Frozen

Dedup = Literal["exact", "near"]
# What a curator is given: a pack's raw records one by one, batches of its texts before tokenizing, or those of a shard.
WorksOn = Literal["records", "texts", "documents"]


class BenchmarkInfo(Frozen, frozen=True, kw_only=True):
    """The `hash` of the benchmarks' texts, their `items`, and how many of those are too short to be looked for."""

    hash: Hash
    items: int
    unchecked: int


class PlannedCurator(Frozen, frozen=True, kw_only=True):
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


class ScanTask(Task, frozen=True, kw_only=True):
    """A shard of a `split`, or with None one of a dataset of `--against`, which has a `tokenizer` of its own."""

    shard: ShardPlace
    split: SplitName | None
    tokenizer: TokenizerInfo
    kind: Kind = "text"
    rows: ShardRows | None = None  # Only where a curator reads columns.


class ScanReceipt(Receipt, frozen=True, kw_only=True):
    """The lines of a shard's first and last document, the `columns` that the curators added, and what they counted.

    Its signatures are in the job's output, unless they were found beside the shard, in another dataset's folder.
    """

    first_line: int
    last_line: int
    has_signatures_beside: bool = False
    has_signed: bool = False
    columns: ColumnFiles = ()
    curator_counts: dict[str, int] = {}


class ScannedShard(Frozen, frozen=True, kw_only=True):
    """A shard with its scan's key and findings. `first_line` places its lines among those of its `dataset`.

    That is 0 for the one that is curated, and counts those of `--against` from 1. `signatures` is the folder of the
    dataset that has them.
    """

    shard: ShardPlace
    split: SplitName | None
    dataset: int
    first_line: int
    scan: Hash
    signatures: str

    def signed_bytes(self, documents: int) -> int:
        """Give the share of the shard's bytes that so many of its documents stand for, as a measure of progress."""
        return self.shard.size * documents // self.shard.documents


class ShardSlice(Frozen, frozen=True, kw_only=True):
    """The documents from `start` to `stop` of a shard, which is the `number`th in the order of precedence."""

    number: int
    scanned: ScannedShard
    start: int
    stop: int


class GroupTask(Task, frozen=True, kw_only=True):
    """One block of documents, whose bucket keys are to be grouped into so many `partitions`.

    `corpus` is a hash of all the blocks, from which the key of each one's task follows.
    """

    slices: tuple[ShardSlice, ...]
    corpus: Hash
    partitions: int


class MatchTask(Task, frozen=True, kw_only=True):
    """The partition of the task's index, in the keys of so many `blocks` of a `corpus`."""

    corpus: Hash
    blocks: int


class DecideTask(Task, frozen=True, kw_only=True):
    """All shards in the order of precedence, the keys of the tasks that matched their keys, and each dataset's sources.

    `sources` has, for each dataset, its folder and the hash of its table.
    """

    shards: tuple[ScannedShard, ...]
    block_size: int
    matches: tuple[Hash, ...]
    sources: tuple[tuple[str, Hash], ...]


class DecideReceipt(Receipt, frozen=True, kw_only=True):
    """For each shard, a hash of what was decided about its documents."""

    decisions: tuple[Hash, ...]


class RewriteInput(Frozen, frozen=True, kw_only=True):
    """A shard to read, and its `number` among those about which the task of the key `decided` has decided.

    Its `columns` are beside it, and those that the scan `added` are in the job's output.
    """

    scanned: ScannedShard
    number: int
    decided: Hash | None
    columns: ColumnFiles
    added: ColumnFiles


class RewriteTask(Task, frozen=True, kw_only=True):
    """The lines from `edges[0]` to `edges[-1]`. The edges part them by source, from the one numbered `first_source`.

    `earlier_drops` are the lists, in the dataset at `root`, that may have such lines, each with its columns.
    """

    edges: tuple[int, ...]
    first_source: int
    inputs: tuple[RewriteInput, ...]
    root: str
    earlier_drops: tuple[tuple[DropList, ColumnFiles], ...]
    shard_size: int
    spares_cache: bool


class RewriteReceipt(Receipt, frozen=True, kw_only=True):
    """The shards, the `documents` and `tokens` that each source keeps, and what went, by reason.

    `lost_unknown` counts the unknown tokens of the documents that went.
    """

    shards: tuple[ShardEntry, ...]
    documents: tuple[int, ...]
    tokens: tuple[int, ...]
    drops: Hash | None
    drop_columns: ColumnFiles
    dropped_by: dict[str, int]
    dropped_tokens: dict[str, int]
    lost_unknown: int
