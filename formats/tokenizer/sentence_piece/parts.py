"""Encode a long text in parts, with the ids that the library gives the whole, for which it needs 40 times the memory.

BPE merges two neighbours only into a piece of the vocabulary. So where two characters stand side by side in no piece,
nothing on one side bears on the other. Such a place is a seam if no rule of the normalizer spans it or changes its
characters. The parts on both sides hold the seam's characters, so that the dummy prefix, the trimming of spaces and
the fusing of unknown tokens all fall into that overlap, whose ids are then dropped.

Unigram has no seams. It adds up scores in float32 from the start of the text, and the rounding decides its ties.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from formats.documents import Ids
from formats.tokenizer.sentence_piece.model import SPACE, PieceModel, PieceType

# In characters.
WHOLE_UP_TO = 1 << 20
PART = 1 << 17
_SEARCHED = 1 << 8  # Of each part's length, for a seam.

_CANDIDATE = re.compile(r"(?=(\S\s?\S))")


class _Seam(NamedTuple):
    """Encoded alone, `text[start:stop]` has `head` ids before the cut and `tail` ids after it."""

    start: int
    stop: int
    head: int
    tail: int


class PartEncoder:
    """`processor` is the library's encoder."""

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

    def _parts(self, text: str) -> Iterator[tuple[_Seam, _Seam]]:
        """Yield the seams at each part's two ends."""
        left = _Seam(0, 0, 0, 0)
        if len(text) > WHOLE_UP_TO and self._has_seams:
            for start in range(PART, len(text), PART):
                if right := self._find_seam(text, max(start, left.stop)):
                    yield left, right
                    left = right
        yield left, _Seam(len(text), len(text), 0, 0)

    def _find_seam(self, text: str, start: int) -> _Seam | None:
        for match in _CANDIDATE.finditer(text, start, start + _SEARCHED):
            first, stop = match.span(1)
            if not self._rule_pairs.isdisjoint(_pairs([text[first - 1 : stop + 1]])):
                continue
            if counts := self._count_ids(match[1]):
                return _Seam(first, stop, *counts)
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
    def _has_seams(self) -> bool:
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
