"""Receipts at rest. A task whose receipt is there, with all that it names, is done: this is resume and append."""

from typing import Any, TypeVar

from formats import storage
from formats.dataset.layout import Layout, rejects_path, shard_path
from pipelines.job.versions import Reader, read_versioned, write_versioned
from schemas.errors import DatasetError, NotFoundError
from schemas.job import Receipt

R = TypeVar("R", bound=Receipt)


def _from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Add the list of files. All receipts of version 1 are of shards and tallies."""
    files = {shard_path(shard["hash"]): shard["size"] for shard in document["shards"]}
    if any("rejected" in tally for tally in document["tallies"]):
        files[rejects_path(document["key"])] = None
    return document | {"files": files}


READERS: dict[int, Reader] = {1: _from_version_1, 2: dict, 3: dict}


def write_receipt(layout: Layout, receipt: Receipt) -> None:
    write_versioned(layout.receipt(receipt.key), receipt)


def read_receipt(layout: Layout, key: str, receipt_type: type[R]) -> R | None:
    """Read a task's receipt. One that is damaged, or of a later release, counts as none: the task is done again."""
    try:
        receipt = read_versioned(layout.receipt(key), READERS, receipt_type)
    except (NotFoundError, DatasetError):
        return None
    return receipt if receipt.key == key else None


def has_its_files(layout: Layout, receipt: Receipt) -> bool:
    for path, size in receipt.files.items():
        found = storage.stat(layout.url(path))
        if found is None or size not in (None, found.size):
            return False
    return True
