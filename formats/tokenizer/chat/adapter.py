"""Convert a conversation to the shapes that a template reads, and repair one that it refuses.

Templates disagree: on content as text or as parts, on arguments as an object or as JSON text, on a role's name. Each
question is answered once, by rendering a probe (a small made-up conversation) in each shape and seeing which shows
its text.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import count, takewhile
from typing import Any, Literal, NamedTuple

from formats.tokenizer.chat.conversation import (
    REASONING_KEYS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Message,
    Tools,
    as_parts,
    as_text,
    calls_of,
    function_of,
    is_parts,
    parsed,
    with_function,
)

ContentShape = Literal["text", "part", "parts", "object", "list"]
Blank = Literal["absent", "empty", "null"]

_WORD, _NAME, _KEY, _VALUE, _ROLE = "probeword", "probename", "probekey", "probevalue", "proberole"
_CONTENTS: dict[ContentShape, Any] = {
    "text": _WORD,
    "part": as_parts(_WORD),
    "parts": as_parts("first", _WORD),
    "object": {_KEY: _WORD},
    "list": [{_KEY: _WORD}],
}
_BLANKS: dict[Blank, Message] = {"absent": {}, "empty": {"content": ""}, "null": {"content": None}}
# What shows that a value was printed whole, by a template that did not expect its shape.
_MISPRINT = re.compile(rf"""['"]type['"]: ?['"]text['"]|'{_KEY}': |\\"{_KEY}\\\"""")


def _probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "B.", "parameters": parameters}}


def probe_call(name: str, arguments: Any, call_id: str = "probecall") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _CallShape(NamedTuple):
    """`blank` is how a message without text spells its content."""

    is_flat: bool
    has_text_arguments: bool
    blank: Blank


class MessageAdapter:
    """`render` gives a probe's text, which is empty where the template refuses it."""

    def __init__(self, render: Callable[[list[Message], Tools], str], has_tools: bool) -> None:
        self._render, self._has_tools = render, has_tools
        self._reads = cache(self._reads_content)
        self._call_shape = cache(self._find_call_shape)
        self._writes_any_role = cache(self._find_writes_any_role)
        self._reads_tools = cache(self._reads_tool_shape)

    def messages(self, messages: list[Message]) -> list[Message]:
        return [self._message(message) for message in messages]

    def tools(self, tools: Tools) -> Tools:
        return [self._tool(tool) for tool in tools] if tools else None

    @cached_property
    def probe_tools(self) -> Tools:
        return self.tools([_probe_tool("other")]) if self._has_tools else None

    @cached_property
    def refuses_tool_use(self) -> bool:
        """Whether the template has no place for a call and its result, under any name."""
        return not self._render(self._around(self._role("tool"), self._turn("tool")["content"]), self.probe_tools)

    def shows_tools(self, has_system: bool) -> bool:
        return self._reads_tools(False, has_system) or self._reads_tools(True, has_system)

    def _message(self, message: Message) -> Message:
        role, content = message["role"], message.get("content")
        if len(message) == 2 and type(content) is str and role in self._plain_roles:
            return message
        adapted = message | {"role": self._role(role)}
        if content is not None:
            adapted["content"] = self._content(adapted["role"], content)
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
        if reasoning is not None:
            adapted |= dict.fromkeys(REASONING_KEYS, reasoning)
        if any(map(function_of, calls_of(message))):
            return self._with_calls(adapted, "absent" if content is None else "empty", has_text=bool(content))
        return {**adapted, "content": self._content(adapted["role"], "")} if content is None else adapted

    @cached_property
    def _plain_roles(self) -> set[str]:
        """The roles whose text needs no change."""
        return {role for role in ("system", "user", "assistant") if self._reads(role, "text")}

    def _role(self, role: str) -> str:
        """Give the name by which the template knows a role. One that writes any name at all knows no other."""
        synonyms = next((roles for roles in (SYSTEM_ROLES, RESULT_ROLES) if role in roles), ())
        if not synonyms or self._reads_role(role) or self._writes_any_role(synonyms[0]):
            return role
        return next(filter(self._reads_role, synonyms), role)

    def _reads_role(self, role: str) -> bool:
        return self._reads(role, "text") or self._reads(role, "part")

    def _find_writes_any_role(self, in_place_of: str) -> bool:
        messages = self._around(in_place_of, _WORD)
        renamed = [turn | {"role": _ROLE} if turn["role"] == in_place_of else turn for turn in messages]
        return _WORD in self._render(renamed, self.probe_tools)

    def _content(self, role: str, content: Any) -> Any:
        probed = role if role in ("assistant", *SYSTEM_ROLES, *RESULT_ROLES) else "user"
        shape = _shape_of(content)
        if shape and self._reads(probed, shape):
            return content
        needs_part = not self._reads(probed, "text") and self._reads(probed, "part")
        return as_parts(as_text(content)) if needs_part else as_text(content)

    def _with_calls(self, message: Message, blank: Blank, has_text: bool) -> Message:
        is_flat = not any(isinstance(call, dict) and "function" in call for call in calls_of(message))
        shape = self._call_shape(is_flat, blank)
        adapted = message | {"tool_calls": [_call(call, shape) for call in calls_of(message)]}
        if has_text:
            return adapted
        adapted.pop("content", None)
        return adapted | self._blank(shape.blank)

    def _tool(self, tool: Any) -> Any:
        if function_of(tool) is None:
            return tool
        is_flat = "function" not in tool
        if self._reads_tools(is_flat, False) or not self._reads_tools(not is_flat, False):
            return tool
        return {"type": "function", "function": tool} if is_flat else tool["function"]

    def _reads_content(self, role: str, shape: ContentShape) -> bool:
        text = self._render(self._around(role, _CONTENTS[shape]), self.probe_tools)
        return _WORD in text and not _MISPRINT.search(text)

    def _around(self, role: str, content: Any) -> list[Message]:
        """Make the shortest conversation that has such a message."""
        question, answer = self._turn("user"), self._turn("assistant")
        message = {"role": role, "content": content}
        if role in RESULT_ROLES:
            call = self._calling(self._call_shape(False, "empty"))
            return [question, call, message | {"tool_call_id": "probecall", "name": _NAME}, answer]
        if role in SYSTEM_ROLES:
            return [message, question, answer]
        return [question, message] if role == "assistant" else [message, answer]

    def _find_call_shape(self, is_flat: bool, blank: Blank) -> _CallShape:
        """Find the shape nearest to a record's own in which a call is written whole, or else best."""
        shapes = [
            _CallShape(flat, has_text_arguments, spelling)
            for flat in (is_flat, not is_flat)
            for has_text_arguments in (False, True)
            for spelling in dict.fromkeys((blank, "empty", "absent", "null"))
        ]
        return max(shapes, key=self._call_score)

    def _call_score(self, shape: _CallShape) -> tuple[bool, ...]:
        messages = [self._turn("user"), self._calling(shape)]
        text = self._render(messages, self.probe_tools)
        return bool(text), _NAME in text, _VALUE in text, not _MISPRINT.search(text), "None" not in text

    def _reads_tool_shape(self, is_flat: bool, has_system: bool) -> bool:
        tool = _probe_tool(_NAME)
        messages = [self._turn("system")] * has_system + [self._turn("user"), self._turn("assistant")]
        return _NAME in self._render(messages, [tool["function"] if is_flat else tool])

    def _calling(self, shape: _CallShape) -> Message:
        call = _call(probe_call(_NAME, {_KEY: _VALUE}), shape)
        return {"role": "assistant", "tool_calls": [call], **self._blank(shape.blank)}

    def _blank(self, blank: Blank) -> Message:
        return {"content": as_parts("")} if blank == "empty" and self._needs_parts else _BLANKS[blank]

    def _turn(self, role: str) -> Message:
        return {"role": role, "content": as_parts("a") if self._needs_parts else "a"}

    @cached_property
    def _needs_parts(self) -> bool:
        tools = [_probe_tool(_NAME)] if self._has_tools else None

        def shows(content: Any) -> bool:
            messages = [{"role": role, "content": content} for role in ("user", "assistant")]
            return self._render(messages, tools).count(_WORD) >= 2

        return not shows(_WORD) and shows(as_parts(_WORD))


def _shape_of(content: Any) -> ContentShape | None:
    """Name a content's shape, if it is one that a template may read."""
    if isinstance(content, str):
        return "text"
    if not content:
        return None
    if is_parts(content):
        return "part" if len(content) == 1 else "parts"
    if isinstance(content, list) and isinstance(content[0], dict) and content[0]:
        return "list"
    return "object" if isinstance(content, dict) else None


def _call(call: Any, shape: _CallShape) -> Any:
    function = function_of(call)
    if function is None:
        return call
    given = function.get("arguments", function.get("parameters")) or {}
    arguments = parsed(given)
    if shape.has_text_arguments:
        is_once_encoded = isinstance(given, str) and not given.startswith('"')
        arguments = given if is_once_encoded else as_text(arguments)
    call = with_function(call, arguments=arguments)
    if shape.is_flat == ("function" not in call):
        return call
    outer = {key: call[key] for key in ("id", "type") if key in call}
    if shape.is_flat:
        return outer | call["function"]
    return {"type": "function", **outer, "function": {"name": function["name"], "arguments": arguments}}


def repaired(messages: list[Message], tools: Tools, adapter: MessageAdapter) -> Iterator[tuple[list[Message], Tools]]:
    """Yield the conversation as it is, and then after each repair, for as long as the template refuses it.

    A repair supplies something that templates take for granted about tools, and builds on the repairs before it.
    """
    yield messages, tools
    if any(calls_of(message) or _is_result(message) for message in messages) and adapter.refuses_tool_use:
        yield _without_tool_use(messages), tools
    if not (tools or any(map(calls_of, messages))):
        return
    tools = tools and list(map(_described, tools))
    for repair in _REPAIRS:
        messages = repair(messages)
        yield messages, tools


def _without_tool_use(messages: list[Message]) -> list[Message]:
    """Leave out calls and results, which are then counted as dropped, and join the answers that they stood between."""
    kept: list[Message] = []
    for message in messages:
        content = message.get("content") or ""
        if _is_result(message) or (calls_of(message) and not as_text(content).strip()):
            continue
        if kept and kept[-1]["role"] == message["role"] == "assistant":
            joined = f"{as_text(kept.pop()['content'])}\n\n{as_text(content)}"
            content = joined if isinstance(content, str) else as_parts(joined)
        kept.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": content})
    return kept


def _described(tool: Any) -> Any:
    """Give a tool and its parameters the keys that a schema may leave out."""
    function = function_of(tool)
    if function is None or not isinstance(parameters := function.get("parameters") or {}, dict):
        return tool
    properties = parameters.get("properties") or {}
    if isinstance(properties, dict):
        properties = {name: _with_defaults(schema, description="") for name, schema in properties.items()}
    parameters = _with_defaults(parameters | {"properties": properties}, type="object", required=[])
    return with_function(tool, description=function.get("description") or "", parameters=parameters)


def _with_defaults(value: Any, **defaults: Any) -> Any:
    return value | defaults | value if isinstance(value, dict) else value


def _linked(messages: list[Message], keeps_ids: bool = True) -> list[Message]:
    """Give each call a type and an id, and each result the id and the name of its call."""
    ids = (f"call{number:05}" for number in count())
    linked: list[Message] = []
    unanswered: list[tuple[Any, Message]] = []  # For each call, the id that it came with, and what its result gets.
    for message in messages:
        if calls := calls_of(message):
            unanswered, changed = [], []
            for call in calls:
                if function := function_of(call):
                    call_id = call["id"] if keeps_ids and call.get("id") else next(ids)
                    unanswered.append((call.get("id"), {"tool_call_id": call_id, "name": function["name"]}))
                    call = _with_defaults(call | {"id": call_id}, type="function")
                changed.append(call)
            message = message | {"tool_calls": changed}
        elif message["role"] in RESULT_ROLES and unanswered:
            given_ids, wanted = [given for given, _ in unanswered], message.get("tool_call_id")
            _, link = unanswered.pop(given_ids.index(wanted) if wanted in given_ids else 0)
            message = link | message | {"tool_call_id": link["tool_call_id"]}
        linked.append(message)
    return linked


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Follow each of several calls with its result, in a turn of its own."""
    serial: list[Message] = []
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        calls = calls_of(message)
        if len(calls) < 2 or not all(map(function_of, calls)):
            serial.append(message)
            continue
        results = list(takewhile(_is_result, messages[position : position + len(calls)]))
        position += len(results)
        for call in calls:
            serial.append(message | {"tool_calls": [call]})
            serial += [result for result in results if result["tool_call_id"] == call["id"]]
            message = {"role": message["role"], "content": ""}
    return serial


def _is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES


def _short_ids(messages: list[Message]) -> list[Message]:
    """Number the calls anew, with nine letters and digits each, as Mistral's templates demand."""
    return _linked(messages, keeps_ids=False)


def _no_reasoning_beside_calls(messages: list[Message]) -> list[Message]:
    """Leave out the reasoning of a turn that has text and calls too. It is then counted as dropped."""

    def without_reasoning(message: Message) -> Message:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS}

    return [without_reasoning(turn) if calls_of(turn) and turn.get("content") else turn for turn in messages]


_REPAIRS: tuple[Callable[[list[Message]], list[Message]], ...] = (
    _linked,
    _short_ids,
    _no_reasoning_beside_calls,
    _one_call_a_turn,
)
