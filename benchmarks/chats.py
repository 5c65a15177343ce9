"""`tokenmill pack --kind chat`.

Tokenmill uses ChatML with generation tags, or SmolLM2's own template without them. The peer's masks need the tags.
"""

import json
import random
import shutil
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from benchmarks.measure import Bench, Command, Finding, hub_file, peer
from benchmarks.packing import files_of, pack

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHATS, _EXCHANGES_OF_A_LONG_CHAT, _LONG_CHATS = 100_000, 1500, 20
# `transformers` gives a mask only where a template has these tags.
_TAGGED_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

Exchange = list[dict[str, str]]


def chats(bench: Bench) -> Iterator[Finding]:
    folder = bench.scratch / "chats"
    own, tagged = _tokenizer(folder / "own", None), _tokenizer(folder / "tagged", _TAGGED_CHATML)
    rng = random.Random(0)
    many = write_chats(folder / "many.jsonl", bench, [rng.randint(2, 5) for _ in range(_CHATS)])
    long = write_chats(folder / "long.jsonl", bench, [_EXCHANGES_OF_A_LONG_CHAT] * _LONG_CHATS)
    short = write_chats(folder / "short.jsonl", bench, [3] * (_EXCHANGES_OF_A_LONG_CHAT * _LONG_CHATS // 3))

    def pack_chats(source: Path, tokenizer: Path) -> Command:
        return pack(bench, source, str(tokenizer), "--kind", "chat")

    commands = {
        "tagged": pack_chats(many, tagged),
        "own": pack_chats(many, own),
        "transformers": peer("datasets", "map_chats", tagged, many, bench.out),
        "long": pack_chats(long, own),
        "short": pack_chats(short, own),
    }
    found = {name: figures["seconds"] for name, figures in bench.compare(commands).items()}
    work, beside = f"pack {_CHATS:,} chats", "transformers, through `datasets.map`"
    yield Finding(work, beside, found["tagged"], found["transformers"], "s", 1 / 3)
    yield Finding(f"{work}, no generation tags", beside, found["own"], found["transformers"], "s")
    work = f"pack {_LONG_CHATS} chats of {_EXCHANGES_OF_A_LONG_CHAT:,} exchanges"
    yield Finding(work, "the same turns in short chats", found["long"], found["short"], "s", 1.5)
    shutil.rmtree(folder)


def _tokenizer(folder: Path, template: str | None) -> Path:
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_file(_MODEL, name), folder / name)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write_chats(path: Path, bench: Bench, exchange_counts: list[int]) -> Path:
    exchanges = _exchanges(bench)
    with open(path, "w", encoding="utf-8") as file:
        for count in exchange_counts:
            messages = [message for _ in range(count) for message in next(exchanges)]
            print(json.dumps({"messages": messages}, ensure_ascii=False), file=file)
    return path


def _exchanges(bench: Bench) -> Iterator[Exchange]:
    """Cut the prose into questions of 100 characters and answers of 400."""
    for path in cycle(files_of(bench.prose)):
        for line in path.read_bytes().splitlines():
            text = json.loads(line)["text"]
            for start in range(0, len(text), 500):
                question, answer = text[start : start + 100].strip(), text[start + 100 : start + 500].strip()
                if question and answer:
                    yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
