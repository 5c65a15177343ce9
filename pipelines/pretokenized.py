"""Documents that are tokens already: from a token file, or from a field of ids. No id is trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from formats.documents import Documents, Ids, Mask
from formats.peers.parquet import PREFIX, TARGETS
from pipelines.batch import BadRecord, Batch, describe, lookup
from pipelines.kinds import drop
from schemas.job import Recipe
from schemas.manifest import TokenizerInfo

_IGNORED_LABEL = -100
Value = tuple[Ids, Mask | None, Mask | None]


class Pretokenized:
    def __init__(self, recipe: Recipe, tokenizer: TokenizerInfo) -> None:
        self._recipe, self._info = recipe, tokenizer
        self.paths = (*recipe.fields, TARGETS, PREFIX, "labels", "attention_mask")

    def parse(self, record: Mapping[str, Any]) -> Value | None:
        """`labels` of -100 take no loss, and what `attention_mask` hides is padding, and left out."""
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
        real = flags.get("attention_mask", slice(None))
        targets, prefix = (
            None if own is None else own[real] for own in (flags.get(TARGETS, flags.get("labels")), flags.get(PREFIX))
        )
        return ids[real], targets, prefix

    def encode(self, batch: Batch) -> Documents:
        documents = _joined(batch.values) if batch.documents is None else batch.documents
        batch.documents = None
        drop(batch, keep := documents.lengths > 0)
        documents = documents.select(keep)
        tokens, size = documents.tokens, self._info.vocab_size
        if len(tokens) and (tokens.min() < 0 or int(tokens.max()) >= size):
            wrong = (tokens < 0) | (tokens.astype(np.int64) >= size)
            owners = np.searchsorted(documents.offsets, np.flatnonzero(wrong), "right") - 1
            owners, first = np.unique(owners, return_index=True)
            for owner, token in zip(owners.tolist(), tokens[wrong][first].tolist(), strict=True):
                reason = (
                    f"it holds id {token}, outside the vocabulary of {size:,} (is --tokenizer or --vocab-size right?)"
                )
                batch.rejects.append((batch.lines[owner], reason))
            keep = ~np.isin(np.arange(len(documents)), owners)
            batch.lines = np.array(batch.lines)[keep].tolist()
            documents = documents.select(keep)
        tokens = documents.tokens.astype(f"<u{self._info.token_width}", copy=False)
        if self._info.unk_id is not None:
            batch.tally.unknown_tokens = int(np.count_nonzero(tokens == self._info.unk_id))
        documents = Documents(tokens, documents.lengths, documents.targets, documents.prefix)
        return (
            _with_eos(documents, self._info.eos_id)
            if self._recipe.append_eos and self._info.eos_id is not None
            else documents
        )

    def identity(self, batch: Batch, documents: Documents) -> list[bytes]:
        return [ids.tobytes() for ids in documents.split()]


def _integers(value: Any, name: str, kinds: str = "iu") -> Ids:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in kinds:
            return value
    elif isinstance(value, list) and set(map(type, value)) <= ({int, bool} if "b" in kinds else {int}):
        try:
            return np.array(value, np.int64)
        except OverflowError:
            raise BadRecord(f"its field {name!r} holds a number too large for an id") from None
    what = "a list of other things" if isinstance(value, list | np.ndarray) else describe(value)
    raise BadRecord(f"its field {name!r} is {what}, not a list of integers (text needs `tokenmill pack`)")


def _joined(values: list[Value]) -> Documents:
    joined = Documents.of([value[0] for value in values], np.int64)
    flags: list[Mask | None] = []
    for at, default in ((1, True), (2, False)):
        runs: list[Any] = [np.full(len(value[0]), default) if value[at] is None else value[at] for value in values]
        flags.append(np.concatenate(runs) if any(value[at] is not None for value in values) else None)
    return Documents(joined.tokens, joined.lengths, *flags)


def _with_eos(documents: Documents, eos: int) -> Documents:
    """The added EOS takes loss if the token before it does, or if that token is a pair's input."""
    open_ended = documents.tokens[documents.offsets[1:] - 1] != eos
    ends = documents.offsets[1:][open_ended]
    targets, prefix = documents.targets, documents.prefix
    if targets is not None:
        targets = np.insert(targets, ends, (targets | documents.prefix_flags())[ends - 1])
    prefix = None if prefix is None else np.insert(prefix, ends, False)
    return Documents(np.insert(documents.tokens, ends, eos), documents.lengths + open_ended, targets, prefix)
