"""Render a conversation with a tokenizer's chat template, and find the tokens that the assistant wrote.

A conversation is rendered twice whatever its length: as it is, and with marks that show where each message went.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec

from formats.documents import Ids, Mask
from formats.tokenizer.chat.borders import Borders
from formats.tokenizer.chat.chatml import CHATML_FLAGS
from formats.tokenizer.chat.conversation import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    ChatError,
    Conversation,
    Message,
    Tools,
    as_text,
    is_parts,
)
from formats.tokenizer.chat.marks import Mark, Rendering
from formats.tokenizer.chat.positions import SpanEncoder
from formats.tokenizer.chat.renderer import Renderer
from formats.tokenizer.chat.sandbox import CompiledTemplate
from formats.tokenizer.chat.spans import own_stretches, tagged_stretches, written_stretches
from formats.tokenizer.chat.units import Units
from formats.tokenizer.markers import Markers
from formats.tokenizer.tokenizer import Tokenizer
from schemas.errors import TokenizerError
from schemas.manifest import DroppedKind


class EncodedChat(NamedTuple):
    """`dropped` is what the template left out, and `spelled` a special token in a text that stayed text."""

    ids: Ids
    targets: Mask
    dropped: set[DroppedKind]
    spelled: str | None


class _Prepared(NamedTuple):
    """A conversation as its template is to get it."""

    borders: Borders
    messages: list[Message]
    tools: Tools
    spelled: str | None


class ChatTemplate:
    """`variables` go to the template with every conversation. Text stays text, unless it `parses_special_tokens`."""

    def __init__(
        self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None, parses_special_tokens: bool = False
    ) -> None:
        if tokenizer.chat_template is None:
            raise TokenizerError(
                f"The tokenizer has no chat template. Pack with --chat-template FILE, or with ChatML: {CHATML_FLAGS}"
            )
        engine, tool_source = tokenizer.engine, tokenizer.tool_template
        self._template = CompiledTemplate(tokenizer.chat_template)
        self._tool_template = self._template if tool_source is None else CompiledTemplate(tool_source)
        frame = {"bos_token": tokenizer.info.bos_id, "eos_token": tokenizer.info.eos_id}
        tokens = {key: engine.vocabulary[token] for key, token in frame.items() if token is not None}
        self._variables: dict[str, Any] = {**tokens, **tokenizer.info.template_tokens, **(variables or {})}
        self._parses_special_tokens = parses_special_tokens
        self._markers, self._units = Markers(engine), Units(engine)
        self._span_encoder = SpanEncoder(engine, self._markers)
        self._borders = lru_cache(64)(self._new_borders)

    def prompt(self, messages: Sequence[Message]) -> Ids:
        """Give the ids that ask the model for the next assistant turn."""
        borders, adapted, tools, _ = self._prepared(Conversation(list(messages)))
        return self._markers.encode(borders.renderer.render(adapted, tools, prompts=True).text)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that stops an answer, where the template writes one."""
        return self._markers.ids.get(self._borders(b"{}", False).stop_token or "")

    def encode(self, messages: Sequence[Message], tools: Any = None) -> tuple[Ids, Mask]:
        """Give the conversation's ids, and which of them the assistant wrote."""
        encoded = self.encode_conversation(Conversation(list(messages), tools))
        return encoded.ids, encoded.targets

    def encode_conversation(self, conversation: Conversation, learns_all: bool = False) -> EncodedChat:
        """Encode a conversation. If it `learns_all`, all takes loss but its unlearned messages."""
        borders, messages, tools, spelled = self._prepared(conversation)
        renderer, unlearned = borders.renderer, conversation.unlearned
        rendering = renderer.render(messages, tools)
        if renderer.has_generation_tags:
            stretches = tagged_stretches(rendering, messages)
        else:
            stretches = written_stretches(rendering, messages, borders)
        if learns_all:
            stretches += own_stretches(rendering)
        chosen = [stretch for stretch in stretches if (stretch.message in unlearned) == learns_all]
        ids, flags = self._span_encoder.encode(
            rendering.text, [(start, stop) for start, stop, _ in chosen if start < stop]
        )
        return EncodedChat(
            ids, ~flags if learns_all else flags, _dropped(rendering, messages, tools, renderer), spelled
        )

    def _prepared(self, conversation: Conversation) -> _Prepared:
        try:
            variables, spelled = self._as_text(conversation.variables) if conversation.variables else ({}, None)
            tools = conversation.tools or variables.get("tools") or self._variables.get("tools")
            borders = self._borders(msgspec.json.encode(variables, enc_hook=str), bool(tools))
            dialect = borders.renderer.dialect
            messages = dialect.messages([self._with_whole_spellings(message) for message in conversation.messages])
            (messages, tools), spelled_in_turns = self._as_text([messages, dialect.tools(tools)])
        except RecursionError:
            raise ChatError("it nests too deeply") from None
        return _Prepared(borders, messages, tools, spelled_in_turns or spelled)

    def _as_text(self, value: Any) -> tuple[Any, str | None]:
        """Shield the special tokens that a value spells, and name the first."""
        spelled = None if self._parses_special_tokens else self._markers.first_in(value)
        return (self._markers.shielded(value) if spelled else value), spelled

    def _with_whole_spellings(self, message: Message) -> Message:
        """Join a message's parts where they spell a special token, which might lie across two of them."""
        content = message.get("content")
        if type(content) is list and is_parts(content) and self._markers.first_in(as_text(content)):
            return message | {"content": as_text(content)}
        return message

    def _new_borders(self, variables_json: bytes, has_tools: bool) -> Borders:
        variables = self._variables | msgspec.json.decode(variables_json)
        renderer = Renderer(self._tool_template if has_tools else self._template, variables, has_tools)
        return Borders(renderer, self._units, variables.get("eos_token"))


def _dropped(rendering: Rendering, messages: list[Message], tools: Tools, renderer: Renderer) -> set[DroppedKind]:
    """Name what is left out. A template that writes reasoning may remove it before the last answer, as in use."""
    missing = rendering.missing
    if missing and renderer.writes_reasoning:
        last_answer = max((number for number, turn in enumerate(messages) if turn["role"] == "assistant"), default=0)
        missing = [mark for mark in missing if mark.element != "reasoning" or mark.message >= last_answer]
    dropped = {_kind_of(mark, messages[mark.message]["role"]) for mark in missing}
    if tools and not renderer.dialect.shows_tools(has_system=messages[0]["role"] in SYSTEM_ROLES):
        dropped.add("tools")
    return dropped


def _kind_of(mark: Mark, role: str) -> DroppedKind:
    if role in SYSTEM_ROLES:
        return "system"
    if role in RESULT_ROLES:
        return "results"
    if mark.element == "call":
        return "calls"
    return "reasoning" if mark.element == "reasoning" else "text"
