"""`query` and `annotate`, against plain Python over the records."""

import json
import shutil
from collections import Counter

import pytest

import tokenmill
from formats.dataset import Snapshot
from pipelines.job.worker import Worker
from tests.support.commands import tokenmill as command
from tests.support.files import ROOT, put
from tests.support.pages import as_parquet, column, packed, pages, rows
from tests.support.without_beam import loop_for_graph

RECORDS = pages()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("query")
    source = as_parquet(folder / "a.parquet", RECORDS)
    return packed(source, folder / "out", keep_field="*", where="score >= 1", shard_size="4kB", val_fraction=0.1)


@pytest.fixture
def plain(tmp_path):
    return packed(
        as_parquet(tmp_path / "in/a.parquet", RECORDS[:40]), tmp_path / "out", keep_field="url", shard_size="2kB"
    )


def test_the_share_of_each_language_that_each_rule_dropped(data):
    sql = """
        SELECT language, reason, count(*) / sum(count(*)) OVER (PARTITION BY language) AS share
        FROM records GROUP BY language, reason QUALIFY reason IS NOT NULL ORDER BY language"""
    read = Counter(record["language"] for record in RECORDS)
    dropped = Counter(record["language"] for record in RECORDS if record["score"] < 1)
    expected = [{"language": name, "reason": "where", "share": dropped[name] / read[name]} for name in sorted(read)]
    assert list(map(json.loads, command("query", data, sql, "--json").ok.out.splitlines())) == expected
    assert command("query", data, sql).ok.out.split()[:5] == ["language", "reason", "share", "de", "where"]


def test_a_result_is_a_sequence_of_dicts_with_whole_sums(data):
    result = tokenmill.query(data, "SELECT split, sum(tokens) AS tokens FROM documents GROUP BY 1 ORDER BY 1")
    expected = [{"split": name, "tokens": split.tokens} for name, split in tokenmill.inspect(data).splits.items()]
    assert list(result) == result[:] == result.table.to_pylist() == expected
    assert type(result[-1]["tokens"]) is int
    assert len(tokenmill.query(data, "FROM documents WHERE false")) == 0


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM documents",
        "FROM records;",
        "SELECT d FROM documents d",
        "SELECT COLUMNS('^u') FROM drops",
        "SELECT #6 FROM documents",
        "SUMMARIZE documents",
        "PIVOT documents ON split USING count(*)",
        "SELECT f FROM documents AS d(a, b, c, d, e, f)",
        "WITH t AS MATERIALIZED (FROM documents) SELECT * FROM t NATURAL JOIN t AS u",
        "CREATE TEMP TABLE t AS FROM documents; FROM t",
    ],
)
def test_a_column_is_read_although_the_query_does_not_name_it(data, sql):
    assert "https://" in str(list(tokenmill.query(data, sql)))


def test_sql_reaches_no_file_and_a_mistake_names_the_columns(data, tmp_path):
    own = put(tmp_path / "own.csv", b"a\n1\n")
    command("query", data, f"FROM read_csv('{own}')").refused("only the dataset's tables")
    command("query", data, f"COPY documents TO '{tmp_path}/x.csv'; SELECT 1").refused("only the dataset's tables")
    command("query", data, "SET enable_external_access = true; SELECT 1").refused("The query failed")
    command("query", data, "DELETE FROM documents").refused("The query failed")
    command("query", data, " ").refused("Write a SELECT")
    command("query", data, "SELECT lang FROM documents").refused("lang", "The columns are: split", "language")
    command("query", data, "SELEC 1").refused("syntax error")
    command("query", data, "SELECT url::INT FROM documents").refused("Could not convert")
    assert list(tmp_path.iterdir()) == [own]


def test_a_dataset_of_the_release_has_the_built_in_columns():
    url = ROOT / "tests/golden/curated"
    expected = [(drop.file, drop.line, drop.reason, drop.tokens) for drop in tokenmill.drops(url)]
    assert rows(url, "SELECT file, line, reason, tokens FROM drops") == expected
    assert rows(url, "SELECT sum(tokens) FROM documents") == [(tokenmill.inspect(url).tokens,)]


@pytest.mark.parametrize("name", ["dataset", "curated"])
def test_a_dataset_of_a_release_takes_columns_and_keeps_its_id(tmp_path, name):
    url = shutil.copytree(ROOT / "tests/golden" / name, tmp_path / name)
    before, origin = tokenmill.inspect(url).id, tokenmill.open_dataset(url).origin(0)
    tokenmill.annotate(url, join=put(tmp_path / "j.jsonl", [origin._asdict() | {"x": 1}]))
    assert (tokenmill.verify(url).id, column(url, "x")[:2]) == (before, [1, None])


def test_on_an_object_store(s3, tmp_path):
    url = packed(as_parquet(tmp_path / "a.parquet", RECORDS), f"{s3}/raw", keep_field="score")
    tokenmill.annotate(url, join=put(tmp_path / "j.jsonl", [{"file": "a.parquet", "line": 1, "label": 1}]))
    tokenmill.curate(url, output=f"{s3}/cut", select="score > 2 OR label = 1")
    tokenmill.export(f"{s3}/cut", to="tokenmill", output=f"{s3}/public")
    kept = [(line,) for line, record in enumerate(RECORDS, 1) if record["score"] > 2 or line == 1]
    assert rows(f"{s3}/public", "SELECT line FROM documents WHERE score IS NOT NULL") == kept


def test_measuring_rewrites_no_shard_and_keeps_the_id(plain):
    before, shards = tokenmill.inspect(plain).id, {path: path.stat().st_mtime_ns for path in plain.glob("shards/*")}
    tokenmill.annotate(plain, measure="gopher", sample=0.5)
    sampled = column(plain, "gopher_words")
    assert 10 < sampled.count(None) < 30
    assert command("annotate", plain, "--measure", "gopher", "--measure", "fineweb", "--json").json["id"] == before
    tokenmill.annotate(plain, measure="gopher", sample=0.1)
    words = [len(record["text"].split()) for record in RECORDS[:40]]
    assert column(plain, "gopher_words") == column(f"{plain}#{before}", "gopher_words") == words
    assert all(found in (None, count) for found, count in zip(sampled, words, strict=True))
    assert shards == {path: path.stat().st_mtime_ns for path in plain.glob("shards/*")}
    command("annotate", plain).refused("No setting says what to add")


def test_a_join_matches_file_and_line_and_a_second_one_adds_to_it(plain, tmp_path):
    table = put(
        tmp_path / "a.csv", "File;Line;label;url\r\nin/a.parquet;9;0,5;x\r\na.parquet;2;1;y\r\n".encode("utf-8-sig")
    )
    assert (
        "leaves out the fields that the dataset has of its own: url"
        in command("annotate", plain, "--join", table).ok.err
    )
    more = [{"file": "a.parquet", "line": line, "Label": label} for line, label in ((40, 7), (2, 3))]
    tokenmill.annotate(plain, join=put(tmp_path / "b.jsonl", more))
    assert rows(plain, "SELECT line, label FROM documents WHERE label IS NOT NULL") == [(2, 3), (9, 0.5), (40, 7)]
    assert column(plain, "url") == [record["url"] for record in RECORDS[:40]]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([{"file": "b.parquet", "line": 1, "x": 1}], ("'b.parquet'", "Give one of: a.parquet")),
        ([{"file": "a.parquet", "line": 0, "x": 1}], ("line 0", "count from 1")),
        ([{"file": "a.parquet", "line": 121, "x": 1}], ("line 121", "no such line")),
        ([{"file": "a.parquet", "line": 4, "x": x} for x in (1, 2)], ("line 4 twice",)),
        ([{"id": 4, "x": 1}], ("j.jsonl, line 1", "needs a `file` and a `line`")),
        ([{"file": "a.parquet", "line": 4, "url": "x"}], ("no field that the dataset lacks",)),
    ],
)
def test_a_join_that_cannot_be_right_is_refused(data, tmp_path, records, words):
    command("annotate", data, "--join", put(tmp_path / "j.jsonl", records)).refused(*words)


@pytest.mark.parametrize("job", ["annotate", "pack"])
def test_a_column_that_is_added_while_a_job_runs_is_not_lost(plain, tmp_path, monkeypatch, job):
    files = [put(tmp_path / f"{name}.jsonl", [{"file": "a.parquet", "line": 1, name: 1}]) for name in "xy"]
    commit = Worker.commit

    def run():
        return (
            tokenmill.annotate(plain, join=files[1])
            if job == "annotate"
            else packed(tmp_path / "in", plain, shard_size="2kB")
        )

    def annotate_and_commit(worker, done):
        monkeypatch.undo()
        tokenmill.annotate(plain, join=files[0])
        commit(worker, done)

    monkeypatch.setattr(Worker, "commit", annotate_and_commit)
    with loop_for_graph(), pytest.raises(tokenmill.TokenmillError, match="so nothing was .* again"):
        run()
    run()
    assert rows(plain, "SELECT x FROM documents WHERE line = 1") == [(1,)]
    assert ("y" in tokenmill.inspect(plain).columns) == (job == "annotate")


def test_beams_own_workers_replay_each_task_and_give_the_same_columns(data, tmp_path):
    beam = ["--direct_num_workers=2", "--direct_running_mode=multi_threading", "--direct_runner_bundle_repeat=1"]
    flags = {"select": "score > 2", "block_domains": put(tmp_path / "list", b"acme.example")}
    for name, options in (("beam", beam), ("pool", [])):
        tokenmill.curate(data, output=tmp_path / name, **flags, beam_options=options)
        tokenmill.annotate(tmp_path / name, measure="fineweb", beam_options=options)
    assert rows(tmp_path / "beam", "FROM records ORDER BY line") == rows(
        tmp_path / "pool", "FROM records ORDER BY line"
    )


def test_the_golden_dataset_with_columns_reads_as_it_was_written():
    url = ROOT / "tests/golden/columns"
    assert tokenmill.verify(url).columns["meta"] == "struct<lang: string>"
    assert rows(url, "SELECT line, reason, id, meta.lang, gopher_words, label FROM records ORDER BY file, line") == [
        (1, None, "1", "en", 3, None),
        (2, "where", "2", "de", None, None),
        (1, None, "x", None, 2, True),
    ]


def test_annotating_an_earlier_version_leaves_the_current_one(plain, tmp_path):
    earlier = Snapshot.open(plain).url
    as_parquet(tmp_path / "in/b.parquet", RECORDS[40:50])
    packed(tmp_path / "in", plain, shard_size="2kB")
    tokenmill.annotate(earlier, join=put(tmp_path / "j.jsonl", [{"file": "a.parquet", "line": 1, "x": 1}]))
    assert "x" in tokenmill.inspect(earlier).columns
    assert (tokenmill.inspect(plain).documents, list(tokenmill.inspect(plain).columns)) == (50, ["url"])
