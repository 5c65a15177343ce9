"""The funnel, the drops and a record's fate as text."""

from formats.console.terminal import table
from formats.text import one_line
from schemas.results import DatasetSummary, Drop, RecordPlace, WhyResult

_BAR_WIDTH = 30


def funnel(summary: DatasetSummary) -> str:
    """Draw how the records dwindle, reason by reason. What went before it was tokenized has no count of tokens."""
    records, dropped_tokens = summary.records, summary.dropped_tokens
    losses = {"empty": records.empty, "rejected": records.rejected, **records.dropped_by}
    left, all_tokens = records.read, summary.tokens + sum(dropped_tokens.values())

    def row(name: str, documents: str, share: int, tokens: str) -> tuple[str, ...]:
        bar = "#" * -(-_BAR_WIDTH * left // records.read)
        return name, documents, f"{share / records.read:.1%}", tokens, f"{left:,}", bar

    rows = [("", "documents", "share", "tokens", "left", ""), row("read", f"{left:,}", left, f"{all_tokens:,}")]
    for reason, count in losses.items():
        if count:
            left -= count
            rows.append(
                row(reason, f"-{count:,}", count, f"-{dropped_tokens[reason]:,}" if reason in dropped_tokens else "")
            )
    rows.append(row("kept", f"{left:,}", left, f"{summary.tokens:,}"))
    return table(rows, right=(1, 2, 3, 4))


def drop_line(drop: Drop) -> str:
    parts = [f"{drop.file}:{drop.line}", drop.reason]
    if drop.twin:
        parts.append(f"of {_twin(drop.twin, drop.against)}")
    if drop.item:
        parts.append(f"by {_place(drop.item)}")
    if drop.measure is not None:
        parts.append(f"({drop.measure:g})")
    return one_line(" ".join(parts))


def fate(result: WhyResult) -> str:
    rows = [("record", f"{result.file}:{result.line}"), ("fate", _verdict(result))]
    if result.tokens:
        rows.append(("tokens", f"{result.tokens:,}"))
    if result.measure is not None:
        rows.append(_measure(result.measure, result))
    if result.text is not None:
        rows.append(("text", result.text))
    if result.twin:
        rows.append(("twin", _twin(result.twin, result.against)))
    if result.item:
        rows.append(("item", _place(result.item)))
    if other_text := result.twin_text or result.item_text:
        rows.append(("its text", other_text))
    return table(rows)


def _verdict(result: WhyResult) -> str:
    if result.fate == "kept":
        return f"kept, as {result.split} document {result.document}"
    if result.fate == "empty":
        return "empty: no record starts in this line, or it has no text"
    return f"{result.fate}: {result.reason}"


def _measure(measure: float, result: WhyResult) -> tuple[str, str]:
    if result.twin:
        return "likeness", f"{measure:.0%} of its signature agrees with its twin's"
    return "measure", f"{measure:g}" + (
        "" if result.threshold is None else f", and the threshold is {result.threshold:g}"
    )


def _twin(twin: RecordPlace, against: str | None) -> str:
    return _place(twin) + (f" in the dataset {against}" if against else "")


def _place(place: RecordPlace) -> str:
    return f"{place.file}:{place.line}"
