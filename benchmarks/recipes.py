"""`tokenmill mix`, and a `tokenmill build` that has nothing to do."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tokenmill
from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, ours, run

_SHARES = {"code": 0.75, "prose": 0.25}
_RECIPE = """\
output: built
datasets:
  code: {{pack: ["{code}"], tokenizer: {tokenizer}}}
  prose: {{pack: ["{prose}"], tokenizer: {tokenizer}}}
  short: {{curate: prose, max-tokens: 500}}
  long: {{curate: prose, min-tokens: 501}}
  distinct: {{curate: prose, dedup: near}}
  measured: {{annotate: distinct, measure: gopher}}
  wordy: {{curate: measured, select: gopher_words > 100}}
  some-code: {{curate: code, sample: 0.05}}
  even: {{mix: [some-code, wordy], weights: [1, 1], tokens: 20M}}
  by-length: {{mix: [short, long], weights: [1, 3], tokens: 20M}}
"""


def mix(bench: Bench) -> Iterator[Finding]:
    """For ten times the size, each dataset is named ten times, so the mixture reads and writes ten times as much."""
    tokenizer, datasets = hub_file(GPT2), [bench.scratch / "mixed" / name for name in _SHARES]
    raw = zip((bench.code, bench.prose), datasets, strict=True)
    tokens = sum(tokenmill.pack(files, output=url, tokenizer=tokenizer).tokens for files, url in raw)

    def mix_of(times: int) -> Command:
        flags = ("--weights", ",".join(map(str, [*_SHARES.values()] * times)), "--tokens", tokens * times)
        return ours("tokenmill", "mix", *datasets * times, *flags, "--output", bench.out)

    pack = ours("tokenmill", "pack", bench.code, bench.prose, "--output", bench.out, "--tokenizer", tokenizer)
    found = bench.compare({"pack": pack, "mix": mix_of(1)})
    whole, tenths = _misses(bench.out)
    once, large = found["mix"], bench.compare({"ten times": mix_of(10)}, repeats=1)["ten times"]
    yield Finding(
        "mix code and prose, 3 to 1", "a plain pack of both", once["seconds"], found["pack"]["seconds"], "s", 1
    )
    yield Finding("a share's largest miss of its weight", "the limit", round(whole), 1000, "ppm", 1)
    yield Finding("the same in any tenth of the mixture", "the limit", tenths, 20_000, "ppm", 1)
    yield Finding("mix ten times as much", "once", large["seconds"], once["seconds"], "s")
    yield Finding("its peak memory", "once", large["megabytes"], once["megabytes"], "MB", 1.1)
    for folder in (bench.out, bench.scratch / "mixed"):
        shutil.rmtree(folder)


def _misses(url: Path) -> tuple[float, float]:
    """Give the largest error of a share, in millionths of that share: in the whole mixture, and in its tenths."""
    columns = tokenmill.open_dataset(url).columns("source", "tokens")
    tokens, sources = columns["tokens"].to_numpy(), columns["source"].to_numpy()
    ends, whole, tenths = np.append(0, tokens.cumsum()), [], []
    for name, share in _SHARES.items():
        own = np.interp(np.linspace(0, ends[-1], 11), ends, np.append(0, (tokens * (sources == name)).cumsum()))
        whole.append(abs(own[-1] / ends[-1] / share - 1))
        tenths.append(np.abs(np.diff(own) * 10 / ends[-1] / share - 1).max())
    return 1e6 * max(whole), 1e6 * max(tenths)


def build(bench: Bench) -> Iterator[Finding]:
    folder = bench.scratch / "recipe"
    folder.mkdir()
    (recipe := folder / "recipe.yaml").write_text(_RECIPE.format(code=bench.code, prose=bench.prose, tokenizer=GPT2))
    run(command := ours("tokenmill", "build", recipe))
    seconds = bench.compare({"build": command})["build"]["seconds"]
    yield Finding("`build` with nothing to do, for ten datasets", "the limit", seconds, 2, "s", 1)
    imports = subprocess.run([sys.executable, "-X", "importtime", *map(str, command)], capture_output=True, check=True)
    if any(f" {library}\n".encode() in imports.stderr for library in ("apache_beam", "torch")):
        sys.exit("A build with nothing to do has imported Beam or torch.")
    shutil.rmtree(folder)
