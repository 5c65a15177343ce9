"""From a crawl to tokens: speed beside datatrove, growth, and how right the extractors, language and filters are.

articles.warc.gz has the pages of Zyte's article extraction benchmark, and handbook.warc.gz those of the Debian
handbook's editions. truth.jsonl has each page's `url`, with the benchmark's `text` or its `edition`. The rules of
extraction were tuned with the articles in view. datatrove's removal of repeated text is off, as the runs read copies.
"""

import gzip
import json
import re
import shutil
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import tokenmill
from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, peer, run, write_texts
from benchmarks.packing import pack

_STEPS = "--language en --filter gopher --filter repetition --mask email --mask ip --dedup near".split()  # noqa: SIM905
_FINEWEB = [part for name in ("gopher", "repetition", "c4", "fineweb") for part in ("--filter", name)]
_RATE, _SNIPPET = "pages a CPU-second", 100
_RESPONSE, _PAYLOAD_TYPE = b"WARC-Type: response\r\n", b"WARC-Identified-Payload-Type: text/html\r\n"


def _copies(bench: Bench, name: str, count: int) -> Path:
    """Write a WARC several times, with the type of each page as Common Crawl states it.

    Without that header datatrove guesses the type, and passes over more than half of the articles.
    """
    path = bench.scratch / f"{name}-{count}" / f"{name}.warc.gz"
    if path.exists():
        return path
    path.parent.mkdir()
    rest, members = memoryview((bench.crawl / path.name).read_bytes()), list[bytes]()
    while rest:
        member = zlib.decompressobj(wbits=31)
        record = member.decompress(part := rest[: 1 << 20])
        rest = rest[len(part) - len(member.unused_data) :]
        members.append(gzip.compress(record.replace(_RESPONSE, _RESPONSE + _PAYLOAD_TYPE, 1), 6))
    path.write_bytes(b"".join(members) * count)
    return path


def _truths(bench: Bench, key: str) -> dict[str, str]:
    rows = map(json.loads, (bench.crawl / "truth.jsonl").read_bytes().splitlines())
    return {row["url"]: row[key] for row in rows if key in row}


def _extracted(bench: Bench, name: str, extractor: str) -> dict[str, str]:
    shutil.rmtree(bench.out, ignore_errors=True)
    run(pack(bench, bench.crawl / f"{name}.warc.gz", None, "--extract", extractor))
    data = tokenmill.open_dataset(bench.out)
    urls = data.columns("url")["url"].to_pylist()
    return {url: data.decode(data[number][:-1]) for number, url in enumerate(urls)}


def crawl_speed(bench: Bench) -> Iterator[Finding]:
    """A rate is that of the copies that a long run has over a short one, which leaves the start-up aside.

    Tokenmill's short run has three, since a pack of under 16 MB does not load gigatoken.
    """

    def tokenmill_on(count: int, extractor: str) -> Command:
        return pack(bench, _copies(bench, "articles", count), None, *_STEPS, "--extract", extractor, "--workers", 1)

    def datatrove_on(count: int, extractor: str) -> Command:
        folder = _copies(bench, "articles", count).parent
        return peer("datatrove", "crawl_datatrove", hub_file(GPT2), folder, bench.out, extractor)

    runs = {
        "fast": (tokenmill_on, "fast", 3, 53),
        "datatrove": (datatrove_on, "trafilatura", 1, 4),
        "precise": (tokenmill_on, "precise", 3, 9),
        "datatrove with resiliparse": (datatrove_on, "resiliparse", 1, 4),
    }
    bench.compare({"compiling the loops": tokenmill_on(1, "fast")}, repeats=1)
    found = bench.compare(
        {f"{name} {count}": on(count, how) for name, (on, how, *counts) in runs.items() for count in counts}
    )
    pages = len(_truths(bench, "text"))
    rates = {
        name: (most - few) * pages / (found[f"{name} {most}"]["cpu_seconds"] - found[f"{name} {few}"]["cpu_seconds"])
        for name, (_, _, few, most) in runs.items()
    }
    work = "the articles' WARC to curated tokens"
    yield Finding(work, "datatrove", rates["fast"], rates["datatrove"], _RATE, 20, at_least=True)
    yield Finding(f"{work}, `--extract precise`", "datatrove", rates["precise"], rates["datatrove"], _RATE, 2, True)
    yield Finding(work, "datatrove with resiliparse", rates["fast"], rates["datatrove with resiliparse"], _RATE)


def crawl_growth(bench: Bench) -> Iterator[Finding]:
    commands = {str(count): pack(bench, _copies(bench, "handbook", count), None, *_STEPS) for count in (1, 10)}
    bench.compare({"compiling the loops": commands["1"]}, repeats=1)
    one, ten = bench.compare(commands).values()
    work = "ten times the handbook's WARC"
    yield Finding(work, "the WARC itself", ten["seconds"], one["seconds"], "s", 11)
    yield Finding(f"{work}, peak memory", "the WARC itself", ten["megabytes"], one["megabytes"], "MB", 1.1)


def _f1(truths: dict[str, str], texts: dict[str, str]) -> float:
    """The article benchmark's score: precision and recall of word 4-grams, each a mean over the pages."""

    def ngrams(text: str) -> Counter[tuple[str, ...]]:
        words = re.findall(r"\w+", text)
        return Counter(tuple(words[start : start + 4]) for start in range(max(len(words) - 3, bool(words))))

    pairs = [(ngrams(truth), ngrams(texts.get(url, ""))) for url, truth in truths.items()]
    precision = statistics.mean((true & found).total() / found.total() for true, found in pairs if found)
    recall = statistics.mean((true & found).total() / true.total() for true, found in pairs if true)
    return statistics.harmonic_mean([precision, recall])


def _snippets(bench: Bench) -> Iterator[tuple[str, str]]:
    """Yield a language and the start of a line: of each long one that is in one edition alone, or in the English."""
    editions = _truths(bench, "edition")
    by_line: dict[str, set[str]] = {}
    for url, text in _extracted(bench, "handbook", "fast").items():
        for line in text.splitlines():
            if len(line) >= _SNIPPET and line[0].isalpha() and line.endswith((".", "。")):
                by_line.setdefault(line, set()).add(editions[url].partition("-")[0])
    english = {word for line, found in by_line.items() if "en" in found for word in line.lower().split()}
    for line, found in by_line.items():
        words = line[:_SNIPPET].lower().split()
        is_translated = len(found) == 1 and 2 * sum(len(word) for word in words if word in english) < _SNIPPET
        if "en" in found or is_translated:
            yield "en" if "en" in found else found.pop(), line[:_SNIPPET]


def crawl_quality(bench: Bench) -> Iterator[Finding]:
    from pipelines.curate.languages.codes import language_code

    articles = {extractor: _extracted(bench, "articles", extractor) for extractor in ("fast", "precise")}
    for extractor, target in (("fast", 0.93), ("precise", 0.96)):
        score = 100 * _f1(_truths(bench, "text"), articles[extractor])
        yield Finding(f"F1 on the articles, `--extract {extractor}`", "the best", score, 100, "%", target, True)

    languages, snippets = zip(*_snippets(bench), strict=True)
    shutil.rmtree(bench.out)
    run(pack(bench, write_texts(bench.scratch / "snippets.jsonl", list(snippets)), None, "--measure", "language"))
    found = tokenmill.open_dataset(bench.out).columns("language")["language"].to_pylist()
    right = sum(code == language_code(language) for code, language in zip(found, languages, strict=True))
    yield Finding("the language of 100 characters is right", "all of them", right, len(found), "texts", 0.99, True)

    editions = _truths(bench, "edition")
    handbook = [text for url, text in _extracted(bench, "handbook", "fast").items() if editions[url] == "en-US"]
    texts = [*articles["fast"].values(), *articles["precise"].values(), *handbook]
    source = write_texts(bench.scratch / "extracted.jsonl", texts)
    shutil.rmtree(bench.out)
    run(pack(bench, source, None, *_FINEWEB))
    kept = set(tokenmill.open_dataset(bench.out).columns("line")["line"].to_pylist())
    run(peer("datatrove", "curate_texts", "datatrove_fineweb", source, bench.scratch))
    theirs = json.loads((bench.scratch / "datatrove_fineweb.json").read_text())
    agreeing = sum((line in kept) == is_kept for line, is_kept in enumerate(theirs, 1))
    yield Finding("FineWeb's four filters agree with datatrove", "all pages", agreeing, len(texts), "pages", 0.99, True)
