"""Read the benchmarks of `--decontaminate`, from files in any format that `pack` reads, into what a worker needs."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from formats.documents import Documents
from formats.tokenizer import Tokenizer
from pipelines.curate.contamination import LEAST_WORDS, Phrases, QuoteIndex, are_long_enough, phrases_of
from pipelines.curate.text.reading import Reading, TextReader
from pipelines.curate.text.texts import Texts
from pipelines.curate.text.words import Words
from pipelines.read.inputs import find_sources
from pipelines.read.pieces import common_fields, place, read_piece
from pipelines.read.records import BadRecord, MissingField, RecordParser, lookup
from schemas.curation_stages import BenchmarkInfo
from schemas.errors import InputError
from schemas.manifest import Counterpart
from schemas.sources import Piece, Source
from schemas.stored import Frozen, dump, load
from schemas.units import format_size, some

_MOST_TEXT = 200_000_000  # Bytes. Each worker holds about 5 for each.
_FLAG = "--decontaminate-field"
_EXCERPT = 400  # Characters.
_PART, _OVERLAP = 200_000, 2000  # Characters. A longer text is tokenized in parts, which no quote falls between.
# A text that is one address, path or id, and an address within a text. Their many words are no part of a question.
_IDENTIFIER = re.compile(r"[A-Za-z0-9]+://\S+|[A-Za-z0-9_./\\:#@~%-]+")
_ADDRESS = re.compile(r"(?:https?://|www\.)[!-~]+")
# The start of advice to give a flag that holds for the INPUTs alone.
_READING_ADVICE = re.compile(r"(?:\. | \()[^.(]*--(?:encoding|quoting|records-key|read-as)\b")
_WHOLE = np.dtype([("hash", "<u8"), ("file", "<u4"), ("line", "<u4")])


class _Stored(Frozen, frozen=True):
    """Arrays as their bytes. `excerpts` has each text's `Counterpart` as JSON, between the `excerpt_edges`.

    `wholes` has rows of `_WHOLE` in the order of their hashes, with the number of a name in `files`.
    """

    words: memoryview
    edges: memoryview
    phrases: tuple[memoryview, memoryview, memoryview, memoryview]
    excerpts: memoryview
    excerpt_edges: memoryview
    wholes: memoryview
    files: list[str]


class StoredBenchmarks:
    """The benchmarks as a worker has them, from the bytes that `read_benchmarks` gave."""

    def __init__(self, data: bytes) -> None:
        stored = msgspec.msgpack.decode(data, type=_Stored)
        starts, stops, texts = (np.frombuffer(column, "<i8").copy() for column in stored.phrases[:3])
        phrases = Phrases(starts, stops, texts, np.frombuffer(stored.phrases[3], bool).copy())
        self.words = Words(np.frombuffer(stored.words, "<u4"), np.frombuffer(stored.edges, "<i8"))
        self.index = QuoteIndex(self.words.hashes.copy(), phrases)
        self._excerpts, self._edges = stored.excerpts, np.frombuffer(stored.excerpt_edges, "<i8")
        self._wholes, self._files = np.frombuffer(stored.wholes, _WHOLE), stored.files
        self._whole_hashes = self._wholes["hash"].copy()

    def equal_items(self, reading: Reading) -> Iterator[tuple[int, Counterpart]]:
        """Yield each document that is all of an item's text, with that item, if whole texts were asked for."""
        if len(self._wholes):
            hashes = _whole_hashes(reading.texts)
            rows = self._wholes.take(self._whole_hashes.searchsorted(hashes), mode="clip")
            for number in np.flatnonzero(rows["hash"] == hashes).tolist():
                _, file, line = rows[number].item()
                yield number, Counterpart(file=self._files[file], line=line)

    def item(self, text: int) -> Counterpart:
        """Give a text's file and line, and its start."""
        return load(bytes(self._excerpts[self._edges[text] : self._edges[text + 1]]), Counterpart)


def _whole_hashes(texts: Texts) -> NDArray[np.uint64]:
    places = zip(texts.starts.tolist(), texts.stops.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(texts.data[a:b].tobytes().strip()) for a, b in places], np.uint64)


def _whole_rows(items: list["_BenchmarkItem"], file: int, reader: TextReader) -> NDArray[Any]:
    texts = [(item.line + 1, text) for item in items for text in item.texts if text.strip()]
    documents = Documents.of(reader.tokenizer.engine.encode([text for _, text in texts]))
    rows = np.empty(len(texts), _WHOLE)
    rows["hash"], rows["file"] = _whole_hashes(Reading(documents, reader).texts), file
    rows["line"] = [line for line, _ in texts]
    return rows


class _BenchmarkItem(NamedTuple):
    line: int
    texts: list[str]


class _ItemParser(RecordParser):
    """Gives the texts in the named fields, at any depth, or with none named in all."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self.paths, self.further_paths = fields, () if fields else None
        self.absent_fields = set(fields)

    def parse(self, record: Mapping[str, Any]) -> list[str]:
        if not self.paths:
            if any(len(name.split()) >= LEAST_WORDS for name in record):
                raise BadRecord("a field's name reads like an item, so the file seems to lack its header row")
            return list(_texts_in(record))
        values = {}
        for path in self.paths:
            with contextlib.suppress(MissingField):
                values[path] = lookup(record, path, _FLAG)
        if not values:
            raise MissingField(self.paths[0], _FLAG)
        self.absent_fields -= values.keys()
        return list(_texts_in(values))


class _LongTexts:
    """Gathers the words of the texts that are long enough to look for.

    They pass through the dataset's tokenizer, so they lose what its documents have lost, such as accents.
    """

    def __init__(self, reader: TextReader) -> None:
        self._tokenizer, self._reader = reader.tokenizer, reader.word_reader
        self._words, self._edges, self._item_numbers = bytearray(), [0], list[int]()
        self._excerpts, self._excerpt_edges = bytearray(), [0]
        self._distinct: dict[int, int] = {}  # The number of each item, by the hash of its words.
        self._numbers_read: list[int] = []  # That of each item that has a long text, as often as it was read.
        self._digest, self._separator = xxhash.xxh3_128(b"["), b""

    def add(self, source: Source, items: list[_BenchmarkItem]) -> None:
        parts = [(item.line, text, part) for item in items for text in item.texts for part in _parts_of(text)]
        hashes, edges = self._reader.words(Documents.of(self._tokenizer.engine.encode([part for *_, part in parts])))
        for line, numbers in groupby(np.flatnonzero(are_long_enough(hashes, edges)).tolist(), lambda at: parts[at][0]):
            texts = [(parts[number][1], hashes[edges[number] : edges[number + 1]].tobytes()) for number in numbers]
            self._add_item(Counterpart(file=source.name, line=line + 1), texts)

    def _add_item(self, item: Counterpart, texts: list[tuple[str, bytes]]) -> None:
        for text, _ in groupby(text for text, _ in texts):
            self._digest.update(self._separator + dump(msgspec.structs.replace(item, text=text)))
            self._separator = b","
        count = len(self._distinct)
        number = self._distinct.setdefault(xxhash.xxh3_64_intdigest(b"".join(words for _, words in texts)), count)
        self._numbers_read.append(number)
        if number < count:  # An item that is given twice shares nothing with itself.
            return
        for text, words in texts:
            self._words += words
            self._edges.append(len(self._words) // 4)
            self._item_numbers.append(number)
            self._excerpts += dump(msgspec.structs.replace(item, text=text[:_EXCERPT]))
            self._excerpt_edges.append(len(self._excerpts))

    def finish(self, items: int, wholes: NDArray[Any], files: list[str]) -> tuple[BenchmarkInfo, bytes]:
        words, numbers = Words(np.frombuffer(self._words, np.uint32), np.array(self._edges)), self._item_numbers
        phrases = phrases_of(words, np.array(numbers, np.int64))
        checked = int(np.isin(self._numbers_read, np.take(numbers, phrases.texts)).sum())
        self._digest.update(b"]" + wholes.tobytes())
        columns: Any = tuple(column.data for column in phrases)
        excerpts = memoryview(self._excerpts), np.array(self._excerpt_edges).data
        stored = _Stored(words.hashes.data, words.edges.data, columns, *excerpts, wholes.view(np.uint8).data, files)
        info = BenchmarkInfo(hash=self._digest.hexdigest(), items=items, unchecked=items - checked)
        return info, msgspec.msgpack.encode(stored)


def read_benchmarks(
    inputs: Sequence[str],
    fields: tuple[str, ...],
    tokenizer: Tokenizer,
    warn: Callable[[str], None],
    with_wholes: bool = False,
) -> tuple[BenchmarkInfo, bytes]:
    """Describe the benchmarks, and give the bytes for `StoredBenchmarks`."""
    found, parser, reader = find_sources(inputs, ()), _ItemParser(fields), TextReader(tokenizer)
    long_texts, wholes = _LongTexts(reader), [np.empty(0, _WHOLE)]
    count = size = 0
    for number, source in enumerate(found.sources):
        count_before = count
        for items in _batches(source, parser):
            size += sum(len(text.encode()) for item in items for text in item.texts)
            if size > _MOST_TEXT:
                raise InputError(
                    f"The benchmarks have over {format_size(_MOST_TEXT)} of text, as of {source.url}. Name only their "
                    f"test files, or choose fields with {_FLAG}. To drop what another corpus has, use --against."
                )
            long_texts.add(source, items)
            if with_wholes:
                wholes.append(_whole_rows(items, number, reader))
            count += len(items)
        if count == count_before:
            raise InputError(f"The benchmark {source.url} has no item. Check that it was downloaded whole.")
    if parser.absent_fields:
        raise InputError(
            f"No benchmark item has the field {min(parser.absent_fields)!r}. "
            f"Give {_FLAG} one of: {', '.join(common_fields(found.sources, fields))}."
        )
    if found.passed_over:
        warn(f"Not read as benchmarks: {some(found.passed_over)}. Name a file to have it read.")
    rows = np.concatenate(wholes)
    rows, files = rows[rows["hash"].argsort(kind="stable")], [source.name for source in found.sources]
    info, stored = long_texts.finish(count, rows, files if with_wholes else [])
    if info.unchecked and not with_wholes:
        warn(
            f"{info.unchecked:,} of the benchmarks' {count:,} items have no text of their own that is worth "
            f"{LEAST_WORDS} words, without URLs, ids, runs of numbers and what the tokenizer cannot spell. "
            "They are too short to look for, and stay unchecked. --decontaminate-whole drops their exact copies."
        )
    return info, stored


def _batches(source: Source, parser: _ItemParser) -> Iterator[list[_BenchmarkItem]]:
    piece = Piece(source=source, size=source.size)
    try:
        with contextlib.closing(read_piece(piece, parser, _MOST_TEXT)) as batches:
            for batch in batches:
                for line, reason in batch.rejects:
                    raise InputError(
                        f"The benchmark {place(piece, line)}: {reason}. Mend it, or it would go unchecked."
                    )
                yield list(map(_BenchmarkItem, batch.lines, batch.values))
    except InputError as error:
        cause, *advice = _READING_ADVICE.split(str(error), maxsplit=1)
        if not advice:
            raise
        raise InputError(f"{cause}. Save this benchmark's items as JSONL in UTF-8, one to a line.") from None


def _parts_of(text: str) -> Iterator[str]:
    if _IDENTIFIER.fullmatch(text.strip()):
        return
    for between in _ADDRESS.split(text):
        for start in range(0, max(len(between) - _OVERLAP, bool(between)), _PART):
            yield between[start : start + _PART + _OVERLAP]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(inner)
