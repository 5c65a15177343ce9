"""Write a dataset in another tool's format: each split streams into files of its name, which appear whole."""

import re
from collections.abc import Iterator

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.manifest import check_not_a_version
from formats.documents import Documents
from formats.peers import datatrove, llmc, megatron, modalities, parquet
from formats.peers.arrays import Export
from formats.storage import urls
from schemas.errors import SettingsError
from schemas.manifest import Kind
from schemas.reporter import Progress, Reporter

_FORMATS = {"megatron": megatron, "modalities": modalities, "datatrove": datatrove, "llmc": llmc, "parquet": parquet}
# For the formats whose files' names are common elsewhere.
_IS_FOREIGN = {"megatron": megatron.is_foreign, "parquet": parquet.is_foreign}


def export(
    snapshot: Snapshot, target: str, output: str, overwrite: bool, drop_masks: bool, reporter: Reporter
) -> list[str]:
    """Write every split in the format `target`, and return the files."""
    if target not in _FORMATS:
        raise SettingsError(f"--to cannot be {target!r}. Choose one of: {', '.join(_FORMATS)}.")
    check_not_a_version(output)
    manifest, folder = snapshot.manifest, urls.normalize(output)
    masked = not drop_masks and _has_masks(snapshot)
    _check_what_is_lost(target, manifest.kind, masked, reporter)
    total = sum(split.tokens for split in manifest.splits.values()) * manifest.tokenizer.token_width
    progress = Progress(reporter, "Exporting", total)

    def batches(split: str) -> Iterator[Documents]:
        for documents in Dataset(snapshot, split).batches():
            yield documents
            progress.advance(documents.tokens.nbytes)

    splits = [
        Export(urls.join(folder, name), batches(name), manifest.tokenizer, manifest.kind, split.documents, masked)
        for name, split in manifest.splits.items()
    ]
    _clear_earlier_export(target, folder, splits, overwrite)
    return [url for split in splits for url in _FORMATS[target].write(split)]


def _check_what_is_lost(target: str, kind: Kind, masked: bool, reporter: Reporter) -> None:
    holds_masks = target in ("datatrove", "parquet") or (target, kind) == ("megatron", "pairs")
    if masked and not holds_masks:
        raise SettingsError(
            f"The {target} format cannot hold this dataset's loss mask, so every token would take loss. "
            "Export to datatrove or parquet, which keep the mask, or accept that with --drop-masks."
        )
    if masked and target == "datatrove" and kind != "text":
        reporter.warn("datatrove keeps the loss mask, but cannot hold which tokens are the prefix.")
    if target == "llmc":
        reporter.warn("llm.c files cannot hold an index of documents: each now starts with the delimiter token.")


def _clear_earlier_export(target: str, folder: str, splits: list[Export], overwrite: bool) -> None:
    """Remove all of an earlier export in this format, so that no old index, shard or split lies beside the new."""
    stems = ["train", "val", *(urls.base_name(split.stem) for split in splits)]
    names = re.compile(f"({'|'.join(map(re.escape, stems))}){_FORMATS[target].ENDINGS}")
    to_write = {url for split in splits for url in _FORMATS[target].files(split)}
    is_foreign = _IS_FOREIGN.get(target, lambda file: False)
    named_alike = [file for file in storage.files_in(folder) if names.fullmatch(urls.base_name(file.url))]
    earlier = sorted(file.url for file in named_alike if file.url in to_write or not is_foreign(file))
    if earlier and not overwrite:
        raise SettingsError(f"{earlier[0]} exists already. Give another --output, or replace it with --overwrite.")
    for url in earlier:
        storage.delete(url)


def _has_masks(snapshot: Snapshot) -> bool:
    if snapshot.manifest.kind != "text":
        return True
    if snapshot.manifest.settings.get("command") == "pack":
        return False
    tables = map(snapshot.shards, snapshot.manifest.splits)
    return any(snapshot.open_shard(table, index).has_targets for table in tables for index in range(len(table)))
