"""A recipe's lock file, and what differs between one of its entries and the step as it is now."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from formats import storage
from formats.hashes import hash_json
from pipelines.recipe.file import Recipe, Step, key_of
from pipelines.recipe.sources import Found, public
from schemas.errors import NotFoundError, SettingsError
from schemas.recipe import LOCK_VERSION, Lock, LockedStep
from schemas.stored import for_version
from schemas.units import some

_WITHOUT_EFFECT = ("workers", "overwrite", "cache_dir", "cache_size")
_LIBRARIES = (
    "tokenmill",
    "tokenizers",
    "sentencepiece",
    "rustbpe",
    "resiliparse",
    "trafilatura",
    "py3langid",
    "duckdb",
)


def lock_path(recipe: Recipe) -> str:
    stem, suffix = os.path.splitext(recipe.path)
    return (recipe.path if suffix == ".lock" else stem) + ".lock"


def read_lock(recipe: Recipe, replaces: bool) -> Lock:
    """Read the lock file. One that cannot be read counts as none if the build `replaces` it."""
    path = lock_path(recipe)
    try:
        document = json.loads(storage.read(path))
        for_version({LOCK_VERSION: True}, document["version"], f"{path} has format", SettingsError)
        return msgspec.convert(document, Lock)
    except NotFoundError:
        return Lock()
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        if replaces:
            return Lock()
        raise SettingsError(
            f"{path} is not a recipe's lock file ({error}). Restore it, or write it anew with --update-lock."
        ) from None


def write_lock(recipe: Recipe, lock: Lock) -> None:
    storage.write(lock_path(recipe), msgspec.json.format(msgspec.json.encode(lock)) + b"\n")


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def hub_pins(lock: Lock) -> dict[str, str]:
    """Give each model on the Hub with the commit that the lock has."""
    entries = [*lock.datasets.values(), *lock.trials.values()]
    files = [file for entry in entries for own in entry.files.values() for file in own.items()]
    return {name: version.removeprefix("hub ") for name, version in files if version.startswith("hub ")}


def entry_of(step: Step, found: Found, earlier: Mapping[str, LockedStep]) -> LockedStep:
    """Describe a step, which has no id yet. `earlier` has the entries of the steps that it uses, where known."""
    settings, given = step.settings, dict[str, Any]()
    for name, value in sorted(step.values.items()):
        if "names" in settings[name].extra:
            value = list(map(_without_credentials, value)) if settings[name].repeated else _without_credentials(value)
        if name not in _WITHOUT_EFFECT:
            given[key_of(settings[name], step.command)] = list(value) if isinstance(value, tuple) else value
    return LockedStep(
        command=step.command,
        settings=given,
        files={key_of(settings[name], step.command): files for name, files in sorted(found.files.items())},
        uses={name: key_of_entry(earlier[name]) for name in sorted(found.uses) if name in earlier},
    )


def _without_credentials(value: str) -> str:
    column, equals, model = value.partition("=")
    return column + equals + public(model) if "://" in model and "://" not in column else public(value)


def key_of_entry(entry: LockedStep) -> str:
    """The order of a setting's files counts, since it is that of the documents."""
    files = {key: list(own.items()) for key, own in entry.files.items()}
    return hash_json([entry.command, entry.settings, files, entry.uses, entry.id])


def changed_settings(before: LockedStep, now: LockedStep) -> Iterator[str]:
    def spelled(entry: LockedStep, key: str) -> str:
        return json.dumps(entry.settings[key], ensure_ascii=False) if key in entry.settings else "not set"

    for key in {**before.settings, **now.settings}:
        if before.settings.get(key) != now.settings.get(key):
            yield f"{key} was {spelled(before, key)} and is {spelled(now, key)}"


def changed_files(before: LockedStep, now: LockedStep) -> Iterator[str]:
    """Tell what differs among the files of the settings that are the same."""
    for key in {**before.files, **now.files}:
        old, new = before.files.get(key, {}), now.files.get(key, {})
        if before.settings.get(key) != now.settings.get(key) or list(old.items()) == list(new.items()):
            continue
        kinds = {
            "changed": [name for name in new if old.get(name, new[name]) != new[name]],
            "new": [name for name in new if name not in old],
            "missing": [name for name in old if name not in new],
        }
        told = [f"{kind}: {some(names)}" for kind, names in kinds.items() if names]
        yield f"the files of {key} differ ({'; '.join(told) or 'in their order'})"
