"""The examples in training. Their pairs of tokens lie in a temporary file, and memory holds 300 bytes for each."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Ids, Int64, Mask, offsets_of
from formats.storage.faults import reporting
from pipelines.curate.batch import text_reader_for
from pipelines.curate.compiled import kernel, longest_run
from pipelines.curate.scoring.linear import (
    START,
    Slots,
    fill_slots,
    inner_range,
    special_flags,
    specials_of,
)
from pipelines.curate.signatures import EXACT_SIZE, signatures_of
from pipelines.curate.text.reading import Reading
from pipelines.curate.text.texts import checked_tokens
from pipelines.learn.scorer.sources import Source, evenly
from schemas.reporter import Progress, Reporter

_LEAST_BITS, _MOST_BITS = 12, 19  # With 20, scoring is a tenth slower, for 0.002 more AUC from 160,000 examples.
_BATCH_PAIRS = 1 << 19
_PAIR_BYTES = 8
_EXCERPTS, _EXCERPT_EDGE = 3000, 512  # For the report: so many documents, with so many tokens from each end.


class Pairs(NamedTuple):
    """Some examples by their `numbers`. Between two `offsets`, `features` has the slot and the token of each pair."""

    numbers: Int64
    offsets: Int64
    features: Slots


class Examples:
    """Each has its `values`, its `lengths` in tokens, a hash of its tokens, and a MinHash of 8-bit values.

    A feature is the place of a weight: a pair's slot, or 2^`bits` plus a token. `excerpts` has the tokens of a few
    examples, with `START` before each.
    """

    def __init__(
        self, sample: Sequence[tuple[Source, float]], file: IO[bytes], chance: np.random.Generator, reporter: Reporter
    ) -> None:
        """Read a share of each source."""
        tokens = round(sum(source.size.tokens * share for source, share in sample))
        self.bits = min(max(tokens.bit_length() + 1, _LEAST_BITS), _MOST_BITS)
        self.vocab_size = max(source.dataset.manifest.tokenizer.vocab_size for source, _ in sample)
        self._file, progress = file, Progress(reporter, "Reading", 2 * tokens)
        rows, excerpts = list[tuple[NDArray[np.generic], ...]](), list[Ids]()
        for source, share in sample:
            tokenizer, kind = source.dataset.tokenizer, source.dataset.manifest.kind
            is_special = special_flags(specials_of(tokenizer), tokenizer.info.vocab_size)
            reader = text_reader_for(tokenizer)
            is_shown = evenly(min(_EXCERPTS / len(sample) / (share * source.size.documents), 1), chance)
            for documents, values in source.sample(share, chance):
                ids = checked_tokens(documents, len(is_special))
                features, counts, ranges = _distinct_pairs(ids, documents.offsets, is_special, self.bits)
                with reporting("write to", tempfile.gettempdir()):
                    file.write(features.data)
                signatures = signatures_of(Reading(documents, reader), "near" if tokenizer.files else "exact", kind)
                hashes = signatures[:, :4].copy().view(np.uint64).ravel()
                rows.append((values, documents.lengths, counts, hashes, signatures[:, EXACT_SIZE:].astype(np.uint8)))
                shown = ranges[list(islice(is_shown, len(documents)))].tolist()
                excerpts += [_excerpt(ids[start:stop]) for start, stop in shown]
                progress.advance(2 * len(ids))
        with reporting("write to", tempfile.gettempdir()):
            file.flush()
        self.values, self.lengths, self._counts, self.hashes, self.minhashes = map(
            np.concatenate, zip(*rows or [_NO_ROWS], strict=True)
        )
        self._starts = offsets_of(self._counts) * _PAIR_BYTES
        self.excerpts: Slots = np.concatenate([np.empty(0, np.uint32), *excerpts])

    def __len__(self) -> int:
        return len(self.values)

    @property
    def features(self) -> int:
        return (1 << self.bits) + self.vocab_size

    def size_of(self, numbers: Int64) -> int:
        return int(self._counts[numbers].sum()) * _PAIR_BYTES

    def batches(self, numbers: Int64) -> Iterator[Pairs]:
        """Read some examples, in that order."""
        sums = self._counts[numbers].cumsum()
        for some in np.split(numbers, np.flatnonzero(np.diff(sums // _BATCH_PAIRS)) + 1):
            counts = self._counts[some]
            places = (counts * _PAIR_BYTES).tolist(), self._starts[some].tolist()
            content = bytearray().join(map(os.pread, repeat(self._file.fileno()), *places))
            yield Pairs(some, 2 * offsets_of(counts), np.frombuffer(content, np.uint32))


_NO_ROWS = np.empty(0), *np.empty((2, 0), np.int64), np.empty(0, np.uint64), np.empty((0, 0), np.uint8)


def _excerpt(tokens: Ids) -> Ids:
    parts = [tokens] if len(tokens) <= 2 * _EXCERPT_EDGE else [tokens[:_EXCERPT_EDGE], tokens[-_EXCERPT_EDGE:]]
    return np.concatenate([np.array([START], np.uint32), *parts])


@kernel
def _distinct_pairs(all_tokens: Ids, offsets: Int64, is_special: Mask, bits: int) -> tuple[Slots, Int64, Int64]:
    """Give the features of all documents, and for each the number of its pairs and the range of its tokens."""
    features, size = np.empty(2 * len(all_tokens), np.uint32), 0
    counts, ranges = np.empty(len(offsets) - 1, np.int64), np.empty((len(offsets) - 1, 2), np.int64)
    slots, last_places = np.empty(longest_run(offsets), np.uint32), np.empty(1 << bits, np.uint32)
    for document in range(len(counts)):
        start, stop = inner_range(all_tokens, offsets[document], offsets[document + 1], is_special)
        tokens, size_before = all_tokens[start:stop], size
        fill_slots(tokens, bits, slots)
        for place in range(len(tokens)):
            last_places[slots[place]] = place
        for place in range(len(tokens)):
            features[size], features[size + 1] = slots[place], (1 << bits) + tokens[place]
            size += 2 * (last_places[slots[place]] == place)
        counts[document], ranges[document, 0], ranges[document, 1] = (size - size_before) // 2, start, stop
    return features[:size], counts, ranges
