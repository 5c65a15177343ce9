"""Render a conversation with a chat template, in Jinja's sandbox, and find where each message went.

The conversation is rendered twice: as it is, and with marks in its messages. A mark is a run of digits that no text
can guess. It stands inside a text's outer spaces and tags, which templates trim and test for. A mark that is missing
from the output shows that the template dropped that part of the message.

That takes linear time. Rendering each prefix of the conversation would take quadratic time, and is wrong for a template
that rewrites earlier turns.
"""

import datetime
import difflib
import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple, NoReturn

from formats.tokenizer.chat.adapter import MessageAdapter, repaired
from formats.tokenizer.chat.conversation import (
    REASONING_KEYS,
    ChatError,
    Message,
    Tools,
    calls_of,
    function_of,
    is_parts,
    with_function,
)
from schemas.errors import TokenizerError

TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
# The variables that are written where a `{% generation %}` block starts and ends.
_BLOCK_START, _BLOCK_END = "generation block start", "generation block end"

_DICT_ATTRIBUTES = frozenset(dir(dict))

Element = Literal["content", "reasoning", "call"]
Span = tuple[int, int]

# The first digit is unique, so no digit before a mark can start a match.
_SECRET = "9" + "".join(secrets.choice("012345678") for _ in range(19))
_MARK = re.compile(_SECRET + "([0-9]{8})")
_BLOCK_START_NUMBER, _BLOCK_END_NUMBER = 99_999_998, 99_999_999

_LEADING = re.compile(r"(?:\s+|<[^<>\s]{1,40}>){0,16}")
_TRAILING_REVERSED = re.compile(r"(?:\s+|>[^<>\s]{1,40}<){0,16}")
_REASONING_TAG = re.compile(r"\s*<[^<>\s]*(?:think|thought|reason)", re.IGNORECASE)
_WORD = re.compile(r"\w+|\W")

_BLOCK_MARKS = {_BLOCK_START: f"{_SECRET}{_BLOCK_START_NUMBER}", _BLOCK_END: f"{_SECRET}{_BLOCK_END_NUMBER}"}


class CompiledTemplate:
    """A template with the helpers that those written for `transformers` expect."""

    def __init__(self, source: str) -> None:
        import jinja2

        environment = _environment()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TokenizerError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error.message} Mend it."
            ) from None
        except (RecursionError, SyntaxError, MemoryError):  # The last two are Python's, on the code that Jinja makes.
            raise TokenizerError("The chat template nests too deeply to be compiled. Simplify it.") from None
        self._template.globals = dict(self._template.globals)  # Each rendering copies them, and a ChainMap is slow.
        self.has_generation_tags: bool = environment.has_generation_tags

    def render(self, variables: dict[str, Any]) -> str:
        return str(self._template.render(variables))


def _environment() -> Any:
    import jinja2
    from jinja2 import nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        has_generation_tags = False

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Read `message.role` without first raising an AttributeError, which took a third of a rendering."""
            if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            return super().getattr(obj, attribute)

    class Generation(Extension):
        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            parser.environment.has_generation_tags = True
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            # A `set` inside a block ends with it, as in `transformers`.
            return nodes.Scope([written(_BLOCK_START), *body, written(_BLOCK_END)]).set_lineno(line)

    def written(variable: str) -> Any:
        return nodes.Output([nodes.Getitem(nodes.ContextReference(), nodes.Const(variable), "load")])

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    extensions: list[Any] = [Generation, "jinja2.ext.loopcontrols"]
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=TEMPLATE_DATE.strftime)
    environment.globals.update({_BLOCK_START: "", _BLOCK_END: ""})
    return environment


class Mark(NamedTuple):
    """A mark in a message, by that one's number. `trailing` is what follows it in its text."""

    message: int
    element: Element
    trailing: str = ""


class FoundMark(NamedTuple):
    """Where a mark came out in the rendered text."""

    position: int
    message: int
    element: Element


class Rendering(NamedTuple):
    """`blocks` are those between generation tags. `missing` are the marks that the template left out."""

    text: str
    marks: list[FoundMark]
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
        found_marks, blocks, block_starts = [], [], []
        for position, number in zip(positions, map(int, pieces[1::2]), strict=False):
            if number == _BLOCK_START_NUMBER:
                block_starts.append(position)
            elif number == _BLOCK_END_NUMBER and block_starts:
                blocks.append((block_starts.pop(), position))
            elif mark := unseen.pop(number, None):  # A name that recurs in its result's header is not the call.
                if mark.trailing:
                    position += len(shared_start(mark.trailing, text[position : position + len(mark.trailing)]))
                found_marks.append(FoundMark(position, mark.message, mark.element))
        return Rendering(text, found_marks, blocks, list(unseen.values()))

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


def shared_start(first: Sequence[str], *others: Sequence[str]) -> list[str]:
    shared = []
    for unit, *rest in zip(first, *others, strict=False):
        if any(other != unit for other in rest):
            break
        shared.append(unit)
    return shared


def _matched_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def _alignment(source: str, target: str) -> Callable[[int], int]:
    """Map places in one text to those in a similar one, by the words that the two share."""
    source_words, target_words = _WORD.findall(source), _WORD.findall(target)
    source_edges = [0, *accumulate(map(len, source_words))]
    target_edges = [0, *accumulate(map(len, target_words))]
    changes = difflib.SequenceMatcher(None, source_words, target_words).get_opcodes()
    starts = [source_edges[change[1]] for change in changes]

    def aligned(position: int) -> int:
        if not changes:
            return 0
        number = bisect_right(starts, position - 1) - 1 if position else 0
        _, _, _, target_start, target_stop = changes[number]
        return min(target_edges[target_start] + position - starts[number], target_edges[target_stop])

    return aligned


class Renderer:
    """A template with fixed variables, either for the conversations that have tools or for those that have none."""

    def __init__(self, template: CompiledTemplate, variables: dict[str, Any], has_tools: bool) -> None:
        self._template = template
        self._variables = {"documents": None, **variables}
        self.has_generation_tags = template.has_generation_tags
        self.adapter = MessageAdapter(self._probe_text, has_tools)

    def render(self, messages: list[Message], tools: Tools, prompts: bool = False) -> Rendering:
        """Render messages and tools that `adapter` has converted. `prompts` adds the generation prompt."""
        marked = MarkedMessages(messages)
        refusal = None
        attempts = repaired(messages, tools, self.adapter), repaired(marked.messages, tools, self.adapter)
        for plain, with_marks in zip(*attempts, strict=True):
            try:
                return marked.located(self._text(*plain, prompts, {}), self._text(*with_marks, prompts, _BLOCK_MARKS))
            except ChatError as error:
                refusal = refusal or error
        assert refusal is not None
        raise refusal

    def probe(self, messages: list[Message], prompts: bool = False) -> Rendering | None:
        """Render a made-up conversation, or return None where the template refuses it."""
        try:
            return self.render(self.adapter.messages(messages), self.adapter.probe_tools, prompts)
        except ChatError:
            return None

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the template knows of reasoning, and writes the last answer's."""

        def keeps(*answers: Message) -> bool:
            turns = [({"role": "user", "content": "q"}, {"role": "assistant", **answer}) for answer in answers]
            rendering = self.probe([turn for exchange in turns for turn in exchange])
            return rendering is not None and not rendering.missing

        # A template that knows nothing of reasoning keeps it inside a text too, but then in every answer.
        inline = {"content": "<think>b</think>a"}
        return keeps({"content": "a", "reasoning_content": "b"}) or (keeps(inline) and not keeps(inline, inline))

    def _probe_text(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._text(messages, tools, False, {})
        except ChatError:
            return ""

    def _text(self, messages: list[Message], tools: Tools, prompts: bool, block_marks: dict[str, str]) -> str:
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": prompts}
        try:
            return self._template.render({**self._variables, **conversation, **block_marks})
        except RecursionError:
            raise ChatError("it nests too deeply for the chat template, or the template calls itself") from None
        except Exception as error:  # A template is the user's code, and can raise anything.
            raise ChatError(f"the chat template failed: {error}") from None
