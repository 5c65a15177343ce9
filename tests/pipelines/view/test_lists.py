"""The overview, the lists and the threshold, against `query`, `curate` and plain Python."""

import math
import re
import shlex
import shutil
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from pipelines.tools.browse import dataset, histograms
from pipelines.tools.browse.ranking import first_in_order
from tests.support.curation import texts_of
from tests.support.files import ROOT, put
from tests.support.viewer import viewing
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command


def lines_of(visit, clauses):
    return [row["line"] for row in tokenmill.query(visit.viewer.url, f"SELECT line FROM documents {clauses}")]


def numbers_in(text):
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)]


def test_every_bar_leads_to_as_many_documents_as_it_shows(typed):
    charts, conditions = typed().ok.of_class("chart"), {}
    titles = [chart.xpath("h3/bdi")[0].text for chart in charts]
    assert titles[:4] == ["Sources", "Languages", "Domains", "Lengths, in tokens"]
    assert {"score", "date", "day", "tags", "meta.stars", "meta.Kind", "flag", 'odd "name" <b>'} <= {*titles}
    assert sorted(charts[2].xpath("a/bdi/text()")) == ["[::1]", "a.example", "b.example"]
    assert len(charts[titles.index("epoch")].xpath("svg/a")) > 10
    for title, chart in zip(titles, charts, strict=True):
        shown = 0
        for bar in chart.xpath("a|svg/a"):
            (count,) = numbers_in(bar.xpath("span|title")[0].text.rpartition(": ")[2])
            conditions[dict(parse_qsl(urlsplit(bar.get("href")).query))["where"]] = count
            shown += count
        missing = sum(typed.follow(link).ok.total for link in chart.xpath("p/a/@href"))
        assert shown + missing == 240 or title in ("tags", "bytes"), title
    counting = ", ".join(f"count(*) FILTER ({condition}) AS n{number}" for number, condition in enumerate(conditions))
    (counts,) = tokenmill.query(typed.viewer.url, f"SELECT {counting} FROM documents")
    assert dict(zip(conditions, counts.values(), strict=True)) == conditions
    for condition in list(conditions)[::9]:
        assert typed("/documents", where=condition, all=1).ok.total == conditions[condition]


def test_the_funnel_leads_to_the_drops_and_the_settings_are_shown(curated):
    page, summary = curated().ok, tokenmill.inspect(curated.viewer.url)
    assert len(summary.dropped_by) == 5
    for reason, count in [*summary.dropped_by.items(), ("rejected", 1), ("kept", summary.documents)]:
        assert curated.follow(page.link(reason)).ok.total == count
    for told in (summary.id, "min_tokens10", "dedupnear", summary.tokenizer.fingerprint):
        assert told in page.text.replace(" ", "")


@pytest.mark.parametrize("column", ["views", "language", "date", "flag", "meta.stars", "price", "file"])
def test_a_sorted_list_has_the_order_of_sql_through_all_its_pages(typed, column):
    where = "tokens > 20"
    for order, sql in (("", "ASC"), ("descending", "DESC")):
        expected = lines_of(typed, f"WHERE {where} ORDER BY {column} {sql} NULLS LAST, split, document")
        assert typed.all_lines(where=where, sort=column, order=order) == expected


@given(
    st.lists(st.none() | st.sampled_from([math.nan, -math.inf, 0.0, 1.0, 2.0]) | st.floats(-9, 9), max_size=300),
    st.integers(1, 12),
    st.booleans(),
)
def test_the_first_in_order_are_those_of_a_stable_sort(values, count, descending):
    def key(row):
        value = values[row]
        return (2, 0) if value is None else (1, 0) if math.isnan(value) else (0, -value if descending else value)

    rows = np.arange(len(values))[1::2]
    for chosen in (None, rows):
        found = first_in_order(pa.chunked_array([values], pa.float64()), chosen, count, descending).rows
        assert found.tolist() == sorted(range(len(values)) if chosen is None else rows.tolist(), key=key)[:count]


def test_an_address_may_have_keys_that_no_page_knows(typed):
    assert typed.follow(f"/documents?self=1&path=2&token={typed.token}").ok.lines == typed("/documents").lines


def test_a_filter_may_calculate_and_may_start_with_where(typed):
    where = "tokens + 1 > 20 AND year(date) = 2022"
    assert typed.all_lines(where=f"WHERE {where}") == lines_of(typed, f"WHERE {where}") != []


def test_a_threshold_beyond_all_values_keeps_all_or_none(typed):
    for column in ("views", "price", "narrow"):
        with_values = len(lines_of(typed, f"WHERE {column} IS NOT NULL"))
        for cut, keep, staying in (("1e30", "", 0), ("1e30", "low", with_values), ("-1e30", "", with_values)):
            page = typed("/threshold", column=column, cut=cut, keep=keep).ok
            assert (page.texts("//ul[@class='figures']//b")[0], "curate" in page.text) == (str(staying), staying > 0)


def test_a_random_sample_has_an_address_and_repeats_no_document(typed):
    page = typed("/documents", seed="new", where="flag")
    seed = dict(parse_qsl(urlsplit(page.link("Next")).query))["seed"]
    assert typed("/documents", seed=seed, where="flag").lines == page.lines
    one, other = (typed.all_lines(seed=seed, where="flag") for seed in (1, 2))
    assert one != other
    assert sorted(one) == sorted(other) == sorted(lines_of(typed, "WHERE flag"))


def test_a_search_finds_and_marks_a_text_however_it_was_split(typed):
    data = tokenmill.open_dataset(typed.viewer.url)
    texts = {data.origin(number).line: text for number, text in enumerate(texts_of(typed.viewer.url))}
    wanted = texts[max(texts)][1:3]
    expected = [line for line, text in texts.items() if wanted in text]
    assert 1 < len(expected) < len(texts)
    assert typed.all_lines(search=wanted, where="split = 'train'") == expected
    page = typed("/documents", search=wanted)
    assert all(excerpt.xpath("mark")[0].text.startswith(wanted) for excerpt in page.of_class("excerpt"))
    assert typed("/documents", search="no such words").ok.total == 0


def test_a_page_that_runs_out_of_time_says_how_far_it_came(typed, monkeypatch):
    monkeypatch.setattr(dataset, "SCAN_SECONDS", 0)
    monkeypatch.setattr(dataset, "_BATCH_ROWS", 70)
    with viewing(typed.viewer.url) as visit:
        page = visit("/documents", where="tokens > 3", sort="tiny").ok
        assert "At least" in page.text
        partial = visit("/threshold")
        assert "of the first" in partial.notices
        assert {text[:9] for text in partial.texts("//ul[@class='figures']//b")} == {"At least "}
        monkeypatch.setattr(dataset, "SCAN_SECONDS", 100)
        assert visit.follow(page.link("Read on")).lines == typed("/documents", where="tokens > 3", sort="tiny").lines
        assert visit("/threshold").text == typed("/threshold").text


def test_a_large_dataset_is_charted_from_a_sample_that_can_take_in_every_shard(typed, monkeypatch):
    monkeypatch.setattr(histograms, "_LOCAL_LIMITS", (1, 256))
    monkeypatch.setattr(histograms, "_SAMPLED_ROWS", 100)
    shards = tokenmill.inspect(typed.viewer.url).shards
    with viewing(typed.viewer.url) as visit:
        page = visit().ok
        assert f"in 4 of {shards} shards" in " ".join(page.notices.split())
        assert f"in {shards} of {shards} shards" in visit.follow(page.link("Sample every shard")).text


@pytest.mark.parametrize(
    ("column", "cut", "keep"),
    [
        ("score", "0,7", ""),
        ("score", "0.7", "low"),
        ("narrow", "0.7", ""),
        ("narrow", "-0.3", "low"),
        ("tiny", "5e-10", ""),
        ("views", "2.5", ""),
        ("id", str(2**62 + 3), "low"),
        ("price", "4.105", ""),
        ("wide", str(10**30 + 3), ""),
        ("meta.stars", "", ""),
        ("order by", "0.5", ""),
        ('odd "name" <b>', "50", "low"),
        ("tokens", "40", ""),
    ],
)
def test_the_command_of_a_threshold_keeps_what_its_page_counts(typed, column, cut, keep, tmp_path):
    page = typed("/threshold", column=column, cut=cut, keep=keep).ok
    program, *arguments = shlex.split(page.texts("//div[@class='command']/code")[0])
    arguments[arguments.index("--output") + 1] = tmp_path / "cut"
    result = command(*arguments, "--json").json
    documents, tokens, going, *missing = (numbers_in(text)[0] for text in page.texts("//ul[@class='figures']//b"))
    assert (program, documents, tokens) == ("tokenmill", result["documents"], result["tokens"])
    assert going + sum(missing) == result["records"]["dropped"] > 0
    links = page.html.xpath("//ul[@class='figures']//a/@href")
    assert [typed.follow(link + "&all=1").total for link in links] == [documents, going, *missing]

    by_language = tokenmill.query(tmp_path / "cut", "SELECT count(*) n, sum(tokens) t FROM documents GROUP BY language")
    rows = [numbers_in(" ".join(row.xpath("td/text()")[:3])) for row in page.html.xpath("//tbody/tr")]
    assert sorted((row[0], row[2]) for row in rows if row[0]) == sorted((row["n"], row["t"]) for row in by_language)

    quoted = column if "." in column else '"' + column.replace('"', '""') + '"'
    for side, table, order in (("stay", "documents", not keep), ("go", "drops", keep)):
        nearest = (
            f"SELECT {quoted} v, line FROM {table} WHERE NOT isnan(v::DOUBLE) ORDER BY v {'' if order else 'DESC'}"
        )
        values = {row["line"]: row["v"] for row in tokenmill.query(tmp_path / "cut", nearest)}
        shown = [int(item.rpartition(":")[2]) for item in page.texts(f"//section[@class='{side}']//a[@data-item]")]
        assert [values[line] for line in shown] == list(values.values())[:5]


@pytest.mark.parametrize(
    ("path", "query", "message"),
    [
        ("/documents", {"where": "scroe > 1"}, "The columns are: split"),
        ("/documents", {"where": "score >"}, "syntax error"),
        ("/documents", {"where": "score + 1"}, "not true or false"),
        ("/documents", {"sort": "tags"}, "no column 'tags' to sort by"),
        ("/documents", {"sort": "score", "page": 401}, "ends after 10,000"),
        ("/documents", {"page": "0"}, "whole number from 1"),
        ("/documents", {"search": "x" * 10_001}, "the most is 10,000"),
        ("/document", {"number": 240}, "no document 240"),
        ("/document", {"split": "test"}, "Choose one of: train, val"),
        ("/document", {"start": 10**6}, "no token 1,000,000"),
        ("/record", {"file": "other", "line": 1}, "It has: in.parquet"),
        ("/record", {"file": "in.parquet", "line": 241}, "has no line 241"),
        ("/why", {"record": "https://none.example/"}, "No record"),
        ("/threshold", {"column": "language"}, "no column 'language' to cut on"),
        ("/threshold", {"cut": "1,250"}, "can be 1250 or 1.25"),
        ("/threshold", {"cut": "nan"}, "Write one number"),
    ],
)
def test_a_mistake_is_named(typed, path, query, message):
    page = typed(path, **query)
    assert (page.status, message in page.notices) == (400, True), page.notices


def test_a_page_shows_what_was_added_since_the_viewer_started(corpus, tmp_path):
    assert pack(corpus, tmp_path / "data").ok
    with viewing(tmp_path / "data") as visit:
        page = visit().ok
        assert "Nothing was dropped" in page.text
        assert "only number" in visit("/threshold").ok.notices
        assert "No curator has dropped" in visit("/drops").ok.notices
        advice = shlex.split(page.texts("//div[@class='command']/code")[0])
        assert command(*advice[1:]).ok
        assert "Languages" in visit().text
        first = tokenmill.inspect(tmp_path / "data").id
        assert pack(put(corpus / "more.jsonl", ["one more"]).parent, tmp_path / "data").ok
        assert visit("/documents").total == 121
        assert f"1 {first}120 documents" in visit().text
    with viewing(f"{tmp_path}/data#{first}") as visit:
        assert visit("/documents").total == 120
        assert f"data#{first}" in visit("/threshold").texts("//div[@class='command']/code")[0]


@pytest.mark.parametrize("name", ["dataset", "curated", "columns", "mixture", "without a tokenizer"])
def test_the_links_of_older_and_barer_datasets_all_work(name, story_data, tmp_path):
    if name == "without a tokenizer":
        files = tokenmill.export(story_data, to="megatron", output=tmp_path / "tokens").files
        assert command("import", files[0], "--output", tmp_path / "data", "--vocab-size", 600, "--eos-id", 0).ok
    else:
        shutil.copytree(ROOT / "tests/golden" / name, tmp_path / "data")
    with viewing(tmp_path / "data") as visit:
        waiting, kinds = [f"/?token={visit.token}"], set()
        while waiting:
            for link in visit.follow(waiting.pop()).ok.html.xpath("//a[starts-with(@href, '/')]/@href"):
                if (kind := re.sub("=[^&]*", "", link)) not in kinds and kind.count("&") < 4:
                    kinds.add(kind)
                    waiting.append(link)
        assert {"/threshold?token", "/document?split&number&token", "/documents?where&token"} <= kinds
        if name == "without a tokenizer":
            assert "--tokenizer" in visit().text
            assert numbers_in(visit("/document").passages[0]) == tokenmill.open_dataset(tmp_path / "data")[0].tolist()
            assert "without its tokenizer" in visit("/documents", search="a").notices
