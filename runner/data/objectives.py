"""The objectives: pure functions from documents and a key to documents with flags, and from those to a row."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask
from runner.data.shuffle import derive, keyed, shuffled

IGNORE = -100


class Row(NamedTuple):
    """A row without its padding. `lengths` are its segments'."""

    inputs: Ids
    targets: Int64
    lengths: list[int]
    prefix: Mask | None


def to_row(documents: Documents, joined: bool) -> Row:
    """Each token predicts the next. A document's last does so only where the documents are `joined`, as in concat."""
    is_input, is_next = np.ones((2, len(documents.tokens)), bool)
    is_input[-1 if joined else documents.offsets[1:] - 1] = False
    is_next[0 if joined else documents.offsets[:-1]] = False
    targets = documents.tokens[is_next].astype(np.int64)
    if documents.targets is not None:
        targets[~documents.targets[is_next]] = IGNORE
    lengths = (documents.lengths - (not joined)).tolist()
    lengths[-1] -= joined
    prefix = None if documents.prefix is None else documents.prefix[is_input]
    return Row(documents.tokens[is_input], targets, [length for length in lengths if length], prefix)


def causal(documents: Documents) -> Documents:
    return replace(documents, prefix=None)


def prefix_lm(documents: Documents, key: int) -> Documents:
    """The stored prefix, or else each document's first 1 to n - 1 tokens. No prefix token is a target."""
    prefix = documents.prefix
    if prefix is None:
        choices = np.maximum(documents.lengths - 1, 1).astype(np.uint64)
        splits = 1 + (keyed(key, np.arange(len(documents))) % choices).astype(np.int64)
        prefix = np.arange(len(documents.tokens)) < np.repeat(documents.offsets[:-1] + splits, documents.lengths)
    return replace(documents, targets=documents.target_flags() & ~prefix, prefix=prefix)


@dataclass(frozen=True)
class SpanCorruption:
    """T5's objective for a non-causal decoder. The sentinels follow the separator in the vocabulary."""

    density: float
    mean_span: float
    separator: int

    def counts(self, raw: Int64) -> tuple[Int64, Int64]:
        """The noise tokens and the spans in texts of these lengths."""
        noise = np.clip(np.rint(raw * self.density), 1, np.maximum(raw - 1, 1)).astype(np.int64)
        spans = np.clip(np.rint(noise / self.mean_span), 1, np.maximum(np.minimum(noise, raw - noise), 1))
        return noise, spans.astype(np.int64)

    def slots(self, raw: Int64) -> Int64:
        """The places in a row that each takes: a sentinel twice for each span, two separators, less the shift."""
        return raw + 2 * self.counts(raw)[1] + 1

    def most_raw(self, seq_len: int) -> int:
        return bisect_right(range(1, seq_len + 1), seq_len, key=lambda raw: int(self.slots(np.array([raw]))[0]))

    def __call__(self, documents: Documents, key: int) -> Documents:
        """Each document becomes: kept runs and sentinels, separator, then sentinels and noise runs, separator."""
        inputs, targets = [], []
        counts = zip(documents.split(), *(own.tolist() for own in self.counts(documents.lengths)), strict=True)
        for number, (tokens, noise, spans) in enumerate(counts):
            kept = _partition(len(tokens) - noise, spans, derive(key, number, 0))
            hidden = _partition(noise, spans, derive(key, number, 1))
            is_noise = np.repeat(np.tile([False, True], spans), np.stack([kept, hidden], axis=1).ravel())
            wide, sentinels = tokens.astype(np.int64), self.separator + 1 + np.arange(spans)
            inputs.append(np.insert(wide[~is_noise], np.cumsum(kept), sentinels))
            targets.append(np.insert(wide[is_noise], np.cumsum(hidden) - hidden, sentinels))
        return Documents.paired(*(Documents.of(side, np.int64, eos=self.separator) for side in (inputs, targets)))


def _partition(total: int, parts: int, key: int) -> Int64:
    """`total` in `parts` runs, each cut as likely as any other. No run is empty unless the total is 0."""
    cuts = np.sort(shuffled(key, max(total - 1, 0))[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
