"""One JSON object that holds records: under a key, or by column, index or split, as pandas writes a table.

A first pass finds the object's shape, and a second reads the records. An object on one line starts as JSONL does, so
this format also gets the JSONL whose first line is long or alone, and reads it as JSONL.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from formats import storage
from formats.sniff import HEAD_SIZE, Content
from pipelines.read.archives import open_source
from pipelines.read.heads import Head, content_of, fetch_head, head_of
from pipelines.read.json_array import WINDOW, JsonArray, JsonCursor, JsonFault, batches_of, may_go_on
from pipelines.read.jsonl import Jsonl, first_fields
from pipelines.read.records import BATCH_BYTES, RECORDS_KEYS, RawBatch, RecordParser, shown_name, top_keys
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import some

ITSELF = "."  # As --records-key: each object is one record.

_DEPTH = 4  # Of the objects whose shapes are noted.
_MOST_KEYS, _MOST_INNER_KEYS, _LOOKED_AT_ITEMS = 256, 32, 20
_FLAT_LINE = re.compile(rb"(?:[^\n:]++|:(?!\s*[\[{]))*+\s*+")
_TWO_LINES = re.compile(rb"[^\n]*+(?:(?<=\})|(?<=\}\r))\n\s*+[^\s,\]}]")
_NESTING = re.compile(rb'"\s*:\s*[\[{]')
_INDENTED = re.compile(r'\{\s*\n\s*"')
_TURN_KEYS = {"role", "from"}
_FIRST_LOOK = 64 << 10  # Bytes, in which most files' first line ends.


class JsonObject(Jsonl):
    suffixes = (".json",)

    def recognises(self, head: Head) -> bool:
        if head.content is not Content.JSONL:
            return False
        is_jsonl = _TWO_LINES.match(head.data) or (head.is_whole and _FLAT_LINE.fullmatch(head.data))
        return not is_jsonl or head.reading.records_key not in (None, ITSELF)

    def cut(self, source: Source, head: Head, task_size: int) -> list[Piece]:
        """Cut what may be JSONL as such. If it is one line, its first piece has it all."""
        if _is_read_by_items(source, head):
            return [Piece(source=source, size=source.size)]
        return super().cut(source, head, task_size)

    def is_seekable(self, source: Source, head: Head) -> bool:
        if _is_read_by_items(source, head):
            return False
        with open_source(source) as file:
            storage.will_read(file, _FIRST_LOOK)
            return _is_plainly_jsonl(file, source)

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RawBatch]:
        if not piece.start:
            wanted = _WantedPaths(parser.paths, parser.further_paths)
            reader = _ObjectReader(file, piece.source, wanted, max_record, min(batch_bytes, WINDOW))
            records = reader.records(wants_all=parser.further_paths is None, may_span_lines=piece.stop is None)
            if records is not None:
                yield from reader.with_shares(batches_of(records, file, batch_bytes))
                return
            file.seek(0)
        yield from super().read(file, piece, parser, max_record, batch_bytes)

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        found: list[str] = []
        with open_source(source) as file, contextlib.suppress(InputError):  # `read` reports any fault.
            reader = _ObjectReader(file, source, _WantedPaths(paths, None), 256 * BATCH_BYTES, WINDOW)
            records = reader.records(wants_all=False)
            found += super().fields(source, paths) if records is None else first_fields(records)
        return found

    def place(self, piece: Piece, line: int) -> str:
        has_items = _is_read_by_items(piece.source, fetch_head(piece.source)) or (line and _is_one_line(piece))
        return JsonArray().place(piece, line) if has_items else super().place(piece, line)


def _is_read_by_items(source: Source, head: Head) -> bool:
    """Tell whether a file is surely no JSONL."""
    return source.reading.records_key not in (None, ITSELF) or _spans_lines(head, lambda: open_source(source), source)


def _spans_lines(head: Head, opened: Callable[[], AbstractContextManager[IO[bytes]]], source: Source) -> bool:
    """Tell whether the first object goes on past its line. JSONL whose first line is broken does not."""
    data, is_whole = head.data, head.is_whole
    if not (is_whole or b"\n" in data.strip() or head.suffix in Jsonl.suffixes):
        with opened() as file:
            stream = content_of(file, source)
            data, more = stream.readline(BATCH_BYTES), stream.read(HEAD_SIZE)
            data, is_whole = data + more, len(more) < HEAD_SIZE
            file.seek(0)
    text = data[data.find(b"{") :].decode("latin-1").rstrip()
    first, _, rest = text.partition("\n")
    if not rest:
        return False
    try:
        return json.JSONDecoder(parse_int=len).raw_decode(text)[1] > len(first)
    except json.JSONDecodeError as error:
        is_cut_by_head = not is_whole and may_go_on(error) and error.pos > len(first)
        return is_cut_by_head or bool(_INDENTED.match(text))
    except RecursionError:
        return False


def _is_one_line(piece: Piece) -> bool:
    with open_source(piece.source) as file:
        stream = content_of(file, piece.source)
        while (part := stream.readline(BATCH_BYTES)) and (part.isspace() or not part.endswith(b"\n")):
            pass
        return not stream.read(HEAD_SIZE).strip()


def _is_plainly_jsonl(file: IO[bytes], source: Source) -> bool:
    """Tell whether a second line follows the first soon, or the first is too flat to hold records."""
    stream = content_of(file, source)
    line = stream.readline(BATCH_BYTES)
    while line.isspace():
        line = stream.readline(BATCH_BYTES)
    return len(line) < BATCH_BYTES and (not _NESTING.search(line) or bool(stream.read(HEAD_SIZE).strip()))


class _WantedPaths(NamedTuple):
    """A parser's `paths` and `further_paths`."""

    paths: tuple[str, ...]
    further_paths: tuple[str, ...] | None


@dataclass
class _Shape:
    """A value in outline: its first character, its `size` in bytes, and the `count` of the values in it.

    `openings` are their first characters. An object has the shapes of its first `members`, and a hash of all its keys.
    An array has the `item_keys` of its first objects.
    """

    opening: str
    size: int = 0
    count: int = 0
    openings: set[str] = field(default_factory=set)
    members: dict[str, "_Shape"] = field(default_factory=dict)
    keys_hash: int = 0
    item_keys: set[str] = field(default_factory=set)

    @property
    def is_numbered(self) -> bool:
        """Its keys are those of pandas' usual index."""
        return bool(self.members) and all(key.removeprefix("-").isdecimal() for key in self.members)

    @property
    def record_keys(self) -> set[str]:
        """Give the keys of the records that it would hold, as an array of objects or as an object of them."""
        if self.openings == {"{"} and self.opening == "{" and (self.count > 1 or self.is_numbered):
            return set.intersection(*(set(member.members) for member in self.members.values()))
        return self.item_keys

    def walk(self, path: str = "") -> Iterator[tuple[str, "_Shape"]]:
        """Yield itself and the shapes within it, each with its dotted path."""
        yield path, self
        for key, member in self.members.items():
            yield from member.walk(f"{path}.{key}" if path else key)


class _OneRecord(Exception):  # noqa: N818
    """The first line of a file that is named as JSONL has a wanted field, so the rest need not be looked at."""


class _ObjectReader:
    def __init__(self, file: IO[bytes], source: Source, wanted: _WantedPaths, max_record: int, step: int) -> None:
        self._file, self._source, self._wanted, self._max_record, self._step = file, source, wanted, max_record, step
        self._head = head_of(file, source)
        self._key = source.reading.records_key
        self._keys = set(top_keys(wanted.paths))
        self._spans_lines = _spans_lines(self._head, lambda: contextlib.nullcontext(file), source)
        self._is_named_jsonl = self._head.suffix in Jsonl.suffixes and not self._spans_lines
        self._rows = 0  # Of a table by columns.

    def records(self, wants_all: bool, may_span_lines: bool = True) -> Iterator[bytes] | None:
        """Give the JSON of each record, or None for a file that is to be read as JSONL."""
        if self._key == ITSELF:
            return self._under(None) if self._spans_lines else None
        if not (self._spans_lines or self._key) and _is_plainly_jsonl(self._file, self._source):
            return None
        top, cursor = _Shape("{"), self._cursor()
        first_line = cursor.line
        try:
            self._note(cursor, top, 0)
        except _OneRecord:
            return None
        except JsonFault:
            if self._spans_lines or (not self._is_named_jsonl and self._looks_like_a_holder(top)):
                raise
            return None
        is_one_line = cursor.line == first_line
        if not (is_one_line or may_span_lines):
            raise InputError(
                f"{self._source.url} is one JSON object, and was taken for JSONL because its first line is long. "
                "Name the key of its records with --records-key."
            )
        is_alone = cursor.is_at_end()
        if self._key and (found := dict(top.walk()).get(self._key)) and found.opening in "[{":
            return self._under(self._key)
        if is_alone and self._key and not self._keys & top.members.keys():
            raise self._no_such_key(top)
        if is_alone and (records := self._by_shape(top, wants_all)):
            return records
        return None if is_one_line else self._under(None)

    def with_shares(self, batches: Iterator[RawBatch]) -> Iterator[RawBatch]:
        """Share a file's bytes out by rows where it is a table by columns, whose first row needs all of it."""
        for batch in batches:
            if self._rows:
                batch.stored = self._source.size * batch.counts.lines // self._rows
            yield batch

    def _cursor(self) -> JsonCursor:
        return JsonCursor(self._file, self._source, self._max_record, self._step)

    def _note(self, cursor: JsonCursor, shape: _Shape, depth: int) -> None:
        """Pass the next value, and fill in its shape."""
        start = cursor.offset
        if shape.opening == "[":
            for item in cursor.values():
                shape.count += 1
                shape.openings.add(chr(item[0]))
                if shape.count <= _LOOKED_AT_ITEMS and item.startswith(b"{"):
                    shape.item_keys.update(_loaded(item))
        elif shape.opening == "{" and depth < _DEPTH + (self._key or "").count("."):
            most = _MOST_INNER_KEYS if depth else _MOST_KEYS
            for key in cursor.keys():  # noqa: SIM118
                opening = cursor.next_character()
                if self._is_named_jsonl and not (depth or self._key) and key in self._keys and opening != "{":
                    raise _OneRecord
                shape.count += 1
                shape.openings.add(opening)
                shape.keys_hash = hash((shape.keys_hash, key))
                if len(shape.members) < most or key in self._keys or key in (self._key or "").split("."):
                    shape.members[key] = _Shape(opening)
                    self._note(cursor, shape.members[key], depth + 1)
                else:
                    cursor.skip(0 if key.isdecimal() else _DEPTH)  # A row is passed faster whole.
        else:
            cursor.skip()
        shape.size = cursor.offset - start

    def _looks_like_a_holder(self, top: _Shape) -> bool:
        """Tell whether the start of a broken object holds many records, which must not go as one bad line."""
        if self._keys & top.members.keys():
            return any(top.members[key].is_numbered for key in self._keys & top.members.keys())
        is_named = any(top.members[key].openings & {"[", "{"} for key in top.members.keys() & RECORDS_KEYS)
        return is_named or bool(self._holders(top)) or any(member.is_numbered for member in top.members.values())

    def _holders(self, top: _Shape) -> list[str]:
        """List the paths of the values that hold records with a wanted field. The turns of a chat are no records."""
        shapes = [(path, shape.record_keys) for path, shape in top.walk()]
        paths = [path for path, keys in shapes if keys & self._keys and not (path in self._keys and keys & _TURN_KEYS)]
        return [path for path in paths if not any(_is_within(path, other) for other in paths)]

    def _by_shape(self, top: _Shape, wants_all: bool) -> Iterator[bytes] | None:
        """Give the records that a lone object holds, or None where it is one itself."""
        columns, data = top.members.get("columns"), top.members.get("data")
        if columns and data and columns.opening == data.opening == "[" and data.openings <= {"["}:
            return self._by_rows()
        if self._is_by_columns(top, wants_all):
            return self._by_columns(next(iter(top.members.values())).count)
        is_record, holders = bool(self._keys & top.members.keys()), self._holders(top)
        if self._is_named_jsonl:
            holders = [] if is_record else [path for path in holders if path in RECORDS_KEYS or top.is_numbered]
        if not (holders or is_record):
            holders = self._likely_holders(top, wants_all)
            is_record = wants_all and bool(self._keys) and not top.is_numbered  # --map may take the whole object.
        if len(holders) + is_record > 1:
            ways = [
                f"--records-key {shown_name(path)} reads the records under that key" for path in holders[:5] if path
            ]
            ways += [f"--records-key {ITSELF} reads the whole object as one record"] * is_record
            raise InputError(f"{self._source.url} can be read in more than one way. {'; '.join(ways)}. Give one.")
        return self._under(holders[0]) if holders else None

    def _likely_holders(self, top: _Shape, wants_all: bool) -> list[str]:
        """Find the records where none has a wanted field, by the usual names or else by their share of the file."""
        if top.is_numbered and top.record_keys:
            return [""]
        lists = [(path, shape) for path, shape in top.walk() if shape.opening == "[" and shape.openings <= {"{"}]
        named = [path for path, _ in lists if path in RECORDS_KEYS]
        if named or not self._keys or self._is_named_jsonl or (wants_all and not self._spans_lines):
            return named
        return [path for path, shape in lists if 2 * shape.size > top.size]

    def _is_by_columns(self, top: _Shape, wants_all: bool) -> bool:
        """Tell whether each key is a column: an object by the same index as the others, or an array as long."""
        columns = list(top.members.values())
        if top.openings not in ({"{"}, {"["}) or len({(shape.count, shape.keys_hash) for shape in columns}) > 1:
            return False
        first, wanted = columns[0], [top.members[path] for path in self._wanted.paths if path in top.members]
        if first.is_numbered:
            return not first.members.keys() & self._keys
        if self._is_named_jsonl or first.members.keys() & _TURN_KEYS or not wanted:
            return False
        if first.opening == "[":
            return not wants_all and all('"' in shape.openings for shape in wanted)
        return len(columns) > 1 or not wants_all

    def _no_such_key(self, top: _Shape) -> InputError:
        paths = [shown_name(path) for path, shape in top.walk() if path and shape.record_keys]
        remedy = f"Give --records-key one of: {some(paths)}" if paths and not top.record_keys else "Leave out the flag"
        return InputError(f"{self._source.url} has no records under the key {self._key!r}. {remedy}.")

    def _under(self, path: str | None) -> Iterator[bytes]:
        """Yield the values at a dotted path of each object in the file, or with None the objects themselves."""
        cursor = self._cursor()
        while not cursor.is_at_end():
            if path is None:
                yield from cursor.counted([cursor.value()])
                continue
            line, found = cursor.line, False
            for _ in _stops_at(cursor, path):
                found = True
                yield from cursor.counted(cursor.values())
            if not found:
                raise InputError(
                    f"{self._source.url}, line {line}: it has no records under the key {path!r}. "
                    "Mend it: each object of the file needs that key, as the first has it."
                )

    def _by_rows(self) -> Iterator[bytes]:
        cursor = self._cursor()
        columns: list[Any] = []
        for _ in _stops_at(cursor, "columns"):
            columns = _loaded(cursor.value())
        names = [_as_key(str(name)) for name in columns]
        cursor = self._cursor()
        for _ in _stops_at(cursor, "data"):
            for _ in cursor.items():
                cells = list(cursor.values())
                is_whole = len(cells) == len(names)  # Any other row stays an array, and so is a bad record.
                yield from cursor.counted([_record(names, cells) if is_whole else b"[%b]" % b",".join(cells)])

    def _by_columns(self, rows: int) -> Iterator[bytes]:
        """Copy each wanted column to a file of its own, and read those side by side."""
        self._rows, further = rows, self._wanted.further_paths
        wanted = self._keys | set(top_keys(further or ()))
        cursor, columns = self._cursor(), dict[bytes, IO[bytes]]()
        with contextlib.ExitStack() as stack:
            for key in cursor.keys():  # noqa: SIM118
                column = stack.enter_context(tempfile.SpooledTemporaryFile(256 << 10))
                is_wanted = further is None or key in wanted
                for value in cursor.values():
                    # A column that is not wanted keeps its name, for the list of fields in a bad record's reason.
                    column.write(b"%d\n%b" % (len(value), value) if is_wanted else b"")
                column.seek(0)
                columns[_as_key(key)] = column
            names = list(columns)
            for _ in range(rows):
                yield _record(names, [file.read(int(file.readline() or 0)) or b"null" for file in columns.values()])


def _is_within(path: str, other: str) -> bool:
    return path != other and (not other or path.startswith(f"{other}."))


def _stops_at(cursor: JsonCursor, path: str) -> Iterator[None]:
    """Pass the next value, and stop before the array or the object at a dotted path within it."""
    opening = cursor.next_character()
    if not path and opening in "[{":
        yield
    elif opening == "{":
        for key in cursor.keys():  # noqa: SIM118
            if key and f"{path}.".startswith(f"{key}."):
                yield from _stops_at(cursor, path[len(key) + 1 :])
            else:
                cursor.skip()
    else:
        cursor.skip()


def _loaded(value: bytes) -> Any:
    """Parse what the cursor has found to be JSON, for the names in it."""
    return json.loads(value.decode("utf-8", "replace"), strict=False, parse_int=str)


def _as_key(name: str) -> bytes:
    return json.dumps(name).encode() + b":"


def _record(keys: list[bytes], values: list[bytes]) -> bytes:
    return b"{%b}" % b",".join(map(bytes.__add__, keys, values))
