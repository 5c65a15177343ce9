"""The hash that names files and keys and guards documents, and the reading of a file that is named by it."""

import json
from typing import Any

import xxhash

from formats import storage
from schemas.errors import DamagedError, NotFoundError

PACK_AGAIN = "run the same `tokenmill pack` or `import` again with --overwrite, which reuses the finished tasks."
REPACK = f"Restore it from a copy, or {PACK_AGAIN}"


def hash_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def hash_file(url: str, size: int) -> str:
    """Hash a file without holding it in memory."""
    digest = xxhash.xxh3_128()
    with storage.reader(url, size) as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def hash_json(document: Any) -> str:
    """Hash a document's canonical JSON: keys sorted, no spaces, ASCII."""
    return hash_bytes(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def with_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """Add the key `checksum`, a hash of the others."""
    return document | {"checksum": hash_json(document)}


def passes_checksum(document: dict[str, Any]) -> bool:
    others = {key: value for key, value in document.items() if key != "checksum"}
    return bool(document.get("checksum") == hash_json(others))


def read_checked(url: str, expected: str, remedy: str = REPACK) -> bytes:
    try:
        data = storage.read(url)
    except NotFoundError:
        raise damaged_file(url, "it is missing", remedy) from None
    if hash_bytes(data) != expected:
        raise damaged_file(url, "it fails its checksum", remedy)
    return data


def check_file(url: str, expected: str, remedy: str = REPACK) -> int:
    """Check a file against its hash without holding it in memory, and return its size."""
    found = storage.stat(url)
    if found is None:
        raise damaged_file(url, "it is missing", remedy)
    if hash_file(url, found.size) != expected:
        raise damaged_file(url, "it fails its checksum", remedy)
    return found.size


def damaged_file(url: str, fault: str, remedy: str = REPACK) -> DamagedError:
    return DamagedError(f"{url} cannot be used: {fault}. {remedy}")
