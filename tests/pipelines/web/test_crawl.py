"""From a crawl to a dataset: its columns and drops, `why`, `check`, and FineWeb's recipe."""

import pytest

import tokenmill
from pipelines.read.extraction import main_text
from tests.support import commands
from tests.support.crawls import crawl_of, fetched, gzipped, html, made_up_texts, prose, response, words_of
from tests.support.curation import curate, reasons_of, texts_of
from tests.support.files import ROOT, SAMPLE, TOKENIZER, put
from tests.support.pages import rows, stored_text
from tests.support.without_beam import pack
from tests.support.without_beam import tokenmill as command

RECORDS = [
    *fetched("https://news.example/ferry", prose("en")),
    response("https://news.example/@old", b"", status="301 Moved Permanently"),
    *fetched("https://zeitung.example/F%C3%A4hre", prose("de")),
    *fetched("https://mirror.example/ferry", prose("en")),
    response("https://news.example/deep", "<div>" * 100_000 + "The text"),
    *fetched("https://news.example/ferry", "A later visit found that the page about the ferry had been taken down."),
]
SKIP = ("--on-error", "skip", "--max-rejected", 0.5)
FLAGS = ("--language", "en", "--filter", "gopher", "--dedup", "near", *SKIP)


@pytest.fixture(scope="module")
def crawl(tmp_path_factory):
    return put(tmp_path_factory.mktemp("crawl") / "a.warc.gz", gzipped(RECORDS))


@pytest.fixture(scope="module")
def curated(crawl):
    assert pack(crawl, crawl.parent / "curated", *FLAGS).ok
    return crawl.parent / "curated"


def test_every_response_is_accounted_for_with_its_columns(curated):
    assert tokenmill.inspect(curated).records.read == 6
    assert rows(curated, "SELECT line, domain, language, reason, year(date) FROM records ORDER BY line") == [
        (1, "news.example", "en", None, 2026),
        (2, "news.example", None, "not-a-page", 2026),
        (3, "zeitung.example", "de", "language", 2026),
        (4, "mirror.example", "en", "exact-duplicate", 2026),
        (6, "news.example", "en", "gopher:min-words", 2026),
    ]
    assert command("verify", curated).ok


@pytest.mark.parametrize(
    ("url", "line", "fate", "reason"),
    [
        ("https://news.example/ferry", 1, "kept", None),
        ("HTTP://News.Example/ferry/#top", 1, "kept", None),
        ("news.example/@old", 2, "dropped", "not-a-page"),
        ("https://zeitung.example/Fähre", 3, "dropped", "language"),
        ("https://mirror.example/ferry", 4, "dropped", "exact-duplicate"),
        ("a.warc.gz:4", 4, "dropped", "exact-duplicate"),
    ],
)
def test_why_takes_a_url_as_a_browser_shows_it(curated, url, line, fate, reason):
    found = command("why", curated, url, "--json").json
    assert (found["line"], found["fate"], found.get("reason")) == (line, fate, reason)


def test_why_tells_of_a_bad_page_a_second_visit_and_an_unknown_url(curated, story_data):
    assert tokenmill.why(curated, "https://news.example/deep").fate == "rejected"
    assert "a.warc.gz:6" in command("why", curated, "https://news.example/ferry").ok.out
    german = tokenmill.why(curated, "a.warc.gz:3")
    assert (german.language, german.text[:9]) == ("de", "Die Fähre")
    command("why", curated, "https://news.example:8080").refused("No record", "tokenmill query")
    command("why", story_data, "https://news.example/").refused("--keep-field url")


def test_the_id_is_the_same_at_any_task_size_and_after_an_append(crawl, curated, tmp_path):
    assert pack(crawl, tmp_path / "cut", *FLAGS, "--task-size", 500).json["id"] == tokenmill.inspect(curated).id
    more = put(tmp_path / "b.warc", b"".join(crawl_of(["The later page. " + prose("en")[::-1], prose("ja")])))
    appended = pack([crawl, more], tmp_path / "cut", *FLAGS, "--task-size", 500).json
    assert appended["tasks"]["reused"] >= 5
    assert appended["id"] == pack([crawl, more], tmp_path / "fresh", *FLAGS).json["id"]


def test_filtering_later_gives_the_same_dataset(crawl, tmp_path):
    assert pack(crawl, tmp_path / "all", *SKIP).ok
    later = curate(tmp_path / "all", tmp_path / "later", "--filter", "gopher").json
    assert later["id"] == pack(crawl, tmp_path / "at once", *SKIP, "--filter", "gopher").json["id"]


def test_another_extractor_or_version_of_it_reuses_no_task(crawl, tmp_path, monkeypatch):
    first = pack(crawl, tmp_path, *SKIP).json
    assert pack(crawl, tmp_path, *SKIP).json["tasks"]["run"] == 0
    monkeypatch.setattr(main_text, "extractor_version", lambda method: "next")
    assert pack(crawl, tmp_path, *SKIP).json["tasks"]["run"] > 0
    pack(crawl, tmp_path, *SKIP, "--extract", "precise").refused("--overwrite")
    assert pack(crawl, tmp_path, *SKIP, "--extract", "precise", "--overwrite").json["id"] != first["id"]
    assert words_of(texts_of(tmp_path))[0] == " ".join(prose("en").split())


def test_a_page_that_its_url_rules_out_is_never_extracted(crawl, tmp_path, monkeypatch):
    seen, extract = [], main_text.main_text
    monkeypatch.setattr(main_text, "main_text", lambda page, method: seen.append(page) or extract(page, method))
    conditions = ("--where", "domain != news.example", "--where", "text contains ferry", "--where", "date > 2020-01-01")
    assert pack(crawl, tmp_path / "out", *conditions).ok
    assert {page.decode() for page in seen} == {html(prose("de")), html(prose("en"))}
    assert reasons_of(tmp_path / "out") == dict.fromkeys((1, 2, 3, 5, 6), "where")
    assert pack(crawl, tmp_path / "blocked", "--block-domains", put(tmp_path / "list", b"news.example")).ok
    assert "taken down" not in stored_text(tmp_path / "blocked")


@pytest.mark.slow
def test_a_function_gets_the_main_text_and_decides_the_columns(crawl, tmp_path, monkeypatch):
    put(tmp_path / "edit.py", b"def page(record): return {'text': record['text'][:9], 'domain': record['domain']}")
    monkeypatch.chdir(tmp_path)
    assert pack(crawl, tmp_path / "out", "--map", "edit:page", *SKIP).ok
    assert texts_of(tmp_path / "out") == ["The ferry", "Die Fähre", "The ferry", "A later v"]
    assert "https://" not in stored_text(tmp_path / "out")


def test_check_shows_pages_and_projects_the_funnel(tmp_path):
    texts = [f"{prose('de' if number > 450 else 'en')}\n{text}" for number, text in enumerate(made_up_texts(600))]
    texts = [text[: len(prose("de")) + 60] for text in texts]
    records = [*crawl_of(texts), *[response("https://site.example/old", b"", status="302 Found")] * 100]
    source = put(tmp_path / "a.warc.gz", gzipped(records))
    result = tokenmill.check(source, tokenizer=TOKENIZER, language="en")
    packed = pack(source, tmp_path / "out", "--language", "en").json
    assert result.dropped_by == pytest.approx(packed["records"]["dropped_by"], rel=0.15)
    assert result.projected.tokens == pytest.approx(packed["tokens"], rel=0.15)
    assert [page.reason for page in result.pages] == [None, None, "language"]
    first = result.pages[0]
    assert (first.url, first.before[:11], first.after[:9]) == ("https://site.example/0", "<body><nav>", "The ferry")
    shown = command("check", source, "--tokenizer", TOKENIZER, "--language", "en").ok.out
    assert all(words in shown for words in ("https://site.example/0", "dropped: language", "drops by not-a-page"))


@pytest.mark.slow
def test_the_recipe_takes_the_sample_from_a_store_through_beam_to_training(tmp_path, s3):
    from formats import storage

    storage.write(f"{s3}/crawl.warc.gz", (SAMPLE / "crawl.warc.gz").read_bytes())
    flags = ("--config", ROOT / "examples/fineweb.yaml", "--task-size", "100kB")
    found = commands.pack(f"{s3}/crawl.warc.gz", tmp_path / "data", *flags, "--workers", 2).json
    assert found["records"]["kept"] > 200
    assert {"not-a-page", "language", "gopher:min-words"} <= found["records"]["dropped_by"].keys()
    assert "miller@" not in stored_text(tmp_path / "data")
    on_beam = commands.pack(SAMPLE / "crawl.warc.gz", tmp_path / "beam", *flags, "--", "--runner=FnApiRunner")
    assert on_beam.json["id"] == found["id"]
    steps = ("--steps", 2, "--seq-len", 32, "--batch-size", 2, "--device", "cpu")
    assert commands.runner("train", tmp_path / "data", "--output", tmp_path / "run", *steps).ok
