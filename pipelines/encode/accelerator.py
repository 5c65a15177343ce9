"""gigatoken as a faster encoder for byte-level BPE.

`tokenizers` stays the reference: it decides the ids, and encodes each text on which the two libraries could differ.
"""

import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from formats.documents import Documents, Ids, Int64, offsets_of
from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import HuggingFace, parse_spec, special_entry
from formats.tokenizer.tiktoken import BYTE_LETTERS, GPT2_PATTERN, PATTERNS, for_oniguruma, tokenizer_json

# cl100k's pattern as Tokenmill stores it, and the spelling that gigatoken knows. Its last `+` changes no match.
_RESPELLED = {for_oniguruma(PATTERNS["cl100k_base"]): PATTERNS["cl100k_base"] + "+"}
# A Split's `behavior` and `invert`. The patterns leave no text between their matches, so these two do the same.
_KEEPS_MATCHES = (("Isolated", False), ("Removed", True))

_UNSEEN, _SAME, _DIFFERENT = range(3)
_NEIGHBOURS = b"aA1.' "
# A character between neighbours of each class, between two marks that NFC would sort around it, and with its partner.
_TEST_TEXT = "a{0}a\nA{0}Aa\n1{0}1\n.{0}.\n {0} a\na'{0}a\na\u0345{0}\u0334\n{0}{1}"
# NFC composes these pairs only since Unicode 13 or 16, which no test of one character alone would show.
_NEW_PAIRS = (
    "\U000105d2\u0307 \U000105da\u0307 \U00011382\U000113c9 \U00011384\U000113bb \U0001138b\U000113c2 "
    "\U00011390\U000113c9 \U000113c2\U000113c2 \U00011935\U00011930 \U0001611e\U0001611e \U00016121\U0001611f "
    "\U00016122\U0001611f \U00016129\U0001611f \U00016d63\U00016d67 \U00016d67\U00016d67 \U00016d69\U00016d67"
)
_PARTNERS = {pair[0]: pair[1] for pair in _NEW_PAIRS.split()}
_CHUNK = 1 << 18  # Characters.

# An encoder is renewed after this many characters for each token of its vocabulary, so loading takes a small share.
_CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS = 20_000, 1 << 30


class Unsupported(Exception):  # noqa: N818
    """gigatoken cannot replace this tokenizer."""


class Translation(NamedTuple):
    """Ids from `first_placeholder` on stand for bytes that the vocabulary lacks. It is None where it has them all."""

    json: bytes
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any]
    first_placeholder: int | None


def translate(data: bytes, hidden: Collection[str] = ()) -> Translation:
    """Rewrite a tokenizer.json so that gigatoken computes what `tokenizers` does.

    Its special tokens, and those `hidden`, stay text. gigatoken reads only the patterns of a pre-tokenizer and ignores
    the rest of it, so only the shapes that the differential test covers are accepted.
    """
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

    vocab, first_placeholder = model["vocab"], None
    if missing := [letter for letter in BYTE_LETTERS if letter not in vocab]:
        first_placeholder = max(*vocab.values(), *(entry["id"] for entry in entries)) + 1
        vocab.update((letter, number) for number, letter in enumerate(missing, first_placeholder))

    steps = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    if splits_digits_first(spec):
        # Text is cut at each added token before a pattern sees it, which is just what Digits does at each digit.
        added += [special_entry(digit, vocab[digit]) for digit in "0123456789"]
        pre_tokenizer = steps[-1]
    else:
        pre_tokenizer = _by_patterns(steps)
    translated = {"model": model, "added_tokens": added, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return Translation(msgspec.json.encode(translated), normalizer, spec["pre_tokenizer"], first_placeholder)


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


class Gigatoken:
    """One encoder for each thread, since an encoder serves one call at a time.

    An encoder's cache of words only grows, so a new one takes its place after `renew_after` characters.
    """

    def __init__(self, json: bytes, renew_after: int = 1 << 30) -> None:
        self._json, self._renew_after = json, renew_after
        self._idle: list[tuple[Any, int]] = []
        self._lock = threading.Lock()

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        import gigatoken

        with self._lock:
            encoder, seen = self._idle.pop() if self._idle else (None, 0)
        encoder = encoder or gigatoken.Tokenizer.from_json(self._json)
        result = encoder.encode_batch(list(texts), parallel=False) if texts else []
        if (seen := seen + sum(map(len, texts))) < self._renew_after:
            with self._lock:
                self._idle.append((encoder, seen))
        if isinstance(result, list):
            return result
        return Documents(result.layout.content.data, np.diff(result.layout.offsets.data)).split()


class _DifferingCharacters:
    """Finds the characters that gigatoken and `tokenizers` treat differently, since their Unicode tables differ in age.

    Each character is tested on both libraries when it first turns up, so the result holds for the versions installed.
    The test uses a small vocabulary in which the ids show every cut next to the character. Any thread may call.

    A fixed list of them would be wrong after an upgrade of either. With `tokenizers` 1.0 they are those new in Unicode
    17, and under a pre-tokenizer of digits, those beyond ASCII.
    """

    def __init__(self, translation: Translation) -> None:
        self._splitting = {"normalizer": translation.normalizer, "pre_tokenizer": translation.pre_tokenizer}
        self._states = np.full(0x110000, _UNSEEN, np.uint8)

    def texts_with_any(self, texts: Sequence[str]) -> list[int]:
        """List the indices of the texts that have such a character."""
        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        joined = "".join(texts[index] for index in wide)
        edges, found = offsets_of([len(texts[index]) for index in wide]), set()
        for start in range(0, len(joined), _CHUNK):
            places = start + self._places_in(joined[start : start + _CHUNK])
            found.update((edges.searchsorted(places, "right") - 1).tolist())
        return [wide[number] for number in sorted(found)]

    def _places_in(self, text: str) -> Int64:
        points = np.array([text]).view(np.uint32)
        beyond_ascii = points.compress(points > 0x7F)
        states = self._states.take(beyond_ascii)
        if (states == _SAME).all():
            return np.empty(0, np.int64)
        if len(unseen := beyond_ascii[states == _UNSEEN]):
            self._test(np.unique(unseen))
        return np.flatnonzero(self._states.take(points) == _DIFFERENT)

    def _test(self, points: Ids) -> None:
        texts = [_TEST_TEXT.format(letter, _PARTNERS.get(letter, "")) for letter in map(chr, points.tolist())]
        reference, other = (library.encode(texts) for library in self._libraries)
        agree = [one.tolist() == another.tolist() for one, another in zip(reference, other, strict=True)]
        self._states[points] = np.where(agree, _SAME, _DIFFERENT)

    @cached_property
    def _libraries(self) -> tuple[HuggingFace, Gigatoken]:
        tokens = [bytes([byte]) for byte in range(256)]
        tokens += [bytes([neighbour, first]) for neighbour in _NEIGHBOURS for first in range(0xC2, 0xF5)]
        tokens += [bytes([last, neighbour]) for neighbour in _NEIGHBOURS for last in range(0x80, 0xC0)]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        data = msgspec.json.encode(msgspec.json.decode(tokenizer_json(ranks, GPT2_PATTERN, {})) | self._splitting)
        return HuggingFace(data, (), lowercase=False), Gigatoken(translate(data).json)


class Accelerator:
    """`load_accelerator` and `try_accelerator` make one where it works."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        translation = translate(tokenizer.files["tokenizer.json"], tokenizer.info.added_tokens)
        renew_after = max(_CHARACTERS_PER_TOKEN * tokenizer.info.vocab_size, _LEAST_CHARACTERS)
        self._tokenizer, self._first_placeholder = tokenizer, translation.first_placeholder
        self._gigatoken = Gigatoken(translation.json, renew_after)
        self._differing = _DifferingCharacters(translation)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        ids = self._gigatoken.encode(texts)
        for index in {*self._differing.texts_with_any(texts), *self._with_missing_bytes(ids)}:
            ids[index] = self._tokenizer.encode(texts[index])
        return ids

    def _with_missing_bytes(self, ids: list[Ids]) -> list[int]:
        """Find the texts with a byte that has no token. The reference drops it, and merges across the gap."""
        first = self._first_placeholder
        if first is None or not ids or np.concatenate(ids).max(initial=0) < first:
            return []
        return [index for index, run in enumerate(ids) if run.max(initial=0) >= first]


def load_accelerator(tokenizer: Tokenizer) -> Accelerator | None:
    """Give the accelerator, if gigatoken is installed here, loads the tokenizer, and gives the probes their ids."""
    if "tokenizer.json" not in tokenizer.files or tokenizer.info.lowercase:
        return None
    try:
        accelerator = Accelerator(tokenizer)
        return accelerator if tokenizer.is_encoded_by(accelerator.encode) else None
    except Exception:  # gigatoken refuses what it does not support with several kinds of error.
        return None


def try_accelerator(tokenizer: Tokenizer, sample: Sequence[str]) -> Accelerator | None:
    """Give the accelerator, if it loads and gives the reference's ids on `sample` and around each added token."""
    accelerator, reference = load_accelerator(tokenizer), tokenizer.engine
    if accelerator is None or not isinstance(reference, HuggingFace):
        return None
    added = [entry["content"] for entry in reference.spec["added_tokens"][:512]]
    texts = [*sample, *(f"a{token}b  {token} \n{token}" for token in added)]
    agrees = all(map(np.array_equal, accelerator.encode(texts), reference.encode(texts)))
    return accelerator if agrees else None
