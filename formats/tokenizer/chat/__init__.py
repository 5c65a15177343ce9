"""Conversations as tokens, by a tokenizer's chat template."""

from formats.tokenizer.chat.chatml import CHATML, CHATML_FLAGS, CHATML_MARKERS, PLAIN_CHATML
from formats.tokenizer.chat.conversation import ChatError, Conversation, Message
from formats.tokenizer.chat.template import ChatTemplate, EncodedChat

__all__ = [
    "CHATML",
    "CHATML_FLAGS",
    "CHATML_MARKERS",
    "PLAIN_CHATML",
    "ChatError",
    "ChatTemplate",
    "Conversation",
    "EncodedChat",
    "Message",
]
