"""The interface of the libraries that turn text into ids, its implementation by `tokenizers`, and special tokens.

Text that spells a special token is ordinary text. Asking `tokenizers` for that is not enough: a Unigram model
holds `</s>` as a piece and matches it all the same. So the encoder knows each special token only by an alias
that no text can guess. Where a chat template writes a special token, `SpecialTokens` puts the alias in its place.
"""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np

from formats.documents import Ids

_SECRET = secrets.token_hex(10)
_SAMPLE_TEXT = "the 1 a"
ALIAS_PATTERN = f"<q{_SECRET}x([0-9]+)>"
_ALIAS = re.compile(ALIAS_PATTERN)

# Digits pass through a template's filters unchanged. The first is unique, so no digit before it can start a match.
_ESCAPE = "8" + "".join(secrets.choice("01234567") for _ in range(23))
_PLAIN_IN_JSON = re.compile(r"[\w<>|\[\]]+")  # Only a `\u` can escape these.
_AS_JSON = msgspec.json.Encoder(enc_hook=str)


def alias(token_id: int) -> str:
    return f"<q{_SECRET}x{token_id}>"


def special_entry(token: str, token_id: int) -> dict[str, Any]:
    """Describe a special token as a tokenizer.json's `added_tokens` does."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {"id": token_id, "content": token, **flags}


def parse_spec(data: bytes) -> dict[str, Any]:
    """Parse a tokenizer.json, all but its model's merges: they are most of the file, and as a rule only passed on."""
    parts = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
    parsed_model = {key: value if key == "merges" else msgspec.json.decode(value) for key, value in model.items()}
    return {key: parsed_model if key == "model" else msgspec.json.decode(value) for key, value in parts.items()}


class Engine(Protocol):
    """`vocabulary[id]` is None where no token has the id. `added` tokens are special, and follow those of the file."""

    vocabulary: list[str | None]
    specials: dict[str, int]
    unk_id: int | None

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Give each text's ids, with nothing added."""

    def encode_with_aliases(self, text: str) -> Ids:
        """Encode a text in which `alias(id)` stands for a special token."""

    def uncut_size(self, text: str) -> int:
        """Give the bytes of the longest stretch that must be encoded in one go, where that takes much memory."""

    def decode(self, ids: list[int]) -> str: ...

    def bos_and_eos(self) -> tuple[int | None, int | None]:
        """Give the BOS and EOS that the tokenizer's file asks for."""


def is_fast_api() -> bool:
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def use_one_thread() -> None:
    """Stop `tokenizers` 1.0 from starting threads, in a worker process. 0.23 heeds TOKENIZERS_PARALLELISM instead."""
    import tokenizers

    if is_fast_api():
        tokenizers.set_max_threads(1)


class HuggingFace:
    """A `tokenizer.json`, on tokenizers 1.0 or 0.23. `spec` is the file as it is really used: see `parse_spec`."""

    def __init__(self, data: bytes, added: Sequence[str], lowercase: bool) -> None:
        spec = parse_spec(data)
        model = spec["model"] | ({"dropout": None} if "dropout" in spec["model"] else {})
        pieces = model["vocab"]
        ids = pieces if isinstance(pieces, dict) else {piece: token_id for token_id, (piece, _) in enumerate(pieces)}
        entries = _with_free_ids(spec.get("added_tokens") or [], ids)
        size = max(max(ids.values()), *(entry["id"] for entry in entries), 0) + 1
        if size > 16 * (len(ids) + len(entries)) + (1 << 20):
            raise ValueError(f"it gives a token the id {size - 1}")
        self.vocabulary: list[str | None] = [None] * size
        for token, token_id in (*ids.items(), *((entry["content"], entry["id"]) for entry in entries)):
            self.vocabulary[token_id] = token
        for token in added:
            if token not in self.vocabulary:
                self.vocabulary.append(token)
            entries = [entry for entry in entries if entry["content"] != token]
            entries.append(special_entry(token, self.vocabulary.index(token)))
        entries.sort(key=lambda entry: entry["id"])
        self.specials: dict[str, int] = {entry["content"]: entry["id"] for entry in entries if entry.get("special")}
        self.unk_id: int | None = model.get("unk_id", ids.get(model.get("unk_token")))
        normalizer = spec.get("normalizer")
        if lowercase:
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *filter(None, [normalizer])]}
        changes = {"truncation": None, "padding": None, "normalizer": normalizer, "added_tokens": entries}
        if not spec.get("decoder") and (prefix := model.get("continuing_subword_prefix")):
            changes["decoder"] = {"type": "WordPiece", "prefix": prefix, "cleanup": False}
        self.spec: dict[str, Any] = spec | changes | {"model": model}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if not is_fast_api():
            encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.uint32) for encoding in encodings]
        encodings = self._encoder.encode_batch(texts, add_special_tokens=False)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]  # type: ignore[misc]

    def encode_with_aliases(self, text: str) -> Ids:
        return self.encode([text])[0]

    def uncut_size(self, text: str) -> int:
        return 0

    def decode(self, ids: list[int]) -> str:
        text = self._encoder.decode(ids, skip_special_tokens=False)
        return _ALIAS.sub(lambda match: self.vocabulary[int(match[1])] or "", text)

    def bos_and_eos(self) -> tuple[int | None, int | None]:
        bare, whole = self.encode([_SAMPLE_TEXT])[0].tolist(), self._encoder.encode(_SAMPLE_TEXT).ids
        start = next((start for start in range(len(whole)) if whole[start : start + len(bare)] == bare), 0)
        bos = whole[0] if start else None
        eos = whole[-1] if start + len(bare) < len(whole) else None
        return bos, eos

    @cached_property
    def _encoder(self) -> Any:
        import tokenizers

        names = {token: alias(token_id) for token, token_id in self.specials.items()}
        entries = [
            entry | {"content": names.get(entry["content"], entry["content"])} for entry in self.spec["added_tokens"]
        ]
        spec = self.spec | {"added_tokens": entries, "model": _renamed(self.spec["model"], names)}
        tokenizer = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
        return tokenizer.compile() if is_fast_api() else tokenizer


def _with_free_ids(entries: list[dict[str, Any]], ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """Number added tokens as the library does on loading, if one has the id of a model's token. 1.0 saves them so."""
    new_ids = {entry["id"] for entry in entries if entry["content"] not in ids}
    if new_ids.isdisjoint(ids.values()):
        return list(entries)
    free_ids = itertools.count(max(ids.values()) + 1)
    return [entry | {"id": ids[entry["content"]] if entry["content"] in ids else next(free_ids)} for entry in entries]


def _renamed(model: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename these tokens in a model, and leave out the merges that would build or use them."""
    changed = dict(model)
    if isinstance(model["vocab"], dict):
        changed["vocab"] = vocab = dict(model["vocab"])
        vocab.update({new: vocab.pop(old) for old, new in names.items() if old in vocab})
    else:
        changed["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        changed["unk_token"] = names[model["unk_token"]]
    if "merges" in model and any(_may_be_merged(name, model) for name in names):
        skip, merges = len(model.get("continuing_subword_prefix") or ""), msgspec.json.decode(model["merges"]) or []
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        changed["merges"] = [
            merge
            for merge, (left, right) in zip(merges, pairs, strict=True)
            if not (left in names or right in names or left + right[skip:] in names)
        ]
    return changed


def _may_be_merged(token: str, model: Mapping[str, Any]) -> bool:
    """Tell, without parsing the merges, whether one could use or build a token."""
    vocab, merges = model["vocab"], bytes(model["merges"])
    if token not in vocab:
        return False
    if model.get("continuing_subword_prefix") or b"\\u" in merges or not _PLAIN_IN_JSON.fullmatch(token):
        return True
    return token.encode() in merges or any(token[:cut] in vocab and token[cut:] in vocab for cut in range(len(token)))


class SpecialTokens:
    """Finds the special tokens that a text spells, and encodes them as tokens or escapes them so that they stay text.

    `ids` maps each spelling to its token. The unknown token is left out: text that spells it means the word.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.ids = {text: token for text, token in engine.specials.items() if len(text) > 1 and token != engine.unk_id}
        self._aliases = {text: alias(token) for text, token in self.ids.items()}
        longest_first = sorted(self.ids, key=len, reverse=True)
        spellings = "|".join(map(re.escape, longest_first)) or "(?!)"
        self.pattern = re.compile(f"({spellings})")
        self._first_character = re.compile(f"(?={spellings}).", re.DOTALL)
        in_json = (re.escape(_AS_JSON.encode(text)[1:-1]) for text in longest_first)
        self._in_json = re.compile(b"|".join(in_json) or b"(?!)")

    def first_in(self, value: Any) -> str | None:
        """Give the first special token that a text spells, or that any text in a JSON value does."""
        if isinstance(value, str):
            match = self.pattern.search(value)
            return match[0] if match else None
        found = self._in_json.search(_AS_JSON.encode(value))
        return msgspec.json.decode(b'"' + found[0] + b'"', type=str) if found else None

    def escaped(self, value: Any) -> Any:
        """Break each spelling in a JSON value with a string that `encode` takes out again."""
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[0] + _ESCAPE, value)
        # `map` takes no frame of its own, as a comprehension would at each level.
        if isinstance(value, dict):
            return dict(zip(map(self.escaped, value), map(self.escaped, value.values()), strict=True))
        if isinstance(value, list | tuple):
            return type(value)(map(self.escaped, value))
        return value

    def encode(self, text: str) -> Ids:
        """Encode a text, reading each spelling that is not escaped as its token."""
        return self.encode_split(self.pattern.split(text))

    def encode_split(self, pieces: list[str]) -> Ids:
        """Encode a text that `pattern` has split: every second piece is a spelling."""
        aliased = pieces.copy()
        aliased[1::2] = map(self._aliases.__getitem__, pieces[1::2])
        return self._engine.encode_with_aliases("".join(aliased).replace(_ESCAPE, ""))
