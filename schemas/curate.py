"""The settings of `tokenmill curate`, most of which `pack` and `check` have too."""

from typing import Annotated, Literal, Protocol

from schemas.errors import SettingsError
from schemas.rules import FilterName, thresholds_of
from schemas.settings import Config, Natural, Positive, Share, about

Dedup = Literal["exact", "near"]

SampleFlag = Annotated[Share | None, about("Keep this share of the documents, chosen by a hash of their text.")]
MinTokensFlag = Annotated[Natural | None, about("Drop documents of fewer tokens, BOS and EOS included.")]
MaxTokensFlag = Annotated[Positive | None, about("Drop documents of more tokens.")]
FiltersFlag = Annotated[
    tuple[FilterName, ...], about("Drop what fails these rules for English web pages. Repeatable.", flag="--filter")
]
FilterOptionsFlag = Annotated[
    tuple[str, ...],
    about("A rule's threshold, as in gopher:min-words=20, or NAME=off. Repeatable.", flag="--filter-option"),
]
DedupFlag = Annotated[Dedup | None, about("Drop copies of a document, or near copies as well.")]
AgainstFlag = Annotated[tuple[str, ...], about("With --dedup: also drop what this dataset has. Repeatable.")]
DecontaminateFlag = Annotated[
    tuple[str, ...], about("Drop training documents that quote an item of these benchmark files. Repeatable.")
]
DecontaminateFieldFlag = Annotated[
    tuple[str, ...], about("A field of the benchmarks' items to look for. Repeatable. Default: all their text.")
]
WorkersFlag = Annotated[Positive | None, about("Cores to use on the local runner. Default: all.")]
OverwriteFlag = Annotated[bool, about("Replace a dataset that has other settings or other sources.")]


class CurationFlags(Protocol):
    """What the configs that curate have in common. A msgspec struct cannot take fields from two bases."""

    @property
    def sample(self) -> float | None: ...
    @property
    def min_tokens(self) -> int | None: ...
    @property
    def max_tokens(self) -> int | None: ...
    @property
    def filters(self) -> tuple[FilterName, ...]: ...
    @property
    def filter_options(self) -> tuple[str, ...]: ...
    @property
    def dedup(self) -> Dedup | None: ...
    @property
    def against(self) -> tuple[str, ...]: ...
    @property
    def decontaminate(self) -> tuple[str, ...]: ...
    @property
    def decontaminate_field(self) -> tuple[str, ...]: ...


class CurateConfig(Config, frozen=True, kw_only=True):
    """Settings of `tokenmill curate`."""

    url: Annotated[str, about("The dataset to read. URL#ID names an earlier version.", positional="URL")]
    output: Annotated[str, about("The new dataset's folder or URL.")]
    sample: SampleFlag = None
    min_tokens: MinTokensFlag = None
    max_tokens: MaxTokensFlag = None
    filters: FiltersFlag = ()
    filter_options: FilterOptionsFlag = ()
    dedup: DedupFlag = None
    against: AgainstFlag = ()
    decontaminate: DecontaminateFlag = ()
    decontaminate_field: DecontaminateFieldFlag = ()
    workers: WorkersFlag = None
    overwrite: OverwriteFlag = False

    def __post_init__(self) -> None:
        check_curation(self)
        if self.sample is None and self.min_tokens is None and not curates_tokens(self):
            raise SettingsError(
                "No setting says what to drop. Give --sample, --min-tokens, --max-tokens, --filter, --dedup or "
                "--decontaminate."
            )


def curates_tokens(flags: CurationFlags) -> bool:
    """Tell whether anything is to be dropped once it is tokenized."""
    limits_length = bool(flags.min_tokens or flags.max_tokens)
    return flags.sample not in (None, 1) or limits_length or bool(flags.filters or flags.dedup or flags.decontaminate)


def check_curation(flags: CurationFlags) -> None:
    if flags.sample == 0:
        raise SettingsError("--sample 0 leaves nothing. Give a share such as 0.1.")
    if flags.max_tokens and (flags.min_tokens or 0) > flags.max_tokens:
        raise SettingsError(f"--min-tokens {flags.min_tokens} is over --max-tokens {flags.max_tokens}. Change one.")
    if flags.against and not flags.dedup:
        raise SettingsError("--against needs to know which copies count. Add --dedup exact or --dedup near.")
    if flags.decontaminate_field and not flags.decontaminate:
        raise SettingsError("--decontaminate-field names a field of a benchmark. Add --decontaminate INPUT.")
    thresholds_of(flags.filters, flags.filter_options)
