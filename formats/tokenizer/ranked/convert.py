"""From ranks, a pattern and special tokens to the tokenizer.json that encodes as tiktoken does."""

import re
from collections.abc import Mapping
from itertools import count, pairwise
from typing import Any

import msgspec

from formats.tokenizer.engines import special_entry

Ranks = Mapping[bytes, int]

# tiktoken's spelling of the pattern that `tokenizers` has built in.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

_NO_MERGE = float("inf")
_PATTERN_PART = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[(?:\\.|[^\]])*\]|\{[\d,]+\}\+|.", re.DOTALL)


def _byte_letters() -> str:
    """Give the letter that spells each byte: itself where that is visible, and else the next one from U+0100."""
    spare = count(256)
    return "".join(chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256))


BYTE_LETTERS = _byte_letters()


def tokenizer_json(ranks: Ranks, pattern: str, specials: Mapping[str, int]) -> bytes:
    tokens = sorted(ranks, key=ranks.__getitem__)
    names = {token_id: name for name, token_id in reversed(list(specials.items()))}  # An id keeps its first name.
    vocabulary = {_spelled(token): ranks[token] for token in tokens} | {name: at for at, name in sorted(names.items())}
    halves = (_last_parts(token, ranks) for token in tokens if len(token) > 1)
    spec = {
        "version": "1.0",
        "added_tokens": [special_entry(name, token_id) for token_id, name in sorted(names.items())],
        "normalizer": None,
        "pre_tokenizer": _pre_tokenizer(pattern),
        "post_processor": None,
        "decoder": _byte_level(splits=True),
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # tiktoken too looks a whole word up first.
            "vocab": vocabulary,
            "merges": [list(map(_spelled, parts)) for parts in halves if len(parts) == 2],
        },
    }
    return msgspec.json.encode(spec)


def _spelled(token: bytes) -> str:
    return token.decode("latin-1").translate(BYTE_LETTERS)


def _last_parts(token: bytes, ranks: Ranks) -> list[bytes]:
    """Merge a token's bytes by rank, up to the last step. In any text, it can arise from those two parts only."""
    parts = [token[at : at + 1] for at in range(len(token))]
    while len(parts) > 2:
        merged = [ranks.get(left + right, _NO_MERGE) for left, right in pairwise(parts)]
        if (best := min(merged)) == _NO_MERGE:
            break
        at = merged.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def _pre_tokenizer(pattern: str) -> dict[str, Any]:
    if pattern == GPT2_PATTERN:
        return _byte_level(splits=True)
    split = {"type": "Split", "pattern": {"Regex": for_oniguruma(pattern)}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _byte_level(splits=False)]}


def _byte_level(splits: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": splits}


def for_oniguruma(pattern: str) -> str:
    """Respell what Oniguruma reads otherwise: there, anchors match at each line, and `{1,3}+` repeats `{1,3}`."""

    def respelled(match: re.Match[str]) -> str:
        part = match[0]
        return part.removesuffix("+") if part.startswith("{") else {"$": r"\z", "^": r"\A"}.get(part, part)

    return _PATTERN_PART.sub(respelled, pattern)
