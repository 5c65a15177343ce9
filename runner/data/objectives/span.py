"""Span corruption."""

from bisect import bisect_right
from itertools import pairwise

import numpy as np

from formats.documents import Documents, Int64, offsets_of, spread
from formats.tokenizer import Tokenizer
from runner.data.objectives.base import Geometry, Objective, Seeds, rearranged
from runner.data.order import Keys, derive_each, streams
from schemas.errors import SettingsError
from schemas.manifest import Kind
from schemas.train import Packing

_SEPARATOR = "<span_sep>"


class SpanCorruption(Objective):
    """T5's objective for a non-causal decoder. It adds a separator to the vocabulary, and after it the sentinels."""

    is_causal = False
    is_seeded = True
    adds_ids = True
    joins_documents = False

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        if kind != "text":
            raise SettingsError(
                f"--objective span hides parts of text, and {dataset} holds examples. Use causal or prefix."
            )
        if self.config.document_mask and packing == "concat":
            raise SettingsError(
                "A concat row under --objective span is one text. To keep documents apart, use --packing whole."
            )
        if self._most_raw() < 2:
            raise SettingsError(
                f"--objective span does not fit a row of {self.config.seq_len}. Raise --seq-len to 16 or more."
            )

    def geometry(self) -> Geometry:
        return Geometry(self.config.seq_len, self._most_raw(), 0, self._slots)

    def extra_ids(self) -> int:
        _, spans = self._counts(np.array([self._most_raw()]))
        return 1 + int(spans[0])

    @staticmethod
    def first_extra_id_in(tokenizer: Tokenizer) -> int:
        """Start above the vocabulary, unless an export has added the ids to it."""
        size = tokenizer.info.vocab_size
        return tokenizer.engine.specials.get(_SEPARATOR, size) if tokenizer.files else size

    @staticmethod
    def extra_tokens(tokenizer: Tokenizer, count: int) -> list[str]:
        return [_SEPARATOR, *(f"<span_{number}>" for number in range(count - 1))]

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        """Make each document: kept runs and sentinels, separator, then sentinels and noise runs, separator."""
        noise, spans = self._counts(documents.lengths)
        kept = _partitions(documents.lengths - noise, spans, derive_each(*seeds, 0))
        hidden = _partitions(noise, spans, derive_each(*seeds, 1))
        kept_starts = offsets_of(kept + hidden)[:-1]

        # Each side of a document has two runs for each span, and a separator. All runs start out as separators.
        owners, numbers = spread(spans)
        first_runs, separator = offsets_of(4 * spans + 2), len(documents.tokens)
        starts, lengths = np.full(first_runs[-1], separator), np.ones(first_runs[-1], np.int64)
        in_input = first_runs[owners] + 2 * numbers
        in_target = in_input + 2 * spans[owners] + 1
        starts[in_input], lengths[in_input] = kept_starts, kept
        starts[in_input + 1] = starts[in_target] = separator + 1 + numbers
        starts[in_target + 1], lengths[in_target + 1] = kept_starts + kept, hidden

        added = self.first_extra_id + np.arange(spans.max() + 1)
        sides = np.column_stack([documents.lengths - noise, noise]) + spans[:, None] + 1
        is_target = np.repeat(np.tile([False, True], len(documents)), sides.ravel())
        return Documents(rearranged(documents.tokens, added, starts, lengths), sides.sum(1), is_target, ~is_target)

    def _counts(self, raw: Int64) -> tuple[Int64, Int64]:
        """Count the noise tokens and the spans in texts of these lengths."""
        noise = np.clip(np.rint(raw * self.config.noise_density), 1, np.maximum(raw - 1, 1)).astype(np.int64)
        most_spans = np.maximum(np.minimum(noise, raw - noise), 1)
        return noise, np.clip(np.rint(noise / self.config.mean_span), 1, most_spans).astype(np.int64)

    def _slots(self, raw: Int64) -> Int64:
        """Count each text's places in a row: a sentinel twice for each span, two separators, less the shift."""
        return raw + 2 * self._counts(raw)[1] + 1

    def _most_raw(self) -> int:
        """Find the longest text that fits a row."""
        seq_len = self.config.seq_len
        return bisect_right(range(1, seq_len + 1), seq_len, key=lambda raw: int(self._slots(np.array([raw]))[0]))


def _partitions(totals: Int64, parts: Int64, keys: Keys) -> Int64:
    """Cut each total into its number of parts, and list their lengths. No part is empty unless its total is 0.

    Each place for a cut draws a number, and the lowest draws win, so each cut is as likely as any other.
    """
    edges = offsets_of(totals)
    draws = streams(keys, totals)
    cuts = [edges]
    for (start, stop), count in zip(pairwise(edges.tolist()), (parts - 1).tolist(), strict=True):
        if count:
            cuts.append(draws[start : stop - 1].argpartition(count - 1)[:count] + (start + 1))
    ordered: Int64 = np.sort(np.concatenate(cuts))
    return ordered[1:] - ordered[:-1]
