"""Curation: its kernels beside datatrove and gaoya, whole jobs beside a plain pack, and how well it finds copies.

The kernels run on one thread, on every 20th document of the prose, with all code loaded and compiled. Each filter sees
each document, but datatrove's stop at their first failed rule. The peers' signatures have 112 hashes, and ours 224.

`--filter fineweb` differs from datatrove on purpose: a sentence may end before a closing quote or bracket, as in a
dictionary's "[Obs.]". A code file with an earlier like stays if that one was dropped, since a twin must be kept.
"""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import GPT2, HERE, Bench, Command, Finding, hub_file, medians, ours, peer, run, write_texts
from benchmarks.packing import files_of, pack, tenth
from pipelines.execute.pool import ALLOCATOR

_STRIDE = 20  # datatrove takes over ten minutes to filter all the prose.
_ITEMS, _ITEM_WORDS = 10_000, 40
_FILTERS = ("gopher", "repetition", "fineweb")
_RATE = "MB a CPU-second"


def _probe(name: str, *arguments: object) -> Command:
    return as_a_worker([sys.executable, "-m", "benchmarks.curation_probes", name, *arguments])


def as_a_worker(command: Command) -> Command:
    """Give a command, ours or a peer's, the allocator's settings of the local pool."""
    return ["env", *(f"{name}={value}" for name, value in ALLOCATOR.items()), *command]


def _prose_lines(bench: Bench) -> list[bytes]:
    return [line for path in files_of(bench.prose) for line in path.read_bytes().splitlines(keepends=True)]


def _items(bench: Bench) -> Path:
    """A benchmark that hardly any text quotes, so that each is read to its end: shuffled words of the prose."""
    words = [word for line in _prose_lines(bench)[::_STRIDE] for word in json.loads(line)["text"].split()]
    chance = random.Random(0)
    items = [" ".join(chance.choices(words, k=_ITEM_WORDS)) for _ in range(_ITEMS)]
    return write_texts(bench.scratch / "items.jsonl", items)


def curation_kernels(bench: Bench) -> Iterator[Finding]:
    texts, data = bench.scratch / "some-prose.jsonl", bench.scratch / "some-prose"
    texts.write_bytes(b"".join(_prose_lines(bench)[::_STRIDE]))
    run(ours("tokenmill", "pack", texts, "--output", data, "--tokenizer", hub_file(GPT2)))
    _items(bench)
    commands = {}
    for step, peers in (("minhash", ("gaoya", "datatrove")), ("filters", ("datatrove",)), ("quotes", ("datatrove",))):
        commands[step] = _probe(step, data, bench.scratch)
        commands |= {
            f"{name} {step}": as_a_worker(peer("datatrove", "curate_texts", f"{name}_{step}", texts, bench.scratch))
            for name in peers
        }
    rates = {name: figures["rate"] for name, figures in bench.compare(commands).items()}
    yield Finding("MinHash signatures", "gaoya", rates["minhash"], rates["gaoya minhash"], _RATE, 8, at_least=True)
    yield Finding("MinHash signatures", "datatrove", rates["minhash"], rates["datatrove minhash"], _RATE)
    for work, step in (("all three filters", "filters"), ("decontamination", "quotes")):
        yield Finding(work, "datatrove", rates[step], rates[f"datatrove {step}"], _RATE, 400, at_least=True)
    ours_kept, theirs_kept = (
        json.loads((bench.scratch / f"{name}.json").read_text()) for name in ("filters", "datatrove_filters")
    )
    for number, name in enumerate(_FILTERS):
        agreeing = sum(one[number] == other[number] for one, other in zip(ours_kept, theirs_kept, strict=True))
        work = f"`--filter {name}` agrees with datatrove"
        yield Finding(work, "all documents", agreeing, len(ours_kept), "documents", 0.99, at_least=True)


def first_curation(bench: Bench) -> Iterator[Finding]:
    """300 of the sample's stories, with an empty cache of compiled loops and then with what that run has left."""
    lines = (HERE.parent / "examples/sample/stories.jsonl").read_bytes().splitlines(keepends=True)
    (source := bench.scratch / "stories.jsonl").write_bytes(b"".join(lines[:300]))
    runs = []
    for number in range(bench.repeats):
        job = pack(
            bench, source, str(HERE.parent / "examples/sample/tokenizer.json"), "--filter", "gopher", "--dedup", "near"
        )
        command = ["env", f"NUMBA_CACHE_DIR={bench.scratch}/kernels-{number}", *job]
        runs.append(
            {name: found["seconds"] for name, found in bench.compare({"first": command, "second": command}, 1).items()}
        )
    seconds = medians(runs)
    yield Finding("a machine's first curation", "its second", seconds["first"], seconds["second"], "s", 4)


def curation_jobs(bench: Bench) -> Iterator[Finding]:
    near = ("--dedup", "near")
    every_stage = [
        *near,
        "--where",
        "text != none",
        "--sample",
        0.99,
        "--min-tokens",
        8,
        "--decontaminate",
        _items(bench),
    ]
    every_stage += [part for name in _FILTERS for part in ("--filter", name)]
    sample = HERE.parent / "examples/sample/stories.jsonl"
    shutil.rmtree(bench.out, ignore_errors=True)
    run(pack(bench, sample, None, *every_stage))  # So that the loops are compiled.
    found = bench.compare(
        {
            "plain": pack(bench, bench.code),
            "near": pack(bench, bench.code, None, *near),
            "every stage": pack(bench, bench.code, None, *every_stage),
            "tenth": pack(bench, tenth(bench), None, *near),
        }
    )
    seconds = {name: figures["seconds"] for name, figures in found.items()}
    work = "pack code, `--dedup near`"
    yield Finding(work, "a plain pack", seconds["near"], seconds["plain"], "s", 1.8)
    yield Finding(
        f"{work}, peak memory", "a plain pack", found["near"]["megabytes"], found["plain"]["megabytes"], "MB", 1.5
    )
    yield Finding(work, "a tenth of it", seconds["near"], seconds["tenth"], "s", 11)
    yield Finding("pack code, every stage on", "a plain pack", seconds["every stage"], seconds["plain"], "s", 2.5)


def near_duplicates(bench: Bench) -> Iterator[Finding]:
    data = bench.scratch / "deduplicated"
    run(ours("tokenmill", "pack", bench.code, "--output", data, "--tokenizer", hub_file(GPT2), "--dedup", "near"))
    counts = run([sys.executable, "-m", "benchmarks.jaccard", bench.code, data])
    shutil.rmtree(data)
    work, beside = "code files that `--dedup near` drops", "all with an earlier one at 0.8 Jaccard or more"
    yield Finding(work, beside, counts["found"], counts["alike"], "files", 0.96, at_least=True)
    yield Finding(
        "its drops under 0.7 to their twin", "all its drops", counts["unlike"], counts["drops"], "files", 0.03
    )
