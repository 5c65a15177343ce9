"""What the library's functions return for datasets, and the base of all results."""

from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from schemas.manifest import Finding, FindingKind, Kind, Records, TokenizerInfo
from schemas.stages import Reject
from schemas.stored import Frozen

_ONLY_IF_PRESENT = (
    "dropped_by",
    "dropped_tokens",
    "signatures",
    "repeated_lines",
    "columns",
    "distributions",
    "mixture",
)


class Result(Frozen, frozen=True, kw_only=True):
    """Base of the results. Where a command has `--json`, its result has those keys as fields, and may have more."""

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ()

    def as_dict(self) -> dict[str, Any]:
        """Give what `--json` prints."""
        hidden = {*self._BEYOND_JSON, *(key for key in _ONLY_IF_PRESENT if not getattr(self, key, None))}
        return {key: value for key, value in msgspec.to_builtins(self).items() if key not in hidden}


class SplitCounts(Frozen, frozen=True, kw_only=True):
    documents: int
    tokens: int
    shards: int
    bytes: int


class MixedCounts(Frozen, frozen=True, kw_only=True):
    """What `mix` took of one dataset for training: its `share` of the tokens, and how many `epochs` of it those are."""

    id: str
    documents: int
    tokens: int
    share: float
    epochs: float


class DatasetSummary(Result, frozen=True, kw_only=True):
    """One version of the dataset at `url`. `rejects` is the path, below `url`, of the list of rejected records.

    `dropped_by` counts the dropped records by reason, and `dropped_tokens` the tokens of those that had any.
    `columns` has the type of each stored column, and `mixture` a mixture's datasets by name.
    """

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("url",)

    id: str
    kind: Kind
    documents: int
    tokens: int
    shards: int
    bytes: int
    vocab_size: int
    token_width: int
    splits: dict[str, SplitCounts]
    records: Records
    dropped_by: dict[str, int] = {}
    dropped_tokens: dict[str, int] = {}
    repaired_records: int
    unknown_tokens: int
    findings: dict[FindingKind, Finding] = {}
    tokenizer: TokenizerInfo
    settings: dict[str, Any]
    columns: dict[str, str] = {}
    mixture: dict[str, MixedCounts] = {}
    rejects: str | None
    url: str


class FunnelStep(NamedTuple):
    """So many `records` went for a reason. What went before it was tokenized has no count of `tokens`."""

    reason: str
    records: int
    tokens: int | None
    left: int


def funnel_of(summary: DatasetSummary) -> list[FunnelStep]:
    records, steps, left = summary.records, [], summary.records.read
    for reason, count in {"empty": records.empty, "rejected": records.rejected, **records.dropped_by}.items():
        if count:
            left -= count
            steps.append(FunnelStep(reason, count, summary.dropped_tokens.get(reason), left))
    return steps


class TaskCounts(Frozen, frozen=True, kw_only=True):
    run: int
    reused: int


class CommonLine(Frozen, frozen=True, kw_only=True):
    line: str
    documents: int


class RepeatedLines(Frozen, frozen=True, kw_only=True):
    """How many lines `--max-line-repeats` has `removed`, and the start of those that most documents had."""

    removed: int
    commonest: list[CommonLine]


class PackResult(DatasetSummary, frozen=True, kw_only=True):
    """What a job committed. `passed_over` counts the files that were found and are not data.

    A job that deduplicates counts the shards whose `signatures` it computed, and those whose it found stored.
    """

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("url", "passed_over_files", "input_bytes", "warnings")

    tasks: TaskCounts
    signatures: TaskCounts | None = None
    repeated_lines: RepeatedLines | None = None
    passed_over: int
    passed_over_files: list[str]
    input_bytes: int
    warnings: list[str]


class Submission(Result, frozen=True, kw_only=True):
    """A job that was built or submitted, and not waited for."""

    job: str
    url: str


class SourceCounts(Frozen, frozen=True, kw_only=True):
    name: str
    documents: int
    tokens: int


class Distribution(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A column's values in so many `documents`, which in a large dataset are a sample.

    `quantiles` are the least value, the quartiles and the greatest. `commonest` counts by value, or by a list's item.
    """

    documents: int
    nulls: int
    quantiles: list[Any] = []
    distinct: int | None = None
    commonest: dict[str, int] = {}


class InspectResult(DatasetSummary, frozen=True, kw_only=True):
    """`sources` are the largest, and `other_sources` counts the rest. `lengths` is a manifest's, over all splits."""

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = (
        "url",
        "sources",
        "other_sources",
        "lengths",
        "first_rejects",
        "warnings",
    )

    sources: list[SourceCounts]
    other_sources: int
    lengths: list[int]
    first_rejects: list[Reject]
    distributions: dict[str, Distribution] = {}
    warnings: list[str] = []


class Projection(Frozen, frozen=True, kw_only=True):
    documents: int
    tokens: int
    bytes: int
    seconds: float
    cores: int


class RoundTrip(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """A text before and after the tokenizer, and for chats and pairs a whole `document` with its mask."""

    before: str
    after: str
    document: str | None = None


class PageExample(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """The start of a page's HTML and of the text that is made of it, and the `reason` for which it would go."""

    place: str
    url: str | None = None
    before: str
    after: str
    reason: str | None = None


class CheckResult(Result, frozen=True, kw_only=True):
    """`dropped_by` projects, for each reason, the records that would go. Duplicates are not among them."""

    files: int
    bytes: int
    passed_over: int
    sampled_records: int
    fields: list[str]
    example: RoundTrip
    pages: list[PageExample] = []
    unknown_rate: float
    lost_share: float
    dropped_characters: str
    bytes_per_token: float
    projected: Projection
    dropped_by: dict[str, int] = {}
    warnings: list[str]


class Passage(Frozen, frozen=True, kw_only=True):
    """Text whose tokens have one role: they take loss, attend both ways, or neither."""

    role: Literal["target", "prefix", "plain"]
    text: str


class ShowResult(Result, frozen=True, kw_only=True):
    """One document. `text` is None where only ids were asked for. `passages` is empty then, and without a mask."""

    file: str
    line: int
    ids: list[int]
    text: str | None
    passages: list[Passage]


class RecordPlace(Frozen, frozen=True, kw_only=True):
    file: str
    line: int


class Drop(Result, frozen=True, kw_only=True, omit_defaults=True):
    """A dropped record. `measure` is what its rule found, or the share of its signature that its `twin`'s has too.

    `against` is the id of the twin's dataset, where that is another. `item` is the benchmark item that it quotes.
    """

    file: str
    line: int
    reason: str
    tokens: int | None = None
    measure: float | None = None
    twin: RecordPlace | None = None
    against: str | None = None
    item: RecordPlace | None = None


class WhyResult(Result, frozen=True, kw_only=True, omit_defaults=True):
    """A record's fate, with its `split` and `document` or the fields of its `Drop`. The texts are excerpts.

    Where it was found by its `url`, `others` are further records that have the same. In a mixture, a kept record has
    so many `copies`, of which the first is from the dataset `source`. One that it did not take is `unused`.
    """

    file: str
    line: int
    url: str | None = None
    language: str | None = None
    others: list[RecordPlace] = []
    fate: Literal["kept", "empty", "rejected", "dropped", "unused"]
    split: str | None = None
    document: int | None = None
    copies: int | None = None
    source: str | None = None
    reason: str | None = None
    tokens: int | None = None
    measure: float | None = None
    threshold: float | None = None
    twin: RecordPlace | None = None
    against: str | None = None
    item: RecordPlace | None = None
    text: str | None = None
    twin_text: str | None = None
    item_text: str | None = None


class TextMatch(Frozen, frozen=True, kw_only=True):
    """A place that has a text. `token` is the first of its tokens, from 0 in the document."""

    split: str
    document: int
    file: str
    line: int
    token: int


class FindResult(Result, frozen=True, kw_only=True):
    """`count` counts all matches, also where a limit kept some out of `matches`."""

    _BEYOND_JSON: ClassVar[tuple[str, ...]] = ("warnings",)

    count: int
    matches: list[TextMatch]
    warnings: list[str]


class ExportResult(Result, frozen=True, kw_only=True):
    files: list[str]
    warnings: list[str]


class GcResult(Result, frozen=True, kw_only=True):
    """`files` maps each file that was removed, or in a dry run would be, to its size. `kept` and `retired` are ids."""

    files: dict[str, int]
    kept: list[str]
    retired: list[str]
    jobs_spared: int
