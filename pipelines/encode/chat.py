"""A conversation: exactly what the template writes. All that precedes the first answer is the prefix."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Mask
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatError, ChatTemplate, Conversation
from formats.tokenizer.chat.conversation import as_text
from formats.tokenizer.engines import HuggingFace, is_fast_api
from pipelines.encode.conversations import ConversationReader
from pipelines.encode.encoder import Tokenize, TokenizingEncoder
from pipelines.read.records import Notice, RecordBatch
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe


class ChatEncoder(TokenizingEncoder):
    uses_template = True
    version = 3
    corrections = "all of a record's tools, marks, labels, system prompts and contexts decide its tokens and its loss"

    def __init__(self, recipe: DatasetRecipe, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        super().__init__(recipe, tokenizer, tokenize)
        self._reader = ConversationReader(recipe, tokenizer.chat_template or "")
        self.paths = self._reader.paths
        self._template = ChatTemplate(tokenizer, recipe.template_vars, recipe.parse_special_tokens)
        self.gains_from_threads = not (isinstance(tokenizer.engine, HuggingFace) and is_fast_api())
        self._learns_all = recipe.train_on == "all"

    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        return {
            "fields": (config.messages_field,) if config.messages_field else (),
            "input_fields": config.input_field,
            "target_fields": config.target_field,
            "roles": dict(sorted(role.partition("=")[::2] for role in config.roles)),
            "train_on": config.train_on,
            "template_vars": config.template_variables(),
        }

    def parse(self, record: Mapping[str, Any]) -> Conversation:
        return self._reader.read(record)

    def texts(self, value: Conversation) -> list[str]:
        return [as_text(message.get("content", "")) for message in value.messages]

    def encode(self, batch: RecordBatch) -> Documents:
        lines, values, runs, masks = [], [], [], []
        for line, conversation in zip(batch.lines, batch.values, strict=True):
            try:
                ids, targets, dropped, spelled = self._template.encode_conversation(conversation, self._learns_all)
            except ChatError as error:
                batch.rejects.append((line, str(error)))
                continue
            has_target = targets.any()
            # One that only calls a tool is valid, and counts as empty where the template has no place for calls.
            if not has_target and "calls" not in dropped:
                batch.rejects.append((line, _why_no_target(conversation)))
                continue
            batch.notices += [Notice(line, kind) for kind in sorted(dropped)]
            if spelled:
                batch.notices.append(Notice(line, "spelled", spelled))
            if has_target:
                lines.append(line)
                values.append(conversation)
                runs.append(ids)
                masks.append(targets)
        batch.lines, batch.values = lines, values
        joined = Documents.of(runs, self._dtype)
        prefixes = [np.arange(len(mask)) < mask.argmax() for mask in masks]
        documents = Documents(joined.tokens, joined.lengths, _joined(masks), _joined(prefixes))
        self._count_unknown(batch, documents, ())
        return documents


def _why_no_target(conversation: Conversation) -> str:
    answers = {number for number, message in enumerate(conversation.messages) if message["role"] == "assistant"}
    if answers <= conversation.unlearned:
        return "each assistant turn that could take loss is marked to take none, so it has no target"
    return "its assistant turns are empty or not rendered, so it has no target"


def _joined(masks: list[Mask]) -> Mask:
    return np.concatenate([np.empty(0, bool), *masks])
