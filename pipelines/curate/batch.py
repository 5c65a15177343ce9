"""A run of documents as the curators see it, and their verdicts in the form in which one stage tells another."""

import contextlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from formats.dataset.columns import Column, Columns
from formats.documents import Documents, Int64, Mask
from formats.tokenizer import Tokenizer
from pipelines.curate.fields import column_of
from schemas.curation_stages import FunctionTrace
from schemas.manifest import ColumnOrigin, Counterpart
from schemas.stored import dump, load

if TYPE_CHECKING:
    from pipelines.curate.text.reading import Reading, TextReader
    from pipelines.curate.text.texts import Texts

NO_COUNTERPART = -1
# `line` is the counterpart's, so that all the twins in one file share an entry. A number of NaN is none.
_VERDICT = np.dtype(
    {
        "names": ["document", "reason", "counterpart", "line", "measure", "threshold"],
        "formats": ["<i8", "<i4", "<i4", "<i8", "<f8", "<f8"],
    }
)
OPENING_TOKENS = 32  # A drop keeps so many.


def stored_number(number: float) -> float | None:
    return None if math.isnan(number) else round(float(number), 6)


class Verdicts(NamedTuple):
    """A row for each document that goes, in order. Its `reason` and its `counterpart` are places in these lists."""

    rows: NDArray[Any]
    reasons: list[str]
    counterparts: list[Counterpart]

    @classmethod
    def on(cls, documents: ArrayLike, *reasons: str) -> "Verdicts":
        """Make a verdict for each of these documents, with the first of the reasons."""
        rows = np.zeros(np.shape(documents), _VERDICT)
        rows["document"], rows["counterpart"] = documents, NO_COUNTERPART
        rows["measure"] = rows["threshold"] = np.nan
        return cls(rows, list(reasons), [])

    @classmethod
    def joined(cls, parts: Sequence["Verdicts"]) -> "Verdicts":
        """Join verdicts on different documents of one shard."""
        rows, counterparts = [np.empty(0, _VERDICT)], list[Counterpart]()
        reasons = sorted({reason for part in parts for reason in part.reasons})
        for part in parts:
            rows.append(part.rows.copy())
            rows[-1]["reason"] = np.array(list(map(reasons.index, part.reasons)), np.int32)[part.rows["reason"]]
            rows[-1]["counterpart"][part.rows["counterpart"] != NO_COUNTERPART] += len(counterparts)
            counterparts += part.counterparts
        whole = np.concatenate(rows)
        return cls(whole[np.argsort(whole["document"], kind="stable")], reasons, counterparts)

    @classmethod
    def decode(cls, data: bytes) -> "Verdicts":
        lists, _, rows = data.partition(b"\n")
        return cls(np.frombuffer(rows, _VERDICT), *load(lists, tuple[list[str], list[Counterpart]]))

    def encode(self) -> bytes:
        return dump([self.reasons, self.counterparts]) + b"\n" + self.rows.tobytes()

    def of_reason(self, reason: str) -> "Verdicts":
        code = self.reasons.index(reason) if reason in self.reasons else -1
        return self._replace(rows=self.rows[self.rows["reason"] == code])

    def between(self, start: int, stop: int) -> NDArray[Any]:
        first, last = (bisect_left(self.rows["document"], edge) for edge in (start, stop))
        return self.rows[first:last]

    def keeps(self, start: int, stop: int) -> Mask:
        """Tell, for each document from `start` to `stop`, whether it stays."""
        stays = np.ones(stop - start, bool)
        stays[self.between(start, stop)["document"] - start] = False
        return stays


class Batch:
    """Consecutive documents of one split. Their tokens and their text are read only if a curator asks for them."""

    def __init__(
        self,
        lengths: Int64,
        read: Callable[[], Documents],
        text_reader: Callable[[], "TextReader"],
        is_training: bool = True,
        first: int = 0,
        columns: Callable[[str], Any] | None = None,
    ) -> None:
        """`first` is the first document's number in its shard, and `columns` gives the shard's by name."""
        self.lengths, self.is_training = lengths, is_training
        self._read, self._text_reader, self.first = read, text_reader, first
        self._is_kept = np.ones(len(lengths), bool)
        self._columns = columns
        self.verdicts: list[Verdicts] = []
        self.added: Columns = {}
        self.edited = np.empty(0, np.int64)  # The documents that got new tokens while no curator had dropped them.
        self.origin: ColumnOrigin = "measure"  # That of the columns which are added next.
        self.counts = Counter[str]()  # For `Curator.review`, which gets the sums.
        self.traces: dict[str, FunctionTrace] = {}  # For `Curator.confirms`, in a later job.
        self.ranked_by: NDArray[np.float64] | None = None  # For `--top`.
        self.threads = 1  # The cores that its task may use.

    @classmethod
    def of(cls, documents: Documents, tokenizer: Tokenizer, columns: Columns | None = None) -> "Batch":
        batch = cls(documents.lengths, lambda: documents, lambda: text_reader_for(tokenizer))
        batch.added |= columns or {}
        return batch

    @property
    def left(self) -> Int64:
        """The numbers of the documents that no curator has dropped so far. A costly one looks at these alone."""
        return np.flatnonzero(self._is_kept)

    @cached_property
    def reading(self) -> "Reading":
        """The documents' tokens, texts and words, as arrays for compiled loops."""
        from pipelines.curate.text.reading import Reading

        return Reading(self._read(), self._text_reader())

    @cached_property
    def utf8(self) -> "Texts":
        """The texts, for compiled loops."""
        return self.reading.texts

    def utf8_of(self, documents: Int64) -> "Texts":
        """Spell only some documents, in the batch's order. A batch that is cut for its columns may be very large."""
        from pipelines.curate.text.reading import Reading

        is_chosen = np.isin(np.arange(len(self.lengths)), documents)
        return Reading(self._read().select(is_chosen), self._text_reader()).texts

    @property
    def texts(self) -> list[str]:
        """Each document's text, without its special tokens."""
        return self.texts_of(np.arange(len(self.lengths)))

    def texts_of(self, documents: Int64) -> list[str]:
        encoded = self._encoded_texts()
        return [str(encoded[number], "utf-8", "replace") for number in documents.tolist()]

    def column(self, name: str, *keys: str) -> Any:
        """Give a column as an Arrow array, or with `keys` a field within it. The curator's plan `reads_columns`."""
        from formats.dataset.column_types import nested

        if name in self.added:
            values = self.added[name].values
        else:
            assert self._columns, "its plan must say that the curator reads columns"
            values = self._columns(name).slice(self.first, len(self.lengths))
        return reduce(nested, keys, values)

    def has_column(self, name: str) -> bool:
        with contextlib.suppress(KeyError):
            return name in self.added or (self._columns is not None and self._columns(name) is not None)
        return False

    def add_column(self, name: str, values: Any, origin: ColumnOrigin | None = None) -> None:
        """Store a value for each document, from a list or an Arrow array."""
        assert len(values) == len(self.lengths)
        origin = origin or self.origin
        self.added[name] = column_of(values, origin) if isinstance(values, list) else Column(values, origin)

    def place(self, document: int) -> str:
        return f"{self.column('file')[document]}, line {self.column('line')[document]}"

    def in_sample(self, share: float, seed: int) -> Mask:
        """Choose a share of the documents by a hash of their text."""
        limit = int(share * 2**64)
        return np.array([xxhash.xxh3_64_intdigest(text, seed) < limit for text in self._encoded_texts()], bool)

    def drop(
        self,
        which: Sequence[int] | NDArray[Any],
        reason: str,
        measures: ArrayLike = np.nan,
        counterparts: Sequence[Counterpart] = (),
        threshold: float = math.nan,
    ) -> None:
        """Drop documents, given by their numbers or by a flag for each. One that has a reason already keeps it.

        `why` shows the `measures` and `counterparts`, which have an entry for each document that is given. It shows
        the `threshold` too, which is needed only where the dataset's settings do not give it.
        """
        numbers = np.arange(len(self.lengths))[which]
        verdicts = Verdicts.on(self.first + numbers, reason)
        verdicts.rows["measure"], verdicts.rows["threshold"] = measures, threshold
        if counterparts:
            verdicts.rows["counterpart"] = range(len(counterparts))
            verdicts.rows["line"] = [counterpart.line for counterpart in counterparts]
        self.verdicts.append(Verdicts(verdicts.rows[self._is_kept[numbers]], [reason], list(counterparts)))
        self._is_kept[numbers] = False

    def replace(self, numbers: Int64, edited: Documents) -> None:
        """Give some documents new tokens, which later curators read."""
        documents = self.reading.documents.replaced(numbers, edited)
        self.lengths, self._read = documents.lengths, lambda: documents
        self.edited = np.union1d(self.edited, numbers[self._is_kept[numbers]])
        for name in ("reading", "utf8"):
            self.__dict__.pop(name, None)

    def _encoded_texts(self) -> list[memoryview]:
        data, starts, stops = self.utf8
        return [data.data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def text_reader_for(tokenizer: Tokenizer) -> "TextReader":
    from pipelines.curate.text.reading import TextReader

    return TextReader(tokenizer)
