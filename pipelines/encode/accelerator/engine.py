"""Encode with gigatoken, and hand the reference each text on which the two could differ."""

from collections.abc import Sequence

import numpy as np

from formats.documents import Ids
from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import HuggingFace
from pipelines.encode.accelerator.characters import DisputedCharacters
from pipelines.encode.accelerator.giga import Gigatoken
from pipelines.encode.accelerator.translation import translate

# An encoder serves so many characters for each token of its vocabulary, so that loading it stays a small share.
_LIFE_FOR_A_TOKEN, _LEAST_LIFE = 20_000, 1 << 30


class Accelerator:
    """`load_accelerator` and `try_accelerator` make one where it works."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        translation = translate(tokenizer.files["tokenizer.json"], tokenizer.info.added_tokens)
        life = max(_LIFE_FOR_A_TOKEN * tokenizer.info.vocab_size, _LEAST_LIFE)
        self._tokenizer, self._first_stand_in = tokenizer, translation.first_stand_in
        self._gigatoken = Gigatoken(translation.json, life)
        self._disputed = DisputedCharacters(translation)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        ids = self._gigatoken.encode(texts)
        for index in {*self._disputed.texts_with_any(texts), *self._with_missing_bytes(ids)}:
            ids[index] = self._tokenizer.encode(texts[index])
        return ids

    def _with_missing_bytes(self, ids: list[Ids]) -> list[int]:
        """Find the texts with a byte that has no token. The reference drops it, and merges across the gap."""
        first = self._first_stand_in
        if first is None or not ids or np.concatenate(ids).max(initial=0) < first:
            return []
        return [index for index, run in enumerate(ids) if run.max(initial=0) >= first]


def load_accelerator(tokenizer: Tokenizer) -> Accelerator | None:
    """Give the accelerator, if gigatoken is installed here, loads the tokenizer, and gives the probes their ids."""
    if "tokenizer.json" not in tokenizer.files or tokenizer.info.lowercase:
        return None
    try:
        accelerator = Accelerator(tokenizer)
        return accelerator if tokenizer.is_encoded_by(accelerator.encode) else None
    except Exception:  # gigatoken refuses what it does not support with several kinds of error.
        return None


def try_accelerator(tokenizer: Tokenizer, sample: Sequence[str]) -> Accelerator | None:
    """Give the accelerator, if it loads and gives the reference's ids on `sample` and around each added token."""
    accelerator, reference = load_accelerator(tokenizer), tokenizer.engine
    if accelerator is None or not isinstance(reference, HuggingFace):
        return None
    added = [entry["content"] for entry in reference.spec["added_tokens"][:512]]
    texts = [*sample, *(f"a{token}b  {token} \n{token}" for token in added)]
    agrees = all(map(np.array_equal, accelerator.encode(texts), reference.encode(texts)))
    return accelerator if agrees else None
