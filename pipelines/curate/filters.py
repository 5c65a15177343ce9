"""`--filter`: drop the documents that fail quality rules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError
from schemas.rules import RULES, SHORT_LINE, FilterName, Thresholds
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch


class Filters(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        filters: Annotated[
            tuple[FilterName, ...],
            about("Drop what fails these rules for English web pages. Repeatable.", flag="--filter"),
        ] = ()
        filter_options: Annotated[
            tuple[str, ...],
            about("A rule's threshold, as in gopher:min-words=20, or NAME=off. Repeatable.", flag="--filter-option"),
        ] = ()

        def __post_init__(self) -> None:
            thresholds_of(self.filters, self.filter_options)

    reasons = tuple(rule.name for rule in RULES)

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        from pipelines.curate.quality.rules import QualityFilters

        self._filters = QualityFilters(settings["thresholds"])

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        _warn_of_lost_lines(context)
        return Plan({"thresholds": thresholds_of(flags.filters, flags.filter_options)})

    def apply(self, batch: "Batch") -> None:
        left = batch.left
        failed, measures = self._filters.judge(batch.reading.texts.chosen(left))
        for number in sorted(set(failed[failed >= 0].tolist())):
            batch.drop(left[failed == number], RULES[number].name, measures[failed == number, number])


def _warn_of_lost_lines(context: Context) -> None:
    from formats.tokenizer.spelling import spelling_of

    tokenizer = context.tokenizer
    if tokenizer.files and b"\n" not in spelling_of(tokenizer).of(tokenizer.encode("a\nb")):
        context.warn(
            "This tokenizer does not keep line breaks, and the filters read the tokens, so they see each document as "
            "one line. Their rules on lines and paragraphs will not do what they should."
        )


def thresholds_of(filters: Sequence[str], options: Iterable[str]) -> Thresholds:
    """Give the thresholds of some filters, with `options` of the form NAME=VALUE in place of the usual ones."""
    chosen = [rule for rule in (*RULES, SHORT_LINE) if rule.name.partition(":")[0] in filters]
    thresholds: Thresholds = {rule.name: float(rule.threshold) for rule in chosen}
    for option in options:
        key, _, value = option.partition("=")
        name = _rule_named(key, option)
        if name not in thresholds:
            its_filter = name.partition(":")[0]
            raise SettingsError(f"--filter-option {option} is for a filter that is off. Add --filter {its_filter}.")
        thresholds[name] = _threshold(value.strip(), name)
    return thresholds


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
