"""The list of curators, and what follows from it: the commands' flags, a job's plan and the reasons for a drop."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from formats.hashes import hash_bytes
from pipelines.curate.curator import Context, Curator, Plan, without_text
from pipelines.curate.decontaminate import Decontaminate
from pipelines.curate.dedup import Duplicates
from pipelines.curate.domains import BlockDomains
from pipelines.curate.filters import Filters
from pipelines.curate.join import Join
from pipelines.curate.language import Language
from pipelines.curate.length import Length
from pipelines.curate.mask import Mask
from pipelines.curate.measure import Measure
from pipelines.curate.repeated_lines import RepeatedLines
from pipelines.curate.sample import Sample
from pipelines.curate.score import Score
from pipelines.curate.sql import Select
from pipelines.curate.top import Top
from pipelines.curate.where import Where
from schemas import pack
from schemas.curation_stages import PlannedCurator, WorksOn
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, Share, about, settings_of
from schemas.units import some

# In the order in which a document meets them, with the cheap ones first. The first that drops it gives the reason.
CURATORS: list[type[Curator]] = [
    Join,
    BlockDomains,
    Where,
    Select,
    Mask,
    Language,
    RepeatedLines,
    Sample,
    Length,
    Measure,
    Filters,
    Decontaminate,
    Score,
    Duplicates,
    Top,
]
REASONS = [reason for curator in CURATORS for reason in curator.reasons]
_AFTER_WHERE = REASONS.index("where") + 1
REASONS[_AFTER_WHERE:_AFTER_WHERE] = ["not-a-page", "wrong-charset", "no-text", "map"]


def _with_flags(base: type[Config], command: str) -> Any:
    """Add the flags of a command's curators to a config."""
    fields = [
        (field.name, field.type, field.default)
        for curator in CURATORS
        if command in curator.commands
        for field in msgspec.structs.fields(curator.Flags)
    ]
    return msgspec.defstruct(base.__name__, fields, bases=(base,), frozen=True, kw_only=True)


if TYPE_CHECKING:
    _PackFlags = pack.PackConfig
    _CurateFlags = Config
    _AnnotateFlags = Config
else:
    _PackFlags = _with_flags(pack.PackConfig, "pack")
    _CurateFlags = _with_flags(Config, "curate")
    _AnnotateFlags = _with_flags(Config, "annotate")


class PackConfig(_PackFlags, frozen=True, kw_only=True):
    """Settings of `tokenmill pack`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen_curators(self, "pack")


class CurateConfig(_CurateFlags, frozen=True, kw_only=True):
    """Settings of `tokenmill curate`."""

    url: Annotated[
        str, about("The dataset to read. URL#ID names an earlier version.", names="dataset", positional="URL")
    ]
    output: Annotated[str, about("The new dataset's folder or URL.")]
    workers: pack.WorkersFlag = None
    overwrite: pack.OverwriteFlag = False

    def __post_init__(self) -> None:
        if getattr(self, "sample", None) is None and not chosen_curators(self, "curate"):
            dropping = [curator for curator in CURATORS if curator.reasons and "curate" in curator.commands]
            flags = [next(iter(settings_of(curator.Flags).values())).flag for curator in dropping]
            raise SettingsError(f"No setting says what to drop. Give one of {', '.join(flags)}.")


class AnnotateConfig(_AnnotateFlags, frozen=True, kw_only=True):
    """Settings of `tokenmill annotate`."""

    url: Annotated[str, about("The dataset. URL#ID names an earlier version.", names="dataset", positional="URL")]
    sample: Annotated[Share | None, about("Measure or score only this share, and leave the rest null.")] = None
    forget_damaged: Annotated[bool, about("Give up the column files that are missing or damaged.")] = False
    workers: pack.WorkersFlag = None

    def __post_init__(self) -> None:
        chosen = chosen_curators(self, "annotate")
        if not (chosen or self.forget_damaged):
            raise SettingsError("No setting says what to add. Give --measure, --score or --join.")
        if self.sample == 0 or (self.sample and chosen.keys() <= {Join}):
            raise SettingsError("--sample is the share for --measure or --score. Give one, and a share such as 0.1.")


def chosen_curators(config: Config, command: str) -> dict[type[Curator], Config]:
    """Give the curators that a command's config switches on, each with its checked flags."""
    chosen = {}
    for curator in CURATORS:
        if command in curator.commands:
            flags = curator.Flags(**{name: getattr(config, name) for name in curator.Flags.__struct_fields__})
            if curator.is_on(flags):
                chosen[curator] = flags
    return chosen


class Curation:
    """A job's curators in their order, as they are planned. `data` has their data, by its hash."""

    def __init__(self, context: Context, chosen: Mapping[type[Curator], Config]) -> None:
        self.planned: list[PlannedCurator] = []
        self.data: dict[str, bytes] = {}
        self.context = context
        if _needs_language(context, chosen):
            chosen = {Language: Language.Flags(), **chosen}
        if RepeatedLines in chosen and (outdated := Measure.stored_in(context.dataset)):
            chosen = {**chosen, Measure: outdated}
        for curator in sorted(chosen, key=CURATORS.index):
            self.add(curator, curator.plan(chosen[curator], self.context), len(self.planned))

    def add(self, curator: type[Curator], plan: Plan, place: int) -> None:
        if plan.reads_text:
            require_extra("curate", "Curation", "numba")
            if not self.context.tokenizer.files:
                raise without_text("The dataset")
        name = hash_bytes(plan.data) if plan.data else None
        if name:
            self.data[name] = plan.data
        origin = plan.origin or ("annotation" if self.context.command == "annotate" else "measure")
        fields = {"name": curator.__name__, "data": name, "origin": origin, "is_private": curator.is_private}
        self.planned.insert(place, msgspec.convert(plan._asdict() | fields, PlannedCurator))
        measured, settings = self.context.measured | {*plan.measures}, {**self.context.settings, **plan.settings}
        self.context = self.context._replace(measured=measured, settings=settings)


def _needs_language(context: Context, chosen: Mapping[type[Curator], Config]) -> bool:
    """Web pages come in any language, so theirs is always identified."""
    is_asked_for = "language" in getattr(chosen.get(Measure), "measures", ())
    is_needed = context.has_pages or bool(getattr(chosen.get(Filters), "filter_configs", ()))
    return is_asked_for or (is_needed and not context.has_language)


def _class_of(plan: PlannedCurator) -> type[Curator]:
    return next(curator for curator in CURATORS if curator.__name__ == plan.name)


def load_curators(planned: Sequence[PlannedCurator], data: Callable[[str], bytes]) -> list[Curator]:
    return [_class_of(plan)(plan.settings | plan.options, data(plan.data) if plan.data else b"") for plan in planned]


def working_on(given: WorksOn, planned: Sequence[PlannedCurator]) -> list[PlannedCurator]:
    """Choose the curators of one step. Duplicates have stages of their own."""
    return [plan for plan in planned if plan.works_on == given and _class_of(plan) is not Duplicates]


def review(planned: Sequence[PlannedCurator], counts: Counter[str]) -> list[str]:
    return [warning for plan in planned for warning in _class_of(plan).review(plan.settings | plan.options, counts)]


def in_order_of_reasons(counts: Mapping[str, int]) -> dict[str, int]:
    """Sort counts by reason. The reasons of a later release come last."""
    return {reason: counts[reason] for reason in (*REASONS, *sorted(counts)) if reason in counts}


def commonest_reasons(counts: Mapping[str, float]) -> str:
    """Name the three reasons that dropped most, with their counts."""
    ranked = sorted(counts.items(), key=lambda entry: -entry[1])
    return some([f"{reason} {count:,.0f}" for reason, count in ranked], 3)


def most_dropped_warning(dropped_by: Mapping[str, int], records: int, verb: str) -> str | None:
    """Say so where over half of the records go, apart from those of `--top`, whose share was asked for."""
    dropped_by = {reason: count for reason, count in dropped_by.items() if reason not in Top.reasons}
    dropped = sum(dropped_by.values())
    if 2 * dropped <= records:
        return None
    warning = (
        f"Most of the input goes: {dropped:,} of {records:,} records ({dropped / records:.1%}) {verb}. "
        f"By reason: {commonest_reasons(dropped_by)}."
    )
    if ":" in max(dropped_by, key=dropped_by.__getitem__):
        warning += " The filters' rules are for web pages or for code; --filter-option NAME=VALUE changes one."
    return warning


def is_of_kind(reason: str, kind: str) -> bool:
    """Tell whether a reason is `kind`, or a rule of the filter of that name."""
    return kind in (reason, reason.partition(":")[0])
