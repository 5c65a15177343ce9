"""Users' text in a form that can be shown: control characters spelled out, and tokens grouped by their role."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import groupby, repeat
from typing import Any, Literal

from schemas.results import Passage

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTEXT = 8  # Tokens that are decoded before a passage, since a decoder spaces a token by its neighbour.


def visible(text: str) -> str:
    """Spell the control characters of a text as escapes, apart from line feed and tab."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def printable(name: str) -> str:
    """Spell a file's name alike in every locale."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def passages(decode: Callable[[Any], str], tokens: Any, targets: Any, prefix: Any) -> list[Passage]:
    """Decode tokens in runs of one role. `prefix` may be None."""
    flags = zip(tokens, targets, repeat(False) if prefix is None else prefix, strict=False)
    roles = [_role(is_target, is_prefix) for _, is_target, is_prefix in flags]
    found, start = [], 0
    for role, run in groupby(roles):
        stop = start + len(list(run))
        context = max(start - _CONTEXT, 0)
        before = decode(tokens[context:start]).rstrip("\ufffd")
        text = decode(tokens[context:stop])
        if stop < len(roles):  # A character that a run leaves unfinished goes with the next.
            text = text.rstrip("\ufffd")
        found.append(Passage(role=role, text=text[len(before) :]))
        start = stop
    return found


def bracketed(parts: Iterable[Passage]) -> str:
    """Join passages into safe text, with the targets and the prefix in labelled brackets."""
    return visible("".join(part.text if part.role == "plain" else f"[{part.role}|{part.text}]" for part in parts))


def _role(is_target: bool, is_prefix: bool) -> Literal["target", "prefix", "plain"]:
    if is_prefix:
        return "prefix"
    return "target" if is_target else "plain"
