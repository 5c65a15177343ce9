"""Rewrite a tokenizer.json so that gigatoken computes what `tokenizers` does.

gigatoken looks only at the patterns of a pre-tokenizer, and passes over what else is in it. So only the shapes that
the differential test covers are let through.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from formats.tokenizer.engines import parse_spec, special_entry
from formats.tokenizer.ranked.convert import BYTE_LETTERS, for_oniguruma
from formats.tokenizer.ranked.ranks_file import PATTERNS

# cl100k's pattern as Tokenmill stores it, and the spelling that gigatoken knows. Its last `+` changes no match.
_RESPELLED = {for_oniguruma(PATTERNS["cl100k_base"]): PATTERNS["cl100k_base"] + "+"}
# A Split's `behavior` and `invert`. The patterns leave no text between their matches, so these two do the same.
_KEEPS_MATCHES = (("Isolated", False), ("Removed", True))


class Unsupported(Exception):  # noqa: N818
    """gigatoken cannot stand in for this tokenizer."""


class Translation(NamedTuple):
    """Ids from `first_stand_in` on stand for bytes that the vocabulary lacks. It is None where it has them all."""

    json: bytes
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any]
    first_stand_in: int | None


def translate(data: bytes, hidden: Collection[str] = ()) -> Translation:
    """Translate a tokenizer.json. Its special tokens, and those `hidden`, stay text."""
    spec = parse_spec(data)
    model, entries = spec["model"], spec.get("added_tokens") or []
    if "merges" not in model or model.get("byte_fallback"):
        raise Unsupported
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported
    added = [entry for entry in entries if not entry.get("special") and entry["content"] not in hidden]
    normalizer = spec.get("normalizer") if _is_nfc(spec.get("normalizer")) else None
    if normalizer and any(entry.get("normalized") for entry in added):  # gigatoken finds them before it normalizes.
        raise Unsupported

    vocab, first_stand_in = model["vocab"], None
    if missing := [letter for letter in BYTE_LETTERS if letter not in vocab]:
        first_stand_in = max(*vocab.values(), *(entry["id"] for entry in entries)) + 1
        vocab.update((letter, number) for number, letter in enumerate(missing, first_stand_in))

    steps = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    if splits_digits_first(spec):
        # Text is cut at each added token before a pattern sees it, which is just what Digits does at each digit.
        added += [special_entry(digit, vocab[digit]) for digit in "0123456789"]
        pre_tokenizer = steps[-1]
    else:
        pre_tokenizer = _by_patterns(steps)
    translated = {"model": model, "added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return Translation(msgspec.json.encode(translated), normalizer, spec["pre_tokenizer"], first_stand_in)


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return list(part[key]) if part["type"] == "Sequence" else [part]


def _is_nfc(normalizer: dict[str, Any] | None) -> bool:
    kinds = {step["type"] for step in _steps(normalizer, "normalizers")}
    if kinds - {"NFC"}:
        raise Unsupported
    return bool(kinds)


def splits_digits_first(spec: dict[str, Any]) -> bool:
    """Recognise the pre-tokenizer of SmolLM2 and StarCoder: single digits, then GPT-2's pattern.

    It is asked of any tokenizer, and tokenizers 1.0 lets a file omit each of these settings.
    """
    match spec.get("pre_tokenizer"):
        case {
            "type": "Sequence",
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False} as byte_level,
            ],
        }:
            return bool(byte_level.get("use_regex", True))
    return False


def _by_patterns(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Take GPT-2's built-in pattern alone, or else Splits alone. gigatoken refuses a pattern that it does not know."""
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise Unsupported
    *splits, byte_level = steps
    if not splits and byte_level.get("use_regex", True):
        return byte_level
    if not splits or byte_level.get("use_regex", True) or byte_level["add_prefix_space"]:
        raise Unsupported
    return {"type": "Sequence", "pretokenizers": [*map(_known_split, splits), byte_level]}


def _known_split(step: dict[str, Any]) -> dict[str, Any]:
    if step["type"] != "Split" or (step["behavior"], step["invert"]) not in _KEEPS_MATCHES:
        raise Unsupported
    if (pattern := step["pattern"].get("Regex")) is None:
        raise Unsupported
    return step | {"pattern": {"Regex": _RESPELLED.get(pattern, pattern)}}
