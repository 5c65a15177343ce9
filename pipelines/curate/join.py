"""`annotate --join`: add columns from a file whose rows name their records by `file` and `line`.

A job that replaces a version carries that one's annotations over in the same way.
"""

import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pipelines.curate.curator import Context, Curator, Plan
from schemas.errors import InputError, TokenmillError
from schemas.settings import Config, about
from schemas.units import plural, some

if TYPE_CHECKING:
    from formats.dataset import Snapshot
    from pipelines.curate.batch import Batch


_LINE_BITS = 40
_LARGEST_ROW = 256 << 20
_EVALUATION_FIELDS = ("url", "split", "document", "file", "line", "tokens", "loss")


class Join(Curator):
    """The rows travel as one Parquet file. A document that they do not name keeps what it had in those columns."""

    class Flags(Config, frozen=True, kw_only=True):
        join: Annotated[
            tuple[str, ...],
            about("Add the fields of this file, whose `file` and `line` name a document. Repeatable.", names="records"),
        ] = ()

    commands = ("annotate",)

    def __init__(self, settings: Mapping[str, Any], data: bytes = b"") -> None:
        import numpy as np
        import pyarrow as pa
        import pyarrow.parquet

        self._rows, self._updated = (
            pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(),
            settings.get("updated", ()),
        )
        self._names = [name for name in self._rows.column_names if name not in ("file", "line", "tokens")]
        self._may_lose = settings.get("may_lose", False)
        self._files = self._rows["file"].unique()
        keys = self._keys(self._rows["file"], self._rows["line"])
        self._order = np.argsort(keys)
        self._sorted_keys = keys[self._order]

    @classmethod
    def plan(cls, flags: Flags, context: Context) -> Plan:
        from formats.dataset.columns import RESERVED, first_spellings

        assert context.dataset
        manifest = context.dataset.manifest
        rows = _placed(_only_losses(_read_rows(flags.join), context.dataset), context.dataset)
        spellings = first_spellings(manifest.column_names("annotation"))
        rows = rows.rename_columns([spellings.get(name.lower(), name) for name in rows.column_names])
        taken = {*RESERVED, *(name.lower() for name in manifest.column_names("field", "measure"))}
        names = [name for name in rows.column_names if name.lower() not in taken]
        if not names:
            raise InputError(f"--join has no field that the dataset lacks: {', '.join(rows.column_names)}. Rename one.")
        if skipped := [name for name in rows.column_names if name not in ("file", "line", *names)]:
            context.warn(f"--join leaves out the fields that the dataset has of its own: {', '.join(skipped)}.")
        updated = [name for name in names if name in manifest.column_names("annotation")]
        return plan_join(rows.select(["file", "line", *names]), updated=updated, rows=len(rows))

    def apply(self, batch: "Batch") -> None:
        import numpy as np
        import pyarrow as pa

        from formats.dataset.columns import Column, ColumnWriter

        keys = self._keys(batch.column("file"), batch.column("line"))
        places = np.minimum(np.searchsorted(self._sorted_keys, keys), len(self._order) - 1)
        is_named = self._sorted_keys[places] == keys
        batch.counts["joined"] += int(is_named.sum())
        if "tokens" in self._rows.column_names:
            is_named &= self._is_unchanged(batch, self._order[places], is_named)
        rows = self._rows.take(pa.array(self._order[places], mask=~is_named))
        for name in self._names:
            values = rows[name]
            if name in self._updated:
                both = ColumnWriter()
                for part in (values, batch.column(name)):
                    both.add({name: Column(part, "annotation")}, len(keys))
                values = both.take()[name].values.take(np.arange(len(keys)) + len(keys) * ~is_named)
            batch.add_column(name, values)

    @classmethod
    def review(cls, settings: Mapping[str, Any], counts: Counter[str]) -> list[str]:
        unmatched = settings.get("rows", 0) - counts["joined"]
        if "rows" in settings and not counts["joined"]:
            raise InputError(
                "No row of --join names a document, so nothing was added. Check that its lines count from 1."
            )
        return (
            [f"--join has {plural(unmatched, 'row')} whose record is no document of this dataset."]
            if unmatched > 0
            else []
        )

    def _is_unchanged(self, batch: "Batch", places: Any, is_named: Any) -> Any:
        """Rows that are carried over have their document's length. Another length shows another record in its line."""
        is_unchanged = self._rows["tokens"].take(places).to_numpy() == batch.lengths
        if len(changed := (is_named & ~is_unchanged).nonzero()[0]) and not self._may_lose:
            raise InputError(
                f"{batch.place(int(changed[0]))} is not the document that got the columns {', '.join(self._names)}. "
                "Give another --output, or --overwrite to leave them null where a document has changed."
            )
        return is_unchanged

    def _keys(self, files: Any, lines: Any) -> Any:
        import numpy as np
        import pyarrow.compute as pc

        return np.asarray(pc.index_in(files, self._files).fill_null(-1), np.int64) << _LINE_BITS | np.asarray(lines)


def plan_join(rows: Any, /, **options: Any) -> Plan:
    """Plan the join of an Arrow table that has `file` and `line`, and `tokens` if its rows are carried over."""
    import pyarrow.parquet

    data = io.BytesIO()
    pyarrow.parquet.write_table(rows, data, compression="zstd")
    return Plan({}, options, data.getvalue(), reads_text=False, reads_columns=True, origin="annotation")


class _RowParser:
    paths: tuple[str, ...] = ("file", "line")
    further_paths: tuple[str, ...] | None = None
    kept_paths: tuple[str, ...] = ("*",)

    def parse_page(self, page: Any) -> Any:
        return self.parse(page.fields)

    def parse(self, record: Mapping[str, Any]) -> dict[str, Any]:
        from pipelines.read.records import BadRecord

        fields = {key.lower() if key.lower() in self.paths else key: value for key, value in record.items()}
        file, line = fields.get("file"), re.fullmatch(r"\s*(\d{1,12})(\.0)?\s*", str(fields.get("line")))
        if not (isinstance(file, str) and line):
            raise BadRecord(
                f"it needs a `file` and a `line`, as `tokenmill query` gives them (fields found: {some(list(record))})"
            )
        return fields | {"file": str(file), "line": int(line[1])}


def _read_rows(files: Sequence[str]) -> Any:
    import pyarrow as pa

    from formats.dataset.column_types import converted
    from formats.dataset.columns import ColumnWriter
    from pipelines.curate.fields import column_of
    from pipelines.read.inputs import find_sources
    from pipelines.read.pieces import place, read_piece
    from schemas.sources import Piece

    writer = ColumnWriter()
    for source in find_sources(files, ()).sources:
        piece = Piece(source=source, size=source.size)
        for batch in read_piece(piece, _RowParser(), _LARGEST_ROW):
            for line, reason in batch.rejects[:1]:
                raise InputError(f"{place(piece, line)}: {reason}. Mend that row.")
            names = dict.fromkeys(name for row in batch.values for name in row if name)
            writer.add(
                {name: column_of([row.get(name) for row in batch.values], "annotation") for name in names},
                len(batch.values),
            )
    if not (columns := writer.take()):
        raise InputError("--join found no row. Give a file with the fields `file`, `line` and those to add.")
    return pa.table({name: converted(column.values, column.type) for name, column in columns.items()})


def _only_losses(rows: Any, dataset: "Snapshot") -> Any:
    """Take from a file of `runner eval --per-document` the losses on this dataset. Its `url` is no page's."""
    import pyarrow.compute as pc

    names = [name.lower() for name in rows.column_names]
    if sorted(names) != sorted(_EVALUATION_FIELDS):
        return rows
    rows = rows.rename_columns(names)
    evaluated, root = rows["url"].unique().to_pylist(), dataset.layout.root
    if root in evaluated:
        rows = rows.filter(pc.equal(rows["url"], root))
    elif len(evaluated) > 1:
        raise InputError(
            f"--join has the losses on several datasets, and none is {root}: {some(list(map(str, evaluated)))}. "
            "Run `runner eval` on this one."
        )
    else:
        _check_same_sources(str(evaluated[0]), dataset)
    return rows.select(["file", "line", "loss"])


def _check_same_sources(url: str, dataset: "Snapshot") -> None:
    """Another dataset may be a copy of this one, or another pack of the same files."""
    from formats.dataset import Snapshot

    def sizes_in(snapshot: Snapshot) -> dict[str, int]:
        return dict(zip(snapshot.sources.name, snapshot.locations.size.tolist(), strict=True))

    try:
        theirs = sizes_in(Snapshot.open(url))
    except TokenmillError:
        raise InputError(
            f"--join has the losses on {url}, which cannot be opened here to compare its files. Run `runner eval` on "
            f"{dataset.layout.root}. If that is a copy of it, join only the fields file, line and loss, as from "
            "`jq -c '{file, line, loss}' FILE`."
        ) from None
    if other := [name for name, size in sizes_in(dataset).items() if theirs.get(name, size) != size]:
        raise InputError(
            f"--join has the losses on {url}, whose {some(other)} is another file of that name. Run `runner eval` on "
            f"{dataset.layout.root}."
        )


def _placed(rows: Any, dataset: "Snapshot") -> Any:
    """Spell each row's `file` as the dataset does. Refuse a record that no source has, or that two rows name."""
    import numpy as np
    import pyarrow as pa

    sources, written = dataset.sources, rows["file"].combine_chunks().dictionary_encode()
    numbers_by_name, numbers = {name: number for number, name in enumerate(sources.name)}, []
    for name in written.dictionary.to_pylist():
        matches = [name] if name in numbers_by_name else sources.named(name)
        if len(matches) != 1:
            raise InputError(
                f"--join names {name!r}, which is not one source. Give one of: {some(matches or sources.name)}."
            )
        numbers.append(numbers_by_name[matches[0]])
    files, lines = np.array(numbers)[written.indices.to_numpy()], rows["line"].to_numpy()
    overall = sources.first_line[files] + lines - 1
    for row in np.flatnonzero((lines < 1) | (overall >= sources.first_line[files + 1]))[:1]:
        raise InputError(
            f"--join names line {lines[row]} of {sources.name[files[row]]}, which has no such line. Lines count from 1."
        )
    order = np.argsort(overall)
    for row in order[1:][np.diff(overall[order]) == 0][:1]:
        raise InputError(f"--join names {sources.name[files[row]]}, line {lines[row]} twice. Keep one row for it.")
    return rows.set_column(rows.column_names.index("file"), "file", pa.array(sources.name).take(files))
