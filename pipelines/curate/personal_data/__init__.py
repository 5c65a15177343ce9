"""Replaces emails, public IP addresses, phone numbers and keys with fixed stand-ins.

Each kind has a trigger, which RE2 finds in a whole batch, and a function that looks at the text around one trigger
and says what to replace. RE2 is fast and linear, but cannot look at a match's surroundings; Python's `re` can.
Time stays linear since a function reads a bounded stretch of text, or else only what its trigger has passed over.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.curate.personal_data.addresses import IP_TRIGGER, find_ip
from pipelines.curate.personal_data.emails import EMAIL_TRIGGER, find_email
from pipelines.curate.personal_data.keys import SECRET_TRIGGER, find_secret
from pipelines.curate.personal_data.masked_text import CONTEXT, OPENING, Found, MaskedText
from pipelines.curate.personal_data.phones import PHONE_HINT, PHONE_TRIGGER, find_phone

VERSION = 1  # Goes into a dataset's id. Raise it with any change to what is replaced.
_MOST_ROUNDS = 8  # Bounds the time for a chain in which each replacement frees the one before it.
_MARK = b"\xff"  # No UTF-8 has this byte.


class _Kind(NamedTuple):
    hint: str  # Chooses the lines that are read at all. It is found in each trigger.
    trigger: str
    find: Callable[[MaskedText, int], Found | None]  # Takes the place at which a trigger starts.


@functools.cache
def _for_bytes(pattern: str) -> str:
    """Spell a pattern's other characters as their UTF-8, since RE2 reads the texts as bytes."""
    pattern = pattern.replace("[０-９]", r"(?:\xef\xbc[\x90-\x99])")
    return "".join(chr(byte) if byte < 128 else f"\\x{byte:x}" for byte in pattern.encode())


_KINDS = {  # In the order of their replacement: a key may hold what looks like an email, and an email a phone number.
    "secret": _Kind(SECRET_TRIGGER, SECRET_TRIGGER, find_secret),
    "email": _Kind(EMAIL_TRIGGER, EMAIL_TRIGGER, find_email),
    "ip": _Kind(IP_TRIGGER, IP_TRIGGER, find_ip),
    "phone": _Kind(PHONE_HINT, PHONE_TRIGGER, find_phone),
}


def masked(texts: list[str], kinds: Sequence[str]) -> tuple[list[str], dict[str, list[int]]]:
    """Give the texts with stand-ins for these kinds, and for each kind the count of replacements in each text."""
    if unknown := sorted(set(kinds) - set(_KINDS)):
        raise ValueError(f"{unknown[0]!r} is none of {', '.join(_KINDS)}.")
    chosen = [kind for kind in _KINDS if kind in kinds]
    results, counts = list(texts), {kind: [0] * len(texts) for kind in kinds}
    if not chosen:
        return results, counts
    hint = "|".join(_KINDS[kind].hint for kind in chosen)
    cut = {number: _cut_at_lines(marked) for number, marked in _marked(texts, hint)}
    owners = [number for number, pieces in cut.items() for _ in pieces[1::2]]
    passages = [piece for pieces in cut.values() for piece in pieces[1::2]]
    changed = set()
    for (passage, kind), count in _mask_passages(passages, chosen).items():
        counts[kind][owners[passage]] += count
        changed.add(owners[passage])
    remaining = iter(passages)
    for number, pieces in cut.items():
        pieces[1::2] = itertools.islice(remaining, len(pieces) // 2)
        if number in changed:
            results[number] = "".join(pieces)
    return results, counts


def _marked(texts: list[str], trigger: str) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the UTF-8 of each text that has a trigger, with a mark before each trigger."""
    data = pa.array([text.encode("utf-8", "surrogatepass") for text in texts], pa.large_binary())
    marked = pc.replace_substring_regex(data, _for_bytes(trigger), _MARK + rb"\0")
    numbers = pc.indices_nonzero(pc.not_equal(pc.binary_length(marked), pc.binary_length(data)))
    return zip(numbers.to_pylist(), marked.take(numbers).to_pylist(), strict=True)


def _cut_at_lines(marked: bytes) -> list[str]:
    """Cut a text so that each second piece has the lines around some triggers. No other piece is read again."""
    borders, mark, margin = [0], marked.find(_MARK), 4 * CONTEXT
    while mark >= 0:
        start = marked.rfind(b"\n", borders[-1], max(mark - margin, 0))
        stop = marked.find(b"\n", mark + margin)
        if stop < 0 or marked.find(_MARK + b"-----", mark, stop) >= 0:  # A private key has any number of lines.
            stop = len(marked)
        if start < 0 and len(borders) > 1:
            borders[-1] = stop
        else:
            borders += [max(start, 0), stop]
        mark = marked.find(_MARK, stop - margin + 1) if stop < len(marked) else -1
    pieces = (marked[start:stop] for start, stop in itertools.pairwise([*borders, len(marked)]))
    return [piece.replace(_MARK, b"").decode("utf-8", "surrogatepass") for piece in pieces]


def _mask_passages(passages: list[str], kinds: list[str]) -> Counter[tuple[int, str]]:
    """Mask in place until nothing changes, since a replacement may free what stood next to it."""
    counts: Counter[tuple[int, str]] = Counter()
    pending = {kind: set(range(len(passages))) for kind in kinds}
    refused: dict[str, set[int]] = {kind: set() for kind in kinds}  # The passages with a trigger that was left alone.
    for kind in kinds * _MOST_ROUNDS:
        numbers, pending[kind] = sorted(pending[kind]), set()
        for place, marked in _marked([passages[number] for number in numbers], _KINDS[kind].trigger) if numbers else ():
            number, text = numbers[place], _replaced(marked, _KINDS[kind])
            if len(text.pieces) < marked.count(_MARK):
                refused[kind].add(number)
            if text.pieces:
                passages[number] = "".join([*text.pieces, text.whole[text.done :]])
                counts[number, kind] += len(text.pieces)
                for other in kinds:
                    if text.may_have_new_triggers or number in refused[other]:
                        pending[other].add(number)
    return counts


def _replaced(marked: bytes, kind: _Kind) -> MaskedText:
    pieces = [piece.decode("utf-8", "surrogatepass") for piece in marked.split(_MARK)]
    text = MaskedText("".join(pieces))
    for start in itertools.accumulate(map(len, pieces[:-1])):
        if opening := OPENING.match(text.whole, start):
            start = opening.end()
        if start >= text.done and (found := kind.find(text, start)):
            text.replace(found)
    return text
