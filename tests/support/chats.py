"""Conversations in OpenAI's layout, and templates of the usual kinds."""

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
