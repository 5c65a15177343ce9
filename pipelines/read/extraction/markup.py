"""Cut a page's markup before it is parsed: take out what never holds main text, and find the part that does."""

import re
from itertools import islice

RAW_TEXT = "script style title textarea iframe noembed noframes"
# Each branch either runs to the page's end and matches, or gives up at the next tag of its name, so the time is linear.
# To ignore the case of start tags would cost a third more. What is not cut here is left out later.
_UNREAD = re.compile(
    rf"""
    <(?=!-|s(?:cr|ty|vg|el)|n(?:av|oe|of)|t(?:it|ex)|ifr|asi|but|f(?:ig|oo)|SCR|STY)  # Most tags fail here, early.
    (?<![="'(]<) (?<!\w[ ]<)  # Those may be inside an attribute's value.
    (?: !(?=--) [^>]*+ (?:(?<!--)(?<!--!)>[^>]*+)*+ >?
      | (?:script|title|textarea|iframe) \b [^<>]*+ (?<=/)>  # Empty in XHTML, but to the parser never closed.
        (?=\s*+<(?!/(?:script|title|textarea|iframe)|!--))
      | ({RAW_TEXT.replace(" ", "|")}|SCRIPT|STYLE) (?=[\s>]) (?![^<>]{{0,40}}?(?:math/|ld\+json)) [^<]*+
        (?: <!-- (?:[^<-]++|-(?!->)|<(?!/?(?i:\1)))*+ <(?i:script) .*? (?:-->|\Z) )?  # It writes another script.
        [^<]*+ (?:<(?!/(?i:\1)[\s/>])[^<]*+)*+ (?:</[^>]*+>?)?
      | (svg|select|nav|aside|button|figure|footer) (?=[\s>]) [^<]*+
        (?:<(?!/?\2[\s/>]|!--|script|pre|code|table|math|blockquote|main|h1)[^<]*+)*+ </\2\s*+>
    )""".encode(),
    re.DOTALL | re.VERBOSE,
)


def without_unread(html: bytes) -> bytes:
    """Cut scripts, styles, comments, drawings and menus, which are most of a page. Formulas and JSON-LD stay."""
    return _UNREAD.sub(b"", html)


_START_TAG = re.compile(rb"<(main|article|div|section)(?:\s[^<>]*+)?>")
_MAX_INNER_TAGS = 2000  # Of the element's own name. With more, the whole page is read.


def main_part(markup: bytes) -> bytes:
    """Give what the page marks as its main content, or b"". All later steps then read less."""
    return _only_element(markup, b"<main") or _only_element(markup, b'role="main"')


def article_part(markup: bytes) -> bytes:
    """Give what the page marks as its one article's text, or b""."""
    for mark in b'="articleBody"', b"entry-content", b"article-body", b"post-content":
        if part := _only_element(markup, mark):
            return part
    part = _only_element(markup, b"<article")
    return part if b"<h1" in part else b""


def from_headline(markup: bytes) -> bytes:
    """Give an article's page from its first headline on, or b"" if paragraphs come before that."""
    start = markup.find(b"<h1")
    return markup[start:] if start >= 0 and 5 * markup.count(b"</p>", 0, start) < markup.count(b"</p>", start) else b""


def _only_element(markup: bytes, mark: bytes) -> bytes:
    """Give what is inside the element whose start tag has the mark, if the mark is nowhere after that element."""
    found = markup.find(mark)
    if found < 0 or markup[found + len(mark) : found + len(mark) + 1] not in b"\"'> \n":
        return b""
    opening = _START_TAG.match(markup, markup.rfind(b"<", 0, found + 1))
    if not opening or opening.end() < found or b"hidden" in opening[0]:
        return b""
    depth = 0
    for tag in islice(re.compile(rb"<(/?)%b[\s>]" % opening[1]).finditer(markup, opening.start()), _MAX_INNER_TAGS):
        depth += -1 if tag[1] else 1
        if not depth:
            return markup[opening.end() : tag.start()] if markup.find(mark, tag.end()) < 0 else b""
    return b""
