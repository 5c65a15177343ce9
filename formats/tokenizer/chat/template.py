"""Encode a conversation with a tokenizer's chat template, and flag the tokens that take loss."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np

from formats.documents import Ids, Mask
from formats.tokenizer.chat.conversation import (
    CHATML_FLAGS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    ChatError,
    Conversation,
    Message,
    Tools,
    as_text,
    is_parts,
)
from formats.tokenizer.chat.render import CompiledTemplate, Mark, Renderer, Rendering, Span
from formats.tokenizer.chat.spans import TurnBoundaries, UnitSplitter, own_spans, tagged_spans, written_spans
from formats.tokenizer.engines import Engine, SpecialTokens
from formats.tokenizer.tokenizer import Tokenizer
from schemas.errors import TokenizerError
from schemas.manifest import DroppedKind

_HEADER = 64  # Characters. The widths of texts up to this length are remembered.
_CONTEXT = 32  # Characters that are encoded before a text, since a tokenizer may treat a text's start apart.


class EncodedChat(NamedTuple):
    """`dropped` is what the template left out, and `spelled` a special token in a text that stayed text."""

    ids: Ids
    targets: Mask
    dropped: set[DroppedKind]
    spelled: str | None


class _Prepared(NamedTuple):
    """A conversation as its template is to get it."""

    boundaries: TurnBoundaries
    messages: list[Message]
    tools: Tools
    spelled: str | None


class ChatTemplate:
    """`variables` go to the template with every conversation.

    A special token that a message spells stays text, unless `parses_special_tokens` is set.
    """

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
        ends = {"bos_token": tokenizer.info.bos_id, "eos_token": tokenizer.info.eos_id}
        tokens = {key: engine.vocabulary[token] for key, token in ends.items() if token is not None}
        self._variables: dict[str, Any] = {**tokens, **tokenizer.info.template_tokens, **(variables or {})}
        self._parses_special_tokens = parses_special_tokens
        self._special_tokens, self._units = SpecialTokens(engine), UnitSplitter(engine)
        self._span_encoder = _SpanEncoder(engine, self._special_tokens)
        self._boundaries = lru_cache(64)(self._new_boundaries)

    def prompt(self, messages: Sequence[Message]) -> Ids:
        """Give the ids that ask the model for the next assistant turn."""
        boundaries, adapted, tools, _ = self._prepared(Conversation(list(messages)))
        return self._special_tokens.encode(boundaries.renderer.render(adapted, tools, prompts=True).text)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that stops an answer, where the template writes one."""
        return self._special_tokens.ids.get(self._boundaries(b"{}", False).stop_token or "")

    def encode(self, messages: Sequence[Message], tools: Any = None) -> tuple[Ids, Mask]:
        """Give the conversation's ids, and which of them the assistant wrote."""
        encoded = self.encode_conversation(Conversation(list(messages), tools))
        return encoded.ids, encoded.targets

    def encode_conversation(self, conversation: Conversation, learns_all: bool = False) -> EncodedChat:
        """Encode a conversation. With `learns_all`, every token takes loss but those of its `unlearned` messages."""
        boundaries, messages, tools, spelled = self._prepared(conversation)
        renderer, unlearned = boundaries.renderer, conversation.unlearned
        rendering = renderer.render(messages, tools)
        if renderer.has_generation_tags:
            spans = tagged_spans(rendering, messages)
        else:
            spans = written_spans(rendering, messages, boundaries)
        if learns_all:
            spans += own_spans(rendering)
        chosen = [span for span in spans if (span.message in unlearned) == learns_all]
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
            boundaries = self._boundaries(msgspec.json.encode(variables, enc_hook=str), bool(tools))
            adapter = boundaries.renderer.adapter
            messages = adapter.messages([self._with_whole_spellings(message) for message in conversation.messages])
            (messages, tools), spelled_in_turns = self._as_text([messages, adapter.tools(tools)])
        except RecursionError:
            raise ChatError("it nests too deeply") from None
        return _Prepared(boundaries, messages, tools, spelled_in_turns or spelled)

    def _as_text(self, value: Any) -> tuple[Any, str | None]:
        """Escape the special tokens that a value spells, and name the first."""
        spelled = None if self._parses_special_tokens else self._special_tokens.first_in(value)
        return (self._special_tokens.escaped(value) if spelled else value), spelled

    def _with_whole_spellings(self, message: Message) -> Message:
        """Join a message's parts where they spell a special token, which might lie across two of them."""
        content = message.get("content")
        if type(content) is list and is_parts(content) and self._special_tokens.first_in(as_text(content)):
            return message | {"content": as_text(content)}
        return message

    def _new_boundaries(self, variables_json: bytes, has_tools: bool) -> TurnBoundaries:
        variables = self._variables | msgspec.json.decode(variables_json)
        renderer = Renderer(self._tool_template if has_tools else self._template, variables, has_tools)
        return TurnBoundaries(renderer, self._units, variables.get("eos_token"))


def _dropped(rendering: Rendering, messages: list[Message], tools: Tools, renderer: Renderer) -> set[DroppedKind]:
    """Name what is left out. A template that writes reasoning may remove it before the last answer, as in use."""
    missing = rendering.missing
    if missing and renderer.writes_reasoning:
        last_answer = max((number for number, turn in enumerate(messages) if turn["role"] == "assistant"), default=0)
        missing = [mark for mark in missing if mark.element != "reasoning" or mark.message >= last_answer]
    dropped = {_kind_of(mark, messages[mark.message]["role"]) for mark in missing}
    if tools and not renderer.adapter.shows_tools(has_system=messages[0]["role"] in SYSTEM_ROLES):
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


class _SpanEncoder:
    """Encodes a rendered text, and finds the tokens of its spans.

    Neither tokenizers 1.0 nor SentencePiece's fast path gives offsets. But however a text is cut into tokens, their
    spellings in the vocabulary add up to the same width. So the width of the text up to a place tells its token.
    """

    def __init__(self, engine: Engine, special_tokens: SpecialTokens) -> None:
        self._special_tokens = special_tokens
        continuation = getattr(engine, "spec", {}).get("model", {}).get("continuing_subword_prefix") or ""
        widths = [len(token.removeprefix(continuation) or token) if token else 0 for token in engine.vocabulary]
        self._widths = np.array(widths, np.int64)
        self._is_special = np.zeros(len(widths), bool)
        self._is_special[list(special_tokens.ids.values())] = True
        self._header_width = lru_cache(1024)(self._width)

    def encode(self, text: str, spans: Sequence[Span]) -> tuple[Ids, Mask]:
        """Encode a text, and flag each token that overlaps one of the spans."""
        pieces = self._special_tokens.pattern.split(text)
        ids = self._special_tokens.encode_split(pieces)
        special_places = self._is_special.take(ids).nonzero()[0]
        if len(special_places) != len(pieces) // 2:
            raise ChatError("the tokenizer does not keep the template's special tokens whole")
        widths = self._widths.take(ids)
        token_stops = widths.cumsum()
        token_starts = token_stops - widths

        # The places whose width is known: the text's start, and both ends of each special token.
        known = [0, *accumulate(map(len, pieces[:-1]))]
        known_widths = [0] * len(known)
        known_widths[1::2] = token_starts[special_places].tolist()
        known_widths[2::2] = token_stops[special_places].tolist()
        width_at = self._widths_at(text, sorted({place for span in spans for place in span}), known, known_widths)

        starts = token_stops.searchsorted([width_at[start] for start, _ in spans], "right")
        stops = token_starts.searchsorted([width_at[stop] for _, stop in spans], "left")
        flags = np.zeros(len(ids), bool)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            flags[start:stop] = True
        return ids, flags

    def _widths_at(self, text: str, places: list[int], known: list[int], known_widths: list[int]) -> dict[int, int]:
        """Measure the text up to each place, from the special token or the place before it, whichever is nearer."""
        found: dict[int, int] = {}
        previous = 0
        for place in places:
            number = bisect_right(known, place) - 1
            special = max(number - 1, 0)
            if known[number] == place or number % 2:
                found[place] = known_widths[number] + (known[number] < place)
            elif place - known[special] <= _HEADER:
                found[place] = known_widths[special] + self._header_width(text[known[special] : place])
            elif previous - _CONTEXT > known[number]:
                context = previous - _CONTEXT
                found[place] = found[previous] + self._width(text[context:place]) - self._width(text[context:previous])
            else:
                found[place] = known_widths[special] + self._width(text[known[special] : place])
            previous = place
        return found

    def _width(self, text: str) -> int:
        return int(self._widths.take(self._special_tokens.encode(text)).sum())
