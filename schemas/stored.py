"""JSON documents at rest: their base class, their encoding, and the choice of a reader by version."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from schemas.errors import TokenmillError

T = TypeVar("T")


class Frozen(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """Base of the JSON documents. A reader ignores keys that it does not know.

    A document is a tree, so the garbage collector need not follow it: a large job has millions.
    """

    def __getitem__(self, key: str) -> Any:
        """Give a field by its name, so that code written for the JSON reads the document too."""
        if key not in self.__struct_fields__:
            raise KeyError(key)
        return getattr(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self.__struct_fields__


def dump(document: Any) -> bytes:
    """Encode a document as one line of JSON. A path that is not UTF-8 survives it, which msgspec alone refuses."""
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(document)).encode()


def load(data: bytes, document_type: type[T]) -> T:
    """Decode what `dump` wrote. Raises ValueError on anything else."""
    try:
        return msgspec.json.decode(data, type=document_type)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), document_type)


def for_version(table: Mapping[int, T], version: object, subject: str, error: type[TokenmillError]) -> T:
    """Look up a stored version's entry, or refuse the version by name. `subject` is such as "FILE has format"."""
    if isinstance(version, int) and version in table:
        return table[version]
    known = ", ".join(map(str, table))
    raise error(f"{subject} version {version!r}; this release reads {known}. Upgrade Tokenmill.")
