"""What to try when a template refuses a conversation with tools: supply what it takes for granted.

Each repair builds on those before it. None is made unless the template has refused the conversation without it.
"""

from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any

from formats.tokenizer.chat.conversation import (
    REASONING_KEYS,
    RESULT_ROLES,
    Message,
    Tools,
    as_parts,
    as_text,
    calls_of,
    function_of,
    with_function,
)
from formats.tokenizer.chat.dialect import Dialect


def repaired(messages: list[Message], tools: Tools, dialect: Dialect) -> Iterator[tuple[list[Message], Tools]]:
    """Yield the conversation as it is, and then after each repair."""
    yield messages, tools
    if any(calls_of(message) or _is_result(message) for message in messages) and dialect.refuses_tool_use:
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
