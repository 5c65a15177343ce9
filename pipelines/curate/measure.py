"""`--measure`: the measures of the quality rules as columns. `--filter` takes its own with the same functions."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from pipelines.curate.curator import Context, Curator, Plan
from pipelines.curate.sample import ANNOTATION_SEED
from pipelines.curate.thresholds import column_names, thresholds_of
from schemas.errors import SettingsError, require_extra
from schemas.rules import RULES, SHORT_LINE, Thresholds
from schemas.settings import Config, about

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from formats.documents import Int64
    from pipelines.curate.batch import Batch

AS_ENGLISH = ("en", "und", None)  # The English rules also judge what is in no language.
_STOP_WORDS = [rule.name for rule in RULES].index("gopher:min-stop-words")
_FILTERS = ("gopher", "repetition", "fineweb")
_COUNTS = ("gopher_words", "gopher_stop_words")
_ENGLISH_WORDS = re.compile(r"\b(?:the|and|of|to|that|with|is|are|for|it|you|was|from|or|not|this|be|by)\b")
_NO_LETTERS = re.compile(r"[\W\d_]+")
_LOOKED_AT, _LOOKED_AT_BYTES = 32, 800  # Of each batch's documents, for whether they are English.


class Measure(Curator):
    class Flags(Config, frozen=True, kw_only=True):
        measures: Annotated[
            tuple[Literal["gopher", "repetition", "fineweb", "language"], ...],
            about(
                "Store a filter's measures or the language as columns, and drop nothing. Repeatable.", flag="--measure"
            ),
        ] = ()

    commands = ("pack", "annotate")

    @classmethod
    def stored_in(cls, dataset: "Snapshot | None") -> Flags | None:
        """Give the flags that take a dataset's stored measures of its text again."""
        stored = {*dataset.manifest.column_names("measure", "annotation")} if dataset else set()
        found = [name for name in _FILTERS if stored.intersection(column_names(thresholds_of([name], ())).values())]
        return msgspec.convert({"measures": found}, cls.Flags) if found else None

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        usual = thresholds_of(flags.measures, ())
        unlimited = {name: value if name == SHORT_LINE.name else None for name, value in usual.items()}
        names = tuple(dict.fromkeys(column_names(unlimited).values()))
        options = {"thresholds": unlimited, "names": names, "has_language": context.has_language}
        plan = Plan({}, options, reads_text=bool(names), reads_columns=context.has_language)
        if names and needs_raw_text(context, "--measure"):
            plan = plan._replace(works_on="texts", reads_columns=False)
        if context.share is None:
            return plan._replace(measures=names, origin="measure")
        missing = [name for name in names if name not in context.measured]  # A sample must not replace the whole.
        return plan._replace(options=options | {"names": missing, "share": context.share})

    def apply(self, batch: "Batch") -> None:
        import numpy as np

        if not self.settings["names"]:
            return
        left, thresholds = batch.left, self.settings["thresholds"]
        if share := self.settings.get("share"):
            left = left[batch.in_sample(share, ANNOTATION_SEED)[left]]
        if self.settings["has_language"]:
            codes = np.array(["" if code in AS_ENGLISH else code for code in batch.column("language").to_pylist()])[
                left
            ]
        else:
            codes = np.full(len(left), "")
            count_not_english(batch, "--measure", True)
        measures = np.full((len(batch.lengths), len(RULES)), np.nan)
        for code in np.unique(codes).tolist():
            documents = left[codes == code]
            measures[documents] = measure_texts(batch, documents, thresholds, () if code else None, code)
        measures[left[codes != ""], _STOP_WORDS] = np.nan
        store_measures(batch, measures, column_names(thresholds), self.settings["names"])

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        return not_english_warnings("--measure", counts)


def measure_texts(
    batch: "Batch", documents: "Int64", thresholds: Thresholds, stop_words: Sequence[str] | None, language: str
) -> Any:
    """Give a row for each of some documents. Once a text fails a rule, later measures may be NaN."""
    from pipelines.curate.quality.rules import QualityFilters

    return QualityFilters(thresholds, stop_words, language).judge(batch.utf8.chosen(documents))[1]


def store_measures(batch: "Batch", measures: Any, names: Mapping[int, str], stored: Collection[str]) -> None:
    import numpy as np
    import pyarrow as pa

    for name, number in {name: number for number, name in names.items() if name in stored}.items():
        column = pa.array(measures[:, number], mask=np.isnan(measures[:, number]))
        batch.add_column(name, column.cast(pa.int64()) if name in _COUNTS else column)


def count_not_english(batch: "Batch", flag: str, reads_text: bool) -> None:
    """Estimate how many documents are not English prose, by their words and letters. It needs no language model.

    Code and lists also lack the commonest English words, so only letters beyond ASCII show another language. A job
    on stored measures looks at the text only where most documents lack stop words.
    """
    import random

    import numpy as np

    left = batch.left.tolist()
    batch.counts[f"{flag} judged"] += len(left)
    if not reads_text:
        if not batch.has_column("gopher_stop_words"):
            return
        lacks_them = np.asarray(batch.column("gopher_stop_words"), float)[left] < 2
        if 2 * lacks_them.sum() <= len(left):
            batch.counts[f"{flag} not English"] += int((lacks_them & (batch.lengths[left] > 200)).sum())
            return
        require_extra("curate", "Curation", "numba")
    chosen = np.array(random.Random(0).sample(left, min(len(left), _LOOKED_AT)), np.int64)
    data, starts, stops = batch.utf8.chosen(chosen) if reads_text else batch.utf8_of(chosen)
    found = Counter[str]()
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        start += max(stop - start - _LOOKED_AT_BYTES, 0) // 2
        text = str(data.data[start : min(stop, start + _LOOKED_AT_BYTES)], "utf-8", "ignore")
        letters = _NO_LETTERS.sub("", text)
        if len(letters) < 60:
            continue
        lacks_words = 200 * len(_ENGLISH_WORDS.findall(text.lower())) < len(letters)
        beyond_ascii = len(letters) - len(letters.encode("ascii", "ignore"))
        is_other = 10 * beyond_ascii > len(letters) or (lacks_words and beyond_ascii > 0)
        found["not English"] += lacks_words or is_other
        found["another language"] += is_other
    batch.counts.update({f"{flag} {kind}": count * len(left) // len(chosen) for kind, count in found.items()})


def not_english_warnings(flag: str, counts: Counter[str]) -> list[str]:
    share = counts[f"{flag} not English"] / max(counts[f"{flag} judged"], 1)
    if share < 0.02:
        return []
    return [
        f"About {share:.0%} of the documents do not look like English prose, yet {flag} has used its English "
        "thresholds and stop words on them. For other languages, add --language, --filter-config or, in `pack`, "
        "--measure language. For code, use --filter code."
    ]


def refuse_other_languages(thresholds: Thresholds, counts: Counter[str]) -> None:
    """In a mixture, English stop words may be meant to choose the English. Here they could only drop the corpus."""
    share = counts["--filter another language"] / max(counts["--filter judged"], 1)
    if share > 0.75 and thresholds.get("gopher:min-stop-words"):
        raise SettingsError(
            f"About {share:.0%} of the documents do not look like English prose, and --filter gopher would drop them "
            "for lack of English stop words. To judge each by the rules for its language, add --language, "
            "--filter-config or, in `pack`, --measure language. To keep only the English, add --language en."
        )


def needs_raw_text(context: Context, flag: str) -> bool:
    """Tell whether the rules must read texts before they are tokenized, since the tokens have no line breaks."""
    from formats.tokenizer.spelling import spelling_of

    tokenizer = context.tokenizer
    if not tokenizer.files or b"\n" in spelling_of(tokenizer).of(tokenizer.encode("a\nb")):
        return False
    if context.command != "pack":
        raise SettingsError(
            f"This dataset's tokenizer does not keep line breaks, so {flag} would see each document as one line. "
            f"Give {flag} to `tokenmill pack`, which has the raw text."
        )
    return True
