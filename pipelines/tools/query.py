"""`tokenmill query`: SQL over a dataset's columns. They stream into DuckDB shard by shard, from any store.

DuckDB could read the Parquet itself, but would check no checksum, need the store's credentials, and have its own rules
for types.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.json

from formats.dataset import Snapshot
from formats.dataset.column_types import python_values
from formats.dataset.columns import ColumnReader, Fetch, document_schema, file_names, stored_types
from formats.hashes import REPACK, read_checked
from pipelines.curate.sql import connect, explained, with_quoted_names
from schemas.errors import SettingsError, TokenmillError
from schemas.manifest import ColumnFiles, DropList, Manifest

_TWIN = pa.struct({"file": pa.string(), "line": pa.int64()})
_STORED_DROP = pa.schema({"line": pa.int64(), "reason": pa.string(), "tokens": pa.int64(), "twin": _TWIN})
_DROP_TYPES = {
    "file": pa.string(),
    "line": pa.int64(),
    "reason": pa.string(),
    "tokens": pa.int64(),
    "twin_file": pa.string(),
    "twin_line": pa.int64(),
}
_RESULT_ROWS = 8192


class QueryResult(Sequence[dict[str, Any]]):
    """The rows of a query, each a dict. `table` has them as a `pyarrow.Table`."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.table.to_batches(_RESULT_ROWS):
            yield from rows_in(batch)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        numbers = range(len(self))[index]
        if isinstance(numbers, int):
            return rows_in(self.table.slice(numbers, 1))[0]
        return rows_in(self.table.take(np.array(numbers, np.int64)))

    def __repr__(self) -> str:
        return f"<QueryResult of {len(self):,} rows: {self[:5]}>"


def rows_in(batch: Any) -> list[dict[str, Any]]:
    names = batch.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(python_values, batch.columns), strict=True)]


def drop_schema(manifest: Manifest) -> pa.Schema:
    return pa.schema(_DROP_TYPES | stored_types(manifest))


class DropColumns(ColumnReader):
    """A list's stored columns, and those that its lines have. Given its `rows`, it reads the list only for those."""

    def __init__(
        self, snapshot: Snapshot, listed: DropList, files: ColumnFiles, fetch: Fetch = read_checked, rows: int = 0
    ) -> None:
        self._snapshot, self._listed, self._fetch = snapshot, listed, fetch
        super().__init__(snapshot.layout, files, rows or len(self._own["line"]), fetch)

    @cached_property
    def _own(self) -> dict[str, Any]:
        snapshot, listed = self._snapshot, self._listed
        data = self._fetch(snapshot.layout.drops(listed.hash), listed.hash, REPACK)
        options = pyarrow.json.ParseOptions(explicit_schema=_STORED_DROP, unexpected_field_behavior="ignore")
        drops = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options).flatten()
        sources, lines = snapshot.sources.place(listed.first_line + drops["line"].to_numpy())
        own = [file_names(snapshot.sources, sources), pa.array(lines), *drops.columns[1:]]
        return dict(zip(_DROP_TYPES, own, strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._own[name] if name in _DROP_TYPES else super().__getitem__(name)


class _Table:
    """What DuckDB scans, as often as a query needs. The columns that are not `needed` are null, and are never read."""

    def __init__(self, schema: pa.Schema, parts: Callable[[], Iterator[ColumnReader]]) -> None:
        self.schema, self._parts = schema, parts
        self.needed = set(schema.names)
        self.failure: TokenmillError | None = None

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for part in self._parts():
                arrays = [
                    part[field.name] if field.name in self.needed else pa.nulls(part.rows, field.type)
                    for field in self.schema
                ]
                yield from pa.table(arrays, schema=self.schema).to_batches()
        except TokenmillError as error:  # DuckDB would hand back only its text, within a traceback.
            self.failure = error
            raise


def run_query(snapshot: Snapshot, sql: str) -> Generator[pa.RecordBatch, None, None]:
    """Yield the result in batches, of which the first has no rows."""
    manifest = snapshot.manifest

    def documents() -> Iterator[ColumnReader]:
        return (columns for split in manifest.splits for columns in snapshot.columns(split))

    def drops() -> Iterator[ColumnReader]:
        listed = zip(snapshot.drop_lists, snapshot.column_files[None], strict=True)
        return (DropColumns(snapshot, each, files) for each, files in listed)

    tables = {
        "documents": _Table(document_schema(manifest), documents),
        "drops": _Table(drop_schema(manifest), drops),
    }
    names = list(dict.fromkeys(name for table in tables.values() for name in table.schema.names))
    sql = with_quoted_names(sql, names)
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as spill, connect(spill) as connection:
        try:
            with explained("The query", names):
                for name, table in tables.items():
                    connection.register(name, table)
                connection.execute("CREATE VIEW records AS FROM documents UNION ALL BY NAME FROM drops")
                _choose_columns(connection, sql, list(tables.values()))
                if (relation := connection.sql(sql)) is None:
                    raise SettingsError(
                        "The query gives no rows. Write a SELECT, as in 'SELECT count(*) FROM documents'."
                    )
                reader = relation.to_arrow_reader(_RESULT_ROWS)
                yield _for_users(pa.RecordBatch.from_pylist([], reader.schema))
                yield from map(_for_users, reader)
        except (SettingsError, OSError) as error:  # A fault in a later batch comes as an OSError.
            told = error if isinstance(error, SettingsError) else SettingsError(f"The query failed: {error}")
            raise next((table.failure for table in tables.values() if table.failure), told) from None


def _choose_columns(connection: Any, sql: str, tables: Sequence[_Table]) -> None:
    """Leave out the columns that neither the query nor its plan names. The plan spells out a `*`."""
    import duckdb

    statements = connection.extract_statements(sql)
    if len(statements) == 1 and statements[0].type == duckdb.StatementType.SELECT:
        with contextlib.suppress(duckdb.Error):  # The query itself will fail, with a message about its own text.
            (_, plan), *_ = connection.execute(f"EXPLAIN (FORMAT json) {sql}").fetchall()
            text = (sql + json.dumps(json.loads(plan), ensure_ascii=False)).lower()
            for table in tables:
                table.needed = {name for name in table.needed if name.lower() in text or not name.isidentifier()}


def _for_users(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give each column a name of its own, and make the 128-bit sums of whole numbers plain ones where they fit."""
    columns: dict[str, Any] = {}
    for name, values in zip(batch.schema.names, batch.columns, strict=True):
        if values.type == pa.decimal128(38, 0):
            with contextlib.suppress(pa.ArrowInvalid):
                values = values.cast(pa.int64())
        columns[name if name not in columns else f"{name}_{len(columns) + 1}"] = values
    return pa.record_batch(columns)


def query(snapshot: Snapshot, sql: str) -> QueryResult:
    tables = [pa.Table.from_batches([batch]) for batch in run_query(snapshot, sql)]
    return QueryResult(pa.concat_tables(tables, promote_options="permissive"))
