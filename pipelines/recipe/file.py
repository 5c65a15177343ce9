"""Read a recipe, and check all that needs no other file."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from formats import storage
from formats.storage import urls
from pipelines.curate.curators import AnnotateConfig, CurateConfig, PackConfig
from pipelines.learn.vocabulary.config import TokenizerConfig
from schemas.errors import SettingsError, TokenmillError
from schemas.mix import MixConfig
from schemas.pack import ImportConfig
from schemas.recipe import NOT_FOR_TRIALS, TrialConfig
from schemas.scorer import ScorerConfig
from schemas.settings import Config, Setting, completed, field_named, line_of, plain_value, settings_of, yaml_tree
from schemas.train import TrainConfig

DATASET_COMMANDS: dict[str, type[Config]] = {
    "pack": PackConfig,
    "import": ImportConfig,
    "curate": CurateConfig,
    "annotate": AnnotateConfig,
    "mix": MixConfig,
}
COMMANDS: dict[str, type[Config]] = DATASET_COMMANDS | {
    "train-tokenizer": TokenizerConfig,
    "train-scorer": ScorerConfig,
}
TRIAL = "trial"
NAME = r"\w[\w.+-]{0,79}"
_LARGEST = 1 << 20  # Bytes.
_EXAMPLE = "as in `raw: {pack: [crawl/], tokenizer: openai-community/gpt2}`"


@dataclass(frozen=True)
class Step:
    """A dataset or a trial. `values` are its settings that are not the default, and `places` where each was written."""

    name: str
    command: str
    place: str
    values: dict[str, Any]
    places: dict[str, str]

    @property
    def config_type(self) -> type[Config]:
        return COMMANDS.get(self.command, TrialConfig)

    @property
    def settings(self) -> dict[str, Setting]:
        return settings_of(self.config_type)


@dataclass(frozen=True)
class Recipe:
    path: str
    output: str
    datasets: dict[str, Step]
    trials: dict[str, Step]

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)


def located(location: str, folder: str) -> str:
    """Make a path start from the recipe's folder. A URL keeps its credentials."""
    return location if urls.scheme(location) else urls.normalize(os.path.join(folder, os.path.expanduser(location)))


def key_of(setting: Setting, command: str) -> str:
    """Spell a setting as a recipe does."""
    return command if "positional" in setting.extra else setting.flag[2:]


def nearest(word: str, choices: Collection[str], noun: str) -> str:
    near = difflib.get_close_matches(word.lower().replace("_", "-"), choices, n=1, cutoff=0.5)
    return f"Did you mean {near[0]!r}?" if near else f"The {noun} are: {', '.join(choices) or 'none so far'}."


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Put the place in the recipe before an error's message."""
    try:
        yield
    except TokenmillError as error:
        raise type(error)(f"{place}: {error}") from None


def read_recipe(location: str) -> Recipe:
    path = urls.normalize(location)
    if not urls.is_local(path):
        raise SettingsError(f"A recipe's lock file lies beside it, so {path} must be a local file. Download it.")
    document = storage.read(path, 0, _LARGEST + 1)
    if len(document) > _LARGEST:
        raise SettingsError(f"{location} has over 1 MB, so it is no recipe. Give a YAML file with `datasets`.")
    root = yaml_tree(document, location)
    if root is None:
        raise SettingsError(f"{location} is empty. A recipe has the keys output, datasets and trials.")
    sections = _entries(root, location, "A recipe has the keys output, datasets and trials")
    for key, (place, _) in sections.items():
        if key not in ("output", "datasets", "trials"):
            raise SettingsError(
                f"{place}: unknown key {key!r}. {nearest(key, ('output', 'datasets', 'trials'), 'keys')}"
            )
    output = plain_value(sections["output"][1], location, 1) if "output" in sections else None
    if not output:
        raise SettingsError(f"{location} has no `output`. Name the folder for its results, as in `output: out/study`.")
    datasets = {
        name: _dataset(name, place, node, location) for name, place, node in _named(sections, "datasets", location)
    }
    trials = {name: _trial(name, place, node, location) for name, place, node in _named(sections, "trials", location)}
    if not (datasets or trials):
        raise SettingsError(f"{location} has nothing to build. List some under `datasets`, {_EXAMPLE}.")
    return Recipe(path, urls.normalize(located(str(output), os.path.dirname(path))), datasets, trials)


def _entries(node: Any, source: str, remedy: str, merges: int = 8) -> dict[str, tuple[str, Any]]:
    """Give a mapping's values by key, each with its place. Those of a `<<: *anchor` come last, and give way."""
    if node.id != "mapping" or not merges:
        raise SettingsError(f"{source}, line {line_of(node)}: this is not a set of `key: value`. {remedy}.")
    entries = {}
    for key_node, value in node.value:
        key, place = str(plain_value(key_node, source, 1)), f"{source}, line {line_of(key_node)}"
        if key in entries:
            raise SettingsError(f"{place}: {key!r} is set twice. Keep one.")
        entries[key] = place, value
    if "<<" in entries:
        merged = _entries(entries.pop("<<")[1], source, "Write `<<: *anchor`, with one anchor", merges - 1)
        own = {key.replace("_", "-") for key in entries}
        entries |= {key: entry for key, entry in merged.items() if key.replace("_", "-") not in {*own, *COMMANDS}}
    return entries


def _named(sections: dict[str, tuple[str, Any]], section: str, source: str) -> Iterator[tuple[str, str, Any]]:
    if section not in sections or not sections[section][1].value:
        return
    seen = set()
    for name, (place, node) in _entries(sections[section][1], source, f"Give each of the {section} a name").items():
        if not re.fullmatch(NAME, name):
            raise SettingsError(f"{place}: {name!r} cannot be a name. Use up to 80 letters, digits and . _ + -.")
        if name.lower() in seen:
            raise SettingsError(f"{place}: {name!r} differs from an earlier name only in letter case. Change it.")
        seen.add(name.lower())
        yield name, place, node


def _dataset(name: str, place: str, node: Any, source: str) -> Step:
    entries = _entries(node, source, f"Give a command and its flags, {_EXAMPLE}")
    first = next(iter(entries), "")
    command = first.replace("_", "-")
    if command not in COMMANDS:
        later = next((key for key in entries if key in COMMANDS), None)
        hint = f"Put {later!r} first." if later else nearest(first, COMMANDS, "commands")
        raise SettingsError(f"{place}: the first key of {name} must be a command, and {first!r} is none. {hint}")
    settings = settings_of(COMMANDS[command])
    positional = next(setting.name for setting in settings.values() if "positional" in setting.extra)
    if positional in entries:
        raise SettingsError(f"{entries[positional][0]}: {positional!r} is what follows `{first}:`. Keep one.")
    entries = {positional if key == first else key: entry for key, entry in entries.items()}
    return _step(name, command, place, entries, source)


def _trial(name: str, place: str, node: Any, source: str) -> Step:
    entries = _entries(node, source, "Write a trial as in `{train: [raw, clean], judge-on: held-out, tokens: 2M}`")
    for key, (at, _) in entries.items():
        if remedy := NOT_FOR_TRIALS.get(field_named(key, settings_of(TrainConfig)) or ""):
            raise SettingsError(f"{at}: a trial cannot have {key!r}. {remedy}")
    return _step(name, TRIAL, place, entries, source)


def _step(name: str, command: str, place: str, entries: dict[str, tuple[str, Any]], source: str) -> Step:
    step = Step(name, command, place, {}, {})
    settings = step.settings
    has_output = settings.pop("output", None) is not None
    for key, (at, node) in entries.items():
        field, value = field_named(key, settings), plain_value(node, source)
        if key == "output":
            raise SettingsError(f"{at}: {name} goes into the recipe's `output`. Leave this one out.")
        if field is None:
            keys = [key_of(setting, command) for setting in settings.values()]
            hint = "Within braces, put a list in brackets, as in [3, 1]." if value is None else ""
            raise SettingsError(f"{at}: {command} has no key {key!r}. {nearest(key, keys, 'keys')} {hint}".strip())
        if field in step.places:
            raise SettingsError(f"{at}: {key!r} is set twice. Keep one.")
        setting, step.places[field] = settings[field], at
        if value is not None:
            _check_choices(setting, value, at)
            if (converted := setting.converted(value, f"{at}: {key_of(setting, command)}")) != setting.default:
                step.values[field] = converted
    with naming(f"{place}: {name}"):
        completed(step.config_type, step.values | ({"output": "output"} if has_output else {}))
    return step


def _check_choices(setting: Setting, value: str | list[Any], place: str) -> None:
    for word in map(str, value if isinstance(value, list) else [value]):
        if setting.choices and word.lower() not in setting.choices:
            raise SettingsError(
                f"{place}: {setting.flag[2:]} cannot be {word!r}. {nearest(word, setting.choices, 'choices')}"
            )
