"""`tokenmill mix`, and a `tokenmill build` that has nothing to do."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tokenmill
from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, ours, run
from benchmarks.packing import files_of, tenth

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
    folder, tokenizer = bench.scratch / "mixed", hub_file(GPT2)
    some_prose = folder / "prose.jsonl"
    folder.mkdir()
    lines = [line for path in files_of(bench.prose) for line in path.read_bytes().splitlines(keepends=True)]
    some_prose.write_bytes(b"".join(lines[::10]))

    def mix_of(size: str, code: Path, prose: Path) -> Command:
        datasets = [folder / size / name for name in _SHARES]
        packs = [
            tokenmill.pack(raw, output=url, tokenizer=tokenizer)
            for raw, url in zip((code, prose), datasets, strict=True)
        ]
        flags = ("--weights", ",".join(map(str, _SHARES.values())), "--tokens", sum(each.tokens for each in packs))
        return ours("tokenmill", "mix", *datasets, *flags, "--output", bench.out)

    found = bench.compare(
        {
            "tenth": mix_of("tenth", tenth(bench), some_prose),
            "pack": ours("tokenmill", "pack", bench.code, bench.prose, "--output", bench.out, "--tokenizer", tokenizer),
            "mix": mix_of("whole", bench.code, bench.prose),
        }
    )
    work = "mix code and prose, 3 to 1"
    yield Finding(work, "a plain pack of both", found["mix"]["seconds"], found["pack"]["seconds"], "s", 1)
    yield Finding(
        "its peak memory", "a tenth of both", found["mix"]["megabytes"], found["tenth"]["megabytes"], "MB", 1.1
    )
    whole, tenths = _misses(bench.out)
    yield Finding("its shares' largest miss of their weights", "the limit", whole, 1000, "ppm", 1)
    yield Finding("the same in any tenth of its tokens", "the limit", tenths, 20_000, "ppm", 1)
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
