"""Find where a template puts each message, from a second rendering in which the messages carry marks.

A mark is a run of digits that no text can guess. It stands inside a text's outer spaces and tags, which templates trim
and test for. A mark that does not come out shows that the template dropped what it stood in.
"""

import difflib
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from formats.tokenizer.chat.conversation import (
    REASONING_KEYS,
    Message,
    calls_of,
    function_of,
    is_parts,
    with_function,
)
from formats.tokenizer.chat.units import shared_start

Element = Literal["content", "reasoning", "call"]
Span = tuple[int, int]

# The first digit is unique, so no digit before a mark can start a match.
_SECRET = "9" + "".join(secrets.choice("012345678") for _ in range(19))
_MARK = re.compile(_SECRET + "([0-9]{8})")
_BLOCK_START, _BLOCK_END = 99_999_998, 99_999_999
BLOCK_START_MARK, BLOCK_END_MARK = f"{_SECRET}{_BLOCK_START}", f"{_SECRET}{_BLOCK_END}"

_LEADING = re.compile(r"(?:\s+|<[^<>\s]{1,40}>){0,16}")
_TRAILING_REVERSED = re.compile(r"(?:\s+|>[^<>\s]{1,40}<){0,16}")
_REASONING_TAG = re.compile(r"\s*<[^<>\s]*(?:think|thought|reason)", re.IGNORECASE)
_UNIT = re.compile(r"\w+|\W")


class Mark(NamedTuple):
    """A mark in a message, by that one's number. `trailing` is what follows it in its text."""

    message: int
    element: Element
    trailing: str = ""


class Anchor(NamedTuple):
    """A place in the rendered text that lies in a message."""

    position: int
    message: int
    element: Element


class Rendering(NamedTuple):
    """`blocks` are those between generation tags. `missing` are the marks that the template left out."""

    text: str
    anchors: list[Anchor]
    blocks: list[Span]
    missing: list[Mark]


class MarkedMessages:
    """A copy of some messages, with marks in all that is not blank."""

    def __init__(self, messages: list[Message]) -> None:
        self._marks: list[Mark] = []
        self.messages = [self._message(number, message) for number, message in enumerate(messages)]

    def located(self, text: str, marked_text: str) -> Rendering:
        """Carry the marks over from the rendering of this copy to that of the messages themselves."""
        pieces = _MARK.split(marked_text)
        stretches = pieces[::2]
        positions = list(accumulate(map(len, stretches)))
        if (unmarked := "".join(stretches)) != text:  # A mark has changed what the template wrote.
            positions = list(map(_alignment(unmarked, text), positions))
        unseen = dict(enumerate(self._marks))
        anchors, blocks, block_starts = [], [], []
        for position, number in zip(positions, map(int, pieces[1::2]), strict=False):
            if number == _BLOCK_START:
                block_starts.append(position)
            elif number == _BLOCK_END and block_starts:
                blocks.append((block_starts.pop(), position))
            elif mark := unseen.pop(number, None):  # A name that recurs in its result's header is not the call.
                if mark.trailing:
                    position += len(shared_start(mark.trailing, text[position : position + len(mark.trailing)]))
                anchors.append(Anchor(position, mark.message, mark.element))
        return Rendering(text, anchors, blocks, list(unseen.values()))

    def _message(self, number: int, message: Message) -> Message:
        marked = message.copy()
        if content := message.get("content"):
            marked["content"] = self._content(number, content)
        if len(message) == 2 and content:
            return marked
        if isinstance(reasoning := message.get(REASONING_KEYS[0]), str):
            marked |= dict.fromkeys(REASONING_KEYS, self._text(number, "reasoning", reasoning))
        if calls := calls_of(message):
            marked["tool_calls"] = [self._call(number, call) for call in calls]
        return marked

    def _content(self, number: int, content: Any) -> Any:
        if isinstance(content, str):
            return self._text(number, "content", content)
        if is_parts(content):
            return [part | {"text": self._text(number, "content", part["text"])} for part in content]
        if isinstance(content, list):
            return [self._content(number, content[0]), *content[1:]]
        # A tool's result that is an object is marked in its first text, or else in its first key.
        texts = (key for key, value in content.items() if isinstance(value, str) and value.strip())
        if (key := next(texts, None)) is not None:
            return content | {key: self._text(number, "content", content[key])}
        (first_key, first_value), *others = content.items()
        return dict([(f"{first_key}{self._new(Mark(number, 'content'))}", first_value), *others])

    def _call(self, number: int, call: Any) -> Any:
        function = function_of(call)
        return with_function(call, name=function["name"] + self._new(Mark(number, "call"))) if function else call

    def _text(self, number: int, element: Element, text: str) -> str:
        if not text or text.isspace():
            return text
        start, stop, first_element = 0, len(text), element
        if text[0] == "<" or text[0].isspace():
            start = _matched_length(_LEADING, text)
            if _REASONING_TAG.match(text):  # Some templates cut a leading <think> block out of the content.
                first_element = "reasoning"
        if text[-1] == ">" or text[-1].isspace():
            stop = max(start, len(text) - _matched_length(_TRAILING_REVERSED, text[::-1]))
        if start == len(text):  # It is all tags, and a mark after its last space would keep that from being trimmed.
            start = stop = len(text.rstrip())
        opening = self._new(Mark(number, first_element))
        closing = self._new(Mark(number, element, text[stop:]))
        return f"{text[:start]}{opening}{text[start:stop]}{closing}{text[stop:]}"

    def _new(self, mark: Mark) -> str:
        self._marks.append(mark)
        return f"{_SECRET}{len(self._marks) - 1:08}"


def _matched_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def _alignment(source: str, target: str) -> Callable[[int], int]:
    """Map places in one text to those in a similar one, by the words that the two share."""
    source_units, target_units = _UNIT.findall(source), _UNIT.findall(target)
    source_edges = [0, *accumulate(map(len, source_units))]
    target_edges = [0, *accumulate(map(len, target_units))]
    changes = difflib.SequenceMatcher(None, source_units, target_units).get_opcodes()
    starts = [source_edges[change[1]] for change in changes]

    def aligned(position: int) -> int:
        if not changes:
            return 0
        number = bisect_right(starts, position - 1) - 1 if position else 0
        _, _, _, target_start, target_stop = changes[number]
        return min(target_edges[target_start] + position - starts[number], target_edges[target_stop])

    return aligned
