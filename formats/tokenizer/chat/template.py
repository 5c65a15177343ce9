"""Render a conversation with a chat template, and find the tokens that the assistant wrote.

A turn is found by rendering the conversation again with that turn replaced, and seeing what differs.
That needs no generation tags, and is not misled when an answer repeats the question.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from formats.documents import Ids, Mask
from formats.tokenizer.chat.sandbox import compile_template
from formats.tokenizer.engines import alias
from formats.tokenizer.tokenizer import Tokenizer
from schemas.errors import TokenizerError

Message = dict[str, Any]

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML_FLAGS = " ".join(f"--add-token '{marker}'" for marker in CHATML_MARKERS)
CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class ChatError(TokenizerError):
    """The template refused a conversation."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise TokenizerError(
                f"The tokenizer has no chat template. Pack with --chat-template FILE, or with ChatML: {CHATML_FLAGS}"
            )
        self._engine = engine = tokenizer.engine
        self._template = compile_template(tokenizer.chat_template)
        frame = {"bos_token": tokenizer.info.bos_id, "eos_token": tokenizer.info.eos_id}
        self._variables = {key: engine.vocabulary[token] for key, token in frame.items() if token is not None}
        self._variables |= tokenizer.info.template_tokens
        self._specials = {
            text: token for text, token in engine.specials.items() if len(text) > 1 and token != engine.unk_id
        }
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._is_marker = np.zeros(len(engine.vocabulary), bool)
        self._is_marker[list(self._specials.values())] = True

    def prompt(self, messages: Sequence[Message]) -> Ids:
        """Give the ids that ask the model for the next assistant turn."""
        shield, _ = _unused_characters(messages)
        return self._ids(self._render(self._shielded(list(messages), shield), None, True), shield)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that closes a conversation's last answer, where the template writes one."""
        text = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "\ufdd0"}], None, False)
        match = self._marker.match(text.rpartition("\ufdd0")[2].lstrip())
        return self._specials[match[0]] if match else None

    def encode(self, messages: Sequence[Message], tools: Any = None) -> tuple[Ids, Mask]:
        """Give the conversation's ids, and which of them are an assistant's content or end its turn."""
        try:
            shield, blank = _unused_characters([messages, tools])
            turns, tools = self._shielded([list(messages), tools], shield)
        except RecursionError:
            raise ChatError("it nests too deeply") from None
        text = self._render(turns, tools, False)
        ids = self._ids(text, shield)
        markers = [match.start() for match in self._marker.finditer(text)]
        marker_tokens = np.flatnonzero(self._is_marker[ids]).tolist()
        if len(markers) != len(marker_tokens):
            raise ChatError("the tokenizer does not keep the template's special tokens whole")

        def token_at(position: int) -> tuple[int, bool]:
            """Find the token in which a character lies, and whether the token starts before it."""
            before = bisect_left(markers, position) - 1
            start, first = (markers[before], marker_tokens[before]) if before >= 0 else (0, 0)
            head = self._ids(text[start:position], shield)
            shared = _shared_ids(head, ids[first:])
            return first + shared, shared < len(head)

        targets = np.zeros(len(ids), bool)
        for number, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            blanked = [*turns[:number], {"role": "assistant", "content": blank}, *turns[number + 1 :]]
            other = self._render(blanked, tools, False)
            start = _shared_length(text, other)
            stop = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
            is_rendered = blank in other
            del other  # Its blank makes each of its characters take four bytes.
            if not is_rendered or not text[start:stop].strip():
                continue
            targets[token_at(start)[0] : sum(token_at(stop))] = True
            after = bisect_left(markers, stop)
            if after < len(markers) and not text[stop : markers[after]].strip() and self.end_of_turn is not None:
                targets[marker_tokens[after]] = True
        return ids, targets

    def _render(self, messages: Any, tools: Any, add_generation_prompt: bool) -> str:
        values = {
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return str(self._template.render(self._variables | values))
        except RecursionError:
            raise ChatError("it nests too deeply for the chat template, or the template calls itself") from None
        except Exception as error:  # A template is the user's code, and can raise anything.
            raise ChatError(f"the chat template failed: {error}") from None

    def _shielded(self, value: Any, shield: str) -> Any:
        """Set a character into each special token that `value` spells, so that none is taken for a marker."""
        if isinstance(value, str):
            while self._marker.search(value):
                value = self._marker.sub(lambda match: match[0][0] + shield + match[0][1:], value)
            return value
        # `map` takes no frame of its own, as a comprehension would at each level.
        if isinstance(value, dict):
            keys = map(self._shielded, value, repeat(shield))
            return dict(zip(keys, map(self._shielded, value.values(), repeat(shield)), strict=True))
        if isinstance(value, list | tuple):  # Parquet gives a map as a list of tuples.
            return type(value)(map(self._shielded, value, repeat(shield)))
        return value

    def _ids(self, text: str, shield: str) -> Ids:
        marked = self._marker.sub(lambda match: alias(self._specials[match[0]]), text)
        return self._engine.encode_marked(marked.replace(shield, ""))


def _unused_characters(value: Any) -> tuple[str, str]:
    text = json.dumps(value, ensure_ascii=False, default=str)
    free = (character for character in map(chr, range(0x10FFFD, 0xE000, -1)) if character not in text)
    return next(free), next(free)


def _shared_ids(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _shared_length(first: str, second: str) -> int:
    """Measure the common prefix by halving: a comparison of slices runs in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
