"""Find a table's header and its separator among the first lines of a file. Text files are tested for one too."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from schemas.errors import InputError

HEADER_LINES = 30  # The header starts within so many lines.
_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]*', re.IGNORECASE)  # A first line that Excel reads.
NO_SEPARATOR = "\ud800"  # No decoded text holds it.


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
            numbers = exact or [
                number for number, name in enumerate(self.names) if plain_name(name) == plain_name(path)
            ]
            if len(numbers) > 1:
                raise InputError(
                    f"{url}, line {self.start + 1}: columns {numbers[0] + 1} and {numbers[1] + 1} are both named "
                    f"{path!r}. Rename one."
                )
            if numbers:
                columns[path] = numbers[0]
        return columns


@cache
def csv_module() -> Any:
    """Load a private copy of the standard parser, so that lifting its limit on a cell's size affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


def names_in(cells: Iterable[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def plain_name(name: str) -> str:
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
        return header._replace(separator=NO_SEPARATOR)
    return header


def names_any(header: TableHeader, paths: Sequence[str]) -> bool:
    return not set(map(plain_name, paths)).isdisjoint(map(plain_name, header.names))


def heads_a_table(header: TableHeader, lines: Sequence[str]) -> bool:
    csv, widths = csv_module(), list[int]()
    with contextlib.suppress(csv.Error):
        rows = csv.reader(lines[header.stop :], delimiter=header.separator, skipinitialspace=True)
        widths += (len(cells) for cells in rows if any(cells))
    whole_rows = widths[:-1] or widths  # The last may go on below these lines.
    return sum(map(bool, header.names)) > 1 and set(whole_rows) == {len(header.names)}


def _possible_headers(lines: Sequence[str], separator: str) -> Iterator[TableHeader]:
    """Yield each row that has only titles above it: rows with fewer cells, or rows that an empty one sets apart."""
    csv = csv_module()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start, widest, is_set_apart = 0, 0, False
    with contextlib.suppress(csv.Error):
        for cells in reader:
            names = names_in(cells)
            width = sum(map(bool, names))
            if width > widest or (width and is_set_apart):
                is_spaced = lines[start].count(f"{separator} ") >= len(names) - 1 > 0
                yield TableHeader(start, reader.line_num, separator, names, is_spaced)
            start, widest, is_set_apart = reader.line_num, max(widest, width), not width
