"""Compare a template's own text by units: tokens, tags, words and single characters. No match ends inside one."""

import re
from collections.abc import Sequence

from formats.tokenizer.engines import Engine

_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]"
_SPACES = re.compile(r"\s*")


class Units:
    def __init__(self, engine: Engine) -> None:
        self._tag = re.compile(_TAG)
        tags = (token for token in engine.vocabulary if token and token[0] in "<[" and self._tag.fullmatch(token))
        self._tokens = {*tags, *(token for token in engine.specials if len(token) > 1 and not token.isspace())}
        others = sorted((token for token in self._tokens if not self._tag.fullmatch(token)), key=len, reverse=True)
        self._unit = re.compile("|".join([*map(re.escape, others), _TAG, r"\w+", "."]), re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._unit.findall(text)

    def is_token(self, unit: str) -> bool:
        """Tell whether a unit is a special token, or a tag that the vocabulary has whole."""
        return unit in self._tokens

    def is_tag(self, unit: str) -> bool:
        """Tell whether a unit is a token, or looks like one."""
        return unit in self._tokens or bool(self._tag.fullmatch(unit))

    def next_after_spaces(self, text: str, position: int) -> tuple[str, int]:
        """Give the first unit from a position on that is no space, and where it ends."""
        spaces = _SPACES.match(text, position)
        unit = self._unit.match(text, spaces.end() if spaces else position)
        return (unit[0], unit.end()) if unit else ("", position)

    def follow(self, units: Sequence[str], text: str, position: int) -> tuple[int, int]:
        """Follow units along a text, past differences in spacing. Give how many were passed, and the place reached."""
        for number, unit in enumerate(units):
            if unit.isspace():
                position += text.startswith(unit, position)
                continue
            found, end = self.next_after_spaces(text, position)
            if found != unit:
                return number, position
            position = end
        return len(units), position


def shared_start(first: Sequence[str], *others: Sequence[str]) -> list[str]:
    shared = []
    for unit, *rest in zip(first, *others, strict=False):
        if any(other != unit for other in rest):
            break
        shared.append(unit)
    return shared


def shared_end(*sequences: Sequence[str]) -> list[str]:
    return shared_start(*(sequence[::-1] for sequence in sequences))[::-1]


def without_last_spaces(units: Sequence[str]) -> list[str]:
    kept = list(units)
    while kept and kept[-1].isspace():
        kept.pop()
    return kept


def endings(units: Sequence[str]) -> list[str]:
    """List the texts that end as these units do, from the longest to the shortest that is not blank."""
    texts = ("".join(units[start:]) for start in range(max(len(units) - 64, 0), len(units)))
    return [text for text in texts if text.strip()]
