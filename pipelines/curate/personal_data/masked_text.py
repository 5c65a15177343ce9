"""A text while it is masked, and what the patterns of all kinds share."""

import re
from typing import NamedTuple

CONTEXT = 48  # The characters before a match that may decide about it.
# JSON's "\n" and a URL's "%20" end in a letter or a digit, and yet a word starts after them.
_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}|%(?:2[0-9AC-F]|[03][9A-F]|[57][B-D])"
WORD_START = rf"(?:\b|_|{_ESCAPE})"
OPENING = re.compile(rf"(?!\\u0040|%2540)(?:_|{_ESCAPE})")  # What `WORD_START` has matched. These two are an "@".
_LAST_ESCAPE = re.compile(rf"(?:{_ESCAPE})\Z")
_BARE_FRACTION = re.compile(r"[0-9][ ,a-zA-Z-]{1,2}\.[0-9]")
_JOINING = re.compile(r"[\w-]", re.ASCII)  # A replacement next to one of these makes a word's start or end.


class Found(NamedTuple):
    start: int
    stop: int
    stand_in: str


class MaskedText:
    """A text that is being masked from left to right."""

    def __init__(self, whole: str) -> None:
        self.whole = whole
        self.done = 0  # Where the last replacement ends.
        self.pieces: list[str] = []  # What has become of the text up to there.
        self.may_have_new_triggers = False
        self._tail = ""

    def replace(self, found: Found) -> None:
        self.pieces.append(self.whole[self.done : found.start] + found.stand_in)
        self.done, self._tail = found.stop, (self._tail + self.pieces[-1])[-CONTEXT:]
        sides = self.whole[max(found.start - 1, 0) : found.start] + self.whole[found.stop : found.stop + 1]
        self.may_have_new_triggers |= bool(_JOINING.search(sides))

    def before(self, place: int) -> str:
        """Give what will stand before a place in the result, with an escape at its end as a space."""
        before = (self._tail + self.whole[max(self.done, place - CONTEXT) : place])[-CONTEXT:]
        escape = _LAST_ESCAPE.search(before, len(before) - 6)
        return before[: escape.start()] + " " if escape else before

    def is_drawing(self, start: int, stop: int) -> bool:
        """Tell whether these digits are in an SVG path, where "1.5.25.5" is three numbers."""
        return bool(_BARE_FRACTION.search(self.before(start)) or _BARE_FRACTION.search(self.whole, stop, stop + 24))


def any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"
