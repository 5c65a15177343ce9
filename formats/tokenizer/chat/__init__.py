"""Conversations as tokens, by a tokenizer's chat template."""

from formats.tokenizer.chat.conversation import ChatError, Conversation, Message
from formats.tokenizer.chat.template import CHATML, CHATML_FLAGS, CHATML_MARKERS, ChatTemplate, EncodedChat

__all__ = [
    "CHATML",
    "CHATML_FLAGS",
    "CHATML_MARKERS",
    "ChatError",
    "ChatTemplate",
    "Conversation",
    "EncodedChat",
    "Message",
]
