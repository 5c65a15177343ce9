"""Refuse a page that would stall the parser or the extractor.

The parser's cost is the depth times the tags, plus a copy of every unclosed formatting element for each block. The
extractor's is the depth times the size. Both are estimated from the markup alone, so a page is refused everywhere or
nowhere.

With a timeout, the dataset would depend on the machine's speed. The slowest known page within the limits takes 4 s and
290 MB.
"""

import re
from collections import defaultdict

import numpy as np

from pipelines.read.extraction.markup import RAW_TEXT
from pipelines.read.records import BadRecord

MAX_BYTES = 32 << 20
MAX_TAGS = 500_000
MAX_DEPTH = 4096
MAX_ATTRIBUTES = 1000  # Of one tag.
MAX_NAMES = 10_000  # Of tags and attributes: the parser keeps them in hash tables that do not grow.
# A unit is one byte read once more by the extractor, about 3 ns. The others are measured against it.
MAX_WORK = 800_000_000
_NODE_WORK = 40
_COPY_WORK = 1500
_COPIED_BYTE_WORK = 20
_MAX_UNCHECKED_WORDS = 25_000  # As the attributes of one tag they take 1.5 s.


def _names(text: str) -> frozenset[bytes]:
    return frozenset(text.encode().split())


# The groups of the HTML standard's tree construction.
_VOID = _names(
    "area base basefont bgsound br col embed frame hr image img input keygen link meta param source track wbr"
)
_ROOTS = _names("html head body")
_FORMATTING = _names("a b big code em font i nobr s small strike strong tt u")
_HEADINGS = _names("h1 h2 h3 h4 h5 h6")
_BLOCKS = _HEADINGS | _names(
    "address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption figure footer form "
    "header hgroup li listing main menu nav ol p pre search section summary ul"
)
_TABLE_PARTS = _names("caption colgroup tbody td tfoot th thead tr")
_BETWEEN_CELLS = _names("colgroup table tbody tfoot thead tr")
_MAYBE_IGNORED = _ROOTS | _TABLE_PARTS | _names("col form frame frameset")
_MARKERS = _names("applet caption marquee object td template th")
_SCOPES = _MARKERS | _names(
    f"table select xmp plaintext foreignobject desc mi mo mn ms mtext annotation-xml {RAW_TEXT}"
)
_SPECIAL = _BLOCKS | _TABLE_PARTS | _SCOPES | _names("button noscript frameset")
_NEVER_FOREIGN = (_FORMATTING - {b"a"}) | _names("body br embed head hr img meta ruby span sub sup var")
_ITEM_SCOPES = _SPECIAL - _names("address div p")
# All that these hold is read again for each of them, by the extractor or by `structure`.
_REREAD = _names("article div footer ul ol table pre sub sup math figure time label")

# What `structure` spends on an element, in Python.
_EDIT_WORK = {
    **dict.fromkeys(_names("br img mi mn mo mrow td th tr"), 2000),
    **dict.fromkeys(_names("code label script sub sup time"), 6000),
    **dict.fromkeys(_names("math pre table ul"), 10_000),
}

_TAG_REST = r"""[^>=]*+(?:=\s*+(?:"[^"]*+"?|'[^']*+'?|[^\s>]*+)[^>=]*+)*+"""
_TAG = re.compile(rf"<(?:(/?)([a-zA-Z][^\s/>]*+)({_TAG_REST})|[!?/][^>]*+)".encode())
_ATTRIBUTE = re.compile(rb"""([^\s/][^\s/=]*+)(?:\s*+=\s*+(?:"[^"]*+"?|'[^']*+'?|\S*+))?""")
_LEFT_OPEN = re.compile(
    rb"<(?=[abcefinstuABCEFINSTU])(%b)(?=[\s/>])(?![^<>]*+>[^<]*+</\1>)(%b)"
    % (b"|".join(sorted(_FORMATTING)), _TAG_REST.encode()),
    re.IGNORECASE,
)


def check_cost(markup: bytes) -> None:
    """Raise `BadRecord` if the page could take the parser or the extractor more than a few seconds."""
    if len(markup) > MAX_BYTES:
        raise BadRecord(f"its markup is longer than {MAX_BYTES >> 20} MiB")
    if not _is_too_small_to_stall(markup):
        _follow_tags(markup)


def _is_too_small_to_stall(markup: bytes) -> bool:
    """Assume the worst order of the page's tags. Most pages pass, at a tenth of the cost of following them."""
    codes = np.frombuffer(markup, np.uint8)
    tags = int(np.count_nonzero(codes == ord("<")))
    if tags > MAX_DEPTH or tags * len(markup) > MAX_WORK:
        return False
    if _worst_work(len(markup), tags, tags // 2, len(markup)) <= MAX_WORK and len(markup) <= 2 * _MAX_UNCHECKED_WORDS:
        return True
    separators = (codes <= ord('"')) | (codes == ord("'")) | (codes == ord("/"))
    if np.count_nonzero(separators[:-1] > separators[1:]) > _MAX_UNCHECKED_WORDS:
        return False
    left_open = _LEFT_OPEN.findall(markup)
    longest_link = max((len(rest) for name, rest in left_open if name in b"aA"), default=0)  # A link ends the last.
    others = [len(rest) for name, rest in left_open if name not in b"aA"]
    return _worst_work(len(markup), tags, 1 + len(others), longest_link + sum(others)) <= MAX_WORK


def _worst_work(size: int, tags: int, copies: int, copied_bytes: int) -> int:
    """The worst is half of the tags nested around the other half, each of which copies the formatting elements."""
    copying = copies * _COPY_WORK + copied_bytes * _COPIED_BYTE_WORK
    return tags * (size + copying + tags * (1 + copies) * _NODE_WORK // 4)


def _follow_tags(markup: bytes) -> None:
    elements = _OpenElements()
    names: set[bytes] = set()
    position = 0
    for count, tag in enumerate(_TAG.finditer(markup)):
        slash, name, rest = tag.groups()
        elements.read(tag.end() - position)
        if text := markup[position + 1 : tag.start()]:
            elements.add_text(text)
        position = tag.end()
        if name:
            name = name.lower()
            names.add(name)
            if rest:
                attributes = _ATTRIBUTE.findall(rest)
                if len(attributes) > MAX_ATTRIBUTES:
                    raise BadRecord(f"its markup has a tag with more than {MAX_ATTRIBUTES:,} attributes")
                names.update(attributes)
                # Each is looked up by name and compared with its element's others. Every <body> is one element.
                others = len(names) if name in _ROOTS else len(attributes) + len(names) // 16
                elements.work += len(attributes) * (others + 4 * _NODE_WORK)
            if slash:
                elements.end(name)
            else:
                elements.start(name, rest)
                elements.work += _EDIT_WORK.get(name, 0)
            elements.work += len(names) // 2
        if count >= MAX_TAGS:
            raise BadRecord(f"its markup has more than {MAX_TAGS:,} tags")
        if len(names) > MAX_NAMES:
            raise BadRecord(f"its markup has more than {MAX_NAMES:,} names of tags and attributes")
        if elements.work > MAX_WORK:
            break
    elements.read(len(markup) - position)
    if elements.work > MAX_WORK:
        raise BadRecord("its markup is too deeply nested or too complex for its size")


class _Formatting:
    """The unclosed formatting elements of one cell, or of the body. The parser opens them again in each block."""

    def __init__(self) -> None:
        self.depth = 0
        self.copies = 0
        self.copying = 0
        self._open: dict[bytes, list[bytes]] = {}
        self._alike: dict[tuple[bytes, bytes], int] = {}

    def start(self, name: bytes, attributes: bytes) -> None:
        if name == b"a":
            self.end(name)
        self._open.setdefault(name, []).append(attributes)
        self._count(name, attributes, 1)

    def end(self, name: bytes) -> None:
        if found := self._open.get(name):
            self._count(name, found.pop(), -1)

    def _count(self, name: bytes, attributes: bytes, step: int) -> None:
        before = self._alike.get((name, attributes), 0)
        self._alike[name, attributes] = before + step
        self.depth += step
        if max(before, before + step) <= 3:  # The parser copies only three that are alike.
            self.copies += step
            self.copying += step * (_COPY_WORK + len(attributes) * _COPIED_BYTE_WORK)


class _OpenElements:
    """The parser's stack, simplified so that in doubt an element stays open."""

    def __init__(self) -> None:
        self.work = 0
        self._stack = [b""]
        self._places: defaultdict[bytes, list[int]] = defaultdict(lambda: [-1])
        self._special, self._scopes, self._item_scopes = [0], [0], [0]
        self._cells: list[_Formatting] = []
        self._formatting = _Formatting()
        self._outer_formatting = 0
        self._reread = 0
        self._options = 0
        self._text = 0
        self._text_before_table = 0

    def read(self, size: int) -> None:
        depth = len(self._stack) + self._outer_formatting + self._formatting.depth
        self.work += self._reread * (size + _NODE_WORK) + depth * (4 + size // 4)

    def add_text(self, text: bytes) -> None:
        """The parser copies a text to add to it: after a tag that it ignores, and from between a table's cells."""
        if self._stack[-1] in _BETWEEN_CELLS and not text.isspace():
            self._text_before_table += len(text)
            self.work += 2 * self._text_before_table
        self.work += 2 * self._text
        self._text += len(text)

    def start(self, name: bytes, attributes: bytes) -> None:
        stack, places = self._stack, self._places
        if name not in _MAYBE_IGNORED or (name in _TABLE_PARTS and places[b"table"][-1] > 0):
            self._text = 0
        while name in _NEVER_FOREIGN and self._is_foreign():
            self._close(max(places[b"svg"][-1], places[b"math"][-1]))
        if name in _FORMATTING:
            self._formatting.start(name, attributes)
            self.work += self._formatting.copying // 100  # It is compared with each of the others.
            return
        if (name in _VOID or name in _ROOTS) and not self._is_foreign():
            return
        if name in _BLOCKS:
            if name in (b"li", b"dd", b"dt"):
                last = stack[self._item_scopes[-1]]
                if last == name or {last, name} == {b"dd", b"dt"}:
                    self._close(self._item_scopes[-1])
            if places[b"p"][-1] > max(self._scopes[-1], places[b"button"][-1]):
                self._close(places[b"p"][-1])
            if name in _HEADINGS and stack[-1] in _HEADINGS and not self._formatting.depth:
                self._close(len(stack) - 1)
        elif name in _TABLE_PARTS:
            table = places[b"table"][-1]
            if table > places[b"template"][-1]:
                self._close(max(table, places[b"tr"][-1] if name in (b"td", b"th") else 0) + 1)
            elif places[b"template"][-1] < 0 and not self._is_foreign():
                return
        elif name in (b"option", b"optgroup"):
            self._options += places[b"select"][-1] > 0
            self.work += 3 * self._options  # The parser looks for the selected one anew.
            if stack[-1] == b"option" and not self._formatting.depth:
                self._close(len(stack) - 1)
        elif attributes.endswith(b"/") and self._is_foreign():
            return
        self._open(name)

    def end(self, name: bytes) -> None:
        if name in _FORMATTING:
            self._formatting.end(name)
            self.work += self._formatting.copying
            return
        place = self._places[name][-1]
        if name in _HEADINGS:
            place = max(self._places[heading][-1] for heading in _HEADINGS)
        if name == b"table" or name in _TABLE_PARTS:
            limit = max(self._places[b"table"][-1], self._places[b"template"][-1], 0)
        elif name == b"li":
            limit = max(self._scopes[-1], self._places[b"ul"][-1], self._places[b"ol"][-1])
        elif name == b"form":
            limit = len(self._stack) - 1
        elif (name in _BLOCKS and name != b"p") or name == b"button":
            limit = self._scopes[-1]
        else:
            limit = self._special[-1]
        if place >= limit:
            self._close(place)

    def _is_foreign(self) -> bool:
        return max(self._places[b"svg"][-1], self._places[b"math"][-1]) > self._special[-1]

    def _open(self, name: bytes) -> None:
        place = len(self._stack)
        if place > MAX_DEPTH:
            raise BadRecord(f"its elements are nested more than {MAX_DEPTH:,} deep")
        self._stack.append(name)
        self._places[name].append(place)
        self._reread += name in _REREAD
        if name in _SPECIAL:
            self._special.append(place)
            if name in _ITEM_SCOPES:
                self._item_scopes.append(place)
            if name in _SCOPES:
                self._scopes.append(place)
            if name in _MARKERS:
                self._cells.append(self._formatting)
                self._outer_formatting += self._formatting.depth
                self._formatting = _Formatting()

    def _close(self, place: int) -> None:
        """Close the element at this place and all inside it."""
        while len(self._stack) > place:
            name = self._stack.pop()
            self._places[name].pop()
            self._reread -= name in _REREAD
            if name in _SPECIAL:
                self._special.pop()
                if name in _ITEM_SCOPES:
                    self._item_scopes.pop()
                if name in _SCOPES:
                    self._scopes.pop()
                if name in _MARKERS:
                    self._formatting = self._cells.pop()
                    self._outer_formatting -= self._formatting.depth
        self.work += self._formatting.copying + self._formatting.copies * self._reread * _NODE_WORK
