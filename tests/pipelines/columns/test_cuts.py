"""`curate` on columns: thresholds, SQL, and the takedown of a domain."""

import gzip
import json
from collections import Counter

import pytest

import tokenmill
from pipelines.curate.batch import Batch
from pipelines.curate.curator import Context
from pipelines.curate.domains import BlockDomains
from tests.support.commands import tokenmill as command
from tests.support.curation import curate, made_up, reasons_of, rewrapped, texts_of
from tests.support.files import TOKENIZER, put, stories
from tests.support.pages import as_parquet, column, packed, pages, rows, stored_text
from tests.support.without_beam import pack

RECORDS = pages()


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuts")
    source = as_parquet(folder / "a.parquet", RECORDS)
    return packed(source, folder / "raw", keep_field="*", measure="gopher", shard_size="4kB")


@pytest.fixture
def no_text(monkeypatch):
    def forbid():
        monkeypatch.setattr(Batch, "reading", property(lambda batch: pytest.fail("a curator read the text")))

    return forbid


def is_acme(record):
    return record["url"].split("/")[2].lower() in ("acme.example", "www.acme.example")


def test_a_file_is_packed_once_queried_cut_three_times_cleared_of_a_domain_and_exported(raw, tmp_path, no_text):
    no_text()
    assert command("query", raw, "SELECT count(*) AS n FROM documents", "--json").json == {"n": 120}
    for least in (1, 2.5, 4):
        assert curate(raw, tmp_path / str(least), "--where", f"score >= {least}").ok
        assert texts_of(tmp_path / str(least)) == [record["text"] for record in RECORDS if record["score"] >= least]
    result = curate(tmp_path / "1", tmp_path / "clear", "--block-domains", put(tmp_path / "list", b"acme.example\n"))
    assert f"{tmp_path / '1'} still has the blocked pages. To retire it" in result.ok.err
    assert command("export", tmp_path / "clear", "--to", "jsonl", "--output", tmp_path / "text").ok
    (file,) = (tmp_path / "text").rglob("*.*")
    exported = [{key: row[key] for key in RECORDS[0]} for row in map(json.loads, file.read_text().splitlines())]
    assert exported == [record for record in RECORDS if record["score"] >= 1 and not is_acme(record)]


def test_where_and_select_take_stored_and_built_in_columns(raw, tmp_path, no_text):
    no_text()
    flags = ("--where", "language in [en, ja]", "--where", "gopher_words > 30", "--where", "file == a.parquet")
    result = curate(
        raw,
        tmp_path,
        *flags,
        "--select",
        "score + 1 < 5 AND year(DATE '2024-01-01') - 4 = 2020",
        "--select",
        "score * 20 > documents.gopher_words OR line = 7 -- it's so",
    )
    assert "--where 'file == \"a.parquet\"' dropped nothing" in result.ok.err
    expected = {}
    for line, record in enumerate(RECORDS, 1):
        words = len(record["text"].split())
        if record["language"] == "de" or words <= 30:
            expected[line] = "where"
        elif record["score"] >= 4 or not (record["score"] * 20 > words or line == 7):
            expected[line] = "select"
    assert reasons_of(tmp_path) == expected


def test_nested_fields_and_nulls(tmp_path):
    metas = [{"lang": "en", "tags": [{"k": "a"}]}, {"lang": "de", "tags": [{"k": "b"}]}, None, {"tags": []}]
    records = [{"text": "t", "meta": meta, "n": n} for meta, n in zip(metas, ["1", "n/a", "3", None], strict=True)]
    raw = packed(put(tmp_path / "a.jsonl", records), tmp_path / "raw", keep_field="*")
    cases = [("--where", "meta.lang != de", [1]), ("--where", "meta.tags.k contains b", [2])]
    cases += [("--where", "meta.lang == null", [3, 4]), ("--select", "meta.lang != 'de'", [1])]
    for flag, condition, lines in cases:
        assert curate(raw, tmp_path / "out", flag, condition, "--overwrite").ok
        assert column(tmp_path / "out", "line") == lines
    curate(raw, tmp_path / "no", "--where", "n > 0").refused("a.jsonl, line 2", "not a number")
    curate(raw, tmp_path / "no", "--where", "meta.x > 0").refused("'meta.x'", "meta.lang", "--keep-field")
    curate(raw, tmp_path / "no", "--block-domains", tmp_path).refused("'url'", "--url-field", "--keep-field")


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("score > (SELECT 2)", "own columns alone"),
        ("score > avg(score) OVER ()", "own columns alone"),
        ("score > median(score)", "own columns alone"),
        ("random() < 0.5", "--sample"),
        ("year(current_date) > 2000", "own columns alone"),
        ("age(TIMESTAMPTZ '2020-01-01') > INTERVAL 1 DAY", "own columns alone"),
        ("now() > TIMESTAMPTZ '2020-01-01'", "own columns alone"),
        ("score", "not true or false"),
        ("scor > 1", "The columns are"),
        ("score >", "syntax error"),
        ("url::INT > 0", "Could not convert"),
        ("score > 9", "No document is left"),
    ],
)
def test_a_select_that_cannot_be_right_is_refused(raw, tmp_path, condition, words):
    curate(raw, tmp_path, "--select", condition).refused(words)
    assert not (tmp_path / "manifest.json").exists()


def test_a_filter_on_stored_measures_reads_no_text_and_gives_the_same_id(tmp_path, no_text):
    texts = [*stories(60), *(made_up(seed, 8) * 9 for seed in range(5)), "one\ntwo\none\n" * 30, "日本語の文。" * 40]
    source, names = put(tmp_path / "a.jsonl", texts), ["gopher", "repetition", "fineweb"]
    settings = {"filter": names, "filter_option": ["min-words=30", "min-letter-words=0.7", "min-stop-words=off"]}
    stricter = settings | {"filter_option": ["min-words=60", "min-letter-words=0.7", "min-stop-words=off"]}
    from_text = packed(source, tmp_path / "from-text", **settings)
    measured = packed(source, tmp_path / "measured", measure=names)
    strict = packed(source, tmp_path / "strict", **stricter)
    assert tokenmill.inspect(measured).id == tokenmill.inspect(packed(source, tmp_path / "plain")).id
    assert len({reason.partition(":")[0] for reason in reasons_of(from_text).values()}) > 1
    no_text()
    assert tokenmill.curate(measured, output=tmp_path / "a", **settings).id == tokenmill.inspect(from_text).id
    tokenmill.curate(from_text, output=tmp_path / "b", **stricter)
    assert texts_of(tmp_path / "b") == texts_of(strict)
    whole = {row["line"]: row for row in tokenmill.query(measured, "SELECT COLUMNS('^line|_') FROM documents")}
    for row in tokenmill.query(from_text, "SELECT COLUMNS('^line|(gopher|repetition|fineweb)_') FROM records"):
        assert row["gopher_words"] is not None
        assert all(value in (None, whole[row["line"]][name]) for name, value in row.items())


def blocker(folder, listed):
    flags = BlockDomains.Flags(block_domains=(str(put(folder / "list.txt", listed)),))
    plan = BlockDomains.plan(flags, Context("pack", None, None, print))
    curator = BlockDomains(plan.settings, plan.data)
    return lambda url: curator.drops_record({"url": url}, Counter()) == "blocked"


def test_a_domain_matches_itself_and_its_subdomains_however_the_url_is_written(tmp_path):
    blocks = blocker(tmp_path, "acme.example\nbücher.example\nxn--mnchen-3ya.example\n10.0.0.1\n".encode())
    blocked = [
        *("https://acme.example", "HTTP://A.B.ACME.Example./x", "acme.example:8080/x", "//acme.example?q"),
        *(
            "https://user:p@acme.example:1/",
            " <https://acme.example/>",
            "https://%61cme.example#x",
            ["x", "acme.example"],
        ),
        *(
            "https://xn--bcher-kva.example/",
            "https://WWW.MÜNCHEN.example",
            "http://10.0.0.1/",
            "http:\\\\acme.example\\x",
        ),
        "https://acme。example/",
    ]
    allowed = [
        *("https://notacme.example/", "https://acme.example.org/", "https://example/", "http://110.0.0.1/"),
        *("https://other.example/acme.example", "https://other.example?u=https://acme.example", ""),
        *("https://acme.example@other.example/", "https://other.example/@acme.example", None, 7),
    ]
    assert [url for url in blocked if not blocks(url)] == []
    assert [url for url in allowed if blocks(url)] == []


@pytest.mark.parametrize(
    "listed",
    [
        b"Domain\r\n\r\n  ACME.Example  \r\n",
        b"# a list\n0.0.0.0 acme.example # spam\n",
        b"! a list\n||acme.example^\n",
        b"*.acme.example",
        b".acme.example.\n",
        b'"https://acme.example/",\n',
        "acme.example\r\n".encode("utf-16"),
        "acme.example\n".encode("utf-8-sig"),
        gzip.compress(b"acme.example\n", mtime=0),
    ],
)
def test_a_list_as_people_write_it(tmp_path, listed):
    blocks = blocker(tmp_path, listed)
    assert [blocks(f"https://{host}/") for host in ("acme.example", "a.acme.example", "a.domain")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        (b"a.example\nacme.example/blog\n", "line 2.*a part of a site"),
        (b"a.example, b.example\n", "line 1.*not one domain"),
        (b"Our list\na.example\n", "line 1.*begin the line with #"),
        (b"# nothing\n", "no domain"),
    ],
)
def test_a_list_that_is_ambiguous_is_refused(tmp_path, listed, words):
    with pytest.raises(tokenmill.TokenmillError, match=words):
        blocker(tmp_path, listed)


@pytest.fixture
def site(tmp_path):
    """A blocked page with an exact and a near copy elsewhere, a short blocked page, and pages that stay."""
    page, short = "zq marker " + made_up(1), "zq marker short"
    texts = {"acme.example": page, "mirror.example": page, "near.example": rewrapped(page), "a.acme.example": short}
    records = [{"text": text, "url": f"https://{host}/", "title": text[:20]} for host, text in texts.items()]
    others = [{"text": made_up(seed), "url": "https://notacme.example/", "title": "A title"} for seed in (2, 3)]
    return put(tmp_path / "a.jsonl", records + others), put(tmp_path / "list", b"acme.example")


@pytest.mark.parametrize("deduplicates_first", [True, False])
def test_after_a_takedown_no_file_has_the_page_and_no_copy_brings_it_back(site, tmp_path, deduplicates_first):
    (source, listed), curating = site, {"dedup": "near", "min_tokens": 20}
    raw = packed(source, tmp_path / "raw", keep_field="*", **(curating if deduplicates_first else {}))
    assert "marker" in stored_text(raw)
    source.unlink()
    tokenmill.curate(raw, output=tmp_path / "new", block_domains=listed, **curating)
    assert "marker" not in stored_text(tmp_path / "new")
    assert rows(tmp_path / "new", "SELECT line, title FROM documents") == [(5, "A title"), (6, "A title")]
    assert rows(tmp_path / "new", "SELECT reason, url, twin_line FROM drops LIMIT 3") == [
        ("blocked", "https://acme.example/", None),
        ("exact-duplicate", "https://mirror.example/", 1),
        ("near-duplicate", "https://near.example/", 1),
    ]


def test_a_takedown_in_place_names_the_command_that_removes_the_text(site, tmp_path):
    source, listed = site
    raw = packed(source, tmp_path / "raw", keep_field="*", dedup="near")
    assert f"`tokenmill gc {raw} --keep 1`" in curate(raw, raw, "--block-domains", listed, "--overwrite").ok.err
    assert command("gc", raw, "--keep", 1).ok
    assert "marker" not in stored_text(raw)
    assert tokenmill.verify(raw).documents == 2


def test_packing_again_with_a_list_cannot_bring_a_dropped_copy_back(site, tmp_path):
    source, listed = site
    raw = packed(source, tmp_path / "raw", keep_field="url", dedup="near")
    pack(source, raw, "--dedup", "near", "--block-domains", listed, "--overwrite").refused(f"tokenmill curate {raw}")
    for _ in range(2):
        assert pack(source, tmp_path / "new", "--dedup", "near", "--block-domains", listed).ok


def test_a_pack_never_stores_a_blocked_page(tmp_path):
    records = [{"text": "zq marker", "URL": "https://acme.example/", "title": "zq marker"}, {"text": "a book"}]
    source, listed = put(tmp_path / "a.jsonl", records), put(tmp_path / "list", b"acme.example")
    result = pack(source, tmp_path / "out", "--block-domains", listed, "--keep-field", "*")
    assert result.json["dropped_by"] == {"blocked": 1}
    assert "records that have no URL in 'url'" in result.err
    assert "marker" not in stored_text(tmp_path / "out")
    assert tokenmill.check(source, tokenizer=TOKENIZER, block_domains=listed).dropped_by == {"blocked": 1}
    pack(source, tmp_path / "no", "--block-domains", listed, "--url-field", "link").refused("no URL", "--url-field")
    put(listed, b"other.example")
    pack(source, tmp_path / "out", "--block-domains", listed).refused("blocked_domains", "--overwrite")
    assert pack(source, tmp_path / "out", "--block-domains", listed, "--overwrite").json["documents"] == 2
