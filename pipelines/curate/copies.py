"""Find the documents that copy a held-out text, as opposed to those that share a sentence with it.

A document copies one if it has the same text, or if it quotes it, as `--decontaminate` defines that, and they share 50
words in a row or three quarters of the shorter one's words. So `--decontaminate-whole` removes all that this finds.

Any large crawl shares a sentence with any held-out text, and that hardly moves a mean over its bytes.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from formats.documents import places_of
from pipelines.curate.benchmark_items import StoredBenchmarks
from pipelines.curate.compiled import ODD, Hashes
from pipelines.curate.contamination import QUOTE_WORDS
from pipelines.curate.text.reading import Reading
from pipelines.curate.text.words import WordHashes

PASSAGE_WORDS, COPIED_SHARE = 50, 0.75
_MOST_OWNERS = 8  # A run that more held-out documents have does not show which of them is copied.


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
        self._benchmarks, (words, edges) = benchmarks, benchmarks.words
        lengths = np.diff(edges)
        lines = np.array([benchmarks.item(text).line for text in range(len(lengths))], np.int64)
        runs = (lengths - QUOTE_WORDS + 1).clip(0)
        hashes, owners = _run_hashes(words)[places_of(edges[:-1], runs)], np.repeat(lines, runs)
        self._sizes = np.bincount(lines, lengths)
        self._pairs, distinct = np.unique(hashes + owners.astype(np.uint64), return_index=True)
        distinct = distinct[hashes[distinct].argsort()]
        self._hashes, self._owners = hashes[distinct], owners[distinct]

    def copies(self, reading: Reading) -> Iterator[tuple[int, int]]:
        """Yield the number of each text that is a copy, with the line of its original."""
        equal, words = dict(self._benchmarks.equal_items(reading)), reading.words
        yield from ((number, item.line) for number, item in equal.items())
        quoted = self._benchmarks.index.quoted_texts(words, np.arange(len(words.edges) - 1))
        for number in sorted({*np.flatnonzero(quoted >= 0).tolist()} - equal.keys()):
            own = words.hashes[words.edges[number] : words.edges[number + 1]]
            hashes, line = _run_hashes(own), self._benchmarks.item(quoted[number]).line
            if self._sizes[line] < QUOTE_WORDS:  # Such a text is quoted only with all its words.
                yield number, line
                continue
            originals = (each for each in (*self._likeliest(hashes), line) if self._is_copy(hashes, len(own), each))
            yield from ((number, original) for original in islice(originals, 1))

    def _likeliest(self, hashes: Hashes) -> list[int]:
        """List the few held-out documents that have most of some runs."""
        starts = self._hashes.searchsorted(hashes)
        counts = self._hashes.searchsorted(hashes, "right") - starts
        owners = self._owners[places_of(starts, counts * (counts <= _MOST_OWNERS))]
        lines, votes = np.unique(owners, return_counts=True)
        return list(lines[np.argsort(-votes, kind="stable")[:_MOST_OWNERS]].tolist())

    def _is_copy(self, hashes: Hashes, words: int, line: int) -> bool:
        pairs = hashes + np.uint64(line)
        places = np.flatnonzero(self._pairs.searchsorted(pairs, "right") > self._pairs.searchsorted(pairs))
        if not len(places):
            return False
        shared = QUOTE_WORDS + np.diff(places).clip(max=QUOTE_WORDS).sum()
        in_a_row = np.diff(np.flatnonzero(np.diff(places, prepend=-2, append=-2) != 1)).max() + QUOTE_WORDS - 1
        return bool(in_a_row >= PASSAGE_WORDS or shared >= COPIED_SHARE * min(words, self._sizes[line]))
