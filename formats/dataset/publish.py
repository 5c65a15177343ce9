"""`export --to tokenmill`: a copy of one version that is safe to publish, with a card that describes it.

It has no other version, no job's state, no signatures, and of each drop only its place, its reason and its numbers.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from formats import storage
from formats.dataset.columns import ColumnReader, with_provenance, write_columns, write_groups
from formats.dataset.drops import DropWriter, encode_drop_table, read_drops
from formats.dataset.layout import OWN_FILE, Layout, shard_path
from formats.dataset.manifest import check_not_a_version, with_id, write_manifest
from formats.dataset.open import Snapshot
from formats.hashes import check_file
from formats.storage import urls
from formats.text import one_line
from schemas.errors import SettingsError
from schemas.manifest import ColumnFiles, DropList, Manifest, StoredDrop
from schemas.reporter import Progress, Reporter

_CARD, _CARD_MARK = "README.md", "<!-- Written by `tokenmill export --to tokenmill`. -->"
_LISTED_SOURCES = 100
_WITHHELD = "..."
# SQL's texts and comments. A quoted name is matched so that a quote within it starts no text.
_SQL_TEXT = re.compile(
    r"""("[^"]*")|\b[eE]'(?:\\.|[^'\\])*'|(?:'[^']*')+|(\$\w*\$).*?\2|--[^\n]*|/\*.*?\*/""", re.DOTALL
)


def publish(snapshot: Snapshot, output: str, overwrite: bool, reporter: Reporter) -> list[str]:
    """Write the copy, and return its manifest and its card. Its id differs only where text is left out."""
    check_not_a_version(output)
    source, layout, manifest = snapshot.layout, Layout(urls.normalize(output)), snapshot.manifest
    _clear(layout, source, overwrite)
    progress = Progress(reporter, "Exporting", sum(split.bytes for split in manifest.splits.values()))
    storage.write(layout.url(_CARD), _CARD_MARK.encode())  # So that an export that is cut short can be replaced.
    tables = [manifest.sources, manifest.provenance.locations, *(split.table for split in manifest.splits.values())]
    for folder, name in [*(("tables", name) for name in tables), ("rejects", manifest.rejects)]:
        if name:
            check_file(source.url(f"{folder}/{name}"), name)
            source.copy_to(layout, f"{folder}/{name}")
    for path, data in snapshot.tokenizer.stored_files().items():
        storage.write(layout.url(path), data)
    columns: list[ColumnFiles] = []
    for split in sorted(manifest.splits):
        table = snapshot.shards(split)
        for index, files in enumerate(snapshot.column_files[split]):
            snapshot.open_shard(table, index).verify(manifest.tokenizer.vocab_size, progress.advance)
            source.copy_to(layout, shard_path(table.name(index)))
            columns.append(write_columns(layout, ColumnReader(source, files, table.documents.item(index)).stored()))
    lists = [_without_text(source, layout, listed) for listed in snapshot.drop_lists]
    if manifest.drops is not UNSET:
        drops = msgspec.structs.replace(manifest.drops, table=layout.put_table(encode_drop_table(lists)))
        manifest = msgspec.structs.replace(manifest, drops=drops)
    manifest = msgspec.structs.replace(manifest, settings=_without_named_text(manifest.settings))
    manifest = with_provenance(
        with_id(manifest), sequence=1, columns=write_groups(layout, [*columns, *[()] * len(lists)])
    )
    storage.write(layout.url(_CARD), _card(Snapshot(layout, manifest)).encode())
    write_manifest(layout, manifest)
    return [layout.manifest(), layout.url(_CARD)]


def _clear(layout: Layout, source: Layout, overwrite: bool) -> None:
    """Remove an earlier copy. A folder with anything else of a dataset's may be someone's only one, and is refused."""
    prefix = layout.url("")
    found = [
        file.url
        for file in storage.walk(layout.root)
        if re.fullmatch(rf"{OWN_FILE}|manifest\.json", file.url[len(prefix) :])
    ]
    card = storage.read(layout.url(_CARD)) if storage.stat(layout.url(_CARD)) else None
    if not found and card is None:
        return
    if _CARD_MARK.encode() not in (card or b"") or urls.is_same(layout.root, source.root):
        raise SettingsError(f"{layout.root} has a dataset or a {_CARD} that is no earlier copy. Give another --output.")
    if not overwrite:
        raise SettingsError(
            f"{layout.root} has an earlier copy. Give another --output, or replace it with --overwrite."
        )
    for url in sorted(found, key=lambda url: not url.endswith(".json")):  # The manifests first.
        storage.delete(url)


def _without_text(source: Layout, layout: Layout, listed: DropList) -> DropList:
    def without_text(drop: StoredDrop) -> StoredDrop:
        item = drop.item and msgspec.structs.replace(drop.item, text=None)
        return msgspec.structs.replace(drop, opening=[], item=item)

    with DropWriter(layout) as writer:
        writer.add([without_text(drop) for _, drop in read_drops(source, listed)])
        return msgspec.structs.replace(listed, hash=writer.finish())


def _without_named_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Withhold the texts by which conditions name what goes, as in `author != "A. Name"`."""

    def withheld(condition: dict[str, Any]) -> dict[str, Any]:
        values = condition["value"] if isinstance(condition["value"], list) else [condition["value"]]
        names_text = condition["operator"].startswith(("!", "not")) and any(isinstance(value, str) for value in values)
        return condition | {"value": _WITHHELD} if names_text else condition

    public = dict(settings)
    if "where" in settings:
        public["where"] = list(map(withheld, settings["where"]))
    if "select" in settings:
        public["select"] = [
            _SQL_TEXT.sub(lambda match: match[1] or f"'{_WITHHELD}'", sql) for sql in settings["select"]
        ]
    if "curation" in settings:
        public["curation"] = list(map(_without_named_text, settings["curation"]))
    return public


def _card(snapshot: Snapshot) -> str:
    manifest, sources = snapshot.manifest, snapshot.sources
    tokens = sum(split.tokens for split in manifest.splits.values())
    splits = [(_code(name), split.documents, split.tokens) for name, split in manifest.splits.items()]
    largest = (-sources.tokens).argsort(kind="stable")[:_LISTED_SOURCES].tolist()
    by_source = [(_code(sources.name[row]), sources.documents.item(row), sources.tokens.item(row)) for row in largest]
    hub = [f"{_code(name)} was read at commit {commit}." for name, commit in manifest.provenance.commits.items()]
    types = [(_code(name), _code(found)) for name, found in manifest.column_types.items()]
    settings = json.dumps(manifest.settings, indent=2, ensure_ascii=False)
    tokenizer = manifest.tokenizer
    parts = [
        f"---\ntags: [tokenmill]\nviewer: false\n---\n{_CARD_MARK}",
        f"# Dataset {manifest.id}",
        f"{manifest.records.kept:,} documents ({manifest.kind}) in {tokens:,} tokens, in Tokenmill's format. "
        "`tokenmill verify URL` checks them, and `tokenmill.open_dataset(URL)` reads them.",
        _table(("Split", "Documents", "Tokens"), splits),
        f"The tokenizer is in `tokenizers/`. It has {tokenizer.vocab_size:,} tokens, and the "
        f"fingerprint {tokenizer.fingerprint}.",
        "## Sources",
        _table(("Source", "Documents", "Tokens"), by_source),
        *([f"These are the largest of {len(sources.name):,}."] if len(sources.name) > len(largest) else []),
        *hub,
        "## Funnel",
        _table(("Step", "Records", "Tokens"), _funnel(manifest, tokens)),
        *(["## Columns", _table(("Column", "Type"), types)] if types else []),
        "## Settings",
        "\n".join(f"    {line}" for line in settings.splitlines()),
    ]
    return "\n\n".join(parts) + "\n"


def _funnel(manifest: Manifest, tokens: int) -> list[tuple[str, int, int | str]]:
    records = manifest.records
    losses = {"empty": records.empty, "rejected": records.rejected, **records.dropped_by}
    rows = [
        (_code(reason), -count, -manifest.dropped_tokens.get(reason, 0) or "")
        for reason, count in losses.items()
        if count
    ]
    return [("read", records.read, ""), *rows, ("kept", records.kept, tokens)]


def _table(header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(text: str) -> str:
    """Put a user's text into a table's cell as a code span, in which no markup has an effect."""
    shown = one_line(text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"`{shown}`" if fence == "`" else f"{fence} {shown} {fence}"
