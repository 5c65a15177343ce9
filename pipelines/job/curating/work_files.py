"""Files that one stage writes for later ones: some parts, each of which can be read and checked alone."""

import struct
from collections.abc import Iterable
from itertools import accumulate

import xxhash

from formats import storage
from formats.dataset.layout import Layout, work_path
from formats.hashes import damaged_file
from schemas.errors import NotFoundError

_REDO = "Delete it if it is there, and run the same command again, which redoes its task."
_CHECKSUM_SIZE = 8


def write_parts(layout: Layout, key: str, count: int, parts: Iterable[bytes]) -> dict[str, int | None]:
    """Write a task's `count` parts behind a table of their edges, and return the file as a receipt lists it."""
    path, sizes = _path(key), [8 * (count + 1)]
    with storage.writer(layout.url(path)) as file:
        file.seek(sizes[0])
        for number, part in enumerate(parts):
            sizes.append(file.write(_checksum(part, number)) + file.write(part))
        file.seek(0)
        file.write(struct.pack(f"<{count + 1}Q", *accumulate(sizes)))
    return {path: sum(sizes)}


def read_part(layout: Layout, key: str, number: int = 0) -> bytes:
    url = layout.url(_path(key))
    try:
        start, stop = struct.unpack("<2Q", storage.read(url, 8 * number, 8 * number + 16))
        if stop - start > 1 << 28 and stop > getattr(storage.stat(url), "size", 0):  # Ask for no absurd buffer.
            raise struct.error
        data = storage.read(url, start, stop)
    except (NotFoundError, struct.error):
        raise damaged_file(url, "it is missing or cut short", _REDO) from None
    part = data[_CHECKSUM_SIZE:]
    if data[:_CHECKSUM_SIZE] != _checksum(part, number):
        raise damaged_file(url, "it fails its checksum", _REDO)
    return part


def _path(key: str) -> str:
    return work_path(key, "parts")


def _checksum(part: bytes, number: int) -> bytes:
    return xxhash.xxh3_64_digest(part, number)
