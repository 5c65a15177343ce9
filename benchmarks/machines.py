"""`tokenmill pack` on more cores, and on an object store."""

import shutil
from collections.abc import Iterator

from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, peer, probe
from benchmarks.s3_server import serving
from formats.machine import available_cores

_MOST_CORES = 16
_DELAY = 0.03  # Seconds, added to each request.


def _timed_pack(source: object, output: object, workers: int) -> Command:
    flags = ("--output", output, "--tokenizer", hub_file(GPT2), "--workers", workers)
    return probe("command", "pack", source, *flags)


def cores(bench: Bench) -> Iterator[Finding]:
    """The serial part is all of a pack but its tasks. Amdahl's law then bounds what more cores can bring."""
    count = min(available_cores(), _MOST_CORES)
    commands = {
        "one": _timed_pack(bench.code, bench.out, 1),
        "all": _timed_pack(bench.code, bench.out, count),
        "gigatoken": peer("gigatoken", "pack_gigatoken", hub_file(GPT2), bench.code, bench.out),
    }
    one, many, theirs = bench.compare(commands).values()
    linear, serial = f"one worker's time over {count}", one["seconds"] - one["tasks"]
    yield Finding(f"pack code on {count} cores", linear, many["seconds"], one["seconds"] / count, "s", 1 / 0.8)
    yield Finding(f"its tasks alone on {count} cores", linear, many["tasks"], one["tasks"] / count, "s", 1 / 0.8)
    if count == _MOST_CORES:
        yield Finding(f"pack code on {count} cores", "gigatoken", many["seconds"], theirs["seconds"], "s", 1.0)
    yield Finding("its serial part", "one worker's time", serial, one["seconds"], "s")


def s3(bench: Bench) -> Iterator[Finding]:
    """With one worker, the server and the transfers have another core, as they have where the store is elsewhere."""
    shutil.copytree(bench.code, source := bench.scratch / "bucket/code")
    with serving(bench.scratch, _DELAY) as client:
        for workers, name in ((available_cores(), "all cores"), (1, "one worker")):
            remote = [*client, *_timed_pack("s3://bucket/code", f"s3://{bench.out.name}/data", workers)]
            on_s3, local = bench.compare({"S3": remote, "disk": _timed_pack(source, bench.out, workers)}).values()
            work = f"pack code from and to S3, {name}"
            yield Finding(work, "on a disk", on_s3["seconds"], local["seconds"], "s", 1.4)
            yield Finding("its tasks alone", "on a disk", on_s3["tasks"], local["tasks"], "s")
    shutil.rmtree(source)
