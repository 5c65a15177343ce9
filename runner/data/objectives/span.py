"""Span corruption."""

from bisect import bisect_right

import numpy as np

from formats.documents import Documents, Int64
from formats.tokenizer import Tokenizer
from runner.data.objectives.base import Geometry, Objective
from runner.data.shuffle import derive, shuffled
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


def _partition(total: int, parts: int, key: int) -> Int64:
    """Cut `total` into `parts` runs, each cut as likely as any other. No run is empty unless the total is 0."""
    cuts = np.sort(shuffled(key, max(total - 1, 0))[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
