"""Read and write manifests."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from formats import storage
from formats.dataset.layout import Layout
from formats.hashes import damaged_file, hash_json
from formats.storage import urls
from schemas.errors import DatasetError, NotFoundError
from schemas.manifest import Manifest
from schemas.stored import for_version

_MAX_SIZE = 16 << 20

# For each version, what makes today's `Manifest` of its JSON.
READERS: dict[int, Callable[[dict[str, Any]], Manifest]] = {1: lambda document: msgspec.convert(document, Manifest)}


def parse_location(location: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Split `URL` or `URL#ID` into the root and the version."""
    match = re.fullmatch(r"(.*)#([0-9a-f]{32})", os.fspath(location), re.DOTALL)
    return (urls.normalize(match[1]), match[2]) if match else (urls.normalize(location), None)


def with_id(manifest: Manifest) -> Manifest:
    return msgspec.structs.replace(manifest, id=_id_of(msgspec.to_builtins(manifest)))


def write_manifest(layout: Layout, manifest: Manifest) -> None:
    """Commit a version: write its lasting copy, then the pointer to the current version."""
    data = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    storage.write(layout.manifest(manifest.id), data)
    storage.write(layout.manifest(), data)


def read_manifest(layout: Layout, version: str | None = None) -> Manifest | None:
    url = layout.manifest(version)
    try:
        data = storage.read(url, 0, _MAX_SIZE)
    except NotFoundError:
        return None
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("format") != "tokenmill":
            raise DatasetError(f"{url} is not a Tokenmill manifest. Give a folder that `tokenmill pack` wrote.")
        read = for_version(READERS, document.get("version"), f"{url} has format", DatasetError)
        manifest = read(document)
    except (ValueError, RecursionError) as error:
        raise damaged_file(url, f"it is not a valid manifest ({error})") from None
    if manifest.id != _id_of(document) or version not in (None, manifest.id):
        raise damaged_file(url, "its content does not match its id, so it was edited or damaged")
    return manifest


def _id_of(document: dict[str, Any]) -> str:
    return hash_json({key: value for key, value in document.items() if key not in ("id", "provenance")})
