"""Find the characters that gigatoken and `tokenizers` treat differently, since their Unicode tables differ in age.

Both libraries are asked about each character when it first turns up, so the answer holds for the versions installed.
They are asked through a small vocabulary in which the ids show every cut next to the character.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from formats.documents import Ids, Int64, offsets_of
from formats.tokenizer.engines import HuggingFace
from formats.tokenizer.ranked.convert import GPT2_PATTERN, tokenizer_json
from pipelines.encode.accelerator.giga import Gigatoken
from pipelines.encode.accelerator.translation import Translation, translate

_UNSEEN, _AGREED, _DISPUTED = range(3)
_NEIGHBOURS = b"aA1.' "
# A character between neighbours of each class, between two marks that NFC would sort around it, and with its partner.
_QUESTION = "a{0}a\nA{0}Aa\n1{0}1\n.{0}.\n {0} a\na'{0}a\na\u0345{0}\u0334\n{0}{1}"
# NFC composes these pairs only since Unicode 13 or 16, which no question about one character alone would show.
_NEW_PAIRS = (
    "\U000105d2\u0307 \U000105da\u0307 \U00011382\U000113c9 \U00011384\U000113bb \U0001138b\U000113c2 "
    "\U00011390\U000113c9 \U000113c2\U000113c2 \U00011935\U00011930 \U0001611e\U0001611e \U00016121\U0001611f "
    "\U00016122\U0001611f \U00016129\U0001611f \U00016d63\U00016d67 \U00016d67\U00016d67 \U00016d69\U00016d67"
)
_PARTNERS = {pair[0]: pair[1] for pair in _NEW_PAIRS.split()}
_CHUNK = 1 << 18  # Characters.


class DisputedCharacters:
    """Any thread may ask."""

    def __init__(self, translation: Translation) -> None:
        self._splitting = {"normalizer": translation.normalizer, "pre_tokenizer": translation.pre_tokenizer}
        self._verdicts = np.full(0x110000, _UNSEEN, np.uint8)

    def texts_with_any(self, texts: Sequence[str]) -> list[int]:
        """List the indices of the texts that have a disputed character."""
        wide = [index for index, text in enumerate(texts) if not text.isascii()]
        joined = "".join(texts[index] for index in wide)
        edges, found = offsets_of([len(texts[index]) for index in wide]), set()
        for start in range(0, len(joined), _CHUNK):
            places = start + self._places_in(joined[start : start + _CHUNK])
            found.update((edges.searchsorted(places, "right") - 1).tolist())
        return [wide[number] for number in sorted(found)]

    def _places_in(self, text: str) -> Int64:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        beyond_ascii = points[points > 0x7F]
        verdicts = self._verdicts.take(beyond_ascii)
        if (verdicts == _AGREED).all():
            return np.empty(0, np.int64)
        if len(unseen := beyond_ascii[verdicts == _UNSEEN]):
            self._ask_about(np.unique(unseen))
        return np.flatnonzero(self._verdicts.take(points) == _DISPUTED)

    def _ask_about(self, points: Ids) -> None:
        questions = [_QUESTION.format(letter, _PARTNERS.get(letter, "")) for letter in map(chr, points.tolist())]
        reference, other = (library.encode(questions) for library in self._libraries)
        agree = np.fromiter(map(np.array_equal, reference, other), bool, len(points))
        self._verdicts[points] = np.where(agree, _AGREED, _DISPUTED)

    @cached_property
    def _libraries(self) -> tuple[HuggingFace, Gigatoken]:
        tokens = [bytes([byte]) for byte in range(256)]
        tokens += [bytes([neighbour, first]) for neighbour in _NEIGHBOURS for first in range(0xC2, 0xF5)]
        tokens += [bytes([last, neighbour]) for neighbour in _NEIGHBOURS for last in range(0x80, 0xC0)]
        ranks = {token: rank for rank, token in enumerate(tokens)}
        data = msgspec.json.encode(msgspec.json.decode(tokenizer_json(ranks, GPT2_PATTERN, {})) | self._splitting)
        return HuggingFace(data, (), lowercase=False), Gigatoken(translate(data).json)
