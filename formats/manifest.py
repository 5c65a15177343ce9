"""Read and write manifests, and say what a location holds when it has none."""

import json
import os
import re
from typing import Any

import msgspec

from formats import storage, urls
from formats.layout import Layout, damaged_file, hash_json
from formats.sniff import HEAD_SIZE, TOKEN_FILES, Content, sniff
from schemas.errors import DatasetError, NotFoundError, StorageError
from schemas.manifest import FORMAT_VERSION, Manifest

_MAX_SIZE = 16 << 20


def parse_location(location: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The root and the version in `URL` or `URL#ID`."""
    match = re.fullmatch(r"(.*)#([0-9a-f]{32})", os.fspath(location), re.DOTALL)
    return (urls.normalize(match[1]), match[2]) if match else (urls.normalize(location), None)


def with_id(manifest: Manifest) -> Manifest:
    return msgspec.structs.replace(manifest, id=_id_of(msgspec.to_builtins(manifest)))


def write_manifest(layout: Layout, manifest: Manifest) -> None:
    """The commit: the version's own copy, then the pointer to the current version."""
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
            raise DatasetError(f"{url} is not a Tokenmill manifest. Give a folder of `tokenmill pack`'s own.")
        if document.get("version") != FORMAT_VERSION:
            raise DatasetError(
                f"{url} has format version {document.get('version')!r}; this release reads {FORMAT_VERSION}. "
                "Upgrade Tokenmill."
            )
        manifest = msgspec.convert(document, Manifest)
    except (ValueError, RecursionError) as error:
        raise damaged_file(url, f"it is not a valid manifest ({error})") from None
    if manifest.id != _id_of(document) or version not in (None, manifest.id):
        raise damaged_file(url, "its content does not match its id, so it was edited or damaged")
    return manifest


def explain_absence(layout: Layout, version: str | None) -> DatasetError:
    """The error for a location with no manifest: what is there instead, and the command that makes it a dataset."""
    root = layout.root
    if version and storage.stat(layout.manifest()):
        return DatasetError(f"{root} has no version {version}; `tokenmill gc` may have retired it. Leave out the #ID.")
    found = storage.stat(root) or storage.stat(root + ".idx")
    files = [found] if found and not found.is_folder else sorted(storage.walk(root))
    if any(file.url.startswith(tuple(layout.at(name + "/") for name in ("jobs", "receipts"))) for file in files):
        return DatasetError(
            f"{root} holds a pack that never finished, or is still running: it has no manifest.json. "
            "Run the same `tokenmill pack` command again and it resumes."
        )
    if found and urls.base_name(root) == "manifest.json":
        return DatasetError(f"{root} is a dataset's manifest. Give its folder: {urls.parent(root)}")
    for file in [file for file in files if not urls.base_name(file.url).startswith((".", "_"))][:50]:
        try:
            content = sniff(storage.read(file.url, 0, HEAD_SIZE), file.url)
        except StorageError:
            continue
        what = f"{root} is {content.value}" if file == found else f"{root} holds {content.value} ({file.url})"
        if content is Content.SHARD:
            return DatasetError(f"{what}. Give the dataset's folder, the one with manifest.json.")
        if content in TOKEN_FILES:
            return DatasetError(
                f"{what}, not a dataset. Convert it: tokenmill import {root} --output URL --tokenizer SPEC"
            )
        if file == found or content not in (Content.TEXT, Content.BINARY, Content.EMPTY, Content.HTML):
            return DatasetError(
                f"{what}, not a dataset. Pack it first: tokenmill pack {root} --output URL --tokenizer SPEC"
            )
    hint = " A version is named by its whole id, as URL#ID." if "#" in urls.base_name(root) else ""
    state = "it has no manifest.json" if found or files or urls.is_http(root) else "nothing is there"
    return DatasetError(f"No dataset at {root}: {state}. Check the location, or make one with `tokenmill pack`.{hint}")


def _id_of(document: dict[str, Any]) -> str:
    return hash_json({key: value for key, value in document.items() if key not in ("id", "provenance")})
