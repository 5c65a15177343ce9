"""What `tokenmill` prints about a dataset."""

import shlex
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np

from formats import storage, terminal
from formats.dataset import Dataset, Snapshot
from formats.terminal import styled, table
from schemas.errors import DatasetError
from schemas.job import Reject, load
from schemas.units import format_size, plural

_MOST_SOURCES = 20


def facts(snapshot: Snapshot) -> dict[str, Any]:
    """What `inspect --json` prints."""
    manifest = snapshot.manifest
    counted = ("documents", "tokens", "shards", "bytes")
    splits = {name: {key: getattr(split, key) for key in counted} for name, split in manifest.splits.items()}
    return {
        "id": manifest.id,
        "kind": manifest.kind,
        **{key: sum(split[key] for split in splits.values()) for key in counted},
        "vocab_size": manifest.tokenizer.vocab_size,
        "token_width": manifest.tokenizer.token_width,
        "splits": splits,
        "records": msgspec.to_builtins(manifest.records),
        "repaired_records": manifest.repaired_records,
        "unknown_tokens": manifest.unknown_tokens,
        "tokenizer": msgspec.to_builtins(manifest.tokenizer),
        "settings": manifest.settings,
        "rejects": manifest.rejects and f"rejects/{manifest.rejects}",
    }


def overview(snapshot: Snapshot, extra: list[tuple[str, str]]) -> str:
    manifest, totals = snapshot.manifest, facts(snapshot)
    records = manifest.records
    by_split = ", ".join(f"{name} {split.tokens:,}" for name, split in manifest.splits.items())
    rows = [
        ("dataset", snapshot.layout.root),
        ("id", manifest.id),
        (
            "records",
            f"{records.read:,} read: {records.kept:,} kept, {records.empty:,} empty, {records.rejected:,} rejected",
        ),
        ("tokens", f"{totals['tokens']:,} ({by_split})"),
        ("shards", f"{totals['shards']:,}, {format_size(totals['bytes'])}"),
    ]
    if manifest.unknown_tokens:
        rows.append(
            (
                "unknown",
                f"{plural(manifest.unknown_tokens, 'token')} ({manifest.unknown_tokens / totals['tokens']:.3%})",
            )
        )
    if manifest.repaired_records:
        rows.append(("repaired", f"{plural(manifest.repaired_records, 'record')} with U+FFFD for a lone surrogate"))
    if manifest.rejects:
        rows.append(("rejects", f"one JSON line each in {snapshot.layout.rejects(manifest.rejects)}"))
    return table(rows + extra)


def next_command(snapshot: Snapshot) -> str:
    return f"runner train {shlex.quote(snapshot.layout.root)} --output RUN"


def inspection(snapshot: Snapshot) -> str:
    manifest, info = snapshot.manifest, snapshot.manifest.tokenizer
    files = ", ".join(info.files) or "none: only its size and EOS are known"
    tokenizer = [
        ("files", files),
        ("vocabulary", f"{info.vocab_size:,} tokens, {info.token_width} bytes each"),
        ("ids", f"BOS {info.bos_id}, EOS {info.eos_id}, unknown {info.unk_id}".replace("None", "none")),
        *([("added", " ".join(info.added_tokens))] if info.added_tokens else []),
        *([("lowercase", "yes")] if info.lowercase else []),
        ("fingerprint", info.fingerprint),
    ]
    splits = [(name, f"{s.documents:,}", f"{s.tokens:,}", f"{s.shards:,}") for name, s in manifest.splits.items()]
    sections = {
        "Dataset": overview(snapshot, [("kind", manifest.kind)]),
        "Splits": table([("split", "documents", "tokens", "shards"), *splits], right=(1, 2, 3)),
        "Sources": _sources(snapshot),
        "Document lengths, in tokens": _histogram(snapshot),
        "Tokenizer": table(tokenizer),
    }
    if manifest.rejects:
        lines = storage.read(snapshot.layout.rejects(manifest.rejects), 0, 1 << 16).split(b"\n")[:-1][:5]
        try:
            rejects = [load(line, Reject) for line in lines]
        except ValueError:
            raise DatasetError(f"The rejects of {snapshot.layout.root} are damaged. Run `tokenmill verify`.") from None
        sections["First rejects"] = table([(f"{r.file}, line {r.line}", r.reason) for r in rejects])
    return "\n\n".join(f"{styled(title, 'heading')}\n{body}" for title, body in sections.items())


def document(data: Dataset, index: int, as_ids: bool) -> str:
    found = data.document(index)
    if as_ids:
        return " ".join(map(str, found.tokens.tolist()))
    if found.targets is None:
        return terminal.visible(data.decode(found.tokens))
    return f"{terminal.roles_legend()}\n{terminal.roles_text(data.decode, found.tokens, found.targets, found.prefix)}"


def _sources(snapshot: Snapshot) -> str:
    sources = snapshot.sources
    order = np.argsort(-sources.tokens, kind="stable")
    entries = [(sources.name[at], [at]) for at in order[:_MOST_SOURCES]]
    if len(rest := order[_MOST_SOURCES:]):
        entries.append((f"{len(rest):,} more", list(rest)))
    total = sources.tokens.sum()
    rows = [
        (
            name,
            f"{sources.documents[at].sum():,}",
            f"{sources.tokens[at].sum():,}",
            f"{sources.tokens[at].sum() / total:.1%}",
        )
        for name, at in entries
    ]
    return table([("source", "documents", "tokens", "share"), *rows], right=(1, 2, 3))


def _histogram(snapshot: Snapshot) -> str:
    counts = list(map(sum, zip_longest(*(split.lengths for split in snapshot.manifest.splits.values()), fillvalue=0)))
    first, most = next((power for power, count in enumerate(counts) if count), 0), max([1, *counts])
    rows = [
        (f"{2**power:,} to {2 ** (power + 1) - 1:,}", f"{count:,}", "#" * -(-40 * count // most))
        for power, count in enumerate(counts[first:], first)
    ]
    return table(rows, right=(0, 1))
