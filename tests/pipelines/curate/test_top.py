"""`curate --top` against one plain sort, with so few marks that every round is needed."""

import math
import random
import shlex
from fractions import Fraction

import pytest

import tokenmill
from pipelines.job.curating import cut
from tests.support.curation import curate, made_up
from tests.support.files import parquet_of, put
from tests.support.scorers import packed
from tests.support.without_beam import pack

VALUES = {
    "floats": lambda chance, line: chance.gauss(0, 1e-3),
    "grades": lambda chance, line: chance.randint(-2, 2),
    "one value": lambda chance, line: chance.choice([0.0, -0.0]),
    "sorted": lambda chance, line: -line,
    "booleans": lambda chance, line: chance.random() < 0.3,
}


def records(value, count=400, seed=0):
    chance = random.Random(seed)
    sizes = [int(chance.paretovariate(1.2) * 3) for _ in range(count)]
    return [{"text": made_up(line, size), "q": value(chance, line)} for line, size in enumerate(sizes)]


def rows(url):
    return list(tokenmill.query(url, "SELECT line, tokens, q FROM documents ORDER BY line"))


def plain_top(documents, share, sign=-1):
    wanted, kept = math.ceil(Fraction(share) * sum(row["tokens"] for row in documents)), []
    for row in sorted(documents, key=lambda row: (sign * row["q"], row["line"] * 0x9E3779B97F4A7C15 % 2**64)):
        if wanted > 0:
            kept.append(row)
        wanted -= row["tokens"]
    return sorted(kept, key=lambda row: row["line"])


@pytest.mark.parametrize("kind", VALUES)
def test_the_cut_is_that_of_one_sort(tmp_path, kind, monkeypatch):
    chance = random.Random(kind)
    flags = ("--keep-field", "q", "--task-size", "6kB", "--val-fraction", 0.1)
    data = packed(tmp_path / "data", records(VALUES[kind], seed=kind), *flags)
    monkeypatch.setattr(cut, "MARKS", 0)
    for number, (share, marks) in enumerate([("0.1", 1), (f"{chance.random():.3f}", 5), ("1e-9", 3), ("1", 1000)]):
        monkeypatch.setattr(cut, "LEAST_MARKS", marks)
        sign = chance.choice([-1, 1])
        assert curate(data, tmp_path / str(number), "--top", f"{'-' * (sign > 0)}q={share}").ok
        assert rows(tmp_path / str(number)) == plain_top(rows(data), share, sign)


def test_ties_are_spread_evenly_whatever_tasks_packed_them(tmp_path):
    source, ids = put(tmp_path / "in.jsonl", records(VALUES["one value"])), set()
    for size in ("5kB", "1MB"):
        assert pack(source, tmp_path / size, "--keep-field", "q", "--task-size", size).ok
        ids.add(curate(tmp_path / size, tmp_path / f"top-{size}", "--top", "q=25%").json["id"])
    assert len(ids) == 1
    lines = [row["line"] for row in rows(tmp_path / "top-1MB")]
    assert len([line for line in lines if line <= 200]) == pytest.approx(len(lines) / 2, abs=2)
    assert curate(tmp_path / "1MB", tmp_path / "top-1MB", "--top", "q=0.25").json["tasks"]["run"] == 0
    assert "warning" not in curate(tmp_path / "1MB", tmp_path / "few", "--top", "q=0.01").ok.err


def test_the_share_is_of_what_the_other_curators_leave(tmp_path):
    originals = [record | {"text": f"Home and away\n{record['text']}"} for record in records(VALUES["floats"], 200)]
    data = packed(tmp_path / "data", originals + originals[:80], "--keep-field", "q", "--task-size", "6kB")
    others = ("--dedup", "exact", "--min-tokens", 6, "--max-line-repeats", 50)
    assert curate(data, tmp_path / "others", *others).ok
    result = curate(data, tmp_path / "top", *others, "--top", "q=0.3").json
    kept = plain_top(rows(tmp_path / "others"), "0.3")
    assert rows(tmp_path / "top") == kept
    assert list(result["dropped_by"])[-2:] == ["exact-duplicate", "top"]
    drop = next(tokenmill.drops(tmp_path / "top", reason="top"))
    told = tokenmill.why(tmp_path / "top", f"data.jsonl:{drop.line}")
    assert told.measure == pytest.approx(originals[drop.line - 1]["q"], abs=1e-6)
    assert told.threshold == pytest.approx(min(row["q"] for row in kept), abs=1e-6)
    curate(data, tmp_path / "none", "--top", "q=0.3", "--min-tokens", 10**6).refused("length")


def test_a_document_without_a_value_stops_the_job_and_the_remedy_works(tmp_path):
    values = [1.0, None, math.nan, math.inf, -math.inf, 2.0]
    source = put(tmp_path / "in.parquet", parquet_of(text=["same"] * 6, meta=[{"it's": value} for value in values]))
    assert pack(source, tmp_path / "data", "--keep-field", "meta").ok
    top = ("--top", "meta.it's=0.5")
    message = curate(tmp_path / "data", tmp_path / "top", *top).refused("in.parquet, line 2", "cannot rank").err
    remedy = shlex.split(message[message.index("--select") :].strip().removesuffix("."))
    assert curate(tmp_path / "data", tmp_path / "top", *top, *remedy).json["dropped_by"] == {"select": 2, "top": 2}
    assert tokenmill.open_dataset(tmp_path / "top").columns("line")[0].to_pylist() == [4, 6]


def test_a_bad_setting_is_refused(tmp_path):
    data = packed(tmp_path / "data", records(VALUES["floats"], 5), "--keep-field", "q")
    for setting in ("q", "q=0", "q=10", "q=101%", "q=-0.1", "q=nan", "=0.1", "q=0,1"):
        curate(data, tmp_path / "top", "--top", setting).refused("quality=0.1")
    curate(data, tmp_path / "top", "--top", "Quality=0.1").refused("has only:", "annotate --score")
    curate(data, tmp_path / "top", "--top", "file=0.1").refused("column of numbers")
    curate(data, tmp_path / "top", "--top", "q=0.1", "--top", "tokens=0.1").refused("twice")
