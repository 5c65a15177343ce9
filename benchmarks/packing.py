"""`tokenmill pack` and `verify`."""

import gzip
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.measure import GPT2, HERE, Bench, Command, Finding, hub_file, ours, peer, probe, run


def pack(bench: Bench, source: Path, tokenizer: str | None = None, *flags: object) -> Command:
    return ours("tokenmill", "pack", source, "--output", bench.out, "--tokenizer", tokenizer or hub_file(GPT2), *flags)


def files_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.jsonl"))


def tenth(bench: Bench) -> Path:
    """A tenth of the code corpus's bytes: its largest record, then the others in a fixed stride."""
    if not (folder := bench.scratch / "tenth").exists():
        lines = [line for path in files_of(bench.code) for line in path.read_bytes().splitlines(keepends=True)]
        chosen = [lines.pop(max(range(len(lines)), key=lambda at: len(lines[at])))]
        room = (sum(map(len, lines)) + len(chosen[0])) // 10 - len(chosen[0])
        for line in (line for start in range(10) for line in lines[start::10]):
            if len(line) <= room:
                chosen.append(line)
                room -= len(line)
        folder.mkdir()
        (folder / "tenth.jsonl").write_bytes(b"".join(chosen))
    return folder


def _without_huge_pages(command: Command) -> Command:
    """Make fresh memory cost a page fault for each 4 kB, as it does on many machines. It needs Linux."""
    disable = "assert not ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"  # PR_SET_THP_DISABLE, which children inherit.
    return [
        sys.executable,
        "-S",
        "-c",
        f"import ctypes, os, sys; {disable}; os.execv(sys.argv[1], sys.argv[1:])",
        *command,
    ]


def code(bench: Bench) -> Iterator[Finding]:
    gigatoken = peer("gigatoken", "pack_gigatoken", hub_file(GPT2), bench.code, bench.out)
    found = bench.compare(
        {
            "ours": pack(bench, bench.code),
            "gigatoken": gigatoken,
            "ours, small pages": _without_huge_pages(pack(bench, bench.code)),
            "gigatoken, small pages": _without_huge_pages(gigatoken),
            "reference": pack(bench, bench.code, None, "--engine", "reference"),
            "tenth": pack(bench, tenth(bench)),
        }
    )
    for key, unit, bounds in (("seconds", "s", (0.8, 11)), ("megabytes", "MB", (0.5, 1.5))):
        work = "pack code" + ", peak memory" * (unit == "MB")
        yield Finding(work, "gigatoken", found["ours"][key], found["gigatoken"][key], unit, bounds[0])
        yield Finding(work, "a tenth of it", found["ours"][key], found["tenth"][key], unit, bounds[1])
    our_time, their_time = (found[f"{name}, small pages"]["seconds"] for name in ("ours", "gigatoken"))
    yield Finding("pack code, without huge pages", "gigatoken", our_time, their_time, "s", 0.8)
    yield Finding(
        "pack code, `--engine reference`",
        "gigatoken",
        found["reference"]["seconds"],
        found["gigatoken"]["seconds"],
        "s",
        1.5,
    )


def prose(bench: Bench) -> Iterator[Finding]:
    commands = {
        "ours": pack(bench, bench.prose),
        "gigatoken": peer("gigatoken", "pack_gigatoken", hub_file(GPT2), bench.prose, bench.out),
        "datatrove": peer("datatrove", "pack_datatrove", hub_file(GPT2), bench.prose, bench.out),
        "reference": pack(bench, bench.prose, None, "--engine", "reference"),
    }
    found = {name: figures["seconds"] for name, figures in bench.compare(commands).items()}
    yield Finding("pack prose", "gigatoken", found["ours"], found["gigatoken"], "s", 1.3)
    yield Finding("pack prose", "datatrove, 2 workers", found["ours"], found["datatrove"], "s", 1 / 15)
    yield Finding(
        "pack prose, `--engine reference`", "datatrove, 2 workers", found["reference"], found["datatrove"], "s"
    )


def tokenizers(bench: Bench) -> Iterator[Finding]:
    files = {
        "T5": (hub_file("google-t5/t5-small", "spiece.model"), 1.15),
        "SmolLM2": (hub_file("HuggingFaceTB/SmolLM2-135M-Instruct"), 1.0),
    }
    for name, (path, bound) in files.items():
        found = bench.compare(
            {"ours": probe("tasks", path, bench.prose, bench.out), "library": probe("library", path, bench.prose)}
        )
        work = f"pack prose with {name}'s tokenizer, start-up aside"
        yield Finding(work, "its library, from memory", found["ours"]["work"], found["library"]["work"], "s", bound)


def codecs(bench: Bench) -> Iterator[Finding]:
    folders = {name: bench.scratch / name for name in ("gzip", "zstd", "Parquet", "one gzip", "one gzip of a tenth")}
    for folder in folders.values():
        folder.mkdir()
    with open(folders["one gzip"] / "all.jsonl.gz", "wb") as joined:
        for path in files_of(bench.code):
            data = path.read_bytes()
            (folders["gzip"] / f"{path.name}.gz").write_bytes(member := gzip.compress(data, 6))
            joined.write(member)
            (folders["zstd"] / f"{path.name}.zst").write_bytes(pyarrow.Codec("zstd", 3).compress(data, asbytes=True))
            table = pyarrow.Table.from_pylist(list(map(json.loads, data.splitlines())))
            pyarrow.parquet.write_table(table, folders["Parquet"] / f"{path.stem}.parquet", row_group_size=1000)
    (folders["one gzip of a tenth"] / "tenth.gz").write_bytes(gzip.compress(files_of(tenth(bench))[0].read_bytes(), 6))
    found = bench.compare({name: pack(bench, folder) for name, folder in {"plain": bench.code, **folders}.items()})
    for name in list(folders)[:4]:
        yield Finding(
            f"pack code as {name}", "plain JSONL", found[name]["seconds"], found["plain"]["seconds"], "s", 1.4
        )
    whole, part = (found[name]["megabytes"] for name in ("one gzip", "one gzip of a tenth"))
    yield Finding("pack code as one gzip, peak memory", "one gzip of a tenth", whole, part, "MB", 1.5)
    for folder in folders.values():
        shutil.rmtree(folder)


def tiny_files(bench: Bench) -> Iterator[Finding]:
    """The bundled sample's records, of about 300 bytes each, a hundred times over."""
    lines = (HERE.parent / "examples/sample/stories.jsonl").read_bytes().splitlines(keepends=True)
    folder, whole = bench.scratch / "tiny", bench.scratch / "tiny.jsonl"
    for copy in range(100):
        (subfolder := folder / f"{copy:03}").mkdir(parents=True)
        for number, line in enumerate(lines):
            (subfolder / f"{number:03}.jsonl").write_bytes(line)
    whole.write_bytes(b"".join(lines) * 100)
    found = bench.compare({"files": pack(bench, folder), "one file": pack(bench, whole)})
    work = f"pack {100 * len(lines):,} files of one record"
    yield Finding(work, "the same records in one file", found["files"]["seconds"], found["one file"]["seconds"], "s", 3)
    shutil.rmtree(folder)


def verify(bench: Bench) -> Iterator[Finding]:
    data = bench.scratch / "code"
    run(ours("tokenmill", "pack", bench.code, "--output", data, "--tokenizer", hub_file(GPT2)))
    hashing = [sys.executable, Path(__file__).parent / "peers/hash_files.py", data / "shards"]
    found = bench.compare({"ours": ours("tokenmill", "verify", data), "hashing": hashing}, 3 * bench.repeats)
    yield Finding(
        "`tokenmill verify` on code",
        "reading and hashing the files",
        found["ours"]["seconds"],
        found["hashing"]["seconds"],
        "s",
        1.5,
    )
    shutil.rmtree(data)
