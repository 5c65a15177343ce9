"""Learn the merges with rustbpe."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import rustbpe

from pipelines.learn.vocabulary.passages import character_start
from pipelines.learn.vocabulary.pattern import for_trainer
from schemas.errors import SettingsError
from schemas.reporter import Progress, Reporter
from schemas.units import format_size

_BLOCK = 256  # Bytes. A merge takes time for the whole of each word that has its pair, so long runs are cut.
_BATCH = 4096  # Passages.


def learn_tokens(
    passages: Sequence[bytes], vocab_size: int, pattern: str, specials: Sequence[str], reporter: Reporter
) -> list[bytes]:
    """Give the bytes and the merged tokens in the order of their ids, leaving room for the special tokens."""
    size = sum(map(len, passages))
    progress = Progress(reporter, "Counting words", size)
    # Text is cut within each spelling, so that no merge makes a second token with a special one's name.
    spellings = (f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in specials if token.isascii())
    spelled = re.compile("|".join(spellings).encode() or b"(?!)")

    def texts() -> Iterator[str]:
        for number, passage in enumerate(passages):
            cuts = [found.end() for found in spelled.finditer(passage)]
            if len(passage) >= 2 * _BLOCK:
                cuts = sorted(cuts + _cuts_in_runs(passage))
            yield from (passage[start:stop].decode() for start, stop in pairwise([0, *cuts, len(passage)]))
            if number % _BATCH == 0:
                progress.advance(sum(map(len, passages[number : number + _BATCH])))

    trainer = rustbpe.Tokenizer()
    try:
        trainer.train_from_iterator(texts(), vocab_size - len(specials), _BATCH, for_trainer(pattern))
    except BaseException as error:
        if "regex match failed" not in str(error):
            raise
        raise SettingsError(
            "--split-pattern backtracks too far on some of the text. Take out any repeat within a repeat."
        ) from None
    tokens: list[bytes] = [token for token, _ in trainer.get_mergeable_ranks()]
    if (most := len(tokens) + len(specials)) < vocab_size:
        raise SettingsError(
            f"The {format_size(size)} of text to train on give only {most:,} ids, not {vocab_size:,}. Give more "
            f"text (more inputs, or a larger --sample-size if that was the limit), or --vocab-size {most} or less."
        )
    return tokens


def _cuts_in_runs(passage: bytes) -> list[int]:
    """Cut before each block that has no white space or nothing else."""
    blocks = np.frombuffer(passage, np.uint8, len(passage) // _BLOCK * _BLOCK).reshape(-1, _BLOCK)
    spaces = (blocks <= ord(" ")).sum(axis=1)
    return [character_start(passage, block * _BLOCK) for block in np.flatnonzero(spaces % _BLOCK == 0).tolist()]
