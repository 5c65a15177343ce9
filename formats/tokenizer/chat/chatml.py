"""The two built-in ChatML templates. They write the same for a conversation of plain turns."""

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML_FLAGS = " ".join(f"--add-token '{marker}'" for marker in CHATML_MARKERS)

_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

# For a tokenizer that has the markers and no template. It is part of the id of each dataset packed with one.
PLAIN_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' + turn['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}" + _PROMPT
)

# `--chat-template chatml`. Calls have the form that Hermes introduced, for which inference servers have a parser.
CHATML = (
    "{% set tools_join_system = tools and messages[0]['role'] == 'system' %}"
    "{% macro tool_list() %}"
    "{{ 'You can call these tools:\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools>' }}"
    "{% endmacro %}"
    "{% if tools and not tools_join_system %}{{ '<|im_start|>system\\n' + tool_list() + '<|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' }}"
    "{% if turn['reasoning_content'] %}{{ '<think>\\n' + turn['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ '' + (turn['content'] or '') }}"
    "{% if loop.first and tools_join_system %}{{ '\\n\\n' + tool_list() }}{% endif %}"
    "{% for call in turn['tool_calls'] or [] %}"
    "{% set function = call['function'] or call %}"
    "{% if turn['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n' }}{{ {'name': function['name'], 'arguments': function['arguments']} | tojson }}"
    "{{ '\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}" + _PROMPT
)
