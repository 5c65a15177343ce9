"""Reading a job or a receipt, whichever release wrote it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from formats import storage
from schemas.errors import DatasetError
from schemas.stored import for_version, load

T = TypeVar("T")

# Brings the JSON of one version to today's shape.
Reader = Callable[[dict[str, Any]], dict[str, Any]]


def read_versioned(url: str, readers: Mapping[int, Reader], document_type: type[T]) -> T:
    """Read a document through the reader for its version. Version 1 has no `version` key."""
    document = load(storage.read(url), dict[str, Any])
    read = for_version(readers, document.get("version", 1), f"{url} has format", DatasetError)
    return msgspec.convert(read(document), document_type)
