"""Documents that are tokens already: from a token file, or from a field of ids. No id is trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Ids, Int64, Mask
from formats.peers.parquet import PREFIX, TARGETS
from pipelines.encode.encoder import Encoder
from pipelines.read.records import BadRecord, RecordBatch, describe, lookup
from schemas.manifest import TokenizerInfo
from schemas.stages import DatasetRecipe

_IGNORED_LABEL = -100
Value = tuple[Ids, Mask | None, Mask | None]


class TokenEncoder(Encoder):
    gains_from_threads = True

    def __init__(self, recipe: DatasetRecipe, tokenizer: TokenizerInfo) -> None:
        self._recipe, self._info = recipe, tokenizer
        self.paths = (*recipe.fields, TARGETS, PREFIX, "labels", "attention_mask")

    def parse(self, record: Mapping[str, Any]) -> Value | None:
        """Read ids and flags. `labels` of -100 take no loss, and padding that `attention_mask` hides is left out."""
        ids = _integers(lookup(record, self.paths[0], "--ids-field"), self.paths[0])
        flags: dict[str, Mask] = {}
        for name in self.paths[1:]:
            value = record.get(name)
            if value is None or (name == "labels" and not isinstance(value, list | np.ndarray)):
                continue
            values = _integers(value, name, "iub")
            if len(values) != len(ids):
                raise BadRecord(f"its field {name!r} has {len(values):,} entries for {len(ids):,} ids")
            flags[name] = values != (_IGNORED_LABEL if name == "labels" else 0)
        targets, prefix = flags.get(TARGETS, flags.get("labels")), flags.get(PREFIX)
        real = flags.get("attention_mask", slice(None))
        return ids[real], None if targets is None else targets[real], None if prefix is None else prefix[real]

    def encode(self, batch: RecordBatch) -> Documents:
        documents = _joined(batch.values) if batch.documents is None else batch.documents
        batch.documents = None
        has_tokens = documents.lengths > 0
        batch.keep(has_tokens)
        documents = self._within_vocabulary(batch, documents.select(has_tokens))
        tokens = documents.tokens.astype(f"<u{self._info.token_width}", copy=False)
        if self._info.unk_id is not None:
            batch.counts.unknown_tokens = int(np.count_nonzero(tokens == self._info.unk_id))
        documents = Documents(tokens, documents.lengths, documents.targets, documents.prefix)
        if self._recipe.append_eos and self._info.eos_id is not None:
            return _with_eos(documents, self._info.eos_id)
        return documents

    def _within_vocabulary(self, batch: RecordBatch, documents: Documents) -> Documents:
        """Reject each document that holds an id which the vocabulary lacks, and return the others."""
        tokens, size = documents.tokens, self._info.vocab_size
        if not len(tokens) or (tokens.min() >= 0 and int(tokens.max()) < size):
            return documents
        wrong = (tokens < 0) | (tokens.astype(np.int64) >= size)
        owners = np.searchsorted(documents.offsets, np.flatnonzero(wrong), "right") - 1
        owners, first = np.unique(owners, return_index=True)
        for owner, token in zip(owners.tolist(), tokens[wrong][first].tolist(), strict=True):
            reason = f"it holds id {token}, outside the vocabulary of {size:,} (is --tokenizer or --vocab-size right?)"
            batch.rejects.append((batch.lines[owner], reason))
        keep = ~np.isin(np.arange(len(documents)), owners)
        batch.lines = np.array(batch.lines)[keep].tolist()
        return documents.select(keep)

    def check_sizes(self, batch: RecordBatch, max_record: int) -> None:
        """Tokens need no memory beyond their own, which their reader has limited."""

    def identity(self, batch: RecordBatch, documents: Documents) -> list[bytes]:
        return [ids.tobytes() for ids in documents.split()]


def _integers(value: Any, name: str, dtype_kinds: str = "iu") -> Ids:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in dtype_kinds:
            return value
    elif isinstance(value, list) and set(map(type, value)) <= ({int, bool} if "b" in dtype_kinds else {int}):
        try:
            return np.array(value, np.int64)
        except OverflowError:
            raise BadRecord(f"its field {name!r} holds a number too large for an id") from None
    what = "a list of other things" if isinstance(value, list | np.ndarray) else describe(value)
    raise BadRecord(f"its field {name!r} is {what}, not a list of integers (text needs `tokenmill pack`)")


def _joined(values: list[Value]) -> Documents:
    joined = Documents.of([ids for ids, _, _ in values], np.int64)
    targets = _joined_flags([targets for _, targets, _ in values], joined.lengths, default=True)
    prefix = _joined_flags([prefix for _, _, prefix in values], joined.lengths, default=False)
    return Documents(joined.tokens, joined.lengths, targets, prefix)


def _joined_flags(masks: list[Mask | None], lengths: Int64, default: bool) -> Mask | None:
    if all(mask is None for mask in masks):
        return None
    runs = [np.full(length, default) if mask is None else mask for mask, length in zip(masks, lengths, strict=True)]
    return np.concatenate(runs)


def _with_eos(documents: Documents, eos: int) -> Documents:
    """End each document in EOS. An added one takes loss if the token before it does, or is a pair's input."""
    open_ended = documents.tokens[documents.offsets[1:] - 1] != eos
    ends = documents.offsets[1:][open_ended]
    targets, prefix = documents.targets, documents.prefix
    if targets is not None:
        targets = np.insert(targets, ends, (targets | documents.prefix_flags())[ends - 1])
    prefix = None if prefix is None else np.insert(prefix, ends, False)
    return Documents(np.insert(documents.tokens, ends, eos), documents.lengths + open_ended, targets, prefix)
