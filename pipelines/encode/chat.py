"""A conversation: exactly what the template writes. All that precedes the first answer is the prefix."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Mask
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatError, ChatTemplate, Message
from pipelines.encode.encoder import Tokenize, TokenizingEncoder
from pipelines.read.records import BadRecord, RecordBatch, describe, lookup
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe

DEFAULT_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("system", "user", "assistant", "tool")}
CHAT_FIELDS = ("messages", "conversations")
# Reading and rendering take one of Python's 1,000 frames for each level. A fixed limit gives every worker one verdict.
DEEPEST_CHAT = 500


class ChatEncoder(TokenizingEncoder):
    uses_template = True

    def __init__(self, recipe: DatasetRecipe, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        super().__init__(recipe, tokenizer, tokenize)
        self._fields = recipe.fields or CHAT_FIELDS
        self.paths = (*self._fields, "tools")
        self._roles = DEFAULT_ROLES | recipe.roles
        self._template = ChatTemplate(tokenizer)

    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        fields = (config.messages_field,) if config.messages_field else ()
        return {"fields": fields, "roles": dict(sorted(role.partition("=")[::2] for role in config.roles))}

    def parse(self, record: Mapping[str, Any]) -> tuple[list[Message], Any]:
        path = next((name for name in self._fields if record.get(name) is not None), self._fields[0])
        turns = lookup(record, path, "--messages-field")
        if not isinstance(turns, list):
            raise BadRecord(f"its field {path!r} is {describe(turns)}, not a list of turns")
        messages = [self._message(turn, number) for number, turn in enumerate(turns, 1)]
        if not any(message["role"] == "assistant" for message in messages):
            roles = ", ".join(dict.fromkeys(message["role"][:40] for message in messages)) or "none"
            raise BadRecord(
                f"it has no assistant turn, so no target (roles found: {roles}; map one with --role FROM=assistant)"
            )
        tools = record.get("tools")
        tools = tools if isinstance(tools, list) else None
        if _nests_too_deeply([messages, tools]):
            raise BadRecord(f"it nests too deeply (over {DEEPEST_CHAT} levels)")
        return messages, tools

    def _message(self, turn: Any, number: int) -> Message:
        if not isinstance(turn, dict):
            raise BadRecord(f"its turn {number} is {describe(turn)}, not an object")
        turn = {key: value for key, value in turn.items() if value is not None}  # Parquet fills absent keys with null.
        # ShareGPT's keys are taken out even where OpenAI's stand beside them.
        sharegpt_role = turn.pop("from", None)
        sharegpt_content = turn.pop("value", "" if turn.get("tool_calls") else None)
        role, content = turn.get("role", sharegpt_role), turn.get("content", sharegpt_content)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise BadRecord(f"its turn {number} lacks a role and a content (or from and value) that are text")
        # "Assistant" taken for another role would silently take no loss.
        role = self._roles.get(role) or self._roles.get(role.strip().lower(), role)
        return {**turn, "role": role, "content": content}

    def texts(self, value: tuple[list[Message], Any]) -> list[str]:
        return [message["content"] for message in value[0]]

    def encode(self, batch: RecordBatch) -> Documents:
        lines, values, runs, masks = [], [], [], []
        for line, value in zip(batch.lines, batch.values, strict=True):
            try:
                ids, targets = self._template.encode(*value)
            except ChatError as error:
                batch.rejects.append((line, str(error)))
                continue
            if not targets.any():
                batch.rejects.append((line, "its assistant turns are empty or not rendered, so it has no target"))
                continue
            lines.append(line)
            values.append(value)
            runs.append(ids)
            masks.append(targets)
        batch.lines, batch.values = lines, values
        joined = Documents.of(runs, self._dtype)
        prefixes = [np.arange(len(mask)) < mask.argmax() for mask in masks]
        documents = Documents(joined.tokens, joined.lengths, _joined(masks), _joined(prefixes))
        self._count_unknown(batch, documents, ())
        return documents


def _nests_too_deeply(value: list[Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(DEEPEST_CHAT):
        contents = (nest.values() if isinstance(nest, dict) else nest for nest in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return False
    return True


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and type(part.get("text")) is str


def _joined(masks: list[Mask]) -> Mask:
    return np.concatenate([np.empty(0, bool), *masks])
