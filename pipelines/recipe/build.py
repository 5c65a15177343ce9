"""Go through a recipe's steps in order, and make those that the output does not have yet.

A step's settings and models name its folder, so an edit leaves the earlier result where going back will find it. New
raw files keep the folder, where the command appends. A record of each build says which version its inputs gave.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from formats import storage
from formats.dataset import Snapshot
from formats.hashes import hash_json
from formats.imports import importing_from
from formats.storage import urls
from pipelines.recipe import lock as locking
from pipelines.recipe.commands import Made, check_step, made_in, make_current, run_step, url_in
from pipelines.recipe.file import DATASET_COMMANDS, Recipe, Step, key_of, naming, read_recipe
from pipelines.recipe.records import read_record, write_record
from pipelines.recipe.sources import Earlier, Finder, Found, Versions, public
from pipelines.recipe.trials.held_out import HeldOut
from pipelines.recipe.trials.trial import Trial, run_trials
from schemas.errors import InputError, SettingsError, TokenmillError, require_extra
from schemas.recipe import BuildResult, BuiltDataset, Lock, LockedStep
from schemas.reporter import WarningKeeper
from schemas.stored import Frozen

_PRIVATE_KEYS = ("block-domains", "mask", "map", "where")


class _Record(Frozen, frozen=True, kw_only=True):
    """What a lock's entry gave in this output, and a hash of what else it `read`: columns, and Tokenmill's version."""

    made: Made
    read: str


@dataclass(frozen=True)
class _Done:
    """A step that has had its turn. In a dry run, one that would be built has `made` nothing."""

    folder: str
    url: str
    made: Made | None


def build(
    location: str, dry_run: bool, update_lock: bool, beam_options: Sequence[str], reporter: WarningKeeper
) -> BuildResult:
    recipe = read_recipe(location)
    if urls.is_http(recipe.output):
        raise SettingsError(f"The output {recipe.output} is read-only, as all HTTP is. Give a path, s3:// or gs://.")
    with importing_from(recipe.folder):
        return _Build(recipe, dry_run, update_lock, beam_options, reporter).run()


class _Build:
    def __init__(
        self, recipe: Recipe, dry_run: bool, update_lock: bool, beam_options: Sequence[str], reporter: WarningKeeper
    ) -> None:
        self._recipe, self._dry_run, self._update_lock = recipe, dry_run, update_lock
        self._beam_options, self._reporter = beam_options, reporter
        self._locked = self._written = locking.read_lock(recipe, update_lock)
        self._libraries, self._versions = locking.library_versions(), Versions(recipe.output)
        self._finder = Finder(recipe, self._versions, {} if update_lock else locking.hub_pins(self._locked))
        self._entries: dict[str, LockedStep] = {}
        self._done: dict[str, _Done] = {}

    def run(self) -> BuildResult:
        recipe = self._recipe
        found = {name: self._finder.find(step) for name, step in recipe.datasets.items()}
        for_trials = {name: self._finder.find(step) for name, step in recipe.trials.items()}
        self._check_files(found, for_trials)
        self._check_tools(found)
        if not self._dry_run:
            self._versions.save()
        datasets = {}
        for name, step in recipe.datasets.items():
            with naming(f"{step.place}: {name}"):
                datasets[name] = self._dataset(step, found[name])
        trials = [self._trial(step, for_trials[name]) for name, step in recipe.trials.items()]
        entries = {
            name: locking.entry_of(recipe.trials[name], each, self._entries) for name, each in for_trials.items()
        }
        for name, entry in entries.items():
            self._note_as_own(recipe.trials[name], entry)
        self._write_lock(self._entries, entries)
        results, verdicts = run_trials(trials, self._dry_run, self._beam_options, self._reporter)
        return BuildResult(
            datasets=datasets,
            trials=results,
            verdicts=verdicts,
            lock=locking.lock_path(recipe),
            dry_run=self._dry_run,
            warnings=self._reporter.warnings,
        )

    def _check_files(self, found: dict[str, Found], for_trials: dict[str, Found]) -> None:
        differences = [
            *self._foreign_differences(self._recipe.datasets, found, self._locked.datasets),
            *self._foreign_differences(self._recipe.trials, for_trials, self._locked.trials),
        ]
        if differences and not self._update_lock:
            heading = f"The files here are not those of {locking.lock_path(self._recipe)}:"
            remedy = "Get the locked files, or build from these with --update-lock."
            raise InputError("\n".join([heading, *differences, remedy]))

    def _check_tools(self, found: dict[str, Found]) -> None:
        """Find now what would stop a late step. A tokenizer is slow to load, so one that has served is not."""
        if self._recipe.trials and not self._dry_run:
            require_extra("all", "A trial", "torch", "numba", "apache_beam")
        for name, step in self._recipe.datasets.items():
            if not self._is_own(step, locking.entry_of(step, found[name], self._locked.datasets)):
                with naming(f"{step.place}: {name}"):
                    check_step(step, found[name].values)

    def _foreign_differences(
        self, steps: dict[str, Step], found: dict[str, Found], locked: dict[str, LockedStep]
    ) -> Iterator[str]:
        """List the files that are not as locked. Where this output has built the locked ones, a change is an edit."""
        for name, step in steps.items():
            if name in locked and not self._is_own(step, locked[name]):
                for change in locking.changed_files(locked[name], locking.entry_of(step, found[name], {})):
                    yield f"  {step.place}: {name}: {change}"

    def _dataset(self, step: Step, found: Found) -> BuiltDataset:
        entry = locking.entry_of(step, found, self._entries)
        folder, reason = self._folder(step, found, entry), self._reason(step, entry, found)
        url, used = url_in(step, folder), [self._done[name].made for name in found.uses]
        states = [each and each.state for each in used]
        states += [Made.of(dataset.manifest).state for dataset in found.datasets.values()]
        read = hash_json([states, self._libraries.get("tokenmill")])
        record = read_record(self._record_url(step, entry), _Record)
        before = self._as_recorded(step, folder, record.made) if record and record.read == read else None
        made, is_checked = before, bool(before and found.function_settings)
        if is_checked:
            reason = "its function may give other results"
        elif record and record.read != read and None not in used:
            reason = "the columns that it reads have changed, or Tokenmill has"
        if not self._dry_run and (is_checked or not before):
            self._reporter.note(f"{step.name}: {'checking' if is_checked else 'building'}, since {reason}.")
            made = self._make(step, found, folder)
            write_record(self._record_url(step, entry), _Record(made=made, read=read))
            self._warn_of_earlier_builds(step, entry)
        self._done[step.name] = _Done(folder, url, made)
        if made:
            self._entries[step.name] = msgspec.structs.replace(entry, id=made.id)
            self._check_id(step, entry, made, record.made.id if record else None)
            self._write_lock(self._written.datasets | self._entries, self._written.trials)
        is_built = made is None or made != before
        if not is_built:
            reason = f"would be checked, since {reason}" if is_checked and self._dry_run else "up to date"
        return BuiltDataset(url=url, id=made.id if made else None, built=is_built, reason=reason)

    def _folder(self, step: Step, found: Found, entry: LockedStep) -> str:
        settings = step.settings
        may_change = {"inputs", "val", *found.function_settings}
        models = {
            key_of(settings[name], step.command): files
            for name, files in found.files.items()
            if name not in may_change and settings[name].extra["names"] != "dataset"
        }
        used = [urls.base_name(self._done[name].folder) for name in sorted(found.uses)]
        name = hash_json([step.command, entry.settings, models, used])[:12]
        return urls.join(self._recipe.output, f"datasets/{step.name}/{name}")

    def _reason(self, step: Step, entry: LockedStep, found: Found) -> str:
        """Say why a step would have to be built."""
        before = self._locked.datasets.get(step.name)
        if before is None:
            return "it is new"
        changes = [*locking.changed_settings(before, entry), *locking.changed_files(before, entry)]
        changes += [
            f"{name} {'has changed' if name in entry.uses else 'is built anew'}"
            for name in dict.fromkeys(found.uses)
            if name in before.uses and before.uses[name] != entry.uses.get(name)
        ]
        return "; ".join(changes) or "the output does not have it as it is locked"

    def _as_recorded(self, step: Step, folder: str, made: Made) -> Made | None:
        """Find what an earlier build has made, and make it the current version again if it is not."""
        if made_in(step, folder) == made:
            return made
        if step.command not in DATASET_COMMANDS or made_in(step, folder, made.id) != made:
            return None
        if not self._dry_run:
            make_current(folder, made.id)
        return made

    def _make(self, step: Step, found: Found, folder: str) -> Made:
        run_step(step, self._values(step, found), folder, self._beam_options, self._reporter)
        made = made_in(step, folder)
        if made is None or self._finder.find(step).files != found.files:
            raise InputError("Its files changed while it was built. Run the command again.")
        return made

    def _values(self, step: Step, found: Found) -> dict[str, Any]:
        def value_of(value: Any) -> Any:
            if not isinstance(value, Earlier):
                return tuple(map(value_of, value)) if isinstance(value, tuple) else value
            if value.as_text:
                return HeldOut(self._dataset_of(value.name), self._recipe.output).text_file()
            is_dataset = self._recipe.datasets[value.name].command in DATASET_COMMANDS
            return value.prefix + (self._dataset_of(value.name).url if is_dataset else self._done[value.name].url)

        values = {name: value_of(value) for name, value in found.values.items()}
        if step.command == "mix" and "names" not in values:  # Its datasets' folders are named by hashes.
            names = [urls.base_name(public(url).rstrip("/")) for url in step.values["urls"]]
            numbered = [f"{number}/{name}" for number, name in enumerate(names, 1)]
            values["names"] = names if len({*names}) == len(names) else numbered
        return values

    def _dataset_of(self, name: str) -> Snapshot:
        done = self._done[name]
        assert done.made
        return Snapshot.open(f"{done.folder}#{done.made.id}")

    def _trial(self, step: Step, found: Found) -> Trial:
        def dataset(value: str | Earlier) -> Snapshot | None:
            if not isinstance(value, Earlier):
                return found.datasets[value]
            return self._dataset_of(value.name) if self._done[value.name].made else None

        datasets = list(map(dataset, found.values["train"]))
        return Trial(step, found, datasets, dataset(found.values["judge_on"]), self._recipe.output)

    def _check_id(self, step: Step, entry: LockedStep, made: Made, own_id: str | None) -> None:
        """Refuse an id that is not the locked one, although all that is locked is the same."""
        locked = self._locked.datasets.get(step.name)
        if self._update_lock or not locked or locked.id in (made.id, own_id):
            return
        if locking.key_of_entry(msgspec.structs.replace(entry, id=locked.id)) != locking.key_of_entry(locked):
            return
        libraries = [
            f"{name} is {self._libraries[name]} here and {version} there"
            for name, version in self._locked.versions.items()
            if self._libraries.get(name, version) != version
        ]
        raise TokenmillError(
            f"Its id is {made.id}, and {locking.lock_path(self._recipe)} has {locked.id} for the same settings and "
            f"files. {'; '.join(libraries) or 'The libraries that it lists are the same'}. Install the same versions, "
            "or accept this id with --update-lock."
        )

    def _warn_of_earlier_builds(self, step: Step, entry: LockedStep) -> None:
        """Say that a new removal for privacy does not reach what was built before it."""
        before = self._locked.datasets.get(step.name)
        if before is None or not self._is_own(step, before):
            return
        for key in filter(entry.settings.__contains__, _PRIVATE_KEYS):
            if (before.settings.get(key), before.files.get(key)) != (entry.settings[key], entry.files.get(key)):
                self._reporter.warn(
                    f"The earlier builds of {step.name}, and all that was made of them, still have any text that "
                    f"{key} now removes. To be rid of it, delete {self._recipe.output} and build again."
                )

    def _record_url(self, step: Step, entry: LockedStep) -> str:
        key = locking.key_of_entry(msgspec.structs.replace(entry, id=None))
        return urls.join(self._recipe.output, f"records/{hash_json([step.name, key])}.json")

    def _is_own(self, step: Step, entry: LockedStep) -> bool:
        return storage.stat(self._record_url(step, entry)) is not None

    def _note_as_own(self, step: Step, entry: LockedStep) -> None:
        if not (self._dry_run or self._is_own(step, entry)):
            write_record(self._record_url(step, entry), entry)

    def _write_lock(self, datasets: dict[str, LockedStep], trials: dict[str, LockedStep]) -> None:
        """Write it where an entry has changed, so that another machine's libraries alone change nothing."""
        if not self._dry_run and (datasets, trials) != (self._written.datasets, self._written.trials):
            self._written = Lock(versions=self._libraries, datasets=dict(datasets), trials=trials)
            locking.write_lock(self._recipe, self._written)
