"""Guard a dataset's current version: without --overwrite, only an extension of it may take its place."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import xxhash

from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import read_manifest
from formats.dataset.tables import LocationTable
from schemas.errors import DamagedError, SettingsError
from schemas.manifest import Manifest, TokenizerInfo
from schemas.settings import differences
from schemas.sources import Source
from schemas.stages import DatasetRecipe
from schemas.units import some

_REMEDY = "Give another --output, or replace it with --overwrite."


def check_replaces(
    layout: Layout, recipe: DatasetRecipe, tokenizer: TokenizerInfo, sources: Sequence[Source], overwrite: bool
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
    saved, asked = _described(current.settings, current.tokenizer), _described(msgspec.to_builtins(recipe), tokenizer)
    if current.provenance.encoding == 1 and "tool_use.jinja" in asked.keys() - saved.keys():
        # The first encoding left that template behind, so this is the same tokenizer unless more differs.
        saved |= {key: asked[key] for key in ("tool_use.jinja", "tokenizer fingerprint")}
    if changes := differences(saved, asked):
        raise SettingsError(f"{layout.root} was made with another tokenizer or other settings:\n{changes}\n{_REMEDY}")
    if dropped := _dropped_sources(Snapshot(layout, current), sources):
        raise SettingsError(
            f"{layout.root} holds sources that this run would drop or move to another split: {some(dropped)}. "
            f"INPUT is always the whole dataset, so name them too. Otherwise: {_REMEDY}"
        )
    return current


def location_hash(source: Source) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(f"{source.split}:{source.url}"))


def _dropped_sources(current: Snapshot, sources: Sequence[Source]) -> list[str]:
    """Name the version's sources that are not among these. A corpus that was moved is known by names and sizes."""
    locations = set(map(location_hash, sources))
    looks = {(source.name, source.size, source.split) for source in sources}
    old = current.table(current.manifest.provenance.locations, LocationTable.decode)
    dropped = []
    for name, size, split, location in zip(current.sources.name, old.size.tolist(), old.split, old.hash, strict=True):
        if bytes(location) not in locations and (name, size, split) not in looks:
            dropped.append(name)
    return dropped


def _described(settings: Mapping[str, Any], tokenizer: TokenizerInfo) -> dict[str, Any]:
    described = {**settings, **{f"tokenizer {key}": value for key, value in msgspec.to_builtins(tokenizer).items()}}
    described |= described.pop("tokenizer files")
    return dict(msgspec.json.decode(msgspec.json.encode(described)))
