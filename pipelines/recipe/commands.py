"""Run one step's command into its folder, and tell what is there."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.layout import Layout
from formats.dataset.manifest import read_manifest, write_manifest
from formats.hashes import hash_file, hash_json
from formats.keywords import configure
from formats.storage import urls
from pipelines.curate.language import checked_codes
from pipelines.recipe.file import DATASET_COMMANDS, Step
from pipelines.tools.garbage import files_named_by
from schemas.errors import DatasetError, SettingsError, require_extra
from schemas.manifest import Manifest
from schemas.reporter import WarningKeeper
from schemas.results import Submission
from schemas.settings import completed
from schemas.stored import Frozen


class Made(Frozen, frozen=True, kw_only=True):
    """What a step has made. `state` covers a dataset's columns too, which its `id` does not."""

    id: str
    state: str

    @classmethod
    def of(cls, manifest: Manifest) -> "Made":
        provenance = manifest.provenance
        state = hash_json(msgspec.to_builtins([manifest.id, provenance.columns, provenance.locations]))
        return cls(id=manifest.id, state=state)


def url_in(step: Step, folder: str) -> str:
    return urls.join(folder, "model.scorer") if step.command == "train-scorer" else folder


def made_in(step: Step, folder: str, version: str | None = None) -> Made | None:
    """Tell what a step's folder has as its current version, or as another. One that has lost a file counts as none."""
    if step.command not in DATASET_COMMANDS:
        files = sorted(storage.files_in(folder))
        name = hash_json([(urls.base_name(file.url), hash_file(file.url, file.size)) for file in files])
        return Made(id=name, state=name) if files else None
    try:
        layout = Layout(folder)
        if (manifest := read_manifest(layout, version)) is None:
            return None
        needed = _paths_of(Snapshot(layout, manifest))
    except DatasetError:
        return None
    found = {file.url for file in storage.walk(folder)}
    return Made.of(manifest) if found.issuperset(map(layout.url, needed)) else None


def _paths_of(dataset: Snapshot) -> list[str]:
    """List the files that a version needs, beside its manifest."""
    paths = (url.removeprefix(dataset.layout.url("")) for url in files_named_by(dataset.layout, dataset.manifest))
    return [path for path in dict.fromkeys(paths) if not path.startswith(("manifests/", "signatures/"))]


def make_current(folder: str, version: str) -> None:
    write_manifest(Layout(folder), Snapshot.open(f"{folder}#{version}").manifest)


def check_step(step: Step, values: Mapping[str, Any]) -> None:
    """Check what takes a library: a step's languages, and its tokenizer unless an earlier step is to train that."""
    if "languages" in values:
        require_extra("web", "Identifying languages", "langcodes")
        checked_codes(values["languages"], None)
    if isinstance(values.get("tokenizer"), str):
        from formats.tokenizer.resolve import resolve_tokenizer
        from pipelines.encode.choice import choose_tokenizer

        located = {name: values[name] for name in ("tokenizer", "chat_template") if name in values}
        config: Any = completed(step.config_type, {**step.values, **located, "output": "output"})
        if step.command == "pack":
            choose_tokenizer(config, lambda message: None)
        else:
            resolve_tokenizer(config.tokenizer, eos=config.eos)


def run_step(
    step: Step, values: Mapping[str, Any], folder: str, beam_options: Sequence[str], reporter: WarningKeeper
) -> None:
    """The folder is that of the step's settings, so what the command replaces there came of earlier inputs."""
    if step.command == "annotate":
        _copy_dataset(Snapshot.open(values["url"]), Layout(folder))
        config: Any = configure(step.config_type, {**values, "url": folder})
    else:
        config = configure(step.config_type, {**values, "output": url_in(step, folder), "overwrite": True})
    if step.command == "train-tokenizer":
        from pipelines.learn.vocabulary.process import train_tokenizer

        train_tokenizer(config, reporter)
    elif step.command == "train-scorer":
        require_extra("curate", "`train-scorer`", "numba", "pyarrow")
        from pipelines.learn.scorer.train import train_scorer

        train_scorer(config, reporter)
    else:
        from pipelines.submit import run_job

        if isinstance(run_job(config, beam_options, reporter), Submission):
            raise SettingsError("A recipe waits for each job. Leave out Beam's --dry_run and --template_location.")


def _copy_dataset(dataset: Snapshot, layout: Layout) -> None:
    """`annotate` works in place, and the earlier dataset must stay as it is. On one disk, the files are linked."""
    list(storage.in_parallel(partial(_copy_file, dataset.layout, layout), _paths_of(dataset), layout.root, threads=8))
    write_manifest(layout, dataset.manifest)


def _copy_file(source: Layout, target: Layout, path: str) -> None:
    if not (storage.stat(target.url(path)) or _link(source.url(path), target.url(path))):
        source.copy_to(target, path)


def _link(source: str, target: str) -> bool:
    if not (storage.is_local(source) and storage.is_local(target)):
        return False
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.link(source, target)
    except OSError:  # They are on two disks, or on one that has no links.
        return False
    return True
