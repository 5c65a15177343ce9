"""The interface of the encoders, which turn records into documents, and the base class of those that tokenize."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from formats.documents import Documents, Ids
from formats.tokenizer import Tokenizer
from formats.tokenizer.engines import SpecialTokens
from pipelines.read.records import BadRecord, RecordBatch, RecordParser, describe, lookup
from schemas.pack import PackConfig
from schemas.stages import DatasetRecipe
from schemas.units import format_size

Tokenize = Callable[[Sequence[str]], list[Ids]]

LABEL_FIELDS = ("label", "kto_tag")  # Of a chat or a pair: they say whether its answer is good.
# What SentencePiece cannot encode in parts may have a 16th of --max-record-size, and never has less than by default.
_UNCUT_SHARE, _LEAST_UNCUT_LIMIT = 16, 16 << 20


class OversizeRecord(Exception):  # noqa: N818
    """A record stops the job even where bad ones are skipped, so that the limit never decides a dataset's content."""

    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


class Encoder(RecordParser, Protocol):
    """`gains_from_threads` is false where the work is mostly in Python, so threads would only contend for the GIL."""

    gains_from_threads: bool

    def encode(self, batch: RecordBatch) -> Documents:
        """Make a batch's documents. What gives none leaves `values` and `lines`, and is counted or rejected."""

    def identity(self, batch: RecordBatch, documents: Documents) -> list[bytes]:
        """Give, for each document, the bytes whose hash chooses its split."""

    def check_sizes(self, batch: RecordBatch, max_record: int) -> None:
        """Raise `OversizeRecord` for a record that would take too much memory to encode."""


class TokenizingEncoder(Encoder):
    """Base of the encoders for the kinds of record that `pack` reads.

    One that `uses_template` takes its special tokens from the chat template: it needs no EOS, and no accelerator
    serves it. `version` goes up when a correction changes what a record becomes, and `corrections` says how.
    """

    uses_template = False
    gains_from_threads = True
    version = 1
    corrections = ""

    def __init__(self, recipe: DatasetRecipe, tokenizer: Tokenizer, tokenize: Tokenize) -> None:
        self.paths, self._info, self.tokenize = recipe.fields, tokenizer.info, tokenize
        self._engine, self._recipe = tokenizer.engine, recipe
        self._dtype = np.dtype(f"<u{tokenizer.info.token_width}")
        self._parses_special_tokens = recipe.parse_special_tokens
        if self._parses_special_tokens:
            self.tokenize = lambda texts: list(map(self._special_tokens.encode, texts))

    @staticmethod
    def recipe_settings(config: PackConfig) -> dict[str, Any]:
        """Pick the settings that matter to this kind of record, as fields of `DatasetRecipe`."""
        raise NotImplementedError

    @property
    def text_paths(self) -> tuple[str, ...]:
        """The fields that a document can be made of. A label is only checked, unless a flag names it."""
        recipe = self._recipe
        labels = set(LABEL_FIELDS).difference(recipe.fields, recipe.input_fields, recipe.target_fields)
        paths = (*self.paths, recipe.html_field) if recipe.html_field else self.paths
        return tuple(path for path in paths if path not in labels and path not in recipe.ignored_fields)

    def texts(self, value: Any) -> list[str]:
        """List the user's texts in a value."""
        raise NotImplementedError

    def spelled_in(self, text: str) -> str | None:
        """Name a special token that a text spells, and that will stay text."""
        return None if self._parses_special_tokens else self._special_tokens.first_in(text)

    def identity(self, batch: RecordBatch, documents: Documents) -> list[bytes]:
        return ["\0".join(self.texts(value)).encode() for value in batch.values]

    def check_sizes(self, batch: RecordBatch, max_record: int) -> None:
        limit = max(max_record // _UNCUT_SHARE, _LEAST_UNCUT_LIMIT)
        if batch.size <= limit:
            return
        for line, value in zip(batch.lines, batch.values, strict=True):
            if (size := self._engine.uncut_size("".join(self.texts(value)))) > limit:
                raise OversizeRecord(
                    line,
                    f"it has {format_size(size)} of text that this SentencePiece model can only encode in one go, in "
                    "up to 40 times that much memory. Split it into shorter records, or raise --max-record-size to "
                    f"{size * _UNCUT_SHARE}.",
                )

    @cached_property
    def _special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._engine)

    def _without_bos_and_eos(self, runs: list[Ids], bos: int | None, eos: int | None) -> list[Ids]:
        """Take off the BOS and EOS that a text spells itself, so that a document has each once."""
        if not self._parses_special_tokens:
            return runs
        without_bos = [run[1:] if len(run) and run[0] == bos else run for run in runs]
        return [run[:-1] if len(run) and run[-1] == eos else run for run in without_bos]

    def _count_unknown(self, batch: RecordBatch, documents: Documents, bos_and_eos: Sequence[int | None]) -> None:
        """Count the unknown tokens, apart from a BOS or EOS that is the unknown token."""
        if (unknown := self._info.unk_id) is not None:
            added = bos_and_eos.count(unknown) * len(documents)
            batch.counts.unknown_tokens = int(np.count_nonzero(documents.tokens == unknown)) - added


def text_field(record: Mapping[str, Any], path: str, flag: str) -> str:
    value = lookup(record, path, flag)
    if not isinstance(value, str):
        hint = " (a conversation needs --kind chat)" if isinstance(value, list) else ""
        raise BadRecord(f"its field {path!r} is {describe(value)}, not text{hint}")
    return value
