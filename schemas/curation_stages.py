"""The documents of the stages that curate: their settings, tasks and receipts."""

from typing import Any

import msgspec

from schemas.curate import Dedup
from schemas.drops import DropList
from schemas.job import Job, Receipt, Task
from schemas.manifest import Hash, Kind, Manifest, SplitName, TokenizerInfo
from schemas.rules import Thresholds
from schemas.stages import ShardEntry
from schemas.stored import Frozen


class BenchmarkInfo(Frozen, frozen=True, kw_only=True):
    """The `hash` of the benchmarks' texts, their `items`, and how many of those are too short to be looked for."""

    hash: Hash
    items: int
    unchecked: int


class CurationRecipe(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The settings that decide which documents go. `against` has the datasets' ids."""

    sample: float | None = None
    min_tokens: int = 0
    max_tokens: int | None = None
    thresholds: Thresholds = {}
    dedup: Dedup | None = None
    against: tuple[Hash, ...] = ()
    benchmarks: BenchmarkInfo | None = None

    @property
    def judges(self) -> bool:
        """Tell whether a document can go for what it is itself."""
        return msgspec.structs.replace(self, dedup=None, against=()) != CurationRecipe()

    @property
    def reads_text(self) -> bool:
        return bool(self.sample or self.thresholds) or self.dedup == "near" or self.benchmarks is not None

    def applied_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Give the manifest's `settings` once a dataset is curated. Its shards are cut anew, so no task size counts."""
        curated = {key: value for key, value in settings.items() if key != "task_size"}
        if own := msgspec.to_builtins(self):
            curated["curation"] = [*settings.get("curation", []), own]
        return curated


class CurationSettings(Frozen, frozen=True, kw_only=True):
    """What a job that curates has under `curation` in its settings.

    `against` has a URL for each id in `recipe`, and `items` is the hash of the file that has its benchmarks.
    """

    recipe: CurationRecipe
    against: tuple[str, ...]
    items: Hash | None = None
    tokenizer: TokenizerInfo
    overwrite: bool

    @classmethod
    def of(cls, job: Job) -> "CurationSettings":
        return msgspec.convert(job.settings["curation"], cls)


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


class ScanTask(Task, frozen=True, kw_only=True):
    """A shard of a `split`, or with None one of a dataset of `--against`, which has a `tokenizer` of its own.

    `earlier_samples` counts the curations of its dataset that took a sample.
    """

    shard: ShardPlace
    split: SplitName | None
    tokenizer: TokenizerInfo
    kind: Kind = "text"
    earlier_samples: int = 0


class ScanReceipt(Receipt, frozen=True, kw_only=True):
    """The lines of a shard's first and last document.

    Its signatures are in the job's output, unless they were found beside the shard, in another dataset's folder.
    """

    first_line: int
    last_line: int
    has_signatures_beside: bool = False
    has_signed: bool = False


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


class KeysTask(Task, frozen=True, kw_only=True):
    """One block of documents, whose bucket keys are to be dealt into so many `partitions`.

    `corpus` is a hash of all the blocks, from which the key of each one's task follows.
    """

    slices: tuple[ShardSlice, ...]
    corpus: Hash
    partitions: int


class LinkTask(Task, frozen=True, kw_only=True):
    """The partition of the task's index, in the keys of so many `blocks` of a `corpus`."""

    corpus: Hash
    blocks: int


class DecideTask(Task, frozen=True, kw_only=True):
    """All shards in the order of precedence, the keys of the tasks that linked them, and each dataset's sources.

    `sources` has, for each dataset, its folder and the hash of its table.
    """

    shards: tuple[ScannedShard, ...]
    block_size: int
    links: tuple[Hash, ...]
    sources: tuple[tuple[str, Hash], ...]


class DecideReceipt(Receipt, frozen=True, kw_only=True):
    """For each shard, a hash of what was decided about its documents."""

    decisions: tuple[Hash, ...]


class RewriteInput(Frozen, frozen=True, kw_only=True):
    """A shard to read, and its `number` among those about which the task of the key `decided` has decided."""

    scanned: ScannedShard
    number: int
    decided: Hash | None


class RewriteTask(Task, frozen=True, kw_only=True):
    """The lines from `edges[0]` to `edges[-1]`. The edges part them by source, from the one numbered `first_source`.

    `earlier_drops` are the lists, in the dataset at `root`, that may have such lines.
    """

    edges: tuple[int, ...]
    first_source: int
    inputs: tuple[RewriteInput, ...]
    root: str
    earlier_drops: tuple[DropList, ...]
    shard_size: int


class RewriteReceipt(Receipt, frozen=True, kw_only=True):
    """The shards, the `documents` and `tokens` that each source keeps, and what went, by reason.

    `lost_unknown` counts the unknown tokens of the documents that went.
    """

    shards: tuple[ShardEntry, ...]
    documents: tuple[int, ...]
    tokens: tuple[int, ...]
    drops: Hash | None
    dropped_by: dict[str, int]
    dropped_tokens: dict[str, int]
    lost_unknown: int
