"""The results of the `tokenmill` command as text."""

import json
import re
import shlex
from typing import Any

from formats.console import terminal
from formats.console.terminal import table
from formats.storage import urls
from formats.text import one_line, visible
from schemas.manifest import TokenizerInfo
from schemas.results import (
    CheckResult,
    DatasetSummary,
    Distribution,
    Drop,
    FindResult,
    GcResult,
    InspectResult,
    PackResult,
    PageExample,
    RecordPlace,
    ShowResult,
    WhyResult,
    funnel_of,
)
from schemas.units import format_duration, format_size, plural, some

TableRows = list[tuple[str, str]]


def packed(result: PackResult, seconds: float) -> str:
    tasks = result.tasks
    rate = "" if tasks.reused or not result.input_bytes else f", {result.input_bytes / seconds / 1e6:,.1f} MB/s"
    rows = _overview(result)
    rows.append(("tasks", f"{tasks.run:,} run, {tasks.reused:,} reused, in {format_duration(seconds)}{rate}"))
    if result.signatures:
        signed = plural(result.signatures.run, "shard")
        rows.append(("signatures", f"computed for {signed}, reused for {result.signatures.reused:,}"))
    if repeated := result.repeated_lines:
        rows.append(("repeated lines", f"{repeated.removed:,} removed" + ". The commonest:" * bool(repeated.commonest)))
        rows += [("", f"{entry.documents:>9,}  {one_line(entry.line[:70])}") for entry in repeated.commonest[:10]]
    if result.passed_over:
        from pipelines.read.folders import how_to_read  # It brings numpy, which `--help` must not wait for.

        names = result.passed_over_files
        rows.append(("passed over", f"{plural(len(names), 'file')}: {some(names)}. {how_to_read(names)}"))
    rows.append(("next", f"runner train {shlex.quote(result.url)} --output RUN"))
    return f"{table(rows)}\n\n{funnel(result)}" if result.dropped_by else table(rows)


def checked(result: CheckResult) -> str:
    projected, example = result.projected, result.example
    rows = [
        ("inputs", f"{plural(result.files, 'file')}, {format_size(result.bytes)}"),
        ("sampled", plural(result.sampled_records, "record")),
        ("fields", ", ".join(result.fields)),
        ("before", example.before),
        ("after", example.after),
    ]
    if example.document is not None:
        rows.append(("document", example.document))
    rows += [
        ("unknown tokens", f"{result.unknown_rate:.3%}"),
        ("text lost", f"{result.lost_share:.3%}"),
        ("ASCII it cannot keep", result.dropped_characters or "none"),
        ("bytes a token", f"{result.bytes_per_token:.2f}"),
        *_projected_drops(result),
        ("projected tokens", f"{projected.tokens:,} in {plural(projected.documents, 'document')}"),
        ("projected storage", format_size(projected.bytes)),
        ("projected time", f"{format_duration(projected.seconds)} on {plural(projected.cores, 'core')}"),
    ]
    parts = [*map(_page, result.pages), table(rows)]
    return "\n\n".join([*parts, *(visible(f"warning: {warning}") for warning in result.warnings)])


def _page(page: PageExample) -> str:
    fate = f"dropped: {page.reason}" if page.reason else "kept"
    return table([("page", page.url or page.place), ("before", page.before), ("after", page.after), ("fate", fate)])


def inspected(result: InspectResult) -> str:
    splits = [
        (name, f"{split.documents:,}", f"{split.tokens:,}", f"{split.shards:,}")
        for name, split in result.splits.items()
    ]
    sections = {
        "Dataset": table([*_overview(result), ("kind", result.kind)]),
        **({"Funnel": funnel(result)} if result.dropped_by else {}),
        "Splits": table([("split", "documents", "tokens", "shards"), *splits], right=(1, 2, 3)),
        "Sources": _sources(result),
        "Document lengths, in tokens": _histogram(result.lengths),
        **({"Columns": _columns(result)} if result.distributions else {}),
        "Tokenizer": _tokenizer(result.tokenizer),
    }
    if result.rejects:
        rejects = [(f"{reject.file}, line {reject.line}", reject.reason) for reject in result.first_rejects]
        sections["First rejects"] = table(rejects)
    return terminal.sections(sections)


def document(result: ShowResult) -> str:
    if result.text is None:
        return " ".join(map(str, result.ids))
    if not result.passages:
        return visible(result.text)
    return f"{terminal.roles_legend()}\n{terminal.roles_text(result.passages)}"


def found(result: FindResult) -> str:
    lines = [
        f"{one_line(match.file)}:{match.line}  {match.split} document {match.document}, token {match.token}"
        for match in result.matches
    ]
    summary = f"Found {plural(result.count, 'time')}."
    if result.count > len(lines):
        summary += f" --limit lists more than {len(lines):,}."
    return "\n".join([*lines, summary])


def queried(names: list[str], rows: list[dict[str, Any]]) -> str:
    numbers = [place for place, name in enumerate(names) if any(type(row[name]) in (int, float) for row in rows)]
    return table([names, *([_value(value) for value in row.values()] for row in rows)], right=numbers)


def safe_json(lines: str) -> str:
    """Escape all but ASCII, as the other commands' JSON does, so that no terminal or encoding changes it."""
    return lines if lines.isascii() else re.sub(r"[^\0-~]+", lambda match: json.dumps(match[0])[1:-1], lines)


def garbage(result: GcResult) -> str:
    lines = [f"{format_size(size):>10}  {one_line(url)}" for url, size in result.files.items()]
    lines.append(
        f"{plural(len(result.files), 'file')} to remove, {format_size(sum(result.files.values()))}. Versions: "
        f"{len(result.kept)} kept, {len(result.retired)} retired. Unfinished jobs spared: {result.jobs_spared}."
    )
    return "\n".join(lines)


def _overview(summary: DatasetSummary) -> TableRows:
    records = summary.records
    fates = f"{records.kept:,} kept, {records.empty:,} empty, {records.rejected:,} rejected"
    if records.dropped:
        fates += f", {records.dropped:,} dropped"
    by_split = ", ".join(f"{name} {split.tokens:,}" for name, split in summary.splits.items())
    rows = [
        ("dataset", summary.url),
        ("id", summary.id),
        ("records", f"{records.read:,} read: {fates}"),
        ("tokens", f"{summary.tokens:,} ({by_split})"),
        ("shards", f"{summary.shards:,}, {format_size(summary.bytes)}"),
    ]
    for number, (name, mixed) in enumerate(summary.mixture.items()):
        repeats = "repeated for " * (mixed.epochs > 1) + f"{mixed.epochs:,.2f} epochs"
        rows.append(("" if number else "mixed", f"{name}: {mixed.share:.2%}, {mixed.tokens:,} tokens, {repeats}"))
    if summary.columns:
        rows.append(("columns", some(list(summary.columns), 8)))
    if summary.unknown_tokens:
        share = summary.unknown_tokens / summary.tokens
        rows.append(("unknown", f"{plural(summary.unknown_tokens, 'token')} ({share:.3%})"))
    if summary.repaired_records:
        rows.append(("repaired", f"{plural(summary.repaired_records, 'record')} with U+FFFD for a lone surrogate"))
    if dropped := [f"{kind} in {found.records:,}" for kind, found in summary.findings.items() if kind != "spelled"]:
        rows.append(("left out", f"by the chat template, in records: {', '.join(dropped)}"))
    if summary.rejects:
        rows.append(("rejects", f"one JSON line each in {urls.join(summary.url, summary.rejects)}"))
    return rows


def _projected_drops(result: CheckResult) -> TableRows:
    records = result.projected.documents + sum(result.dropped_by.values())
    rows, left = [], records
    for reason, count in result.dropped_by.items():
        left -= count
        rows.append((f"drops by {reason}", f"{count / records:.1%}, about {plural(count, 'record')}, leaving {left:,}"))
    return rows


def _sources(result: InspectResult) -> str:
    entries = [(source.name, source.documents, source.tokens) for source in result.sources]
    if result.other_sources:
        other_documents = result.documents - sum(source.documents for source in result.sources)
        other_tokens = result.tokens - sum(source.tokens for source in result.sources)
        entries.append((f"{result.other_sources:,} more", other_documents, other_tokens))
    rows = [(name, f"{count:,}", f"{tokens:,}", f"{tokens / result.tokens:.1%}") for name, count, tokens in entries]
    return table([("source", "documents", "tokens", "share"), *rows], right=(1, 2, 3))


def _columns(result: InspectResult) -> str:
    rows = [("column", "type", "null", "least, quartiles and greatest, or the commonest values")]
    for name, found in result.distributions.items():
        rows.append(
            (
                name,
                result.columns.get(name, "").partition("<")[0],
                f"{found.nulls / found.documents:.1%}",
                _values(found),
            )
        )
    sampled = min(found.documents for found in result.distributions.values())
    return table(rows) + f"\n  These are of {sampled:,} sampled documents. `query` reads all." * (
        sampled < result.documents
    )


def _values(found: Distribution) -> str:
    if found.distinct is None:
        return "  ".join(map(_value, found.quantiles))
    repeated = [f"{value[:40]} {count / found.documents:.1%}" for value, count in found.commonest.items() if count > 1]
    return ", ".join([*repeated, f"{found.distinct:,} distinct"])


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.1f}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _histogram(counts: list[int]) -> str:
    first = next((power for power, count in enumerate(counts) if count), 0)
    most = max([1, *counts])
    rows = [
        (f"{2**power:,} to {2 ** (power + 1) - 1:,}", f"{count:,}", "#" * -(-40 * count // most))
        for power, count in enumerate(counts[first:], first)
    ]
    return table(rows, right=(0, 1))


def _tokenizer(info: TokenizerInfo) -> str:
    rows = [
        ("files", ", ".join(info.files) or "none: only its size and EOS are known"),
        ("vocabulary", f"{info.vocab_size:,} tokens, {info.token_width} bytes each"),
        ("ids", f"BOS {info.bos_id}, EOS {info.eos_id}, unknown {info.unk_id}".replace("None", "none")),
    ]
    if info.added_tokens:
        rows.append(("added", " ".join(info.added_tokens)))
    if info.lowercase:
        rows.append(("lowercase", "yes"))
    return table([*rows, ("fingerprint", info.fingerprint)])


_BAR_WIDTH = 30


def funnel(summary: DatasetSummary) -> str:
    """Draw how the records dwindle, reason by reason."""
    read, kept = summary.records.read, summary.records.kept

    def row(name: str, documents: str, share: int, tokens: str, left: int) -> tuple[str, ...]:
        return name, documents, f"{share / read:.1%}", tokens, f"{left:,}", "#" * -(-_BAR_WIDTH * left // read)

    all_tokens = summary.tokens + sum(summary.dropped_tokens.values())
    rows = [("", "documents", "share", "tokens", "left", ""), row("read", f"{read:,}", read, f"{all_tokens:,}", read)]
    for reason, count, tokens, left in funnel_of(summary):
        rows.append(row(reason, f"-{count:,}", count, "" if tokens is None else f"-{tokens:,}", left))
    rows.append(row("kept", f"{kept:,}", kept, f"{summary.tokens:,}", kept))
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
    rows += [(name, value) for name, value in (("url", result.url), ("language", result.language)) if value]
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
    if result.others:
        rows.append(("same URL", ", ".join(map(_place, result.others))))
    return table(rows)


def _verdict(result: WhyResult) -> str:
    if result.fate == "kept":
        place = f"kept, as {result.split} document {result.document}"
        if result.source is None:
            return place
        return f"{place}, from {result.source}. The mixture has it {plural(result.copies or 1, 'time')}"
    if result.fate == "unused":
        return "unused: the mixture did not take it. Ask the dataset that was mixed whether it has it"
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
