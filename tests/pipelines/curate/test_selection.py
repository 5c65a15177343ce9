"""`--where`, `--map`, `--sample` and the limits on length."""

import sys

import msgspec
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import tokenmill
from formats.hashes import hash_json
from pipelines.job.packing.plan import plan_tasks
from pipelines.read.inputs import find_sources
from schemas.stages import DatasetRecipe
from tests.support.commands import pack_arguments, spawn
from tests.support.curation import reasons_of, texts_of
from tests.support.files import SENTENCEPIECE, STORIES, TOKENIZER, expected_ids, put, stories
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

RECORDS = [
    {"text": "one", "score": 3.5, "meta": {"lang": "en"}},
    {"text": "two", "score": 2.0, "meta": {"lang": "en"}},
    {"text": "three", "score": None, "meta": {"lang": "en"}},
    {"text": "four", "score": 10.0, "meta": {"lang": "de"}},
    {"text": "five", "score": 10.0, "meta": {"lang": "en"}},
]
WHERE = ("--where", "score >= 3", "--where", "meta.lang == en")


@pytest.mark.parametrize(
    "condition",
    [
        "score",
        "score >",
        "score => 3",
        "a == 1 and b == 2",
        "a > null",
        "a in [1",
        'a == "\\x"',
        "a == open('{marker}', 'w')",
    ],
)
def test_what_is_no_condition_is_refused_and_never_run(tmp_path, condition):
    pack(STORIES, tmp_path / "out", "--where", condition.format(marker=tmp_path / "ran")).refused("FIELD OP VALUE")
    assert list(tmp_path.iterdir()) == []


def write_records(path):
    table = pyarrow.Table.from_pylist(RECORDS)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path)
    elif path.suffix == ".csv":
        rows = [f"{record['text']};{record['score'] or ''};{record['meta']['lang']}\n" for record in RECORDS]
        path.write_text("Text;Score;meta.lang\n" + "".join(rows))
    else:
        put(path, RECORDS)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow", ".csv"])
def test_where_reads_any_field_of_any_format(tmp_path, suffix):
    found = pack(write_records(tmp_path / f"in{suffix}"), tmp_path / "out", *WHERE).json
    assert found["records"] == {
        "read": 5,
        "kept": 2,
        "empty": 0,
        "rejected": 0,
        "dropped": 3,
        "dropped_by": {"where": 3},
    }
    assert texts_of(tmp_path / "out") == ["one", "five"]
    assert list(reasons_of(tmp_path / "out")) == [line + (suffix == ".csv") for line in (2, 3, 4)]


def test_where_reaches_into_a_parquet_map(tmp_path):
    meta = pyarrow.array([[("lang", "de")], [("lang", "en")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["eins", "one"], "meta": meta}), tmp_path / "in.parquet")
    assert pack(tmp_path / "in.parquet", tmp_path / "out", "--where", "meta.lang == en").ok
    assert texts_of(tmp_path / "out") == ["one"]


@pytest.mark.parametrize("condition", ["scor > 1", "scor == null"])
def test_a_field_that_no_record_has_is_an_error(tmp_path, condition):
    source = put(tmp_path / "in.jsonl", RECORDS)
    pack(source, tmp_path / "out", "--where", condition).refused("error: --where", "'scor'", "text, score, meta.lang")
    assert not (tmp_path / "out/manifest.json").exists()
    command("check", source, "--tokenizer", SENTENCEPIECE, "--where", condition).refused("text, score, meta.lang")


def test_a_field_that_one_record_has_is_none(tmp_path):
    source = put(tmp_path / "in.jsonl", [*stories(), {"text": "rare", "flag": 1}])
    assert pack(source, tmp_path / "out", "--where", "flag == 1", "--task-size", "50kB").ok
    assert texts_of(tmp_path / "out") == ["rare"]


def test_a_value_that_cannot_be_compared_is_a_bad_record_that_is_shown_and_never_stored(tmp_path):
    source = put(tmp_path / "in.csv", b"text;score\none;4\ntwo;3,5\nthree;private\n")
    pack(source, tmp_path / "out", "--where", "score > 3").refused("in.csv, line 4", "'private'", "> 3")
    assert pack(source, tmp_path / "out", "--where", "score > 3", "--on-error", "skip", "--max-rejected", 0.5).ok
    assert texts_of(tmp_path / "out") == ["one", "two"]
    assert "text that is not a number" in tokenmill.why(tmp_path / "out", "in.csv:4").reason
    assert not [path for path in (tmp_path / "out").rglob("*.json*") if b"private" in path.read_bytes()]


def test_each_condition_that_dropped_nothing_is_named_also_when_tasks_are_reused(tmp_path):
    source = put(tmp_path / "in.jsonl", [{"text": text, "n": number} for number, text in enumerate(stories(100))])
    where = ["n < 99", "n >= 0", "n != 99", "text != x"]
    settings = {"tokenizer": TOKENIZER, "where": where}
    first, second = (tokenmill.pack(source, output=tmp_path / "out", task_size="10kB", **settings) for _ in range(2))
    assert (first.tasks.reused, second.tasks.run) == (0, 0)
    for result in (first, second, tokenmill.check(source, **settings)):
        named = [warning.split("'")[1] for warning in result.warnings if "dropped nothing" in warning]
        assert named == ["n >= 0", 'text != "x"']


def test_no_task_is_reused_that_an_earlier_release_did_with_where(tmp_path):
    source = put(tmp_path / "in.jsonl", RECORDS)
    found = tokenmill.pack(source, output=tmp_path / "out", tokenizer=TOKENIZER, where=["score > 3"])
    assert found.settings["where"] == [{"field": "score", "operator": ">", "value": 3}]
    recipe = msgspec.convert(found.settings | {"task_size": 64_000_000}, DatasetRecipe)
    (as_released,) = plan_tasks(find_sources([str(source)], []).sources, recipe, found.tokenizer.fingerprint)
    keys = {path.stem for path in (tmp_path / "out/receipts").iterdir()}
    assert hash_json([as_released.key, hash_json([3, [], []])]) in keys
    assert as_released.key not in keys


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `mine` into the working folder."""
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "mine.py").write_text


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_map_sees_whole_records_after_where_and_in_turn(tmp_path, module, suffix):
    module(
        "def tag(record):\n    return None if record['meta']['lang'] == 'de' else {'body': record['text'] + '!'}\n"
        "def shout(record):\n    return {'loud': record['body'].upper()}\n"
    )
    flags = ("--where", "score > 3", "--map", "mine:tag", "--map", "mine:shout", "--text-field", "loud")
    assert pack(write_records(tmp_path / f"in{suffix}"), tmp_path / "out", *flags).ok
    assert texts_of(tmp_path / "out") == ["ONE!", "FIVE!"]
    assert reasons_of(tmp_path / "out") == {2: "where", 3: "where", 4: "map"}
    assert str(tmp_path) not in sys.path


@pytest.mark.slow
def test_an_edited_function_is_run_again_even_in_one_process(tmp_path, module):
    source, flags = put(tmp_path / "in.jsonl", ["Ab"]), ("--map", "mine:f")
    module("def change(text):\n    return text.upper()\nf = lambda record: {'text': change(record['text'])}\n")
    first = pack(source, tmp_path / "out", *flags).json
    second = pack(source, tmp_path / "out", *flags).json
    assert (second["id"], second["tasks"]) == (first["id"], {"run": 1, "reused": first["tasks"]["run"] - 1})
    module("def change(text):\n    return text.lower()\nf = lambda record: {'text': change(record['text'])}\n")
    pack(source, tmp_path / "out", *flags).refused("maps", "--overwrite")
    assert pack(source, tmp_path / "out", *flags, "--overwrite").ok
    assert texts_of(tmp_path / "out") == ["ab"]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("1 / 0", "raised ZeroDivisionError in line 4 of mine.py"),
        pytest.param("__import__('sys').exit(3)", "raised SystemExit in line 4", marks=pytest.mark.slow),
        pytest.param("'text'", "returned text, not a dict or None", marks=pytest.mark.slow),
        pytest.param("{'text': chr(0xD800)}", "not valid JSON", marks=pytest.mark.slow),
        pytest.param(
            "{'body': 'x'}", "after --map, it has no field 'text' (fields found: body", marks=pytest.mark.slow
        ),
    ],
)
def test_a_failure_names_the_record_and_can_be_skipped(tmp_path, module, body, told):
    module(f"def f(record):\n    if record['text'] != 'two':\n        return record\n    return {body}\n")
    source = put(tmp_path / "in.jsonl", RECORDS)
    pack(source, tmp_path / "out", "--map", "mine:f").refused("in.jsonl, line 2", told)
    assert pack(source, tmp_path / "out", "--map", "mine:f", "--on-error", "skip", "--max-rejected", 0.5).ok
    assert told in tokenmill.why(tmp_path / "out", "in.jsonl:2").reason


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("mine", "package.module:function"),
        ("mine.py:f", "clean.py"),
        ("absent:f", "'absent'"),
        ("mine:g", "'g'"),
        ("mine:f", "a number"),
    ],
)
def test_what_is_no_function_is_refused(tmp_path, module, name, told):
    module("f = 3\n")
    pack(STORIES, tmp_path / "out", "--map", name).refused(told)


@pytest.mark.slow
def test_worker_processes_find_the_module_and_nothing_imports_numba(tmp_path, module):
    module("import os\ndef f(record):\n    open(f'ran-in-{os.getpid()}', 'w').close()\n    return record\n")
    source = put(tmp_path / "in.jsonl", ["word " * 100_000] * 34)
    arguments = pack_arguments(source, tmp_path / "out", "--map", "mine:f", "--task-size", "2MB", "--workers", 2)
    result = spawn("tokenmill", *arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.json["documents"] == 34
    assert len(list(tmp_path.glob("ran-in-*"))) >= 2
    assert "pipelines.job.curating" in result.err
    assert "numba" not in result.err


def test_a_sample_goes_by_the_text_alone(tmp_path):
    def sampled(name, texts, share, *flags):
        assert pack(put(tmp_path / f"{name}.jsonl", texts), tmp_path / name, "--sample", share, *flags).ok
        return set(texts_of(tmp_path / name))

    small, large = sampled("small", stories(), 0.1), sampled("large", stories(), 0.5)
    assert small < large
    assert (len(small), len(large)) == (pytest.approx(100, abs=30), pytest.approx(500, abs=50))
    assert sampled("reversed", stories()[::-1], 0.1) == small
    assert len(sampled("split", stories(), 0.1, "--val-fraction", 0.1)) > 0.75 * len(small)


def test_the_limits_on_length_are_inclusive_and_count_eos(tmp_path):
    lengths = list(map(len, expected_ids(stories())))
    assert {60, 80} <= set(lengths)
    found = pack(STORIES, tmp_path, "--min-tokens", 60, "--max-tokens", 80).json
    outside = {line: length for line, length in enumerate(lengths, 1) if not 60 <= length <= 80}
    assert reasons_of(tmp_path) == dict.fromkeys(outside, "length")
    assert found["dropped_tokens"] == {"length": sum(outside.values())}
