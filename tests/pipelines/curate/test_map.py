"""`--map`: no edit leaves old text, and nothing of the function's reaches a stored file or the result."""

import importlib
import json
import os
import py_compile
import re
import sqlite3
import sys
from pathlib import Path

import pytest

import tokenmill
from pipelines import process
from schemas.errors import TokenmillError
from tests.support import commands
from tests.support.commands import pack_arguments, spawn
from tests.support.curation import texts_of
from tests.support.files import TOKENIZER, put
from tests.support.without_beam import pack

BEAMS_THREADS = ["--direct_num_workers=1"]
# Each of its words comes from another place.
WORDS = """
import sqlite3, pathlib
AT_IMPORT = pathlib.Path("list.txt").read_text()
def f(record):
    import lazy
    (stored,) = sqlite3.connect("words.db").execute("select word from words").fetchone()
    return {"text": " ".join([record["text"], "old", AT_IMPORT, lazy.WORD, stored])}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("mine", "helper", "lazy"):
        sys.modules.pop(name, None)


def write_words(word):
    """Leave each file with the same size and time, so that only its content shows the edit."""
    for name, text in {
        "helper.py": WORDS.replace("old", word),
        "lazy.py": f"WORD = '{word}'",
        "list.txt": word,
    }.items():
        Path(name).write_text(text)
        os.utime(name, (10**9, 10**9))
    with sqlite3.connect("words.db") as database:
        database.executescript(f"drop table if exists words; create table words as select '{word}' as word")


@pytest.mark.parametrize(
    "beam_options", [[], pytest.param(BEAMS_THREADS, marks=pytest.mark.slow)], ids=["pool", "beam"]
)
def test_no_edit_leaves_old_text_although_the_caller_has_the_old_code(beam_options):
    Path("mine.py").write_text("from helper import f")
    write_words("old")
    for name in ("helper.py", "lazy.py"):
        py_compile.compile(name)
    assert importlib.import_module("mine").f({"text": "a"}) == {"text": "a old old old old"}
    source, settings = put(Path("in.jsonl"), ["a"]), {"tokenizer": TOKENIZER, "maps": ["mine:f"]}
    for word in ("old", "new"):
        write_words(word)
        tokenmill.pack(source, output="out", dedup="exact", beam_options=beam_options, **settings)
        assert texts_of("out") == [f"a {word} {word} {word} {word}"]
    assert tokenmill.check(source, **settings).example.before == "a new new new new"


@pytest.mark.parametrize("dedup", [None, pytest.param("exact", marks=pytest.mark.slow)])
def test_a_job_names_the_version_that_keeps_old_text_and_its_remedy_deletes_that(dedup):
    Path("mine.py").write_text("from helper import f")
    source, results = put(Path("in.jsonl"), ["a"]), []
    for word in ("old", "new", "new"):
        write_words(word)
        results.append(tokenmill.pack(source, output="out", tokenizer=TOKENIZER, maps=["mine:f"], dedup=dedup))
    first, edited, unchanged = results
    assert first.warnings == unchanged.warnings == []
    (warning,) = edited.warnings
    assert first.id in warning
    assert re.search(r"`tokenmill gc \S+ --keep 1`", warning)
    assert len(list(Path("out/shards").iterdir())) == 2
    tokenmill.gc("out", keep=1)
    assert len(list(Path("out/shards").iterdir())) == 1
    assert texts_of("out") == ["a new new new new"]


# It does `event` at b's call with the given number. The first is for the sample, and the third for tokenizing.
WITH_EVENT = """
import os, pathlib
def f(record):
    if record["text"] == "b":
        with open("calls", "a") as calls:
            calls.write(".")
        if os.path.getsize("calls") == {call}:
            {event}
    return {{"text": record["text"] + pathlib.Path("list.txt").read_text()}}
"""
TWO_TASKS = ("--map", "mine:f", "--task-size", 20, "--workers", 1)


def two_files():
    Path("list.txt").write_text(" old")
    return [put(Path(f"{name}.jsonl"), [name]) for name in "ab"]


@pytest.mark.slow
def test_a_kill_and_an_edit_leave_no_mixture_and_an_append_is_a_fresh_job():
    sources = two_files()
    Path("mine.py").write_text(WITH_EVENT.format(call=3, event="os.kill(os.getpid(), 9)"))
    commands.pack(sources, "out", *TWO_TASKS).refused("--map was ended by SIGKILL")
    assert len(list(Path("out/shards").glob("*.tok"))) == 1
    Path("list.txt").write_text(" new")
    assert pack(sources, "out", *TWO_TASKS).ok
    assert texts_of("out") == ["a new", "b new"]
    sources.append(put(Path("c.jsonl"), ["c"]))
    assert pack(sources, "out", *TWO_TASKS).json["id"] == pack(sources, "fresh", *TWO_TASKS).json["id"]


@pytest.mark.parametrize("call", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_an_edit_during_the_job_is_refused_and_the_same_command_then_works(call):
    sources = two_files()
    Path("mine.py").write_text(WITH_EVENT.format(call=call, event="pathlib.Path('list.txt').write_text(' new')"))
    pack(sources, "out", *TWO_TASKS).refused("two different results", "run the command again")
    assert not Path("out/manifest.json").exists()
    assert pack(sources, "out", *TWO_TASKS).ok
    assert texts_of("out") == ["a new", "b new"]


def test_an_exceptions_text_is_shown_and_never_stored(caplog, monkeypatch):
    started, start = [], process.start_process
    monkeypatch.setattr(process, "start_process", lambda *given: started.append(start(*given)) or started[-1])
    Path("helper.py").write_text("def f(record):\n    return {'text': str(int(record['text']))}\n")
    Path("mine.py").write_text("from helper import f")
    source = put(Path("in.jsonl"), ["1", 'it\'s "private"]\n'])
    settings = {"output": "out", "tokenizer": TOKENIZER, "maps": ["mine:f"]}
    with pytest.raises(TokenmillError, match="line 2: .*ValueError in line 2 of helper.py.*private"):
        tokenmill.pack(source, **settings)
    assert started
    assert None not in [child.process.returncode for child in started]
    assert tokenmill.pack(source, on_error="skip", max_rejected=0.5, **settings).records.rejected == 1
    assert tokenmill.why("out", "in.jsonl:2").reason == "--map mine:f raised ValueError in line 2 of helper.py"
    assert not [path for path in Path("out").rglob("*.json*") if b"private" in path.read_bytes()]
    assert "private" not in caplog.text
    assert None not in [child.process.returncode for child in started]
    assert "mine" not in sys.modules


@pytest.mark.parametrize("command", [pytest.param("pack", marks=pytest.mark.slow), "check"])
def test_prints_go_to_standard_error(tmp_path, command):
    Path("mine.py").write_text(
        "import ctypes, os\nprint('at import')\n"
        "def f(record):\n    print('in a call')\n    os.write(1, b'raw')\n    ctypes.CDLL(None).puts(b'from C')\n"
        "    return record\n"
    )
    source = put(tmp_path / "in.jsonl", ["a"])
    checking = ["check", source, "--tokenizer", TOKENIZER, "--json"]
    arguments = pack_arguments(source, "out") if command == "pack" else checking
    result = spawn("tokenmill", *arguments, "--map", "mine:f", cwd=tmp_path).ok
    assert isinstance(json.loads(result.out), dict)
    assert [words for words in ("at import", "in a call", "raw", "from C") if words not in result.err] == []


@pytest.mark.slow
def test_a_clusters_workers_keep_no_old_code_and_send_back_no_exceptions_text(tmp_path, dask_cluster):
    dask_cluster.client.run(lambda folder: sys.path.append(folder), str(tmp_path))
    Path("mine.py").write_text("from helper import f")
    source, flags = put(tmp_path / "in.jsonl", ["private"]), ("--map", "mine:f", *dask_cluster.flags)
    Path("helper.py").write_text("f = lambda record: {'text': 'old'}")
    assert commands.pack(source, tmp_path / "out", *flags).ok
    Path("helper.py").write_text("f = lambda record: int(record['text'])")
    assert (
        "private"
        not in commands.pack(source, tmp_path / "out", *flags).refused("ValueError in line 1 of helper.py").err
    )
