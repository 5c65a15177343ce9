"""A template with its variables settled, which renders conversations and says where each message went."""

from functools import cached_property
from typing import Any

from formats.tokenizer.chat.conversation import ChatError, Message, Tools
from formats.tokenizer.chat.dialect import Dialect
from formats.tokenizer.chat.marks import BLOCK_END_MARK, BLOCK_START_MARK, MarkedMessages, Rendering
from formats.tokenizer.chat.repairs import repaired
from formats.tokenizer.chat.sandbox import BLOCK_END, BLOCK_START, CompiledTemplate

_BLOCK_MARKS = {BLOCK_START: BLOCK_START_MARK, BLOCK_END: BLOCK_END_MARK}


class Renderer:
    """It serves the conversations that have tools or those that have none, and its probes are like them."""

    def __init__(self, template: CompiledTemplate, variables: dict[str, Any], has_tools: bool) -> None:
        self._template = template
        self._variables = {"documents": None, **variables}
        self.has_generation_tags = template.has_generation_tags
        self.dialect = Dialect(self._probe_text, has_tools)

    def render(self, messages: list[Message], tools: Tools, prompts: bool = False) -> Rendering:
        """Render messages and tools that are in the template's dialect. If it `prompts`, it asks for an answer."""
        marked = MarkedMessages(messages)
        refusal = None
        attempts = repaired(messages, tools, self.dialect), repaired(marked.messages, tools, self.dialect)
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
            return self.render(self.dialect.messages(messages), self.dialect.probe_tools, prompts)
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
