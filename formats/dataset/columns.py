"""A dataset's columns: Parquet files with a row for each document of a shard, or for each drop of a list.

pyarrow is imported only once there is a column to read or write, so a plain pack and the runner never load it.

The manifest lists them under `provenance`, which the id does not cover, so the bytes that pyarrow writes decide
nothing. Fields, measures and annotations have files of their own, so `annotate` rewrites no other column. A file is
named by its own hash, since a shard's hash does not cover its fields. It keeps the types that its task found, so no
task waits for another's, and an append widens a column without rewriting it.
"""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import msgspec
import numpy as np

from formats import storage
from formats.dataset import tables
from formats.dataset.layout import Layout, column_table_path, columns_path
from formats.documents import Int64
from formats.hashes import damaged_file, hash_bytes, read_checked
from formats.shard.reader import Shard
from schemas.curation_stages import ShardRows
from schemas.manifest import ColumnFile, ColumnFiles, ColumnGroup, ColumnOrigin, Manifest

BUILT_IN = ("split", "document", "file", "line", "tokens")
# No stored column has one of these names, in any letter case.
RESERVED = (*BUILT_IN, "reason", "twin_file", "twin_line", "text")
LOST_COLUMNS = (
    "The tokens are not affected. Restore it from a copy, run again the command that made the columns, or give up what "
    "it held with `tokenmill annotate URL --forget-damaged`."
)
_NO_FILE = bytes(16)
_BATCH_ROWS = 16_384


class Column(NamedTuple):
    """`values` is an Arrow array. A table's cells are text, and are read as the `type` that all of them spell."""

    values: Any
    origin: ColumnOrigin
    type: Any = None


Columns = dict[str, Column]
Fetch = Callable[[str, str, str], bytes]  # `read_checked`, or a cache in front of it.


def changed(columns: Columns, change: Callable[[Any], Any]) -> Columns:
    return {name: column._replace(values=change(column.values)) for name, column in columns.items()}


def rows_of(columns: Columns, rows: Int64) -> Columns:
    return changed(columns, lambda values: values.take(rows))


def take_rising(arrays: Iterable[Any], rows: Int64) -> Any:
    """Take rising rows of consecutive arrays, without joining those first."""
    import pyarrow as pa

    chunks, start = [], 0
    for values in (chunk for array in arrays for chunk in chunks_of(array)):
        first, last = rows.searchsorted([start, start + len(values)])
        chunks += [values.take(rows[first:last] - start)] if first < last else []
        if (start := start + len(values)) > rows[-1]:
            break
    return pa.chunked_array(chunks)


def chunks_of(values: Any) -> list[Any]:
    return list(getattr(values, "chunks", [values]))


def without_prose(columns: Columns) -> Columns:
    """Keep only numbers and labels, of records whose text must be stored nowhere."""
    if not columns:
        return columns
    from formats.dataset import column_types

    return changed(columns, column_types.without_prose)


class ColumnWriter:
    """Collects the rows of one shard or one list of drops. A column that some of them lack is null there."""

    def __init__(self) -> None:
        self._parts: list[tuple[Columns, int]] = []

    def add(self, columns: Columns, rows: int) -> None:
        if rows:
            self._parts.append((columns, rows))

    def take(self) -> Columns:
        """Join the rows so far, and start anew."""
        parts, self._parts = self._parts, []
        names = first_spellings(name for columns, _ in parts for name in columns)
        parts = [({name.lower(): column for name, column in columns.items()}, rows) for columns, rows in parts]
        return {name: _joined([(columns.get(key), rows) for columns, rows in parts]) for key, name in names.items()}


def first_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name, in lower case, to its first spelling. One file's `URL` and another's `url` are one column."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.lower(), name)
    return spellings


def _joined(parts: Sequence[tuple[Column | None, int]]) -> Column:
    import pyarrow as pa

    from formats.dataset.column_types import common_type, converted

    present = [column for column, _ in parts if column]
    stored = reduce(common_type, (column.values.type for column in present))
    arrays = [converted(column.values if column else pa.nulls(rows), stored) for column, rows in parts]
    chunks = [chunk for array in arrays for chunk in chunks_of(array)]
    read_as = reduce(common_type, (column.type or column.values.type for column in present))
    return Column(pa.chunked_array(chunks, stored), present[-1].origin, read_as)


def write_columns(layout: Layout, columns: Columns) -> ColumnFiles:
    """Write a file for each origin."""
    origins = sorted({column.origin for column in columns.values()})
    return tuple(
        _write_file(layout, origin, {name: column for name, column in columns.items() if column.origin == origin})
        for origin in origins
    )


def _write_file(layout: Layout, origin: ColumnOrigin, columns: Columns) -> ColumnFile:
    import pyarrow as pa
    import pyarrow.parquet

    sink = pa.BufferOutputStream()
    table = pa.table({name: column.values for name, column in columns.items()})
    pyarrow.parquet.write_table(table, sink, compression="zstd", write_statistics=False)
    data = sink.getvalue().to_pybytes()
    storage.write(layout.url(columns_path(name := hash_bytes(data))), data)
    types = {name: column.type or column.values.type for name, column in columns.items()}
    return ColumnFile(origin=origin, hash=name, schema=_encode_schema(types))


def _encode_schema(types: Mapping[str, Any]) -> str:
    import pyarrow as pa

    return base64.b64encode(pa.schema(types).serialize()).decode()


@lru_cache(64)
def _types_in(schema: str) -> dict[str, Any]:
    import pyarrow as pa

    return {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))}


def paths_of(files: Iterable[ColumnFile]) -> list[str]:
    return [columns_path(file.hash) for file in files if file.hash]


def write_groups(layout: Layout, parts: Sequence[ColumnFiles]) -> tuple[ColumnGroup, ...]:
    """List the files of a version's shards and then of its lists of drops, in a table for each origin."""
    groups = []
    for origin in sorted({file.origin for files in parts for file in files}):
        from formats.dataset.column_types import common_type

        listed = [next((file for file in files if file.origin == origin), None) for files in parts]
        schemas = dict.fromkeys(file.schema for file in listed if file)
        fields = [field for schema in schemas for field in _types_in(schema).items()]
        names, types = first_spellings(name for name, _ in fields), dict[str, Any]()
        for written, found in fields:
            name = names[written.lower()]
            types[name] = common_type(types.get(name, found), found)
        groups.append(_group(origin, types, write_file_table(layout, [file.hash if file else None for file in listed])))
    return tuple(groups)


def write_file_table(layout: Layout, hashes: Iterable[str | None]) -> str:
    data = tables.encode({"hash": b"".join(bytes.fromhex(name) if name else _NO_FILE for name in hashes)})
    storage.write(layout.url(column_table_path(table := hash_bytes(data))), data)
    return table


def decode_file_table(data: bytes) -> list[str | None]:
    return [None if name == _NO_FILE else name.hex() for name in map(bytes, tables.Table(data).hashes("hash"))]


def _group(origin: ColumnOrigin, types: Mapping[str, Any], table: str) -> ColumnGroup:
    names = {name: str(value_type) for name, value_type in types.items()}
    return ColumnGroup(origin=origin, types=names, schema=_encode_schema(types), table=table)


def with_groups(manifest: Manifest, added: Sequence[ColumnGroup]) -> Manifest:
    """Add columns to a version. They take the place of any that have the same names."""
    others = without_columns(manifest, [name for group in added for name in group.types])
    return with_provenance(manifest, columns=(*others.provenance.columns, *added))


def without_columns(manifest: Manifest, names: Iterable[str]) -> Manifest:
    going, groups = {name.lower() for name in names}, []
    for group in manifest.provenance.columns:
        if left := {name: found for name, found in _types_in(group.schema).items() if name.lower() not in going}:
            groups.append(_group(group.origin, left, group.table))
    return with_provenance(manifest, columns=tuple(groups))


def with_provenance(manifest: Manifest, **changes: Any) -> Manifest:
    return msgspec.structs.replace(manifest, provenance=msgspec.structs.replace(manifest.provenance, **changes))


def stored_types(manifest: Manifest) -> dict[str, Any]:
    return {name: found for group in manifest.provenance.columns for name, found in _types_in(group.schema).items()}


def document_schema(manifest: Manifest) -> Any:
    import pyarrow as pa

    built_in = {name: pa.string() if name in ("split", "file") else pa.int64() for name in BUILT_IN}
    return pa.schema(built_in | stored_types(manifest))


def column_path(schema: Any, field: str) -> list[str] | None:
    """Find the column that has a field, and the keys that lead to the field within it."""
    parts = field.split(".")
    for count in range(len(parts), 0, -1):
        if (name := ".".join(parts[:count])) in schema.names:
            found = schema.field(name).type
            for key in parts[count:]:
                while hasattr(found, "value_type"):
                    found = found.value_type
                if key not in getattr(found, "names", ()):
                    return None
                found = found.field(key).type
            return [name, *parts[count:]]
    return None


class ColumnReader:
    """Gives the columns of one shard or one list of drops. A file is fetched and checked when it is first needed."""

    def __init__(self, layout: Layout, files: ColumnFiles, rows: int, fetch: Fetch = read_checked) -> None:
        self.layout, self.rows, self._fetch = layout, rows, fetch
        self._files = {name: file for file in files for name in _types_in(file.schema)}
        self._opened: dict[str, tuple[Any, Any]] = {}

    def __getitem__(self, name: str) -> Any:
        import pyarrow as pa

        from formats.dataset.column_types import converted

        wanted = _types_in(self._files[name].schema)[name]
        if (found := self._find(name)) is None:
            return pa.nulls(self.rows, wanted)
        _, parquet, written = found
        return converted(parquet.read([written], use_threads=False)[written], wanted)

    def take(self, name: str, rows: Int64) -> Any:
        """Give some rows of a column, which must rise. Those after the last of them are not decoded."""
        return take_rising(self._batches(name) if name in self._files else [self[name]], rows)

    def compact(self, name: str) -> Any:
        """Give a column in little memory: a few distinct texts as a dictionary array, and many in small chunks."""
        import pyarrow as pa
        import pyarrow.parquet

        if name not in self._files:
            return values.dictionary_encode() if pa.types.is_string((values := self[name]).type) else values
        if not (pa.types.is_string(_types_in(self._files[name].schema)[name]) and (found := self._find(name))):
            return self[name]
        data, parquet, written = found
        group = parquet.metadata.row_group(0)
        sizes = {
            each.path_in_schema: each.total_uncompressed_size for each in map(group.column, range(group.num_columns))
        }
        if pa.types.is_string(parquet.schema_arrow.field(written).type) and sizes[written] < 4 * group.num_rows:
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(data), read_dictionary=[written])
            return parquet.read([written], use_threads=False)[written]
        return pa.chunked_array(list(self._batches(name)))

    def stored(self) -> Columns:
        return {name: Column(self[name], file.origin) for name, file in self._files.items()}

    def _batches(self, name: str) -> Iterable[Any]:
        from formats.dataset.column_types import converted

        if (found := self._find(name)) is None:
            return [self[name]]
        (_, parquet, written), wanted = found, _types_in(self._files[name].schema)[name]
        batches = parquet.iter_batches(_BATCH_ROWS, columns=[written], use_threads=False)
        return (converted(batch[written], wanted) for batch in batches)

    def _find(self, name: str) -> tuple[Any, Any, str] | None:
        """Give the bytes of the file that has a column, the open file, and the column's name there."""
        if not (file := self._files[name].hash):
            return None
        data, parquet = self._open(file)
        written = first_spellings(parquet.schema_arrow.names).get(name.lower())
        return (data, parquet, written) if written else None

    def _open(self, name: str) -> tuple[Any, Any]:
        import pyarrow as pa
        import pyarrow.parquet

        if name not in self._opened:
            url = self.layout.url(columns_path(name))
            data = self._fetch(url, name, LOST_COLUMNS)
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
            if parquet.metadata.num_rows != self.rows:
                raise damaged_file(url, f"it does not have {self.rows:,} rows", LOST_COLUMNS)
            self._opened[name] = data, parquet
        return self._opened[name]


class DocumentColumns(ColumnReader):
    """A shard's stored columns, and the `BUILT_IN` ones, which follow from its index."""

    def __init__(
        self,
        layout: Layout,
        place: ShardRows,
        rows: int,
        shard: Callable[[], Shard],
        sources: Callable[[], tables.SourceTable],
        fetch: Fetch = read_checked,
    ) -> None:
        super().__init__(layout, place.files, rows, fetch)
        self._place, self._open_shard, self._sources = place, shard, sources

    def __getitem__(self, name: str) -> Any:
        import pyarrow as pa

        match name:
            case "split":
                return pa.repeat(self._place.split, self.rows)
            case "document":
                return pa.array(np.arange(self.rows) + self._place.first_document)
            case "tokens":
                return pa.array(np.diff(self._shard.offsets))
            case "file":
                return file_names(self._sources(), self._origins[0])
            case "line":
                return pa.array(self._origins[1])
        return super().__getitem__(name)

    @cached_property
    def _shard(self) -> Shard:
        return self._open_shard()

    @cached_property
    def _origins(self) -> tuple[Int64, Int64]:
        return self._sources().place(self._place.first_line + self._shard.lines(0, self.rows))


def file_names(sources: tables.SourceTable, numbers: Int64) -> Any:
    """Give the names of sources, by their numbers, as an Arrow array."""
    import pyarrow as pa

    first, last = int(numbers.min()), int(numbers.max())
    return pa.array(sources.name[first : last + 1], pa.string()).take(numbers - first)
