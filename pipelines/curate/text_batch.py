"""The curators that work on a pack's texts before they are tokenized, and the batch that they see."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from pipelines.curate.batch import OPENING_TOKENS, Batch, Verdicts, stored_number
from pipelines.curate.curator import Curator
from pipelines.encode.encoder import TokenizingEncoder
from pipelines.read.records import RecordBatch
from schemas.manifest import StoredDrop

if TYPE_CHECKING:
    from pipelines.curate.text.texts import Texts

_OPENING_CHARACTERS = 120


class TextBatch(Batch):
    """Records that have been read. A chat's or a pair's text is that of its turns, and `lengths` are all 0."""

    def __init__(self, records: RecordBatch, encoder: TokenizingEncoder) -> None:
        super().__init__(np.zeros(len(records.values), np.int64), _no_tokens, _no_tokens)
        self._records, self._encoder = records, encoder

    @property
    def texts(self) -> list[str]:
        return ["\n".join(self._encoder.texts(value)) for value in self._records.values]

    @cached_property
    def utf8(self) -> "Texts":
        from pipelines.curate.text.texts import Texts

        return Texts.of(self.texts)

    def set_texts(self, texts: list[str]) -> None:
        """Replace the texts, in a pack of `--kind text`."""
        self._records.values = texts
        self.__dict__.pop("utf8", None)

    def edit_strings(self, edit: Callable[[list[str]], list[str]]) -> list[int]:
        """Edit every string that could be stored: in the records, their kept fields, and the reasons for rejects.

        `edit` gets those of the records first. Return how many of them each record has.
        """
        records = self._records
        by_record = [list(_strings_in(value)) for value in records.values]
        others = [records.fields, records.rejects]
        edited = iter(edit([*(string for strings in by_record for string in strings), *_strings_in(others)]))
        self.set_texts(_with_strings(records.values, edited))
        records.fields, records.rejects = _with_strings(others, edited)
        return list(map(len, by_record))


def _no_tokens() -> NoReturn:
    raise AssertionError("a curator on texts has no tokens to read")


def _strings_in(value: Any) -> Iterator[str]:
    """Yield a value's strings in order, keys too."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        else:
            waiting += reversed(_parts_of(value) or ())


def _with_strings(value: Any, strings: Iterator[str]) -> Any:
    """Put other strings in the place of those that `_strings_in` gives. One that stays keeps its class."""
    if isinstance(value, str):
        string = next(strings)
        return value if string == value else string
    if not (parts := _parts_of(value)):
        return value
    for number, part in enumerate(parts):
        parts[number] = _with_strings(part, strings)
    if isinstance(value, dict):
        return dict(zip(parts[::2], parts[1::2], strict=True))
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(parts) if isinstance(value, tuple) else parts
    return type(value)(*parts)


def _parts_of(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [part for entry in value.items() for part in entry]
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


class TextCuration(NamedTuple):
    """A job's curators on texts. One that `is_private` stores no text of a drop."""

    curators: Sequence[Curator]
    encoder: TokenizingEncoder
    is_private: bool

    def apply(self, records: RecordBatch, counts: Counter[str]) -> list[StoredDrop]:
        """Edit the records, give them the curators' columns, and take out those that go."""
        batch = TextBatch(records, self.encoder)
        for curator in self.curators:
            curator.apply(batch)
        counts.update(batch.counts)
        records.measures, records.measured_lines = batch.added, records.lines
        verdicts = Verdicts.joined(batch.verdicts)
        if not len(verdicts.rows):
            return []
        drops = [
            StoredDrop(
                line=records.lines[row["document"]],
                reason=verdicts.reasons[row["reason"]],
                measure=stored_number(row["measure"]),
                threshold=stored_number(row["threshold"]),
                opening=opening,
            )
            for row, opening in zip(verdicts.rows, self._openings(batch, verdicts), strict=True)
        ]
        left = batch.left.tolist()
        records.lines, records.values = (
            [items[number] for number in left] for items in (records.lines, records.values)
        )
        return drops

    def _openings(self, batch: TextBatch, verdicts: Verdicts) -> list[list[int]]:
        if self.is_private:
            return [[]] * len(verdicts.rows)
        texts = batch.texts
        starts = [texts[number][:_OPENING_CHARACTERS] for number in verdicts.rows["document"].tolist()]
        return [ids[:OPENING_TOKENS].tolist() for ids in self.encoder.tokenize(starts)]
