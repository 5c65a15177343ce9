"""tiktoken's encodings, by name or from a ranks file.

Each is converted to a tokenizer.json that gives the same ids, which is all that a dataset stores. A ranks file holds
neither a split pattern nor special tokens, so those are looked up or guessed.
"""

import base64
import binascii
import hashlib
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import msgspec

from formats import storage
from formats.storage import urls, waiting
from formats.tokenizer.engines import special_entry
from schemas.errors import TokenizerError

Ranks = Mapping[bytes, int]

# tiktoken's spelling of the pattern that `tokenizers` has built in.
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

_NO_MERGE = float("inf")
_PATTERN_PART = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[(?:\\.|[^\]])*\]|\{[\d,]+\}\+|.", re.DOTALL)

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

_LARGEST_DOWNLOAD = 4_000_000  # Bytes.


def _byte_letters() -> str:
    """Give the letter that spells each byte: itself where that is visible, and else the next one from U+0100."""
    spare = count(256)
    return "".join(chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256))


BYTE_LETTERS = _byte_letters()


def tokenizer_json(ranks: Ranks, pattern: str, specials: Mapping[str, int]) -> bytes:
    """Build the tokenizer.json that encodes as tiktoken does."""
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


class PublishedRanks(NamedTuple):
    pattern: str
    specials: dict[str, int]


_FIM_TOKENS = {"<|fim_prefix|>": 100258, "<|fim_middle|>": 100259, "<|fim_suffix|>": 100260}
# By the SHA-256 of each ranks file: r50k_base, p50k_base, cl100k_base and o200k_base.
PUBLISHED = {
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": PublishedRanks("r50k_base", {_END: 50256}),
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": PublishedRanks("r50k_base", {_END: 50256}),
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": PublishedRanks(
        "cl100k_base", {_END: 100257, **_FIM_TOKENS, "<|endofprompt|>": 100276}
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
    """Convert a ranks file. One that OpenAI published gets its pattern and special tokens. Another needs a pattern."""
    ranks = _parsed_ranks(data, shown)
    if published := PUBLISHED.get(_digest(ranks)):
        pattern = split_pattern or published.pattern
        return tokenizer_json(ranks, PATTERNS.get(pattern, pattern), published.specials)
    if not split_pattern:
        nearest = min(PATTERNS, key=lambda name: _tokens_cut_by(PATTERNS[name], ranks))
        raise TokenizerError(
            f"The ranks file {shown} does not say how text is split into words, and the ids depend on that. Give its "
            f"regular expression, or an encoding that has the same, as --split-pattern. The pattern of {nearest} cuts "
            "the fewest of its tokens."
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
    return tokenizer_json(ranks, PATTERNS.get(split_pattern, split_pattern), specials)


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


def is_encoding_name(spec: str) -> bool:
    """Tell whether tiktoken knows the name. A path of that name comes first, and `gpt2` is the Hub's."""
    if spec == "gpt2" or not re.fullmatch(r"[\w-]+", spec) or storage.stat(urls.normalize(spec)):
        return False
    if importlib.util.find_spec("tiktoken") is None:
        return False
    import tiktoken

    return spec in tiktoken.list_encoding_names()


def convert_named(name: str) -> bytes:
    """Have tiktoken fetch an encoding, or take it from its cache."""
    import tiktoken

    try:
        encoding = waiting.within(waiting.deadline_for(_LARGEST_DOWNLOAD), lambda: tiktoken.get_encoding(name))
    except (OSError, ValueError) as error:
        raise TokenizerError(
            f"tiktoken cannot fetch the encoding {name} ({type(error).__name__}: {str(error)[:300]}). Check the "
            f"network, set TIKTOKEN_CACHE_DIR to a cache that has it, or give its ranks file: --tokenizer FILE.tiktoken"
        ) from None
    # tiktoken's own guide to extending an encoding reads these.
    return tokenizer_json(encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens)
