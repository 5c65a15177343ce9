"""Published chat templates, against `transformers`. TRL's package has those of most families, also with tags."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
import tokenizers
import transformers
from transformers.utils import chat_template_utils

from formats.documents import Documents
from formats.tokenizer.chat import ChatError, ChatTemplate
from formats.tokenizer.chat.render import TEMPLATE_DATE
from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.curate.signatures import EXACT_SIZE, signatures_of
from pipelines.curate.text.reading import Reading, TextReader
from pipelines.encode.chat import ConversationReader
from pipelines.tools.browse import text as browsed
from schemas.stages import DatasetRecipe
from tests.support.chats import TOOLS, answer, call, question, result, system
from tests.support.curation import made_up
from tests.support.files import TOKENIZER, put

TEMPLATES = sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"{}]{1,40}>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>")
# Each text has a word that says whose it is: GIVEN or WRITTEN, and a number.
RECORDS = {
    "plain": {"messages": [question("GIVEN1 a"), answer("WRITTEN1 b.")]},
    "turns": {
        "messages": [
            system("GIVEN0"),
            question("GIVEN1"),
            answer("WRITTEN1\n"),
            question(" GIVEN2"),
            answer("WRITTEN2"),
        ]
    },
    "reasoning": {
        "messages": [question("GIVEN1"), answer("WRITTEN2", reasoning_content="WRITTEN1", thinking="WRITTEN1")]
    },
    "tool": {
        "messages": [question("GIVEN1"), answer("", call("WRITTEN1")), result("GIVEN2"), answer("WRITTEN2")],
        "tools": TOOLS,
    },
    "last call": {"messages": [question("GIVEN1"), answer("", call("WRITTEN1"))], "tools": TOOLS},
    "parallel": {
        "messages": [
            question("GIVEN1"),
            answer("WRITTEN0", call("WRITTEN1"), call("WRITTEN2", "call00002")),
            result("GIVEN2"),
            result("GIVEN3", "call00002"),
            answer("WRITTEN3"),
        ],
        "tools": TOOLS,
    },
}
WORD = re.compile(r"(?:GIVEN|WRITTEN)\d")
READER = ConversationReader(DatasetRecipe(command="pack", kind="chat", task_size=1, shard_size=1), "")


def both_tokenizers(template, folder):
    """The sample's tokenizer with the template's markers, as each library reads it."""
    source, library = template.read_text(), tokenizers.Tokenizer.from_file(str(TOKENIZER))
    library.add_special_tokens(sorted({"<s>", "</s>", *MARKER.findall(source)}))
    path = put(folder / "tokenizer.json", library.to_str().encode())
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    put(folder / "tokenizer_config.json", json.dumps(config).encode())
    return resolve_tokenizer(str(folder)), transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), **config)


def their_encoding(theirs, record, has_tags):
    """Their ids and mask, or None where they refuse the record."""
    try:
        return theirs.apply_chat_template(
            record["messages"], record.get("tools"), return_assistant_tokens_mask=has_tags
        )
    except jinja2.TemplateError:
        return None
    except TypeError as error:  # The template wants the arguments as JSON text.
        if "can only concatenate str" not in str(error):
            raise
        return None


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_ids_and_masks(path, tmp_path, record_property, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE))
    ours, theirs = both_tokenizers(path, tmp_path)
    template, has_tags = ChatTemplate(ours), bool(re.search(r"\{%-?\s*generation", path.read_text()))
    for name, record in RECORDS.items():
        expected = their_encoding(theirs, record, has_tags)
        try:
            ids, targets, dropped, _ = template.encode_conversation(READER.read(record))
        except ChatError:
            assert (expected, record.get("tools")) == (None, None), name
            record_property("chat", "refused by both")
            continue
        words, learned = set(WORD.findall(ours.decode(ids))), set(WORD.findall(ours.decode(ids[targets])))
        assert words == set(WORD.findall(json.dumps(record))) or dropped, name
        if not has_tags:
            assert learned == {word for word in words if word.startswith("WRITTEN")}, name
        if expected is None:
            record_property("chat", "rendered by Tokenmill alone")
        elif set(WORD.findall(theirs.decode(expected["input_ids"]))) < words:
            record_property("chat", "transformers loses text")
        else:
            record_property("chat", "equal, with the mask" if has_tags else "equal")
            assert ours.decode(ids) == theirs.decode(expected["input_ids"]), name
            assert ids.tolist() == expected["input_ids"], name
            assert not has_tags or targets.tolist() == list(map(bool, expected["assistant_masks"])), name


def chats_that_say(asked, answered, shared):
    """Chats of each shape, in which all that is not the user's or the assistant's is the `shared` text."""
    tools = [{"type": "function", "function": {"description": shared, **TOOLS[0]["function"]}} for _ in range(3)]
    tools[-1]["function"]["description"] = shared
    exchange, greeting = [question(asked), answer(answered)], [question("Hello."), answer("Hi.")]
    yield {"messages": [system(f"{shared}\n\n{shared[::-1]}"), *exchange]}
    yield {"messages": [system(shared), *greeting, *exchange]}
    yield {"messages": [system(shared), *exchange, *greeting]}
    yield {"messages": [*greeting, *exchange], "tools": tools}
    yield {"messages": [system(shared), *exchange], "tools": tools}
    yield {"messages": [exchange[0], answer("", call("weather")), result(shared), exchange[1]], "tools": tools}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_chats_are_alike_by_what_is_said(path, tmp_path, record_property):
    ours, _ = both_tokenizers(path, tmp_path)
    template, reader = ChatTemplate(ours), TextReader(ours)
    asked, answered, shared = f'"{made_up(1, 25)}"', f'"{made_up(2, 25)}"', made_up(3, 400)
    variants = [
        (asked, answered, shared),
        (f'"{made_up(4, 25)}"', answered, shared),
        (asked, f'"{made_up(5, 25)}"', shared),
        (asked.upper(), f"{answered} too", shared),
        (asked, answered, made_up(6, 400)),
    ]
    for shape, records in enumerate(zip(*(chats_that_say(*variant) for variant in variants), strict=True)):
        try:
            encoded = [template.encode_conversation(READER.read(record)) for record in records]
        except ChatError:
            continue
        joined = Documents.of([chat.ids for chat in encoded])
        documents = Documents(joined.tokens, joined.lengths, np.concatenate([chat.targets for chat in encoded]))
        first, *others = signatures_of(Reading(documents, reader), "near", "chat")[:, EXACT_SIZE:]
        *alike, is_alike_under_another_system = ((first == other).mean() >= 0.75 for other in others)
        assert alike == [False, False, True], shape
        assert is_alike_under_another_system or reader.turn_reader.joins_turns, shape
    record_property("chat", "joins turns" if reader.turn_reader.joins_turns else "parts turns")


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_viewer_puts_each_text_under_its_speaker(path, tmp_path):
    ours, _ = both_tokenizers(path, tmp_path)
    reader = browsed.TextReader(
        SimpleNamespace(tokenizer=ours, manifest=SimpleNamespace(kind="chat", tokenizer=ours.info))
    )
    for record in (RECORDS["turns"], RECORDS["tool"]):
        try:
            ids = ChatTemplate(ours).encode(record["messages"], record.get("tools"))[0].tolist()
        except ChatError:
            continue
        roles = {word: message["role"] for message in record["messages"] for word in WORD.findall(json.dumps(message))}
        for speaker, runs in reader.passage(reader.spelled(ids, len(ids))).turns:
            for word in WORD.findall("".join(run.text for run in runs)):
                # Some templates write the system prompt or a tool's result as a user's turn.
                assert speaker == roles[word] or (speaker, roles[word]) in (("user", "system"), ("user", "tool"))


def test_the_package_has_the_templates():
    assert len(TEMPLATES) > 200


@pytest.mark.parametrize(
    ("name", "kept", "dropped"), [("qwen3", ["WRITTEN2"], set()), ("deepseek_r1_distill", [], {"reasoning"})]
)
def test_only_the_loss_of_the_last_answers_reasoning_counts(tmp_path, name, kept, dropped):
    ours, _ = both_tokenizers(TEMPLATES[0].with_stem(name), tmp_path)
    turns = [turn for number in "12" for turn in (question("q"), answer(f"<think>\nWRITTEN{number}\n</think>\n\na"))]
    encoded = ChatTemplate(ours).encode_conversation(READER.read({"messages": turns}))
    assert (WORD.findall(ours.decode(encoded.ids)), encoded.dropped) == (kept, dropped)
