"""The filters' thresholds as `--filter-option` changes them, and the names of the columns that hold their measures."""

import math
import re
from collections.abc import Iterable, Sequence

from schemas.errors import SettingsError
from schemas.rules import C4_EDITS, DROPPING_RULES, RULES, SHORT_LINE, Thresholds

_SETTINGS = (*DROPPING_RULES, SHORT_LINE, *C4_EDITS)


def thresholds_of(filters: Sequence[str], options: Sequence[str]) -> Thresholds:
    """Give the thresholds of some filters, with `options` of the form NAME=VALUE in place of the usual ones."""
    usual: Thresholds = {rule.name: float(rule.threshold) for rule in _SETTINGS}
    return of_filters(usual, filters) | changed_thresholds(filters, options)


def of_filters(thresholds: Thresholds, filters: Sequence[str]) -> Thresholds:
    return {name: value for name, value in thresholds.items() if name.partition(":")[0] in filters}


def changed_thresholds(filters: Sequence[str], options: Iterable[str]) -> Thresholds:
    changed: Thresholds = {}
    for option in options:
        key, _, value = option.partition("=")
        name = _rule_named(key, option)
        if (its_filter := name.partition(":")[0]) not in filters:
            raise SettingsError(f"--filter-option {option} is for a filter that is off. Add --filter {its_filter}.")
        changed[name] = _threshold(value.strip(), name)
    return changed


def column_name(rule: str) -> str:
    """Name a rule's measure: `gopher:min-words` has `gopher_words`."""
    return re.sub(":(min|max)-|-", "_", rule)


def column_names(thresholds: Thresholds) -> dict[int, str]:
    """Name the measure of each rule of some filters, by the rule's number among `RULES`."""
    names = {number: column_name(rule.name) for number, rule in enumerate(RULES) if rule.name in thresholds}
    length = thresholds.get(SHORT_LINE.name, SHORT_LINE.threshold)
    own_length = (
        {} if length == SHORT_LINE.threshold else {"fineweb_short_lines": f"fineweb_short_lines_{int(length or 0)}"}
    )
    return {number: own_length.get(name, name) for number, name in names.items()}


def _rule_named(key: str, option: str) -> str:
    """Find a rule by its name, with or without its filter's."""
    spelled = key.strip().lower().replace("_", "-").replace(".", ":")
    names = [rule.name for rule in _SETTINGS]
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
