"""Web pages outside a WARC, the choice of a folder's files, and lists of files."""

import gzip

import pytest

from pipelines.read import url_lists
from pipelines.read.inputs import find_sources
from schemas.errors import InputError
from tests.support.crawls import crawl_of, gzipped, html, made_up_texts, record, words_of
from tests.support.curation import reasons_of, texts_of
from tests.support.files import TOKENIZER, jsonl, parquet_of, put
from tests.support.pages import column, stored_text
from tests.support.readers import all_values
from tests.support.without_beam import pack, tokenmill

TEXTS = made_up_texts(6)
PAGES = list(map(html, TEXTS))
CRAWLS = [gzipped(crawl_of(TEXTS[:3])), gzipped(crawl_of(TEXTS[3:]))]
PATHS = [f"crawl-data/CC-MAIN-2026-09/segments/{number}/warc/part-{number}.warc.gz" for number in (0, 1)]


@pytest.mark.parametrize(
    ("files", "glob", "read"),
    [
        ("a.html b.HTM c.html.gz style.css robots.txt", "", "a.html b.HTM c.html.gz"),
        ("a.html robots.txt README.md", "**", "a.html"),
        ("a.html b.html notes.txt", "**", "notes.txt"),
        ("a.html a.jsonl", "", "a.jsonl"),
        ("a.html a.jsonl", "*.html", "a.html"),
        ("a.warc.gz b.warc c.wet index.jsonl a.html", "", "a.warc.gz b.warc c.wet"),
        ("warc/a.warc.gz wet/a.warc.wet.gz wet/b.warc.wet.gz", "", "warc/a.warc.gz wet/b.warc.wet.gz"),
        ("a.warc.gz a.warc.wet.gz", "*.wet.gz", "a.warc.wet.gz"),
    ],
)
def test_which_files_of_a_folder_are_read(tmp_path, files, glob, read):
    for name in files.split():
        data = jsonl(["a"]) if "jsonl" in name else b"".join(crawl_of(["a"])) if ".w" in name else b"Some text"
        put(tmp_path / name, gzip.compress(data) if name.endswith(".gz") else data)
    assert [source.name for source in find_sources([str(tmp_path / glob)], []).sources] == read.split()


def test_one_page_among_many_texts_is_not_taken_for_the_corpus(tmp_path):
    for name in ("index.html", "a.txt", "b.txt"):
        put(tmp_path / name, b"Some text")
    with pytest.raises(InputError, match=r"No file to read.*\*\.txt"):
        find_sources([str(tmp_path)], [])


def test_html_files_give_their_main_text_unless_they_are_read_as_text(tmp_path):
    for number, page in enumerate(PAGES):
        put(tmp_path / "site" / f"{number}.html", page.encode())
    assert words_of(all_values(tmp_path / "site")) == TEXTS
    assert all_values(tmp_path / "site/*.html", read_as="text") == PAGES


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_the_main_text_takes_the_place_of_a_field_of_html(tmp_path, name):
    pages = [*PAGES, "<p> </p>"]
    data = {
        "a.jsonl": jsonl({"Page": page, "text": "Old words", "id": 7} for page in pages),
        "a.parquet": parquet_of(Page=[page.encode() for page in pages], id=[7] * 7),
        "a.csv": "".join(["id;Page\n", *('7;"{}"\n'.format(page.replace('"', '""')) for page in pages)]).encode(),
    }
    out = tmp_path / "out"
    result = pack(put(tmp_path / name, data[name]), out, "--html-field", "Page", "--keep-field", "*")
    assert list(result.json["columns"]) == ["id", "language", "language_score"]
    assert (words_of(texts_of(out)), column(out, "id")) == (TEXTS, [7] * 6)
    assert list(reasons_of(out).values()) == ["no-text"]
    assert "Menu" not in stored_text(out)
    assert "Old words" not in stored_text(out)


def test_pack_and_check_name_the_flag_for_texts_that_are_pages(tmp_path):
    put(tmp_path / "in/pages.jsonl", [{"body": f"<!-- saved -->\n{page}"} for page in PAGES])
    put(tmp_path / "in/prose.jsonl", [{"body": f"<b>{text}</b> <html> is a tag"} for text in TEXTS])
    packed = pack(tmp_path / "in", tmp_path / "out", "--text-field", "body").ok.err
    checked = tokenmill("check", tmp_path / "in", "--tokenizer", TOKENIZER, "--text-field", "body").ok.out
    for said in (packed, checked):
        assert "The texts of pages.jsonl are whole HTML pages" in said
        assert "--html-field body" in said
    assert "HTML" not in pack(tmp_path / "in", tmp_path / "mended", "--html-field", "body").ok.err


def test_mistakes_with_a_field_of_html_are_named(tmp_path):
    source, out = put(tmp_path / "a.jsonl", [{"raw_html": page, "size": 1} for page in PAGES]), tmp_path / "out"
    pack(source, out).refused("give --html-field raw_html")
    pack(source, out, "--html-field", "page").refused("no field 'page'", "raw_html", "--html-field")
    pack(source, out, "--html-field", "size").refused("a number, not HTML")
    pack(source, out, "--html-field", "raw_html", "--keep-field", "raw_html").refused("--keep-field cannot be")
    pack(source, out, "--html-field", "raw_html", "--kind", "chat").refused("Leave out --kind chat")


def served_crawl(folder):
    for path, crawl in zip(PATHS, CRAWLS, strict=True):
        put(folder / path, crawl)
    return put(folder / "crawl-data/CC-MAIN-2026-09/warc.paths.gz", gzip.compress("\n".join(PATHS).encode()))


def test_common_crawls_list_is_read_from_its_server_a_mirror_or_a_download(tmp_path, web, monkeypatch):
    listed = served_crawl(web.folder)
    monkeypatch.setattr(url_lists, "COMMON_CRAWL", web.url)
    downloaded = put(tmp_path / "downloads/warc.paths.gz", listed.read_bytes())
    for location in (f"{web.url}/crawl-data/CC-MAIN-2026-09/warc.paths.gz", listed, downloaded):
        assert words_of(all_values(location, task_size=900)) == TEXTS
    assert find_sources([str(listed)], []).sources[0].url == str(web.folder / PATHS[0])


@pytest.mark.parametrize("name", ["urls.txt", "urls", "some.paths"])
def test_a_list_is_known_by_its_lines_however_it_was_saved(tmp_path, web, name):
    served_crawl(web.folder)
    lines = ["# Two files", *(f"{web.url}/{path} " for path in PATHS), "", f"{web.url}/{PATHS[0]}"]
    for codec in ("utf-8-sig", "utf-16"):
        assert words_of(all_values(put(tmp_path / name, "\r\n".join(lines).encode(codec)))) == TEXTS


def test_a_list_may_name_files_of_any_format_beside_it(tmp_path):
    put(tmp_path / "a.jsonl", ["One"])
    put(tmp_path / "b/c.wet", record("conversion", "https://site.example/", "text/plain", b"Two"))
    assert all_values(put(tmp_path / "all.paths", b"a.jsonl\nb/c.wet\n")) == ["One", "Two"]
    assert all_values(put(tmp_path / "note.txt", b"See\nb/c.wet\n")) == ["See\nb/c.wet\n"]


def test_a_bad_list_is_refused_with_its_line(tmp_path, web):
    here = put(tmp_path / "a.warc.gz", CRAWLS[0])
    with pytest.raises(InputError, match="warc.paths, line 2: no file is at .*b.warc.gz"):
        all_values(put(tmp_path / "warc.paths", b"a.warc.gz\nb.warc.gz\n"))
    with pytest.raises(InputError, match="lists no file"):
        all_values(put(tmp_path / "warc.paths", b"\n"))
    put(web.folder / "warc.paths", str(here).encode())
    with pytest.raises(InputError, match="line 1 names a file of this machine"):
        all_values(f"{web.url}/warc.paths")
