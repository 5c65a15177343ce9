"""Conversations in OpenAI's layout, templates of the usual kinds, and a pack of both."""

from itertools import groupby
from operator import itemgetter

from tests.support.commands import pack
from tests.support.files import put
from tokenmill import open_dataset

CITY = {"city": {"type": "string", "description": "Its name."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Look it up.",
            "parameters": {"type": "object", "properties": CITY, "required": ["city"]},
        },
    }
]
MARKERS = ("<|im_start|>", "<|im_end|>", "<|tool|>")
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
BARE = "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
# Writes all that a conversation can have.
FULL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<|tool|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|> {% endfor %}" + PROMPT
)


def system(content):
    return {"role": "system", "content": content}


def question(content):
    return {"role": "user", "content": content}


def answer(content, *calls, **others):
    return {"role": "assistant", "content": content, **others} | ({"tool_calls": list(calls)} if calls else {})


def call(city, call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def result(content, call_id="call00001"):
    return {"role": "tool", "name": "weather", "tool_call_id": call_id, "content": content}


def flags_for(folder, template):
    added = [word for marker in MARKERS for word in ("--add-token", marker)]
    return "--kind", "chat", *added, "--chat-template", put(folder / "template.jinja", template.encode())


def spelled(url):
    """Each document as text, with «» around what takes loss."""
    data, texts = open_dataset(url), []
    for number in range(len(data)):
        document = data.document(number)
        runs = groupby(zip(document.tokens.tolist(), document.targets.tolist(), strict=True), itemgetter(1))
        parts = [(data.decode([token for token, _ in run]), is_target) for is_target, run in runs]
        texts.append("".join(f"«{text}»" if is_target else text for text, is_target in parts))
    return texts


def packed(folder, records, *flags, template=FULL, name="a.jsonl"):
    assert pack(put(folder / name, records), folder / "out", *flags_for(folder, template), *flags).ok
    return spelled(folder / "out")
