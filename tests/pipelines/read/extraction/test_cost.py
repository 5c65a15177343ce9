import pytest

from pipelines.read.extraction import cost
from pipelines.read.extraction.main_text import main_text
from pipelines.read.records import BadRecord


def attributes(count):
    return " ".join(f'a{number}=">"' for number in range(count))


STALLING = {
    "divs": ("<div>" * 5000, "nested more than"),
    "lists": ("<ul><li>" * 5000, "nested more than"),
    "tables": ("<table><tr><td>" * 5000, "nested more than"),
    "drawings": ("<svg><g>" * 5000, "nested more than"),
    "end tags that end nothing": ("<span><div></span>" * 5000, "nested more than"),
    "end tags in values": ('<div title="></div>">' * 5000, "nested more than"),
    "empty tags that are not": ("<div/>" * 5000, "nested more than"),
    "headings that a link keeps open": ("<h1><a><br>" * 5000, "nested more than"),
    "bold": ("<b>" * 30_000, "too complex"),
    "depth times text": ("<div>" * 1000 + "word " * 200_000, "too complex"),
    "copies": ("<p>" + "".join(f"<b id={number}>" for number in range(800)) + "<p>x" * 1000, "too complex"),
    "copied attributes": (f'<p><a href="{"x" * 100_000}">' + "<p>x" * 1000, "too complex"),
    "text between ignored tags": ("some more words </x a=b>" * 10_000, "too complex"),
    "text between cells": ("<table>" + "some more words <tr><td>a</td>" * 10_000, "too complex"),
    "options": ("<select>" + "<option>x" * 30_000, "too complex"),
    "attributes": (f"<p {attributes(30_000)}>", "attributes"),
    "names": ("".join(f"<br a{number}>" for number in range(11_000)), "names"),
    "links": ("<a><marquee>" + "<a></a>" * 10_001, "links inside links"),
}


@pytest.mark.parametrize("name", STALLING)
def test_a_page_that_would_stall_is_a_bad_record(name):
    html, reason = STALLING[name]
    with pytest.raises(BadRecord, match=f"^its .*{reason}"):
        main_text(html.encode(), "fast")


@pytest.mark.parametrize(("limit", "reason"), [("MAX_TAGS", "tags"), ("MAX_BYTES", "longer")])
def test_size_has_a_limit(monkeypatch, limit, reason):
    monkeypatch.setattr(cost, limit, 5000)
    with pytest.raises(BadRecord, match=reason):
        main_text(b"<p>word" * 6000, "precise")


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "<p>word"),
        ("", "word<br>"),
        ("<ul>", "<li><a href=/>a</a> word or two"),
        ("<dl>", "<dt>a<dd>word"),
        ("<table>", "<tr><td><font size=2>word"),
        ("", "<font face=Arial><p>word</font>"),
        ("<select>", "<option>a"),
    ],
)
def test_unclosed_tags_are_ordinary(start, repeated):
    cost.check_cost((start + repeated * 5000).encode())


def test_a_span_is_limited():
    assert len(main_text(b"<table><tr><th colspan=999999999 rowspan=999999>a<td>b<tr><td>c</table>", "fast")) < 200
