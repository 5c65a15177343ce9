"""The engine for a SentencePiece `.model`. Its control tokens are ids only: no text gives them."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from formats.documents import Ids
from formats.tokenizer.engines import ALIAS_PATTERN, alias
from formats.tokenizer.sentence_piece.model import (
    SPACE,
    AddedToken,
    Additions,
    PieceModel,
    PieceType,
    without_dummy_prefix,
)

_WORD = re.compile(r"\w")
_SPACES = re.compile(r"[^\S\x1c-\x1f]*")  # Unicode's white space, to which Python adds four separators.
_WHITE_SPACE = "".join(filter(_SPACES.fullmatch, map(chr, range(0x3001))))
_NO_RULES = AddedToken(content="")

# In characters.
WHOLE_UP_TO = 1 << 20
PART = 1 << 17
_SEARCHED = 1 << 8  # How far to look for a cut after each part.

_CANDIDATE = re.compile(r"(?=(\S\s?\S))")


class _Cut(NamedTuple):
    """Encoded alone, `text[start:stop]` has `head` ids before the cut and `tail` ids after it."""

    start: int
    stop: int
    head: int
    tail: int


class PartEncoder:
    """Encodes a long text in parts, with the ids of the whole, for which the library needs 40 times the text's memory.

    BPE merges two neighbours only into a piece of the vocabulary. So where two characters stand side by side in no
    piece, nothing on one side affects the other. The text can be cut there, if no rule of the normalizer spans the
    place or changes its characters. Both parts include those characters, so that the dummy prefix, the trimming of
    spaces and the fusing of unknown tokens all happen in that overlap, whose ids are then dropped.

    A Unigram model's text cannot be cut. It adds up scores in float32 from the start, and the rounding decides ties.
    """

    def __init__(self, data: bytes) -> None:
        import sentencepiece

        self._data = data
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=data)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if max(map(len, texts), default=0) <= WHOLE_UP_TO:
            return self._encode_whole(texts)
        return [self._encode_parts(text) for text in texts]

    def longest_part(self, text: str) -> int:
        """Count the most bytes of the text that the library is given at once."""
        return max(len(text[left.start : right.stop].encode()) for left, right in self._parts(text))

    def _encode_whole(self, texts: Sequence[str]) -> list[Ids]:
        return list(self.processor.encode_as_numpy(list(texts), num_threads=1)) if texts else []

    def _encode_parts(self, text: str) -> Ids:
        runs = []
        for left, right in self._parts(text):
            (ids,) = self._encode_whole([text[left.start : right.stop]])
            runs.append(ids[left.head : len(ids) - right.tail])
        return np.concatenate(runs)

    def _parts(self, text: str) -> Iterator[tuple[_Cut, _Cut]]:
        """Yield the cuts at each part's two ends."""
        left = _Cut(0, 0, 0, 0)
        if len(text) > WHOLE_UP_TO and self._can_cut:
            for start in range(PART, len(text), PART):
                if right := self._find_cut(text, max(start, left.stop)):
                    yield left, right
                    left = right
        yield left, _Cut(len(text), len(text), 0, 0)

    def _find_cut(self, text: str, start: int) -> _Cut | None:
        for match in _CANDIDATE.finditer(text, start, start + _SEARCHED):
            first, stop = match.span(1)
            if not self._rule_pairs.isdisjoint(_pairs([text[first - 1 : stop + 1]])):
                continue
            if counts := self._count_ids(match[1]):
                return _Cut(first, stop, *counts)
        return None

    def _count_ids(self, characters: str) -> tuple[int, int] | None:
        """Count the ids on each side of a cut between these characters, or return None where none can be made."""
        normalized = self.processor.normalize(characters)
        core = normalized.strip(f"{SPACE} ")
        if (len(core), core[:1], core[-1:]) != (len(characters), characters[0], characters[-1]):
            return None
        start = normalized.index(core)
        places = range(start + 1, start + len(core))
        cut = next((place for place in places if normalized[place - 1 : place + 1] not in self._piece_pairs), None)
        if cut is None:
            return None
        ids = self.processor.encode(characters)
        if self.processor.unk_id() in ids:
            return None
        ends = np.cumsum([self._size(token_id) for token_id in ids]).tolist()
        head = ends.index(len(normalized[:cut].encode())) + 1
        return head, len(ids) - head

    def _size(self, token_id: int) -> int:
        piece = self._model.pieces[token_id]
        return 1 if piece.type is PieceType.BYTE else len(piece.text.encode())

    @cached_property
    def _model(self) -> PieceModel:
        return PieceModel(self._data)

    @cached_property
    def _can_cut(self) -> bool:
        # The library splits an unused piece again by a table that it keeps for the whole text.
        return self._model.is_bpe and all(piece.type is not PieceType.UNUSED for piece in self._model.pieces)

    @cached_property
    def _piece_pairs(self) -> frozenset[str]:
        return _pairs(piece.text for piece in self._model.pieces if piece.type is not PieceType.BYTE)

    @cached_property
    def _rule_pairs(self) -> frozenset[str]:
        """The neighbours in all that the normalizer takes in one step: its rules, and the user-defined pieces."""
        kept = _pairs(piece.text for piece in self._model.pieces if piece.type is PieceType.USER_DEFINED)
        return kept | _charsmap_pairs(self._data) if self._model.charsmap else kept


def _charsmap_pairs(data: bytes) -> frozenset[str]:
    """Find the neighbours in a normalizer's rules. NFKC has 225,000 rules, and listing them takes 100 MB."""
    import sentencepiece

    return _pairs(source for source, _ in sentencepiece.SentencePieceNormalizer(model_proto=data).Decompile())


def _pairs(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(text[index : index + 2] for text in texts for index in range(len(text) - 1))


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
        self._in_aliased_text = re.compile("|".join([ALIAS_PATTERN, *spellings]))
        self._ids = ordinary | {alias(token_id): token_id for token_id in special_ids}
        self._is_plain = not ordinary and additions.dummy_prefix in ("each", "none")

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if self._is_plain:
            return self._encoder.encode(list(map(self._cased, texts)))
        return [self._encode_around(text, self._in_text) for text in texts]

    def encode_with_aliases(self, text: str) -> Ids:
        return self._encode_around(text, self._in_aliased_text)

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

    def bos_and_eos(self) -> tuple[int | None, int | None]:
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
