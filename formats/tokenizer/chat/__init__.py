"""Conversations as tokens, by a tokenizer's chat template."""

from formats.tokenizer.chat.template import CHATML, CHATML_FLAGS, CHATML_MARKERS, ChatError, ChatTemplate, Message

__all__ = ["CHATML", "CHATML_FLAGS", "CHATML_MARKERS", "ChatError", "ChatTemplate", "Message"]
