"""CSV and TSV with a header, as spreadsheets save them. A record's line is the one that it starts in.

The standard library parses them, and not pyarrow, since it gives each row's line and lets one bad row be rejected
alone.
"""

import contextlib
import io
import math
import re
from collections import deque
from collections.abc import Iterator
from operator import length_hint, methodcaller
from typing import IO, cast

import numpy as np

from pipelines.read.archives import open_source
from pipelines.read.arrow_rows import Cell, DecimalCommaText, compared_keys, kept_keys
from pipelines.read.file_format import FileFormat, FileRank
from pipelines.read.heads import Head, check_text, content_of, head_of, suffix_of
from pipelines.read.jsonl import is_json
from pipelines.read.records import (
    BATCH_BYTES,
    QUOTING_ADVICE,
    RawBatch,
    RecordBatch,
    RecordParser,
    add_record,
    paths_to_read,
    shown_name,
)
from pipelines.read.table_header import HEADER_LINES, NO_SEPARATOR, TableHeader, csv_module, find_header, names_in
from pipelines.read.table_quoting import choose_quoting, reads_two_ways, sound_rows, split_rows
from schemas.errors import InputError
from schemas.sources import Piece, Quoting, Source
from schemas.units import format_size, plural

_QUOTING_BYTES = 1 << 20  # The quoting is told from so many, starting at a line with a quote.
_DECODED = methodcaller("decode", "utf-8", "surrogateescape")
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTE_RULE = "in a cell that starts with a quote, each other quote is doubled, and one ends the cell"


class Delimited(FileFormat):
    name = "CSV"
    suffixes = (".csv", ".tsv")
    rank = FileRank.TABLE

    def recognises(self, head: Head) -> bool:
        return (head.suffix in self.suffixes or head.reading.read_as == "table") and not is_json(head)

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RawBatch]:
        with _opened(file, piece.source, max_record) as lines:
            header = find_header(lines.first(), parser.paths, wants_all=parser.further_paths is None)
            if header is None:
                return
            _columns(header, parser, piece.source.url)  # A fault of the header comes before any of a row.
            cutter, position = _RowCutter(lines, header, piece.source), 0
            first, has_more = 0, True
            while has_more:
                batch = RawBatch(_parse_rows, first, details=[header])
                has_more = cutter.fill(batch, batch_bytes)
                batch.counts.lines, first = lines.count - first, lines.count
                batch.stored, position = file.tell() - position, file.tell()
                yield batch

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        with open_source(source) as file, _opened(file, source, BATCH_BYTES) as lines:
            header = find_header(lines.first(), paths)
        return _listed(header) if header else []


class _TableLines:
    """Hands out a file's lines, and stops a row that outgrows the limit. `size` counts their characters."""

    def __init__(self, text: IO[str], url: str, max_record: int) -> None:
        self._text, self._url, self._max_record = text, url, max_record
        self._ahead: deque[str] = deque()
        self.count = self.size = self.row_start = self.row_size = 0
        self.row: list[str] = []

    def first(self) -> list[str]:
        """Look at the lines among which the header is. They are handed out all the same."""
        size = 0
        while len(self._ahead) < HEADER_LINES and size < BATCH_BYTES and (line := self._read()):
            self._ahead.append(line)
            size += len(line)
        return [line[:BATCH_BYTES] for line in self._ahead]

    def peek(self) -> str:
        if not self._ahead:
            self._ahead.append(self._read())
        return self._ahead[0]

    def ahead(self) -> tuple[list[str], bool]:
        """Look at many of the next lines, and tell whether they are the last."""
        self._put_back(text := self._text_ahead(_QUOTING_BYTES))
        return list(self._ahead), len(text) < _QUOTING_BYTES

    def take(self, rows: re.Pattern[str], most: int) -> bytes:
        """Hand out at once the whole rows that a pattern finds in the next `most` characters, as they are in UTF-8."""
        text = self._text_ahead(most := min(most, self._max_record, _QUOTING_BYTES))  # `ahead` must find no more.
        match = rows.match(text, 0, most - text.startswith("\r\n", most - 1))
        assert match
        self._put_back(text[match.end() :])
        data = match[0].encode("utf-8", "surrogateescape")
        self.count += _count_line_ends(data)
        self.size += match.end()
        return data

    def _text_ahead(self, least: int) -> str:
        """Take out the lines that were looked at, with as many more as it takes to have `least` characters."""
        text = "".join(self._ahead)
        return text if len(text) >= least else "".join([text, self._text.read(least - len(text) - 1), self._read()])

    def _put_back(self, text: str) -> None:
        self._ahead = deque(io.StringIO(text, newline=""))

    def start_row(self) -> None:
        self.row_start, self.row_size, self.row = self.count, 0, []

    def __iter__(self) -> "_TableLines":
        return self

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else self._read()
        if not line:
            raise StopIteration
        self.count += 1
        self.row.append(line)
        self.size += len(line)
        self.row_size += len(line)
        if self.row_size > self._max_record:
            raise InputError(
                f"{self._url}, line {self.row_start + 1}: the record is over {format_size(self._max_record)}. "
                f"Check that its quotes are closed, or raise --max-record-size. {QUOTING_ADVICE}."
            )
        return line

    def _read(self) -> str:
        return self._text.readline(self._max_record + 1)


@contextlib.contextmanager
def _opened(file: IO[bytes], source: Source, max_record: int) -> Iterator[_TableLines]:
    check_text(head_of(file, source), source, "CSV or TSV")
    content = content_of(file, source)
    with io.TextIOWrapper(content, "utf-8-sig", "surrogateescape", newline="") as text:
        yield _TableLines(text, source.url, max_record)


def _count_line_ends(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    are_feeds, are_returns = codes == 0x0A, codes == 0x0D
    return int(np.count_nonzero(are_feeds | are_returns) - np.count_nonzero(are_returns[:-1] & are_feeds[1:]))


class _RowCutter:
    """Finds where the rows below a header end, and how they are quoted.

    A pattern finds most rows of a batch, which become a chunk and are split into cells when that is parsed. The others
    are split here: those from a row whose quotes are wrong or in doubt, and the row that ends the batch.
    """

    def __init__(self, lines: _TableLines, header: TableHeader, source: Source) -> None:
        self._lines, self._header, self._url = lines, header, source.url
        while lines.count < header.stop:
            next(lines)
        self._quoting: Quoting | None = source.reading.quoting
        self._may_be_unquoted = _may_be_unquoted(lines.row, header, source)
        self._reader = split_rows(lines, header, self._quoting or "doubled")
        self._chooses_from = math.inf if self._quoting else 0  # In characters. Rows without a quote read alike in any.

    def fill(self, batch: RawBatch, batch_bytes: int) -> bool:
        """Add rows until the batch has its size, and tell whether more may follow.

        Its details get a line with the quoting of the chunk that starts there, or with the cells of a row.
        """
        lines, start = self._lines, self._lines.size
        self._add_chunk(batch, batch_bytes)
        while (size := lines.size - start) < batch_bytes:
            if lines.size >= self._chooses_from and '"' in lines.peek():
                self._choose_quoting()
                self._add_chunk(batch, batch_bytes - size)
                continue
            try:
                cells = self._next_row()
            except StopIteration:
                break
            batch.details.append((lines.row_start, cells))
        batch.size = size
        return size >= batch_bytes

    def _add_chunk(self, batch: RawBatch, most: int) -> None:
        lines, quoting = self._lines, self._quoting
        if lines.size < self._chooses_from < math.inf:  # No other quoting was found up to there.
            quoting, most = "doubled", min(most, int(self._chooses_from) - lines.size)
        line = lines.count
        if chunk := lines.take(sound_rows(self._header, quoting), most):
            batch.chunks.append(chunk)
            batch.details.append((line, quoting or "doubled"))

    def _choose_quoting(self) -> None:
        lines, header = self._lines, self._header
        next_lines, is_last = lines.ahead()
        self._quoting = choose_quoting(next_lines, header, self._may_be_unquoted, lines.count == header.stop, is_last)
        is_final = self._quoting or self._may_be_unquoted
        self._chooses_from = math.inf if is_final else lines.size + sum(map(len, next_lines))
        self._reader = split_rows(lines, header, self._quoting or "doubled")

    def _next_row(self) -> list[str] | None:
        """A row whose quotes are wrong has no cells."""
        lines = self._lines
        lines.start_row()
        try:
            cells = next(self._reader)
        except csv_module().Error:
            if lines.count > lines.row_start + 1:  # The lines that it took may have been rows.
                raise InputError(
                    f"{self._url}, line {lines.row_start + 1}: a quote opens a cell, and is not closed as it should "
                    f"be by line {lines.count}. The file may be cut short. {QUOTING_ADVICE}. "
                    f"Otherwise mend it: {_QUOTE_RULE}."
                ) from None
            return None
        is_in_doubt = self._may_be_unquoted and not self._quoting and '"' in lines.row[0]
        if is_in_doubt and cells and reads_two_ways(lines.row, cells, self._header):
            effect = f"they join {len(lines.row)} lines into one row" if len(lines.row) > 1 else "they are left out"
            raise InputError(
                f"{self._url}, line {lines.row_start + 1} can be read two ways. With --quoting doubled, its quotes "
                f"enclose a cell, so {effect}. With --quoting none, they are part of the text. Give one of the two."
            )
        return cells


def _parse_rows(raw: RawBatch, piece: Piece, parser: RecordParser) -> RecordBatch:
    header, chunks = TableHeader(*raw.details[0]), iter(raw.chunks)
    table, batch = _RowReader(header, parser, piece.source.url), RecordBatch()
    for line, quoting_or_cells in raw.details[1:]:
        if not isinstance(quoting_or_cells, str):
            table.add(batch, line, quoting_or_cells)
            continue
        lines = iter(next(chunks).splitlines(keepends=True))
        end = line + length_hint(lines)
        for cells in split_rows(map(_DECODED, lines), header, cast(Quoting, quoting_or_cells)):
            table.add(batch, line, cells)
            line = end - length_hint(lines)
    return batch


def _may_be_unquoted(first_lines: list[str], header: TableHeader, source: Source) -> bool:
    """Only a separator that is rare in text serves without quotes, and a quoted name shows that this file has them."""
    is_one_column_of_tsv = header.separator == NO_SEPARATOR and suffix_of(source.name) == ".tsv"
    return (header.separator in "\t|" or is_one_column_of_tsv) and '"' not in first_lines[header.start]


class _RowReader:
    """Makes records of the rows below a header."""

    def __init__(self, header: TableHeader, parser: RecordParser, url: str) -> None:
        self._parser, self._names, self._found = parser, header.names, _listed(header)
        self._columns = _columns(header, parser, url)
        self._fits, self._width = header.fits, header.width
        self._typed, self._cell_type = kept_keys(parser, self._columns), Cell
        if header.separator == ";":
            self._typed |= self._columns.keys() & compared_keys(parser)
            self._cell_type = DecimalCommaText

    def add(self, batch: RecordBatch, line: int, cells: list[str] | None) -> None:
        if cells is None:
            batch.rejects.append((line, f"its quotes are wrong ({_QUOTE_RULE})"))
        elif not any(cell.strip(" \t\x1a") for cell in cells) or self._repeats_header(cells):
            pass
        elif fault := self._fault(cells):
            batch.rejects.append((line, fault))
        else:
            record = {path: cells[number] for path, number in self._columns.items()}
            for path in self._typed:
                record[path] = self._cell_type(record[path])
            add_record(batch, line, record, self._parser, self._found)

    def _repeats_header(self, cells: list[str]) -> bool:
        """Joined files repeat it. In a single column, it cannot be told from a text."""
        return len(cells) > 1 and self._names[-1] in cells[-1] and names_in(cells) == self._names

    def _fault(self, cells: list[str]) -> str | None:
        if len(cells) != len(self._names) and not self._fits(cells):
            return (
                f"it has {plural(len(cells), 'cell')}, and the header has {self._width} "
                "(a cell with a separator or a line break needs quotes)"
            )
        for number in self._columns.values():
            if not cells[number].isascii() and (byte := _UNDECODED.search(cells[number])):
                return f'it is not valid UTF-8 (byte 0x{ord(byte[0]) & 0xFF:02x}; save the file as "CSV UTF-8")'
        return None


def _columns(header: TableHeader, parser: RecordParser, url: str) -> dict[str, int]:
    return header.columns(paths_to_read(parser, filter(None, header.names)), url)


def _listed(header: TableHeader) -> list[str]:
    return [shown_name(name) for name in header.names if name]
