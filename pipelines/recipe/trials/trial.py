"""A recipe's trials: which runs each needs, the checks before any of them, and its verdict."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.hashes import hash_json
from formats.machine import available_cores
from formats.storage import urls
from pipelines.recipe.file import Step, naming
from pipelines.recipe.records import read_record, write_record
from pipelines.recipe.sources import Found, public
from pipelines.recipe.trials import verdict
from pipelines.recipe.trials.held_out import HeldOut, splitting_of
from pipelines.recipe.trials.runs import Run, Score, row_length, run_all
from schemas.errors import DatasetError
from schemas.recipe import TrialArm, TrialConfig, Verdict, runner_flags
from schemas.reporter import Reporter
from schemas.units import plural


class _Model(NamedTuple):
    """One dataset and seed. Trials that train alike share the run at `url`. `record` is where its score goes."""

    seed: int
    url: str
    record: str

    def score(self) -> Score | None:
        """Read its score, unless its run is gone."""
        return read_record(self.record, Score) if storage.stat(urls.join(self.url, "run.json")) else None


class Trial:
    """In a dry run, a dataset that would be built is None, and so has no results yet."""

    def __init__(
        self, step: Step, found: Found, datasets: Sequence[Snapshot | None], held_out: Snapshot | None, output: str
    ) -> None:
        self.step, self._found, self._output = step, found, output
        self.config = config = TrialConfig(**step.values)
        with naming(step.places["judge_on"]):
            self._held_out = HeldOut(held_out, output) if held_out else None
        self._flags: dict[str, Any] = {"eval_every": 0} | runner_flags(found.values)
        known = [dataset.manifest.splits["train"].tokens for dataset in datasets if dataset]
        if not (config.tokens or config.steps):
            self._flags["tokens"] = min(known) if len(known) == len(datasets) else None
        self.datasets: dict[str, Snapshot | None] = {}
        self.seeds: dict[str, range] = {}
        uses = Counter[str]()
        for name, dataset in zip(map(public, config.train), datasets, strict=True):
            first, uses[name] = config.seed + uses[name] * config.seeds, uses[name] + 1
            label = name if uses[name] == 1 else f"{name}#{uses[name]}"  # With the same seeds, it would show no noise.
            self.datasets[label], self.seeds[label] = dataset, range(first, first + config.seeds)

    def models(self, name: str) -> list[_Model]:
        dataset = self.datasets[name]
        if dataset is None or self._held_out is None:
            return []
        flags = {key: value for key, value in self._flags.items() if not key.startswith("cache_")}
        flags |= {key: [self.step.values[key], files] for key, files in self._found.files.items() if key in flags}
        judged_on, models = hash_json([self._held_out.dataset.manifest.id, self.config.eval_tokens]), []
        for seed in self.seeds[name]:
            key = hash_json([dataset.manifest.id, flags | {"seed": seed}])[:16]
            paths = f"runs/{key}", f"records/{hash_json([key, judged_on])}.json"
            models.append(_Model(seed, *(urls.join(self._output, path) for path in paths)))
        return models

    def scores(self, name: str) -> list[Score]:
        return [score for model in self.models(name) if (score := model.score())]

    def missing_runs(self, beam_options: Sequence[str], reporter: Reporter) -> dict[str, Run]:
        """Check what is still to be trained, and list it by the place of its score. Each seed has its turn."""
        assert self._held_out
        datasets = {name: dataset for name, dataset in self.datasets.items() if dataset}
        runs: list[tuple[int, str, Run]] = []
        for name, dataset in datasets.items():
            if self._compares_tokenizers():
                self._check_tokenizer(dataset, name)
            models = [model for model in self.models(name) if not model.score()]
            if models:
                held_out = self._held_out.encoded_by(dataset.tokenizer, self.config.eval_tokens)
                self._check_no_copies(dataset, name, beam_options, reporter)
            for turn, (seed, url, record) in enumerate(models):
                title, flags = f"{self.step.name}, {name}, seed {seed}", self._flags | {"seed": seed}
                runs.append((turn, record, Run(title, url, dataset.url, held_out, flags)))
        if runs and self._held_out.dataset.manifest.kind != "text":
            self._held_out.check_fits(row_length(runs[0][2]))
        return {record: run for _, record, run in sorted(runs, key=lambda entry: entry[0])}

    def _compares_tokenizers(self) -> bool:
        return len({splitting_of(dataset.manifest.tokenizer) for dataset in self.datasets.values() if dataset}) > 1

    def _check_tokenizer(self, dataset: Snapshot, name: str) -> None:
        assert self._held_out
        mark = urls.join(self._held_out.folder, f"{dataset.manifest.tokenizer.fingerprint}.lossless")
        if not storage.stat(mark):
            self._held_out.check_spelled_by(dataset.tokenizer, name)
            storage.write(mark, b"")

    def _check_no_copies(self, dataset: Snapshot, name: str, beam_options: Sequence[str], reporter: Reporter) -> None:
        from pipelines.execute.launch import JobRequest, launch
        from pipelines.execute.runners import choose_runner
        from pipelines.job.copies import CopiesReceipt, prepare_copies

        held_out, size = self._held_out, dataset.manifest.splits["train"].bytes
        assert held_out
        if dataset.manifest.id == held_out.dataset.manifest.id and held_out.split == "train":
            raise DatasetError(f"{name} is the held-out dataset itself. Judge on another, or give it a val-fraction.")
        request = JobRequest(
            prepare_copies, (dataset.url, held_out.text_file(), held_out.folder), size, available_cores()
        )
        _, found = launch(request, choose_runner(beam_options, held_out.folder, [dataset.layout.root], True), reporter)
        if isinstance(found, CopiesReceipt) and found.first:
            (source,), (line,) = dataset.sources.place(np.array(found.first[:1]))
            judge = public(self.config.judge_on)
            raise DatasetError(
                f"{name} has {plural(found.copies, 'training document')} with a copy of the held-out text of {judge}, "
                f"so nothing was trained. The first is {dataset.sources.name[source]}, line {line}, which copies "
                f"{held_out.place_of(found.first[1])}. Train on `{{curate: {name}, decontaminate: {judge}}}` instead."
            )

    def results(self, trained: int, draws: bool) -> tuple[dict[str, TrialArm], Verdict]:
        scores = {name: self.scores(name) for name in self.datasets}
        bits = {name: [score.bits_per_byte for score in own] for name, own in scores.items()}
        arms = {
            name: TrialArm(
                bits_per_byte=own,
                mean=statistics.fmean(own) if own else None,
                spread=statistics.stdev(own) if len(own) > 1 else None,
                tokens=scores[name][0].tokens if own else None,
                epochs=scores[name][0].epochs if own else None,
                repeats=dataset.manifest.repeats if (dataset := self.datasets[name]) else None,
                seeds=list(self.seeds[name]),
                runs=[model.url for model in self.models(name)],
            )
            for name, own in bits.items()
        }
        is_whole, judge = all(len(own) == self.config.seeds for own in bits.values()), public(self.config.judge_on)
        ids = {name: dataset.manifest.id for name, dataset in self.datasets.items() if dataset}
        plot = urls.join(self._output, f"trials/{self.step.name}.svg") if draws else None
        if plot:
            storage.write(plot, verdict.plot(f"{self.step.name}, judged on {judge}", bits).encode())
        return arms, Verdict(
            judged_on=judge,
            comparisons=verdict.compare(bits, ids) if is_whole else [],
            plot=plot,
            trained=trained,
        )


def run_trials(
    trials: Sequence[Trial], dry_run: bool, beam_options: Sequence[str], reporter: Reporter
) -> tuple[dict[str, dict[str, TrialArm]], dict[str, Verdict]]:
    """Check all the trials, and only then train."""
    missing: dict[str, Run] = {}
    counts = {}
    for trial in trials:
        if dry_run:
            counts[trial] = sum(trial.config.seeds - len(trial.scores(name)) for name in trial.datasets)
            continue
        with naming(f"{trial.step.place}: {trial.step.name}"):
            own = trial.missing_runs(beam_options, reporter)
        own = {record: run for record, run in own.items() if record not in missing}
        counts[trial], missing = len(own), missing | own
    if missing:
        records = {(run.url, run.held_out): record for record, run in missing.items()}
        run_all(
            list(missing.values()), lambda run, score: write_record(records[run.url, run.held_out], score), reporter
        )
    results = {trial.step.name: trial.results(counts[trial], not dry_run) for trial in trials}
    return {name: arms for name, (arms, _) in results.items()}, {name: found for name, (_, found) in results.items()}
