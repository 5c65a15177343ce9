"""From a record in any usual layout to its tokens and its loss."""

import io
import json
import random
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from formats.tokenizer.chat import PLAIN_CHATML
from pipelines.encode.chat import ChatEncoder
from tests.support.chats import (
    BARE,
    FULL,
    PROMPT,
    TOOLS,
    answer,
    call,
    encoded,
    flags_for,
    packed,
    question,
    result,
    spelled,
    system,
)
from tests.support.commands import pack, tokenmill
from tests.support.files import SENTENCEPIECE, TOKENIZER, documents_of, put, stories
from tests.support.runs import train
from tokenmill import open_dataset

TOOL_CHAT = {"messages": [question("q"), answer("", call("Oslo")), result("rain"), answer("a")], "tools": TOOLS}
TOOL_TEXT = (
    json.dumps(TOOLS)
    + '<|im_start|>user:q<|im_end|> <|im_start|>assistant:«<|tool|>weather{"city": "Oslo"}<|im_end|>» '
    "<|im_start|>tool:rain<|im_end|> <|im_start|>assistant:«a<|im_end|>» "
)
TWO_ANSWERS = [question("q"), answer("a"), question("r"), answer("b")]


def with_arguments(arguments):
    calling = answer(None, {"type": "function", "function": {"name": "weather", "arguments": arguments}})
    return TOOL_CHAT | {"messages": [question("q"), calling, result("rain"), answer("a")]}


def test_each_layout_of_a_tool_conversation_gives_the_same(tmp_path):
    flat = {"name": "weather", "arguments": {"city": "Oslo"}}
    share_gpt = [("human", "q"), ("function_call", json.dumps(flat)), ("observation", "rain"), ("gpt", "a")]
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TOOL_CHAT["messages"]]
    records = [
        TOOL_CHAT,
        {"messages": json.dumps(TOOL_CHAT["messages"]), "tools": json.dumps(TOOLS)},
        {"messages": in_parts, "functions": TOOLS},
        with_arguments('{"city":"Oslo"}'),
        with_arguments(json.dumps('{"city": "Oslo"}')),
        TOOL_CHAT | {"messages": [question("q"), answer(None, flat), result("rain"), answer("a")]},
        {"conversations": [{"from": role, "value": text} for role, text in share_gpt], "tools": json.dumps(TOOLS)},
    ]
    assert packed(tmp_path, records) == [TOOL_TEXT] * len(records)


def test_a_part_with_text_needs_no_type_and_an_image_is_refused(tmp_path):
    parts = [{"text": "a", "type": None}, {"text": "b", "language": "en"}]
    (text,) = encoded([{"messages": [question("q"), answer(parts)]}], template=BARE)
    assert text.endswith("assistant:«ab<|im_end|>»")
    source = put(tmp_path / "b.jsonl", [{"messages": [question([{"type": "image", "text": ""}]), answer("a")]}])
    pack(source, tmp_path / "image", *flags_for(tmp_path, BARE)).refused("line 1", "a part of type 'image'")


def test_parquet_gives_what_the_same_records_give_as_jsonl(tmp_path):
    records, file = [TOOL_CHAT, with_arguments({"days": 2}), {"messages": TWO_ANSWERS, "tools": None}], io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    assert packed(tmp_path / "parquet", file.getvalue(), name="a.parquet") == encoded(records)


def test_a_template_that_wants_arguments_as_text_gets_them_encoded_once():
    template = FULL.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}")
    assert encoded([TOOL_CHAT, with_arguments('{"city": "Oslo"}')], template=template) == [TOOL_TEXT] * 2


def test_alpaca_and_prompts_with_completions_are_chats(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Add.\n1 2", "input": "", "output": "3"},
        {"prompt": "Add.\n1 2", "completion": "3"},
        {"prompt": [question("Add.\n1 2")], "completion": [answer("3")]},
    ]
    assert packed(tmp_path, records, template=BARE) == [
        "<|im_start|>user:Add.\n1 2<|im_end|><|im_start|>assistant:«3<|im_end|>»"
    ] * len(records)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (FULL, "assistant:«(why)a<|im_end|>» "),
        (FULL.replace(PROMPT, PROMPT.replace("assistant:", "assistant:(")), "assistant:(«why)a<|im_end|>» "),
        (
            FULL.replace("{{ m.content }}", "{% generation %}{{ m.content if loop.last }}{% endgeneration %}"),
            "assistant:(why)«a»<|im_end|> ",
        ),
    ],
    ids=["reasoning", "not what the prompt supplies", "tags decide"],
)
def test_where_loss_starts_and_ends(template, expected):
    (text,) = encoded([{"messages": [question("q"), answer("a", thinking="why")]}], template, dropped=["text"])
    assert text.endswith(expected)
    assert text.count("«") == 1


@pytest.mark.parametrize(
    ("train_on", "weight", "learned"),
    [
        (None, 1, "user:q| <>assistant:«a|» <>user:r| <>assistant:«b|» "),
        (None, 0, "user:q| <>assistant:a| <>user:r| <>assistant:«b|» "),
        ("last", 1, "user:q| <>assistant:a| <>user:r| <>assistant:«b|» "),
        ("all", 1, "user:q| <>assistant:a| <>user:r| <>assistant:b| »"),
    ],
)
def test_weights_and_train_on(tmp_path, train_on, weight, learned):
    messages = [question("q"), answer("a", weight=weight), *TWO_ANSWERS[2:]]
    records = [{"messages": messages}]
    (text,) = packed(tmp_path, records, "--train-on", train_on) if train_on else encoded(records)
    assert text.replace("<|im_end|>", "|").replace("<|im_start|>", "<>").partition("<>")[2] == learned


@pytest.mark.parametrize("seed", range(3))
def test_any_conversation_has_loss_on_its_answers_alone(seed):
    rng, records, expected = random.Random(seed), [], []
    words = ["otter", "assistant:", "user:", "7", "\n", " ", "<think>", "{{ x }}", "the same"]
    for _ in range(40):
        texts = ["a" + "".join(rng.choices(words, k=rng.randrange(4))) for _ in range(2 * rng.randint(1, 4))]
        exchanges = list(zip(texts[::2], texts[1::2], strict=True))
        records.append({"messages": [turn for q, a in exchanges for turn in (question(q), answer(a))]})
        expected.append(
            "".join(f"<|im_start|>user:{q}<|im_end|><|im_start|>assistant:«{a}<|im_end|>»" for q, a in exchanges)
        )
    assert encoded(records, BARE) == expected


def test_a_records_variables_win_over_the_flag(tmp_path):
    records = [{"messages": TWO_ANSWERS}, {"messages": TWO_ANSWERS, "chat_template_kwargs": {"mood": "own"}}]
    texts = packed(tmp_path, records, "--template-var", 'mood="flag"', template="{{ mood }}" + BARE)
    assert [text.partition("<")[0] for text in texts] == ["flag", "own"]
    pack(tmp_path / "a.jsonl", tmp_path / "out", "--kind", "chat", "--template-var", "mood=flag").refused("NAME=JSON")


def test_the_template_named_tool_use_serves_the_records_with_tools(tmp_path):
    templates = [{"name": "default", "template": BARE}, {"name": "tool_use", "template": FULL}]
    put(tmp_path / "model/tokenizer_config.json", json.dumps({"chat_template": templates}).encode())
    shutil.copy(TOKENIZER, tmp_path / "model")
    source = put(tmp_path / "a.jsonl", [TOOL_CHAT, {"messages": TWO_ANSWERS}])
    assert pack(source, tmp_path / "out", *flags_for(tmp_path, "")[:-2], tokenizer=tmp_path / "model").ok
    with_tools, without = spelled(tmp_path / "out")
    assert with_tools == TOOL_TEXT
    assert " " not in without


def test_what_a_template_drops_stops_the_job_or_is_counted_and_placed(tmp_path):
    thinking = {"messages": [system("s"), question("q"), answer("a", reasoning_content="why")]}
    source = put(tmp_path / "a.jsonl", [{"messages": TWO_ANSWERS}, thinking, TOOL_CHAT, TOOL_CHAT])
    flags = (*flags_for(tmp_path, BARE), "--task-size", 300)
    for _ in range(2):  # A rerun reuses the tasks, and warns all the same.
        outcome = pack(source, tmp_path / "out", *flags, "--on-dropped-content", "warn")
        found = {kind: (finding["records"], finding["line"]) for kind, finding in outcome.json["findings"].items()}
        assert found == {"system": (1, 2), "reasoning": (1, 2), "tools": (2, 3), "calls": (2, 3)}
        assert "leaves out tool calls in 2 records (the first: a.jsonl, line 3)" in outcome.err
    pack(source, tmp_path / "out", *flags).refused("a.jsonl, line ", "leaves out", "--chat-template chatml")
    tokenmill("check", source, "--tokenizer", TOKENIZER, *flags[:-2]).refused("leaves out")
    assert not pack(source, tmp_path / "full", *flags, "--chat-template", "chatml").json["findings"]


def test_chatml_writes_tools_calls_and_reasoning(tmp_path):
    calling = answer("Let me see.", call("Oslo"), call("京都"), reasoning_content="why")
    with_system = {"messages": [system("s"), question("q"), calling, result("rain"), answer("a")], "tools": TOOLS}
    records = [TOOL_CHAT, with_system, {"messages": TWO_ANSWERS}]
    tools = f"You can call these tools:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools><|im_end|>\n"
    asked = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    oslo = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    end = "<|im_end|>»\n<|im_start|>tool\nrain<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"
    first, second, plain = packed(tmp_path, records, "--chat-template", "chatml")
    assert first == f"<|im_start|>system\n{tools}{asked}«{oslo}{end}"
    calls = f"{oslo}\n{oslo.replace('Oslo', '京都')}"
    assert second == f"<|im_start|>system\ns\n\n{tools}{asked}«<think>\nwhy\n</think>\n\nLet me see.\n{calls}{end}"
    assert [plain] == encoded(records[2:], PLAIN_CHATML)


def test_a_dataset_of_the_earlier_chatml_can_be_packed_again(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(ChatEncoder, "version", 2)
        older.setattr("formats.tokenizer.resolve.CHATML", PLAIN_CHATML)
        before = packed(tmp_path, [{"messages": TWO_ANSWERS}], "--chat-template", "chatml")
    assert packed(tmp_path, [{"messages": TWO_ANSWERS}], "--chat-template", "chatml") == before


@pytest.mark.parametrize("inline", [False, True])
def test_a_templates_own_removal_of_earlier_reasoning_is_no_loss(tmp_path, inline):
    def thinking(text):
        return answer(f"<think>why</think>{text}") if inline else answer(text, reasoning_content="why")

    template = FULL.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    template = template.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    records = [{"messages": [question("q"), thinking("a"), question("r"), thinking("b")]}]
    outcome = pack(put(tmp_path / "a.jsonl", records), tmp_path / "out", *flags_for(tmp_path, template))
    assert (outcome.json["findings"], spelled(tmp_path / "out")[0].count("why")) == ({}, 1)

    never = BARE.replace("m.content", "m.content.split('</think>')[-1]")
    source = put(tmp_path / "b.jsonl", [{"messages": [question("q"), thinking("a"), *TWO_ANSWERS[2:]]}])
    pack(source, tmp_path / "never", *flags_for(tmp_path, never)).refused("leaves out reasoning")


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("text", {"text": "a<|tool|>"}),
        ("pairs", {"inputs": "a<|tool|>", "targets": "b"}),
        ("chat", {"messages": [question("q"), answer("a<|tool|>")]}),
    ],
)
def test_a_spelled_token_stays_text_with_a_warning_unless_the_flag_reads_it(tmp_path, kind, record):
    source, flags = put(tmp_path / "a.jsonl", [record]), (*flags_for(tmp_path, BARE), "--kind", kind)
    assert "--parse-special-tokens" in pack(source, tmp_path / "text", *flags).ok.err
    assert "spells" not in pack(source, tmp_path / "token", *flags, "--parse-special-tokens").ok.err
    marker = open_dataset(tmp_path / "token").vocab_size - 1
    assert [documents_of(tmp_path / name)[0].count(marker) for name in ("text", "token")] == [0, 1]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_a_pairs_halves_join_as_the_whole_text_does(tmp_path, tokenizer):
    records = [
        {"inputs": "The shy ot", "targets": "ter lived"},
        {"prompt": "The shy", "completion": " otter lived"},
        {"instruction": "The shy otter", "input": None, "output": " lived"},
    ]
    assert pack(put(tmp_path / "a.jsonl", records), tmp_path / "out", "--kind", "pairs", tokenizer=tokenizer).ok
    data = open_dataset(tmp_path / "out")
    assert [data.decode(ids[:-1]).removeprefix("<s>").strip() for ids in data] == ["The shy otter lived"] * 3
    last = data.document(2)
    assert data.decode(last.tokens[last.targets][:-1]).strip() == "lived"


def test_a_rerun_redoes_an_older_encoding_says_why_and_keeps_the_old_version(tmp_path, monkeypatch):
    source, flags = put(tmp_path / "a.jsonl", [TOOL_CHAT]), flags_for(tmp_path, FULL)
    with monkeypatch.context() as older:
        older.setattr(ChatEncoder, "version", 1)
        older.setattr("pipelines.encode.chat._TOOL_FIELDS", ())
        old = pack(source, tmp_path / "out", *flags).json["id"]
    rerun = pack(source, tmp_path / "out", *flags)
    assert rerun.json["tasks"] == {"run": 1, "reused": 0}
    assert "version 1 of the chat encoding" in rerun.err
    assert spelled(tmp_path / "out") == [TOOL_TEXT] != spelled(f"{tmp_path / 'out'}#{old}")
    again = pack(source, tmp_path / "out", *flags)
    assert (again.json["tasks"]["run"], "encoding" in again.err) == (0, False)


def test_check_shows_the_mask_and_projects_the_tokens(tmp_path):
    rng, texts = random.Random(0), stories(200)
    chats = [{"messages": [question("q"), answer(rng.choice(texts)[: rng.randint(1, 60)])] * 2} for _ in range(6000)]
    source, flags = put(tmp_path / "a.jsonl", [TOOL_CHAT, *chats]), flags_for(tmp_path, FULL)
    report = tokenmill("check", source, "--tokenizer", TOKENIZER, "--json", *flags).json
    assert "[target|a<|im_end|>]" in report["example"]["document"]
    assert report["projected"]["tokens"] == pytest.approx(
        pack(source, tmp_path / "out", *flags).json["tokens"], rel=0.05
    )


def test_a_file_of_chats_is_cut_for_several_cores(tmp_path):
    chats = [{"messages": TWO_ANSWERS, "padding": "a" * 1_000_000}] * 9
    assert (
        pack(put(tmp_path / "a.jsonl", chats), tmp_path / "out", *flags_for(tmp_path, BARE)).json["tasks"]["run"] == 3
    )
    assert open_dataset(tmp_path / "out").origin(8) == ("a.jsonl", 9)


def test_train_warns_when_a_mixture_has_two_templates(tmp_path):
    for name, template in (("one", BARE), ("same", BARE), ("other", FULL)):
        packed(tmp_path / name, [{"messages": TWO_ANSWERS[:2]}] * 30, template=template)
    for name, warns in (("same", False), ("other", True)):
        outcome = train([tmp_path / "one/out", tmp_path / name / "out"], tmp_path / name / "run", "--steps", 1).ok
        assert ("different chat templates" in outcome.err) == warns
