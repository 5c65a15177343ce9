"""Where each file of a dataset lies, and how files that are named by their hash are written and read."""

import json
from typing import Any

import xxhash

from formats import storage, urls
from schemas.errors import DamagedError, NotFoundError

FOLDERS = ("manifests", "tables", "shards", "tokenizers", "receipts", "rejects", "jobs")


def hash_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def hash_file(url: str, size: int) -> str:
    """`hash_bytes` of a file, without holding it in memory."""
    digest = xxhash.xxh3_128()
    with storage.reader(url, size) as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def hash_json(document: Any) -> str:
    """The hash of a document's canonical JSON: keys sorted, no spaces, ASCII."""
    return hash_bytes(json.dumps(document, sort_keys=True, separators=(",", ":")).encode())


def read_checked(url: str, expected: str) -> bytes:
    try:
        data = storage.read(url)
    except NotFoundError:
        raise damaged_file(url, "it is missing") from None
    if hash_bytes(data) != expected:
        raise damaged_file(url, "it fails its checksum")
    return data


def damaged_file(url: str, fault: str) -> DamagedError:
    return DamagedError(
        f"{url} cannot be used: {fault}. Restore it from a copy, or run the command that wrote it again."
    )


class Layout:
    def __init__(self, root: str) -> None:
        self.root = root

    def at(self, name: str) -> str:
        return urls.join(self.root, name)

    def manifest(self, version: str | None = None) -> str:
        return self.at(f"manifests/{version}.json" if version else "manifest.json")

    def table(self, name: str) -> str:
        return self.at(f"tables/{name}")

    def shard(self, name: str) -> str:
        return self.at(f"shards/{name}.tok")

    def tokenizer(self, fingerprint: str, name: str) -> str:
        return self.at(f"tokenizers/{fingerprint}/{name}")

    def rejects(self, name: str) -> str:
        return self.at(f"rejects/{name}")

    def receipt(self, key: str) -> str:
        return self.at(f"receipts/{key}.json")

    def receipt_rejects(self, key: str) -> str:
        return self.at(f"receipts/{key}.rejects")

    def job(self, name: str, part: str) -> str:
        """`part` is `json` (the job), `tasks` (its plan) or `done` (what it committed)."""
        return self.at(f"jobs/{name}.{part}")

    def put_table(self, data: bytes) -> str:
        name = hash_bytes(data)
        storage.write(self.table(name), data)
        return name
