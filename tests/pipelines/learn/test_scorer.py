"""`train-scorer`: what it learns, what it says of that, and its file."""

import json
import random
from itertools import product

import numpy as np
import pytest

import tokenmill
from pipelines.learn.scorer import sources
from tests.support.curation import VOCABULARY, edited, made_up, made_up_chinese
from tests.support.files import CHATML_FLAGS, ROOT, SAMPLE, SENTENCEPIECE, put
from tests.support.scorers import DISLIKED, LIKED, annotate, column, leaning, packed, plain_scores, train
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

GOOD, BAD = [leaning(seed, LIKED) for seed in range(200)], [leaning(seed, DISLIKED) for seed in range(200, 400)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorer")
    return folder, train(folder, GOOD, BAD, "--json").json


def again(folder, output, *flags):
    return command("train-scorer", "--good", folder / "good", "--bad", folder / "bad", "--output", output, *flags)


def test_its_auc_is_that_on_new_documents(trained, tmp_path):
    folder, result = trained
    texts = [leaning(seed, words) for words in (LIKED, DISLIKED) for seed in range(1000, 1300)]
    assert annotate(packed(tmp_path / "new", texts), f"q={folder}/scorer").ok
    scores = column(tmp_path / "new", "q")
    auc = np.mean([good > bad for good, bad in product(scores[:300], scores[300:])])
    assert result["auc"] == pytest.approx(auc, abs=0.03)
    assert auc > 0.97
    assert np.median(scores[:300]) > 0.5 > np.median(scores[300:])
    assert (result["better_than_chance"], result["warnings"], result["held_out"]) == (True, [], 400)
    assert "correlation" not in result
    for key, words in (("good_ngrams", LIKED), ("bad_ngrams", DISLIKED)):
        assert all(any(phrase["text"].strip() in word for word in words) for phrase in result[key][:5])


def test_a_seed_gives_one_file_and_no_other_file_is_replaced(trained, tmp_path):
    folder, result = trained
    assert again(folder, tmp_path / "same", "--json").json["auc"] == result["auc"]
    assert (tmp_path / "same").read_bytes() == (folder / "scorer").read_bytes()
    assert "What raises a score" in again(folder, tmp_path / "same").ok.out
    again(folder, tmp_path / "same", "--seed", 1).refused("another scorer", "--overwrite")
    assert again(folder, tmp_path / "same", "--seed", 1, "--overwrite").ok
    assert (tmp_path / "same").read_bytes() != (folder / "scorer").read_bytes()
    again(folder, folder / "good.jsonl", "--overwrite").refused("no scorer")
    again(folder, folder / "good").refused("a folder")
    again(folder, f"{tmp_path}/new/").refused("new/quality.scorer")


def test_scores_follow_the_format_for_documents_of_any_length(trained, tmp_path):
    scorer = trained[0] / "scorer"
    texts = ["a", GOOD[0], "the " * 70_000, made_up(0, 70_000), made_up_chinese(0), f"{GOOD[0]} " * 20]
    assert annotate(packed(tmp_path / "data", texts), f"q={scorer}").ok
    documents = [ids[:-1].tolist() for ids in tokenmill.open_dataset(tmp_path / "data")]
    scores = column(tmp_path / "data", "q")
    assert len(documents[2]) > 2**16
    assert scores == pytest.approx(plain_scores(scorer, documents), abs=1e-12)
    assert scores[-1] == pytest.approx(scores[1], abs=0.05), "repeating a text gains nothing"


def test_the_golden_scorer_gives_its_scores(tmp_path):
    expected = json.loads((ROOT / "tests/golden/scorer-scores.json").read_text())
    assert annotate(packed(tmp_path / "data", list(expected)), f"q={ROOT}/tests/golden/1.scorer").ok
    assert column(tmp_path / "data", "q") == pytest.approx(list(expected.values()), abs=1e-12)


@pytest.mark.parametrize("copy", [str, lambda text: edited(text, 0.01, text).upper()], ids=["exact", "near"])
def test_copies_do_not_make_chance_look_like_skill(tmp_path, copy):
    sides = [[made_up(seed) for seed in range(start, start + 100)] for start in (0, 100)]
    result = train(tmp_path, *([*side, *map(copy, side), *side] for side in sides), "--json")
    assert 0.35 < result.json["auc"] < 0.65
    assert not result.json["better_than_chance"]
    assert result.json["duplicates"] > 390
    assert "no better than chance" in result.err
    assert "no better than chance" in annotate(tmp_path / "good", f"q={tmp_path}/scorer").ok.err


def test_a_footer_shows_as_one_phrase(tmp_path):
    footer = "Copyright Example Press. Alle Rechte vorbehalten. 版权所有"
    good, bad = [f"{made_up(seed, 80)}\n{footer}" for seed in range(80)], [made_up(seed, 95) for seed in range(80, 160)]
    result = train(tmp_path, good, bad, "--json").json
    assert footer in result["good_ngrams"][0]["text"]
    assert (result["good_ngrams"][0]["in_good"], result["good_ngrams"][0]["in_bad"]) == (1, 0)
    assert any(footer in warning and "--max-line-repeats" in warning for warning in result["warnings"])


def test_a_length_is_named(tmp_path):
    result = train(
        tmp_path, *([made_up(seed + size, size) for seed in range(150)] for size in (400, 20)), "--json"
    ).json
    assert result["length_alone"] == 1
    assert "length alone" in result["warnings"][0]


def test_a_column_is_learned_where_it_is_filled_and_on_its_scale(tmp_path):
    chance = random.Random(0)
    grades = [chance.randint(0, 5) for _ in range(1500)]
    records = [
        {"text": leaning(seed, LIKED, grade / 10), "meta": {"grade": grade if seed % 2 else None}}
        for seed, grade in enumerate(grades)
    ]
    data = packed(tmp_path / "data", records, "--keep-field", "meta", "--shard-size", "40kB")
    result = tokenmill.train_scorer(data, column="meta.grade", output=tmp_path / "scorer")
    assert (result.documents, result.auc, result.warnings) == (750, None, [])
    assert annotate(data, f"learned={tmp_path}/scorer").ok
    learned, unseen = np.array(column(data, "learned")[::2]), np.array(grades[::2])
    assert result.correlation == pytest.approx(np.corrcoef(learned.argsort().argsort(), unseen)[0, 1], abs=0.03)
    assert result.correlation > 0.85
    assert np.abs(learned - unseen).mean() < 0.7
    assert len(set(learned)) > 740
    documents = [ids[:-1].tolist() for ids in tokenmill.open_dataset(data)]
    assert column(data, "learned") == pytest.approx(plain_scores(tmp_path / "scorer", documents), abs=1e-9)


def test_a_sample_comes_from_all_over_a_sorted_dataset_and_spares_the_small_side(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_SHARDS", 8)
    words = [VOCABULARY[start : start + 5] for start in (40, 45, 50)]
    bad = packed(tmp_path / "bad", [leaning(n, words[n // 1000], 0.4) for n in range(3000)], "--shard-size", "20kB")
    good = packed(tmp_path / "good", GOOD[:60])
    result = tokenmill.train_scorer(good=good, bad=bad, output=tmp_path / "scorer", tokens=30_000)
    assert result.tokens == pytest.approx(30_000, rel=0.1)
    assert annotate(bad, f"q={tmp_path}/scorer").ok
    assert np.mean(np.reshape(column(bad, "q"), (3, -1)) < 0.5, axis=1).min() > 0.95
    assert annotate(good, f"q={tmp_path}/scorer").ok
    assert min(column(good, "q")) > 0.5


@pytest.mark.slow
def test_special_tokens_are_no_other_tokenizer(trained, tmp_path):
    """So chats can be the good examples for a corpus of plain text."""
    scorer = f"q={trained[0]}/scorer"
    assert pack(SAMPLE / "chats.jsonl", tmp_path / "chats", "--kind", "chat", *CHATML_FLAGS, "--score", scorer).ok
    sides = ("--good", tmp_path / "chats", "--bad", trained[0] / "bad", "--bad", trained[0] / "good")
    assert command("train-scorer", *sides, "--output", tmp_path / "s", "--json").json["auc"] == 1
    plain = packed(tmp_path / "plain", GOOD, "--score", scorer)
    bare = packed(tmp_path / "bare", GOOD, "--eos", "none", "--score", scorer)
    assert column(plain, "q") == column(bare, "q")


def test_another_tokenizer_is_refused(trained, tmp_path):
    folder = trained[0]
    for name, flags, options in (("a", (), {"tokenizer": SENTENCEPIECE}), ("b", ("--lowercase",), {})):
        other = packed(tmp_path / name, BAD, *flags, **options)
        annotate(other, f"q={folder}/scorer").refused("another tokenizer", "train-scorer")
        sides = ("--good", folder / "good", "--bad", other)
        command("train-scorer", *sides, "--output", tmp_path / "s").refused("different tokenizers")


@pytest.mark.slow
def test_tokens_without_their_tokenizer_can_be_learned_and_scored(tmp_path):
    chance = random.Random(0)
    for name, top in (("good", 60), ("bad", 90)):
        source = put(tmp_path / f"{name}.jsonl", [{"input_ids": chance.sample(range(1, top), 30)} for _ in range(50)])
        tokenmill.import_(source, output=tmp_path / name, vocab_size=70_000, eos_id=0)
    assert again(tmp_path, tmp_path / "scorer", "--json").json["auc"] > 0.99
    assert annotate(tmp_path / "good", f"q={tmp_path}/scorer").ok
    assert min(column(tmp_path / "good", "q")) > 0.5


def test_a_damaged_or_later_file_is_refused(trained, tmp_path):
    content, chance, data = (trained[0] / "scorer").read_bytes(), random.Random(0), trained[0] / "good"
    for place in [0, 16, 17, 18, 30, 60, *chance.sample(range(len(content)), 4)]:
        for damaged in (content[:place], content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]):
            annotate(data, f"q={put(tmp_path / 'scorer', damaged)}").refused(tmp_path / "scorer")
    later = put(tmp_path / "scorer", content.replace(b"scorer 1 ", b"scorer 2 "))
    annotate(data, f"q={later}").refused("format 2", "later release")


def test_what_cannot_be_learned_is_refused(trained, tmp_path):
    folder, output = trained[0], ("--output", tmp_path / "scorer")
    records = [{"text": text, "same": 1, "name": "x", "few": 1 if n < 3 else None} for n, text in enumerate(GOOD)]
    data = packed(tmp_path / "data", records, "--keep-field", "*")
    for name, cause in {"same": "throughout", "name": "of numbers", "few": "3 documents", "nope": "only:"}.items():
        command("train-scorer", data, "--column", name, *output).refused(cause)
    for flags in ((data,), ("--good", data), (data, "--column", "same", "--bad", data), ()):
        command("train-scorer", *flags, *output).refused("either --good")
    command("train-scorer", "--good", folder / "good.jsonl", "--bad", data, *output).refused("tokenmill pack")
    train(tmp_path, GOOD[:3] * 20, BAD).refused("--good gives 3 documents")
    again(folder, tmp_path / "scorer", "--tokens", 1).refused("--tokens")
    assert not (tmp_path / "scorer").exists()
