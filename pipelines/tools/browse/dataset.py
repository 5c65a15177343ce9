"""A version of a dataset as two tables of records, read part by part and only as far as a page needs."""

import re
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.column_types import python_values
from formats.dataset.columns import BUILT_IN, ColumnReader, DocumentColumns, chunks_of, document_schema
from formats.dataset.drops import decode_drop
from formats.dataset.tables import ShardTable
from formats.documents import Int64, Mask, offsets_of
from formats.hashes import REPACK, read_checked
from formats.machine import available_cores
from formats.shard.reader import Shard
from formats.storage import urls
from formats.storage.waiting import is_stopping
from pipelines.tools.browse.fields import Field, fields_of, plain
from pipelines.tools.browse.text import TextReader
from pipelines.tools.query import DropColumns, drop_schema
from schemas.curation_stages import ShardRows
from schemas.errors import DamagedError
from schemas.manifest import ColumnFiles, DropList, StoredDrop

T = TypeVar("T")
P = TypeVar("P")

SCAN_SECONDS = 10.0  # A page then shows what it has. Asking again goes on, since each part's result is kept.
_COLUMN_BYTES, _RESULT_BYTES = 230_000_000, 40_000_000
_WIDEST_KEPT = 16  # Bytes a row. A wider column, such as the URLs, would push out all others.
_BATCH_ROWS = 400_000  # A filter or a threshold takes 2 ms for each call, beyond its work.
_MOST_THREADS, _REMOTE_THREADS = 4, 8  # Each holds a part's columns.


class Cache:
    """Keeps the values that were used last, up to so many bytes. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._entries = LRUCache[Hashable, tuple[Any, int]](size, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T], size_of: Callable[[T], int | None]) -> T:
        """A value whose size is None is not kept."""
        with self._lock:
            entry: tuple[T, int] | None = self._entries.get(key)
        if entry:
            return entry[0]
        value = make()
        if (size := size_of(value)) is not None and size + 1000 <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = value, size + 1000
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class Part:
    """The records of one shard, or of one list of drops."""

    def __init__(self, dataset: "BrowsedDataset") -> None:
        self._dataset = dataset

    @property
    def rows(self) -> int:
        raise NotImplementedError

    def reader(self) -> ColumnReader:
        raise NotImplementedError

    def fields(self, fields: Iterable[Field]) -> Iterator[Any]:
        """Yield all rows of each field. Texts may come as a dictionary array."""
        reader = cache(self.reader)

        def size_of(values: Any) -> int | None:
            return values.nbytes if values.nbytes <= max(_WIDEST_KEPT * len(values), 1 << 20) else None

        @lru_cache(1)  # The keys of one column follow each other.
        def column(name: str) -> Any:
            return self._dataset.columns.get((self, name), lambda: reader().compact(name), size_of)

        return (field.within(column(field.path[0])) for field in fields)

    def values(self, fields: Sequence[Field], rows: Int64) -> tuple[list[dict[str, Any]], str | None]:
        """Give some rising rows of a few fields. If their file is damaged, give empty rows and the error's message."""
        reader = cache(self.reader)
        try:
            columns = {name: reader().take(name, rows) for name in {field.path[0] for field in fields}}
        except DamagedError as error:
            return [{}] * len(rows), str(error)
        by_field = {field.name: python_values(field.within(columns[field.path[0]])) for field in fields}
        return [{name: values[place] for name, values in by_field.items()} for place in range(len(rows))], None


class ShardPart(Part):
    def __init__(self, dataset: "BrowsedDataset", table: ShardTable, index: int, place: ShardRows) -> None:
        super().__init__(dataset)
        self.table, self.index, self.place = table, index, place

    @property
    def rows(self) -> int:
        return int(self.table.documents.item(self.index))

    def open(self) -> Shard:
        return self._dataset.snapshot.open_shard(self.table, self.index)

    def reader(self) -> ColumnReader:
        snapshot, fetch = self._dataset.snapshot, self._dataset.fetch
        return DocumentColumns(snapshot.layout, self.place, self.rows, self.open, lambda: snapshot.sources, fetch)


class DropPart(Part):
    def __init__(self, dataset: "BrowsedDataset", listed: DropList, files: ColumnFiles) -> None:
        super().__init__(dataset)
        self.listed, self._files = listed, files
        self._url = dataset.snapshot.layout.drops(listed.hash)

    @property
    def rows(self) -> int:
        return len(self._starts())

    def reader(self) -> ColumnReader:
        return DropColumns(self._dataset.snapshot, self.listed, self._files, self._dataset.fetch, self.rows)

    def drops(self) -> "Drops":
        data = self._data()
        return Drops(data, self._starts(data), self.listed, self._url)

    def _data(self) -> bytes:
        return self._dataset.fetch(self._url, self.listed.hash, REPACK)

    def _starts(self, data: bytes | None = None) -> Int64:
        """Find where each line starts."""

        def find() -> Int64:
            ends = np.flatnonzero(np.frombuffer(data or self._data(), np.uint8) == ord("\n"))
            return np.append(0, ends[:-1] + 1)

        return self._dataset.columns.get((self, None), find, lambda starts: starts.nbytes)


class Drops:
    """A list of drops, of which only those that are asked for are decoded."""

    def __init__(self, data: bytes, starts: Int64, listed: DropList, url: str) -> None:
        self._data, self._starts, self._listed, self._url = data, np.append(starts, len(data)), listed, url

    def of_reason(self, kind: str) -> Mask:
        """Tell which have a reason, or a rule of a filter. Looking for its key is ten times as fast as parsing."""
        buffers = [None, pa.py_buffer(self._starts), pa.py_buffer(self._data)]
        lines = pa.Array.from_buffers(pa.large_binary(), len(self._starts) - 1, buffers)
        start = re.escape(msgspec.json.encode(kind).decode()[:-1])
        return np.asarray(pc.match_substring_regex(lines, rf'"reason": ?{start}[":]'))

    def at(self, row: int) -> tuple[int, StoredDrop]:
        """Give a drop with its line among those of all the sources."""
        return decode_drop(self._data[self._starts[row] : self._starts[row + 1]], self._listed, self._url)

    def first_row(self, line: int) -> int:
        """Find the first drop of a line or a later one."""
        return bisect_left(range(len(self._starts) - 1), line, key=lambda row: self.at(row)[0])


Batch = tuple[Part, ...]


def columns_of(parts: Batch, names: Sequence[str]) -> pa.Table:
    """Join some columns of consecutive parts, of which one may have as a dictionary what another has plain."""
    by_part = [list(part.fields(Field((name,), pa.null()) for name in names)) for part in parts]
    columns = []
    for arrays in zip(*by_part, strict=True):
        alike = arrays if len({array.type for array in arrays}) == 1 else map(plain, arrays)
        columns.append(pa.chunked_array([chunk for array in alike for chunk in chunks_of(array)]))
    return pa.table(columns, names=names)


class Table:
    """`fields` are all that a condition can name, and `stored` those that are not built in."""

    def __init__(self, schema: pa.Schema, stored: Sequence[str], parts: Sequence[Part]) -> None:
        self.schema, self.parts = schema, parts
        self.fields = list(fields_of(schema))
        self.stored = [field for field in self.fields if field.path[0] in stored]

    def labels(self, *names: str | None) -> list[Field]:
        """Find the stored fields of text that have some names, in any letter case."""
        by_name = {field.name.lower(): field for field in self.stored if pa.types.is_string(field.type)}
        return [by_name[name.lower()] for name in names if name and name.lower() in by_name]


class BrowsedDataset:
    """Holds what pages have read. Any thread may use it."""

    def __init__(self, snapshot: Snapshot, location: str) -> None:
        """`location` is what a command needs to open it."""
        self.snapshot, self.manifest, self.location = snapshot, snapshot.manifest, location
        self.is_local = storage.is_local(snapshot.layout.root)
        self.columns, self.results = Cache(_COLUMN_BYTES), Cache(_RESULT_BYTES)
        self.text = TextReader(snapshot)

    @cached_property
    def shards(self) -> list[ShardPart]:
        tables = {split: self.snapshot.shards(split) for split in self.manifest.splits}
        return [
            ShardPart(self, table, index, place)
            for split, table in tables.items()
            for index, place in enumerate(self.snapshot.shard_rows(split))
        ]

    @cached_property
    def batches(self) -> list[Batch]:
        """The shards, and on a disk the small ones together."""
        firsts = offsets_of([part.rows for part in self.shards]).tolist()
        size = _BATCH_ROWS if self.is_local else 1
        alike = groupby(zip(self.shards, firsts, strict=False), lambda pair: pair[1] // size)
        return [tuple(part for part, _ in pairs) for _, pairs in alike]

    @cached_property
    def drop_lists(self) -> list[DropPart]:
        listed = zip(self.snapshot.drop_lists, self.snapshot.column_files[None], strict=True)
        return [DropPart(self, each, files) for each, files in listed]

    @cached_property
    def documents(self) -> Table:
        schema = document_schema(self.manifest)
        return Table(schema, [name for name in schema.names if name not in BUILT_IN], self.shards)

    @cached_property
    def drops(self) -> Table:
        return Table(drop_schema(self.manifest), self.manifest.column_names(), self.drop_lists)

    def beside(self, suffix: str) -> str:
        """Suggest a place for a dataset that is made of this one. A web server and the Hub take no writes."""
        root = self.snapshot.layout.root
        return f"{urls.base_name(root) if urls.scheme(root) in ('http', 'https', 'hf') else root}-{suffix}"

    def fetch(self, url: str, expected: str, remedy: str) -> bytes:
        """Read a file that is named by its hash. The system keeps a disk's files in memory already."""
        read = partial(read_checked, url, expected, remedy)
        return read() if self.is_local else self.columns.get(url, read, len)

    def scan(
        self,
        work: Callable[[P], T],
        parts: Sequence[P],
        has_enough: Callable[[T], bool] | None = None,
        is_timed: bool = True,
    ) -> list[T]:
        """Work on parts in order, until one's result is enough or the time is up. Give the results so far."""
        width = min(available_cores(), _MOST_THREADS) if self.is_local else _REMOTE_THREADS
        results, running, ends = list[T](), deque[Future[T]](), time.monotonic() + SCAN_SECONDS
        with storage.RequestThreads(width) as threads:
            while len(results) < len(parts):
                # Where the first part may be enough, a store is asked for no more than it has given so far.
                ahead = width if self.is_local or not has_enough else min(max(len(results), 1), width)
                for part in parts[len(results) + len(running) : len(results) + ahead]:
                    running.append(threads.submit(work, part))
                results.append(running.popleft().result())
                if (has_enough and has_enough(results[-1])) or (
                    is_timed and (time.monotonic() > ends or is_stopping())
                ):
                    break
        pa.default_memory_pool().release_unused()  # It would else keep 200 MB that the threads have freed.
        return results
