"""Web pages as records: .html files, the HTML in a field of any record, and what they share with WARC."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import IO, Any

from formats.sniff import Content
from pipelines.read.extraction.charset import as_utf8, encoded
from pipelines.read.file_format import FileFormat, FileRank
from pipelines.read.heads import Head, check_content, decompressed, head_of, suffix_of
from pipelines.read.jsonl import is_json
from pipelines.read.records import (
    BadRecord,
    Dropped,
    MissingField,
    Page,
    ParserWrapper,
    RecordBatch,
    RecordParser,
    describe,
    lookup,
    own_field,
    without_field,
)
from schemas.errors import InputError, require_extra
from schemas.sources import Piece, ReadingOptions, Source
from schemas.units import format_size

NOT_A_PAGE, WRONG_CHARSET, NO_TEXT = PAGE_DROPS = Dropped("not-a-page"), Dropped("wrong-charset"), Dropped("no-text")
CRAWL_SUFFIXES = (".warc", ".wet")

_BINARY = re.compile(rb"%PDF-|(?!\xff\xfe|\xfe\xff)(?:[^\0-\x08\x0e-\x1a]{0,64}+[\0-\x08\x0e-\x1a]){4}")
_WHOLE_PAGE = re.compile(
    r"\ufeff?\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)*+<(?:!doctype\s+html|html|head|body)\b", re.I | re.S
)
# A page in another charset than it declares loses every letter beyond ASCII. A cut or a stray byte loses a few.
_MOST_LOST_SHARE, _MOST_LOST = 0.002, 2


def page_of(
    body: bytes, reading: ReadingOptions, content_type: str, fields: Mapping[str, Any], columns: tuple[str, ...]
) -> Page:
    _require_extractors()
    html = as_utf8(body, content_type, reading.encoding)

    def text() -> str | Dropped:
        found = _main_text(html, reading)
        is_misread = isinstance(found, str) and found.count("\ufffd") > max(_MOST_LOST_SHARE * len(found), _MOST_LOST)
        return WRONG_CHARSET if is_misread else found

    return Page(fields, columns, html, text)


def _main_text(html: bytes, reading: ReadingOptions) -> str | Dropped:
    from pipelines.read.extraction.main_text import main_text

    return main_text(html, reading.extract) or NO_TEXT


@cache
def _require_extractors() -> None:
    require_extra("web", "Reading web pages", "resiliparse", "trafilatura", "w3lib")


def is_binary(body: bytes) -> bool:
    return _BINARY.match(body) is not None


def is_whole_page(text: str) -> bool:
    return _WHOLE_PAGE.match(text[:4096]) is not None


def add_page(batch: RecordBatch, line: int, page: Page, parser: RecordParser) -> None:
    try:
        batch.add(line, parser.parse_page(page))
    except MissingField as error:
        batch.rejects.append((line, error.reason(["text", *page.fields])))
    except BadRecord as error:
        batch.rejects.append((line, str(error)))


def has_pages(sources: Sequence[Source]) -> bool:
    """Tell by their names whether some of a job's sources are read as web pages."""
    reading = sources[0].reading
    suffixes = CRAWL_SUFFIXES if reading.read_as else (*CRAWL_SUFFIXES, *Html.suffixes)
    all_names = "\n".join([source.name for source in sources]).lower()  # One search spares that of a million names.
    may_have = any(suffix in all_names for suffix in suffixes)
    return bool(reading.html_field) or (may_have and any(suffix_of(source.name) in suffixes for source in sources))


def extractor_versions(sources: Sequence[Source]) -> list[str]:
    """Name what decides the text of a job's pages. A job with none does not load the extractor."""
    if not has_pages(sources):
        return []
    from pipelines.read.extraction.main_text import extractor_version

    return [extractor_version(sources[0].reading.extract)]


class Html(FileFormat):
    name = "HTML"
    suffixes = (".html", ".htm", ".xhtml")
    rank = FileRank.PAGE

    def recognises(self, head: Head) -> bool:
        return head.suffix in self.suffixes and not head.reading.read_as and not is_json(head)

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]:
        source = piece.source
        if (content := head_of(file, source).content) in (Content.LFS_POINTER, Content.ARCHIVE):
            check_content(content, source, "a page")
        body = decompressed(file, source).read(max_record + 1)
        if len(body) > max_record:
            raise InputError(
                f"{source.url} is one page, and is over {format_size(max_record)}. Raise --max-record-size."
            )
        page = Page({}, (), b"", lambda: NOT_A_PAGE) if is_binary(body) else page_of(body, source.reading, "", {}, ())
        batch = RecordBatch(size=len(body), stored=source.size)
        batch.counts.lines = 1
        add_page(batch, 0, page, parser)
        yield batch

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        return [own_field(paths)]

    def place(self, piece: Piece, line: int) -> str:
        return piece.source.url


class HtmlField(ParserWrapper):
    """Reads each record as a page. The main text takes the place of the HTML, and of any text that the record has."""

    def __init__(self, inner: RecordParser, reading: ReadingOptions) -> None:
        super().__init__(inner)
        _require_extractors()
        self._reading, self._replaced = reading, (reading.html_field, *inner.paths)
        self.paths = (reading.html_field,)

    def parse(self, record: Mapping[str, Any]) -> Any:
        html = lookup(record, self.paths[0], "--html-field")
        if not isinstance(html, str):
            raise BadRecord(f"its field {self.paths[0]!r} is {describe(html)}, not HTML")
        for path in self._replaced:
            record = without_field(record, path)
        markup = encoded(html)
        return self.inner.parse_page(Page(record, (), markup, partial(_main_text, markup, self._reading)))
