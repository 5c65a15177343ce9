"""Conversations as tokens, by a tokenizer's chat template."""

from formats.tokenizer.chat.conversation import CHATML, CHATML_FLAGS, CHATML_MARKERS, PLAIN_CHATML, ChatError, Message
from formats.tokenizer.chat.template import ChatTemplate

__all__ = ["CHATML", "CHATML_FLAGS", "CHATML_MARKERS", "PLAIN_CHATML", "ChatError", "ChatTemplate", "Message"]
