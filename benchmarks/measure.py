"""Run commands in turn, and take the medians of their times and of their peak memory."""

import contextlib
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HERE = Path(__file__).parent
Command = Sequence[object]
Figures = dict[str, float]


class Finding(NamedTuple):
    """`ratio` is ours over the other's, and `bound` its target: a floor if `at_least`, else a ceiling."""

    work: str
    beside: str
    ours: float
    theirs: float
    unit: str
    bound: float | None = None
    at_least: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def cells(self) -> list[str]:
        target = "" if self.bound is None else f"{'at least' if self.at_least else 'at most'} {self.bound:.3g}"
        met = self.bound is None or (self.ratio >= self.bound if self.at_least else self.ratio <= self.bound)
        ours, theirs = (f"{value:,.{0 if value >= 100 else 2}f} {self.unit}" for value in (self.ours, self.theirs))
        return [self.work, ours, self.beside, theirs, f"{self.ratio:.3g}", target + ("" if met else ": **missed**")]


@dataclass(frozen=True)
class Bench:
    """`scratch` lasts for the whole run. `out` is emptied before each command."""

    prose: Path
    code: Path
    crawl: Path
    scratch: Path
    repeats: int

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def compare(self, commands: Mapping[str, Command], repeats: int | None = None) -> dict[str, Figures]:
        """The commands alternate, since a machine's speed drifts."""
        runs: dict[str, list[Figures]] = {name: [] for name in commands}
        for _ in range(repeats or self.repeats):
            for name, command in commands.items():
                shutil.rmtree(self.out, ignore_errors=True)
                os.sync()
                runs[name].append(run(command))
                print(
                    f"  {name}: {json.dumps({key: round(value, 3) for key, value in runs[name][-1].items()})}",
                    file=sys.stderr,
                )
        return {name: medians(figures) for name, figures in runs.items()}

    def packed_prose(self) -> Path:
        if not (url := self.scratch / "prose").exists():
            run(ours("tokenmill", "pack", self.prose, "--output", url, "--tokenizer", hub_file(GPT2)))
        return url


GPT2 = "openai-community/gpt2"


def medians(runs: Sequence[Figures]) -> Figures:
    return {key: statistics.median(figures[key] for figures in runs) for key in runs[0]}


def hub_file(repository: str, name: str = "tokenizer.json") -> str:
    """Every tool gets the same local file, so that none is timed on the network."""
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def ours(command: str, *arguments: object) -> Command:
    return [Path(sys.executable).parent / command, *arguments]


def probe(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", "benchmarks.probes", name, *arguments]


def peer(environment: str, script: str, *arguments: object) -> Command:
    return [HERE.parent / f".venv-{environment}/bin/python", HERE / "peers" / f"{script}.py", *arguments]


def run(command: Command) -> Figures:
    """Give a process's `seconds`, the `cpu_seconds` and peak `megabytes` of it and its children, and what it prints."""
    peak, done = [0], threading.Event()

    def watch(root: Any) -> None:
        family, turn = [root], 0
        while not done.wait(0.025):
            with contextlib.suppress(psutil.Error):
                family = family if (turn := turn + 1) % 20 else [root, *root.children(recursive=True)]
                peak.append(sum(process.memory_info().rss for process in family))

    with tempfile.TemporaryFile() as errors:
        started, cpu_before = time.perf_counter(), _cpu_of_children()
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, cwd=HERE.parent
        ) as process:
            threading.Thread(target=watch, args=(psutil.Process(process.pid),), daemon=True).start()
            output = process.communicate()[0]
        seconds = time.perf_counter() - started
        done.set()
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read().decode(errors='replace')[-3000:]}")
    last = (output.splitlines() or [b""])[-1]
    figures = {"seconds": seconds, "cpu_seconds": _cpu_of_children() - cpu_before, "megabytes": max(peak) / 1e6}
    return figures | (json.loads(last) if last.startswith(b"{") else {})


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
