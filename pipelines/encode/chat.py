"""Chats: from a record to a conversation, and from that to tokens with their loss mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Mask
from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatError, ChatTemplate
from formats.tokenizer.chat.conversation import SYSTEM_ROLES, Conversation, Tools, as_text, parsed
from formats.tokenizer.engines import HuggingFace, is_fast_api
from pipelines.encode.encoder import Tokenize, TokenizingEncoder
from pipelines.encode.pairs import SIDE_FIELDS, SYSTEM_FIELDS, PairFields, check_side_fields, without
from pipelines.encode.turns import Roles, Turn, read_turns
from pipelines.read.records import (
    PREFERENCE_FIELDS,
    BadRecord,
    Notice,
    RecordBatch,
    describe,
    lookup,
    preference_reason,
)
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe

_TURN_FIELDS = ("messages", "conversations", "conversation")
_TOOL_FIELDS = ("tools", "functions", "available_tools")
_VARIABLES_FIELD = "chat_template_kwargs"
# Reading and rendering take one of Python's 1,000 frames for each level. A fixed limit gives every worker one verdict.
DEEPEST_CHAT = 500


class ChatEncoder(TokenizingEncoder):
    """Writes exactly what the template renders. All that precedes the first answer is the prefix."""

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


class ConversationReader:
    """Finds the conversation in a record, in whichever of the usual layouts it is."""

    def __init__(self, recipe: DatasetRecipe, template: str) -> None:
        self._turn_fields, self._ignored = recipe.fields or _TURN_FIELDS, recipe.ignored_fields
        self._pair_fields = None if recipe.fields else PairFields(recipe.input_fields, recipe.target_fields)
        self._names_pair = bool(recipe.input_fields or recipe.target_fields)
        self._roles, self._train_on = Roles(recipe.roles, template), recipe.train_on
        pair_paths = (*self._pair_fields.paths, *PREFERENCE_FIELDS) if self._pair_fields else ()
        paths = (*self._turn_fields, *_TOOL_FIELDS, _VARIABLES_FIELD, *pair_paths, *SIDE_FIELDS)
        self.paths = tuple(dict.fromkeys(paths))

    def read(self, record: Mapping[str, Any]) -> Conversation:
        record = without(record, self._ignored)
        turns, used = self._turns(record)
        turns = _with_system(turns, [record.get(name) for name in SYSTEM_FIELDS if name not in used])
        messages = [turn.message for turn in turns]
        texts = (as_text(message.get("content", "")) for message in messages)
        overridden = ["system"] if isinstance(record.get("system"), str) else []  # By a turn, as in LLaMA-Factory.
        check_side_fields(record, (*used, *overridden), texts, is_pair=len(used) > 1)
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers and not (messages and self._train_on == "all"):
            roles = ", ".join(dict.fromkeys(message["role"][:40] for message in messages)) or "none"
            raise BadRecord(
                f"it has no assistant turn, so no target (roles found: {roles}; map one with --role FROM=assistant)"
            )
        unlearned = {number for number, turn in enumerate(turns) if not turn.is_learned}
        if self._train_on == "last":
            unlearned.update(answers[:-1])
        conversation = Conversation(messages, _tools(record), _variables(record), frozenset(unlearned))
        if _nests_too_deeply([messages, conversation.tools, conversation.variables]):
            raise BadRecord(f"it nests too deeply (over {DEEPEST_CHAT} levels)")
        return conversation

    def _turns(self, record: Mapping[str, Any]) -> tuple[list[Turn], tuple[str, ...]]:
        """Read the turns, and name the fields that they are from."""
        path = next((name for name in self._turn_fields if record.get(name)), None)
        if self._pair_fields and (self._names_pair or (path is None and self._pair_fields.are_in(record))):
            pair = self._pair_fields.read(record, takes_turns=True)
            return [*_history(record), *self._exchange(pair.input, pair.target)], (*pair.paths, "history")
        is_preference = self._pair_fields and all(record.get(name) for name in PREFERENCE_FIELDS)
        path = path or next((name for name in self._turn_fields if name in record), self._turn_fields[0])
        entries = parsed(lookup(record, path, "--messages-field"))
        if not isinstance(entries, list):
            raise BadRecord(f"its field {path!r} is {describe(entries)}, not a list of turns")
        turns = read_turns(entries, self._roles)
        if is_preference and not (turns and turns[-1].message["role"] == "assistant"):  # The turns are its prompt.
            raise BadRecord(preference_reason([path] if turns else record))
        return turns, (path,)

    def _exchange(self, prompt: str | list[Any], completion: str | list[Any]) -> list[Turn]:
        """Join a prompt and its completion, which may repeat it. The prompt's answers are context."""
        asked, answered = _with_prompt_once(self._side(prompt, "user"), self._side(completion, "assistant"))
        if self._train_on != "all":
            asked = [Turn(turn.message, is_learned=False) for turn in asked]
        return [*asked, *answered]

    def _side(self, value: str | list[Any], role: str) -> list[Turn]:
        if isinstance(value, list):
            return read_turns(value, self._roles)
        return [Turn({"role": role, "content": value})]


def _with_prompt_once(prompt: list[Turn], completion: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Cut a completion that is a whole conversation after its copy of the prompt, which may lack the system turn."""
    if completion[0].message["role"] == "assistant":
        return prompt, completion
    said, question = (
        list(map(_role_and_text, completion)),
        [_role_and_text(turn) for turn in prompt if not _is_system(turn)],
    )
    start = said.index(question[0]) if question and question[0] in said else None
    if start is None or said[start : start + len(question)] != question:
        return prompt, completion
    system = [turn for turn in prompt if _is_system(turn) and _role_and_text(turn) not in said]
    return [*system, *completion[: start + len(question)]], completion[start + len(question) :]


def _role_and_text(turn: Turn) -> tuple[str, str]:
    return turn.message["role"], as_text(turn.message.get("content", "")).strip()


def _is_system(turn: Turn) -> bool:
    return turn.message["role"] in SYSTEM_ROLES


def _history(record: Mapping[str, Any]) -> list[Turn]:
    """Read Alpaca's earlier exchanges."""
    history = parsed(record.get("history")) or []
    if not isinstance(history, list) or not all(map(_is_two_texts, history)):
        raise BadRecord("its field 'history' is not a list of [question, answer] lists")
    roles = ("user", "assistant")
    return [Turn({"role": role, "content": text}) for pair in history for role, text in zip(roles, pair, strict=True)]


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _with_system(turns: list[Turn], fields: list[Any]) -> list[Turn]:
    """Put the first of a record's system fields first, unless a turn already has that place."""
    system = next((field for field in fields if field and isinstance(field, str)), None)
    if not system or not turns or _is_system(turns[0]):
        return turns
    return [Turn({"role": "system", "content": system}), *turns]


def _tools(record: Mapping[str, Any]) -> Tools:
    for name in _TOOL_FIELDS:
        tools = _nested_field(record, name)
        if isinstance(tools, list):
            return [parsed(tool) for tool in tools]
        if isinstance(tools, dict):
            return [tools]
        if tools:
            raise BadRecord(f"its field {name!r} is {describe(tools)}, not a list of tools or the JSON of one")
    return None


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    variables = _nested_field(record, _VARIABLES_FIELD) or {}
    if not isinstance(variables, dict):
        raise BadRecord(f"its field {_VARIABLES_FIELD!r} is {describe(variables)}, not an object")
    return variables


def _nested_field(record: Mapping[str, Any], name: str) -> Any:
    """Give a field that may be JSON text, or None where it holds nothing."""
    value = record.get(name)
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return None
    return parsed(value) or None


def _nests_too_deeply(value: list[Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(DEEPEST_CHAT):
        contents = (nest.values() if isinstance(nest, dict) else nest for nest in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list | tuple)]
        if not level:
            return False
    return True
