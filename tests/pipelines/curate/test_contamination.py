"""Decontamination, against a plain search, and benchmarks as people have them."""

import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tokenmill
from pipelines.curate import benchmark_items
from pipelines.curate.contamination import NO_ITEM, QuoteIndex
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import words_of
from tests.support.commands import pack
from tests.support.curation import made_up, made_up_chinese, reasons_of, rewrapped, texts_of
from tests.support.files import jsonl, put

LONG, MIDDLING, SHORT = made_up(1, 30), made_up(2, 9), made_up(3, 7)
ITEMS = [{"id": number, "question": text, "answer": "yes"} for number, text in enumerate([LONG, MIDDLING, SHORT])]


def within(quote, seed):
    return f"{made_up(100 + seed, 20)} 1 {quote} 2 {made_up(200 + seed, 20)}"


def part(text, start, stop):
    return " ".join(text.split()[start:stop])


TEXTS = [
    within(quote, seed)
    for seed, quote in enumerate([part(LONG, 5, 17), part(LONG, 5, 18), MIDDLING, part(MIDDLING, 0, 8), SHORT])
]


def test_the_index_finds_what_a_plain_search_finds():
    chance = random.Random(0)
    items, texts = (
        [" ".join(chance.choices("abc", k=chance.randint(0, most))) for _ in range(300)] for most in (25, 80)
    )
    quotes = [
        {part(item, at, at + 13) for at in range(max(len(item.split()) - 12, 1))} if len(item.split()) >= 8 else set()
        for item in items
    ]
    found = QuoteIndex(items).quoted_items(words_of(Texts.of(texts)), np.arange(len(texts)))
    for text, item in zip(texts, found, strict=True):
        quoted = [number for number, its_quotes in enumerate(quotes) if any(quote in text for quote in its_quotes)]
        assert item in (quoted or [NO_ITEM])
    assert 20 < np.sum(found != NO_ITEM) < 280


def test_13_words_go_and_a_shorter_item_only_whole(tmp_path):
    source, bench = put(tmp_path / "in.jsonl", TEXTS), put(tmp_path / "test.jsonl", ITEMS)
    result = pack(source, tmp_path / "out", "--decontaminate", bench)
    assert "1 of the benchmarks' 3 items" in result.ok.err
    assert result.json["settings"]["curation"][0]["benchmarks"]["unchecked"] == 1
    assert [(drop.line, drop.reason, drop.item.file, drop.item.line) for drop in tokenmill.drops(tmp_path / "out")] == [
        (2, "contaminated", "test.jsonl", 1),
        (3, "contaminated", "test.jsonl", 2),
    ]
    assert tokenmill.why(tmp_path / "out", "in.jsonl:3").item_text == MIDDLING


def test_a_quote_is_found_in_any_dress_and_validation_keeps_its_own(tmp_path):
    chinese = made_up_chinese(1, 20)
    bench = put(tmp_path / "bench.jsonl", [{"turns": [{"content": LONG}]}, {"problem": chinese}])
    source = put(tmp_path / "in.jsonl", [rewrapped(LONG).upper(), f"前言{chinese[:6]}，{chinese[6:13]}。", made_up(5)])
    assert pack(source, tmp_path / "out", "--decontaminate", bench, "--val", put(tmp_path / "v.jsonl", [LONG])).ok
    assert (texts_of(tmp_path / "out"), texts_of(tmp_path / "out", "val")) == ([made_up(5)], [LONG])


def test_a_pairs_input_is_found_though_its_target_follows_at_once(tmp_path):
    source = put(tmp_path / "in.jsonl", [{"inputs": text, "targets": "Yes"} for text in (MIDDLING, made_up(9))])
    assert pack(source, tmp_path / "out", "--kind", "pairs", "--decontaminate", put(tmp_path / "b.jsonl", ITEMS)).ok
    assert reasons_of(tmp_path / "out") == {1: "contaminated"}


def table(separator, above=""):
    rows = [ITEMS[0].keys(), *(item.values() for item in ITEMS)]
    return (above + "".join(separator.join(map(str, row)) + "\r\n" for row in rows)).encode()


def parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([item | {"image": b"\xff\xd8"} for item in ITEMS]), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "b.json": lambda: json.dumps(ITEMS, indent=2).encode(),
    "b.jsonl.gz": lambda: gzip.compress(jsonl(ITEMS)),
    "b.parquet": parquet,
    "b.tsv": lambda: table("\t"),
    "titled.csv": lambda: table(";", "\ufeffMy benchmark, 2024\r\n\r\n"),
}


@pytest.mark.parametrize("fields", [(), ("--decontaminate-field", "question")])
@pytest.mark.parametrize("name", FILES)
def test_a_benchmark_may_have_any_format(tmp_path, name, fields):
    bench = put(tmp_path / name, FILES[name]())
    result = pack(put(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", "--decontaminate", bench, *fields)
    assert "1 of the benchmarks' 3 items" in result.ok.err
    assert list(reasons_of(tmp_path / "out")) == [2, 3]


def test_only_the_named_fields_count_and_each_file_needs_one_of_them(tmp_path):
    put(tmp_path / "bench/a.jsonl", [{"question": MIDDLING, "context": LONG}])
    put(tmp_path / "bench/b.jsonl", [{"task": {"prompt": made_up(7, 10)}}])
    source, flags = put(tmp_path / "in.jsonl", [*TEXTS, made_up(7, 10)]), ("--decontaminate", tmp_path / "bench")
    question, prompt, typo = (("--decontaminate-field", name) for name in ("question", "task.prompt", "promt"))
    pack(source, tmp_path / "out", *flags, *question).refused("b.jsonl, line 1", "fields found: task.prompt")
    pack(source, tmp_path / "out", *flags, *question, *prompt, *typo).refused("'promt'", "question, context")
    assert pack(source, tmp_path / "out", *flags, *question, *prompt).ok
    assert list(reasons_of(tmp_path / "out")) == [3, 6]


def test_a_benchmark_that_would_go_unchecked_is_refused(tmp_path, monkeypatch):
    def refused(name, data, *words):
        pack(
            put(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", "--decontaminate", put(tmp_path / name, data)
        ).refused(*words)
        assert not (tmp_path / "out").exists()

    refused("broken.jsonl", jsonl(ITEMS) + b"{oops\n", "broken.jsonl, line 4", "not valid JSON")
    refused("empty.jsonl", b"", "has no item")
    refused("bare.csv", f"{LONG},A\n{MIDDLING},B\n".encode(), "lack its header row")
    monkeypatch.setattr(benchmark_items, "_MOST_TEXT", 1000)
    refused("large.jsonl", ITEMS * 10, "over 1.0 kB of text")
