"""Write a dataset in another tool's format, with its splits apart and its tokenizer."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from formats import storage
from formats.dataset import Dataset, Snapshot
from formats.dataset.manifest import check_not_a_version
from formats.documents import Documents
from formats.peers import datatrove, jsonl, llmc, megatron, modalities, parquet
from formats.peers.arrays import Export
from formats.storage import urls
from formats.storage.model_files import ModelFiles
from formats.tokenizer.export import transformers_files
from schemas.errors import SettingsError, require_extra
from schemas.manifest import Kind, Manifest
from schemas.reporter import Progress, Reporter

_FORMATS = {
    "megatron": megatron,
    "modalities": modalities,
    "datatrove": datatrove,
    "llmc": llmc,
    "parquet": parquet,
    "jsonl": jsonl,
}
# Their readers take every file of a folder, so each split has its own. The others' are given a file's name or prefix.
_READ_BY_FOLDER = ("datatrove", "parquet", "jsonl")
# For the formats whose files' names are common elsewhere.
_IS_FOREIGN = {"megatron": megatron.is_foreign, "parquet": parquet.is_foreign, "jsonl": jsonl.is_foreign}
_TOKENIZER_FOLDER, _MAIN_FILE, _CONFIG = "tokenizer", "tokenizer.json", "tokenizer_config.json"
_BATCH_TOKENS = 1 << 22
_FINGERPRINT_KEY = "tokenmill_fingerprint"  # In the tokenizer's config. It shows that an export wrote the folder.


def export(
    snapshot: Snapshot,
    target: str,
    output: str,
    overwrite: bool,
    drop_masks: bool,
    allow_lossy: bool,
    reporter: Reporter,
) -> list[str]:
    """Write every split in the format `target`, and return their files."""
    if target not in _FORMATS:
        raise SettingsError(f"--to cannot be {target!r}. Choose one of: {', '.join(_FORMATS)}, tokenmill.")
    check_not_a_version(output)
    if target in ("parquet", "jsonl"):
        require_extra("pack", f"Writing {target}", "pyarrow")
    manifest, folder = snapshot.manifest, urls.normalize(output)
    masked = not drop_masks and _has_masks(snapshot)
    _check_what_is_lost(target, manifest.kind, masked, reporter)
    if target == "jsonl":
        jsonl.check_lossless(snapshot.tokenizer, manifest, allow_lossy)
    total = sum(split.tokens for split in manifest.splits.values()) * manifest.tokenizer.token_width
    progress = Progress(reporter, "Exporting", total)

    def batches(split: str) -> Iterator[Documents]:
        for documents in Dataset(snapshot, split).batches(_BATCH_TOKENS):
            yield documents
            progress.advance(documents.tokens.nbytes)

    tokenizer_folder = urls.join(folder, _TOKENIZER_FOLDER)
    tokenizer_files = {} if target == "jsonl" else _tokenizer_files(snapshot, reporter)
    splits = [
        Export(
            stem=urls.join(folder, f"{name}/{name}" if target in _READ_BY_FOLDER else name),
            batches=batches(name),
            tokenizer=manifest.tokenizer,
            tokenizer_name=tokenizer_folder if tokenizer_files else f"tokenmill-{manifest.tokenizer.fingerprint}",
            kind=manifest.kind,
            documents=split.documents,
            masked=masked,
            columns=_columns(snapshot, name),
        )
        for name, split in manifest.splits.items()
    ]
    to_write = {url for split in splits for url in _FORMATS[target].files(split)}
    earlier = _earlier_export(target, folder, manifest.splits, to_write)
    if target == "jsonl":
        if foreign := [file.url for file in map(storage.stat, earlier) if file and jsonl.is_foreign(file)]:
            raise SettingsError(f"{foreign[0]} exists, and no export wrote it. Give another --output.")
    else:
        earlier += _earlier_tokenizer(target, folder, manifest)
    if earlier and not overwrite:
        raise SettingsError(f"{earlier[0]} exists already. Give another --output, or replace it with --overwrite.")
    for url in earlier:
        storage.delete(url)
    for name, data in tokenizer_files.items():
        storage.write(urls.join(tokenizer_folder, name), data)
    write = partial(jsonl.write, tokenizer=snapshot.tokenizer) if target == "jsonl" else _FORMATS[target].write
    written = [url for split in splits for url in write(split)]
    if tokenizer_files:
        reporter.note(f"The tokenizer is in {tokenizer_folder}.")
    return written


def _columns(snapshot: Snapshot, split: str) -> Iterator[dict[str, Any]]:
    """Yield the origins and the stored columns of each batch of documents."""
    table, names = snapshot.shards(split), ["file", "line", *snapshot.manifest.column_names()]
    for index, reader in enumerate(snapshot.columns(split)):
        columns = {name: reader[name] for name in names}
        for _, start, stop in snapshot.runs(table, index, _BATCH_TOKENS):
            yield {name: values[start:stop] for name, values in columns.items()}


def _tokenizer_files(snapshot: Snapshot, reporter: Reporter) -> dict[str, bytes]:
    """Make the tokenizer's files, if the dataset has one. The config is first, so a folder is never without it."""
    if not snapshot.manifest.tokenizer.files:
        return {}
    tokenizer = snapshot.tokenizer
    files = transformers_files(tokenizer, reporter.warn)
    config = json.loads(files[_CONFIG]) | {_FINGERPRINT_KEY: tokenizer.info.fingerprint}
    # Templates go in the config. A file of Jinja starts like JSON, and whatever reads the folder may take it for data.
    if tokenizer.tool_template is not None:
        templates = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif tokenizer.chat_template is not None:
        config["chat_template"] = tokenizer.chat_template
    return {_CONFIG: json.dumps(config, indent=2).encode(), _MAIN_FILE: files[_MAIN_FILE]}


def _check_what_is_lost(target: str, kind: Kind, masked: bool, reporter: Reporter) -> None:
    holds_masks = target in ("datatrove", "parquet", "jsonl") or (target, kind) == ("megatron", "pairs")
    if masked and not holds_masks:
        raise SettingsError(
            f"The {target} format cannot hold this dataset's loss mask, so every token would take loss. "
            "Export to datatrove or parquet, which keep the mask, or accept that with --drop-masks."
        )
    if masked and target == "datatrove" and kind != "text":
        reporter.warn("datatrove keeps the loss mask, but cannot hold which tokens are the prefix.")
    if target == "llmc":
        reporter.warn("llm.c files cannot hold an index of documents: each now starts with the delimiter token.")


def _earlier_export(target: str, folder: str, splits: Iterable[str], to_write: Collection[str] = ()) -> list[str]:
    """List all of an earlier export in a format, so that no old index, shard or split stays beside the new.

    Files that belong in a split's folder may also lie beside it, where a loader would train on validation.
    """
    stems = {"train", "val", *splits}
    names = re.compile(f"({'|'.join(map(re.escape, stems))}){_FORMATS[target].ENDINGS}")
    is_foreign = _IS_FOREIGN.get(target, lambda file: False)
    places = [folder, *(urls.join(folder, stem) for stem in stems if target in _READ_BY_FOLDER)]
    files = [file for place in places for file in storage.files_in(place)]
    named_alike = [file for file in files if names.fullmatch(urls.base_name(file.url))]
    return sorted(file.url for file in named_alike if file.url in to_write or not is_foreign(file))


def _earlier_tokenizer(target: str, folder: str, manifest: Manifest) -> list[str]:
    """List the files of another tokenizer that an export left. Refuse to touch one that is still someone's."""
    place = urls.join(folder, _TOKENIZER_FOLDER)
    found = [file.url for file in storage.files_in(place) if not urls.base_name(file.url).startswith(".")]
    config = ModelFiles(place, "tokenizer").json(_CONFIG) if found else {}
    if _FINGERPRINT_KEY not in config:
        if found and manifest.tokenizer.files:
            raise SettingsError(
                f"The tokenizer would go to {place}, which holds files that no export wrote. Give another --output."
            )
        return []
    if config[_FINGERPRINT_KEY] == manifest.tokenizer.fingerprint:
        return []
    for other in _FORMATS:
        if other not in (target, "jsonl") and (files := _earlier_export(other, folder, manifest.splits)):
            raise SettingsError(
                f"{files[0]} needs the tokenizer in {place}, and this is another. Give another --output."
            )
    return [urls.join(place, name) for name in (_MAIN_FILE, _CONFIG)]


def _has_masks(snapshot: Snapshot) -> bool:
    if snapshot.manifest.kind != "text":
        return True
    if snapshot.manifest.settings.get("command") == "pack":
        return False
    tables = map(snapshot.shards, snapshot.manifest.splits)
    return any(snapshot.open_shard(table, index).has_targets for table in tables for index in range(len(table)))
