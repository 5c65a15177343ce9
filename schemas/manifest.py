"""The manifest, which is one committed version of a dataset, and the record of a drop. See docs/format.md."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from schemas.stored import Frozen

FORMAT_VERSION = 1

Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$", max_length=32)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
# An export's files are named after the splits, so a name can hold no path.
SplitName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=64)]
Kind = Literal["text", "chat", "pairs"]
TokenizerFile = Literal["tokenizer.json", "tokenizer.model", "additions.json", "chat_template.jinja", "tool_use.jinja"]
TrainOn = Literal["assistant", "last", "all"]
# What a chat template can leave out of a conversation.
DroppedKind = Literal["tools", "calls", "results", "reasoning", "system", "text"]
FindingKind = Literal[DroppedKind, "spelled"]
# A field comes from the raw records and a measure from the tokens. An annotation cannot be made again from either.
ColumnOrigin = Literal["field", "measure", "annotation"]


class TokenizerInfo(Frozen, frozen=True, kw_only=True):
    """A tokenizer and the options that it was used with. `files` is empty when only its size and EOS are known."""

    fingerprint: Hash
    files: dict[TokenizerFile, Hash]
    vocab_size: Annotated[int, Meta(ge=1, le=2**32)]
    bos_id: TokenId | None = None
    eos_id: TokenId | None = None
    unk_id: TokenId | None = None
    added_tokens: tuple[str, ...] = ()
    lowercase: bool = False
    template_tokens: dict[str, str] = {}

    @property
    def token_width(self) -> Literal[2, 4]:
        return 2 if self.vocab_size <= 1 << 16 else 4


class Records(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """Every record is accounted for: read = kept + empty + rejected + dropped. `dropped_by` counts by reason."""

    read: Count
    kept: Count
    empty: Count
    rejected: Count
    dropped: Count = 0
    dropped_by: dict[str, Count] = {}


class DropsInfo(Frozen, frozen=True, kw_only=True):
    """The `table` of the lists of drops, and by reason the `tokens` of the documents that went."""

    table: Hash
    tokens: dict[str, Count]


class Split(Frozen, frozen=True, kw_only=True):
    """`lengths[k]` counts the documents of 2^k to 2^(k+1) - 1 tokens."""

    documents: Count
    tokens: Count
    shards: Count
    bytes: Count
    lengths: tuple[Count, ...]
    table: Hash


class Finding(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """How many records lost content of one kind to a chat template, or spell a special `token`, and the first."""

    records: Count
    file: str
    line: Count
    token: str | None = None


class ColumnGroup(Frozen, frozen=True, kw_only=True):
    """Columns that share their files. `table` lists those, and `schema` is Arrow's for the `types`, in base64."""

    origin: ColumnOrigin
    types: dict[str, str]
    schema: str
    table: Hash


class ColumnFile(Frozen, frozen=True, kw_only=True):
    """Some columns of a shard or a list of drops, and the `schema` to read them as. With no `hash`, all are null."""

    origin: ColumnOrigin
    hash: Hash | None
    schema: str


ColumnFiles = tuple[ColumnFile, ...]


class MixedDataset(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """What a mixture took of one dataset for training. Its `validation_copies` are not among the `available_tokens`.

    `own_repeats` are the dataset's `repeats`, if it is a mixture itself.
    """

    id: Hash
    available_tokens: Count
    wanted_tokens: Count
    tokens: Count
    documents: Count
    validation_copies: Count
    own_repeats: float = 1.0

    @property
    def epochs(self) -> float:
        return self.tokens / max(self.available_tokens, 1)


class Provenance(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """How this version came about. It is no part of the id, and so has a `checksum` of its own.

    `commits` maps each Hub dataset among the inputs to the commit that was read. `encoding` is the version of the
    rules that made documents of the records. `kept_fields` and `measures` are the flags that an append goes on with.
    A mixture has the `mixed_names` of its datasets, which are also the values of its `source_column`. Its
    `mixed_columns` are those that `mix` wrote.
    """

    sequence: Count
    plan: Hash
    locations: Hash
    commits: dict[str, str] = {}
    encoding: int = 1
    findings: dict[FindingKind, Finding] = {}
    columns: tuple[ColumnGroup, ...] = ()
    kept_fields: tuple[str, ...] = ()
    measures: tuple[str, ...] = ()
    mixed_names: tuple[str, ...] = ()
    source_column: str | None = None
    mixed_columns: tuple[str, ...] = ()
    checksum: Hash | None = None


class Manifest(Frozen, frozen=True, kw_only=True):
    """One version of a Tokenmill dataset."""

    format: Literal["tokenmill"] = "tokenmill"
    version: int = FORMAT_VERSION
    id: Hash
    kind: Kind
    splits: dict[SplitName, Split]
    records: Records
    repaired_records: Count
    unknown_tokens: Count
    tokenizer: TokenizerInfo
    settings: dict[str, Any]
    sources: Hash
    rejects: Hash | None
    drops: DropsInfo | UnsetType = UNSET
    mixture: tuple[MixedDataset, ...] | UnsetType = UNSET
    provenance: Provenance

    @property
    def is_mixture(self) -> bool:
        """Whether its documents are shuffled, so that their lines do not rise, and may come several times."""
        return self.mixture is not UNSET

    @property
    def mixed(self) -> dict[str, MixedDataset]:
        """A mixture's datasets by name, unless it was curated since, and so has other counts."""
        mixture = () if "curation" in self.settings else self.mixture or ()
        return dict(zip(self.provenance.mixed_names, mixture, strict=False))

    @property
    def repeats(self) -> float:
        """The most epochs that mixing has made of any one dataset, and 1 where it has repeated nothing."""
        if any("dedup" in curation for curation in self.settings.get("curation", [])):
            return 1.0
        return max([1.0, *(each.epochs * each.own_repeats for each in self.mixture or ())])

    @property
    def dropped_tokens(self) -> dict[str, int]:
        return {} if self.drops is UNSET else self.drops.tokens

    @property
    def column_types(self) -> dict[str, str]:
        return {name: found for group in self.provenance.columns for name, found in group.types.items()}

    def column_names(self, *origins: ColumnOrigin) -> list[str]:
        """List the stored columns: all, or those of some origins."""
        groups = [group for group in self.provenance.columns if not origins or group.origin in origins]
        return [name for group in groups for name in group.types]


class Counterpart(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A dropped document's twin, or the benchmark item that it quotes.

    A twin in a dataset of `--against` has that `dataset`'s id. An item has the start of its `text`.
    """

    file: str
    line: int
    dataset: Hash | None = None
    text: str | None = None


class StoredDrop(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """`line` counts from the first of its list. `opening` has the document's first ids.

    `measure` is what a rule found, or for a near duplicate the share of its signature that agrees with its twin's.
    `threshold` is the one that it failed, where that depends on its language.
    """

    line: int
    reason: str
    tokens: int = 0
    measure: float | None = None
    threshold: float | None = None
    twin: Counterpart | None = None
    item: Counterpart | None = None
    opening: list[int] = []


class DropList(Frozen, frozen=True, kw_only=True):
    """A file of drops in the order of their lines, which are among the `lines` from `first_line` of all sources."""

    hash: Hash
    first_line: int
    lines: int
