"""The settings of `tokenmill mix`, and the tasks and receipts of its stages."""

from typing import Annotated

import msgspec
from msgspec import Meta

from schemas.curation_stages import ShardPlace
from schemas.errors import SettingsError
from schemas.job import Job, Receipt, Task
from schemas.manifest import ColumnFiles, Hash, Manifest, SplitName, TokenizerInfo
from schemas.pack import OverwriteFlag, ShardSizeFlag, WorkersFlag
from schemas.settings import Config, Natural, Positive, about
from schemas.stages import ShardEntry, document_counters
from schemas.stored import Frozen
from schemas.units import plural


class MixConfig(Config, frozen=True, kw_only=True):
    """Settings of `tokenmill mix`."""

    urls: Annotated[tuple[str, ...], about("The datasets to mix.", positional="URL", names="dataset")]
    output: Annotated[str, about("The mixture's folder or URL.")]
    weights: Annotated[
        tuple[Annotated[float, Meta(ge=0)], ...], about("Each dataset's share of the tokens, as 3,1. Default: by size.")
    ] = ()
    tokens: Annotated[
        Positive | None, about("The mixture's training tokens, such as 10B. Default: the most with no repeat.")
    ] = None
    seed: Annotated[Natural, about("Seeds the choice of documents and their order.")] = 0
    names: Annotated[
        tuple[str, ...],
        about("Each dataset's name in the column `source`. Repeatable. Default: its folder's.", flag="--name"),
    ] = ()
    shard_size: ShardSizeFlag = 128_000_000
    workers: WorkersFlag = None
    overwrite: OverwriteFlag = False

    def __post_init__(self) -> None:
        if not self.urls:
            raise SettingsError("URL is missing. Name the datasets to mix.")
        for flag, given, noun in (("--weights", self.weights, "weight"), ("--name", self.names, "name")):
            if given and len(given) != len(self.urls):
                raise SettingsError(
                    f"{flag} gives {plural(len(given), noun)} for {plural(len(self.urls), 'dataset')}. "
                    "Give one for each, in their order."
                )
        if self.weights and not any(self.weights):
            raise SettingsError("--weights are all 0. Give each dataset's share of the tokens, as in 3,1.")
        if len({*self.names}) < len(self.names):
            raise SettingsError("--name gives two datasets the same name. Give each its own.")


class MixInput(Frozen, frozen=True, kw_only=True):
    """A dataset to mix. Its shards offer the share `offered` of their tokens, in bundles of about `bundle_tokens`."""

    root: str
    manifest: Manifest
    name: str
    offered: float
    bundle_tokens: int


class MixSettings(Frozen, frozen=True, kw_only=True):
    """A mix's `Job.settings`. Its training split has so many `partitions`, of about `partition_size` bytes at most.

    `validation` names the job's file with the hashes of all validation documents, if there are any.
    """

    inputs: tuple[MixInput, ...]
    shares: tuple[float, ...]
    tokens: int | None
    seed: int
    shard_size: int
    tokenizer: TokenizerInfo
    partitions: int
    partition_size: int
    validation: Hash | None = None
    overwrite: bool

    @classmethod
    def of(cls, job: Job) -> "MixSettings":
        return msgspec.convert(job.settings, cls)

    @property
    def stored(self) -> dict[str, object]:
        """The manifest's `settings`."""
        return {
            "command": "mix",
            "kind": self.inputs[0].manifest.kind,
            "datasets": [each.manifest.id for each in self.inputs],
            **({"weights": list(self.shares)} if self.shares else {}),
            **({"tokens": self.tokens} if self.tokens else {}),
            "seed": self.seed,
            "shard_size": self.shard_size,
        }


class BundleTask(Task, frozen=True, kw_only=True):
    """A shard of the input numbered `dataset`, with the line from which its own count."""

    dataset: int
    split: SplitName
    shard: ShardPlace
    first_line: int
    columns: ColumnFiles


class BundleReceipt(Receipt, frozen=True, kw_only=True):
    """The `sizes` of a shard's bundles, as int64. `tokens` are all that may be mixed, whether offered or not."""

    sizes: bytes
    tokens: int
    validation_copies: int


class SendTask(Task, frozen=True, kw_only=True):
    """`routes` has rows of int32, in order: a partition, and a bundle of the shard that goes there."""

    bundled: BundleTask
    routes: bytes


class WriteTask(Task, frozen=True, kw_only=True):
    """`parts` has rows of int32: the index of a task that sends to this partition, and the part of its file."""

    split: SplitName
    parts: bytes


class WriteReceipt(Receipt, frozen=True, kw_only=True):
    """A partition's shards, with the `documents` and `tokens` that are of each input."""

    shards: tuple[ShardEntry, ...]
    documents: tuple[int, ...]
    tokens: tuple[int, ...]
    unknown_tokens: int

    def counters(self) -> dict[str, int]:
        return document_counters(sum(self.documents), sum(self.tokens), {})
