"""`tokenmill train-tokenizer`: the vocabulary, the split pattern, the folder and the command."""

import json
import os
import random
import signal
from collections import Counter
from itertools import pairwise

import psutil
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from formats import storage
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.encode.accelerator import try_accelerator
from pipelines.learn.vocabulary.folder import Folder
from pipelines.learn.vocabulary.merges import learn_tokens
from pipelines.learn.vocabulary.pattern import DEFAULT_PATTERN, choose_pattern
from schemas.errors import SettingsError
from schemas.reporter import Reporter
from tests.support import commands
from tests.support.files import SAMPLE, STORIES, TOKENIZER, documents_of, library_encoder, put, stories
from tests.support.reporters import Heard
from tests.support.vocabularies import MULTILINGUAL, sample_of, train_here, words_in


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder and the JSON of one run of the command."""
    root = tmp_path_factory.mktemp("tokenizer")
    put(root / "raw/stories.jsonl", stories())
    put(root / "raw/world.jsonl", [f"{text} <|endoftext|>{n}" for n in range(60) for text in MULTILINGUAL])
    config = put(root / "settings.yaml", f"vocab-size: 700\ncompare: {TOKENIZER}\n".encode())
    result = commands.tokenmill("train-tokenizer", root / "raw", "--config", config, "--output", root / "own", "--json")
    return root / "own", result.json


@pytest.fixture(scope="module")
def loaded(made):
    tokenizer = resolve_tokenizer(str(made[0]))
    return tokenizer, try_accelerator(tokenizer, MULTILINGUAL), library_encoder(made[0] / "tokenizer.json")


def test_pack_takes_the_folder_with_no_further_flag(made, tmp_path):
    folder, result = made
    spec, texts = json.loads((folder / "tokenizer.json").read_text()), [*MULTILINGUAL, "a<|endoftext|>b"]
    assert sorted(spec["model"]["vocab"].values()) == list(range(700))
    assert (result["vocab_size"], result["special_tokens"]) == (700, {"<|endoftext|>": 699})
    assert commands.pack(put(tmp_path / "a.jsonl", texts), tmp_path / "data", tokenizer=folder).ok
    documents, encode = documents_of(tmp_path / "data"), library_encoder(folder / "tokenizer.json")
    assert documents == [[*encode(text), 699] for text in texts]
    assert documents[-1].count(699) == 1


@given(st.text() | st.text("ab \n\r\t1'é\u0301कि่😀"))
def test_any_text_round_trips_and_the_accelerator_gives_the_librarys_ids(loaded, text):
    tokenizer, accelerator, encode = loaded
    assert accelerator.encode([text])[0].tolist() == encode(text)
    assert tokenizer.decode(encode(text)) == text


def test_marks_stay_with_their_letters_and_digits_are_apart(loaded):
    assert [len(loaded[2](word)) for word in ("हिन्दी", " ภาษาไทยง่าย", "59")] == [1, 1, 2]


def test_the_report_has_each_source_beside_the_other_tokenizer(made):
    folder, result = made
    assert [row["source"] for row in result["sources"]] == ["stories.jsonl", "world.jsonl"]
    size = sum(len(text.encode()) for text in stories())
    for path, rate in (
        (folder / "tokenizer.json", result["sources"][0]["bytes_per_token"]),
        (TOKENIZER, result["sources"][0]["compared"][str(TOKENIZER)]),
    ):
        assert rate == pytest.approx(size / sum(map(len, map(library_encoder(path), stories()))), rel=0.02)
    low, high = sorted(row["bytes_per_token"] for row in result["sources"])
    assert low < result["bytes_per_token"] < high


def plain_bpe(texts, count):
    """Merge the commonest pair, and of equals the one with the lowest ids."""
    words = Counter(tuple(word.encode()) for text in texts for word in regex.findall(DEFAULT_PATTERN, text))
    tokens = [bytes([byte]) for byte in range(256)]
    while len(tokens) < count:
        pairs = Counter()
        for word, times in words.items():
            for pair in pairwise(word):
                pairs[pair] += times
        best = min(pairs, key=lambda pair: (-pairs[pair], pair))
        words = {merged(word, best, len(tokens)): times for word, times in words.items()}
        tokens.append(tokens[best[0]] + tokens[best[1]])
    return tokens, {b"".join(tokens[token] for token in word).decode(): list(word) for word in words}


def merged(word, pair, token):
    result = []
    for part in word:
        result[-1:] = [token] if (*result[-1:], part) == pair else [*result[-1:], part]
    return tuple(result)


@pytest.mark.parametrize("seed", range(4))
def test_the_vocabulary_and_the_ids_are_those_of_a_plain_bpe(tmp_path, seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices("aaabbcé  \n.'1", k=rng.randint(1, 80))) for _ in range(60)]
    source = put(tmp_path / "a.jsonl", texts)
    result = train_here([source], tmp_path / "out", vocab_size=321)
    trained_on = [passage.decode() for passage in sample_of([source]).passages]
    tokens, ids = plain_bpe(trained_on, 320)
    assert words_in(result.url)[:320] == tokens
    encode = library_encoder(tmp_path / "out/tokenizer.json")
    for text in trained_on:
        assert encode(text) == [token for word in regex.findall(DEFAULT_PATTERN, text) for token in ids[word]]


def test_special_tokens_have_ids_of_their_own_even_where_they_are_words_of_the_text(tmp_path):
    flags = {"eos": "</s>", "bos": "<s>", "special_token": ["the", "</s>", "<pad>"]}
    result = train_here([STORIES], tmp_path, vocab_size=500, **flags)
    assert result.special_tokens == {"</s>": 496, "<s>": 497, "the": 498, "<pad>": 499}
    tokenizer = resolve_tokenizer(str(tmp_path))
    assert (tokenizer.info.eos_id, tokenizer.info.bos_id, len(set(tokenizer.engine.vocabulary))) == (496, 497, 500)
    assert tokenizer.encode("the <s>other</s>").max() < 496


def test_chats_get_the_markers_and_a_template(tmp_path):
    train_here([SAMPLE / "chats.jsonl"], tmp_path / "own", vocab_size=350, kind="chat")
    assert commands.pack(SAMPLE / "chats.jsonl", tmp_path / "data", "--kind", "chat", tokenizer=tmp_path / "own").ok
    assert {348, 349} <= set(documents_of(tmp_path / "data")[0])


def test_a_run_of_one_character_makes_no_long_token():
    passages = [part.encode() * (4096 // len(part.encode())) for part in ("a", " ", "字", "\r\n", " \t")]
    with pytest.raises(SettingsError, match="--vocab-size (\\d+) or less") as refusal:
        learn_tokens(passages, 10_000, DEFAULT_PATTERN, ["<e>"], Reporter())
    most = int(regex.search("--vocab-size (\\d+)", str(refusal.value))[1])
    tokens = learn_tokens(passages, most, DEFAULT_PATTERN, ["<e>"], Reporter())
    assert len(set(tokens)) == most - 1
    assert max(map(len, tokens)) < 520


@pytest.mark.parametrize(
    "pattern", ["r50k_base", "cl100k_base", "o200k_base", r"\w+|\s+|[^\w\s]+", r"\p{N}{1,2}+|[^\n\p{N}]+$|[\s\S]"]
)
def test_another_pattern_loses_no_text(tmp_path, pattern):
    train_here([put(tmp_path / "a.jsonl", MULTILINGUAL * 9)], tmp_path / "own", vocab_size=280, split_pattern=pattern)
    tokenizer = resolve_tokenizer(str(tmp_path / "own"))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in MULTILINGUAL] == MULTILINGUAL
    assert (try_accelerator(tokenizer, MULTILINGUAL) is not None) == pattern.endswith("_base")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("gpt4", "name one of r50k_base"),
        ("(", "cannot be used"),
        (r"\p{L}+|\s+", "must match all text"),
        (r"\S+|.", r"leaves out '\\n'"),
        (r"(\w+\s?)+(?=!!)|[\s\S]", "no repeat within a repeat"),
        (r"(?s).", "use only"),
        (r"\pL+|[\s\S]", "in braces"),
        (r"[[:alpha:]]+|[\s\S]", "Write a class"),
        (r"[\s\S]+?(?:\b|\z)", "means something else"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(pattern, message):
    with pytest.raises(SettingsError, match=message):
        choose_pattern(pattern)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"vocab_size": 258, "kind": "chat"}, "3 special tokens, so give 259"),
        ({"vocab_size": 50_000}, "give only 5.. ids"),
        ({"special_token": "a"}, "a single byte"),
        ({"special_token": "<é>"}, "accented letters"),
        ({"sample_size": "3GB"}, "2GB or less"),
        ({"role": "a=b"}, "Add --kind chat"),
        ({"compare": "./absent.json", "where": "absent==1"}, "--compare ./absent.json: No tokenizer"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(tmp_path, flags, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        train_here([STORIES], tmp_path / "out", **{"vocab_size": 300} | flags)
    assert not (tmp_path / "out").exists()


def test_another_tokenizer_is_replaced_only_when_asked_and_is_refused_before_the_work(tmp_path):
    def train(heard=None, **flags):
        return tokenmill.train_tokenizer(STORIES, output=tmp_path, reporter=heard, **{"vocab_size": 300} | flags)

    put(tmp_path / "notes.txt", b"mine")
    put(tmp_path / "special_tokens_map.json", b'{"eos_token": "a"}')
    with pytest.raises(SettingsError, match="special_tokens_map.json is of another tokenizer"):
        train()
    first, data = train(overwrite=True), (tmp_path / "tokenizer.json").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "tokenizer.json", "tokenizer_config.json"]
    environment = dict(os.environ)
    assert train(heard := Heard(), workers=1) == first
    assert list(dict.fromkeys(call[0] for call in heard.of("progress"))) == ["Sampling", "Counting words", "Merging"]
    for flags, activities in (({"vocab_size": 301}, set()), ({"seed": 1}, {"Sampling"})):
        with pytest.raises(SettingsError, match="--overwrite"):
            train(heard := Heard(), **flags)
        assert {call[0] for call in heard.of("progress")} == activities
    assert (tmp_path / "tokenizer.json").read_bytes() == data
    assert dict(os.environ) == environment
    with pytest.raises(SettingsError, match="notes.txt is a file"):
        tokenmill.train_tokenizer(STORIES, output=tmp_path / "notes.txt/own", vocab_size=300)


@pytest.mark.parametrize("writes", [0, 1])
def test_an_interrupted_replacement_is_no_tokenizer_and_a_rerun_mends_it(made, tmp_path, monkeypatch, writes):
    files = {path.name: path.read_text() for path in made[0].iterdir()}
    put(tmp_path / "tokenizer.json", TOKENIZER.read_bytes())
    put(tmp_path / "tokenizer.model", (SAMPLE / "sentencepiece.model").read_bytes())
    with monkeypatch.context() as patch:
        left = [storage.write] * writes
        patch.setattr(storage, "write", lambda *arguments: left.pop()(*arguments))
        with pytest.raises(IndexError):
            Folder(str(tmp_path), overwrite=True).write(files)
    with pytest.raises(tokenmill.TokenmillError, match="has none of"):
        resolve_tokenizer(str(tmp_path))
    Folder(str(tmp_path), overwrite=False).write(files)
    assert resolve_tokenizer(str(tmp_path)).info == resolve_tokenizer(str(made[0])).info


@pytest.mark.slow
def test_a_bucket_gives_the_same_tokenizer_as_a_disk(made, s3):
    for path in (made[0].parent / "raw").iterdir():
        storage.write(f"{s3}/raw/{path.name}", path.read_bytes())
    shown = commands.spawn("tokenmill", "train-tokenizer", f"{s3}/raw", "--vocab-size", 700, "--output", f"{s3}/own").ok
    assert regex.search(r"world.jsonl .* \d+\.\d\d\n +total", shown.out)
    assert len(storage.walk(f"{s3}/own")) == 2
    assert storage.read(f"{s3}/own/tokenizer.json") == (made[0] / "tokenizer.json").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_and_no_file_outlives_an_interruption(tmp_path, ending):
    source = put(tmp_path / "a.jsonl", stories())
    put(tmp_path / "stall.py", b"import time\ndef wait(record):\n    open('began', 'w').close()\n    time.sleep(600)\n")
    flags = ("--vocab-size", 300, "--output", "own", "--map", "stall:wait")
    process = commands.start(
        "tokenmill", "train-tokenizer", source, *flags, cwd=tmp_path, env={"PYTHONPATH": str(SAMPLE.parents[1])}
    )
    commands.wait_for((tmp_path / "began").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(ending)
    commands.finish(process).refused()
    commands.wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert children
    assert not (tmp_path / "own").exists()
