"""WARC and WET: the same records however a file is stored or cut, and an error for one that is not whole."""

import datetime
import gzip
import lzma
import random
import zlib

import brotli
import pytest

from pipelines.read.inputs import find_sources
from pipelines.read.pieces import cut_records, read_piece
from schemas.errors import InputError
from tests.support.crawls import crawl_of, gzipped, html, made_up_texts, prose, record, response, words_of
from tests.support.files import PEER_SAMPLES, archive, put
from tests.support.readers import TextField, all_values, read, read_with_rejects, values_in

TEXTS = made_up_texts(40)
RECORDS = crawl_of(TEXTS)
PAGE = html(prose("en")).encode()
STORED = {
    "a.warc": b"".join(RECORDS),
    "a.warc.gz": gzipped(RECORDS),
    "whole.warc.gz": gzip.compress(b"".join(RECORDS)),
    "blocks.WARC.GZ": gzipped(
        b"".join(RECORDS)[start : start + 999] for start in range(0, len(b"".join(RECORDS)), 999)
    ),
    "a.warc.xz": lzma.compress(b"".join(RECORDS)),
    "no-suffix": gzipped(RECORDS),
    "misnamed.jsonl": b"".join(RECORDS),
}


def fates(path, *records):
    """Each response's text or the reason for its drop."""
    (piece,) = cut_records(find_sources([str(put(path / "a.warc", b"".join(records)))], []).sources[0], 10**9)
    (batch,) = read_piece(piece, TextField(), 1 << 20)
    found = dict(zip(batch.lines, words_of(batch.values), strict=True)) | dict(batch.drops)
    assert (len(found), batch.rejects) == (batch.counts.lines, [])
    return [found[line] for line in sorted(found)]


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("task_size", [700, 9000, 10**9])
def test_each_page_is_read_once_and_keeps_its_number(tmp_path, name, task_size):
    found = read(put(tmp_path / name, STORED[name]), task_size)
    assert [line for line, _ in found] == list(range(1, 41))
    assert words_of(text for _, text in found) == TEXTS


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_one_file_is_shared_evenly_among_tasks(tmp_path, name):
    (source,) = find_sources([str(put(tmp_path / name, STORED[name]))], []).sources
    counts = [
        sum(len(batch.values) for batch in read_piece(piece, TextField(), 1 << 20))
        for piece in cut_records(source, source.size)
    ]
    assert len(counts) == 16
    assert max(counts) <= 5


@pytest.mark.parametrize("store", [b"".join, gzipped], ids=["plain", "gzip"])
def test_a_crawl_that_fetched_a_warc_gives_none_of_its_pages(tmp_path, store):
    inner = store(crawl_of(made_up_texts(150, seed=1)))
    outer = [*RECORDS[:60], response("https://site.example/inner.warc", inner, "application/warc"), *RECORDS[60:]]
    stored = b"".join(outer if store is not gzipped else (gzip.compress(each, 0) for each in outer))
    assert inner[:2000] in stored
    assert words_of(values_in(put(tmp_path / "a.warc", stored), 20_000)) == TEXTS


@pytest.mark.parametrize("store", [b"".join, gzipped], ids=["plain", "gzip"])
def test_a_file_that_is_cut_anywhere_within_a_record_is_an_error(tmp_path, store):
    records = crawl_of(["A short page about the ferry."] * 2)
    whole, ends = store(records), {len(store(records[:count])) for count in range(7)}
    for size in range(len(store(records[:3])), len(whole)):
        if not (size in ends or (store is not gzipped and ends & {size + 2, size + 4})):  # Only line ends are lost.
            with pytest.raises(InputError, match="a.warc.* is cut short"):
                read(put(tmp_path / "a.warc", whole[:size]), 10**9 if size % 2 else 300)


def test_damage_to_any_member_is_an_error_at_any_task_size(tmp_path):
    chance, whole = random.Random(0), STORED["a.warc.gz"]
    for _ in range(15):
        start = chance.randrange(len(whole) - 60)
        path = put(tmp_path / "a.warc.gz", whole[:start] + chance.randbytes(30) + whole[start + 30 :])
        with pytest.raises(InputError, match="a.warc.gz.*(damaged|cut short)"):
            read(path, chance.choice([2000, 10**9]))


def test_an_error_page_under_the_name_of_a_warc_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a WARC. Download it again"):
        read(put(tmp_path / "a.warc.gz", b"<?xml version='1.0'?><Error>SlowDown</Error>"))


def test_every_response_is_a_page_or_has_a_reason(tmp_path):
    url, text = "https://site.example/", " ".join(prose("en").split())
    expected = {
        response(url, PAGE): text,
        response(url, PAGE, "APPLICATION/XHTML+XML"): text,
        response(url, PAGE, ""): text,
        response(url, PAGE, "text/plain", WARC_Identified_Payload_Type="text/html"): text,
        record("response", url, "application/http", b"HTTP/2 200\nContent-Type: text/html\n\n" + PAGE): text,
        record("resource", url, "text/html", PAGE): text,
        record("conversion", url, "text/plain", prose("en").encode()): text,
        response(url, PAGE, status="301 Moved Permanently"): "not-a-page",
        response(url, PAGE, status="404 Not Found"): "not-a-page",
        response(url, PAGE, status="206 Partial Content"): "not-a-page",
        response(url, b"%PDF-1.7 <p>The text</p>", "application/pdf"): "not-a-page",
        response(url, b"%PDF-1.7 <p>The text</p>"): "not-a-page",
        response(url, b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0"): "not-a-page",
        response(url, '{"text": "a"}', "application/json"): "not-a-page",
        response(url, '<?xml version="1.0"?><rss>News</rss>', ""): "not-a-page",
        record("response", "dns:site.example", "text/dns", b"site.example. 60 IN A 192.0.2.1"): "not-a-page",
        record("response", url, "application/http", b""): "not-a-page",
        record("revisit", url, "application/http", b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n"): "not-a-page",
        response(url, "<html><script>start()</script></html>"): "no-text",
        response(url, html(prose("ru")).encode("cp1251")): "wrong-charset",
    }
    others = [
        record("warcinfo", "", "application/warc-fields", b"a: b"),
        record("resource", "metadata://log", "", b"a"),
    ]
    assert fates(tmp_path, *others, *expected) == list(expected.values())


def test_a_body_is_decoded_whether_or_not_the_crawler_has_done_so(tmp_path):
    def in_chunks(body):
        return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:100], body[100:], b""))

    zipped, chunked = "Content-Encoding: gzip", "Transfer-Encoding: chunked"
    bodies = [
        (gzip.compress(PAGE), [zipped]),
        (zlib.compress(PAGE), ["Content-Encoding: deflate"]),
        (brotli.compress(PAGE), ["Content-Encoding: br"]),
        (in_chunks(PAGE), [chunked]),
        (in_chunks(gzip.compress(PAGE)), [zipped, chunked]),
        (in_chunks(PAGE), [zipped, chunked]),
        (gzip.compress(PAGE), [zipped, chunked]),
        (PAGE, [zipped, chunked]),
        (PAGE, ["Content-Encoding: UTF-8"]),
    ]
    responses = [response("https://site.example/", body, headers=headers) for body, headers in bodies]
    cut = response("https://site.example/", in_chunks(PAGE)[:-50], headers=[chunked])
    assert fates(tmp_path, *responses, cut) == [*words_of([prose("en")] * len(bodies)), "not-a-page"]


@pytest.mark.parametrize(
    ("language", "codec", "label"),
    [
        ("de", "cp1252", "ISO-8859-1"),
        ("ru", "koi8-r", "koi8-r"),
        ("ja", "cp932", "Shift_JIS"),
        ("ja", "euc-jp", "EUC-JP"),
    ],
)
def test_a_page_is_read_in_the_charset_that_it_declares(tmp_path, language, codec, label):
    url, text = "https://site.example/", prose(language)
    with_meta = html(text, f'<meta charset="{label}">')
    responses = [
        response(url, html(text, '<meta charset="utf-8">').encode(codec), f"text/html; charset={label}"),
        response(url, with_meta.encode(codec), "text/html"),
        response(url, with_meta.encode("utf-8-sig"), f"text/html; charset={label}"),
        response(url, with_meta.encode("utf-16"), "text/html"),
    ]
    assert fates(tmp_path, *responses) == words_of([text] * 4)
    assert words_of(all_values(put(tmp_path / "a.html", with_meta.encode(codec)))) == words_of([text])
    assert words_of(all_values(put(tmp_path / "a.html", html(text).encode(codec)), encoding=codec)) == words_of([text])


def test_a_record_has_its_url_domain_and_date(tmp_path):
    records = [
        response("<https://User@WWW.Site.example:8080/é?a=1>", PAGE),
        response("http://[broken/", PAGE, WARC_Date="2008-10-294T05:21:46-0700"),
    ]
    (piece,) = cut_records(find_sources([str(put(tmp_path / "a.warc", b"".join(records)))], []).sources[0], 10**9)
    (batch,) = read_piece(piece, TextField(), 1 << 20)
    date = datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC)
    assert list(batch.fields.values()) == [
        {"url": "https://User@WWW.Site.example:8080/é?a=1", "domain": "www.site.example", "date": date},
        {"url": "http://[broken/", "domain": None, "date": None},
    ]


def test_a_page_that_the_extractor_cannot_take_is_one_bad_record_with_its_place(tmp_path):
    deep = response("https://site.example/deep", "<div>" * 100_000 + "The text")
    path = put(tmp_path / "a.warc.gz", gzipped([*RECORDS[:90], deep, *RECORDS[90:]]))
    found, ((line, reason),) = read_with_rejects(path, 3000)
    assert (len(found), line) == (40, 31)
    assert reason.endswith("(the page https://site.example/deep)")
    with pytest.raises(InputError, match="a.warc.gz, response 31: "):
        all_values(path, task_size=3000)


def test_only_a_page_is_held_to_the_size_limit(tmp_path):
    film = response("https://site.example/film", bytes(3 << 20), "video/mp4")
    assert len(values_in(put(tmp_path / "a.warc", film + RECORDS[1]), max_record=10_000)) == 1
    with pytest.raises(InputError, match="response 2: the record is over .* Raise --max-record-size"):
        read(put(tmp_path / "a.warc", film + response("https://site.example/", PAGE * 20)), max_record=10_000)


def test_a_warc_in_an_archive_is_read(tmp_path):
    assert words_of(all_values(put(tmp_path / "a.zip", archive({"crawl/a.warc.gz": STORED["a.warc.gz"]})))) == TEXTS


@pytest.mark.skipif(not PEER_SAMPLES.exists(), reason="the samples are not here")
@pytest.mark.parametrize("name", ["whirlwind.warc.gz", "whirlwind.warc.wet.gz"])
def test_common_crawls_own_files(name):
    (text,) = values_in(PEER_SAMPLES / name, 2000)
    assert "Escopete ye un municipio d'a provincia de Guadalachara" in text
    assert "<" not in text
