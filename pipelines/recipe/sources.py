"""Find all that a step reads: files, models on the Hub, users' modules, datasets and earlier steps.

A setting says by its `names` which of these its values are. Each kind has a method of `Finder`.
"""

import ast
import contextlib
import importlib.util
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from formats import storage
from formats.dataset import Snapshot
from formats.hashes import hash_file
from formats.storage import FileInfo, urls
from formats.storage.model_files import ModelFiles
from formats.text import printable
from formats.tokenizer.resolve import MAIN_FILES
from formats.tokenizer.tiktoken import is_encoding_name
from pipelines.curate.scoring import FUNCTION, file_and_label, names_function
from pipelines.read.inputs import find_sources
from pipelines.read.token_files import companions_of, find_token_files
from pipelines.recipe.file import DATASET_COMMANDS, NAME, Recipe, Step, located, naming, nearest
from pipelines.recipe.records import read_record, write_record
from schemas.errors import NotFoundError, SettingsError
from schemas.sources import ReadingOptions, Source
from schemas.train import is_config_file, preset_name

_BESIDE_A_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)


class Earlier(NamedTuple):
    """A value that names an earlier step. It becomes the `prefix` and that one's URL, or a file of its text."""

    name: str
    prefix: str = ""
    as_text: bool = False


@dataclass
class Found:
    """A step's `values` as its command takes them, and by setting the version of each of its `files`.

    `datasets` are those that it reads and no step makes, by location.
    """

    values: dict[str, Any] = field(default_factory=dict)
    files: dict[str, dict[str, str]] = field(default_factory=dict)
    uses: list[str] = field(default_factory=list)
    datasets: dict[str, Snapshot] = field(default_factory=dict)
    function_settings: set[str] = field(default_factory=set)


class Versions:
    """Tells a file's version: a hash of its content, or in a store what that says, since the file may be terabytes.

    A local file is read again only once its size or time has changed.
    """

    def __init__(self, output: str) -> None:
        self._url = urls.join(output, "file-hashes.json")
        self._stored = read_record(self._url, dict[str, tuple[int, str, str]]) or {}
        self._hashes = dict(self._stored)

    def of(self, file: FileInfo) -> str:
        if not (urls.is_local(file.url) or file.stamp.startswith(storage.UNKNOWN_STAMP)):
            return f"{file.size} bytes, version {file.stamp.strip(chr(34))}"
        name = printable(file.url)
        if self._hashes.get(name, ())[:2] != (file.size, file.stamp):
            self._hashes[name] = file.size, file.stamp, hash_file(file.url, file.size)
        return f"{file.size} bytes, xxh3 {self._hashes[name][2]}"

    def save(self) -> None:
        if self._hashes != self._stored:
            write_record(self._url, self._hashes)
            self._stored = dict(self._hashes)


class Finder:
    """`pins` has the commit to read of each model on the Hub, by its name in the recipe."""

    def __init__(self, recipe: Recipe, versions: Versions, pins: Mapping[str, str]) -> None:
        self._recipe, self._versions, self._pins = recipe, versions, dict(pins)

    def find(self, step: Step) -> Found:
        self._step, self._found, settings = step, Found(), step.settings
        for name, value in step.values.items():
            self._setting = name
            if (kind := settings[name].extra.get("names")) is None:
                self._found.values[name] = value
                continue
            with naming(step.places[name]):
                items = tuple(map(getattr(self, f"_{kind}"), value if settings[name].repeated else [value]))
            self._found.values[name] = items if settings[name].repeated else items[0]
        if "inputs" in step.values:
            with naming(step.places["inputs"]):
                self._list_inputs()
        return self._found

    def _inputs(self, location: str) -> str:
        """Raw files are listed together, since a file that `val` has too is no input for training."""
        return located(location, self._recipe.folder)

    _folder = _inputs

    def _records(self, location: str) -> str:
        self._add_sources(find_sources([url := self._inputs(location)], ()).sources, f"{public(location)}: ")
        return url

    def _benchmark(self, location: str) -> str | Earlier:
        if not self._names_step(location, DATASET_COMMANDS):
            self._check_is_there(location, DATASET_COMMANDS, "dataset")
            return self._records(location)
        if "decontaminate_field" in self._step.values:
            raise SettingsError(f"The dataset {location} has only its text. Leave out decontaminate-field.")
        self._found.values["decontaminate_whole"] = True
        return Earlier(location, as_text=True)

    def _files(self, location: str) -> str:
        """Take a file, or all that lie in a folder."""
        found = storage.stat(url := urls.normalize(self._inputs(location)))
        if found and not found.is_folder:
            self._add({public(location): self._versions.of(found)})
        elif found and (files := storage.files_in(url)):
            self._add_named(location, files)
        else:
            raise NotFoundError(f"No file is at {url}. Paths start from the recipe's folder.")
        return self._inputs(location)

    def _filter_configs(self, location: str) -> str:
        from pipelines.curate.languages.configs import config_files

        self._add_named(location, filter(None, map(storage.stat, config_files(urls.normalize(self._inputs(location))))))
        return self._inputs(location)

    def _template(self, location: str) -> str:
        return location if location == "chatml" else self._files(location)

    def _dataset(self, location: str) -> str | Earlier:
        if self._names_step(location, DATASET_COMMANDS):
            return Earlier(location)
        self._check_is_there(location, DATASET_COMMANDS, "dataset")
        dataset = Snapshot.open(self._inputs(location))
        self._found.datasets[dataset.url_with_credentials] = dataset
        self._add({public(location): f"id {dataset.manifest.id}"})
        return dataset.url_with_credentials

    def _tokenizer(self, spec: str) -> str | Earlier:
        if self._names_step(spec, ["train-tokenizer"]):
            return Earlier(spec)
        if is_encoding_name(spec):
            return spec
        if pinned := self._on_the_hub(spec, MAIN_FILES, "tokenizer"):
            return pinned
        files = ModelFiles(url := self._inputs(spec), "tokenizer")
        names = [files.file] if files.file else list(MAIN_FILES)
        if not any(map(files.locate, names)):
            raise NotFoundError(f"{url} has none of {', '.join(MAIN_FILES)}. Name the tokenizer's file itself.")
        for name in (*names, *(_BESIDE_A_TOKENIZER if names[0] in MAIN_FILES else ())):
            if (place := files.locate(name)) and (file := storage.stat(place)):
                self._add({f"{public(spec)}: {name}": self._versions.of(file)})
        return url

    def _weights(self, spec: str) -> str:
        if pinned := self._on_the_hub(spec, ["config.json"], "run or model"):
            return pinned
        folder = re.sub(r"#\d+$", "", spec)
        return self._files(folder) + spec.removeprefix(folder)

    def _model(self, model: str) -> str:
        if is_config_file(model):
            return self._files(model)
        return self._function(model) if ":" in model else preset_name(model)

    def _score(self, score: str) -> str | Earlier:
        name, _, model = score.partition("=")
        if self._names_step(model, ["train-scorer"]):
            return Earlier(model, prefix=f"{name}=")
        url, size, label = file_and_label(self._inputs(model))
        if names_function(model, url, size):
            return f"{name}={self._function(model)}"
        if size is not None:
            ending = f":{label}" if label else ""
            return f"{name}={self._files(model.removesuffix(ending))}{ending}"
        self._check_is_there(model, ["train-scorer"], "scorer")
        raise NotFoundError(f"No model is at {self._inputs(model)}. Paths start from the recipe's folder.")

    def _function(self, name: str) -> str:
        """List a function's module, and those that it imports, as far as they lie in the recipe's or this folder."""
        found = FUNCTION.fullmatch(name)
        modules = dict(_local_modules(found[1], (self._recipe.folder, os.getcwd()))) if found else {}
        if not (found and (modules or importlib.util.find_spec(found[1].partition(".")[0]))):
            raise SettingsError(f"{name} cannot be imported. Write module:function, and put module.py by the recipe.")
        self._add({path: self._versions.of(file) for path, file in modules.items()})
        self._found.function_settings.add(self._setting)
        return name

    def _add(self, files: Mapping[str, str]) -> None:
        own = self._found.files.setdefault(self._setting, {})
        own.update((printable(name), version) for name, version in files.items())

    def _add_named(self, location: str, files: Iterable[FileInfo]) -> None:
        self._add(
            {f"{public(location)}: {urls.base_name(file.url)}": self._versions.of(file) for file in sorted(files)}
        )

    def _list_inputs(self) -> None:
        values, is_import = self._found.values, self._step.command == "import"
        apart = storage.tell_apart([*values["inputs"], *values.get("val", ())])
        inputs, val = ([apart.get(url, url) for url in values.get(name, ())] for name in ("inputs", "val"))
        reading = ReadingOptions(**{name: values[name] for name in ("encoding", "read_as") if name in values})
        found = (find_token_files if is_import else find_sources)(inputs, val, reading=reading)
        for self._setting, split in (("inputs", "train"), ("val", "val")):
            if sources := [source for source in found.sources if source.split == split]:
                self._add_sources(sources, has_companions=is_import)

    def _add_sources(self, sources: Collection[Source], prefix: str = "", has_companions: bool = False) -> None:
        def versions_of(source: Source) -> Iterator[tuple[str, str]]:
            size = source.member.archive_size if source.member else source.size
            partition = "".join(f", {name}={value}" for name, value in source.partition)
            yield prefix + source.name, self._versions.of(FileInfo(source.address, size, source.stamp, 0)) + partition
            for url in companions_of(source.address) if has_companions else ():
                if file := storage.stat(url):
                    yield f"{source.name}: {urls.base_name(url)}", self._versions.of(file)

        self._add(dict(entry for source in sources for entry in versions_of(source)))

    def _on_the_hub(self, spec: str, main_files: Collection[str], purpose: str) -> str | None:
        """Name a model on the Hub with its commit. A path that exists is none."""
        url = urls.normalize(self._inputs(re.sub(r"#\d+$", "", spec)))
        if urls.scheme(spec) or storage.stat(url):
            return None
        if spec not in self._pins:
            files = ModelFiles(spec, purpose) if not os.path.exists(spec) else None
            if not (files and files.hub_id and any(map(files.locate, main_files))):
                raise NotFoundError(f"No {purpose} is at {url}. Paths start from the recipe's folder.")
            self._pins[spec] = files.hub_id
        self._add({spec: f"hub {self._pins[spec]}"})
        return self._pins[spec]

    def _earlier_steps(self, commands: Collection[str]) -> list[str]:
        steps = list(self._recipe.datasets.values())
        before = steps[: steps.index(self._step)] if self._step in steps else steps
        return [step.name for step in before if step.command in commands]

    def _names_step(self, name: str, commands: Collection[str]) -> bool:
        if name in self._earlier_steps(commands):
            self._found.uses.append(name)
            return True
        other = self._recipe.datasets.get(name)
        if other is None or storage.stat(self._inputs(name)):
            return False
        if other.command in commands:
            raise SettingsError(f"{name} is not made before {self._step.name}. Move it up, or name an earlier one.")
        raise SettingsError(f"{name} is made by {other.command}, and this needs what {' or '.join(commands)} makes.")

    def _check_is_there(self, location: str, commands: Collection[str], noun: str) -> None:
        """Take a bare word that is no file for a misspelled name."""
        if re.fullmatch(NAME + r"(\s*,.*)?", location) and not storage.stat(self._inputs(location)):
            hint = nearest(location, self._earlier_steps(commands), f"earlier {noun}s")
            hint = f"Write a list as [{location}]." if "," in location else hint
            raise SettingsError(f"{location!r} is neither an earlier {noun} nor a path beside the recipe. {hint}")


def public(location: str) -> str:
    return location if urls.is_local(location) else urls.public_url(location)


def _local_modules(name: str, folders: Collection[str]) -> Iterator[tuple[str, FileInfo]]:
    """Yield a module's file and those of all that it imports, without running any."""
    waiting, seen = [name], set()
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        paths = [name.replace(".", "/") + ending for ending in ("/__init__.py", ".py")]
        places = ((path, storage.stat(os.path.join(folder, path))) for folder in folders for path in paths)
        if found := next(((path, file) for path, file in places if file), None):
            yield found
            waiting += _imports_in(storage.read(found[1].url), os.path.dirname(found[0]).split("/"))


def _imports_in(source: bytes, package: list[str]) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # The command reports it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
