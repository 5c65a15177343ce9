"""What a record holds (text, a pair or a chat) and how it becomes a document."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from formats.documents import Documents, Ids, Mask
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatError, ChatTemplate, Message
from pipelines.batch import BadRecord, Batch, RecordParser, describe, lookup
from schemas.job import Recipe

Encode = Callable[[Sequence[str]], list[Ids]]

DEFAULT_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("system", "user", "assistant", "tool")}
CHAT_FIELDS = ("messages", "conversations")


class Kind(RecordParser, Protocol):
    def encode(self, batch: Batch) -> Documents:
        """The documents of a batch. What gives none leaves `values` and `lines`, and is counted or rejected."""

    def identity(self, batch: Batch, documents: Documents) -> list[bytes]:
        """For each document, the bytes whose hash chooses its split."""


class _Encoding:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, encode: Encode) -> None:
        self.paths, self._info, self._encode = recipe.fields, tokenizer.info, encode
        self._dtype = np.dtype(f"<u{tokenizer.info.token_width}")

    def texts(self, value: Any) -> list[str]:
        """The user's own text in a value."""
        raise NotImplementedError

    def identity(self, batch: Batch, documents: Documents) -> list[bytes]:
        return ["\0".join(self.texts(value)).encode() for value in batch.values]

    def _counted(self, batch: Batch, documents: Documents, frame: Sequence[int | None]) -> Documents:
        if (unknown := self._info.unk_id) is not None:
            added = frame.count(unknown) * len(documents)
            batch.tally.unknown_tokens = int(np.count_nonzero(documents.tokens == unknown)) - added
        return documents


def drop(batch: Batch, keep: Sequence[Any] | Mask, reason: str | None = None) -> None:
    """Take values out of a batch: as rejects if there is a reason, else as empty."""
    gone = [line for line, kept in zip(batch.lines, keep, strict=True) if not kept]
    if reason:
        batch.rejects += [(line, reason) for line in gone]
    else:
        batch.tally.empty += len(gone)
    batch.lines = [line for line, kept in zip(batch.lines, keep, strict=True) if kept]
    batch.values = [value for value, kept in zip(batch.values, keep, strict=False) if kept]


def _text(record: Mapping[str, Any], path: str, flag: str) -> str:
    value = lookup(record, path, flag)
    if not isinstance(value, str):
        hint = " (a conversation needs --kind chat)" if isinstance(value, list) else ""
        raise BadRecord(f"its field {path!r} is {describe(value)}, not text{hint}")
    return value


class Text(_Encoding):
    def parse(self, record: Mapping[str, Any]) -> str | None:
        value = record.get(self.paths[0])
        return (value if type(value) is str else _text(record, self.paths[0], "--text-field")) or None

    def texts(self, value: str) -> list[str]:
        return [value]

    def encode(self, batch: Batch) -> Documents:
        ids = self._encode(batch.values)
        if not all(map(len, ids)):  # A tokenizer can make nothing of a text, as of spaces.
            drop(batch, list(map(len, ids)))
            ids = [run for run in ids if len(run)]
        frame = self._info.bos_id, self._info.eos_id
        return self._counted(batch, Documents.of(ids, self._dtype, *frame), frame)


class Pairs(_Encoding):
    """BOS, the input, the target and EOS. The two texts are encoded apart, so no token spans both."""

    def parse(self, record: Mapping[str, Any]) -> tuple[str, str] | None:
        pair = _text(record, self.paths[0], "--input-field"), _text(record, self.paths[1], "--target-field")
        return pair if any(pair) else None

    def texts(self, value: tuple[str, str]) -> list[str]:
        return list(value)

    def encode(self, batch: Batch) -> Documents:
        ids = self._encode([text for pair in batch.values for text in pair])
        drop(batch, list(map(len, ids[1::2])), "its target is empty")
        pairs = [(first, second) for first, second in zip(ids[::2], ids[1::2], strict=True) if len(second)]
        frame = self._info.bos_id, self._info.eos_id
        inputs = Documents.of([first for first, _ in pairs], self._dtype, bos=frame[0])
        targets = Documents.of([second for _, second in pairs], self._dtype, eos=frame[1])
        return self._counted(batch, Documents.paired(inputs, targets), frame)


class Chat(_Encoding):
    """Exactly what the template writes. All that precedes the first answer is the prefix."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, encode: Encode) -> None:
        super().__init__(recipe, tokenizer, encode)
        self._fields = recipe.fields or CHAT_FIELDS
        self.paths = (*self._fields, "tools")
        self._roles = DEFAULT_ROLES | recipe.roles
        self._template = ChatTemplate(tokenizer)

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
        return messages, tools if isinstance(tools, list) else None

    def _message(self, turn: Any, number: int) -> Message:
        if not isinstance(turn, dict):
            raise BadRecord(f"its turn {number} is {describe(turn)}, not an object")
        turn = {key: value for key, value in turn.items() if value is not None}  # Parquet fills absent keys with null.
        role, content = turn.pop("from", None), turn.pop("value", "" if turn.get("tool_calls") else None)
        role, content = turn.get("role", role), turn.get("content", content)
        if isinstance(content, list) and all(
            isinstance(part, dict) and type(part.get("text")) is str for part in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise BadRecord(f"its turn {number} lacks a role and a content (or from and value) that are text")
        # "Assistant" taken for another role would silently take no loss.
        role = self._roles.get(role) or self._roles.get(role.strip().lower(), role)
        return {**turn, "role": role, "content": content}

    def texts(self, value: tuple[list[Message], Any]) -> list[str]:
        return [message["content"] for message in value[0]]

    def encode(self, batch: Batch) -> Documents:
        kept: list[Any] = []
        for line, value in zip(batch.lines, batch.values, strict=True):
            try:
                ids, targets = self._template.encode(*value)
            except ChatError as error:
                batch.rejects.append((line, str(error)))
                continue
            if targets.any():
                kept.append((line, value, ids, targets))
            else:
                batch.rejects.append((line, "its assistant turns are empty or not rendered, so it has no target"))
        batch.lines, batch.values, runs, flags = ([entry[at] for entry in kept] for at in range(4))
        joined = Documents.of(runs, self._dtype)
        before_first = [np.arange(len(own)) < own.argmax() for own in flags]
        targets, prefix = (np.concatenate([np.empty(0, bool), *own]) for own in (flags, before_first))
        return self._counted(batch, Documents(joined.tokens, joined.lengths, targets, prefix), ())


def text_kind(recipe: Recipe, tokenizer: Tokenizer, encode: Encode | None = None) -> Text | Pairs | Chat:
    kinds: dict[str, type[Text | Pairs | Chat]] = {"text": Text, "pairs": Pairs, "chat": Chat}
    return kinds[recipe.kind](recipe, tokenizer, encode or tokenizer.engine.encode)
