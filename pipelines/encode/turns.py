"""A record's turns, in OpenAI's or ShareGPT's spelling, as the messages that a chat template reads."""

import contextlib
import re
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from formats.tokenizer.chat.conversation import (
    REASONING_KEYS,
    RESULT_ROLES,
    Message,
    as_parts,
    calls_of,
    function_of,
    parsed,
)
from pipelines.read.records import BadRecord, describe

_CALL_ROLE = "function_call"  # Its text is a call, which the assistant makes.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL_ROLE),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
# The keys by which trainers mark a turn, each with whether a true value means that it takes loss.
_MARKS = dict.fromkeys(("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask"), True)
_MARKS |= {"step_loss_mask": True, "masked": False}
_PARTIAL_MARKS = ("train_detail", "training_detail")  # Axolotl's, for stretches of a turn.
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class Turn(NamedTuple):
    message: Message
    is_learned: bool = True


class Roles:
    """The standard name of each role. Another stays only if the `template` spells it, or the user maps it to itself."""

    def __init__(self, renamed: Mapping[str, str], template: str) -> None:
        self._names = _ROLES | {
            old: new if new == old else _ROLES.get(new.lower(), new) for old, new in renamed.items()
        }
        in_template = re.findall(r"""role['"]?\]? *(?:==|in) *((?:[\[(]? *['"][\w-]+['"],? *)+)""", template)
        self._known = {*_ROLES.values(), *re.findall(r"[\w-]+", " ".join(in_template))}
        self._known |= {old for old, new in renamed.items() if old == new}

    def name_of(self, role: str) -> str:
        name = self._names.get(role) or self._names.get(role.strip().lower(), role)
        if name not in self._known:
            mapped, kept = shlex.quote(f"{role[:40]}=assistant"), shlex.quote(f"{role[:40]}={role[:40]}")
            raise BadRecord(
                f"has the unknown role {name[:40]!r} "
                f"(say whose it is, as in --role {mapped}, or keep it without loss with --role {kept})"
            )
        return name


def read_turns(entries: list[Any], roles: Roles) -> list[Turn]:
    """Read a list of turns. A turn that is a call joins the assistant's turn before it."""
    turns: list[Turn] = []
    for number, entry in enumerate(entries, 1):
        try:
            turn = _turn(entry, roles)
            if turn.message["role"] == _CALL_ROLE:
                turn = Turn(_calling(turn.message), turn.is_learned)
                if turns and _continues(turns[-1], turn):
                    earlier = turns.pop().message
                    turn.message.update(earlier, tool_calls=calls_of(earlier) + calls_of(turn.message))
        except BadRecord as error:
            raise BadRecord(f"its turn {number} {error}") from None
        turns.append(turn)
    return turns


def _continues(earlier: Turn, call: Turn) -> bool:
    has_own_reasoning = any(key in call.message for key in REASONING_KEYS)
    return earlier.message["role"] == "assistant" and earlier.is_learned == call.is_learned and not has_own_reasoning


def _turn(entry: Any, roles: Roles) -> Turn:
    entry = parsed(entry) if type(entry) is str else entry
    if not isinstance(entry, dict):
        raise BadRecord(f"is {describe(entry)}, not an object")
    message = {key: value for key, value in entry.items() if value is not None}
    # ShareGPT's keys are taken out even where OpenAI's stand beside them.
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    if not isinstance(role, str):
        raise BadRecord("lacks a role and a content (or from and value) that are text")
    message["role"] = roles.name_of(role)
    if content is not None:
        message["content"] = content
    if len(message) == 2 and type(content) is str:
        return Turn(message)
    _normalize_calls(message)
    _normalize_content(message)
    return Turn(message, _is_learned(message))


def _normalize_calls(message: Message) -> None:
    calls = parsed(message.get("tool_calls") or message.pop("function_call", None))
    if not calls:
        message.pop("tool_calls", None)
    elif isinstance(calls, dict | list):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> Any:
    call = parsed(call)
    return {key: value for key, value in call.items() if value is not None} if isinstance(call, dict) else call


def _normalize_content(message: Message) -> None:
    content = message.get("content")
    if isinstance(content, str):
        return
    if message["role"] in RESULT_ROLES:
        if isinstance(content, list) and content and all(_part_text(part) is not None for part in content):
            _normalize_parts(message, content)
    elif message["role"] == _CALL_ROLE and content:
        return
    elif isinstance(content, list):
        _normalize_parts(message, content)
    elif content is not None or not any(key in message for key in ("tool_calls", *REASONING_KEYS)):
        raise BadRecord("lacks a role and a content (or from and value) that are text")


def _normalize_parts(message: Message, parts: list[Any]) -> None:
    """Keep the parts that are text, and move reasoning and calls to their own keys."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking") and isinstance(thought := part.get(kind, _any_text(part)), str):
            thoughts.append(thought)
        elif kind == "tool_call":
            calls += _calls_in(part.get("value", part.get(kind)))
        elif (text := _part_text(part)) is not None:
            texts.append(text)
        elif kind is None and isinstance(part, dict) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            what = f"of type {str(kind)[:40]!r}" if kind else f"that is {describe(part)}"
            raise BadRecord(f"has a part {what}, and only text, reasoning and calls can be packed")
    message["content"] = as_parts(*texts) if texts else ""
    if thoughts:
        message[REASONING_KEYS[0]] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls_of(message) + calls


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text"):
        return _any_text(part)
    is_bare = isinstance(part, dict) and part.keys() == {"text"}
    return _any_text(part) if is_bare else None


def _any_text(part: dict[str, Any]) -> str | None:
    return next((part[key] for key in ("text", "value", "content") if isinstance(part.get(key), str)), None)


def _calling(message: Message) -> Message:
    """Turn ShareGPT's `function_call` turn into the assistant's."""
    content, reasoning = message.get("content"), {}
    if isinstance(content, str) and (thought := _LEADING_THOUGHT.match(content)):
        content, reasoning = content[thought.end() :], {REASONING_KEYS[0]: thought[1].strip()}
    return message | {"role": "assistant", "content": "", "tool_calls": _calls_in(content)} | reasoning


def _calls_in(value: Any) -> list[Any]:
    value = parsed(value)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(map(function_of, calls)):
        raise BadRecord("is a call, yet not JSON with a name and arguments (--role FROM=assistant takes it as text)")
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _is_learned(message: Message) -> bool:
    """Tell whether none of a turn's marks takes its loss away."""
    if partial := next((key for key in _PARTIAL_MARKS if parsed(message.get(key))), None):
        raise BadRecord(f"has {partial!r}, and only whole turns can be marked (take it out with --map)")
    return all(_is_set(key, message[key]) == learns for key, learns in _MARKS.items() if key in message)


def _is_set(key: str, value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
        if number >= 0:
            return number > 0
    raise BadRecord(f"has a {key!r} that is {describe(value)}, not true, false, 0 or 1 (mend it with --map)")
