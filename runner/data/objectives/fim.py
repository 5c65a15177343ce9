"""Fill in the middle (Bavarian et al. 2022), on tokens, for each document of a row."""

from collections.abc import Callable

import numpy as np

from formats.documents import Documents
from formats.tokenizer import Tokenizer
from runner.data.objectives.base import Geometry, Objective, Seeds, rearranged
from runner.data.order import keyed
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
        self._bos, self._eos = (-1 if token is None else token for token in (loaded.info.bos_id, loaded.info.eos_id))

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
        tokens = rearranged(documents.tokens, self._markers, starts, lengths)
        return Documents(tokens, documents.lengths + _MARKERS * is_chosen)


def _own_markers(tokenizer: Tokenizer) -> list[int]:
    """Find the ids of the markers in a tokenizer that has all three."""
    vocabulary = tokenizer.engine.vocabulary if tokenizer.files else []
    for spelling in _SPELLINGS:
        if all(token in vocabulary for token in spelling):
            return list(map(vocabulary.index, spelling))
    return []
