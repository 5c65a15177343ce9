"""`tokenmill mix`, held against the documents of the datasets that it mixes."""

import json
import os
import random
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import tokenmill
from formats.documents import Documents
from pipelines.job.mixing import sampling
from tests.support import commands
from tests.support.curation import curate, made_up, made_up_chinese, texts_of
from tests.support.files import ROOT, SENTENCEPIECE, documents_of, folder_size, numbered, put, write_dataset
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

WEB = [{"text": made_up(seed, 5 + seed % 90), "url": f"https://a.example/{seed}", "n": seed} for seed in range(600)]
CHINESE = [{"text": made_up_chinese(seed, 5 + seed % 30), "n": seed / 2, "tags": ["汉"]} for seed in range(200)]


def mix(sources, output, *flags):
    return command("mix", *sources, "--output", output, "--json", *flags)


def rows_of(url, split="train"):
    return tokenmill.open_dataset(url, split).columns().to_pylist()


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    for name, records in (("web", WEB), ("zh", CHINESE)):
        raw = put(folder / "raw" / f"{name}.jsonl", records)
        assert pack(raw, folder / name, "--keep-field", "*", "--shard-size", "20kB").ok
    return [folder / "web", folder / "zh"]


@pytest.fixture(scope="module")
def mixed(both, tmp_path_factory):
    output = tmp_path_factory.mktemp("mixed") / "data"
    return output, mix(both, output, "--weights", "1,3", "--tokens", "100k").json


def test_each_document_keeps_its_tokens_its_origin_and_its_columns(mixed):
    output, result = mixed
    assert tokenmill.verify(output).id == result["id"]
    for text, row in zip(texts_of(output), rows_of(output), strict=True):
        record = {"web": WEB, "zh": CHINESE}[row["source"]][row["line"] - 1]
        assert (text, row["file"]) == (record["text"], f"{row['source']}.jsonl")
        assert [row[name] for name in ("url", "n", "tags")] == [record.get(name) for name in ("url", "n", "tags")]
    data = tokenmill.open_dataset(output)
    assert [tuple(data.origin(number)) for number in range(20)] == [
        (row["file"], row["line"]) for row in rows_of(output)[:20]
    ]


def test_the_shares_and_the_repeats_are_as_stated(both, mixed):
    output, result = mixed
    rows = rows_of(output)
    for source, name, wanted in zip(both, ("web", "zh"), (25_000, 75_000), strict=True):
        own, stated = [row for row in rows if row["source"] == name], result["mixture"][name]
        assert sum(row["tokens"] for row in own) == stated["tokens"] == pytest.approx(wanted, rel=1e-3)
        original = tokenmill.open_dataset(source)
        assert stated["epochs"] == stated["tokens"] / original.num_tokens
        copies = Counter(row["line"] for row in own)
        assert {copies[line + 1] for line in range(len(original))} == {int(stated["epochs"]), int(stated["epochs"]) + 1}
    assert result["mixture"]["web"]["epochs"] < 1 < result["mixture"]["zh"]["epochs"]
    assert "zh: 75.00%" in command("inspect", output).ok.out
    assert "repeated for" in command("inspect", output).out
    sources = {source.name: source.tokens for source in tokenmill.inspect(output).sources}
    assert sources == {f"{name}.jsonl": stated["tokens"] for name, stated in result["mixture"].items()}


def test_neighbours_in_a_dataset_are_not_neighbours_in_the_mixture(both, tmp_path):
    assert mix(both[:1], tmp_path).ok
    lines = [row["line"] for row in rows_of(tmp_path)]
    assert sorted(lines) == list(range(1, len(WEB) + 1))
    assert abs(np.corrcoef(lines, range(len(lines)))[0, 1]) < 0.15
    assert abs(np.corrcoef(lines[1:], lines[:-1])[0, 1]) < 0.15


def test_with_no_length_nothing_is_repeated(both, tmp_path):
    by_size = mix(both, tmp_path / "all").json
    assert [each["epochs"] for each in by_size["mixture"].values()] == [1, 1]
    assert sorted(documents_of(tmp_path / "all")) == sorted(documents_of(both[0]) + documents_of(both[1]))
    equal = mix(both, tmp_path / "equal", "--weights", "1e308,1e308").json["mixture"]
    assert equal["zh"]["epochs"] == 1
    assert equal["web"]["tokens"] == pytest.approx(equal["zh"]["tokens"], rel=1e-3)
    assert mix(both, tmp_path / "one", "--weights", "0,1").json["mixture"]["web"]["documents"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_each_tenth_has_the_shares_although_some_documents_are_huge(tmp_path, seed):
    chance, total = random.Random(seed), 2_000_000
    weights = [chance.choice([1, 2, 5]) for _ in range(3)]
    sources = []
    for number in range(3):
        lengths = [min(int(chance.paretovariate(1) * 20), 12_000) for _ in range(chance.choice([900, 4000, 20_000]))]
        shards = [Documents(np.full(sum(lengths[at::5]), number + 1), np.array(lengths[at::5])) for at in range(5)]
        sources.append(write_dataset(tmp_path / str(number), shards))
    assert mix(
        sources, tmp_path / "mix", "--weights", ",".join(map(str, weights)), "--tokens", total, "--seed", seed
    ).ok
    tokens, shares = np.concatenate(documents_of(tmp_path / "mix")), np.array(weights) / sum(weights)
    assert np.bincount(tokens)[1:] / total == pytest.approx(shares, rel=1e-3)
    for tenth in np.array_split(tokens, 10):
        assert np.bincount(tenth)[1:] / len(tenth) == pytest.approx(shares, rel=0.02)


def test_a_small_sample_favours_neither_short_documents_nor_any_shard():
    short, long = np.full(4000, 10), np.full(400, 100)
    taken = np.zeros(2)
    for seed in range(20):
        chosen = sampling.choose([short[:400], long[:40]], np.array([40_000, 40_000]), 3000, seed)
        taken += 10 * np.count_nonzero(chosen < 400), 100 * np.count_nonzero(chosen >= 400)
    assert taken / taken.sum() == pytest.approx([0.5, 0.5], abs=0.03)


def test_the_id_follows_from_the_datasets_the_shares_and_the_seed(both, mixed, tmp_path):
    moved = [shutil.copytree(source, tmp_path / name) for source, name in zip(both, "xy", strict=True)]
    flags = ("--weights", "0.25,0.75", "--tokens", "1e5", "--json", "--workers", 2)
    assert commands.tokenmill("mix", *moved, "--output", tmp_path / "a", *flags).json["id"] == mixed[1]["id"]
    assert mix(both, tmp_path / "b", *flags, "--seed", 1).ok
    assert documents_of(tmp_path / "b") != documents_of(mixed[0])
    mix(both, tmp_path / "b", *flags).refused("seed", "--overwrite")


def test_the_order_never_changes(tmp_path):
    sources = [write_dataset(tmp_path / name, numbered([[3, 9, 4, 1], [7, 2, 5]] * 20)) for name in "ab"]
    assert (
        mix(sources, tmp_path / "mix", "--weights", "3,1", "--tokens", 1500).json["id"]
        == "c315b1b18b3e6cb18645158c5da21d69"
    )


def test_the_golden_mixture_reads_as_it_was_written():
    url = ROOT / "tests/golden/mixture"
    assert {name: each.tokens for name, each in tokenmill.verify(url).mixture.items()} == {"a": 43, "b": 18}
    assert " ".join(f"{row['source']}:{row['id']}" for row in rows_of(url)) == "a:x a:1 b:1 a:1 a:x b:x a:x"
    assert tokenmill.why(url, "b.jsonl:1").copies == 4


@pytest.mark.slow
def test_a_cluster_and_an_object_store_give_the_same_id(both, mixed, s3, dask_cluster, tmp_path):
    flags = ("--weights", "1,3", "--tokens", "100k", "--json")
    beam = dask_cluster.flags
    assert commands.tokenmill("mix", *both, "--output", tmp_path, *flags, *beam).json["id"] == mixed[1]["id"]
    assert mix(both, f"{s3}/mix", *flags).json["id"] == mixed[1]["id"]
    assert mix([f"{s3}/mix"], f"{s3}/again").json["tokens"] == mixed[1]["tokens"]


def test_a_rerun_does_nothing_or_mends_and_no_copy_of_the_tokens_stays(both, tmp_path):
    first = mix(both, tmp_path, "--tokens", "1M").json
    assert folder_size(tmp_path / "jobs") < 10_000
    assert command("annotate", tmp_path, "--measure", "gopher").ok
    assert mix(both, tmp_path, "--tokens", "1M").json["tasks"]["run"] == 0
    os.remove(next((tmp_path / "shards").iterdir()))
    again = mix(both, tmp_path, "--tokens", "1M").json
    assert (again["id"], "gopher_words" in again["columns"], again["tasks"]["reused"]) == (first["id"], True, 9)
    assert command("gc", tmp_path).ok
    assert tokenmill.verify(tmp_path).id == first["id"]


def test_a_column_that_its_datasets_no_longer_have_leaves_the_mixture(tmp_path):
    raw = put(tmp_path / "raw.jsonl", WEB[:30])
    assert pack(raw, tmp_path / "all", "--keep-field", "*", "--measure", "gopher").ok
    assert pack(raw, tmp_path / "some", "--keep-field", "n").ok
    assert mix([tmp_path / "all"], tmp_path / "mix").ok
    labels = put(tmp_path / "labels.jsonl", [{"file": "raw.jsonl", "line": 1, "label": 1}])
    assert command("annotate", tmp_path / "mix", "--join", labels).ok
    assert sorted(mix([tmp_path / "some"], tmp_path / "mix").json["columns"]) == ["label", "n", "source"]


def test_what_a_loss_of_power_has_damaged_is_sent_again(both, mixed, tmp_path, monkeypatch):
    flags = ("--weights", "1,3", "--tokens", "100k")
    with monkeypatch.context() as patch:
        patch.setattr(sampling, "interleaved", mock.Mock(side_effect=KeyboardInterrupt))
        assert mix(both, tmp_path, *flags).code
    sent = max((tmp_path / "jobs").glob("*.work_parts"), key=os.path.getsize)
    sent.write_bytes(bytes(sent.stat().st_size))
    result = mix(both, tmp_path, *flags).json
    assert (result["id"], result["tasks"]["run"]) == (mixed[1]["id"], 11)


def test_validation_stays_out_of_training_although_another_dataset_trains_on_it(tmp_path):
    raw = put(tmp_path / "raw.jsonl", WEB)
    assert pack(raw, tmp_path / "split", "--val-fraction", 0.2).ok
    assert pack(put(tmp_path / "copy.jsonl", WEB[::-1]), tmp_path / "whole").ok
    result = mix([tmp_path / "split", tmp_path / "whole"], tmp_path / "mix", "--tokens", "500k").ok
    held_out = texts_of(tmp_path / "split", "val")
    assert sorted(texts_of(tmp_path / "mix", "val")) == sorted(held_out)
    assert {*texts_of(tmp_path / "mix")} == {record["text"] for record in WEB} - {*held_out}
    assert f"{len(held_out)} of the training documents of whole" in result.err


def test_two_files_of_one_name_are_told_apart_and_one_file_is_listed_once(tmp_path):
    for name, first in (("a", 0), ("b", 50)):
        assert pack(put(tmp_path / f"raw-{name}" / "part.jsonl", WEB[first : first + 50]), tmp_path / name).ok
    assert pack(put(tmp_path / "moved/part.jsonl", WEB[:50]), tmp_path / "long", "--min-tokens", 30).ok
    assert mix([tmp_path / name for name in ("a", "b", "long")], tmp_path / "mix").ok
    found = {(row["source"], row["file"]) for row in rows_of(tmp_path / "mix")}
    assert found == {("a", "1/part.jsonl"), ("b", "2/part.jsonl"), ("long", "1/part.jsonl")}
    told = tokenmill.why(tmp_path / "mix", "1/part.jsonl:50")
    assert (told.fate, told.copies, told.text[:40]) == ("kept", 2, WEB[49]["text"][:40])


def test_why_tells_each_records_copies_or_that_it_is_unused(mixed):
    output, rows = mixed[0], rows_of(mixed[0])
    copies = Counter((row["file"], row["line"]) for row in rows)
    for place in [(file, line) for file in ("web.jsonl", "zh.jsonl") for line in range(1, 15)]:
        told = tokenmill.why(output, "{}:{}".format(*place))
        assert (told.fate, told.copies) == (("kept", copies[place]) if copies[place] else ("unused", None))
        if told.copies:
            assert (rows[told.document]["line"], told.source) == (place[1], place[0].removesuffix(".jsonl"))
    assert "from zh" in command("why", output, "zh.jsonl:1").ok.out


def test_a_datasets_own_source_column_keeps_its_name(both, mixed, tmp_path):
    result = mix([mixed[0], both[0]], tmp_path, "--name", "first", "--name", "более").ok
    assert "`source_2`" in result.err
    found = {(row["source_2"], row["source"]) for row in rows_of(tmp_path)}
    assert found == {("first", "web"), ("first", "zh"), ("более", None)}


def test_a_measure_that_one_dataset_lacks_is_made_anew_by_a_filter(tmp_path):
    assert pack(put(tmp_path / "a.jsonl", WEB[:200]), tmp_path / "a", "--measure", "gopher").ok
    assert pack(put(tmp_path / "b.jsonl", WEB[200:400]), tmp_path / "b").ok
    assert pack(put(tmp_path / "ab.jsonl", WEB[:400]), tmp_path / "ab", "--filter", "gopher", *_LENIENT).ok
    assert mix([tmp_path / "a", tmp_path / "b"], tmp_path / "mix").ok
    assert curate(tmp_path / "mix", tmp_path / "cut", "--filter", "gopher", *_LENIENT).json["records"]["dropped"]
    assert sorted(texts_of(tmp_path / "cut")) == sorted(texts_of(tmp_path / "ab"))


_LENIENT = ("--filter-option", "gopher:min-stop-words=off")


def test_a_mixture_is_curated_in_its_order_with_every_drop_accounted_for(mixed, tmp_path):
    output, rows = mixed[0], rows_of(mixed[0])
    assert curate(output, tmp_path / "long", "--select", "tokens >= 40").ok
    result = curate(tmp_path / "long", tmp_path / "once", "--dedup", "exact").json
    places = [(row["file"], row["line"], row["n"]) for row in rows if row["tokens"] >= 40]
    assert [(row["file"], row["line"], row["n"]) for row in rows_of(tmp_path / "once")] == list(dict.fromkeys(places))
    assert result["dropped_by"] == {"select": len(rows) - len(places), "exact-duplicate": len(places) - len({*places})}
    records = tokenmill.query(tmp_path / "once", "SELECT file, line, n, source, tokens FROM records")
    assert Counter(map(json.dumps, records)) == Counter(
        json.dumps({key: row[key] for key in records[0]}) for row in rows
    )
    short = next(row for row in rows if row["tokens"] < 40)
    assert tokenmill.why(tmp_path / "once", f"{short['file']}:{short['line']}").reason == "select"
    by_file = tokenmill.query(tmp_path / "once", "SELECT file, sum(tokens) AS tokens FROM documents GROUP BY file")
    sources = tokenmill.inspect(tmp_path / "once").sources
    assert {source.name: source.tokens for source in sources} == {row["file"]: row["tokens"] for row in by_file}
    assert "mixture" not in result
    curate(output, tmp_path / "lines", "--max-line-repeats", 2).refused("repeats", "then mix them")
    top = curate(output, tmp_path / "top", "--top", "n=0.3").json
    assert top["tokens"] == pytest.approx(30_000, rel=0.02)


@pytest.mark.parametrize("target", ["megatron", "datatrove", "parquet"])
def test_an_export_has_the_mixture_in_its_order(mixed, tmp_path, target):
    files = tokenmill.export(mixed[0], to=target, output=tmp_path / "export").files
    flags = ("--output", tmp_path / "back", "--tokenizer", tmp_path / "export" / "tokenizer")
    assert command("import", files[0], *flags).ok
    assert documents_of(tmp_path / "back") == documents_of(mixed[0])


def test_text_and_a_published_copy_keep_the_source(mixed, tmp_path):
    (file,) = tokenmill.export(mixed[0], to="jsonl", output=tmp_path / "text").files
    with open(file) as lines:
        assert [json.loads(line)["source"] for line in lines] == [row["source"] for row in rows_of(mixed[0])]
    tokenmill.export(mixed[0], to="tokenmill", output=tmp_path / "copy")
    assert rows_of(tmp_path / "copy") == rows_of(mixed[0])


@pytest.mark.parametrize("fixture", ["chat_data", "pair_data"])
def test_masks_come_along(request, tmp_path, fixture):
    def flagged(url):
        data = tokenmill.open_dataset(url)
        documents = map(data.document, range(len(data)))
        return sorted((each.tokens.tolist(), each.targets.tolist(), each.prefix_flags().tolist()) for each in documents)

    source = request.getfixturevalue(fixture)
    assert mix([source], tmp_path).ok
    assert flagged(tmp_path) == flagged(source)


def test_shares_that_whole_documents_cannot_give_are_refused_and_more_tokens_mend_them(tmp_path):
    sources = [
        write_dataset(tmp_path / "long", numbered([[900]])),
        write_dataset(tmp_path / "short", numbered([[10] * 99])),
    ]
    mix(sources, tmp_path / "mix", "--weights", "1,1", "--tokens", 1000).refused("long would have 64%", "more --tokens")
    assert mix(sources, tmp_path / "mix", "--weights", "1,1", "--tokens", 9000).json["mixture"]["long"]["share"] == 0.5


def test_what_cannot_be_mixed_is_refused(both, chat_data, tmp_path):
    output = tmp_path / "mix"
    assert pack(put(tmp_path / "a.jsonl", WEB[:9]), tmp_path / "pieces", tokenizer=SENTENCEPIECE).ok
    assert pack(tmp_path / "a.jsonl", tmp_path / "open", "--eos", "none").ok
    mix([both[0], tmp_path / "pieces"], output).refused("vocabularies", "same tokenizer")
    mix([both[0], tmp_path / "open"], output).refused("differ in their EOS")
    mix([both[0], chat_data], output).refused("holds text", "holds chat", "runner train")
    mix(both, output, "--weights", "1,2,3").refused("3 weights for 2 datasets")
    mix(both, output, "--weights", "0,0").refused("all 0")
    mix(both, output, "--weights", "1,-1").refused("--weights")
    mix(both, output, "--tokens", "1e15").refused("10,000 times")
    mix(both, output, "--weights", "1,1e-5", "--tokens", 1000).refused("zh", "too few")
    mix(both, both[1]).refused("one of the datasets")
    mix([both[0], tmp_path / "a.jsonl"], output).refused("Pack it first")
    assert not (output / "manifest.json").exists()
