"""The small files by which a recipe's output remembers what is done. One that is lost or damaged only costs time."""

from typing import TypeVar

import msgspec

from formats import storage
from schemas.errors import NotFoundError

T = TypeVar("T")


def read_record(url: str, record_type: type[T]) -> T | None:
    try:
        return msgspec.json.decode(storage.read(url), type=record_type)
    except (NotFoundError, ValueError):
        return None


def write_record(url: str, record: object) -> None:
    storage.write(url, msgspec.json.encode(record))
