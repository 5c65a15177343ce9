"""The objectives: causal, prefix, span corruption and fill in the middle.

Each is a pure function from documents and their seeds to documents with flags. `to_rows` makes rows of those.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask, offsets_of, places_of, spread
from formats.tokenizer import Tokenizer
from runner.data.order import Keys, derive_each, keyed, streams
from schemas.errors import SettingsError
from schemas.manifest import Kind
from schemas.run import RunState
from schemas.train import ObjectiveName, Packing, RowConfig

IGNORE = -100
_SPAN_SEPARATOR = "<span_sep>"
# The markers of the prefix, the suffix and the middle, as tokenizers spell them. One that has none gets the first.
_FIM_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
_MARKERS = 3
_FIM_LEAST_SEQ_LEN = 8
_ID_BITS = (1 << 32) - 1


class Row(NamedTuple):
    """A row without its padding. `lengths` are its segments'."""

    inputs: Ids
    targets: Int64
    lengths: list[int]
    prefix: Mask | None


class Seeds(NamedTuple):
    """For each document: its row's key, and its number in that row."""

    keys: Keys
    numbers: Int64

    @classmethod
    def of(cls, row_keys: Keys, counts: Int64) -> "Seeds":
        rows, numbers = spread(counts)
        return cls(row_keys[rows], numbers)


def to_rows(documents: Documents, counts: Int64, joined: bool) -> list[Row]:
    """Make rows of `counts` documents each, in which every token predicts the next.

    A document's last token does so only where the documents are `joined`, and a row's last never does.
    """
    inputs, targets = documents.tokens[:-1], documents.tokens[1:].astype(np.int64, copy=False)
    if documents.targets is not None:
        targets = np.where(documents.targets[1:], targets, IGNORE)
    prefix = documents.prefix
    first_documents = offsets_of(counts)
    row_starts, lengths = documents.offsets[first_documents], documents.lengths - (not joined)
    lengths[first_documents[1:] - 1] -= joined
    if not joined and len(documents) > len(counts):  # Some row has a document's last token inside it.
        is_input = np.ones(len(inputs), bool)
        is_input[documents.offsets[1:-1] - 1] = False
        inputs, targets, row_starts = inputs[is_input], targets[is_input], row_starts - first_documents
        prefix = None if prefix is None else prefix[:-1][is_input]
    rows, all_lengths = [], lengths.tolist()
    for start, (first, last) in zip(row_starts.tolist(), pairwise(first_documents.tolist()), strict=False):
        of_row = [length for length in all_lengths[first:last] if length]
        span = slice(start, start + sum(of_row))
        rows.append(Row(inputs[span], targets[span], of_row, None if prefix is None else prefix[span]))
    return rows


def _rearranged(tokens: Ids, added: Int64, starts: Int64, lengths: Int64) -> Int64:
    """Join runs of the tokens. A start from `len(tokens)` on takes from the `added` ids."""
    return np.concatenate([tokens, added], dtype=np.int64).take(places_of(starts, lengths))


class Geometry(NamedTuple):
    """A row takes `stride` new tokens, and reads `overlap` more for its last target. `slots` is a length's cost.

    A concat row also keeps `markers` places free for each document in it.
    """

    seq_len: int
    stride: int
    overlap: int
    slots: Callable[[Int64], Int64]
    markers: int = 0

    def pieces(self, lengths: Int64) -> Int64:
        """Count the rows that it takes to cover each run of tokens."""
        return -(-(lengths - self.overlap) // self.stride)


class Objective:
    """The causal objective, and the base of the others. Ids that an objective adds start at `first_extra_id`.

    An objective may move tokens and add its own, and reads only the low 32 bits of one: see `RowSet.traced_row`.
    """

    is_causal = True  # Else it has a prefix, which attends both ways.
    is_seeded = False
    marker_ids: Sequence[int] = ()  # The tokenizer's own that it puts among the text.
    adds_ids = False
    needs_document_edges = False  # Even in a concat row without a document mask.
    joins_documents = True  # In a concat row, a document's last token predicts the next one's first.

    def __init__(self, config: RowConfig, first_extra_id: int, tokenizer: Callable[[], Tokenizer]) -> None:
        """`tokenizer` loads the model's, which most objectives do not need."""
        self.config, self.first_extra_id = config, first_extra_id

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        """Refuse data or settings that this objective cannot serve."""

    def geometry(self) -> Geometry:
        return Geometry(self.config.seq_len, self.config.seq_len, 1, lambda lengths: lengths - 1)

    def unused_slots(self) -> float:
        """Give the mean number of a document's slots that stay padding."""
        return 0

    def extra_ids(self) -> int:
        return 0

    @staticmethod
    def first_extra_id_in(tokenizer: Tokenizer) -> int:
        """Find where the ids that it adds start, for a new model with this tokenizer."""
        return tokenizer.info.vocab_size

    @staticmethod
    def extra_tokens(tokenizer: Tokenizer, count: int) -> list[str]:
        """Name the ids that it adds to a tokenizer, where the model has `count` from `first_extra_id` on."""
        return []

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        """Change the documents of several rows. Each one's result depends on it and its seed alone."""
        return replace(documents, prefix=None)


class PrefixLM(Objective):
    """The prefix is the stored one, or else each document's first 1 to n - 1 tokens. No prefix token is a target."""

    is_causal = False
    is_seeded = True
    needs_document_edges = True

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        prefix = documents.prefix
        if prefix is None:
            choices = np.maximum(documents.lengths - 1, 1).astype(np.uint64)
            splits = 1 + (keyed(*seeds) % choices).astype(np.int64)
            prefix = np.arange(len(documents.tokens)) < np.repeat(documents.offsets[:-1] + splits, documents.lengths)
        return replace(documents, targets=documents.target_flags() & ~prefix, prefix=prefix)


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
        return tokenizer.engine.specials.get(_SPAN_SEPARATOR, size) if tokenizer.files else size

    @staticmethod
    def extra_tokens(tokenizer: Tokenizer, count: int) -> list[str]:
        return [_SPAN_SEPARATOR, *(f"<span_{number}>" for number in range(count - 1))]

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
        return Documents(_rearranged(documents.tokens, added, starts, lengths), sides.sum(1), is_target, ~is_target)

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


class FillInTheMiddle(Objective):
    """Fill in the middle (Bavarian et al. 2022), on tokens. A row has room for all its markers, and cuts no token."""

    is_seeded = True
    adds_ids = True
    needs_document_edges = True

    def __init__(self, config: RowConfig, first_extra_id: int, tokenizer: Callable[[], Tokenizer]) -> None:
        super().__init__(config, first_extra_id, tokenizer)
        loaded = tokenizer()
        self.marker_ids = _own_markers(loaded)
        self._markers = np.array(self.marker_ids or range(first_extra_id, first_extra_id + _MARKERS))
        self._bos, self._eos = (-1 if token is None else token for token in (loaded.info.bos_id, loaded.info.eos_id))

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        if kind != "text":
            raise SettingsError(
                f"--objective fim moves parts of text, and {dataset} holds examples. Use causal or prefix."
            )
        if self.config.seq_len < _FIM_LEAST_SEQ_LEN:
            raise SettingsError(
                f"--objective fim does not fit a row of {self.config.seq_len}. "
                f"Raise --seq-len to {_FIM_LEAST_SEQ_LEN} or more."
            )

    def geometry(self) -> Geometry:
        seq_len = self.config.seq_len
        return Geometry(seq_len, seq_len - _MARKERS, 1, lambda lengths: lengths - 1 + _MARKERS, _MARKERS)

    def unused_slots(self) -> float:
        return _MARKERS * (1 - self.config.fim_rate)

    def extra_ids(self) -> int:
        return 0 if self.marker_ids else _MARKERS

    @staticmethod
    def extra_tokens(tokenizer: Tokenizer, count: int) -> list[str]:
        return [] if _own_markers(tokenizer) else list(_FIM_SPELLINGS[0])

    def __call__(self, documents: Documents, seeds: Seeds) -> Documents:
        """Rearrange `fim_rate` of the documents. One token alone, which only links two rows, stays as it is.

        A text is cut at two places, each as likely as any other, and put in one of the paper's two orders. In the
        second, the prefix goes with the middle, so nothing stands between the first two markers.
        """
        chance, order, *cut_draws = keyed(seeds.keys, 4 * seeds.numbers + np.arange(4)[:, None])
        first, end = documents.offsets[:-1], documents.offsets[1:]
        start = first + (documents.tokens[first].astype(np.int64) & _ID_BITS == self._bos)
        stop = end - (documents.tokens[end - 1].astype(np.int64) & _ID_BITS == self._eos)
        is_drawn = np.array([draw < self.config.fim_rate * 2**64 for draw in chance.tolist()])
        is_chosen = is_drawn & (documents.lengths > 1) & (start < stop)
        start, stop = np.where(is_chosen, [start, stop], end)  # All of any other document lies before its text.

        cuts = np.array(cut_draws) % (stop - start + 1).astype(np.uint64)
        middle, suffix = start + np.sort(cuts.astype(np.int64), axis=0)
        middle = np.where(order % 2, middle, start)
        markers = [(np.full_like(first, len(documents.tokens) + number), is_chosen) for number in range(_MARKERS)]
        runs = [
            (first, start - first),
            markers[0],
            (start, middle - start),
            markers[1],
            (suffix, stop - suffix),
            markers[2],
            (middle, suffix - middle),
            (stop, end - stop),
        ]
        starts, lengths = (np.column_stack(column).ravel() for column in zip(*runs, strict=True))
        tokens = _rearranged(documents.tokens, self._markers, starts, lengths)
        return Documents(tokens, documents.lengths + _MARKERS * is_chosen)


def _own_markers(tokenizer: Tokenizer) -> list[int]:
    """Find the ids of the markers in a tokenizer that has all three."""
    vocabulary = tokenizer.engine.vocabulary if tokenizer.files else []
    for spelling in _FIM_SPELLINGS:
        if all(token in vocabulary for token in spelling):
            return list(map(vocabulary.index, spelling))
    return []


OBJECTIVES: dict[ObjectiveName, type[Objective]] = {
    "causal": Objective,
    "prefix": PrefixLM,
    "span": SpanCorruption,
    "fim": FillInTheMiddle,
}


def with_extra_tokens(tokenizer: Tokenizer, state: RunState) -> Tokenizer:
    """Give a run's tokenizer names for the ids that its objective added."""
    objective = OBJECTIVES[state.recipe.rows.objective]
    added = objective.extra_tokens(tokenizer, state.vocab_size - state.first_sentinel)
    return tokenizer.changed(add=added) if added else tokenizer
