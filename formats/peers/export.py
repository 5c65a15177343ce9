"""Write a dataset in another tool's format: each split streams into its own files, which appear whole."""

import re
from collections.abc import Callable, Iterator

from formats import storage, terminal, urls
from formats.dataset import Dataset, Snapshot
from formats.documents import Documents
from formats.peers import datatrove, llmc, megatron, modalities, parquet
from formats.peers.arrays import Export
from schemas.errors import SettingsError

_FORMATS = {module.__name__.rpartition(".")[2]: module for module in (megatron, modalities, datatrove, llmc, parquet)}


def export(
    snapshot: Snapshot, target: str, output: str, overwrite: bool = False, drop_masks: bool = False
) -> list[str]:
    """The files written."""
    manifest, module, folder = snapshot.manifest, _FORMATS[target], urls.normalize(output)
    holds_masks = target in ("datatrove", "parquet") or (target, manifest.kind) == ("megatron", "pairs")
    masked = not drop_masks and _has_masks(snapshot)
    if masked and not holds_masks:
        raise SettingsError(
            f"The {target} format cannot hold this dataset's loss mask, so every token would take loss. "
            "Export to datatrove or parquet, which keep the mask, or accept that with --drop-masks."
        )
    if masked and target == "datatrove" and manifest.kind != "text":
        terminal.warn("datatrove keeps the loss mask, but cannot hold which tokens are the prefix.")
    if target == "llmc":
        terminal.warn("llm.c files cannot hold an index of documents: each now starts with the delimiter token.")

    def batches(split: str, advance: Callable[[int], None]) -> Iterator[Documents]:
        for documents in Dataset(snapshot, split).batches():
            yield documents
            advance(documents.tokens.nbytes)

    total = sum(split.tokens for split in manifest.splits.values()) * manifest.tokenizer.token_width
    with terminal.byte_progress("Exporting", total) as advance:
        exports = [
            Export(
                urls.join(folder, name),
                batches(name, advance),
                manifest.tokenizer,
                manifest.kind,
                split.documents,
                masked,
            )
            for name, split in manifest.splits.items()
        ]
        existing = [url for own in exports for url in module.files(own) if storage.stat(url)]
        if existing and not overwrite:
            raise SettingsError(f"{existing[0]} exists already. Give another --output, or replace it with --overwrite.")
        if existing and target == "llmc":
            numbered = re.compile("|".join(re.escape(own.stem) + r"_\d{6}\.bin" for own in exports))
            existing = [file.url for file in storage.walk(folder) if numbered.fullmatch(file.url)]
        for url in existing:  # First, so that an old index never lies beside new tokens.
            storage.delete(url)
        return [url for own in exports for url in module.write(own)]


def _has_masks(snapshot: Snapshot) -> bool:
    if snapshot.manifest.kind != "text" or snapshot.manifest.settings.get("command") == "pack":
        return snapshot.manifest.kind != "text"
    tables = map(snapshot.shards, snapshot.manifest.splits)
    return any(snapshot.open_shard(table, at).has_targets for table in tables for at in range(len(table)))
