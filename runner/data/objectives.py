"""The objectives: pure functions from documents and a key to documents with flags, and from those to a row."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask
from runner.data.shuffle import derive, keyed, shuffled
from schemas.errors import SettingsError
from schemas.manifest import Kind
from schemas.train import ObjectiveName, Packing, RowConfig

IGNORE = -100
SPAN_SEPARATOR = "<span_sep>"


class Row(NamedTuple):
    """A row without its padding. `lengths` are its segments'."""

    inputs: Ids
    targets: Int64
    lengths: list[int]
    prefix: Mask | None


def to_row(documents: Documents, joined: bool) -> Row:
    """Have each token predict the next. A document's last does so only where the documents are `joined`."""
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


class Geometry(NamedTuple):
    """A row takes `stride` new tokens, and reads `overlap` more for its last target. `slots` is a length's cost."""

    seq_len: int
    stride: int
    overlap: int
    slots: Callable[[Int64], Int64]

    def pieces(self, lengths: Int64) -> Int64:
        """Count the rows that it takes to cover each run of tokens."""
        return -(-(lengths - self.overlap) // self.stride)


class Objective:
    """The causal objective, and the base of the others. Ids that an objective adds start at `first_extra_id`."""

    is_causal = True  # Else it has a prefix, which attends both ways, and each row is seeded.
    adds_ids = False
    needs_document_edges = False  # Even in a concat row without a document mask.
    joins_documents = True  # In a concat row, a document's last token predicts the next one's first.

    def __init__(self, config: RowConfig, first_extra_id: int) -> None:
        self.config, self.first_extra_id = config, first_extra_id

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        """Refuse data or settings that this objective cannot serve."""

    def geometry(self) -> Geometry:
        return Geometry(self.config.seq_len, self.config.seq_len, 1, lambda lengths: lengths - 1)

    def extra_ids(self) -> int:
        return 0

    @staticmethod
    def extra_tokens(count: int) -> list[str]:
        """Name the ids that it adds, for a tokenizer."""
        return []

    def __call__(self, documents: Documents, key: int) -> Documents:
        return replace(documents, prefix=None)


class PrefixLM(Objective):
    """The prefix is the stored one, or else each document's first 1 to n - 1 tokens. No prefix token is a target."""

    is_causal = False
    needs_document_edges = True

    def __call__(self, documents: Documents, key: int) -> Documents:
        prefix = documents.prefix
        if prefix is None:
            choices = np.maximum(documents.lengths - 1, 1).astype(np.uint64)
            splits = 1 + (keyed(key, np.arange(len(documents))) % choices).astype(np.int64)
            prefix = np.arange(len(documents.tokens)) < np.repeat(documents.offsets[:-1] + splits, documents.lengths)
        return replace(documents, targets=documents.target_flags() & ~prefix, prefix=prefix)


class SpanCorruption(Objective):
    """T5's objective for a non-causal decoder. It adds a separator to the vocabulary, and after it the sentinels."""

    is_causal = False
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
    def extra_tokens(count: int) -> list[str]:
        return [SPAN_SEPARATOR, *(f"<span_{number}>" for number in range(count - 1))]

    def __call__(self, documents: Documents, key: int) -> Documents:
        """Make each document: kept runs and sentinels, separator, then sentinels and noise runs, separator."""
        separator, inputs, targets = self.first_extra_id, [], []
        noise_counts, span_counts = self._counts(documents.lengths)
        entries = zip(documents.split(), noise_counts.tolist(), span_counts.tolist(), strict=True)
        for number, (tokens, noise, spans) in enumerate(entries):
            kept = _partition(len(tokens) - noise, spans, derive(key, number, 0))
            hidden = _partition(noise, spans, derive(key, number, 1))
            is_noise = np.repeat(np.tile([False, True], spans), np.stack([kept, hidden], axis=1).ravel())
            wide, sentinels = tokens.astype(np.int64), separator + 1 + np.arange(spans)
            inputs.append(np.insert(wide[~is_noise], np.cumsum(kept), sentinels))
            targets.append(np.insert(wide[is_noise], np.cumsum(hidden) - hidden, sentinels))
        return Documents.paired(*(Documents.of(side, np.int64, eos=separator) for side in (inputs, targets)))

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


OBJECTIVES: dict[ObjectiveName, type[Objective]] = {"causal": Objective, "prefix": PrefixLM, "span": SpanCorruption}


def _partition(total: int, parts: int, key: int) -> Int64:
    """Cut `total` into `parts` runs, each cut as likely as any other. No run is empty unless the total is 0."""
    cuts = np.sort(shuffled(key, max(total - 1, 0))[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
