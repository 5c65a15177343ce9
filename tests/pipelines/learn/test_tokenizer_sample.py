"""The text that `tokenmill train-tokenizer` trains on, and the text that it holds out."""

import csv
import gzip
import io
import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from pipelines.learn.vocabulary import coverage, reading, sample
from pipelines.learn.vocabulary.passages import Reservoir, passages_of
from schemas.errors import InputError
from tests.support import commands
from tests.support.crawls import crawl_of, gzipped, made_up_texts, words_of
from tests.support.files import SAMPLE, archive, jsonl, parquet_of, put, stories
from tests.support.reporters import Heard
from tests.support.vocabularies import sample_of, train_here, words_in


def held_out(drawn):
    return [passage for group in drawn.groups for passage in group.held_out]


def all_text(drawn):
    return [passage.decode() for passage in (*drawn.passages, *held_out(drawn))]


@pytest.fixture
def small_reads(monkeypatch):
    """Have a few megabytes read as a large corpus would be."""
    monkeypatch.setattr(sample, "_LEAST_READ", 1)
    monkeypatch.setattr(sample, "_TASK_SIZE", 100_000)
    monkeypatch.setattr(coverage, "_WINDOW", 2000)


def numbered(name, count):
    return [f"{name} {number} {'word ' * 30}" for number in range(count)]


def sorted_corpus(folder):
    put(folder / "plain.jsonl", numbered("plain", 12_000))
    put(folder / "packed.jsonl.gz", gzip.compress(jsonl(numbered("packed", 6000))))
    pyarrow.parquet.write_table(pyarrow.table({"text": numbered("table", 6000)}), folder / "table.parquet", 50)
    return folder


@given(st.lists(st.tuples(st.sampled_from(["a", " ", "\n", "字", "😀", "b c"]), st.integers(1, 5000)), max_size=5))
def test_passages_are_short_whole_characters_and_join_to_the_text(runs):
    text = "".join(part * count for part, count in runs)
    passages = list(passages_of(text.encode()))
    assert "".join(passage.decode() for passage in passages) == text
    assert all(0 < len(passage) <= 4096 for passage in passages)


@given(st.lists(st.integers(32, 400), min_size=1), st.integers(1, 2000), st.randoms())
def test_reservoirs_keep_the_lowest_keys_that_fit_however_the_work_is_divided(sizes, capacity, rng):
    passages = [bytes([key % 256]) * size for key, size in enumerate(sizes)]
    parts, whole = [Reservoir(capacity) for _ in range(3)], Reservoir(capacity)
    for key in rng.sample(range(len(sizes)), len(sizes)):
        rng.choice(parts).add([passages[key]], np.array([key], float), 0)
    for part in parts:
        whole.merge(part.choice())
    fitting = sum(sum(sizes[: count + 1]) <= capacity for count in range(len(sizes)))
    assert whole.choice().passages == passages[: max(fitting, 1)]


def test_the_sample_is_bounded_and_even_over_files_and_through_each(tmp_path, small_reads):
    drawn = sample_of([sorted_corpus(tmp_path)], sample_size=300_000)
    assert 250_000 < sum(map(len, drawn.passages)) <= 300_000
    assert drawn.records < 15_000
    by_part = Counter((name, int(number) // 3000) for name, number, *_ in map(bytes.split, drawn.passages))
    assert len(by_part) == 8
    assert max(by_part.values()) < 1.5 * min(by_part.values())


def test_a_large_compressed_file_is_parsed_only_in_part(tmp_path, small_reads, monkeypatch):
    monkeypatch.setattr(reading, "_LEAST_PARSED", 10_000)
    source = put(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(numbered("a", 70_000)), 1))
    drawn = sample_of([source], sample_size=30_000)
    numbers = [int(passage.split()[1]) for passage in drawn.passages]
    assert drawn.records < 35_000
    assert max(numbers) - min(numbers) > 35_000


def test_a_rare_condition_still_fills_the_sample(tmp_path, small_reads):
    records = [{"text": text, "n": number % 20} for number, text in enumerate(numbered("a", 10_000))]
    drawn = sample_of([put(tmp_path / "a.jsonl", records)], where="n==7", sample_size=40_000)
    assert {int(text.split()[1]) % 20 for text in all_text(drawn)} == {7}
    assert sum(map(len, drawn.passages)) > 30_000


@pytest.mark.slow
def test_the_sample_follows_the_seed_and_neither_the_folder_nor_the_processes(tmp_path, small_reads, monkeypatch):
    def drawn(folder, **flags):
        found = sample_of([folder], sample_size=100_000, **flags)
        return found.passages, held_out(found), found.records

    first = drawn(sorted_corpus(tmp_path / "a"), workers=1)
    assert drawn(tmp_path / "a", seed=1)[0] != first[0]
    monkeypatch.setattr(sample, "_ALONE_SIZE", 0)
    monkeypatch.setattr(sample, "cores_for", lambda config: 3)
    assert drawn(shutil.copytree(tmp_path / "a", tmp_path / "else/where")) == first
    put(tmp_path / "a/more.jsonl", b'{"text": "a"}\n{oops\n')
    with pytest.raises(InputError, match="more.jsonl, line 2"):
        drawn(tmp_path / "a")


def test_the_default_sample_is_smaller_where_text_has_no_spaces(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_UNSPACED", 30_000)
    for name, text, least, most in (("zh", "中文かな", 25, 32), ("th", "ภาษา", 25, 32), ("ru", "яблоко", 110, 125)):
        source = put(tmp_path / f"{name}.jsonl", [f"{number} {text * 20}" for number in range(500)])
        assert least < sum(map(len, sample_of([source]).passages)) / 1000 < most
        assert sum(map(len, sample_of([source], sample_size="1MB").passages)) > 110_000


def test_held_out_text_and_its_copies_are_not_trained_on(tmp_path):
    texts = stories(400)
    put(tmp_path / "a.jsonl", texts)
    put(tmp_path / "copies.jsonl", texts[:200] * 3 + ["filler " * 50] * 2000)
    put(tmp_path / "book.jsonl", ["\n".join(stories()[400:])])
    drawn = sample_of([tmp_path])
    assert all(group.held_out for group in drawn.groups)
    assert not set(held_out(drawn)) & set(drawn.passages)
    assert len(set(drawn.passages) & {text.encode() for text in texts}) > 350


def test_val_is_measured_and_not_trained_on(tmp_path):
    texts = ["zzyzx " * 300, stories()[0]]
    result = train_here([SAMPLE / "stories.jsonl"], tmp_path, vocab_size=300, val=put(tmp_path / "v.jsonl", texts))
    assert (result.sources[1].sample_bytes, result.sources[1].held_out_bytes) == (0, len("".join(texts)))
    assert not any(b"zz" in word for word in words_in(tmp_path))


def test_many_files_are_reported_by_folder_or_together(tmp_path):
    for number, text in enumerate(stories(400)):
        put(tmp_path / f"{'wiki' if number % 4 else 'news'}/{number}.jsonl", [text])
    put(tmp_path / "extra.jsonl", stories()[400:])
    for inputs, expected in (
        ([tmp_path], [("extra.jsonl", 1), ("news/", 100), ("wiki/", 300)]),
        ([tmp_path / "wiki"], [("300 files", 300)]),
    ):
        groups = sample_of(inputs).groups
        assert [(group.name, len(group.sources)) for group in groups if group.held_out] == expected


def test_each_format_gives_the_same_text(tmp_path):
    texts, table = stories(100), io.StringIO()
    csv.writer(table).writerows([["body"], *([text] for text in texts)])
    records = jsonl({"body": text} for text in texts)
    files = {"a.csv": table.getvalue().encode("utf-16"), "a.parquet": parquet_of(body=texts), "a.jsonl": records}
    files["a.tar.gz"] = archive({"a.jsonl": records}, "w:gz")
    for name, data in files.items():
        assert sorted(all_text(sample_of([put(tmp_path / name, data)], text_field="body"))) == sorted(texts)


def test_pages_give_their_main_text_and_chats_and_pairs_their_turns(tmp_path):
    texts = made_up_texts(8)
    crawl = put(tmp_path / "a.warc.gz", gzipped(crawl_of(texts)))
    assert sorted(words_of(all_text(sample_of([crawl])))) == sorted(words_of(texts))
    chat = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]}
    assert sorted(all_text(sample_of([put(tmp_path / "c.jsonl", [chat])], kind="chat"))) == ["Me.", "Who?"]
    pair = {"prompt": "Who?", "completion": "Me."}
    assert sorted(all_text(sample_of([put(tmp_path / "p.jsonl", [pair])], kind="pairs"))) == ["Me.", "Who?"]
    with pytest.raises(InputError, match="give --kind chat"):
        sample_of([tmp_path / "c.jsonl"])


def test_removed_text_reaches_neither_the_vocabulary_nor_the_output(tmp_path, monkeypatch):
    def records(text, url="https://open.example/", consent=True):
        return [{"text": f"{story} {text * 9}", "url": url, "consent": consent} for story in stories(50)]

    source = put(
        tmp_path / "a.jsonl",
        records("Write to xqmail@xqhost.org now. ")
        + records("xqwhere ", consent=False)
        + records("xqsite ", url="https://www.closed.example/a")
        + records("xqmap "),
    )
    put(
        tmp_path / "clean.py", b"def cut(record):\n    return {**record, 'text': record['text'].replace('xqmap', '')}\n"
    )
    monkeypatch.chdir(tmp_path)
    flags = ["--where", "consent==true", "--mask", "email", "--map", "clean:cut"]
    flags += ["--block-domains", put(tmp_path / "list.txt", b"closed.example\n"), "--json"]
    result = commands.tokenmill("train-tokenizer", source, "--vocab-size", 500, "--output", "own", *flags)
    assert result.json["dropped_by"] == {"blocked": 50, "where": 50}
    assert not any(b"xq" in word for word in words_in(tmp_path / "own"))
    assert "xq" not in result.out + result.err
    train_here([source], tmp_path / "raw", vocab_size=500)
    assert {b" xqmail", b" xqwhere", b" xqsite", b" xqmap"} <= {*words_in(tmp_path / "raw")}


@pytest.mark.slow
def test_only_the_wanted_language_is_sampled(tmp_path):
    german = [f"Der alte Müller ging am {day}. Tag über die Brücke und fand dort eine Glocke." for day in range(30)]
    assert sorted(all_text(sample_of([put(tmp_path / "a.jsonl", stories(30) + german)], language="de"))) == sorted(
        german
    )


def test_a_bad_record_stops_it_or_is_counted(tmp_path):
    source, heard = put(tmp_path / "a.jsonl", jsonl(stories(200)) + b"{oops\n"), Heard()
    with pytest.raises(InputError, match="a.jsonl, line 201: .*--on-error skip"):
        sample_of([source])
    assert sample_of([source], heard, on_error="skip").rejected == 1
    assert "line 201" in heard.of("warn")[0]
    with pytest.raises(InputError, match="raise --max-rejected"):
        sample_of([source], on_error="skip", max_rejected=0.001)


def test_a_packed_dataset_is_refused_with_a_remedy_that_works(story_data, tmp_path):
    with pytest.raises(InputError, match="--to jsonl --output TEXT` and give TEXT/train"):
        train_here([story_data], tmp_path / "own", vocab_size=300)
    tokenmill.export(story_data, to="jsonl", output=tmp_path / "text")
    assert train_here([tmp_path / "text/train"], tmp_path / "own", vocab_size=300).vocab_size == 300
