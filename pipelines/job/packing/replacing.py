"""Guard a dataset's current version: without --overwrite, only an extension of it may take its place."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import xxhash

from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import read_manifest
from formats.hashes import hash_bytes
from formats.storage import urls
from formats.tokenizer.chat import CHATML, PLAIN_CHATML
from schemas.errors import DamagedError, SettingsError
from schemas.manifest import Manifest, TokenizerInfo
from schemas.settings import differences
from schemas.sources import Source
from schemas.units import some

_REMEDY = "Give another --output, or replace it with --overwrite."
_TEMPLATE = "chat_template.jinja"
_CHATML_WITH_TOOLS = hash_bytes(PLAIN_CHATML.encode()), hash_bytes(CHATML.encode())


class KnownSource(NamedTuple):
    """What a version remembers of a source. `location` is a hash of its split and URL."""

    location: bytes
    name: str
    size: int
    split: str


def as_known(sources: Iterable[Source]) -> Iterator[KnownSource]:
    return (KnownSource(location_hash(source), source.name, source.size, source.split) for source in sources)


def known_sources(snapshot: Snapshot) -> Iterator[KnownSource]:
    table = snapshot.locations
    yield from map(KnownSource, map(bytes, table.hash), snapshot.sources.name, table.size.tolist(), table.split)


def check_replaces(
    layout: Layout,
    settings: Mapping[str, Any],
    tokenizer: TokenizerInfo,
    sources: Iterable[KnownSource],
    overwrite: bool,
) -> Manifest | None:
    """Return the current version, if any, after refusing to replace it with anything but an extension of itself."""
    try:
        current = read_manifest(layout)
    except DamagedError:
        if overwrite:
            return None
        raise
    if current is None or overwrite:
        return current
    saved, asked = _described(current.settings, current.tokenizer), _described(settings, tokenizer)
    if current.provenance.encoding == 1 and "tool_use.jinja" in asked.keys() - saved.keys():
        # The first encoding left that template behind, so this is the same tokenizer unless more differs.
        saved |= {key: asked[key] for key in ("tool_use.jinja", "tokenizer fingerprint")}
    if (saved.get(_TEMPLATE), asked.get(_TEMPLATE)) == _CHATML_WITH_TOOLS and current.provenance.encoding < 3:
        # `--chat-template chatml` had no place for tools then, and writes the same for all else.
        saved |= {key: asked[key] for key in (_TEMPLATE, "tokenizer fingerprint")}
    if changes := differences(saved, asked):
        raise SettingsError(f"{layout.root} was made with another tokenizer or other settings:\n{changes}\n{_REMEDY}")
    if dropped := _dropped_sources(Snapshot(layout, current), sources):
        raise SettingsError(
            f"{layout.root} holds sources that this run would drop or move to another split: {some(dropped)}. "
            f"INPUT is always the whole dataset, so name them too if you mean to keep them. {_REMEDY}"
        )
    return current


def is_rerun(current: Manifest, settings: Mapping[str, Any]) -> bool:
    """Tell whether a job that commits these settings resumes or extends a version, and so is to keep its columns."""
    return bool(current.settings == msgspec.json.decode(msgspec.json.encode(settings)))


def location_hash(source: Source) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(f"{source.split}:{source.url}"))


def _dropped_sources(current: Snapshot, sources: Iterable[KnownSource]) -> list[str]:
    """Name the version's sources that are not among these. A corpus that was moved is known by names and sizes."""
    locations, looks = set(), set()
    for source in sources:
        locations.add(source.location)
        looks.add((source.name, source.size, source.split))
        looks.add((urls.without_label(source.name), source.size, source.split))  # It was the only URL with its path.
    elsewhere = [old for old in known_sources(current) if old.location not in locations]
    return [old.name for old in elsewhere if (old.name, old.size, old.split) not in looks]


def _described(settings: Mapping[str, Any], tokenizer: TokenizerInfo) -> dict[str, Any]:
    described = {**settings, **{f"tokenizer {key}": value for key, value in msgspec.to_builtins(tokenizer).items()}}
    described |= described.pop("tokenizer files")
    for number, curation in enumerate(described.pop("curation", [])):  # A row for each, so that the change shows.
        named = {key: value for key, value in curation.items() if key != "thresholds"} | curation.get("thresholds", {})
        described |= {key + f" (curation {number + 1})" * bool(number): value for key, value in named.items()}
    return dict(msgspec.json.decode(msgspec.json.encode(described)))
