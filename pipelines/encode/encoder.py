"""What turns records into documents, and what the encoders of text share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer
from pipelines.read.records import BadRecord, RecordBatch, RecordParser, describe, lookup
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe

Tokenize = Callable[[Sequence[str]], list[Ids]]


class Encoder(RecordParser, Protocol):
    def encode(self, batch: RecordBatch) -> Documents:
        """Make a batch's documents. What gives none leaves `values` and `lines`, and is counted or rejected."""

    def identity(self, batch: RecordBatch, documents: Documents) -> list[bytes]:
        """Give, for each document, the bytes whose hash chooses its split."""


class TokenizingEncoder(Encoder):
    """Base of the encoders for the kinds of record that `pack` reads.

    One that `uses_template` takes its special tokens from the chat template: it needs no EOS, and no accelerator
    serves it.
    """

    uses_template = False

    def __init__(self, recipe: DatasetRecipe, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        self.paths, self._info, self._tokenize = recipe.fields, tokenizer.info, tokenize
        self._engine = tokenizer.engine
        self._dtype = np.dtype(f"<u{tokenizer.info.token_width}")

    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        """Pick the settings that matter to this kind of record, as fields of `DatasetRecipe`."""
        raise NotImplementedError

    def texts(self, value: Any) -> list[str]:
        """List the user's texts in a value."""
        raise NotImplementedError

    def identity(self, batch: RecordBatch, documents: Documents) -> list[bytes]:
        return ["\0".join(self.texts(value)).encode() for value in batch.values]

    def _check_length(self, text: str) -> None:
        if reason := self._engine.why_too_long(text):
            raise BadRecord(reason)

    def _count_unknown(self, batch: RecordBatch, documents: Documents, frame: Sequence[int | None]) -> None:
        """Count the unknown tokens, apart from those that `frame` put around each document."""
        if (unknown := self._info.unk_id) is not None:
            added = frame.count(unknown) * len(documents)
            batch.tally.unknown_tokens = int(np.count_nonzero(documents.tokens == unknown)) - added


def text_field(record: Mapping[str, Any], path: str, flag: str) -> str:
    value = lookup(record, path, flag)
    if not isinstance(value, str):
        hint = " (a conversation needs --kind chat)" if isinstance(value, list) else ""
        raise BadRecord(f"its field {path!r} is {describe(value)}, not text{hint}")
    return value
