"""Read and write manifests, and say what a location holds when it has none."""

import json
import os
import re
import shlex
from collections.abc import Callable
from typing import Any

import msgspec

from formats import storage
from formats.dataset.layout import Layout
from formats.hashes import PACK_AGAIN, REPACK, damaged_file, hash_json, passes_checksum, with_checksum
from formats.sniff import HEAD_SIZE, TOKEN_FILES, Content, sniff
from formats.storage import FileInfo, urls
from schemas.errors import DatasetError, MissingVersionError, NotFoundError, SettingsError, StorageError
from schemas.manifest import Manifest
from schemas.stored import for_version

_MAX_SIZE = 16 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_COPY_PROGRAMS = {"": "cp", "s3": "aws s3 cp", "gs": "gcloud storage cp"}  # By the location's scheme.

# For each version, what makes today's `Manifest` of its JSON.
READERS: dict[int, Callable[[dict[str, Any]], Manifest]] = {1: lambda document: msgspec.convert(document, Manifest)}


class _ManifestDamageError(Exception):
    """What is wrong with a manifest, before the remedy is known."""


def parse_location(location: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split `URL` or `URL#ID` into the root and the version."""
    match = re.fullmatch(r"(.*)#([0-9a-f]{32})", os.fspath(location), re.DOTALL)
    return (urls.normalize(match[1]), match[2]) if match else (urls.normalize(location), None)


def check_not_a_version(output: str) -> None:
    """Refuse to write to `URL#ID`, which names a version and could never be opened as a folder."""
    root, version = parse_location(output)
    if version and storage.stat(Layout(root).manifest()):
        raise SettingsError(f"--output {output} names a version of a dataset. Give a folder, with no #ID.")


def with_id(manifest: Manifest) -> Manifest:
    return msgspec.structs.replace(manifest, id=_id_of(msgspec.to_builtins(manifest)))


def write_manifest(layout: Layout, manifest: Manifest) -> None:
    """Commit a version: write its lasting copy, then the pointer to the current version."""
    data = _encoded(manifest)
    storage.write(layout.manifest(manifest.id), data)
    storage.write(layout.manifest(), data)


def update_manifest(layout: Layout, before: Manifest, after: Manifest) -> None:
    """Give a version other columns, unless someone else has meanwhile. An earlier version stays an earlier one."""
    if with_id(after).id != before.id:  # Writing it would lose keys that this release does not know.
        raise DatasetError(f"A later release wrote {layout.root}, so this one cannot add to it. Upgrade Tokenmill.")
    current = read_manifest(layout)
    is_current = current is not None and current.id == before.id
    found = current if is_current else read_manifest(layout, before.id)
    if found is None or found.provenance.columns not in (before.provenance.columns, after.provenance.columns):
        raise DatasetError(
            f"Another command changed {layout.root} meanwhile, so nothing was added. Run this one again."
        )
    for version in (after.id, None) if is_current else (after.id,):
        storage.write(layout.manifest(version), _encoded(after))


def _encoded(manifest: Manifest) -> bytes:
    document = msgspec.to_builtins(manifest)
    document["provenance"].pop("checksum", None)
    document["provenance"] = with_checksum(document["provenance"])
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def read_manifest(layout: Layout, version: str | None = None) -> Manifest | None:
    """Read the current version, or the lasting copy of one. Where it is damaged, say how to mend it."""
    url = layout.manifest(version)
    try:
        return _read(url, version)
    except _ManifestDamageError as fault:
        raise damaged_file(url, str(fault), _remedy(layout, version)) from None


def latest_copy(layout: Layout) -> Manifest | None:
    """Find the newest version whose lasting copy is whole, for a dataset whose `manifest.json` is not."""
    names = (urls.base_name(file.url) for file in storage.walk(layout.url("manifests")))
    versions = [match[1] for name in names if (match := re.fullmatch(r"([0-9a-f]{32})\.json", name))]
    copies = filter(None, (_read_if_whole(layout, version) for version in versions))
    return max(copies, key=lambda manifest: manifest.provenance.sequence, default=None)


def copy_command(source: str, target: str) -> str:
    """Spell out, for a message, how to put one manifest in the place of another."""
    program = _COPY_PROGRAMS.get(urls.scheme(target))
    return f"run `{program} {shlex.join([source, target])}`" if program else f"copy {source} to {target}"


def _remedy(layout: Layout, version: str | None) -> str:
    whole = _read_if_whole(layout, None) if version else latest_copy(layout)
    if version is None and whole:
        command = copy_command(layout.manifest(whole.id), layout.manifest())
        return f"To restore the newest whole version, {command}. Or {PACK_AGAIN}"
    if version is None:
        return REPACK
    if whole and whole.id == version:
        return f"To restore it, {copy_command(layout.manifest(), layout.manifest(version))}. Or {PACK_AGAIN}"
    return "Restore it from a copy, pack that version's inputs again with --overwrite, or delete it to give it up."


def _read_if_whole(layout: Layout, version: str | None) -> Manifest | None:
    try:
        return _read(layout.manifest(version), version)
    except (_ManifestDamageError, DatasetError):
        return None


def _read(url: str, version: str | None) -> Manifest | None:
    try:
        data = storage.read(url, 0, _MAX_SIZE)
        if data.startswith(_GZIP_MAGIC):  # GCS undoes `Content-Encoding: gzip` only for a whole file.
            data = storage.read(url)
        document = json.loads(data)
        manifest = _reader_for(document, url)(document)
    except NotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise _ManifestDamageError(f"it is not a valid manifest ({error})") from None
    if manifest.id != _id_of(document) or version not in (None, manifest.id):
        raise _ManifestDamageError("its content does not match its id, so it was edited or damaged")
    if manifest.provenance.checksum and not passes_checksum(document["provenance"]):
        raise _ManifestDamageError("its provenance fails its checksum")
    return manifest


def _reader_for(document: Any, url: str) -> Callable[[dict[str, Any]], Manifest]:
    """Choose the reader. A foreign or a later manifest is told from one whose `format` or `version` is damaged."""
    if not isinstance(document, dict) or _is_foreign(document):
        raise DatasetError(f"{url} is not a Tokenmill manifest. Give a folder that `tokenmill pack` wrote.")
    try:
        return for_version(READERS, document.get("version"), f"{url} has format", DatasetError)
    except DatasetError as error:
        known_ids = [_id_of(document | {"version": version}) for version in READERS]
        if "version" in document and document.get("id") not in known_ids:
            raise
        raise _ManifestDamageError(f"it is damaged, unless a later release wrote it ({error})") from None


def _is_foreign(document: dict[str, Any]) -> bool:
    is_damaged = "provenance" in document and document.get("id") != _id_of(document)
    return document.get("format") != "tokenmill" and not is_damaged


def _id_of(document: dict[str, Any]) -> str:
    return hash_json({key: value for key, value in document.items() if key not in ("id", "provenance")})


RESTORE_VERSION = "To get it back, pack the same inputs with the same settings to a new folder, and name that instead."

_MOST_SNIFFED = 50
_VAGUE = (Content.TEXT, Content.BINARY, Content.EMPTY, Content.HTML)


def explain_absence(layout: Layout, version: str | None) -> DatasetError:
    root = layout.root
    if version and storage.stat(layout.manifest()):
        return MissingVersionError(
            f"{root} has no version {version}; `tokenmill gc` may have retired it. Leave out the #ID."
        )
    found = storage.stat(root) or storage.stat(root + ".idx")
    files = [found] if found and not found.is_folder else sorted(storage.walk(root))
    if latest := latest_copy(layout):
        command = copy_command(layout.manifest(latest.id), layout.manifest())
        return DatasetError(
            f"{layout.manifest()} is missing: it was deleted, or a pack never finished. To restore the newest whole "
            f"version, {command}. Or run the same `tokenmill pack` command again."
        )
    working_folders = layout.url("jobs/"), layout.url("receipts/")
    if any(file.url.startswith(working_folders) for file in files):
        return DatasetError(
            f"{root} holds a pack that never finished, or is still running: it has no manifest.json. "
            "Run the same `tokenmill pack` command again and it resumes."
        )
    if found and urls.base_name(root) == "manifest.json":
        return DatasetError(f"{root} is a dataset's manifest. Give its folder: {urls.parent(root)}")
    visible_files = [file for file in files if not urls.base_name(file.url).startswith((".", "_"))]
    for file in visible_files[:_MOST_SNIFFED]:
        if advice := _advice(root, file, is_root=file == found):
            return DatasetError(advice)
    hint = " A version is named by its whole id, as URL#ID." if "#" in urls.base_name(root) else ""
    state = "it has no manifest.json" if found or files or urls.is_http(root) else "nothing is there"
    return DatasetError(f"No dataset at {root}: {state}. Check the location, or make one with `tokenmill pack`.{hint}")


def _advice(root: str, file: FileInfo, is_root: bool) -> str | None:
    """Say what to do with a file at or below the location, where its content tells."""
    try:
        content = sniff(storage.read(file.url, 0, HEAD_SIZE), file.url)
    except StorageError:
        return None
    what = f"{root} is {content.value}" if is_root else f"{root} holds {content.value} ({file.url})"
    if content is Content.SHARD:
        return f"{what}. Give the dataset's folder, the one with manifest.json."
    if content in TOKEN_FILES:
        return f"{what}, not a dataset. Convert it: tokenmill import {root} --output URL --tokenizer SPEC"
    if is_root or content not in _VAGUE:
        return f"{what}, not a dataset. Pack it first: tokenmill pack {root} --output URL --tokenizer SPEC"
    return None
