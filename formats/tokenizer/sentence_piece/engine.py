"""The engine for a SentencePiece `.model`. Its control tokens are ids only: no text gives them."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from formats.documents import Ids
from formats.tokenizer.engines import ALIAS_PATTERN, alias
from formats.tokenizer.sentence_piece.additions import AddedToken, Additions
from formats.tokenizer.sentence_piece.model import SPACE, without_dummy_prefix
from formats.tokenizer.sentence_piece.parts import PartEncoder

_WORD = re.compile(r"\w")
_SPACES = re.compile(r"[^\S\x1c-\x1f]*")  # Unicode's white space, to which Python adds four separators.
_WHITE_SPACE = "".join(filter(_SPACES.fullmatch, map(chr, range(0x3001))))
_NO_RULES = AddedToken(content="")


class SentencePiece:
    """`data` is the model as it is really used, with the `additions` applied."""

    def __init__(self, data: bytes, additions: Additions, added: Sequence[str], lowercase: bool) -> None:
        self.data, self.additions, self._lowercase = additions.applied_to(data), additions, lowercase
        self._encoder = PartEncoder(self.data)
        self._model = model = self._encoder.processor
        self._size = model.get_piece_size()
        self.vocabulary: list[str | None] = list(model.id_to_piece(list(range(self._size))))
        self.vocabulary += [token.content for token_id, token in additions.tokens.items() if token_id >= self._size]
        self.vocabulary += [token for token in added if token not in self.vocabulary]
        special_ids = [
            *(token_id for token_id in range(self._size) if model.is_control(token_id) or model.is_unknown(token_id)),
            *(token_id for token_id, token in additions.tokens.items() if token.special),
            *map(self.vocabulary.index, added),
        ]
        self.specials = {str(self.vocabulary[token_id]): token_id for token_id in special_ids}
        self.unk_id: int | None = model.unk_id()

        self._rules = {token_id: token for token_id, token in additions.tokens.items() if token.content not in added}
        ordinary = {token.content: token_id for token_id, token in self._rules.items() if not token.special}
        spellings = list(map(re.escape, sorted(ordinary, key=len, reverse=True)))
        self._in_text = re.compile("|".join(spellings) or "(?!)")
        self._in_marked_text = re.compile("|".join([ALIAS_PATTERN, *spellings]))
        self._ids = ordinary | {alias(token_id): token_id for token_id in special_ids}
        self._is_plain = not ordinary and additions.dummy_prefix in ("each", "none")

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if self._is_plain:
            return self._encoder.encode(list(map(self._cased, texts)))
        return [self._encode_around(text, self._in_text) for text in texts]

    def encode_marked(self, text: str) -> Ids:
        return self._encode_around(text, self._in_marked_text)

    def uncut_size(self, text: str) -> int:
        stretches = (part for _, part in self._split(text, self._in_text) if isinstance(part, str))
        return max((self._encoder.longest_part(self._cased(stretch)) for stretch in stretches), default=0)

    def decode(self, ids: list[int]) -> str:
        special, text = set(self.specials.values()), ""

        def is_added(token_id: int) -> bool:
            return token_id in special or token_id >= self._size

        for are_added, group in groupby(ids, is_added):
            run = list(group)
            if are_added:
                text += "".join(str(self.vocabulary[token]) for token in run)
                continue
            is_spaced = str(self.vocabulary[run[0]]).startswith(SPACE)
            if text and is_spaced and self._drops_first_space:  # The library takes it for its dummy prefix.
                text += " "
            text += self._model.decode(run)
        return text

    def frame(self) -> tuple[int | None, int | None]:
        return None, self._model.eos_id() if self._model.eos_id() >= 0 else None

    def _cased(self, text: str) -> str:
        return text.lower() if self._lowercase else text

    def _encode_around(self, text: str, tokens: re.Pattern[str]) -> Ids:
        ids = array("I")
        for start, part in self._split(text, tokens):
            if isinstance(part, int):
                ids.append(part)
            else:
                stretch = self._cased(part)
                (run,) = self._encoder_for(stretch, start).encode([stretch])
                ids.frombytes(run.tobytes())
        return np.frombuffer(ids, np.uint32)

    def _split(self, text: str, tokens: re.Pattern[str]) -> Iterator[tuple[int, str | int]]:
        """Yield the added tokens' ids and the stretches of text around them, each with the place where it starts."""
        position = 0
        for match in tokens.finditer(text):
            token_id = self._ids[match[0]]
            rules = self._rules.get(token_id, _NO_RULES)
            start, stop = match.span()
            if rules.single_word and _WORD.search(text[max(start - 1, 0) : start] + text[stop : stop + 1]):
                continue
            before = text[position:start]
            if rules.lstrip:
                before = before.rstrip(_WHITE_SPACE)
            if before:
                yield position, before
            yield start, token_id
            position = stop
            if rules.rstrip and (spaces := _SPACES.match(text, stop)):
                position = spaces.end()
        if position < len(text):
            yield position, text[position:]

    def _encoder_for(self, stretch: str, start: int) -> PartEncoder:
        """Choose the encoder with the dummy prefix or the one without."""
        rule = self.additions.dummy_prefix
        if rule in ("each", "none"):
            return self._encoder
        if rule == "first" and start > 0:
            return self._unprefixed
        is_spaced = self._unprefixed.processor.normalize(stretch[:16]).startswith(SPACE)
        return self._unprefixed if is_spaced else self._encoder

    @cached_property
    def _unprefixed(self) -> PartEncoder:
        return PartEncoder(without_dummy_prefix(self.data))

    @cached_property
    def _drops_first_space(self) -> bool:
        return not self._model.decode_pieces([SPACE])
