"""Open a dataset: one committed version, and one split of it as a sequence of documents."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice, repeat
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np
from msgspec import UNSET

from formats.dataset.columns import LOST_COLUMNS, DocumentColumns, decode_file_table, document_schema
from formats.dataset.drops import decode_drop_table
from formats.dataset.layout import Layout, column_table_path
from formats.dataset.manifest import RESTORE_VERSION, explain_absence, parse_location, read_manifest
from formats.dataset.tables import LocationTable, ShardTable, SourceTable
from formats.documents import Documents, Ids, Int64, offsets_of
from formats.hashes import REPACK, damaged_file, read_checked
from formats.shard.header import damaged
from formats.shard.reader import Shard
from formats.storage import urls
from formats.tokenizer import Tokenizer
from schemas.curation_stages import ShardRows
from schemas.errors import DamagedError, DatasetError, MissingVersionError, NotFoundError, SettingsError, require_extra
from schemas.manifest import ColumnFile, ColumnFiles, ColumnGroup, DropList, Manifest, TokenizerInfo

T = TypeVar("T")

_OPEN_SHARDS = 128


class Origin(NamedTuple):
    """Where a document came from. `line` counts from 1; in Parquet and token files it is the row."""

    file: str
    line: int


class Snapshot:
    """One version of a dataset, with all its splits."""

    def __init__(self, layout: Layout, manifest: Manifest) -> None:
        self.layout, self.manifest = layout, manifest

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "Snapshot":
        root, version = parse_location(location)
        layout = Layout(root)
        manifest = read_manifest(layout, version)
        if manifest is None and version:  # The current version needs no lasting copy.
            manifest = read_manifest(layout)
        if manifest is None or version not in (None, manifest.id):
            raise explain_absence(layout, version)
        return cls(layout, manifest)

    @property
    def url(self) -> str:
        """The location that opens this very version, whatever is appended later."""
        return f"{self.layout.root}#{self.manifest.id}"

    @property
    def url_with_credentials(self) -> str:
        """The same for another process, which does not know the password or signature that it was opened with."""
        return f"{urls.with_credentials(self.layout.root)}#{self.manifest.id}"

    @cached_property
    def sources(self) -> SourceTable:
        return self.table(self.manifest.sources, SourceTable.decode)

    @cached_property
    def locations(self) -> LocationTable:
        return self.table(self.manifest.provenance.locations, LocationTable.decode)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.layout.root, self.manifest.tokenizer)

    @cached_property
    def drop_lists(self) -> list[DropList]:
        return [] if self.manifest.drops is UNSET else self.table(self.manifest.drops.table, decode_drop_table)

    @cached_property
    def column_files(self) -> dict[str | None, list[ColumnFiles]]:
        """The files of each shard's columns, by split, and under None those of each list of drops."""
        groups = self.manifest.provenance.columns
        by_group = [
            [ColumnFile(origin=group.origin, hash=name, schema=group.schema) for name in self.files_of(group)]
            for group in groups
        ]
        parts = zip(*by_group, strict=True) if groups else repeat(())
        return {name: list(islice(parts, count)) for name, count in self.part_counts.items()}

    @property
    def part_counts(self) -> dict[str | None, int]:
        """Count each split's shards, and under None the lists of drops, in the order in which a group lists them."""
        shards = [(name, split.shards) for name, split in sorted(self.manifest.splits.items())]
        return dict([*shards, (None, len(self.drop_lists))])

    def files_of(self, group: ColumnGroup) -> list[str | None]:
        url = self.layout.url(column_table_path(group.table))
        hashes = _decoded(url, group.table, decode_file_table, LOST_COLUMNS)
        if len(hashes) != sum(self.part_counts.values()):
            raise damaged_file(url, "it lists the files of other shards", LOST_COLUMNS)
        return hashes

    def shard_rows(self, split: str) -> Iterator[ShardRows]:
        table = self.shards(split)
        places = zip(
            offsets_of(table.documents).tolist(), table.first_line.tolist(), self.column_files[split], strict=False
        )
        for document, line, files in places:
            yield ShardRows(
                split=split, first_document=document, first_line=line, sources=self.manifest.sources, files=files
            )

    def columns(self, split: str) -> Iterator[DocumentColumns]:
        """Yield the columns of each shard of a split."""
        table = self.shards(split)
        for index, place in enumerate(self.shard_rows(split)):
            shard = partial(self.open_shard, table, index)
            yield DocumentColumns(self.layout, place, table.documents.item(index), shard, lambda: self.sources)

    def origin(self, line: int) -> Origin:
        """Place a line, which counts from 0 among those of all the sources."""
        if line >= self.sources.first_line[-1]:
            raise damaged_file(self.layout.table(self.manifest.sources), "it lacks the line of a record")
        (source,), (number,) = self.sources.place(np.array([line]))
        return Origin(self.sources.name[source], int(number))

    def table(self, name: str, decode: Callable[[bytes], T]) -> T:
        return read_table(self.layout, name, decode)

    def shards(self, split: str) -> ShardTable:
        counts = self.manifest.splits.get(split)
        if counts is None:
            remedy = "Pack it with --val-fraction or --val, or choose" if split == "val" else "Choose"
            raise DatasetError(
                f"{self.layout.root} has no split {split!r}. {remedy}: {', '.join(self.manifest.splits)}."
            )
        table = self.table(counts.table, ShardTable.decode)
        totals = (len(table), table.documents.sum(), table.tokens.sum())
        if totals != (counts.shards, counts.documents, counts.tokens) or not table.documents.all():
            raise damaged_file(self.layout.table(counts.table), "its counts differ from the manifest's")
        return table

    def open_shard(self, table: ShardTable, index: int, copy: str | None = None) -> Shard:
        """Open the shard, or a local `copy` of it, once it is known to be the one that the manifest names."""
        counts = int(table.size[index]), int(table.documents[index]), int(table.tokens[index])
        try:
            return open_named_shard(self.layout, table.name(index), counts, self.manifest.tokenizer, copy)
        except DamagedError:
            self.check_not_retired()
            raise

    def check_not_retired(self) -> None:
        """Where a shard is lost, tell a version that was removed on purpose from one that is damaged."""
        if read_manifest(self.layout, self.manifest.id) is None:
            current = read_manifest(self.layout)
            if current and current.id != self.manifest.id:
                raise MissingVersionError(
                    f"`tokenmill gc` retired {self.url} while it was being read. {RESTORE_VERSION}"
                )

    def runs(self, table: ShardTable, index: int, tokens: int) -> Iterator[tuple[Shard, int, int]]:
        """Yield a shard with each run of its documents of about so many `tokens`. If it changes, it is opened anew."""
        shard = self.open_shard(table, index)
        for start, stop in shard.runs(0, len(shard), tokens):
            if shard.has_changed():
                shard = self.open_shard(table, index)
            yield shard, start, stop


def read_table(layout: Layout, name: str, decode: Callable[[bytes], T]) -> T:
    return _decoded(layout.table(name), name, decode, REPACK)


def _decoded(url: str, name: str, decode: Callable[[bytes], T], remedy: str) -> T:
    try:
        return decode(read_checked(url, name, remedy))
    except ValueError as error:
        raise damaged_file(url, str(error), remedy) from None


def open_named_shard(
    layout: Layout, name: str, counts: tuple[int, int, int], tokenizer: TokenizerInfo, copy: str | None = None
) -> Shard:
    """Open a shard that must have this name, this tokenizer, and these `counts` of bytes, documents and tokens."""
    url, (size, documents, tokens) = layout.shard(name), counts
    try:
        shard = Shard(copy or url, size, url)
    except NotFoundError:
        raise damaged(url, "it is missing") from None
    header = shard.header
    found = (shard.hash, header.documents, header.tokens, header.fingerprint, header.width)
    if found != (name, documents, tokens, tokenizer.fingerprint, tokenizer.token_width):
        raise damaged(url, "it is not the shard that the manifest names; another has taken its place")
    return shard


def tokenizers_of(snapshots: Sequence[Snapshot]) -> dict[str, Tokenizer]:
    """Give each dataset's tokenizer by its location, with the version where one location has several tokenizers."""
    at_root: dict[str, set[str]] = {snapshot.layout.root: set() for snapshot in snapshots}
    for snapshot in snapshots:
        at_root[snapshot.layout.root].add(snapshot.manifest.tokenizer.fingerprint)
    tokenizers = {}
    for snapshot in snapshots:
        is_ambiguous = len(at_root[snapshot.layout.root]) > 1
        tokenizers[snapshot.url if is_ambiguous else snapshot.layout.root] = snapshot.tokenizer
    return tokenizers


class Dataset:
    """The documents of one `split`. `data[i]` is a read-only numpy array of ids. It has a `len`, and can be pickled."""

    def __init__(self, snapshot: Snapshot, split: str, table: ShardTable | None = None) -> None:
        self._snapshot, self.split = snapshot, split
        self._table = table = table or snapshot.shards(split)
        self._first: Int64 = offsets_of(table.documents)
        self._open = lru_cache(_OPEN_SHARDS)(lambda index: snapshot.open_shard(table, index))

    def __reduce__(self) -> tuple[Any, ...]:
        return open_dataset, (self._snapshot.url_with_credentials, self.split)

    def __repr__(self) -> str:
        return f"<Dataset {self._snapshot.url} {self.split}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __len__(self) -> int:
        return int(self._first[-1])

    def __getitem__(self, index: SupportsIndex) -> Ids:
        number, local = self._locate(index)
        shard = self._shard(number)
        return shard.tokens(int(shard.offsets[local]), int(shard.offsets[local + 1]))

    def __iter__(self) -> Iterator[Ids]:
        for documents in self.batches():
            yield from documents.split()

    @property
    def id(self) -> str:
        """The id of the version that is open."""
        return self._snapshot.manifest.id

    @property
    def num_tokens(self) -> int:
        """The tokens of this split."""
        return self._snapshot.manifest.splits[self.split].tokens

    @property
    def vocab_size(self) -> int:
        """The number of ids of its tokenizer."""
        return self._snapshot.manifest.tokenizer.vocab_size

    def decode(self, ids: Any) -> str:
        """Give the text of some ids, special tokens included, by the dataset's tokenizer."""
        return self._snapshot.tokenizer.decode(ids)

    def document(self, index: SupportsIndex) -> Documents:
        """Give one document: its `tokens`, and its `targets` and `prefix` flags (None for plain text)."""
        number, local = self._locate(index)
        return self._shard(number).documents(local, local + 1)

    def origin(self, index: SupportsIndex) -> Origin:
        """Give a document's source `file`, and its `line` there from 1."""
        return self._snapshot.origin(self.line(index))

    def origins(self, indices: Int64) -> Iterator[Origin]:
        """Yield the origins of many documents, whose indices must not fall."""
        sources, numbers = self._snapshot.sources, self._first.searchsorted(indices, "right") - 1
        for number in np.unique(numbers).tolist():
            local = indices[slice(*numbers.searchsorted([number, number + 1]))] - self._first[number]
            files, lines = sources.place(self._lines(number, local))
            yield from map(Origin, map(sources.name.__getitem__, files.tolist()), lines.tolist())

    def line(self, index: SupportsIndex) -> int:
        """Give a document's line among those of all the sources, from 0. It rises, except in a mixture."""
        number, local = self._locate(index)
        return int(self._lines(number, np.array([local]))[0])

    def columns(self, *names: str) -> Any:
        """Give the named columns, or all, as a `pyarrow.Table` whose row `i` is of document `i`."""
        require_extra("pack", "Reading columns", "pyarrow")
        import pyarrow as pa

        known = document_schema(self._snapshot.manifest).names
        if unknown := [name for name in names if name not in known]:
            raise SettingsError(
                f"{self._snapshot.layout.root} has no column {unknown[0]!r}. It has: {', '.join(known)}."
            )
        by_shard = self._snapshot.columns(self.split)
        return pa.concat_tables(pa.table({name: columns[name] for name in names or known}) for columns in by_shard)

    def batches(self, tokens: int = 1 << 22) -> Iterator[Documents]:
        """Yield the documents in order, about `tokens` at a time, as flat `tokens` with their `lengths` and flags."""
        for number in range(len(self._table)):
            for shard, start, stop in self._snapshot.runs(self._table, number, tokens):
                yield shard.documents(start, stop)

    def _lines(self, number: int, documents: Int64) -> Int64:
        """Give the lines, among those of all the sources, of some documents of one shard. They must not fall."""
        shard, first = self._shard(number), int(documents[0])
        in_task = shard.lines(first, int(documents[-1]) + 1)[documents - first]
        first_line = int(self._table.first_line[number])
        if in_task.min() < 0 or first_line + int(in_task.max()) >= self._snapshot.sources.first_line[-1]:
            raise damaged(shard.name, "it names a line that no source has")
        return first_line + in_task

    def _shard(self, number: int) -> Shard:
        shard = self._open(number)
        if shard.has_changed():
            self._open.cache_clear()
            shard = self._open(number)
        return shard

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"document {position} is out of range: split {self.split!r} has {len(self):,}")
        position %= len(self)
        number = int(self._first.searchsorted(position, "right")) - 1
        return number, position - int(self._first[number])


def open_dataset(url: str | os.PathLike[str], split: str = "train") -> Dataset:
    """Open a split of the dataset at a path or URL. `URL#ID` opens an earlier version."""
    return Dataset(Snapshot.open(url), split)
