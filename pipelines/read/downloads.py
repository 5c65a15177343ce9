"""Refuse a folder that `hf download` has not finished, by the records that it keeps beside the files."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator

from formats import storage
from formats.storage import urls
from pipelines.read.folders import is_named_like_data
from pipelines.read.heads import suffix_of
from schemas.errors import InputError
from schemas.units import some

BOOKKEEPING = re.compile(r"(^|/)\.cache/huggingface/((download|upload|trees)/|\.gitignore|CACHEDIR\.TAG)")
_SNAPSHOT = re.compile(r"(.*/datasets--[^/]+)/snapshots/([0-9a-f]{40})")


def check_downloaded(root: str, listed: Iterable[str], kept: list[str], is_wanted: Callable[[str], bool]) -> None:
    """Look at the downloads that hold `root` or lie in it. An INPUT would match the files that it `is_wanted` of."""
    if not storage.is_local(root):
        return
    folders = {url[: match.start()] for url in listed if "/.cache/" in url and (match := BOOKKEEPING.search(url))}
    for folder in {root, *map(urls.parent, kept)}:
        while folder not in folders and folder != "/":
            folders.add(folder)
            folder = urls.parent(folder)
    suffixes = set(map(suffix_of, kept))

    def would_be_read(url: str) -> bool:
        return is_wanted(url) and (suffix_of(url) in suffixes if kept else is_named_like_data(urls.base_name(url)))

    for folder in sorted(folders):
        absent = sorted({url for url in _absent_files(folder) if would_be_read(url)})
        if absent or any(is_wanted(url) for url in _unfinished_beside(folder, kept)):
            lacks = some([url[len(folder) + 1 :] for url in absent]) or "a file that was begun and not finished"
            raise InputError(
                f"{folder} is a partial `hf download`: it lacks {lacks}. Run that command again to finish it. To "
                "read only the files that are there, name them as INPUT, as the shell does for a glob without quotes."
            )


def _records(folder: str) -> str:
    return f"{folder}/.cache/huggingface/download"


def _absent_files(folder: str) -> Iterator[str]:
    """Yield the files that the repository has, or that were begun, and that never arrived."""
    if snapshot := _SNAPSHOT.fullmatch(folder):
        names = _tree(f"{snapshot[1]}/trees/{snapshot[2]}.json")
    elif os.path.isdir(f"{folder}/.cache/huggingface"):
        trees = storage.walk(f"{folder}/.cache/huggingface/trees", "*.json")
        records = (file.url[len(_records(folder)) + 1 :] for file in storage.walk(_records(folder)))
        begun = [name.removesuffix(".lock") for name in records if name.endswith(".lock")]
        names = _tree(max(trees, key=lambda tree: tree.modified).url) if trees else begun
    else:
        return
    for name in names:
        # A file that arrived has its metadata, even if its user has since unpacked or removed it.
        is_here = os.path.exists(f"{folder}/{name}") or os.path.exists(f"{_records(folder)}/{name}.metadata")
        if not is_here and is_named_like_data(name):
            yield f"{folder}/{name}"


def _tree(path: str) -> list[str]:
    """List a commit's files. `hf` passes over a list that it cannot read, and so does this."""
    try:
        with open(path, "rb") as file:
            return list(json.load(file)["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _unfinished_beside(folder: str, kept: list[str]) -> Iterator[str]:
    """Yield a likely URL for each file that is there in part. A part is named by a hash, and outlives a second try."""
    suffix = re.sub(r"^[^.]*", "", urls.base_name(kept[0])) if kept else ""
    if snapshot := _SNAPSHOT.fullmatch(folder):
        if not os.path.exists(f"{snapshot[1]}/trees/{snapshot[2]}.json"):
            blobs = {urls.base_name(file.url) for file in storage.walk(f"{snapshot[1]}/blobs")}
            if any(name.endswith(".incomplete") and name.partition(".")[0] not in blobs for name in blobs):
                yield from kept[:1]
        return
    for part in storage.walk(_records(folder)):
        name = urls.base_name(part.url)
        if name.endswith(".incomplete") and name.count(".") > 1:
            target = folder + urls.parent(part.url).removeprefix(_records(folder))
            present = os.listdir(target) if os.path.isdir(target) else []
            if not any(name.startswith((f"{file}.", f"{_name_hash(file)}.")) for file in present):
                yield next((url for url in kept if urls.parent(url) == target), f"{target}/part{suffix}")


def _name_hash(name: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha1(os.fsencode(f"{name}.metadata")).digest()).decode()
