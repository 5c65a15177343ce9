"""`tokenmill view` on 10 million documents. As a program, it opens a dataset's pages in turn and prints their times."""

import json
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import psutil

from benchmarks.columns import packed_pages
from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, ours, run

_OF_A_HOST = r"regexp_matches(url, '^(?:(?:\w+:)?//)?(?:[^/@]*@)?www\.site7\.example(?::\d*)?(?:[/?#]|$)', 'i')"
# In the order of a visit, with no pause between them. Each is asked for once, so none is a repeat.
_PAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "documents": ("/documents", {}),
    "their last page": ("/documents", {"page": 400_000}),
    "a document, with token borders": ("/document", {"number": 7_654_321, "borders": 1}),
    "a language's documents": ("/documents", {"where": "language = 'l7'"}),
    "a range of scores, counted": ("/documents", {"where": "score >= 1 AND score < 1.2", "all": 1}),
    "a filter on the URL": ("/documents", {"where": "url LIKE '%site7%'"}),
    "a random sample": ("/documents", {"seed": 1}),
    "sorted by score": ("/documents", {"sort": "score", "order": "descending"}),
    "their second page": ("/documents", {"sort": "score", "order": "descending", "page": 2}),
    "a search": ("/documents", {"search": "page"}),
    "a search that finds nothing": ("/documents", {"search": "no such words"}),
    "a threshold": ("/threshold", {"column": "score"}),
    "the threshold moved": ("/threshold", {"column": "score", "cut": 3.7}),
    "sorted by line": ("/documents", {"sort": "line"}),
    "a threshold on the length, by file": ("/threshold", {"column": "tokens", "by": "file"}),
    "a rare domain's bar": ("/documents", {"where": _OF_A_HOST}),
    "one URL among all": ("/documents", {"where": "url = 'https://none.example/'"}),
}
_DROP_PAGES: dict[str, tuple[str, dict[str, Any]]] = {
    "the drops of a reason": ("/drops", {"reason": "top"}),
    "one drop": ("/record", {"file": "13.parquet", "line": 400_008}),
    "a random sample of drops": ("/drops", {"seed": 1}),
}


def view(bench: Bench) -> Iterator[Finding]:
    (pages, data), small, curated = packed_pages(bench), bench.scratch / "small-shards", bench.scratch / "best-pages"
    flags = ("--tokenizer", hub_file(GPT2), "--keep-field", "*", "--shard-size", "200kB")
    run(ours("tokenmill", "pack", pages, "--output", small, *flags))
    run(ours("tokenmill", "curate", data, "--output", curated, "--top", "score=0.5"))
    bare = f"import duckdb; duckdb.sql(\"FROM '{data}/columns/*.parquet' ORDER BY score DESC LIMIT 25\").fetchall()"
    visits = {"20 shards": (data, "documents"), "200 shards": (small, "documents"), "half dropped": (curated, "drops")}
    commands: dict[str, Command] = {name: [sys.executable, "-m", __name__, *visit] for name, visit in visits.items()}
    found = bench.compare(commands | {"duckdb": [sys.executable, "-c", bare]})
    for folder in (small, curated):
        shutil.rmtree(folder)
    for name, (_, kind) in visits.items():
        figures, work = found[name], f"`view`, {name}: from the command to the overview"
        yield Finding(work, "its target", figures["overview"], 2, "s", 1)
        yield Finding(work, "DuckDB's start and 25 best rows", figures["overview"], found["duckdb"]["seconds"], "s")
        for page in _DROP_PAGES if kind == "drops" else _PAGES:
            yield Finding(f"then {page}", "its target", figures[page], 0.5, "s", 1)
        yield Finding("peak memory", "its target", figures["peak"], 1000, "MB", 1)


def _peak_megabytes(process: psutil.Process) -> float:
    """Add up the highest resident size that each process has had."""
    statuses = [open(f"/proc/{each.pid}/status").read() for each in (process, *process.children())]  # noqa: SIM115
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6


def _visit(data: str, pages: dict[str, tuple[str, dict[str, Any]]]) -> dict[str, float]:
    started, figures = time.perf_counter(), {}
    command = list(map(str, ours("tokenmill", "view", data)))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            base, _, token = process.stdout.readline().strip().partition("/?")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for name, (path, query) in {"overview": ("/", {}), **pages}.items():
                opener.open(f"{base}{path}?{urlencode(query)}&{token}").read()
                figures[name], started = time.perf_counter() - started, time.perf_counter()
            return figures | {"peak": _peak_megabytes(psutil.Process(process.pid))}
        finally:
            process.terminate()


if __name__ == "__main__":
    print(json.dumps(_visit(sys.argv[1], _DROP_PAGES if sys.argv[2] == "drops" else _PAGES)))
