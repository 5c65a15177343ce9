"""JSONL, and the parsing of one JSON record, which the other JSON formats share.

Only byte 0x0A ends a record. A line belongs to the piece in whose byte range it starts.
"""

import codecs
import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import IO, Any, NoReturn, TypedDict

import msgspec
import numpy as np

from formats import storage
from formats.peers.arrays import even_edges
from formats.sniff import HEAD_SIZE, Content
from pipelines.read.archives import open_source
from pipelines.read.file_format import FileFormat
from pipelines.read.heads import Head, check_content, content_by, content_of, fetch_plain_head
from pipelines.read.records import (
    BadRecord,
    MissingField,
    RawBatch,
    RecordBatch,
    RecordParser,
    describe,
    field_paths,
    paths_to_read,
    top_keys,
)
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size

_RECORD_START = re.compile(rb'\s*\{\s*"')
_ARRAY_START = re.compile(rb'\s*\[\s*\{\s*"')
_CR_ONLY = re.compile(rb"\}[ \t]*\r\s*\{")
_SURROGATE = re.compile("[\ud800-\udfff]")
# What the fast decoder and a parser raise for a record that `add_leniently` must look at.
FAULTS = (ValueError, BadRecord, RecursionError)
_LISTED_RECORDS = 200  # A file's fields are listed from so many.
_NUMPY_FROM = 8192  # Bytes, from which numpy counts line feeds faster than a bytearray does.
_LONG_LINE = 2048  # Bytes.
_WHOLE = msgspec.json.Decoder(dict)


class Jsonl(FileFormat):
    name = "JSON"
    suffixes: tuple[str, ...] = (".jsonl", ".ndjson", ".jl")

    def recognises(self, head: Head) -> bool:
        """Take any file that no other format has. Reading then says what it is, if it is not JSONL."""
        return True

    def cut(self, source: Source, head: Head, task_size: int) -> list[Piece]:
        _check_head(head.data, source)
        edges = even_edges(source.size, source.size, task_size)
        return [Piece(source=source, size=stop - start, start=start, stop=stop) for start, stop in edges]

    def is_seekable(self, source: Source, head: Head) -> bool:
        return head.content is Content.JSONL

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RawBatch]:
        source = piece.source
        if piece.stop is None:
            stream, limit = content_of(file, source), None
        else:
            stream, limit = file, piece.stop - _seek_line(file, piece.start, piece.stop)
        line, position = 0, file.tell()
        if stream is file:  # Clearing a whole batch's buffer would take longer than reading a small file.
            batch_bytes = min(batch_bytes, source.size + 1)
        try:
            for block in _blocks(stream, limit, max_record, batch_bytes, None if piece.start else source):
                batch = RawBatch(_parse_lines, line, [block], [max_record], size=len(block))
                feeds = block.count(0x0A) if batch.size < _NUMPY_FROM else _count_feeds(block)
                batch.counts.lines, batch.stored = feeds + (block[-1] != 0x0A), file.tell() - position
                line, position = line + batch.counts.lines, position + batch.stored
                del block
                yield batch
        except _Oversize as error:
            _refuse_oversize(error.args[0], piece, line, max_record)

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        with open_source(source) as file:
            head = content_of(file, source).read(4 << 20)
        return list(first_fields(head.split(b"\n", _LISTED_RECORDS)))

    def place(self, piece: Piece, line: int) -> str:
        return f"{piece.source.url}, line {_lines_before(piece) + line + 1}"


def _count_feeds(block: bytearray) -> int:
    """Jump from feed to feed while the lines are long, and leave the rest to numpy."""
    count = start = 0
    while start >= (count - 8) * _LONG_LINE:
        if not (start := block.find(b"\n", start) + 1):
            return count
        count += 1
    return count + int(np.count_nonzero(np.frombuffer(block, np.uint8, offset=start) == 0x0A))


def _parse_lines(raw: RawBatch, piece: Piece, parser: RecordParser) -> RecordBatch:
    (block,), (max_record,) = raw.chunks, raw.details
    decode, parse = fast_decoder(parser).decode, parser.parse
    batch, line, start, end = RecordBatch(), raw.first_line, 0, raw.size
    with memoryview(block) as view:
        while start < end:
            if (stop := block.find(b"\n", start)) < 0:
                stop = end
            if stop - start > max_record:
                _refuse_oversize(bytes(view[start : start + HEAD_SIZE]), piece, line, max_record)
            try:
                batch.add(line, parse(decode(view[start:stop])))
            except FAULTS:
                record = bytes(view[start:stop])
                _check_line_ends(record, piece.source)
                add_leniently(record, line, parser, batch)
            start, line = stop + 1, line + 1
    return batch


def _refuse_oversize(first_bytes: bytes, piece: Piece, line: int, max_record: int) -> NoReturn:
    _check_line_ends(first_bytes, piece.source)
    raise InputError(
        f"{Jsonl().place(piece, line)}: the record is over {format_size(max_record)}. "
        "Check that each record ends in a line feed, or raise --max-record-size."
    ) from None


def is_json(head: Head) -> bool:
    """Tell whether a file is surely JSON. It is then read as that, even if its name or --read-as says table or text."""
    if head.suffix in (".json", *Jsonl.suffixes) and head.content in (Content.JSONL, Content.JSON_ARRAY):
        return True
    data = head.data.removeprefix(codecs.BOM_UTF8)
    if head.content is Content.JSON_ARRAY and _ARRAY_START.match(data):
        return True
    *whole, last = data.strip().split(b"\n")
    records = [bool(_RECORD_START.match(line)) and line.endswith(b"}") for line in map(bytes.strip, whole) if line]
    records.append(bool(_RECORD_START.match(last)) or not last)  # The head may end inside this one.
    return 2 * sum(records) >= len(records)


def _check_head(head: bytes, source: Source) -> None:
    content = content_by(head, source.name)
    if content is not Content.JSONL and (content is not Content.BINARY or b'\n{"' not in head):
        check_content(content, source, "JSONL")


def _lines_before(piece: Piece) -> int:
    """Count the lines that start before the piece. It reads the file up to there, so it serves error messages only."""
    if not piece.start:
        return 0
    count, left = 1, piece.start - 1
    with storage.reader(piece.source.address, piece.source.size) as file:
        while left and (chunk := file.read(min(left, 4 << 20))):
            count, left = count + chunk.count(b"\n"), left - len(chunk)
    return count


class _Oversize(Exception):  # noqa: N818
    """Holds the record's first bytes."""


def _seek_line(file: IO[bytes], start: int, stop: int) -> int:
    """Move to the first line that starts at `start` or later. The search ends at `stop`."""
    position = file.seek(max(start - 1, 0))
    while start and position < stop:
        chunk = file.readline(min(stop - position, 1 << 20))
        position += len(chunk)
        if not chunk or chunk.endswith(b"\n"):
            break
    return position


def _blocks(
    stream: Any, limit: int | None, max_record: int, size: int, unchecked: Source | None
) -> Iterator[bytearray]:
    """Yield blocks of the whole lines that start within `limit` bytes."""
    buffer, filled = bytearray(size), 0
    while limit is None or limit > 0:
        if len(buffer) < filled + size:
            buffer += bytes(filled + size - len(buffer))
        with memoryview(buffer) as view:
            count = stream.readinto(view[filled : filled + size])
        if unchecked:
            _check_head(bytes(buffer[: min(count, HEAD_SIZE)]), unchecked)
            unchecked = None
        searched, filled = filled, filled + count
        end = buffer.rfind(b"\n", searched, filled) + 1 if count else filled
        if limit is not None and end > limit:
            end = buffer.find(b"\n", limit - 1, filled) + 1 or end
        if end:
            block, buffer = buffer, bytearray(filled - end + size)
            buffer[: filled - end] = block[end:filled]
            del block[end:]
            yield block
            del block
            filled, limit = filled - end, None if limit is None else limit - end
        elif filled > max_record:
            raise _Oversize(bytes(buffer[: min(filled, 1 << 20)]))
        if not count:
            return


def _check_line_ends(raw: bytes, source: Source) -> None:
    if _CR_ONLY.search(raw):
        is_plain = storage.is_local(source.url) and fetch_plain_head(source)
        path, first = (
            (shlex.quote(source.url), "") if is_plain else ("FILE", ", once it is a plain local file in UTF-8")
        )
        raise InputError(
            f"{source.url} has CR-only line ends (carriage returns), and only a line feed ends a record. "
            f"Convert it{first}: tr '\\r' '\\n' < {path} > converted.jsonl"
        )


def fast_decoder(parser: RecordParser) -> msgspec.json.Decoder[Any]:
    """Give a decoder that builds only the fields that the parser needs, and skips the rest."""
    return _WHOLE if parser.further_paths is None else _decoder_of(parser.paths + parser.further_paths)


@cache
def _decoder_of(paths: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    keys = dict.fromkeys(top_keys(paths), Any)
    if any(re.search(r'["\\\x00-\x1f]', key) for key in keys):  # msgspec cannot match such a key.
        return _WHOLE
    return msgspec.json.Decoder(TypedDict("Wanted", keys, total=False))  # type: ignore[operator]


def _load_record(raw: bytes) -> dict[str, Any] | None:
    """Parse a record slowly and leniently, taking NaN, a BOM and lone surrogates. A blank line gives None."""
    try:
        text = raw.decode().lstrip("\ufeff").strip()
    except UnicodeDecodeError as error:
        raise BadRecord(f"it is not valid UTF-8 (byte 0x{raw[error.start]:02x} at column {error.start + 1})") from None
    if not text.strip("\x1a"):
        return None
    try:
        record = json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 100 else float("inf"))
    except RecursionError:
        raise BadRecord("it nests too deeply") from None
    except json.JSONDecodeError as error:
        if text.startswith(("```", "#", "//", "/*")):
            raise BadRecord("it is a code fence or a comment, not JSON") from None
        if text == "{":
            raise BadRecord("it opens an object that runs over several lines (`jq -c .` puts each on one)") from None
        raise BadRecord(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    if not isinstance(record, dict):
        raise BadRecord(f"it is {describe(record)}, not a JSON object")
    return record


def first_fields(records: Iterable[bytes]) -> Iterator[str]:
    """Yield the fields of the first records, each once for every record that has it."""
    for raw in islice(records, _LISTED_RECORDS):
        with contextlib.suppress(BadRecord):
            yield from field_paths(_load_record(raw))


def add_leniently(raw: bytes, line: int, parser: RecordParser, batch: RecordBatch) -> None:
    """Read again a record that the fast decoder refused: to take it after all, or to say what is wrong with it."""
    record = None
    try:
        if (record := _load_record(raw)) is None:
            return
        wanted = {key: record[key] for key in top_keys(paths_to_read(parser, record)) if key in record}
        text, repairs = _SURROGATE.subn("\ufffd", json.dumps(wanted, ensure_ascii=False))
        batch.add(line, parser.parse(json.loads(text) if repairs else wanted))
        batch.counts.repaired += bool(repairs)
    except MissingField as error:
        batch.rejects.append((line, error.reason(field_paths(record))))
    except (BadRecord, RecursionError) as error:
        batch.rejects.append((line, str(error) if isinstance(error, BadRecord) else "it nests too deeply"))
