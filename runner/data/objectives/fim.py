"""Fill in the middle (Bavarian et al. 2022), on tokens, for each document of a row."""

from collections.abc import Callable

import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer
from runner.data.objectives.base import Geometry, Objective
from runner.data.shuffle import keyed
from schemas.errors import SettingsError
from schemas.manifest import Kind
from schemas.train import Packing, RowConfig

# The markers of the prefix, the suffix and the middle, as tokenizers spell them. One that has none gets the first.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
_MARKERS = 3
_LEAST_SEQ_LEN = 8
_ID_BITS = (1 << 32) - 1


class FillInTheMiddle(Objective):
    """A row has room for the markers of all its documents, so no token is cut to make way for them."""

    is_seeded = True
    adds_ids = True
    needs_document_edges = True

    def __init__(self, config: RowConfig, first_extra_id: int, tokenizer: Callable[[], Tokenizer]) -> None:
        super().__init__(config, first_extra_id, tokenizer)
        loaded = tokenizer()
        self.marker_ids = _own_markers(loaded)
        self._markers = np.array(self.marker_ids or range(first_extra_id, first_extra_id + _MARKERS))
        self._bos, self._eos = loaded.info.bos_id, loaded.info.eos_id

    def check(self, kind: Kind, packing: Packing, dataset: str) -> None:
        if kind != "text":
            raise SettingsError(
                f"--objective fim moves parts of text, and {dataset} holds examples. Use causal or prefix."
            )
        if self.config.seq_len < _LEAST_SEQ_LEN:
            raise SettingsError(
                f"--objective fim does not fit a row of {self.config.seq_len}. "
                f"Raise --seq-len to {_LEAST_SEQ_LEN} or more."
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
        return [] if _own_markers(tokenizer) else list(_SPELLINGS[0])

    def __call__(self, documents: Documents, key: int) -> Documents:
        """Rearrange `fim_rate` of the documents. One token alone, which only links two rows, stays as it is."""
        draws = keyed(key, np.arange(4 * len(documents))).reshape(-1, 4).tolist()
        parts: list[Ids] = []
        lengths = documents.lengths.copy()
        for number, (tokens, (chance, *choices)) in enumerate(zip(documents.split(), draws, strict=True)):
            start = int(int(tokens[0]) & _ID_BITS == self._bos)
            stop = len(tokens) - (int(tokens[-1]) & _ID_BITS == self._eos)
            if len(tokens) > 1 and start < stop and chance < self.config.fim_rate * 2**64:
                parts += [tokens[:start], *self._rearranged(tokens[start:stop], *choices), tokens[stop:]]
                lengths[number] += _MARKERS
            else:
                parts.append(tokens)
        return Documents(np.concatenate(parts, dtype=np.int64), lengths)

    def _rearranged(self, text: Ids, order: int, one_cut: int, other_cut: int) -> list[Ids]:
        """Cut a text at two places, each as likely as any other, and put it in one of the paper's two orders."""
        start, stop = sorted([one_cut % (len(text) + 1), other_cut % (len(text) + 1)])
        prefix, middle, suffix = text[:start], text[start:stop], text[stop:]
        markers = self._markers
        if order % 2:
            return [markers[:1], prefix, markers[1:2], suffix, markers[2:], middle]
        return [markers[:2], suffix, markers[2:], prefix, middle]


def _own_markers(tokenizer: Tokenizer) -> list[int]:
    """Find the ids of the markers in a tokenizer that has all three."""
    vocabulary = tokenizer.engine.vocabulary if tokenizer.files else []
    for spelling in _SPELLINGS:
        if all(token in vocabulary for token in spelling):
            return list(map(vocabulary.index, spelling))
    return []
