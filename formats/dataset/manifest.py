"""Read and write manifests."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from formats import storage
from formats.dataset.layout import Layout
from formats.hashes import REPACK, damaged_file, hash_json, passes_checksum, with_checksum
from formats.storage import urls
from schemas.errors import DatasetError, NotFoundError, SettingsError
from schemas.manifest import Manifest
from schemas.stored import for_version

_MAX_SIZE = 16 << 20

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
    document = msgspec.to_builtins(manifest)
    document["provenance"].pop("checksum", None)
    document["provenance"] = with_checksum(document["provenance"])
    data = msgspec.json.format(msgspec.json.encode(document)) + b"\n"
    storage.write(layout.manifest(manifest.id), data)
    storage.write(layout.manifest(), data)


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


def _remedy(layout: Layout, version: str | None) -> str:
    if version is None:
        latest = latest_copy(layout)
        return f"Copy {layout.manifest(latest.id)} over it. Otherwise: {REPACK}" if latest else REPACK
    current = _read_if_whole(layout, None)
    if current and current.id == version:
        return f"Copy {layout.manifest()} over it. Otherwise: {REPACK}"
    return "Restore it from a copy, pack that version's inputs again with --overwrite, or delete it to give it up."


def _read_if_whole(layout: Layout, version: str | None) -> Manifest | None:
    try:
        return _read(layout.manifest(version), version)
    except (_ManifestDamageError, DatasetError):
        return None


def _read(url: str, version: str | None) -> Manifest | None:
    found = storage.stat(url)
    if found is None:
        return None
    try:
        if found.size > _MAX_SIZE:
            raise ValueError(f"it has {found.size:,} bytes")
        document = json.loads(storage.read(url))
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
    if not isinstance(document, dict) or not (document.get("format") == "tokenmill" or "provenance" in document):
        raise DatasetError(f"{url} is not a Tokenmill manifest. Give a folder that `tokenmill pack` wrote.")
    try:
        return for_version(READERS, document.get("version"), f"{url} has format", DatasetError)
    except DatasetError as error:
        if "version" in document and not any(document.get("id") == _id_of(document | {"version": n}) for n in READERS):
            raise
        raise _ManifestDamageError(f"it is damaged, unless a later release wrote it ({error})") from None


def _id_of(document: dict[str, Any]) -> str:
    return hash_json({key: value for key, value in document.items() if key not in ("id", "provenance")})
