"""The quality filters' rules with their usual thresholds, and all the reasons for which a record can be dropped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from schemas.errors import SettingsError
from schemas.units import some

FilterName = Literal["gopher", "repetition", "fineweb"]
# For each rule of the chosen filters, its threshold, or None where it is switched off.
Thresholds = dict[str, float | None]


class Rule(NamedTuple):
    """A document goes when its measure is under the `threshold` of a `min-` rule, or over that of a `max-` rule."""

    name: str
    threshold: float

    @property
    def is_floor(self) -> bool:
        return ":min-" in self.name


# A document's reason is the first of these that it fails. The kernels give their measures in this order.
RULES = (
    Rule("gopher:min-words", 50),
    Rule("gopher:max-words", 100_000),
    Rule("gopher:min-word-length", 3),
    Rule("gopher:max-word-length", 10),
    Rule("gopher:max-hashes", 0.1),
    Rule("gopher:max-ellipses", 0.1),
    Rule("gopher:max-bullet-lines", 0.9),
    Rule("gopher:max-ellipsis-lines", 0.3),
    Rule("gopher:min-letter-words", 0.8),
    Rule("gopher:min-stop-words", 2),
    Rule("repetition:max-paragraphs", 0.3),
    Rule("repetition:max-paragraph-characters", 0.2),
    Rule("repetition:max-lines", 0.3),
    Rule("repetition:max-line-characters", 0.2),
    Rule("repetition:max-top-2-gram", 0.2),
    Rule("repetition:max-top-3-gram", 0.18),
    Rule("repetition:max-top-4-gram", 0.16),
    Rule("repetition:max-5-grams", 0.15),
    Rule("repetition:max-6-grams", 0.14),
    Rule("repetition:max-7-grams", 0.13),
    Rule("repetition:max-8-grams", 0.12),
    Rule("repetition:max-9-grams", 0.11),
    Rule("repetition:max-10-grams", 0.1),
    Rule("fineweb:min-sentence-lines", 0.12),
    Rule("fineweb:max-short-lines", 0.67),
    Rule("fineweb:max-repeated-characters", 0.01),
    Rule("fineweb:max-line-breaks", 0.3),
)
SHORT_LINE = Rule("fineweb:short-line-length", 30)  # No rule of its own: it says which lines are short.

# In the order in which a record meets them.
REASONS = (
    *("where", "map", "sample", "length"),
    *(rule.name for rule in RULES),
    *("contaminated", "exact-duplicate", "near-duplicate"),
)


def thresholds_of(filters: Sequence[str], options: Iterable[str]) -> Thresholds:
    """Give the thresholds of some filters, with `options` of the form NAME=VALUE in place of the usual ones."""
    chosen = [rule for rule in (*RULES, SHORT_LINE) if rule.name.partition(":")[0] in filters]
    thresholds: Thresholds = {rule.name: float(rule.threshold) for rule in chosen}
    for option in options:
        key, _, value = option.partition("=")
        name = _rule_named(key, option)
        if name not in thresholds:
            raise SettingsError(f"--filter-option {option} is for a filter that is off. Add --filter {_filter(name)}.")
        thresholds[name] = _threshold(value.strip(), name)
    return thresholds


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
    return kind in (reason, _filter(reason))


def _filter(name: str) -> str:
    return name.partition(":")[0]


def _rule_named(key: str, option: str) -> str:
    """Find a rule by its name, with or without its filter's."""
    spelled = key.strip().lower().replace("_", "-").replace(".", ":")
    names = [rule.name for rule in (*RULES, SHORT_LINE)]
    for name in names:
        if spelled in (name, name.partition(":")[2]):
            return name
    raise SettingsError(f"--filter-option cannot be {option!r}. Write NAME=VALUE, with one of: {', '.join(names)}.")


def _threshold(value: str, name: str) -> float | None:
    if value.lower() == "off" and name != SHORT_LINE.name:
        return None
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise SettingsError(
            f"--filter-option {name} cannot be {value!r}. Give a number of 0 or more, or off for a rule."
        )
    return number
