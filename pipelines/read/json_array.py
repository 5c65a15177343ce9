"""Read one JSON array of records, an item at a time. An item's number stands for its line."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import IO

from formats import storage
from formats.sniff import Content
from pipelines.read.heads import Head, decompressed
from pipelines.read.json_records import FAULTS, add_leniently, fast_decoder, first_fields
from pipelines.read.records import BATCH_BYTES, RecordBatch, RecordParser
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size

_SPACE = re.compile(r"[ \t\r\n\x1a]*")
# It only finds where an item ends. What is wrong inside a string or a number is then that one record's fault.
_SCANNER = json.JSONDecoder(strict=False, parse_int=len)
_LONGEST_WORD = len("-Infinity")


def recognises(head: Head) -> bool:
    return head.content is Content.JSON_ARRAY


def place(piece: Piece, line: int) -> str:
    return f"{piece.source.url}, item {line + 1}"


def fields(source: Source, paths: tuple[str, ...]) -> list[str]:
    found: list[str] = []
    # The reading of the records reports any fault.
    with storage.reader(source.address, source.size) as file, contextlib.suppress(InputError):
        found += first_fields(_ArrayItems(file, source, 16 * BATCH_BYTES, BATCH_BYTES))
    return found


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    decode, batch, position = fast_decoder(parser).decode, RecordBatch(), 0
    for number, item in enumerate(_ArrayItems(file, piece.source, max_record, min(batch_bytes, 64 << 10))):
        try:
            batch.add(number, parser.parse(decode(item)))
        except FAULTS:
            add_leniently(item, number, parser, batch)
        batch.tally.lines += 1
        batch.size += len(item)
        if batch.size >= batch_bytes:
            batch.stored, position = file.tell() - position, file.tell()
            yield batch
            batch = RecordBatch()
    batch.stored = file.tell() - position
    yield batch


class _ArrayItems:
    """Iterates over the bytes of each item. The window is Latin-1, so that its characters are the file's bytes."""

    def __init__(self, file: IO[bytes], source: Source, max_record: int, step: int) -> None:
        self._stream = decompressed(file, source.url, source.name)
        self._url, self._max_record, self._step = source.url, max_record, step
        self._window, self._position = "", 0
        self._lines_before = self._items_before = 0

    def __iter__(self) -> Iterator[bytes]:
        while (start := self._window.find("[")) < 0 and self._read_more():  # A BOM and spaces come before it.
            pass
        self._position = start + 1
        while self._next_character() != "]":
            yield self._item()
            separator = self._next_character()
            if separator not in (",", "]"):
                raise self._broken("Expecting ',' or ']' after it", self._position)
            self._position += separator == ","
            self._items_before += 1
        self._position += 1
        if self._skip_spaces():
            raise InputError(
                f"{self._url}, line {self._line(self._position)}: more follows the end of the JSON array. "
                "Give one array of objects a file, or one object a line."
            )

    def _item(self) -> bytes:
        while True:
            try:
                _, end = _SCANNER.raw_decode(self._window, self._position)
            except RecursionError:
                raise self._broken("It nests too deeply", self._position) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if not may_go_on:
                    raise self._broken(error.msg.removesuffix(" at"), error.pos) from None
                self._check_size(len(self._window))
                if not self._read_more():
                    raise self._cut_short() from None
                continue
            self._check_size(end)
            if not (self._is_near_end(end) and self._read_more()):  # A number may go on.
                start, self._position = self._position, end
                return self._window[start:end].encode("latin-1")

    def _next_character(self) -> str:
        if not self._skip_spaces():
            raise self._cut_short()
        return self._window[self._position]

    def _skip_spaces(self) -> bool:
        """Move to the next character that is no space, and tell whether there is one."""
        while True:
            spaces = _SPACE.match(self._window, self._position)
            assert spaces
            self._position = spaces.end()
            if self._position < len(self._window):
                return True
            if not self._read_more():
                return False

    def _read_more(self) -> bool:
        """Drop what has been read, and at least double the rest, so that a long item is scanned a few times only."""
        data = self._stream.read(max(self._step, len(self._window) - self._position))
        if data:
            self._lines_before += self._window.count("\n", 0, self._position)
            self._window, self._position = self._window[self._position :] + data.decode("latin-1"), 0
        return bool(data)

    def _is_near_end(self, position: int) -> bool:
        return len(self._window) - position <= _LONGEST_WORD

    def _line(self, position: int) -> int:
        return self._lines_before + self._window.count("\n", 0, position) + 1

    def _check_size(self, end: int) -> None:
        if end - self._position > self._max_record:
            raise InputError(
                f"{self._url}, item {self._items_before + 1}: the record is over {format_size(self._max_record)}. "
                "Raise --max-record-size."
            )

    def _broken(self, cause: str, position: int) -> InputError:
        return InputError(
            f"{self._url}, item {self._items_before + 1}, in line {self._line(position)}: it is not valid JSON "
            f"({cause}). Mend it: an array cannot be read past such a fault."
        )

    def _cut_short(self) -> InputError:
        return InputError(
            f"{self._url} is cut short: it ends inside its JSON array, at item {self._items_before + 1}. "
            "Download or write it again."
        )
