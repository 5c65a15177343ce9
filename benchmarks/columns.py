"""Columns: what keeping them costs, a cut on a stored measure, a query, and a long list of domains."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from benchmarks.measure import GPT2, Bench, Finding, hub_file, ours, run
from benchmarks.packing import pack

_DOCUMENTS, _FILES, _DOMAINS = 10_000_000, 20, 5_000_000
_GROUPING = "SELECT language, floor(score) AS score, count(*), sum(tokens) FROM documents GROUP BY ALL"


def kept_fields(bench: Bench) -> Iterator[Finding]:
    """The corpus has two fields beside its text, so a copy of it gets a third."""
    code = bench.scratch / "code-with-fields"
    code.mkdir()
    for path in sorted(bench.code.glob("*.jsonl")):
        with path.open("rb") as lines, (code / path.name).open("wb") as copy:
            copy.writelines(b'{"size": %d, %s' % (len(line), line.lstrip()[1:]) for line in lines)
    fields = [part for name in ("id", "source", "size") for part in ("--keep-field", name)]
    found = bench.compare({"plain": pack(bench, code), "fields": pack(bench, code, None, *fields)})
    shutil.rmtree(code)
    yield Finding(
        "pack code, three fields kept", "a plain pack", found["fields"]["seconds"], found["plain"]["seconds"], "s", 1.15
    )


def stored_measure(bench: Bench) -> Iterator[Finding]:
    measured, kept = bench.scratch / "measured", bench.scratch / "kept"
    run(
        ours(
            "tokenmill", "pack", bench.code, "--output", measured, "--tokenizer", hub_file(GPT2), "--measure", "gopher"
        )
    )
    cut = ("curate", measured, "--where", "gopher_words >= 200", "--output")
    run(ours("tokenmill", *cut, kept))
    copy = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', kept / "shards", bench.out]
    found = bench.compare({"curate": ours("tokenmill", *cut, bench.out), "copy": copy})
    for folder in (measured, kept):
        shutil.rmtree(folder)
    work, beside = "curate code on a stored measure", "`cp` and `sync` of the kept shards"
    yield Finding(work, beside, found["curate"]["seconds"], found["copy"]["seconds"], "s", 1.5)


def _write_pages(folder: Path) -> None:
    """Pages of one word, each with a URL of its own, one of 100 languages, and a score."""
    folder.mkdir()
    chance, count = np.random.default_rng(0), _DOCUMENTS // _FILES
    for number in range(_FILES):
        hosts, paths = (
            pa.array(chance.integers(0, limit, count)).cast(pa.string()) for limit in (_DOMAINS * 10, 2**60)
        )
        columns = {
            "text": pa.repeat("page", count),
            "url": pc.binary_join_element_wise("https://www.site", hosts, ".example/", paths, ""),
            "language": pa.array([f"l{code}" for code in range(100)]).take(chance.integers(0, 100, count)),
            "score": chance.random(count) * 5,
        }
        pyarrow.parquet.write_table(pa.table(columns), folder / f"{number:02}.parquet")


def packed_pages(bench: Bench) -> tuple[Path, Path]:
    """Give the folder of 10 million pages, and their dataset."""
    pages, data = bench.scratch / "pages", bench.scratch / "packed-pages"
    if not data.exists():
        _write_pages(pages)
        run(ours("tokenmill", "pack", pages, "--output", data, "--tokenizer", hub_file(GPT2), "--keep-field", "*"))
    return pages, data


def queries(bench: Bench) -> Iterator[Finding]:
    (pages, data), domains = packed_pages(bench), bench.scratch / "domains.txt"
    on_files = _GROUPING.replace(", sum(tokens)", "").replace("documents", f"'{pages}/*.parquet'")
    bare = f"import duckdb; duckdb.sql({on_files!r}).fetchall()"
    found = bench.compare(
        {"query": ours("tokenmill", "query", data, _GROUPING), "duckdb": [sys.executable, "-c", bare]}
    )
    work = "a grouping query over 10 million documents"
    yield Finding(work, "its target", found["query"]["seconds"], 2, "s", 1)
    yield Finding(work, "DuckDB on the raw Parquet", found["query"]["seconds"], found["duckdb"]["seconds"], "s")
    yield Finding(f"{work}, peak memory", "its target", found["query"]["megabytes"], 1000, "MB", 1)

    domains.write_text("".join(f"site{number}.example\n" for number in range(_DOMAINS)))
    one = bench.scratch / "one-domain.txt"
    one.write_text("site1.example\n")
    (page := bench.scratch / "page.jsonl").write_text('{"text": "page", "url": "https://other.example/"}\n')
    found = bench.compare({path.stem: pack(bench, page, None, "--block-domains", path) for path in (domains, one)})
    many, few = (figures["seconds"] for figures in found.values())
    yield Finding("pack a page, 5 million domains blocked", "one domain", many, few, "s")
