"""Decontamination, against a plain search, and benchmarks as people have them."""

import gzip
import json
import random
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tokenmill
from formats.documents import Documents
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.curate import benchmark_items
from pipelines.curate.batch import Batch, Verdicts
from pipelines.curate.contamination import NO_TEXT, Phrases, QuoteIndex
from pipelines.curate.decontaminate import Decontaminate
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import words_of
from schemas.errors import InputError
from tests.support.curation import made_up, made_up_chinese, reasons_of, rewrapped, texts_of
from tests.support.files import TOKENIZER, jsonl, put
from tests.support.without_beam import pack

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
    hashes, edges = words_of(Texts.of(items))
    long = np.flatnonzero(np.diff(edges) >= 8)
    phrases = Phrases(edges[long], edges[long + 1], long, np.zeros(len(long), bool))
    found = QuoteIndex(hashes, phrases).quoted_texts(words_of(Texts.of(texts)), np.arange(len(texts)))
    for text, item in zip(texts, found, strict=True):
        quoted = [number for number, its_quotes in enumerate(quotes) if any(quote in text for quote in its_quotes)]
        assert item in (quoted or [NO_TEXT])
    assert 20 < np.sum(found != NO_TEXT) < 280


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
    chinese = made_up_chinese(1, 40)
    bench = put(tmp_path / "bench.jsonl", [{"turns": [{"content": LONG}]}, {"problem": chinese}])
    source = put(tmp_path / "in.jsonl", [rewrapped(LONG).upper(), f"前言{chinese[:6]}，{chinese[6:23]}。", made_up(5)])
    assert pack(source, tmp_path / "out", "--decontaminate", bench, "--val", put(tmp_path / "v.jsonl", [LONG])).ok
    assert (texts_of(tmp_path / "out"), texts_of(tmp_path / "out", "val")) == ([made_up(5)], [LONG])


def test_a_pairs_input_is_found_though_its_target_follows_at_once(tmp_path):
    source = put(tmp_path / "in.jsonl", [{"inputs": text, "targets": "Yes"} for text in (MIDDLING, made_up(9))])
    assert pack(source, tmp_path / "out", "--kind", "pairs", "--decontaminate", put(tmp_path / "b.jsonl", ITEMS)).ok
    assert reasons_of(tmp_path / "out") == {1: "contaminated"}


def search(folder, items, texts, tokenizer=TOKENIZER):
    """Give the line of the item that each text quotes, or None, and the number of items that go unchecked."""
    resolved = resolve_tokenizer(str(tokenizer), needs_eos=False, warn=print)
    info, stored = benchmark_items.read_benchmarks([str(put(folder / "b.jsonl", items))], (), resolved, print)
    batch = Batch.of(Documents.of(resolved.engine.encode(texts)), resolved)
    Decontaminate({}, stored).apply(batch)
    rows = Verdicts.joined(batch.verdicts).rows
    lines = dict(zip(rows["document"].tolist(), rows["line"].tolist(), strict=True))
    return [lines.get(number) for number in range(len(texts))], info.unchecked


def test_characters_count_as_parts_of_words(tmp_path):
    long, short, too_short = made_up_chinese(1, 60), made_up_chinese(2, 14), made_up_chinese(3, 13)
    texts = [long[9:31], long[9:32], short[1:], f"前言{short}后记", too_short]
    assert search(tmp_path, [long, short, too_short], texts) == ([None, 1, None, 2, None], 1)


def test_a_run_of_numbers_is_no_evidence(tmp_path):
    days, call = " ".join(map(str, range(1, 32))), f"assert total({list(range(1, 200))}) == 19900"
    items = [call, f"{made_up(1, 9)} {days} {made_up(2, 9)}", days, "What is 48 * 77 - 30 + 55 / 17 + 9?"]
    texts = [
        f"June {days} July",
        days.replace(" ", " | "),
        call,
        items[3],
        items[3].replace("*", "+"),
        f"{made_up(1, 9)} {days}",
    ]
    assert search(tmp_path, items, texts) == ([None, None, 1, 4, None, 2], 1)


@pytest.mark.parametrize("as_field", [False, True])
def test_an_instruction_is_no_evidence_and_its_items_are_still_found(tmp_path, as_field):
    instruction, questions = made_up(1, 20), [made_up(seed, 3 + 2 * seed) for seed in range(2, 8)]
    items = [{"instruction": instruction, "q": one} if as_field else f"{instruction}\n{one}" for one in questions]
    texts = [f"{instruction} {part(questions[5], 0, 5)}", *(f"{instruction} {one}" for one in questions), questions[1]]
    assert search(tmp_path, items, texts) == ([None, None if as_field else 1, 2, 3, 4, 5, 6, 2], int(as_field))


def test_a_passage_or_a_question_that_a_few_items_have_is_evidence(tmp_path):
    passage, question, repeated = made_up(1, 80), made_up(2, 15), made_up(3, 20)
    items = [f"{passage}\n{made_up(10 + seed, 9)}" for seed in range(5)]
    items += [{"q": question, "answer": made_up(20 + seed, 20)} for seed in range(5)]
    items += [{"id": number, "q": repeated} for number in range(30)] + [made_up(50 + seed, 20) for seed in range(30)]
    assert search(tmp_path, items, [part(passage, 20, 33), question, part(repeated, 2, 15)]) == ([1, 6, 11], 0)


@pytest.mark.parametrize(
    "name",
    [
        "https://example.org/wiki/the-old-town-of-a-very-small-place?page=2&lang=en",
        "https://example.org/wiki/中华人民共和国的历史与地理以及文化",
        "quiz/high_school_world_history/test/part-a/question_of_the_day",
        "See https://example.org/wiki/the-old-town-of-a-very-small-place for more",
        "2024-01-05 12:30:45.123 +01:00",
    ],
)
def test_an_address_or_an_id_hides_no_unchecked_item(tmp_path, name):
    assert search(tmp_path, [{"q": SHORT, "source": name}, LONG], [name, LONG]) == ([None, 2], 1)


def test_a_text_is_found_across_the_parts_in_which_it_is_tokenized(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark_items, "_PART", 3000)
    book = made_up(1, 3000)
    texts = [part(book, start, start + 13) for start in range(2987)]
    assert search(tmp_path, [book], texts) == ([1] * len(texts), 0)


def test_a_tokenizer_that_loses_accents_hides_no_quote(tmp_path):
    spec = json.loads(TOKENIZER.read_text())
    spec["normalizer"] = {
        "type": "Sequence",
        "normalizers": [{"type": kind} for kind in ("NFD", "StripAccents", "Lowercase")],
    }
    items = [
        "Où est passé l'élève préféré de Noël après la fête d'été ?",
        "İşçi ılık çayını içip öğleden önce köyüne döndü mü?",
    ]
    texts = [*items, *(unicodedata.normalize("NFD", item) for item in items), MIDDLING]
    for tokenizer in (TOKENIZER, put(tmp_path / "tokenizer.json", json.dumps(spec).encode())):
        assert search(tmp_path, items, texts, tokenizer) == ([1, 2, 1, 2, None], 0)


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


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("no-bom.jsonl", jsonl(ITEMS).decode().encode("utf-16-le"), "UTF-16"),
        ("two-ways.tsv", b'id\tquestion\n1\t"a\n2\tb"\n', "can be read two ways"),
        ("lists.json", json.dumps({"data": [{"q": LONG}], "examples": [{"q": LONG}]}).encode(), "more than one way"),
    ],
    ids=range(3),
)
def test_a_benchmarks_remedy_names_no_flag_of_the_inputs(tmp_path, name, data, cause):
    source = put(tmp_path / "in.jsonl", TEXTS)
    with pytest.raises(InputError, match=f"{name}.*{cause}.*Save this benchmark's items as JSONL") as raised:
        tokenmill.check(source, tokenizer=TOKENIZER, decontaminate=[put(tmp_path / name, data)])
    assert "--" not in str(raised.value)
