"""CSV and TSV with a header, as spreadsheets save them. A record's line is the one that it starts in.

The header, the separator and the quoting are told from the file. There are three kinds of quoting:

- `doubled`: a quote in a quoted cell is written twice, as by spreadsheets and pandas.
- `backslash`: it follows a backslash, as Spark writes it.
- `none`: a quote is an ordinary character, and no cell holds a separator or a line break, as in much TSV.
"""

import contextlib
import importlib.util
import io
import math
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import IO, Any, NamedTuple

from pipelines.read.archives import open_source
from pipelines.read.arrow_rows import Cell, DecimalCommaText, compared_keys, kept_keys
from pipelines.read.file_format import FileFormat, FileRank
from pipelines.read.heads import Head, check_text, content_of, head_of, suffix_of
from pipelines.read.jsonl import is_json
from pipelines.read.records import (
    BATCH_BYTES,
    QUOTING_ADVICE,
    RecordBatch,
    RecordParser,
    add_record,
    paths_to_read,
    shown_name,
)
from schemas.errors import InputError
from schemas.sources import Piece, Quoting, Source
from schemas.units import format_size, plural

HEADER_LINES = 30  # The header starts within so many lines.
_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]*', re.IGNORECASE)  # A first line that Excel reads.
_NO_SEPARATOR = "\ud800"  # No decoded text holds it.
_QUOTING_BYTES = 1 << 20  # The quoting is told from so many, starting at a line with a quote.
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTE_RULE = "in a cell that starts with a quote, each other quote is doubled, and one ends the cell"
_ESCAPE = re.compile(r'\\(["\\])')
_DOUBLED = re.compile(r'""(?<=\w"")')
_TO_CLOSING_QUOTE = re.compile(r'((?:[^"\\]++|\\.?)*+)"', re.DOTALL)


class Delimited(FileFormat):
    name = "CSV"
    suffixes = (".csv", ".tsv")
    rank = FileRank.TABLE

    def recognises(self, head: Head) -> bool:
        return (head.suffix in self.suffixes or head.reading.read_as == "table") and not is_json(head)

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]:
        with _opened(file, piece.source, max_record) as lines:
            header = find_header(lines.first(), parser.paths, wants_all=parser.further_paths is None)
            if header is None:
                return
            table = _RowReader(header, parser, piece.source.url)
            batch, first, position = RecordBatch(), 0, 0
            for line, cells in _rows(lines, header, piece.source):
                table.add(batch, line, cells)
                batch.size += lines.row_size
                if batch.size >= batch_bytes:
                    batch.counts.lines, first = lines.count - first, lines.count
                    batch.stored, position = file.tell() - position, file.tell()
                    yield batch
                    batch = RecordBatch()
            batch.counts.lines, batch.stored = lines.count - first, file.tell() - position
            yield batch

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        with open_source(source) as file, _opened(file, source, BATCH_BYTES) as lines:
            header = find_header(lines.first(), paths)
        return _listed(header) if header else []


class TableHeader(NamedTuple):
    """A header takes the lines from `start` up to `stop`, from 0. If it `is_spaced`, a space follows each separator."""

    start: int
    stop: int
    separator: str
    names: list[str]
    is_spaced: bool

    @property
    def width(self) -> int:
        """Count the columns up to the last that has a name."""
        return max(number for number, name in enumerate(self.names, 1) if name)

    def fits(self, cells: list[str]) -> bool:
        return len(cells) == len(self.names) or (
            len(cells) >= self.width and not any(map(str.strip, cells[len(self.names) :]))
        )

    def columns(self, paths: Sequence[str], url: str) -> dict[str, int]:
        """Find each wanted field's column: by its exact name, or else in any letter case and spacing of its words."""
        columns = {}
        for path in paths:
            exact = [number for number, name in enumerate(self.names) if name == path]
            numbers = exact or [number for number, name in enumerate(self.names) if _plain(name) == _plain(path)]
            if len(numbers) > 1:
                raise InputError(
                    f"{url}, line {self.start + 1}: columns {numbers[0] + 1} and {numbers[1] + 1} are both named "
                    f"{path!r}. Rename one."
                )
            if numbers:
                columns[path] = numbers[0]
        return columns


@cache
def _csv_module() -> Any:
    """Load a private copy of the standard parser, so that lifting its limit on a cell's size affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


def _names_in(cells: Iterable[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _plain(name: str) -> str:
    return re.sub("[ _-]", "", name.casefold())


def find_header(lines: Sequence[str], paths: Sequence[str], wants_all: bool = False) -> TableHeader | None:
    """Give the first row that names a wanted field, or else the first row. The separator is the one that fits it.

    A reader that `wants_all` fields may know none by name. It gets the first row that is as wide as those below it.
    """
    separators = _SEPARATORS
    if lines and (declared := _DECLARED.fullmatch(lines[0])):
        separators, lines = declared[1], ["\n", *lines[1:]]
    rows = [row for separator in separators for row in _possible_headers(lines, separator)]
    naming = [row for row in rows if names_any(row, paths)]
    if wants_all and not naming:
        rows = [row for row in rows if heads_a_table(row, lines)] or rows
    header = min(naming or rows, key=lambda row: (row.start, -len(row.names)), default=None)
    if header and len(header.names) == 1:  # A single column's cells need no quotes around a comma.
        return header._replace(separator=_NO_SEPARATOR)
    return header


def names_any(header: TableHeader, paths: Sequence[str]) -> bool:
    return not set(map(_plain, paths)).isdisjoint(map(_plain, header.names))


def heads_a_table(header: TableHeader, lines: Sequence[str]) -> bool:
    csv, widths = _csv_module(), list[int]()
    with contextlib.suppress(csv.Error):
        rows = csv.reader(lines[header.stop :], delimiter=header.separator, skipinitialspace=True)
        widths += (len(cells) for cells in rows if any(cells))
    whole_rows = widths[:-1] or widths  # The last may go on below these lines.
    return sum(map(bool, header.names)) > 1 and set(whole_rows) == {len(header.names)}


def _possible_headers(lines: Sequence[str], separator: str) -> Iterator[TableHeader]:
    """Yield each row that has only titles above it: rows with fewer cells, or rows that an empty one sets apart."""
    csv = _csv_module()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start, widest, is_set_apart = 0, 0, False
    with contextlib.suppress(csv.Error):
        for cells in reader:
            names = _names_in(cells)
            width = sum(map(bool, names))
            if width > widest or (width and is_set_apart):
                is_spaced = lines[start].count(f"{separator} ") >= len(names) - 1 > 0
                yield TableHeader(start, reader.line_num, separator, names, is_spaced)
            start, widest, is_set_apart = reader.line_num, max(widest, width), not width


class _TableLines:
    """Hands a file's lines to the parser, counts them, and stops a row that outgrows the limit."""

    def __init__(self, text: IO[str], url: str, max_record: int) -> None:
        self._text, self._url, self._max_record = text, url, max_record
        self._ahead: deque[str] = deque()
        self.count = self.row_start = self.row_size = 0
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
        size, line = sum(map(len, self._ahead)), "\n"
        while size < _QUOTING_BYTES and (line := self._read()):
            self._ahead.append(line)
            size += len(line)
        return list(self._ahead), not line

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


def _rows(lines: _TableLines, header: TableHeader, source: Source) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the line and the cells of each row below the header. A row whose quotes are wrong has no cells."""
    csv = _csv_module()
    while lines.count < header.stop:
        next(lines)
    quoting, may_be_unquoted = source.reading.quoting, _may_be_unquoted(lines.row, header, source)
    reader = _split_rows(lines, header, quoting or "doubled")
    chooses_from = math.inf if quoting else 0  # A line. Those without a quote read alike in any quoting.
    while True:
        if lines.count >= chooses_from and '"' in lines.peek():
            next_lines, is_last = lines.ahead()
            quoting = _choose_quoting(next_lines, header, may_be_unquoted, lines.count == header.stop, is_last)
            chooses_from = math.inf if quoting or may_be_unquoted else lines.count + len(next_lines)
            reader = _split_rows(lines, header, quoting or "doubled")
        lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if lines.count > lines.row_start + 1:  # The lines that it took may have been rows.
                raise InputError(
                    f"{source.url}, line {lines.row_start + 1}: a quote opens a cell, and is not closed as it should "
                    f"be by line {lines.count}. The file may be cut short. {QUOTING_ADVICE}. "
                    f"Otherwise mend it: {_QUOTE_RULE}."
                ) from None
            cells = None
        is_in_doubt = may_be_unquoted and not quoting and '"' in lines.row[0]
        if is_in_doubt and cells and _reads_two_ways(lines.row, cells, header):
            effect = f"they join {len(lines.row)} lines into one row" if len(lines.row) > 1 else "they are left out"
            raise InputError(
                f"{source.url}, line {lines.row_start + 1} can be read two ways. With --quoting doubled, its quotes "
                f"enclose a cell, so {effect}. With --quoting none, they are part of the text. Give one of the two."
            )
        yield lines.row_start, cells


def _may_be_unquoted(first_lines: list[str], header: TableHeader, source: Source) -> bool:
    """Only a separator that is rare in text serves without quotes, and a quoted name shows that this file has them."""
    is_one_column_of_tsv = header.separator == _NO_SEPARATOR and suffix_of(source.name) == ".tsv"
    return (header.separator in "\t|" or is_one_column_of_tsv) and '"' not in first_lines[header.start]


class _RowReader:
    """Makes records of the rows below a header."""

    def __init__(self, header: TableHeader, parser: RecordParser, url: str) -> None:
        self._parser, self._names, self._found = parser, header.names, _listed(header)
        self._columns = header.columns(paths_to_read(parser, filter(None, header.names)), url)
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
        return len(cells) > 1 and self._names[-1] in cells[-1] and _names_in(cells) == self._names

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


def _listed(header: TableHeader) -> list[str]:
    return [shown_name(name) for name in header.names if name]


def _split_rows(lines: Iterator[str], header: TableHeader, quoting: Quoting) -> Iterator[list[str]]:
    """Give an iterator of rows that raises `csv.Error` for one whose quotes are wrong, and then goes on."""
    if quoting == "backslash":
        return _BackslashRows(lines, header)
    csv = _csv_module()
    rule = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    options = {"delimiter": header.separator, "skipinitialspace": header.is_spaced, "quoting": rule, "strict": True}
    rows: Iterator[list[str]] = csv.reader(lines, **options)
    return rows


class _BackslashRows:
    """`csv` would drop every backslash, but Spark writes those outside quotes as they are."""

    def __init__(self, lines: Iterator[str], header: TableHeader) -> None:
        self._lines, self._separator = lines, header.separator
        self._opening = re.compile(' *"' if header.is_spaced else '"')
        self._unquoted = re.compile(f"{' *' * header.is_spaced}([^{re.escape(header.separator)}\r\n]*)")

    def __iter__(self) -> "_BackslashRows":
        return self

    def __next__(self) -> list[str]:
        line, position, cells = next(self._lines), 0, list[str]()
        while True:
            if opening := self._opening.match(line, position):
                position, parts = opening.end(), []
                while not (closing := _TO_CLOSING_QUOTE.match(line, position)):
                    parts.append(line[position:])
                    line, position = next(self._lines, ""), 0
                    if not line:
                        raise _csv_module().Error
                cells.append(_ESCAPE.sub(r"\1", "".join([*parts, closing[1]])))
                position = closing.end()
            else:
                cell = self._unquoted.match(line, position)
                assert cell
                cells.append(cell[1].replace('\\"', '"'))
                position = cell.end()
            if not line.startswith(self._separator, position):
                if line[position:].strip("\r\n"):
                    raise _csv_module().Error
                return cells
            position += 1


def _choose_quoting(
    lines: Sequence[str], header: TableHeader, may_be_unquoted: bool, is_first: bool, is_last: bool
) -> Quoting | None:
    """Tell the quoting from some lines below the header. None means that `doubled` fits them, but so may another.

    `is_first` and `is_last` say whether the table's first row and its last are among them.
    """
    text = "".join(lines)
    if '\\"' in text:
        faults = _faults(lines, header, "backslash", is_last)
        is_rivalled = may_be_unquoted and _faults(lines, header, "none", is_last) < faults
        if faults < _faults(lines, header, "doubled", is_last) and not is_rivalled:
            return "backslash"
    if not may_be_unquoted:  # Lines with none of these read alike with `backslash`.
        return "doubled" if "\\\\" in text or '\\"' in text or _DOUBLED.search(text) else None
    separator = re.escape(header.separator)
    start, end = rf"(?<![^{separator}\r\n]) *", rf"(?![^{separator}\r\n])"
    if re.search(rf'{start}"[^"]*+(?:""[^"]*+)++"{end}', text):
        return "doubled"
    faults, unquoted_faults = (_faults(lines, header, quoting, is_last) for quoting in ("doubled", "none"))
    if faults != unquoted_faults:
        return "doubled" if faults < unquoted_faults else "none"
    if is_first and _always_quotes_a_column(lines, header):
        return "doubled"
    has_bare_quote = not faults and '"' in re.sub(rf'{start}"[^"]*+("{end}|\Z)', "", text)  # No writer that quotes.
    return "none" if has_bare_quote else None


def _faults(lines: Sequence[str], header: TableHeader, quoting: Quoting, is_last: bool) -> int:
    """Count the rows with wrong quotes or too few or too many cells. The last may go on below these lines."""
    rows, verdicts = _split_rows(iter(lines), header, quoting), []
    while True:
        try:
            cells = next(rows)
            verdicts.append(any(map(str.strip, cells)) and not header.fits(cells))
        except StopIteration:
            return sum(verdicts if is_last else verdicts[:-1])
        except _csv_module().Error:
            verdicts.append(True)


def _always_quotes_a_column(lines: Sequence[str], header: TableHeader) -> bool:
    """Tell whether quotes enclose each cell of some column, as when a writer quotes all text."""
    rows = [cells for cells in _split_rows(iter(lines), header, "none") if any(cells)]
    quoted = ([len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells] for cells in rows)
    return bool(rows) and any(map(all, zip(*quoted, strict=False)))


def _reads_two_ways(lines: Sequence[str], cells: list[str], header: TableHeader) -> bool:
    """Tell whether the lines that `doubled` makes one row of are as likely to be rows with no quoting."""
    rows = [row for row in _split_rows(iter(lines), header, "none") if any(map(str.strip, row))]
    if not all(map(header.fits, rows)) or not rows:
        return False
    if len(lines) > 1:  # Where a row starts with its number, so would the others.
        return not rows[0][0].isdecimal() or all(re.search(r"\d", row[0]) for row in rows)
    # A writer quotes a cell for a reason. Spreadsheets count a comma or a semicolon as one, even between tabs.
    needless = (cell for cell, bare in zip(cells, rows[0], strict=False) if cell != bare)
    return any(cell and cell == cell.strip() and not re.search('[,;"]', cell) for cell in needless)
