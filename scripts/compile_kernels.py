"""Fill numba's cache by running small jobs with each curator, so that no worker of an image has to compile.

numba compiles a kernel for each type of argument that it meets, so the jobs cover texts and tokens, both widths of a
token, and each kind of record. The pack image runs this with the settings of numba that its workers have.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenmill
from pipelines.job.curating import deduplicate

SAMPLE = Path(__file__).parent.parent / "examples/sample"
Settings = dict[str, Any]

_CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
_GERMAN = "Die Fähre verlässt den Hafen um sieben Uhr, und die meisten Fahrgäste sind auf dem Weg zur Arbeit.\n"
_JAPANESE = "連絡船は七時に港を出ます。乗客のほとんどは町の会社へ向かう人たちです。\n"
_FILTER_CONFIG = {
    "dup_line_frac": 0.3,
    "dup_n_grams": [[5, 0.15]],
    "language_score": 0.8,
    "line_punct_thr": 0.1,
    "max_avg_word_length": 15,
    "max_non_alpha_words_ratio": 0.7,
    "min_avg_word_length": 1,
    "new_line_ratio": 0.3,
    "stopwords": ["die", "und", "の", "は"],
    "top_n_grams": [[2, 0.2]],
}


def write_inputs(folder: Path) -> None:
    """Write the files that the jobs read."""
    stories = [json.loads(line)["text"] for line in (SAMPLE / "stories.jsonl").read_text().splitlines()[:60]]
    texts = [*stories, stories[-1], f"{stories[-2]} Write to ann@example.org.", _GERMAN * 8, _JAPANESE * 8]
    records = [{"text": text, "url": f"https://site{number}.example/"} for number, text in enumerate(texts)]
    # Each differs by a word from the one before, so deciding which stay takes several rounds.
    drifting = [{"text": " ".join(f"w{word}" for word in range(first, first + 100))} for first in range(200)]
    chats = (SAMPLE / "chats.jsonl").read_text().splitlines()
    files = {
        "texts.jsonl": "\n".join(map(json.dumps, records)),
        "drifting.jsonl": "\n".join(map(json.dumps, drifting)),
        "benchmark.jsonl": "\n".join([json.dumps({"question": stories[0]}), chats[0]]),
        "joined.jsonl": json.dumps({"file": "texts.jsonl", "line": 1, "grade": 3}),
        "domains.txt": "site1.example",
        "deu_Latn.yml": json.dumps(_FILTER_CONFIG),
        "jpn_Jpan.yml": json.dumps(_FILTER_CONFIG),
    }
    tokenizer = json.loads((SAMPLE / "tokenizer.json").read_text())
    files["2-bytes.json"] = json.dumps(tokenizer)
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), 2**16 + 1)}
    files["4-bytes.json"] = json.dumps(tokenizer)
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")


def jobs(folder: Path, tokenizer: Path) -> Iterator[tuple[str, Settings]]:
    """Give each job's command and settings. A filter has a job of its own, or an earlier one would leave it nothing."""
    across: list[Settings] = [
        {"dedup": "exact"},
        {"dedup": "near"},
        {"decontaminate": [folder / "benchmark.jsonl"]},
        {"sample": 0.9, "min_tokens": 2},
    ]
    on_texts: list[Settings] = [
        {"language": ["en"], "block_domains": [folder / "domains.txt"], "where": ["url != none"]},
        {"max_line_repeats": 1},
        {"max_line_repeats": 1, "filter": ["gopher"], "dedup": "near"},
        *({"filter": [name]} for name in ("gopher", "repetition", "fineweb", "code")),
        {"filter": ["gopher", "repetition", "fineweb"], "filter_config": [folder / "*.yml"]},
    ]
    measures = {"measure": ["gopher", "repetition", "fineweb", "language"]}
    kinds: dict[str, Settings] = {
        "text": {"inputs": [folder / "texts.jsonl"], "keep_field": ["url"]},
        "chat": {"inputs": [SAMPLE / "chats.jsonl"], "chat_template": "chatml", "add_token": _CHATML_TOKENS},
        "pairs": {"inputs": [SAMPLE / "pairs.jsonl"]},
    }
    for kind, source in kinds.items():
        packing, plain = {"tokenizer": tokenizer, "kind": kind, **source}, folder / f"{tokenizer.stem}-{kind}"
        yield "pack", packing | {"output": plain}
        for settings in across + (on_texts if kind == "text" else []):
            yield "pack", packing | settings
            yield "curate", {"url": plain, **settings}
        if kind == "text":
            yield "pack", packing | {"filter": ["c4"]}
            yield "pack", packing | measures | {"mask": ["email", "ip", "phone", "secret"]}
            yield "pack", {"inputs": [SAMPLE / "crawl.warc.gz"], "tokenizer": tokenizer, "dedup": "near"}
            yield (
                "pack",
                {"inputs": [SAMPLE / "stories.jsonl"], "tokenizer": tokenizer, "dedup": "near", "against": [plain]},
            )
            yield "curate", {"url": plain, "select": ["tokens > 2"]}
            yield "annotate", {"url": plain, "join": [folder / "joined.jsonl"]}
            scorer = plain.with_suffix(".scorer")
            yield "train_scorer", {"url": plain, "column": "tokens", "output": scorer}
            yield "annotate", {"url": plain, "score": [f"quality={scorer}"]}
            yield "curate", {"url": plain, "top": ["quality=0.5"]}
        yield "annotate", {"url": plain, **measures}


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_inputs(folder)
        for tokenizer in (folder / "2-bytes.json", folder / "4-bytes.json"):
            for command, settings in jobs(folder, tokenizer):
                output = {} if command == "annotate" else {"output": tempfile.mkdtemp(dir=folder)}
                workers = {} if command == "train_scorer" else {"workers": 1}
                getattr(tokenmill, command)(**workers | output | settings)
        # Some kernels run only where there are several blocks. So small a job runs in this process, and sees this.
        deduplicate.BLOCK_DOCUMENTS = 20
        for kind in ("exact", "near"):
            tokenmill.pack(folder / "drifting.jsonl", output=folder / kind, tokenizer=tokenizer, dedup=kind, workers=1)


if __name__ == "__main__":
    main()
