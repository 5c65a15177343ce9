"""`--score` with a fastText file and with a function, on `pack` and `annotate`."""

import os
import sqlite3
import sys
from collections import Counter
from pathlib import Path

import fasttext
import pytest

import tokenmill
from formats import storage
from pipelines import process
from tests.support import commands
from tests.support.curation import made_up, made_up_chinese
from tests.support.files import SENTENCEPIECE, TOKENIZER, put
from tests.support.scorers import DISLIKED, LIKED, annotate, column, leaning, packed, train
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

TEXTS = [made_up(seed, 5 + seed % 40) for seed in range(150)]
ODD_TEXTS = ["  two\r\nlines\u2028and\x0bmore \n", made_up_chinese(0), "a </s> b __label__hq", "\n.\n", "x\0y"]
LOGGING = """
import os
print("loading")
open("loads", "a").write(f"{os.getpid()}\\n")
def size(texts):
    with open("seen", "a") as file:
        file.writelines(f"{len(text)}\\n" for text in texts)
    return [len(text) for text in texts]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(tmp_path):
    return packed(tmp_path / "data", TEXTS, "--task-size", "8kB")


def classifier(path, **options):
    sides = {"hq": LIKED, "cc": DISLIKED}
    lines = [f"__label__{label} {leaning(seed, sides[label])}\n" for seed in range(60) for label in sides]
    # With fewer than ten threads, fastText leaves weights unset.
    settings = {"dim": 10, "wordNgrams": 2, "bucket": 2000, "epoch": 20, "lr": 1, "thread": 10, "verbose": 0}
    model = fasttext.train_supervised(str(put(path.parent / "lines", "".join(lines).encode())), **settings | options)
    if path.suffix == ".ftz":
        model.quantize()
    model.save_model(str(path))
    return fasttext.load_model(str(path))


@pytest.mark.parametrize(
    ("name", "options"),
    [("a:b.bin", {}), ("m.ftz", {}), ("m.bin", {"loss": "hs", "minn": 2, "maxn": 4}), ("m.bin", {"loss": "ova"})],
)
def test_a_fasttext_file_gives_what_dclm_takes_from_it(tmp_path, name, options):
    model, texts = classifier(tmp_path / name, **options), TEXTS[:20] + ODD_TEXTS
    data = packed(tmp_path / "data", texts, "--score", f"hq={name}:hq", "--score", f"cc={name}:__label__cc")
    for label in ("hq", "cc"):
        lines = (" ".join(text.strip().splitlines()) + "\n" for text in texts)
        found = [{name: chance for chance, name in model.f.predict(line, 2, 0, "strict")} for line in lines]
        assert column(data, label) == pytest.approx([row.get(f"__label__{label}", 0) for row in found], abs=2e-6)
    assert not list((data / "jobs").glob("*.data_*")), "the model's copy goes with its job"


def test_a_model_that_cannot_work_is_refused_before_any_task(data, tmp_path):
    classifier(tmp_path / "m.bin")
    put(tmp_path / "cut.bin", (tmp_path / "m.bin").read_bytes()[:-9])
    put(tmp_path / "judge.py", b"value = 3")
    before = sorted(data.rglob("*"))
    causes = {
        "q=m.bin": "FILE:LABEL, with one of: ",
        "q=m.bin:good": "no label 'good'",
        "q=cut.bin:hq": "cut short",
        "q=gone.bin:hq": "gone.bin is no file",
        "q=data": "is no file",
        "q=data.jsonl": "no model that",
        "q=judge.py:value": "package.module:function",
        "q=judge:value": "takes a list of texts",
        "q=nowhere:f": "no module is named 'nowhere'",
        "m.bin:hq": "NAME=MODEL",
        "Tokens=m.bin:hq": "name is taken",
    }
    for score, cause in causes.items():
        annotate(data, score).refused(cause)
    annotate(data, "q=m.bin:hq", "Q=m.bin:cc").refused("twice")
    assert sorted(data.rglob("*")) == before


def test_no_field_is_replaced(tmp_path):
    classifier(tmp_path / "m.bin")
    source = put(tmp_path / "in.jsonl", [{"text": text, "Score": 1} for text in TEXTS])
    pack(source, tmp_path / "data", "--keep-field", "*", "--score", "score=m.bin:hq").refused("name is taken")
    assert pack(source, tmp_path / "data", "--keep-field", "*").ok
    annotate(tmp_path / "data", "score=m.bin:hq").refused("name is taken")


def test_a_model_is_known_by_its_content_and_changes_no_id(tmp_path):
    classifier(tmp_path / "m.bin")
    source, data = put(tmp_path / "in/a.jsonl", TEXTS[:100]).parent, tmp_path / "data"
    first = pack(source, data, "--score", "q=m.bin:hq").json
    assert first["id"] == pack(source, tmp_path / "plain").json["id"]
    old = column(data, "q")
    os.rename("m.bin", "moved.bin")
    put(source / "b.jsonl", TEXTS[100:])
    assert pack(source, data, "--score", "q=moved.bin:hq").json["columns"] == {"q": "double"}
    assert column(data, "q")[:100] == old
    assert None not in column(data, "q")
    assert annotate(data, "q=moved.bin:hq").ok
    assert annotate(data, "q=moved.bin:hq").json["tasks"]["run"] == 0
    classifier(tmp_path / "moved.bin", epoch=1)
    assert annotate(data, "q=moved.bin:hq").ok
    assert column(data, "q")[:100] != old


def test_a_function_loads_once_for_a_worker_and_sees_only_the_sample(data, monkeypatch):
    Path("judge.py").write_text(LOGGING)
    started, start = [], process.start_process
    monkeypatch.setattr(process, "start_process", lambda *arguments: started.append(start(*arguments)) or started[-1])
    result = annotate(data, "size=judge:size", flags=("--sample", 0.3, "--workers", 1)).json
    sizes = column(data, "size")
    assert all(size in (None, len(text)) for size, text in zip(sizes, TEXTS, strict=True))
    assert Counter(map(int, Path("seen").read_text().split())) == Counter(filter(None, sizes))
    assert 30 < len(TEXTS) - sizes.count(None) < 60
    assert result["shards"] > len(Path("loads").read_text().split()) == 2, "once to plan, and once to work"
    assert "judge" not in sys.modules
    assert None not in [child.process.returncode for child in started]

    annotate(data, "size=judge:size", flags=("--sample", 0.1)).refused("would be lost", "larger share")
    assert annotate(data, "size=judge:size", flags=("--sample", 0.6)).ok
    assert column(data, "size").count(None) < sizes.count(None)


def test_a_function_is_not_asked_about_what_is_dropped(tmp_path):
    Path("judge.py").write_text(LOGGING)
    data = packed(tmp_path / "data", TEXTS, "--min-tokens", 30, "--score", "size=judge:size")
    assert sorted(map(int, Path("seen").read_text().split())) == sorted(column(data, "size"))
    assert len(column(data, "size")) < len(TEXTS)
    Path("seen").unlink()
    assert command("check", tmp_path / "data.jsonl", "--tokenizer", TOKENIZER, "--score", "size=judge:size").ok
    assert not Path("seen").exists()


@pytest.mark.slow
def test_no_change_to_what_a_function_reads_leaves_old_scores(tmp_path, monkeypatch):
    """Each decides only the last document's score, but for the file in a folder, which decides those of all."""
    Path("judge.py").write_text(
        "import os, pathlib, sqlite3, helper, pyarrow as pa\n"
        "BESIDE = pathlib.Path(__file__).parent / 'beside'.upper()\n"
        "def native(path):\n"
        "    return int(pa.OSFile(str(path)).read())\n"
        "def f(texts):\n"
        "    import lazy\n"
        "    (stored,) = sqlite3.connect('A.DB'.lower()).execute('select * from t').fetchone()\n"
        "    last = helper.X + lazy.X + int(open('X.TXT'.lower()).read()) + stored + int(os.getenv('X'))\n"
        "    last += native('named') + native(BESIDE)\n"
        f"    return [native(os.path.join('in', 'all')) + last * (text == {TEXTS[-1]!r}) for text in texts]\n"
    )

    def store(value):
        with sqlite3.connect("a.db") as connection:
            connection.executescript(f"drop table if exists t; create table t as select {value}")

    changes = [
        lambda value: Path("helper.py").write_text(f"X = {value}"),
        lambda value: Path("lazy.py").write_text(f"X = {value}"),
        lambda value: Path("x.txt").write_text(str(value)),
        store,
        lambda value: Path("named").write_text(str(value)),
        lambda value: Path("BESIDE").write_text(str(value)),
        lambda value: put(Path("in/all"), b"%d" % value),
        lambda value: monkeypatch.setenv("X", str(value)),
    ]
    for change in changes:
        change(0)
    data = packed(tmp_path / "data", TEXTS)
    assert annotate(data, "q=judge:f").ok
    for count, change in enumerate(changes, 1):
        change(1)
        assert annotate(data, "q=judge:f").ok
        assert column(data, "q")[-1] == count
    assert annotate(data, "q=judge:f").json["tasks"]["reused"] == 1


@pytest.mark.slow
def test_what_a_function_returns_is_checked(data):
    def run(body):
        Path("judge.py").write_text(f"import numpy as np, os\ndef f(texts):\n    return {body}\n")
        return annotate(data, "q=judge:f", flags=("--workers", 1))

    run("[1.0]").refused("a list of 1 for a list of")
    run("['1' for text in texts]").refused("for a text", "number or None")
    run("np.zeros((len(texts), 2))").refused("for a text")
    run("os._exit(3)").refused("--score", "status 3")
    run(f"[1 / (text != {TEXTS[7]!r}) for text in texts]").refused("ZeroDivisionError in line 3", TEXTS[7][:40])
    assert tokenmill.inspect(data).columns == {}
    assert not [path for path in data.rglob("*") if path.is_file() and b"def f(texts)" in path.read_bytes()]
    assert "None or NaN for 150 documents" in run("(None if len(text) % 2 else np.nan for text in texts)").ok.err
    assert run("np.array([len(text) > 99 for text in texts])").ok
    assert column(data, "q") == [float(len(text) > 99) for text in TEXTS]


def test_a_tokenizer_that_changes_the_text_is_named(tmp_path):
    classifier(tmp_path / "m.bin")
    data = packed(tmp_path / "data", TEXTS, "--lowercase", tokenizer=SENTENCEPIECE)
    assert "loses letter case" in annotate(data, "q=m.bin:hq").ok.err


@pytest.mark.slow
def test_each_kind_of_model_reaches_a_cluster_through_the_store(dask_cluster, s3, tmp_path, monkeypatch):
    """The workers were started in another folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    put(Path("mine/__init__.py"), b"")
    put(Path("mine/sizes.py"), "# coding: latin-1\nsize = len  # \u00e9".encode("latin-1"))
    put(Path("mine/judge.py"), b"from .sizes import size\ndef f(texts):\n    return map(size, texts)")
    classifier(tmp_path / "here/m.bin")
    storage.write(f"{s3}/m.bin", Path("m.bin").read_bytes())
    assert train(tmp_path, TEXTS[:70], TEXTS[70:], "--output", f"{s3}/scorer").ok
    scores = ("--score", "a=mine.judge:f", "--score", f"b={s3}/m.bin:hq", "--score", f"c={s3}/scorer")
    local = packed(tmp_path / "local", TEXTS, *scores)
    assert commands.pack(tmp_path / "local.jsonl", f"{s3}/data", *scores, *dask_cluster.flags).ok
    assert tokenmill.open_dataset(f"{s3}/data").columns() == tokenmill.open_dataset(local).columns()

    top = ("--top", "a=0.3", "--dedup", "exact", "--json")
    on_cluster = commands.tokenmill("curate", f"{s3}/data", "--output", f"{s3}/top", *top, *dask_cluster.flags).json
    assert on_cluster["id"] == command("curate", local, "--output", tmp_path / "top", *top).json["id"]
