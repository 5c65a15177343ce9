"""Conversations in OpenAI's layout, templates of the usual kinds, and a pack of both."""

from functools import cache
from itertools import groupby, pairwise
from operator import itemgetter

from formats.tokenizer.resolve import resolve_tokenizer
from pipelines.encode.choice import choose_recipe, make_encoder
from pipelines.read.records import RecordBatch
from schemas.pack import PackConfig
from tests.support.commands import pack
from tests.support.files import TOKENIZER, put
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


def _with_loss_marked(decode, tokens, targets):
    runs = groupby(zip(tokens.tolist(), targets.tolist(), strict=True), itemgetter(1))
    parts = [(decode([token for token, _ in run]), is_target) for is_target, run in runs]
    return "".join(f"«{text}»" if is_target else text for text, is_target in parts)


def spelled(url):
    """Each document as text, with «» around what takes loss."""
    data = open_dataset(url)
    documents = map(data.document, range(len(data)))
    return [_with_loss_marked(data.decode, document.tokens, document.targets) for document in documents]


@cache
def _tokenizer():
    return resolve_tokenizer(str(TOKENIZER), add_tokens=MARKERS, needs_eos=False)


def encoded(records, template=FULL, dropped=()):
    """What `packed` gives, from the encoder alone. `dropped` is what the template may leave out."""
    tokenizer = _tokenizer().changed(files={"chat_template.jinja": template.encode()})
    config = PackConfig(inputs=("a",), output="b", tokenizer="c", kind="chat")
    encoder = make_encoder(choose_recipe(config), tokenizer)
    batch = RecordBatch(values=list(map(encoder.parse, records)), lines=list(range(len(records))))
    documents = encoder.encode(batch)
    assert (batch.rejects, [notice for notice in batch.notices if notice.kind not in dropped]) == ([], [])
    bounds = (slice(*pair) for pair in pairwise(documents.offsets))
    return [_with_loss_marked(tokenizer.decode, documents.tokens[at], documents.targets[at]) for at in bounds]


def packed(folder, records, *flags, template=FULL, name="a.jsonl"):
    assert pack(put(folder / name, records), folder / "out", *flags_for(folder, template), *flags).ok
    return spelled(folder / "out")
