"""A version's lists of dropped records, and the table that places them among the lines of its sources."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import msgspec
import numpy as np
import xxhash

from formats import storage
from formats.dataset import tables
from formats.dataset.columns import Columns, ColumnWriter, rows_of, write_columns
from formats.dataset.layout import Layout
from formats.documents import Int64
from formats.hashes import check_file, damaged_file, read_checked
from schemas.manifest import ColumnFiles, DropList, Manifest, StoredDrop
from schemas.stages import Reject
from schemas.stored import load

_DECODER = msgspec.json.Decoder(StoredDrop)


class DropWriter(contextlib.ExitStack):
    """Writes one list, from drops that come in the order of their lines. Leaving before `finish` writes nothing."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout, self._digest = layout, xxhash.xxh3_128()
        self._file: IO[bytes] | None = None
        self.counts, self.tokens = Counter[str](), Counter[str]()  # By reason.
        self._columns, self._lines = ColumnWriter(), list[Int64]()

    def add(self, drops: Sequence[StoredDrop]) -> None:
        if not drops:
            return
        if self._file is None:
            self._path = self.enter_context(storage.staging(self._layout.url("drops")))
            self._file = self.enter_context(open(self._path, "r+b"))  # noqa: SIM115
        data = msgspec.json.Encoder().encode_lines(drops)
        self._file.write(data)
        self._digest.update(data)
        for drop in drops:
            self.counts[drop.reason] += 1
            self.tokens[drop.reason] += drop.tokens

    def add_columns(self, columns: Columns, lines: Int64) -> None:
        """Give the columns of the drops at these lines. Each drop must get its row, in any order."""
        self._columns.add(columns, len(lines))
        self._lines.append(lines)

    def finish_columns(self) -> ColumnFiles:
        columns = self._columns.take()
        if not columns:
            return ()
        return write_columns(self._layout, rows_of(columns, np.concatenate(self._lines).argsort(kind="stable")))

    def finish(self) -> str | None:
        """Publish the list and return its hash, or None where nothing was dropped."""
        if self._file is None:
            return None
        self._file.close()
        storage.publish(self._path, self._layout.drops(self._digest.hexdigest()))
        return self._digest.hexdigest()


def read_drops(layout: Layout, listed: DropList) -> Iterator[tuple[int, StoredDrop]]:
    """Yield each drop of a list with its line among those of all the sources."""
    url = layout.drops(listed.hash)
    for entry in read_checked(url, listed.hash).splitlines():
        yield decode_drop(entry, listed, url)


def decode_drop(entry: bytes, listed: DropList, url: str) -> tuple[int, StoredDrop]:
    try:
        drop = _DECODER.decode(entry)
    except ValueError as error:
        raise damaged_file(url, f"it is not a list of drops ({error})") from None
    if not 0 <= drop.line < listed.lines:
        raise damaged_file(url, "it names a line that it does not cover")
    return listed.first_line + drop.line, drop


def read_rejects(layout: Layout, manifest: Manifest) -> Iterator[Reject]:
    if manifest.rejects:
        url = layout.rejects(manifest.rejects)
        with contextlib.closing(storage.reader(url, check_file(url, manifest.rejects))) as entries:
            yield from (load(entry, Reject) for entry in entries)


def encode_drop_table(lists: Iterable[DropList]) -> bytes:
    rows = list(lists)
    numbers = {name: [row[name] for row in rows] for name in ("first_line", "lines")}
    return tables.encode({"hash": bytes.fromhex("".join(row.hash for row in rows)), **numbers})


def decode_drop_table(data: bytes) -> list[DropList]:
    table = tables.Table(data)
    hashes = [bytes(name).hex() for name in table.hashes("hash")]
    first_lines, counts = (table.numbers(name, len(hashes)).tolist() for name in ("first_line", "lines"))
    rows = zip(hashes, first_lines, counts, strict=True)
    return [DropList(hash=name, first_line=first_line, lines=lines) for name, first_line, lines in rows]
