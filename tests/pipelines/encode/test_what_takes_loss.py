"""Marks, labels, roles and further fields are honoured, or make a bad record whose remedy works."""

import io
import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from pipelines.encode.chat import ConversationReader
from pipelines.encode.choice import choose_recipe
from pipelines.read.records import BadRecord
from schemas.pack import PackConfig
from tests.support.chats import FULL, answer, flags_for, packed, question, spelled, system
from tests.support.commands import pack
from tests.support.files import put

ASKED, RIGHT, WRONG = "Столица Перу?", "Лима.", "Куско."
PLAIN = [("user", ASKED, False), ("assistant", RIGHT, True)]


def read(record, template="", **settings):
    """Each turn's role and text, and whether it takes loss."""
    config = PackConfig(inputs=("a",), output="b", tokenizer="c", kind="chat", **settings)
    chat = ConversationReader(choose_recipe(config), template).read(record)
    return [
        (turn["role"], turn["content"], turn["role"] == "assistant" and number not in chat.unlearned)
        for number, turn in enumerate(chat.messages)
    ]


def remedy_in(refusal, start):
    """The flags of a message from `start` on, as a shell would pass them."""
    return shlex.split(re.search(rf"{start}[^,)]*", refusal.err)[0])


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "trainable", "loss")),
        *((key, 0, 1) for key in ("weight", "loss_mask", "step_loss_mask", "train")),
        ("masked", True, False),
        ("masked", "TRUE", None),
        ("loss_weight", "0.0", 0.5),
        ("train", " False", "true"),
    ],
)
def test_a_turn_that_is_marked_takes_no_loss(key, off, on):
    turns = [question(ASKED), answer(WRONG, **{key: off}), question("?"), answer(RIGHT, **{key: on})]
    assert [text for _, text, learned in read({"messages": turns}) if learned] == [RIGHT]


@pytest.mark.parametrize("mark", [{"train": "maybe"}, {"weight": -1}, {"loss_mask": [0, 1]}, {"train_detail": [{}]}])
def test_a_mark_that_cannot_be_honoured_makes_a_bad_record(mark):
    with pytest.raises(BadRecord, match=f"turn 2 has .*{next(iter(mark))}.*--map"):
        read({"messages": [question(ASKED), answer(RIGHT, **mark)]})


def test_a_mark_reaches_the_stored_mask_from_parquet_too(tmp_path):
    turns = [question("q"), answer("a", masked=True), question("r"), answer("b")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": turns}]), file := io.BytesIO())
    assert re.findall("«(.*?)<", packed(tmp_path, file.getvalue(), name="a.parquet")[0]) == ["b"]


def test_a_role_is_known_to_us_to_the_template_or_to_the_user():
    def chat(role):
        return {"conversations": [{"from": "human", "value": ASKED}, {"from": role, "value": WRONG}, answer(RIGHT)]}

    assert read(chat("ChatGPT"))[1] == read(chat("KI"), roles=("KI=GPT",))[1] == ("assistant", WRONG, True)
    for known in ({"roles": ("notes=notes",)}, {"template": "{% if m['role'] in ['user', 'notes'] %}"}):
        assert read(chat("notes"), **known)[1] == ("notes", WRONG, False)
    for roles in ((), ("my bot=asistant",)):
        with pytest.raises(BadRecord, match="turn 2 has the unknown role .*--role 'my bot=assistant'"):
            read(chat("my bot"), roles=roles)


@pytest.mark.parametrize(
    ("kind", "name", "data"),
    [
        ("chat", "a.jsonl", [{"messages": [question("q"), answer(text)], "label": text == "a"} for text in "ab"]),
        ("chat", "a.jsonl", [{"instruction": "q", "output": text, "kto_tag": text == "a"} for text in "ab"]),
        ("pairs", "a.jsonl", [{"prompt": "q", "completion": text, "label": int(text == "a")} for text in "ab"]),
        ("pairs", "a.csv", b"prompt,completion,label\nq,a,TRUE\nq,b,FALSE\n"),
    ],
)
def test_an_answer_that_is_labelled_bad_is_refused_and_both_remedies_work(tmp_path, kind, name, data):
    source, flags = put(tmp_path / name, data), (*flags_for(tmp_path, FULL), "--kind", kind)
    refusal = pack(source, tmp_path / "out", *flags).refused(name, "should not give")
    for remedy, learned in (("--where", ["a"]), ("--ignore-field", ["a", "b"])):
        assert pack(source, tmp_path / remedy, *flags, *remedy_in(refusal, remedy)).ok
        assert [re.search("«(.)", text)[1] for text in spelled(tmp_path / remedy)] == learned


@pytest.mark.parametrize("others", [{"label": "geography"}, {"label": 3}, {"context": float("nan")}, {"history": "[]"}])
def test_other_values_of_those_fields_change_nothing(others):
    assert read({"messages": [question(ASKED), answer(RIGHT)], **others}) == PLAIN


@pytest.mark.parametrize("name", ["system", "system_prompt", "system_message"])
def test_a_system_field_is_the_first_turn(name):
    turns, expected = [question(ASKED), answer(RIGHT)], [("system", "Кратко.", False), *PLAIN]
    assert read({name: "Кратко.", "prompt": ASKED, "completion": RIGHT}) == expected
    assert read({name: "Кратко.", "messages": turns}) == expected
    assert read({name: "Кратко.", "messages": [system("Кратко."), *turns]}) == expected


def test_a_system_turn_overrides_the_field_system_and_no_other():
    turns = [system("Кратко."), question(ASKED), answer(RIGHT)]
    assert read({"system": "Подробно.", "messages": turns}) == [("system", "Кратко.", False), *PLAIN]
    with pytest.raises(BadRecord, match="would be left out.*--ignore-field system_prompt"):
        read({"system_prompt": "Подробно.", "messages": turns})


def test_a_context_joins_the_usual_fields_and_is_never_left_out_unasked():
    record = {"instruction": ASKED, "context": "Анды.", "response": RIGHT, "output": RIGHT}
    joined = [("user", f"{ASKED}\nАнды.", False), PLAIN[1]]
    assert read(record) == read(record, target_field="response") == joined
    assert read(record, input_field=("instruction", "context")) == joined
    assert read(record, ignore_field=("context",)) == PLAIN
    for left_out in (record, record | {"context": None, "input": "Анды."}):
        with pytest.raises(BadRecord, match="would be left out.*--input-field"):
            read(left_out, input_field="instruction")
    for left_out in (record | {"context": ["Анды."]}, record | {"messages": [question(ASKED), answer(RIGHT)]}):
        with pytest.raises(BadRecord, match="'context' would be left out.*--map"):
            read(left_out)


def test_a_pair_has_its_context_and_refuses_to_lose_its_system_prompt(tmp_path):
    record = {"prompt": "q", "context": "c", "completion": "a"}
    assert pack(put(tmp_path / "a.jsonl", [record]), tmp_path / "out", "--kind", "pairs").ok
    assert spelled(tmp_path / "out")[0].startswith("q\nc«a")
    source = put(tmp_path / "b.jsonl", [record | {"system_prompt": "s"}])
    pack(source, tmp_path / "other", "--kind", "pairs").refused("line 1", "'system_prompt' would be left out")


def test_named_fields_win_over_messages_and_must_exist(tmp_path):
    record = {"prompt": ASKED, "good": RIGHT, "messages": [question(ASKED), answer(WRONG)]}
    assert read(record, input_field="prompt", target_field="good") == read(record, target_field="good") == PLAIN
    source, flags = put(tmp_path / "a.jsonl", [record]), flags_for(tmp_path, FULL)
    pack(source, tmp_path / "out", *flags, "--target-field", "goood").refused("no field 'goood'", "--target-field")
    pack(source, tmp_path / "out", *flags, "--input-field", "promt").refused("no field 'promt'", "--input-field")
    pack(source, tmp_path / "out", *flags, "--target-field", "good", "--messages-field", "messages").refused(
        "Leave out"
    )
    pack(source, tmp_path / "out", "--target-field", "good").refused("--kind pairs")
    pack(source, tmp_path / "out", "--kind", "pairs", "--role", "a=user").refused("--kind chat")


SIDES = {"chosen": RIGHT, "rejected": WRONG}


@pytest.mark.parametrize("kind", ["text", "pairs", "chat"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED} | SIDES,
        {"question": ASKED} | {side: [question(ASKED), answer(text)] for side, text in SIDES.items()},
        {"prompt": [question(ASKED)]} | {side: [question(ASKED), answer(text)] for side, text in SIDES.items()},
        {"conversations": [question(ASKED)]} | {side: {"from": "gpt", "value": text} for side, text in SIDES.items()},
        {side: [question(ASKED), answer(text)] for side, text in SIDES.items()},
    ],
    ids=["texts", "whole chats", "turns and whole chats", "single turns", "no prompt"],
)
def test_a_file_of_preferences_says_how_to_pack_one_side_with_the_prompt_once(tmp_path, kind, record):
    source, flags = put(tmp_path / "a.jsonl", [record]), flags_for(tmp_path, FULL)
    is_chat_as_pair = kind == "pairs" and isinstance(record.get("prompt"), list)
    cause = "--kind chat" if is_chat_as_pair else "preference pair"
    refusal = pack(source, tmp_path / "out", *flags, "--kind", kind).refused(cause)
    if kind == "chat":
        assert pack(source, tmp_path / "out", *flags, *remedy_in(refusal, "--kind chat")).ok
        assert spelled(tmp_path / "out") == [
            f"<|im_start|>user:{ASKED}<|im_end|> <|im_start|>assistant:«{RIGHT}<|im_end|>» "
        ]


def test_the_answers_of_a_repeated_prompt_are_context():
    earlier = [system("s"), question("q"), answer(WRONG), question(ASKED)]
    for prompt, repeated in [(earlier, earlier), (earlier[1:], earlier), (earlier, earlier[1:]), (ASKED, earlier)]:
        turns = read({"prompt": prompt, "chosen": [*repeated, answer(RIGHT)]}, target_field="chosen")
        assert [text for _, text, _ in turns] == ["s", "q", WRONG, ASKED, RIGHT]
        assert [text for _, text, learned in turns if learned] == [RIGHT]


@pytest.mark.parametrize("name", ["System Prompt", "system-prompt", "systemPrompt"])
def test_a_tables_system_prompt_is_found_however_its_header_spells_it(tmp_path, name):
    (text,) = packed(tmp_path, f"{name};Prompt;Completion\nКратко.;q;a\n".encode(), name="a.csv")
    assert text.startswith("<|im_start|>system:Кратко.")
