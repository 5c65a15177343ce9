"""A command's flags as a function's keywords."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any, TypeVar, cast

from formats import storage
from formats.storage import urls
from schemas.errors import SettingsError, UnknownKeywordError
from schemas.settings import C, Config, completed, field_named, given_values, hint_for, settings_of

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location] | None  # None leaves them to a config file.
F = TypeVar("F", bound=Callable[..., Any])

_FILE_LISTS, _FILES = ("inputs", "val", "decontaminate", "block_domains", "join"), ("tokenizer", "chat_template")


def configure(config_type: type[C], keywords: Mapping[str, Any], omit: Collection[str] = (), **fixed: Any) -> C:
    """Make a config from keywords, of which `config` names a YAML file. A keyword that is None counts as not given."""
    return completed(config_type, _told_apart(given_settings(config_type, keywords, omit, **fixed)))


def _told_apart(settings: dict[str, Any]) -> dict[str, Any]:
    """Give a URL of its own to each file that only a secret query tells from another."""
    lists = {name: settings[name] for name in _FILE_LISTS if settings.get(name)}
    files = {name: settings[name] for name in _FILES if settings.get(name)}
    own = storage.tell_apart(chain(*lists.values(), files.values()))
    return (
        settings
        | {name: tuple(own.get(url, url) for url in given) for name, given in lists.items()}
        | {name: own.get(url, url) for name, url in files.items()}
    )


def given_settings(
    config_type: type[Config], keywords: Mapping[str, Any], omit: Collection[str] = (), **fixed: Any
) -> dict[str, Any]:
    """Convert the settings that the keywords and their YAML file give."""
    settings = {name: setting for name, setting in settings_of(config_type).items() if name not in {*omit, *fixed}}
    given = dict(keywords)
    file, flags = given.pop("config", None), {}
    for keyword, value in given.items():
        name = field_named(keyword, settings)
        if name is None:
            raise UnknownKeywordError(f"Unknown keyword {keyword!r}. {hint_for(keyword, settings)}")
        if value is None:
            continue
        if name in flags:
            raise SettingsError(f"{settings[name].flag} is given under two of its names. Keep one.")
        flags[name] = value
    if not file:
        return given_values(config_type, flags | fixed, b"", "")
    return given_values(config_type, flags | fixed, storage.read(urls.normalize(file)), os.fspath(file))


def notes_waits(function: F) -> F:
    """Have a function's `reporter`, if it is given one, hear what a slow store keeps it waiting for."""

    @functools.wraps(function)
    def attended(*arguments: Any, **keywords: Any) -> Any:
        reporter = keywords.get("reporter")
        with contextlib.nullcontext() if reporter is None else storage.attended(reporter.note):
            return function(*arguments, **keywords)

    return cast(F, attended)


def takes_settings(config_type: type[Config], omit: Collection[str] = ()) -> Callable[[F], F]:
    """Spell out a function's `**settings` in its signature, for `help` and for completion in a notebook."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        defaults = {name: setting.default for name, setting in settings_of(config_type).items()} | {"config": None}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in defaults.items()
            if name not in omit and name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*named, *keywords])  # type: ignore[attr-defined]
        return function

    return decorate
