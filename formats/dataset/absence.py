"""Say what a location holds when it has no manifest, and which command makes that a dataset."""

from formats import storage
from formats.dataset.layout import Layout
from formats.dataset.manifest import copy_command, latest_copy
from formats.sniff import HEAD_SIZE, TOKEN_FILES, Content, sniff
from formats.storage import FileInfo, urls
from schemas.errors import DatasetError, MissingVersionError, StorageError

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
