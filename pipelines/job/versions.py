"""Writing a job or a receipt with its checksum, and reading one whichever release wrote it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from formats import storage
from formats.hashes import damaged_file, passes_checksum, with_checksum
from schemas.errors import DatasetError
from schemas.job import FIRST_WITH_CHECKSUM, Job, Receipt
from schemas.stored import dump, for_version, load

T = TypeVar("T")

RERUN = "Run the same command again: finished tasks are kept."

# Brings the JSON of one version to today's shape.
Reader = Callable[[dict[str, Any]], dict[str, Any]]


def write_versioned(url: str, document: Job | Receipt) -> None:
    storage.write(url, dump(with_checksum(load(dump(document), dict[str, Any]))))


def read_versioned(url: str, readers: Mapping[int, Reader], document_type: type[T]) -> T:
    """Read a document through the reader for its version. Version 1 has no `version` key."""
    try:
        document = {"version": 1} | load(storage.read(url), dict[str, Any])
        read = _reader_for(document, readers, url)
        if "checksum" in document and not passes_checksum(document):
            raise ValueError("it fails its checksum")
        if "checksum" not in document and document["version"] >= FIRST_WITH_CHECKSUM:
            raise ValueError("it has lost its checksum")
        return msgspec.convert(read(document), document_type)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_file(url, f"it is damaged ({error})", RERUN) from None


def _reader_for(document: dict[str, Any], readers: Mapping[int, Reader], url: str) -> Reader:
    try:
        return for_version(readers, document["version"], f"{url} has format", DatasetError)
    except DatasetError as error:
        if passes_checksum(document):
            raise
        raise DatasetError(f"{error} If no later release wrote it, it is damaged: delete it.") from None
