"""The main text of a page, by resiliparse (fast) or trafilatura (precise).

One parse and one set of edits serve both. Either library is made for articles, so a forum's posts are taken by their
markup, and a page of which a library keeps little is read again with fewer rules.
"""

import re
from enum import Enum, auto
from importlib.metadata import version
from typing import Any

from pipelines.read.extraction.cost import check_cost
from pipelines.read.extraction.markup import article_part, from_headline, main_part, without_unread
from pipelines.read.extraction.structure import (
    NOTHING,
    Node,
    keep_structure,
    link_share,
    remove,
    renamed,
    select,
    tidied,
)
from pipelines.read.records import BadRecord
from schemas.sources import Extractor

_RULES = 1  # Raise it with any change in this package that changes a page's text.
_SHORTEST_PART = 100
_SHORTEST_ARTICLE = 400
_MAX_NESTED_LINKS = 10_000
# Past these trafilatura takes seconds, and lxml drops what is deeper than 255. Such a page gets the fast text.
_PRECISE_MAX_TAGS = 15_000
_PRECISE_MAX_LENGTH = 600_000
_PRECISE_MAX_DEPTH = 64

# resiliparse drops most texts of three bytes as icons: a dash between two links, or one Chinese character in bold.
_THREE_BYTES = re.compile(
    rb">\s*+(?:[^\xee<][^<][\x80-\xbf](?<!\xef[\x80-\xa3].)|&(?!nbsp|para|#x[eEfF]...;)#?\w{2,8};)(?=\s*+<)"
)

# phpBB, vBulletin, XenForo, MyBB, SMF, Discourse, Stack Exchange, Reddit, Hacker News, bbPress and Invision.
_FORUM_SOFTWARE = (
    ".postbody, [id^=post_message_], .js-post, .bbWrapper, .messageText, .post_body, .post_wrapper, .cooked, "
    ".crawler-post, .postcell, .s-prose, .usertext-body, shreddit-comment, .commtext, .bbp-reply-content, .cPost"
)
_POSTS = (
    ".postbody .content, .postbody:not(:has(.content)), [id^=post_message_], .js-post__content-text, "
    ".message-body .bbWrapper, .messageText, .post_body, .post > .inner, .cooked, .crawler-post .post, "
    ".js-post-body, .postcell .post-text, .answer .post-text, :is(.question, .answer) .s-prose, .comment-copy, "
    ".entry .usertext-body, [slot=text-body], [slot=comment], .commtext, .toptext, .bbp-topic-content, "
    ".bbp-reply-content, [data-role=commentContent]"
)
_THREAD_TITLES = (".topic-title, .threadtitle, .titleline, a.title, #question-header h1, #topic-title h1", "h1")
_THREADS = "[itemtype*=Forum], [itemtype*=QAPage], .thread, .forum, #thread, #topic, #forum"
_COMMENTS = ("#comments", ".comments-area", ".comment-list", ".commentlist")
# A gallery repeats its captions, for which the rules on repetition would drop the article.
_CAPTIONS = (".caption", ".wp-caption-text")
_HIDDEN = ("[hidden]", '[style*="display:none"]', '[style*="display: none"]')
_NAVIGATION = (
    "nav, aside, body > header, footer, #header, #footer, .footer, .menu, .nav, #nav, #menu, .sidebar, #sidebar, "
    "[role=navigation], [role=banner], [role=dialog], [role=contentinfo], [class*=cookie], [id*=cookie]"
)


class _Kind(Enum):
    """What a page says that it is."""

    ARTICLE = auto()
    DISCUSSION = auto()
    OTHER = auto()


# trafilatura takes one container, which may be only the first post or product. With less than this share of the fast
# text it has missed the content.
_PRECISE_LEAST_SHARE = {_Kind.ARTICLE: 0.4, _Kind.OTHER: 0.7}


def main_text(html: bytes, method: Extractor) -> str:
    """Give the main text of a page in UTF-8, or "". Raise `BadRecord` for a page that would stall the extractor."""
    page = without_unread(html)
    kind, part = _kind_and_part(page, method)
    # resiliparse takes any list that is less than four elements deep for a menu.
    if part and len(text := _extract(b"<main><main><main>" + part, kind, method)) >= _SHORTEST_PART:
        return text
    return _extract(page, _Kind.OTHER if kind is _Kind.ARTICLE else kind, method)


def extractor_version(method: Extractor) -> str:
    """Name all that decides the text, for a task's receipt."""
    libraries = ("resiliparse",) if method == "fast" else ("trafilatura", "lxml", "resiliparse")
    return ", ".join([*(f"{library} {version(library)}" for library in libraries), f"rules {_RULES}"])


def _kind_and_part(page: bytes, method: Extractor) -> tuple[_Kind, bytes]:
    if b"DiscussionForumPosting" in page or b"answerCount" in page:
        return _Kind.DISCUSSION, main_part(page)
    main = main_part(page)
    if b'content="article"' not in page:
        return _Kind.OTHER, main
    if (article := article_part(main or page)) and b"bbp-" not in article:  # bbPress puts its threads in an article.
        return _Kind.ARTICLE, article
    # trafilatura needs the elements around the headline.
    return _Kind.OTHER, (from_headline(main or page) if method == "fast" else b"") or main


def _extract(markup: bytes, kind: _Kind, method: Extractor) -> str:
    from resiliparse.parse.html import HTMLTree

    markup = _THREE_BYTES.sub(lambda match: match[0] + NOTHING.encode(), markup)
    check_cost(markup)
    try:
        tree = HTMLTree.parse(markup.decode("utf-8", "replace"))
        return "" if tree.body is None or tree.body.tag != "body" else tidied(_tree_text(tree, kind, method))
    except (BadRecord, ImportError, MemoryError):  # The last two say nothing about the page.
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's is no Exception.
            raise
        raise BadRecord(f"its markup made the extractor fail ({type(error).__name__})") from error


def _tree_text(tree: Node, kind: _Kind, method: Extractor) -> str:
    body = tree.body
    # A link's text is read again for each link around it. Only a table or the like between them lets links nest.
    nested = body.query_selector_all("a a")
    if len(nested) > _MAX_NESTED_LINKS:
        raise BadRecord(f"its markup has more than {_MAX_NESTED_LINKS:,} links inside links")
    for link in nested.values():
        renamed(tree, link, "span")
    keep_structure(tree)
    if kind is not _Kind.ARTICLE and body.query_selector(_FORUM_SOFTWARE) is not None and _keep_only_posts(tree):
        return _plain_text(tree, noscript=True, skip_elements=[".signature", *_HIDDEN])
    _keep_lists(tree)
    if kind is not _Kind.ARTICLE:
        _mend_manuals(body)
    has_comments = kind is not _Kind.ARTICLE and body.query_selector("[class*=omment], [class*=reply]") is not None
    if has_comments and body.query_selector(_THREADS) is not None:
        kind = _Kind.DISCUSSION
    text = _by_resiliparse(tree, kind)
    if has_comments and len(text) < _SHORTEST_ARTICLE:  # There is no article apart from the comments.
        kind = _Kind.DISCUSSION
        text = _by_resiliparse(tree, kind)
    if method == "precise" and kind is not _Kind.DISCUSSION:  # trafilatura drops posts, or changes their order.
        precise = _without_bullets(_by_trafilatura(body.html), text)
        if len(precise) >= len(text) * _PRECISE_LEAST_SHARE[kind]:
            text = precise
    if len(text) < _SHORTEST_ARTICLE and len(more := _all_but_navigation(tree)) > 1.5 * len(text):
        return more
    return text


def _plain_text(tree: Node, **options: Any) -> str:
    from resiliparse.extract.html2text import extract_plain_text

    return str(extract_plain_text(tree, list_bullets=False, alt_texts=False, **options))


def _by_resiliparse(tree: Node, kind: _Kind) -> str:
    if kind is _Kind.DISCUSSION:
        return _plain_text(tree, main_content=True, post_meta=False)
    return _plain_text(tree, main_content=True, post_meta=False, comments=False, skip_elements=_COMMENTS + _CAPTIONS)


def _by_trafilatura(html: str) -> str:
    from lxml import etree
    from lxml.html import HTMLParser, document_fromstring
    from trafilatura import extract

    if len(html) > _PRECISE_MAX_LENGTH or html.count("<") > _PRECISE_MAX_TAGS:
        return ""
    # A parser must not be shared among threads.
    root = document_fromstring(html.encode(), HTMLParser(encoding="utf-8", collect_ids=False, remove_comments=True))
    if root.xpath(f"boolean({'/*' * (_PRECISE_MAX_DEPTH + 1)})"):
        return ""
    for element in root.iter("span", "i", "b", "em", "strong"):
        if element.text is None and not len(element):  # trafilatura would drop the rest of its sentence with it.
            element.tag = "empty"
    etree.strip_tags(root, "empty", "code")  # What is left of code is inline, and would get a line of its own.
    # fast=True leaves out two further extractors, which take 40% of the time and add 0.002 to F1.
    return extract(root, fast=True, favor_precision=True, include_comments=False) or ""


def _without_bullets(text: str, fast_text: str) -> str:
    """Take off the dash that trafilatura puts before a list's items, but none that the page has, as in dialogue."""
    own = {line[:10] for line in map(str.strip, fast_text.split("\n")) if line.startswith("- ")}
    lines = map(str.strip, text.split("\n"))
    return "\n".join(line if line[:10] in own else line.removeprefix("- ") for line in lines)


def _keep_only_posts(tree: Node) -> bool:
    """Leave the thread's title and posts as the whole body, if it has some."""
    body = tree.body
    posts: list[Node] = []
    for post in select(body, _POSTS):
        if not (posts and posts[-1].contains(post)):
            posts.append(post)
    if len(posts) < 2 or 10 * sum(len(post.text.split()) for post in posts) < len(body.text.split()):
        return False
    titles = [title for selector in _THREAD_TITLES if (title := body.query_selector(selector)) is not None]
    if titles and not any(post.contains(titles[0]) for post in posts):
        posts.insert(0, titles[0])
    for child in body.child_nodes.values():
        remove(child)
    for post in posts:
        remove(post)
        body.append_child(tree.create_element("div")).append_child(post)
    return True


def _keep_lists(tree: Node) -> None:
    """resiliparse drops a <ul> that is near the top or a fifth links, but no <ol>."""
    for element in select(tree.body, "ul:not([class*=menu], [class*=nav], [class*=share], [class*=social], ul ul *)"):
        links = len(element.query_selector_all("a"))
        if links:
            has_words = len(element.text.split(None, 3 * links)) > 3 * links
            is_at_risk = has_words and _starts_with_prose(element) and link_share(element) < 0.5
        else:
            is_at_risk = not element.matches("body > * > * > * ul")
        if is_at_risk:
            renamed(tree, element, "ol")


def _starts_with_prose(element: Node) -> bool:
    """Most lists are menus, and one item tells so at less cost than all links."""
    return bool(element.first_element_child is None or link_share(element.first_element_child) < 0.9)


def _mend_manuals(body: Node) -> None:
    """A sidebar inside a section is part of a manual's text, and a wiki's link to edit a section is not."""
    for element in select(body, ".section > .sidebar, .chapter > .sidebar, .sidebarblock, .mw-editsection"):
        if element.tag == "span":
            remove(element)
        else:
            element.delattr("class")


def _all_but_navigation(tree: Node) -> str:
    for element in select(tree.body, _NAVIGATION):
        remove(element)
    for element in reversed(select(tree.body, ":is(ul, ol):not(ul *, ol *), div:not(:has(div))")):
        if link_share(element) > 0.7:
            remove(element)
    for element in select(tree.body, "figure, noscript"):
        if element.tag == "figure" or len(element.text) >= _SHORTEST_ARTICLE:  # A short one asks for JavaScript.
            renamed(tree, element, "div")
    return "" if link_share(tree.body) > 0.7 else _plain_text(tree, skip_elements=_HIDDEN)
