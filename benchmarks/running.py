"""The loader, training, and how long things take to start."""

import json
import statistics
from collections.abc import Iterator
from itertools import islice

import msgspec
import numpy as np

from benchmarks.measure import Bench, Finding, medians, ours, peer, probe, run
from runner.models.configs import PRESETS
from tokenmill import Loader, open_dataset


def loader(bench: Bench) -> Iterator[Finding]:
    """The targets hold its speed: 30M tokens a second are more than eight H100s consume.

    litdata's inputs and targets are views of one array. Ours are separate, and the first epoch checks every block.
    """
    data, stream, chunks = bench.packed_prose(), bench.scratch / "tokens.bin", bench.scratch / "litdata"
    stream.write_bytes(b"".join(documents.tokens.tobytes() for documents in open_dataset(data).batches()))
    run(peer("litdata", "load_litdata", "write", stream, chunks))
    commands = {
        "ours": probe("loader", data),
        "litdata": peer("litdata", "load_litdata", "read", chunks),
        "numpy": probe("gather", stream),
    }
    found = bench.compare(commands)
    rates, theirs, unit = found["ours"], found["litdata"], "M tokens/s"
    two = "`Loader`, `inputs` and `targets`"
    yield Finding(f"{two}, first epoch", "litdata", rates["first"], theirs["first"], unit, 2, at_least=True)
    yield Finding(f"{two}, second epoch", "litdata", rates["second"], theirs["second"], unit)
    yield Finding(f"{two}, second epoch", "a bare numpy gather", rates["second"], found["numpy"]["rate"], unit)
    five = "`Loader`, all five fields"
    yield Finding(f"{five}, `document_mask`", "litdata", rates["masked"], theirs["first"], unit, 1, at_least=True)
    for name in ("whole", "span", "fim"):
        yield Finding(f"{five}, `{name}`", "the target", rates[name], 30, unit, 1, at_least=True)


def scale(bench: Bench) -> Iterator[Finding]:
    run(probe("huge_dataset", huge := bench.scratch / "huge"))
    commands = {"seek": probe("seek", huge), "plan": probe("plan", bench.out), "whole": probe("whole")}
    found = bench.compare(commands)
    yield Finding("first batch of 10 trillion tokens", "the limit", found["seek"]["first"], 1, "s", 1)
    yield Finding("then a seek to its last step", "the limit", found["seek"]["last"], 1, "s", 1)
    yield Finding("peak memory of both, torch included", "the limit", found["seek"]["megabytes"], 500, "MB", 1)
    yield Finding("plan 200,000 tasks", "the limit", found["plan"]["plan"], 10, "s", 1)
    yield Finding("check their files and commit", "the limit", found["plan"]["commit"], 10, "s", 1)
    yield Finding("`whole` packing of a million examples", "the limit", found["whole"]["work"], 5, "s", 1)


def record(bench: Bench) -> Iterator[Finding]:
    found = bench.compare({"long": probe("record", bench.out, 1_000_000), "short": probe("record", bench.out, 1000)})
    long, short = (1000 * found[name]["work"] for name in ("long", "short"))
    yield Finding("the metrics of 5,000 steps, after a million", "after a thousand", long, short, "ms", 1.5)


def start(bench: Bench) -> Iterator[Finding]:
    commands = {f"`{name} --help`": ours(name, "--help") for name in ("tokenmill", "runner")}
    commands["`tokenmill inspect`"] = ours("tokenmill", "inspect", bench.packed_prose())
    for name, found in bench.compare(commands, 3 * bench.repeats).items():
        yield Finding(name, "the limit", found["seconds"], 0.5, "s", 1)


def train_peer(
    bench: Bench, model: str, device: str, seq_len: int, rows: int, pass_rows: int, steps: int, is_masked: bool = False
) -> float:
    """The tokens a second of `transformers`, on the prose. It finds a row's documents by their positions."""
    batches = Loader(bench.packed_prose(), seq_len, rows, document_mask=is_masked, framework="numpy")
    np.save(path := bench.scratch / "steps.npy", [(batch.inputs, batch.positions) for batch in islice(batches, steps)])
    shape = json.dumps(msgspec.to_builtins(PRESETS[model].architecture) | {"vocab_size": batches.vocab_size})
    command = peer("compat", "train_transformers", shape, device, pass_rows, path)
    return bench.compare({"transformers": command}, 1)["transformers"]["rate"]


def cpu(bench: Bench) -> Iterator[Finding]:
    """The medians over the steps after the first third."""
    for model, rows, steps in (("tiny", 8, 12), ("small", 4, 9)):
        sizes = ("--seq-len", 256, "--batch-size", rows, "--micro-batch-size", rows, "--steps", steps)
        command = ours("runner", "train", bench.packed_prose(), "--output", bench.out, "--model", model, *sizes)
        runs = []
        for _ in range(bench.repeats):
            theirs = train_peer(bench, model, "cpu", 256, rows, rows, steps)
            bench.compare({"ours": [*command, "--device", "cpu"]}, 1)
            lines = list(map(json.loads, (bench.out / "metrics.jsonl").read_text().splitlines()))[steps // 3 : -1]
            waiting = sum(line["data_wait"] for line in lines) / sum(line["seconds"] for line in lines)
            rate = statistics.median(line["tokens_per_second"] for line in lines)
            runs.append({"rate": rate, "waiting": waiting, "theirs": theirs})
        found, work = medians(runs), f"`runner train --model {model}` on the CPU"
        yield Finding(work, "transformers", found["rate"], found["theirs"], "tokens/s", 1.1, at_least=True)
        yield Finding("its time waiting for data", "the limit", 100 * found["waiting"], 1, "%", 1)
