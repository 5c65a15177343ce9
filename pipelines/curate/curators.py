"""The list of curators, and what follows from it: the commands' flags, a job's plan and the reasons for a drop."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from formats.hashes import hash_bytes
from pipelines.curate.curator import Context, Curator, without_text
from pipelines.curate.decontaminate import Decontaminate
from pipelines.curate.dedup import Duplicates
from pipelines.curate.filters import Filters
from pipelines.curate.length import Length
from pipelines.curate.sample import Sample
from schemas import pack
from schemas.curation_stages import PlannedCurator
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, about, settings_of
from schemas.units import some

# In the order in which a document meets them, with the cheap ones first. The first that drops it gives the reason.
CURATORS: list[type[Curator]] = [
    Sample,
    Length,
    Filters,
    Decontaminate,
    Duplicates,
]
REASONS = ("where", "map", *(reason for curator in CURATORS for reason in curator.reasons))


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
else:
    _PackFlags = _with_flags(pack.PackConfig, "pack")
    _CurateFlags = _with_flags(Config, "curate")


class PackConfig(_PackFlags, frozen=True, kw_only=True):
    """Settings of `tokenmill pack`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen_curators(self, "pack")


class CurateConfig(_CurateFlags, frozen=True, kw_only=True):
    """Settings of `tokenmill curate`."""

    url: Annotated[str, about("The dataset to read. URL#ID names an earlier version.", positional="URL")]
    output: Annotated[str, about("The new dataset's folder or URL.")]
    workers: pack.WorkersFlag = None
    overwrite: pack.OverwriteFlag = False

    def __post_init__(self) -> None:
        if getattr(self, "sample", None) is None and not chosen_curators(self, "curate"):
            dropping = [curator for curator in CURATORS if curator.reasons and "curate" in curator.commands]
            flags = [next(iter(settings_of(curator.Flags).values())).flag for curator in dropping]
            raise SettingsError(f"No setting says what to drop. Give one of {', '.join(flags)}.")


def chosen_curators(config: Config, command: str) -> dict[type[Curator], Config]:
    """Give the curators that a command's config switches on, each with its checked flags."""
    chosen = {}
    for curator in CURATORS:
        if command in curator.commands:
            flags = curator.Flags(**{name: getattr(config, name) for name in curator.Flags.__struct_fields__})
            if curator.is_on(flags):
                chosen[curator] = flags
    return chosen


def plan_curators(
    chosen: Mapping[type[Curator], Config], context: Context
) -> tuple[list[PlannedCurator], dict[str, bytes]]:
    """Plan the curators of a job. Also give their data, by its hash."""
    planned, stored = [], {}
    for curator, flags in chosen.items():
        plan = curator.plan(flags, context)
        if plan.reads_text:
            require_extra("curate", "Curation", "numba")
            if not context.tokenizer.files:
                raise without_text("The dataset")
        name = hash_bytes(plan.data) if plan.data else None
        if name:
            stored[name] = plan.data
        planned.append(msgspec.convert(plan._asdict() | {"name": curator.__name__, "data": name}, PlannedCurator))
    return planned, stored


def load_curators(planned: Sequence[PlannedCurator], stored: Mapping[str, bytes]) -> list[Curator]:
    """Make those of the planned curators that judge a batch on its own."""
    by_name = {curator.__name__: curator for curator in CURATORS}
    return [
        by_name[plan.name](plan.settings | plan.options, stored[plan.data] if plan.data else b"")
        for plan in batch_curators(planned)
    ]


def batch_curators(planned: Sequence[PlannedCurator]) -> list[PlannedCurator]:
    return [plan for plan in planned if plan.name != Duplicates.__name__]


def in_order_of_reasons(counts: Mapping[str, int]) -> dict[str, int]:
    """Sort counts by reason. The reasons of a later release come last."""
    return {reason: counts[reason] for reason in (*REASONS, *sorted(counts)) if reason in counts}


def commonest_reasons(counts: Mapping[str, float]) -> str:
    """Name the three reasons that dropped most, with their counts."""
    ranked = sorted(counts.items(), key=lambda entry: -entry[1])
    return some([f"{reason} {count:,.0f}" for reason, count in ranked], 3)


def most_dropped_warning(dropped_by: Mapping[str, int], records: int, verb: str) -> str | None:
    """Say so where over half of the records go."""
    dropped = sum(dropped_by.values())
    if 2 * dropped <= records:
        return None
    warning = (
        f"Most of the input goes: {dropped:,} of {records:,} records ({dropped / records:.1%}) {verb}. "
        f"By reason: {commonest_reasons(dropped_by)}."
    )
    if ":" in max(dropped_by, key=dropped_by.__getitem__):
        warning += " The filters' rules are for English web pages; --filter-option NAME=VALUE changes one."
    return warning


def is_of_kind(reason: str, kind: str) -> bool:
    """Tell whether a reason is `kind`, or a rule of the filter of that name."""
    return kind in (reason, reason.partition(":")[0])
