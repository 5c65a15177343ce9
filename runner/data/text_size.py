"""How much text a batch's targets spell, by which the losses of different tokenizers compare."""

from collections.abc import Sequence

import numpy as np

from formats.tokenizer import Tokenizer
from formats.tokenizer.spelling import spelling_of
from runner.data.batch import PaddedRows
from runner.data.objectives import IGNORE


class TextSize:
    """Special tokens and an objective's markers spell nothing, and nor does a space that a tokenizer puts first."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Sequence[int]) -> None:
        spelling = spelling_of(tokenizer) if tokenizer.files else None
        pieces = [*(spelling.pieces if spelling else ()), b""]  # The last stands for all ids beyond.
        self._sizes = np.array(list(map(len, pieces)))
        self._sizes.put(marker_ids, 0, mode="clip")
        self._is_special, self._may_add_space = np.zeros((2, len(pieces)), bool)
        if spelling and spelling.adds_space:
            self._is_special[spelling.specials] = True
            self._may_add_space[:] = [piece.startswith(b" ") for piece in pieces]

    def of(self, rows: PaddedRows) -> int:
        """Count the bytes of UTF-8."""
        is_target = rows.targets != IGNORE
        inputs, targets = rows.inputs[is_target], rows.targets[is_target]
        added_spaces = self._is_special.take(inputs, mode="clip") & self._may_add_space.take(targets, mode="clip")
        return int(self._sizes.take(targets, mode="clip").sum() - added_spaces.sum())
