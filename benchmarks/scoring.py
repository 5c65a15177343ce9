"""`train-scorer` and `--score` beside fastText: how fast they learn and score, and how well.

The tasks go by each record's `id`, which must be its path in the Linux tree or in a Debian package.

The scorer was designed with these tasks in view. fastText gets its best test figure of three settings, and learns the
model-labelled sentiment as above or below the median. It splits only at white space, which suits code and Japanese ill.
"""

import json
import random
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tokenmill
from benchmarks.curation import as_a_worker
from benchmarks.measure import GPT2, HERE, Bench, Command, Finding, hub_file, ours, run, write_texts
from benchmarks.packing import files_of
from formats.machine import available_cores

_PASSAGE, _PASSAGES_A_FILE, _TEST_EVERY = 1500, 4, 5
_MANY = 100_000
_JUDGED, _JUDGED_CHARACTERS = 6_000, 250
# Its defaults, and two that suit few examples. With fewer than ten threads, it leaves weights uninitialized.
_FASTTEXT_SETTINGS = [{"thread": 10} | more for more in ({}, {"lr": 1, "epoch": 25}, {"lr": 0.5, "epoch": 100})]

Label = Callable[[str], bool | None]


class Example(NamedTuple):
    text: str
    value: float
    is_for_test: bool


def _records(folder: Path) -> Iterator[dict[str, Any]]:
    for path in files_of(folder):
        with path.open("rb") as lines:
            yield from map(json.loads, lines)


def _passages(folder: Path, label: Label) -> list[Example]:
    """Cut a few passages from each file that has a label. All files of one name are on one side of the split."""
    examples = []
    for record in _records(folder):
        path, text = str(record.get("id")), record["text"]
        if (value := label(path)) is not None:
            starts = range(0, len(text) - _PASSAGE // 3, _PASSAGE)
            is_for_test = zlib.crc32(path.rpartition("/")[2].encode()) % _TEST_EVERY == 0
            for start in random.Random(path).sample(starts, min(_PASSAGES_A_FILE, len(starts))):
                examples.append(Example(text[start : start + _PASSAGE], value, is_for_test))
    random.Random(0).shuffle(examples)  # fastText reads them in order.
    return examples


def _is_reviewed_driver(path: str) -> bool | None:
    if not (path.endswith(".c") and "drivers/" in path):
        return None
    return False if "/staging/" in path else (zlib.crc32(path.encode()) % 8 == 0 or None)


def _is_for_administrators(path: str) -> bool | None:
    return "admin-guide" in path if "linux-doc" in path else None


def _is_users_command(path: str) -> bool | None:
    return "/man1/" in path if "/man1/" in path or "/man8/" in path else None


def _fasttext(*arguments: object) -> Command:
    return as_a_worker([sys.executable, HERE / "peers/classify_fasttext.py", *arguments])


def _fasttext_lines(path: Path, examples: Sequence[Example], limit: float = 0.5) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text, value, _ in examples:
            words = text.replace("__label__", "").split()  # That is also a keyword of GNU C.
            file.write(f"__label__{int(value > limit)} {' '.join(words)}\n")
    return path


def _packed(folder: Path, examples: Sequence[Example]) -> Path:
    source = folder.with_suffix(".jsonl")
    source.write_text("".join(json.dumps({"text": text, "value": value}) + "\n" for text, value, _ in examples))
    tokenmill.pack(source, output=folder, tokenizer=hub_file(GPT2), keep_field="value")
    return folder


def _sides(folder: Path, examples: Sequence[Example]) -> list[object]:
    """Pack the good and the bad examples, and give the flags that name them."""
    good, bad = ([example for example in examples if example.value == value] for value in (1, 0))
    return ["--good", _packed(folder / "good", good), "--bad", _packed(folder / "bad", bad)]


def _ranks(values: Any) -> Any:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[codes]


def _auc(scores: Any, values: Any) -> float:
    good = np.asarray(values) == 1
    return float((_ranks(scores)[good].mean() - (good.sum() + 1) / 2) / (~good).sum())


def _correlation(scores: Any, values: Any) -> float:
    return float(np.corrcoef(_ranks(scores), _ranks(values))[0, 1])


def _on_the_test(folder: Path, examples: list[Example], measure: Callable[[Any, Any], float]) -> tuple[float, float]:
    """Train both tools, and give our figure and fastText's best. It learns a number as above or below the median."""
    training, test = ([example for example in examples if example.is_for_test == side] for side in (False, True))
    values, limit = [example.value for example in test], float(np.median([example.value for example in training]))
    folder.mkdir()
    source = _sides(folder, training) if measure is _auc else [_packed(folder / "all", training), "--column", "value"]
    run(ours("tokenmill", "train-scorer", *source, "--output", folder / "scorer"))
    tokenmill.annotate(_packed(folder / "test", test), score=f"quality={folder / 'scorer'}")
    figures = [measure(tokenmill.open_dataset(folder / "test").columns("quality")[0].to_numpy(), values)]
    lines = _fasttext_lines(folder / "lines", training, 0.5 if measure is _auc else limit)
    for settings in _FASTTEXT_SETTINGS:
        run(_fasttext("train", lines, folder / "model", json.dumps(settings)))
        run(_fasttext("score", folder / "model", folder / "test.jsonl", folder / "scores"))
        figures.append(measure(json.loads((folder / "scores").read_text()), values))
    print(
        f"  {folder.name}: {len(training):,} to train, {len(test):,} to test: {np.round(figures, 3)}", file=sys.stderr
    )
    shutil.rmtree(folder)
    return figures[0], max(figures[1:])


def scorer_quality(bench: Bench) -> Iterator[Finding]:
    tasks: dict[str, tuple[Path, Label]] = {
        "Linux drivers against those in staging": (bench.code, _is_reviewed_driver),
        "Linux's guide for administrators against its other manuals": (bench.prose, _is_for_administrators),
        "section 1 against section 8 of man pages in four languages": (bench.prose, _is_users_command),
    }
    for work, (folder, label) in tasks.items():
        examples = _passages(folder, label)
        if len({(example.value, example.is_for_test) for example in examples}) < 4:
            print(f"  The corpus has no records for: {work}", file=sys.stderr)
            continue
        found, theirs = _on_the_test(bench.scratch / label.__name__, examples, _auc)
        yield Finding(f"AUC: {work}", "fastText", 100 * found, 100 * theirs, "%", 1 - 0.01 / theirs, at_least=True)


def scorer_judge(bench: Bench) -> Iterator[Finding]:
    """DistilBERT scores the openings of a sample of the prose, through `examples/transformers_judge.py`."""
    openings = sorted({record["text"][:_JUDGED_CHARACTERS] for record in _records(bench.prose)})
    data = bench.scratch / "openings"
    tokenmill.pack(write_texts(data.with_suffix(".jsonl"), openings), output=data, tokenizer=hub_file(GPT2))
    flags = ("--score", "sentiment=examples.transformers_judge:score", "--sample", min(_JUDGED / len(openings), 1))
    run([HERE.parent / ".venv-compat/bin/python", "-m", "pipelines", "annotate", data, *flags])
    rows = tokenmill.query(data, "SELECT line, sentiment FROM documents WHERE sentiment IS NOT NULL ORDER BY line")
    random.Random(0).shuffle(judged := list(rows))
    examples = [
        Example(openings[row["line"] - 1], row["sentiment"], number % _TEST_EVERY == 0)
        for number, row in enumerate(judged)
    ]
    found, theirs = _on_the_test(bench.scratch / "sentiment", examples, _correlation)
    work = "rank correlation with DistilBERT's sentiment"
    yield Finding(work, "fastText", 100 * found, 100 * theirs, "%", 1, at_least=True)


def scorer_speed(bench: Bench) -> Iterator[Finding]:
    """Both learn to tell passages of the prose from passages of the code, and then score all of the prose."""
    (folder := bench.scratch / "scorer-speed").mkdir()
    prose = _passages(bench.prose, lambda path: True)[: _MANY // 2]
    examples = prose + _passages(bench.code, lambda path: False)[: _MANY - len(prose)]
    random.Random(0).shuffle(examples)
    settings = json.dumps({"thread": available_cores()})
    training = ours("tokenmill", "train-scorer", *_sides(folder, examples), "--output", folder / "scorer")
    peers = _fasttext("train", _fasttext_lines(folder / "lines", examples), folder / "model", settings)
    found, theirs = bench.compare({"ours": training, "fastText": peers}).values()
    work = f"train a scorer on {len(examples):,} documents"
    yield Finding(work, "fastText", found["seconds"], theirs["seconds"], "s", 1)
    yield Finding(f"{work}, peak memory", "its target", found["megabytes"], 1000, "MB", 1)

    texts = [record["text"] for record in _records(bench.prose)]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    data = shutil.copytree(bench.packed_prose(), folder / "data")
    probe = as_a_worker([sys.executable, "-m", "benchmarks.scoring_probe", data, folder / "scorer"])
    peers = _fasttext("score", folder / "model", write_texts(folder / "prose.jsonl", texts), folder / "scores")
    found, theirs = bench.compare({"ours": probe, "fastText": peers}).values()
    rate = megabytes / found["work"]
    yield Finding("score the prose", "fastText", rate, theirs["rate"], "MB a CPU-second", 50, at_least=True)
    shutil.rmtree(folder)
