"""`tokenmill train-tokenizer`."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Bench, Finding, ours, peer
from benchmarks.packing import files_of
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.learn.vocabulary.pattern import DEFAULT_PATTERN

_IDS, _TEST_EVERY = 32_768, 20


def vocabulary(bench: Bench) -> Iterator[Finding]:
    """Both tools get the same files and split pattern, and are judged on documents that neither was given.

    Ours also holds out 4 MB of those files, and its time includes its report on them.
    """
    folder = bench.scratch / "vocabulary"
    texts = _split(bench.prose, folder / "train")
    flags = ("--vocab-size", _IDS, "--sample-size", "2GB", "--output", folder / "ours", "--overwrite")
    commands = {
        "ours": ours("tokenmill", "train-tokenizer", folder / "train", *flags),
        "theirs": peer("compat", "train_tokenizers", folder / "train", _IDS, DEFAULT_PATTERN, folder / "theirs"),
    }
    found = bench.compare(commands)
    rates = {name: _bytes_per_token(folder / name, texts) for name in commands}
    work, beside = f"train a vocabulary of {_IDS:,} on the prose", "tokenizers 0.23"
    yield Finding(work, beside, found["ours"]["seconds"], found["theirs"]["seconds"], "s", 0.5)
    yield Finding(f"{work}: memory", beside, found["ours"]["megabytes"], found["theirs"]["megabytes"], "MB")
    yield Finding(f"{work}: compression", beside, rates["ours"], rates["theirs"], "bytes a token", 0.99, at_least=True)


def _split(corpus: Path, train: Path) -> list[str]:
    """Copy a corpus without some of its documents, and give their texts."""
    train.mkdir(parents=True)
    texts = []
    for path in files_of(corpus):
        lines = path.read_bytes().splitlines(keepends=True)
        texts += [json.loads(line)["text"] for line in lines[::_TEST_EVERY]]
        del lines[::_TEST_EVERY]
        (train / path.name).write_bytes(b"".join(lines))
    return texts


def _bytes_per_token(folder: Path, texts: list[str]) -> float:
    tokenizer = resolve_tokenizer(str(folder))
    assert tokenizer.info.vocab_size == _IDS
    return sum(len(text.encode()) for text in texts) / sum(map(len, tokenizer.engine.encode(texts)))
