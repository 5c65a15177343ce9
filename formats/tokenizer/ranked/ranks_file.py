"""Read a tiktoken ranks file, which holds neither a pattern nor special tokens."""

import base64
import binascii
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from formats.tokenizer.ranked.convert import GPT2_PATTERN, Ranks, tokenizer_json
from schemas.errors import TokenizerError

_END = "<|endoftext|>"
_RANKS_START = re.compile(rb"\s*[A-Za-z0-9+/]+={0,2}[ \t]+\d+\s*\n")
_LONGEST_TOKEN = 1024  # Bytes. A token's cost here is the square of its length.

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "r50k_base": GPT2_PATTERN,
    "cl100k_base": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
    ),
    "o200k_base": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}


class PublishedRanks(NamedTuple):
    pattern: str
    specials: dict[str, int]


_FILLING = {"<|fim_prefix|>": 100258, "<|fim_middle|>": 100259, "<|fim_suffix|>": 100260}
# By the SHA-256 of each ranks file: r50k_base, p50k_base, cl100k_base and o200k_base.
PUBLISHED = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": PublishedRanks("r50k_base", {_END: 50256}),
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": PublishedRanks("r50k_base", {_END: 50256}),
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": PublishedRanks(
        "cl100k_base", {_END: 100257, **_FILLING, "<|endofprompt|>": 100276}
    ),
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": PublishedRanks(
        "o200k_base", {_END: 199999, "<|endofprompt|>": 200018}
    ),
}


def is_ranks_file(data: bytes) -> bool:
    return _RANKS_START.match(data) is not None


def convert_file(
    data: bytes, shown: str, split_pattern: str | None, add_tokens: Sequence[str], warn: Callable[[str], None]
) -> bytes:
    """Convert a ranks file. One that OpenAI published gets its pattern and special tokens, and any other a guess."""
    ranks = _parsed_ranks(data, shown)
    if published := PUBLISHED.get(_digest(ranks)):
        pattern = split_pattern or published.pattern
        return tokenizer_json(ranks, PATTERNS.get(pattern, pattern), published.specials)
    pattern = split_pattern or min(PATTERNS, key=lambda name: _tokens_cut_by(PATTERNS[name], ranks))
    if split_pattern is None:
        warn(
            f"The ranks file {shown} does not say how text is split into words. Its tokens fit the pattern of "
            f"{pattern} best, so that is used. If it has its own, the ids may differ: give it as --split-pattern."
        )
    specials = {}
    if _END.encode() in ranks:
        specials[_END] = ranks[_END.encode()]
    elif not add_tokens:
        specials[_END] = max(ranks.values()) + 1
        warn(
            f"The ranks file {shown} names no special token, so {_END} gets the next id, {specials[_END]}. "
            "To give its own, repeat --add-token in the order of their ids, and choose --eos."
        )
    return tokenizer_json(ranks, PATTERNS.get(pattern, pattern), specials)


def _parsed_ranks(data: bytes, shown: str) -> Ranks:
    ranks: dict[bytes, int] = {}
    taken = set()
    for number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        place = f"{shown}, line {number}"
        try:
            spelling, digits = line.split()
            token, rank = base64.b64decode(spelling), int(digits)
        except (ValueError, binascii.Error):
            raise TokenizerError(f"{place}: it is not a token in base64 and its rank. Fetch the file again.") from None
        if token in ranks or rank in taken or rank < 0:
            raise TokenizerError(f"{place}: its token or its rank is there twice, or below 0. Fetch the file again.")
        if len(token) > _LONGEST_TOKEN:
            raise TokenizerError(f"{place}: its token is over {_LONGEST_TOKEN:,} bytes. Give a tokenizer.json instead.")
        if token:
            ranks[token] = rank
        taken.add(rank)
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise TokenizerError(
            f"The ranks file {shown} has no token for byte 0x{missing[0]:02x}, so text would be lost. "
            "It may be cut short: fetch it again."
        )
    return ranks


def _digest(ranks: Ranks) -> str:
    """Hash the ranks as tiktoken writes them, whatever order and line ends this copy has."""
    lines = (b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.__getitem__))
    return hashlib.sha256(b"".join(lines)).hexdigest()


def _tokens_cut_by(pattern: str, ranks: Ranks) -> int:
    """Count the tokens that a pattern would split. Training with it would not have made them."""
    import regex

    first_word = regex.compile(pattern).match
    texts = (token.decode(errors="ignore") for token in ranks)
    return sum((word := first_word(text)) is not None and word.end() < len(text) for text in texts)
