"""`--filter` and `--measure`: the measures of the quality rules as columns, and the documents that fail a rule."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import SettingsError
from schemas.rules import RULES, SHORT_LINE, FilterName, Thresholds
from schemas.settings import Config, about

if TYPE_CHECKING:
    from pipelines.curate.batch import Batch

_COUNTS = ("gopher_words", "gopher_stop_words")
_ANNOTATION_SEED = 2**32  # None that `--sample` of `curate` reaches, so the two choose apart.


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

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        thresholds = thresholds_of(flags.filters, flags.filter_options)
        missing = sorted(set(_column_names(thresholds).values()) - context.measured)
        if missing:
            _warn_of_lost_lines(context)
        return Plan(
            {"thresholds": thresholds}, {"missing": missing}, reads_text=bool(missing), reads_columns=not missing
        )

    def apply(self, batch: "Batch") -> None:
        import numpy as np

        thresholds, left = self.settings["thresholds"], batch.left
        names = _column_names(thresholds)
        if self.settings["missing"]:
            by_rule = _measure(batch, left, thresholds, self.settings["missing"])
        else:
            by_rule = {number: np.asarray(batch.column(name), float)[left] for number, name in names.items()}
        for number, measures in by_rule.items():
            if (threshold := thresholds[RULES[number].name]) is not None:
                fails = measures < threshold if RULES[number].is_floor else measures > threshold
                if fails.any():
                    batch.drop(left[fails], RULES[number].name, measures[fails])


class Measure(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        measures: Annotated[
            tuple[FilterName, ...],
            about("Store what this filter measures as columns, and drop nothing. Repeatable.", flag="--measure"),
        ] = ()

    commands = ("pack", "annotate")

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        _warn_of_lost_lines(context)
        usual = thresholds_of(flags.measures, ())
        unlimited = {name: value if name == SHORT_LINE.name else None for name, value in usual.items()}
        names = tuple(dict.fromkeys(_column_names(unlimited).values()))
        if context.share is None:
            return Plan({}, {"thresholds": unlimited, "names": names}, measures=names, origin="measure")
        missing = [name for name in names if name not in context.measured]  # A sample must not replace the whole.
        return Plan({}, {"thresholds": unlimited, "names": missing, "share": context.share})

    def apply(self, batch: "Batch") -> None:
        left = batch.left
        if share := self.settings.get("share"):
            left = left[batch.in_sample(share, _ANNOTATION_SEED)[left]]
        _measure(batch, left, self.settings["thresholds"], self.settings["names"])


def _column_names(thresholds: Thresholds) -> dict[int, str]:
    """Name the measure of each rule of some filters, by the rule's number: `gopher:min-words` has `gopher_words`."""
    names = {
        number: re.sub(":(min|max)-|-", "_", rule.name) for number, rule in enumerate(RULES) if rule.name in thresholds
    }
    length = thresholds.get(SHORT_LINE.name, SHORT_LINE.threshold)
    own_length = (
        {} if length == SHORT_LINE.threshold else {"fineweb_short_lines": f"fineweb_short_lines_{int(length or 0)}"}
    )
    return {number: own_length.get(name, name) for number, name in names.items()}


def _measure(batch: "Batch", documents: Any, thresholds: Thresholds, stored: Sequence[str]) -> dict[int, Any]:
    """Measure some documents, and add the `stored` columns. Once a text fails a rule, later measures may be null."""
    import numpy as np
    import pyarrow as pa

    from pipelines.curate.quality.rules import QualityFilters

    _, measures = QualityFilters(thresholds).judge(batch.reading.texts.chosen(documents))
    names = _column_names(thresholds)
    for name, number in {name: number for number, name in names.items() if name in stored}.items():
        values = np.full(len(batch.lengths), np.nan)
        values[documents] = measures[:, number]
        column = pa.array(values, mask=np.isnan(values))
        batch.add_column(name, column.cast(pa.int64()) if name in _COUNTS else column)
    return {number: measures[:, number] for number in names}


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
