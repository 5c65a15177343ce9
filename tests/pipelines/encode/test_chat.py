"""Chats that nest deeply. Python runs out of frames at some depth, which must not decide what becomes of a record."""

import json

import pytest

from tests.support.commands import pack, tokenmill
from tests.support.files import CHATML_FLAGS, TOKENIZER, put

TURNS = '{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"'
PLACES = (
    '{"messages": [' + TURNS + '}], "tools": NEST}',
    '{"messages": [' + TURNS + ', "tool_calls": NEST}]}',
)
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.tool_calls | default(0) | tojson }}{{ m.content }}{% endfor %}"
)


def nested_chats(depths):
    lists = ["[" * depth + "]" * depth for depth in depths]
    objects = ["[" + '{"a": ' * (depth - 1) + "0" + "}" * (depth - 1) + "]" for depth in depths]
    return "".join(place.replace("NEST", nest) + "\n" for nest in [*lists, *objects] for place in PLACES).encode()


def chat_flags(tmp_path, template):
    return "--kind", "chat", *CHATML_FLAGS, "--chat-template", put(tmp_path / "own.jinja", template.encode())


def test_a_chat_is_kept_up_to_the_limit_and_rejected_at_every_depth_beyond(tmp_path):
    kept, too_deep = [2, 497], [501, *range(520, 1100, 20), 100_000]
    path, flags = put(tmp_path / "a.jsonl", nested_chats([*kept, *too_deep])), chat_flags(tmp_path, WITH_TOOLS)
    pack(path, tmp_path / "out", *flags).refused("a.jsonl, line 5", "nests too deeply (over 500 levels)")
    summary = pack(path, tmp_path / "out", *flags, "--on-error", "skip", "--max-rejected", 1).json
    assert (summary["records"]["kept"], summary["records"]["rejected"]) == (4 * len(kept), 4 * len(too_deep))
    rejects = (tmp_path / "out" / summary["rejects"]).read_text().splitlines()
    assert all("nests too deeply" in json.loads(line)["reason"] for line in rejects)
    report = tokenmill("check", path, "--tokenizer", TOKENIZER, *flags)
    assert "nests too deeply" in report.out + report.err


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% macro f(x) %}{{ f(x[0]) if x }}{% endmacro %}{{ f(tools) }}", "line 1: it nests too deeply for the chat"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "template nests too deeply"),
        ("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "template nests too deeply"),
    ],
    ids=["a macro that follows the record", "brackets", "loops"],
)
def test_a_template_that_runs_out_of_frames(tmp_path, template, words):
    path = put(tmp_path / "a.jsonl", nested_chats([490]))
    pack(path, tmp_path / "out", *chat_flags(tmp_path, template)).refused(words)
