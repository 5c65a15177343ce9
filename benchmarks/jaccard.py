"""python -m benchmarks.jaccard CORPUS DATASET: judge a dataset's drops by the raw texts' exact Jaccard similarity.

It shares no code with the deduplication. Its memory is about twice the corpus.
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

import tokenmill

Shingles = NDArray[Any]

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}"
_WORD = regex.compile(rf"(?V1)[{_CJK}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_CJK}]]+")
_SPACED = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))
_ALIKE, _UNLIKE = 0.8, 0.7


def shingles_of(text: str) -> Shingles:
    """Hash each distinct run of 5 words. A shorter text has one shingle, which is all of it."""
    spaced = text.casefold().encode().translate(_SPACED).decode()
    found = spaced.split() if spaced.isascii() else _WORD.findall(spaced)  # The same words, ten times as fast.
    words = np.fromiter(map(hash, found), np.int64)
    if len(words) < 5:
        return np.array([hash(text)])
    runs = np.zeros(len(words) - 4, np.int64)
    for step in range(5):
        runs = runs * 1_000_003 + words[step : len(runs) + step]
    runs.sort()
    return np.compress(np.append(True, runs[1:] != runs[:-1]), runs)


def jaccard(one: Shingles, other: Shingles) -> float:
    shared = int(np.count_nonzero(one.take(np.searchsorted(one, other), mode="clip") == other))
    return shared / (len(one) + len(other) - shared)


def with_an_earlier_like(documents: list[Shingles]) -> set[int]:
    """Find all documents that an earlier one is like. Two such share one of the rarest fifth of each one's shingles."""
    everything = np.concatenate(documents)
    everything.sort()
    repeated, counts = np.unique(everything[1:][everything[1:] == everything[:-1]], return_counts=True)
    del everything
    holders: dict[int, list[int]] = defaultdict(list)
    found = set()
    for number, shingles in enumerate(documents):
        places = np.minimum(np.searchsorted(repeated, shingles), len(repeated) - 1)
        others = np.where(repeated[places] == shingles, counts[places], 0)
        rarest = np.argsort(others, kind="stable")[: len(shingles) - math.floor(_ALIKE * len(shingles)) + 1]
        shared = shingles[rarest[others[rarest] > 0]].tolist()
        candidates = {earlier for shingle in shared for earlier in holders[shingle]}
        sized = (
            other
            for other in map(documents.__getitem__, candidates)
            if _ALIKE <= len(other) / len(shingles) <= 1 / _ALIKE
        )
        if any(jaccard(shingles, other) >= _ALIKE for other in sized):
            found.add(number)
        for shingle in shared:
            holders[shingle].append(number)
    return found


def main(corpus: str, url: str) -> None:
    numbers, documents = dict[tuple[str, int], int](), list[Shingles]()
    for path in sorted(Path(corpus).glob("*.jsonl")):
        for line, record in enumerate(path.read_bytes().splitlines(), 1):
            numbers[path.name, line] = len(documents)
            documents.append(shingles_of(json.loads(record)["text"]))
    drops = [drop for drop in tokenmill.drops(url) if drop.twin]
    twins = {numbers[drop.file, drop.line]: numbers[drop.twin.file, drop.twin.line] for drop in drops if drop.twin}
    alike = with_an_earlier_like(documents)
    unlike = sum(jaccard(documents[number], documents[twin]) < _UNLIKE for number, twin in twins.items())
    print(json.dumps({"alike": len(alike), "found": len(alike & twins.keys()), "drops": len(twins), "unlike": unlike}))


if __name__ == "__main__":
    main(*sys.argv[1:])
