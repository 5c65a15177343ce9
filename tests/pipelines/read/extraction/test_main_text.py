import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipelines.read.extraction import main_text as extraction
from pipelines.read.extraction.charset import encoded
from pipelines.read.extraction.main_text import extractor_version
from pipelines.read.records import BadRecord


def main_text(html, method):
    return extraction.main_text(encoded(html), method)


PROSE = [
    "The mill on the river was built in stone, and its wheel turned for two hundred years without a long pause.",
    "Farmers brought their grain in autumn, waited in the yard, and took the flour home before the first snow fell.",
    "When the railway came, the miller bought a steam engine, which his neighbours thought a waste of good money.",
    "Today the building is a museum, and on Sundays a volunteer opens the sluice so that children can see it work.",
    "The roof was mended last spring with slates from the same quarry that had supplied the first builders.",
]
REPLIES = [
    "My starter smells of vinegar after two days and the loaf stays flat. What am I doing wrong with it?",
    "Feed it twice a day and keep it somewhere warmer. Mine took two weeks to become strong enough.",
    "Rye flour helped in my case, and so did water that had stood overnight to lose its chlorine.",
]
MENU = '<nav><a href="/">Home</a> <a href="/shop">Shop</a></nav>'
FOOTER = '<footer><a href="/privacy">Privacy policy</a></footer>'


@pytest.fixture(params=["fast", "precise"])
def method(request):
    return request.param


def paragraphs(texts):
    return "".join(f"<p>{text}</p>\n" for text in texts)


def page(body, head=""):
    return f"<!DOCTYPE html><html><head><title>Mills</title>{head}</head><body>{MENU}{body}{FOOTER}</body></html>"


def article(middle="", after="", head=""):
    return page(f"<article>{paragraphs(PROSE[:3])}{middle}{paragraphs(PROSE[3:])}</article>{after}", head)


def test_an_article_is_its_paragraphs_on_a_line_each(method):
    assert main_text(article('<img src="a.png" alt="A wheel">'), method) == "\n".join(PROSE)


@pytest.mark.parametrize(
    ("markup", "lines"),
    [
        ("<pre>def f(x):\n    if x:\n\treturn  1\n\n    pass\n</pre>", "def f(x):\n    if x:\n\treturn  1\n\n    pass"),
        (
            '<div class="code-toolbar"><pre><code><span class="k">if</span> a &lt; b:\n<span>  </span>'
            '<span class="comment"># why</span></code></pre></div>',
            "if a < b:\n  # why",
        ),
        ("<ul><li>Run it:<pre> a\n   b</pre></li></ul>", "Run it:\n a\n   b"),
        ("<pre><div>a:</div><div>  b</div></pre>", "a:\n  b"),
        ("<div><code>a:<br>&nbsp;&nbsp;b</code></div>", "a:\n  b"),
        (
            '<figure class="highlight"><table><tr><td class="gutter"><pre>1\n2</pre></td>'
            '<td class="code"><pre>a:<br>  b</pre></td></tr></table></figure>',
            "a:\n  b",
        ),
        (
            "<figure><table><caption>Yield</caption><tr><th></th><th>Rye</th><th>Oats</th></tr>"
            "<tr><td>May</td><td></td><td><p>4</p><p>sacks</p></td></tr></table></figure>",
            "Yield\n| Rye | Oats\nMay | | 4 sacks",
        ),
        (
            "<table><tr><td rowspan=2>a<td colspan=2>b<td>c<tr><td>d<td>e<td>f</table>",
            "a | b | | c\n| d | e | f",
        ),
        ("<ul><li>Two cups of flour</li><li>One egg</li></ul>", "Two cups of flour\nOne egg"),
        ('<ul class="ingredients"><li><label><input type=checkbox>One egg</label></ul>', "One egg"),
        ("<p>- Is it ready? she asked.</p>", "- Is it ready? she asked."),
    ],
)
def test_blocks_keep_their_shape(method, markup, lines):
    assert main_text(article(markup), method) == "\n".join([*PROSE[:3], lines, *PROSE[3:]])


TEX = (
    '<semantics><msup><mi>x</mi><mn>2</mn></msup><annotation encoding="application/x-tex">x^2</annotation></semantics>'
)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ('<code class="email">grind(rye)</code>', "grind(rye)"),
        ("x<sup>2</sup> + e<sup>n+1</sup> in H<sub>2</sub>O", "x^2 + e^{n+1} in H_2O"),
        ("10<sup>-3</sup> of <sup>14</sup>C", "10^-3 of ^14C"),
        ("the 1<sup>st</sup> Mill<sup>®</sup>", "the 1st Mill®"),
        ('1850<sup><a href="#n">[1]</a></sup> or 1851<sup><a href="#n">2</a></sup>', "1850[1] or 1851[2]"),
        ('<span class="MathJax_Preview">a</span><script type="math/tex">a<b</script>', "$a<b$"),
        ('<script type="math/tex; mode=display">\\sum_i i</script>', "$$\\sum_i i$$"),
        (f"<math>{TEX}</math>", "$x^2$"),
        ("<math><mfrac><mi>a</mi><msqrt><mi>b</mi></msqrt></mfrac></math>", "$\\frac{a}{\\sqrt{b}}$"),
        (
            f'<span class="katex"><span class="katex-mathml"><math>{TEX}</math></span>'
            '<span class="katex-html" aria-hidden="true">x2</span></span>',
            "$x^2$",
        ),
        (
            '<span class="mwe-math-element"><span style="display: none;"><math alttext="{\\displaystyle y_1}">'
            '<mi>y</mi></math></span><img src="y.svg" alt="y_1"></span>',
            "$y_1$",
        ),
        ('<img src="f.png" class="latex" alt="a+b">', "$a+b$"),
        ("<b>水</b>、<b>車</b> <i>&mdash;</i>", "水、車 —"),
        ('a <span class="icon"></span>wheel', "a wheel"),
        ("<time>3 May</time>", "3 May"),
        ('<a title="the <script> tag" href="/">this</a>', "this"),
        ('a<script><!--\ndocument.write("<script src=a></script>");\n//--></script> b', "a b"),
        ("a<!-- <p>b</p> --><svg><text>c</text></svg><style>p{}</style>", "a"),
    ],
)
def test_a_sentence_stays_whole(method, markup, text):
    found = main_text(article(f"<p>The old miller wrote down {markup} in his book of accounts.</p>"), method)
    assert f"The old miller wrote down {text} in his book of accounts." in found.split("\n")


def test_a_layout_table_has_no_separators(method):
    html = f'<table><tr><td><a href="/">Home</a></td><td><h1>Mills</h1>{paragraphs(PROSE)}</td></tr></table>'
    assert main_text(html, method).endswith("\n".join(PROSE))
    assert "|" not in main_text(html, method)


FORUMS = {
    "phpbb": '<div class="post"><dl class="postprofile"><dt>ann</dt><dd>Posts: 12</dd></dl><div class="postbody">'
    '<p class="author">by ann</p><div class="content">{}</div><div class="signature">Bake on</div></div></div>',
    "vbulletin": '<table class="tborder"><tr><td class="alt2">Posts: 12</td><td class="alt1">'
    '<div id="post_message_7">{}</div></td></tr></table>',
    "xenforo": '<article class="message"><div>Posts: 12</div><article class="message-body">'
    '<div class="bbWrapper">{}</div></article></article>',
    "discourse": '<noscript><div class="topic-body crawler-post"><div class="post"><p>{}</p></div></div></noscript>',
    "stack exchange": '<div class="answer"><div class="s-prose js-post-body"><p>{}</p></div><a>Share</a></div>',
    "reddit": '<div class="thing comment"><div class="entry"><form class="usertext"><div class="usertext-body">'
    '<div class="md"><p>{}</p></div></div></form></div></div>',
    "hacker news": '<table class="comment-tree"><tr class="athing comtr"><td></td><td><div class="comment">'
    '<div class="commtext c00">{}</div></div></td></tr></table>',
    "unknown comments": '<div class="comment"><div class="comment-body"><p>{}</p></div></div>',
    "unknown posts": '<article class="post"><p>{}</p><p>Good luck.</p></article>',
}


@pytest.mark.parametrize("name", FORUMS)
def test_a_forum_keeps_every_post(method, name):
    text = main_text(page("<h1>Flat bread</h1>" + "".join(map(FORUMS[name].format, REPLIES))), method)
    assert [line for line in text.split("\n") if line in REPLIES] == REPLIES
    assert not any(junk in text for junk in ("Posts: 12", "Bake on", "Privacy", "|"))


def test_comments_count_only_in_a_discussion(method):
    comments = f'<div id="comments">{"".join(map(FORUMS["unknown comments"].format, REPLIES))}</div>'
    assert main_text(article(after=comments), method) == "\n".join(PROSE)
    head = '<script type="application/ld+json">{"@type": "DiscussionForumPosting"}</script>'
    assert main_text(article(after=comments, head=head), method) == "\n".join(PROSE + REPLIES)


def test_an_article_that_is_marked_is_read_alone(method):
    body = f'<div class="entry-content"><div>{paragraphs(PROSE)}</div></div><div>{paragraphs(REPLIES)}</div>'
    assert main_text(page(body, '<meta property="og:type" content="article">'), method) == "\n".join(PROSE)


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("", ""),
        ("<frameset><frame src=a></frameset>", ""),
        (page(""), ""),
        ("Only words.", "Only words."),
        ("<p>Closed today.</p>", "Closed today."),
        ("<ul><li>Flour<li>Water</ul>", "Flour\nWater"),
        ("<p>水車小屋は川のそばにある。</p>", "水車小屋は川のそばにある。"),
        ("<p>a\0b\ud800c&#0;&#xd800;\x01</p>", "ab\ufffdc\ufffd\ufffd"),
        ('<script src="a.js"/><p>After an empty script.</p>', "After an empty script."),
        (page(f'<div class="modal">{paragraphs(PROSE)}</div>'), "\n".join(PROSE)),
        (page(f"<main></main><div>{paragraphs(PROSE)}</div>"), "\n".join(PROSE)),
        (page(f"<noscript>{paragraphs(PROSE)}</noscript>"), "\n".join(PROSE)),
    ],
    ids=range(12),
)
def test_short_and_odd_pages(method, html, text):
    assert main_text(html, method) == text


@pytest.mark.parametrize("tag", ["div", "font", "span"])
def test_deep_text_is_not_lost(method, tag):
    assert REPLIES[0] in main_text(article(f"<{tag}>" * 400 + REPLIES[0] + f"</{tag}>" * 400), method)


def test_a_failure_of_the_library_is_a_bad_record(monkeypatch):
    monkeypatch.setattr("trafilatura.extract", lambda *args, **options: 1 / 0)
    with pytest.raises(BadRecord, match="made the extractor fail [(]ZeroDivisionError"):
        main_text(article(), "precise")


def test_the_version_names_the_library():
    assert "resiliparse" in extractor_version("fast")
    assert "trafilatura" in extractor_version("precise")


TAGS = "div p b a pre code table tr td th ul li sup sub math mi svg script select figure main time br h1"


def test_any_markup_gives_the_same_clean_text_in_any_order_and_thread(method):
    tags = TAGS.split()
    pieces = [*(f"<{tag}>" for tag in tags), *(f"</{tag}>" for tag in tags), *PROSE, "\0", "\udc00", "<!--", "水", "\n"]
    generator = random.Random(29)
    pages = ["".join(generator.choices(pieces, k=40)) for _ in range(100)]
    texts = [main_text(html, method) for html in pages]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda html: main_text(html, method), reversed(pages))) == texts[::-1]
    assert not {"\0", "\udc00", "\u2bfa"} & set("".join(texts))
