"""`tokenmill pack` with today's tokenizers, and on text in many scripts.

"Qwen's shape" is GPT-2's vocabulary under Qwen2's normalizer and pattern. "Llama 3's vocabulary" is SmolLM3's
tokenizer, which has Llama 3's ids, its pattern and `ignore_merges`.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import GPT2, Bench, Command, Finding, hub_file, peer, probe, run
from benchmarks.packing import files_of, pack

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Emoji up to Unicode 15, letters that are newer than Unicode 3.2, and text that is not in NFC.
_NEWER_TEXT = (
    " \U0001f970\U0001fae0\U0001fa77 \U0001f44d\U0001f3fd \u20b9100 \u0d05\u0d35\u0d7b \u07d2\u07de\u07cf"
    " \u2d5c\u2d30\u2d4e Vie\u0323\u0302t \u095b"
)
_COPIES = 16  # Of the prose that is not ASCII, so that a pack's start is no larger a share than on the code.


def _qwen_shaped(bench: Bench) -> str:
    """GPT-2's vocabulary under Qwen's normalizer and pattern."""
    spec = json.loads(Path(hub_file(GPT2)).read_text())
    split = {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False}
    steps = [split, spec["pre_tokenizer"] | {"use_regex": False}]
    spec |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    (path := bench.scratch / "qwen-shaped.json").write_text(json.dumps(spec))
    return str(path)


def _beside_gigatoken(bench: Bench, work: str, folder: Path, tokenizer: str, eos: str, bound: float | None) -> Finding:
    commands: dict[str, Command] = {
        "ours": pack(bench, folder, tokenizer, "--eos", eos),
        "gigatoken": peer("gigatoken", "pack_gigatoken", tokenizer, folder, bench.out),
    }
    found = bench.compare(commands)
    return Finding(work, "gigatoken", found["ours"]["seconds"], found["gigatoken"]["seconds"], "s", bound)


def shapes(bench: Bench) -> Iterator[Finding]:
    tokenizers = {
        "Qwen's shape": (_qwen_shaped(bench), "<|endoftext|>"),
        "Llama 3's vocabulary": (hub_file("HuggingFaceTB/SmolLM3-3B"), "<|end_of_text|>"),
    }
    for name, (tokenizer, eos) in tokenizers.items():
        yield _beside_gigatoken(bench, f"pack code, {name}", bench.code, tokenizer, eos, 1.0)
        yield _beside_gigatoken(bench, f"pack prose, {name}", bench.prose, tokenizer, eos, None)


def scripts(bench: Bench) -> Iterator[Finding]:
    lines = (line for path in files_of(bench.prose) for line in path.read_bytes().splitlines())
    texts = [text for line in lines if not (text := json.loads(line)["text"]).isascii()]
    records = "".join(json.dumps({"text": text + _NEWER_TEXT}, ensure_ascii=False) + "\n" for text in texts).encode()
    (folder := bench.scratch / "scripts").mkdir()
    for copy in range(_COPIES):
        (folder / f"{copy}.jsonl").write_bytes(records)
    tokenizer, work = _qwen_shaped(bench), "pack many scripts with emoji, Qwen's shape"
    yield _beside_gigatoken(bench, work, folder, tokenizer, "<|endoftext|>", None)
    left = run(probe("left_to_reference", tokenizer, folder / "0.jsonl"))["texts"]
    yield Finding("its texts that gigatoken encodes", "all its texts", len(texts) - left, len(texts), "texts")
    for path in files_of(folder):
        path.unlink()
