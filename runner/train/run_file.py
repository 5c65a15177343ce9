"""The bytes of `run.json`. From version 2 on it has a checksum, so no damage passes for another state."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from formats.hashes import passes_checksum, with_checksum
from runner.data.steps import ORDERS
from schemas.errors import RunError
from schemas.run import RUN_VERSION, RunState
from schemas.steps import Weighting
from schemas.stored import dump, for_version

_KEYS_OF_VERSION_1 = (
    *("format", "version", "order_version", "recipe", "locations", "validation", "architecture", "vocab_size"),
    *("first_sentinel", "tokenizer", "mixture", "extension", "checkpoints"),
)


def _read_version_1(document: dict[str, Any]) -> RunState:
    """Read a file that has no checksum. It always had every key, so a missing one is damage and not a default."""
    if missing := [key for key in _KEYS_OF_VERSION_1 if key not in document]:
        raise ValueError(f"it lacks the key {missing[0]}")
    return _read_version_2(document)


def _read_version_2(document: dict[str, Any]) -> RunState:
    """Read a run that has no stages, so its last weights are those of its command."""
    mixture = msgspec.convert(document.get("mixture"), Annotated[list[Weighting], msgspec.Meta(min_length=1)])
    return _read_version_3(document | {"mixture_settings": {"weights": mixture[-1].weights}})


def _read_version_3(document: dict[str, Any]) -> RunState:
    """Read a run that recorded only its last change of schedule."""
    extensions = [document["extension"]] if document.get("extension") else []
    return msgspec.convert(document | {"extensions": extensions}, RunState)


# For each version, what makes today's `RunState` of its JSON.
READERS: dict[int, Callable[[dict[str, Any]], RunState]] = {
    1: _read_version_1,
    2: _read_version_2,
    3: _read_version_3,
    4: lambda document: msgspec.convert(document, RunState),
}


def encode(state: RunState, writer: str | None) -> bytes:
    """Encode a state in today's version. `writer` sets one process's file apart from another's of the same state."""
    document = json.loads(dump(state)) | {"version": RUN_VERSION}
    if writer:
        document["writer"] = writer
    return json.dumps(with_checksum(document), indent=2).encode() + b"\n"


def decode(data: bytes, url: str) -> RunState:
    """Decode the file at `url`. Raises ValueError if it is damaged, and `RunError` if a later release wrote it."""
    try:
        document = json.loads(data)
    except RecursionError:
        document = None
    if not isinstance(document, dict):
        raise ValueError("it holds no JSON object")
    version = document.get("version", 1)
    needs_checksum = version != 1 or "checksum" in document
    if needs_checksum and not passes_checksum(document):
        raise ValueError("it fails its checksum")
    later = f"{url} was written by a later release: it has"
    read = for_version(READERS, version, f"{later} run", RunError)
    for_version(ORDERS, document.get("order_version", 1), f"{later} order", RunError)
    return read(document)
