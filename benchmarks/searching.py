"""`tokenmill find`. As a script, with a dataset and a number of cores, it prints the rate of some phrases."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator

from benchmarks.measure import GPT2, Bench, Finding, hub_file, ours, run
from benchmarks.packing import files_of
from formats.dataset import Snapshot
from formats.machine import available_cores
from formats.search import pattern_for, scan

_PHRASES = ("Permission is hereby granted", "def __init__(self", "return None", "of the people", "on a cold day in May")
_COPIES = 4  # Of the code corpus, for a dataset that takes seconds to search.


def find(bench: Bench) -> Iterator[Finding]:
    copies, data, cores = bench.scratch / "copies", bench.scratch / "searched", available_cores()
    copies.mkdir()
    for number in range(_COPIES):
        for path in files_of(bench.code):
            shutil.copy(path, copies / f"{number}-{path.name}")
    run(ours("tokenmill", "pack", copies, "--output", data, "--tokenizer", hub_file(GPT2)))
    shutil.rmtree(copies)
    grep = ["grep", "--count", "--fixed-strings", _PHRASES[0], *files_of(bench.code) * _COPIES]
    run(grep)  # Both start from a warm cache.
    script = [sys.executable, "-m", "benchmarks.searching", data]
    found = bench.compare(
        {
            "one": [*script, 1],
            "all": [*script, cores],
            "command": ours("tokenmill", "find", data, _PHRASES[0]),
            "grep": grep,
        }
    )
    for name, machine in (("one", "one core"), ("all", f"{cores} cores")):
        for key, phrases in (("rate", "five phrases"), ("slowest", "the slowest of them"), ("word", "the word `the`")):
            work, bound = f"find {phrases}, on {machine}", None if key == "word" else 1
            yield Finding(work, "the target", found[name][key], 400, "M tokens/s a core", bound, at_least=True)
    yield Finding(
        "`tokenmill find`", "grep on the raw text", found["command"]["seconds"], found["grep"]["seconds"], "s"
    )
    shutil.rmtree(data)


def main(url: str, cores: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    snapshot = Snapshot.open(url)

    def seconds_for(text: str) -> float:
        pattern, started = pattern_for(text, snapshot.tokenizer, url, print), time.perf_counter()
        for _ in scan(snapshot, "train", pattern, lambda size: None):
            pass
        return time.perf_counter() - started

    work = snapshot.manifest.splits["train"].tokens / cores / 1e6
    seconds = list(map(seconds_for, _PHRASES))
    rates = {"rate": work * len(seconds) / sum(seconds), "slowest": work / max(seconds)}
    print(json.dumps(rates | {"word": work / seconds_for("the")}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
