"""A conversation, in the layout that templates written for `transformers` read, and the two built-in templates."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from schemas.errors import TokenizerError

Message = dict[str, Any]
Tools = list[Any] | None

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "ipython", "function", "observation")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML_FLAGS = " ".join(f"--add-token '{marker}'" for marker in CHATML_MARKERS)

_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

# For a tokenizer that has the markers and no template. It is part of the id of each dataset packed with one.
PLAIN_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}" + _PROMPT
)

# `--chat-template chatml`, which writes plain turns as PLAIN_CHATML does.
# Calls have the form that Hermes introduced, for which inference servers have a parser.
CHATML = (
    "{% set tools_join_system = tools and messages[0]['role'] == 'system' %}"
    "{% macro tool_list() %}"
    "{{ 'You can call these tools:\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools>' }}"
    "{% endmacro %}"
    "{% if tools and not tools_join_system %}{{ '<|im_start|>system\\n' + tool_list() + '<|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' }}"
    "{% if turn['reasoning_content'] %}{{ '<think>\\n' + turn['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ '' + (turn['content'] or '') }}"
    "{% if loop.first and tools_join_system %}{{ '\\n\\n' + tool_list() }}{% endif %}"
    "{% for call in turn['tool_calls'] or [] %}"
    "{% set function = call['function'] or call %}"
    "{% if turn['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n' }}{{ {'name': function['name'], 'arguments': function['arguments']} | tojson }}"
    "{{ '\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}" + _PROMPT
)


class ChatError(TokenizerError):
    """The template refused a conversation."""


@dataclass(slots=True)
class Conversation:
    """`variables` are its own arguments for the template. The messages numbered in `unlearned` take no loss.

    A message's `content` is text or a list of text parts. Beside calls it may be absent, and a tool's may be any JSON.
    """

    messages: list[Message]
    tools: Tools = None
    variables: dict[str, Any] = field(default_factory=dict)
    unlearned: frozenset[int] = frozenset()


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def as_text(content: Any) -> str:
    """Give a content as one text: its parts joined, or a tool's result as JSON."""
    if isinstance(content, str):
        return content
    if is_parts(content):
        return "".join(part["text"] for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def parsed(value: Any) -> Any:
    """Undo any number of encodings of an object or a list as JSON text. Other text stays as it is."""
    inner = value
    while isinstance(inner, str):
        try:
            inner = msgspec.json.decode(inner)
        except (msgspec.DecodeError, RecursionError):
            return value
    return inner if isinstance(inner, dict | list) else value


def function_of(entry: Any) -> dict[str, Any] | None:
    """Give the part of a call or a tool that has its name: its `function`, or itself where it is flat."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Copy a call or a tool with changes to the part that has its name."""
    return entry | {"function": entry["function"] | changes} if "function" in entry else entry | changes


def calls_of(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []
