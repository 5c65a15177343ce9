"""Find the documents that copy a held-out text, as opposed to those that share a sentence with it.

A document copies one if it quotes it, as `--decontaminate` defines that, and they also share 50 words in a row or half
the words of the shorter. So `--decontaminate` always removes what this finds.
"""

from collections.abc import Iterator

import numpy as np

from formats.documents import Int64, places_of
from pipelines.curate.benchmark_items import StoredBenchmarks
from pipelines.curate.compiled import ODD, Hashes
from pipelines.curate.contamination import LEAST_WORDS, QUOTE_WORDS
from pipelines.curate.text.words import WordHashes, Words

PASSAGE_WORDS = 50


def _run_hashes(words: WordHashes) -> Hashes:
    """Hash each run of words that is as long as a quote."""
    hashes = np.zeros(max(len(words) - QUOTE_WORDS + 1, 0), np.uint64)
    for place in range(QUOTE_WORDS):
        hashes += words[place : place + len(hashes)]
        hashes *= ODD
    return hashes


class CopyFinder:
    """A held-out document is known by its line in the file that the `benchmarks` were read from."""

    def __init__(self, benchmarks: StoredBenchmarks) -> None:
        self._benchmarks = benchmarks
        starts, stops, texts, _ = benchmarks.phrases
        lines = np.array([benchmarks.item(text).line for text in texts.tolist()], np.int64)
        self._sizes = np.bincount(lines, stops - starts)
        runs = (stops - starts - QUOTE_WORDS + 1).clip(0)
        self._hashes, firsts = np.unique(_run_hashes(benchmarks.words)[places_of(starts, runs)], return_index=True)
        self._lines = np.repeat(lines, runs)[firsts]

    def copies(self, words: Words) -> Iterator[tuple[int, int]]:
        """Yield the number of each text that is a copy, with the line of its original."""
        quoted = self._benchmarks.index.quoted_texts(words, np.arange(len(words.edges) - 1))
        for number in np.flatnonzero(quoted >= 0).tolist():
            own = words.hashes[words.edges[number] : words.edges[number + 1]]
            line, shared, longest = self._overlap(own, self._benchmarks.item(quoted[number]).line)
            if longest >= PASSAGE_WORDS or 2 * shared >= min(len(own), self._sizes[line]):
                yield number, line

    def _overlap(self, words: WordHashes, quoted_line: int) -> tuple[int, int, int]:
        """Find the held-out document that shares most, and count the shared words: all, and the most in a row."""
        hashes = _run_hashes(words)
        found = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        places: Int64 = np.flatnonzero(self._hashes[found] == hashes) if len(self._hashes) else found[:0]
        if not len(places):  # It has all of a text that is shorter than a quote.
            return quoted_line, LEAST_WORDS, LEAST_WORDS
        lines = self._lines[found[places]]
        distinct, counts = np.unique(lines, return_counts=True)
        line = int(distinct[counts.argmax()])
        shared = QUOTE_WORDS + np.diff(places[lines == line]).clip(max=QUOTE_WORDS).sum()
        breaks = np.flatnonzero(np.diff(places, prepend=-2, append=-2) != 1)
        return line, int(shared), int(np.diff(breaks).max()) + QUOTE_WORDS - 1
