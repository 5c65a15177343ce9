"""Special tokens as text spells them: find them, encode them as tokens, or shield them so that they stay text."""

import re
import secrets
from typing import Any

import msgspec

from formats.documents import Ids
from formats.tokenizer.engines import Engine, alias

# Digits pass through a template's filters unchanged. The first is unique, so no digit before it can start a match.
_SHIELD = "8" + "".join(secrets.choice("01234567") for _ in range(23))
_AS_JSON = msgspec.json.Encoder(enc_hook=str)


class Markers:
    """`ids` maps each spelling to its token. The unknown token has none: text that spells it means the word."""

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

    def shielded(self, value: Any) -> Any:
        """Break each spelling in a JSON value with a string that `encode` takes out again."""
        if isinstance(value, str):
            return self._first_character.sub(lambda match: match[0] + _SHIELD, value)
        # `map` takes no frame of its own, as a comprehension would at each level.
        if isinstance(value, dict):
            return dict(zip(map(self.shielded, value), map(self.shielded, value.values()), strict=True))
        if isinstance(value, list | tuple):
            return type(value)(map(self.shielded, value))
        return value

    def encode(self, text: str) -> Ids:
        """Encode a text, reading each spelling that is not shielded as its token."""
        return self.encode_split(self.pattern.split(text))

    def encode_split(self, pieces: list[str]) -> Ids:
        """Encode a text that `pattern` has split: every second piece is a spelling."""
        aliased = pieces.copy()
        aliased[1::2] = map(self._aliases.__getitem__, pieces[1::2])
        return self._engine.encode_marked("".join(aliased).replace(_SHIELD, ""))
