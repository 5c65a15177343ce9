"""Read JSONL, plain or compressed. Only byte 0x0A ends a record, and a byte range owns the lines that start in it."""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import IO, Any, TypedDict

import msgspec

from formats import storage
from formats.peers.arrays import even_edges
from formats.sniff import COMPRESSED, HEAD_SIZE, TOKEN_FILES, Content, sniff
from pipelines.read.decompress import Decompressed
from pipelines.read.records import BadRecord, MissingField, RecordBatch, RecordParser, describe, field_paths
from schemas.errors import InputError
from schemas.sources import Piece, Source
from schemas.units import format_size

SUFFIXES: tuple[str, ...] = ()

_SURROGATE = re.compile("[\ud800-\udfff]")
_CR_ONLY = re.compile(rb"\}[ \t]*\r\s*\{")
_REMEDIES = {
    Content.JSON_ARRAY: "Write one object a line: jq -c '.[]' FILE > FILE.jsonl",
    Content.UTF16: "Convert it to UTF-8: iconv -f UTF-16 -t UTF-8 FILE > FILE.jsonl",
    Content.LFS_POINTER: "Fetch the file itself: git lfs pull",
    Content.HTML: "Download it again.",
    Content.ARCHIVE: "Unpack it first.",
    Content.ARROW: "Save it as Parquet.",
    Content.SHARD: "It is packed already: give its dataset to `runner train`.",
    **dict.fromkeys(TOKEN_FILES, "Convert it with `tokenmill import`."),
    **dict.fromkeys((*COMPRESSED, Content.PARQUET), "It is compressed once more on the outside: undo that first."),
}


def check_head(head: bytes, source: Source) -> None:
    """Refuse a file that is something else altogether, where skipping its records one by one would hide that."""
    content = sniff(head, source.name)
    if content in _REMEDIES or (content is Content.BINARY and b'\n{"' not in head):
        remedy = _REMEDIES.get(content, "Give JSONL or Parquet.")
        raise InputError(f"{source.url} is {content.value}, not JSONL. {remedy}")


def cut(source: Source, head: bytes, task_size: int) -> list[Piece]:
    """Cut a plain file into byte ranges. A compressed one stays whole."""
    if sniff(head, source.name) in COMPRESSED:
        return [Piece(source=source, size=source.size)]
    check_head(head, source)
    edges = even_edges(source.size, source.size, task_size)
    return [Piece(source=source, size=stop - start, start=start, stop=stop) for start, stop in edges]


def place(piece: Piece, line: int) -> str:
    return f"{piece.source.url}, line {_lines_before(piece) + line + 1}"


def _lines_before(piece: Piece) -> int:
    """Count the lines that start before the piece. It reads the file up to there, so it serves error messages only."""
    if not piece.start:
        return 0
    count, left = 1, piece.start - 1
    with storage.reader(piece.source.address, piece.source.size) as file:
        while left and (chunk := file.read(min(left, 4 << 20))):
            count, left = count + chunk.count(b"\n"), left - len(chunk)
    return count


def fields(source: Source) -> list[str]:
    """List the fields of a file's first records, each once for every record that has it."""
    with storage.reader(source.address, source.size) as file:
        head = bytearray(4 << 20)
        del head[_decompressed(file, source).readinto(memoryview(head)) :]
    found = []
    for line in head.split(b"\n", 200)[:200]:
        with contextlib.suppress(BadRecord):
            found += field_paths(load_record(bytes(line)))
    return found


def _decompressed(file: IO[bytes], source: Source) -> Any:
    codec = sniff(file.read(HEAD_SIZE), source.name)
    file.seek(0)
    return Decompressed(file, codec, source.url) if codec in COMPRESSED else file


def read(
    file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
) -> Iterator[RecordBatch]:
    """Read the piece's records. `file` is at its start."""
    source = piece.source
    if piece.stop is None:
        stream, limit = _decompressed(file, source), None
    else:
        stream, limit = file, piece.stop - _seek_line(file, piece.start, piece.stop)
    decode, parse = _decoder(parser.paths).decode, parser.parse
    line, position = 0, stream.tell()
    if stream is file:  # Clearing a whole batch's buffer would take longer than reading a small file.
        batch_bytes = min(batch_bytes, source.size + 1)
    try:
        for buffer, end in _blocks(stream, limit, max_record, batch_bytes, None if piece.start else source):
            batch = RecordBatch(size=end, stored=stream.tell() - position)
            start, first = 0, line
            position += batch.stored
            with memoryview(buffer) as view:
                while start < end:
                    if (stop := buffer.find(b"\n", start, end)) < 0:
                        stop = end
                    if stop - start > max_record:
                        raise _Oversize(bytes(view[start : start + HEAD_SIZE]))
                    try:
                        batch.add(line, parse(decode(view[start:stop])))
                    except (ValueError, BadRecord, RecursionError):
                        _retry(bytes(view[start:stop]), line, parser, batch, source)
                    start, line = stop + 1, line + 1
            batch.tally.lines = line - first
            yield batch
    except _Oversize as error:
        _check_line_ends(error.args[0], source)
        raise InputError(
            f"{place(piece, line)}: the record is over {format_size(max_record)}. "
            "Check that each record ends in a line feed, or raise --max-record-size."
        ) from None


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
) -> Iterator[tuple[bytearray, int]]:
    """Yield one buffer again and again, with the length of the whole lines in it that start within `limit` bytes."""
    buffer, filled = bytearray(size), 0
    while limit is None or limit > 0:
        if len(buffer) < filled + size:
            buffer += bytes(filled + size - len(buffer))
        with memoryview(buffer) as view:
            count = stream.readinto(view[filled : filled + size])
        if unchecked:
            check_head(bytes(buffer[: min(count, HEAD_SIZE)]), unchecked)
            unchecked = None
        searched, filled = filled, filled + count
        end = buffer.rfind(b"\n", searched, filled) + 1 if count else filled
        if limit is not None and end > limit:
            end = buffer.find(b"\n", limit - 1, filled) + 1 or end
        if end:
            yield buffer, end
            buffer[: filled - end] = buffer[end:filled]
            filled, limit = filled - end, None if limit is None else limit - end
        elif filled > max_record:
            raise _Oversize(bytes(buffer[: min(filled, 1 << 20)]))
        if not count:
            return


@cache
def _decoder(paths: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """Make a decoder that builds only the fields that lead to `paths`, and skips the rest."""
    keys = {key: Any for path in paths for key in (path, path.partition(".")[0])}
    if any(re.search(r'["\\\x00-\x1f]', key) for key in keys):  # msgspec cannot match such a key.
        return msgspec.json.Decoder(dict)
    return msgspec.json.Decoder(TypedDict("Wanted", keys, total=False))  # type: ignore[operator]


def load_record(raw: bytes) -> dict[str, Any] | None:
    """Parse a line slowly and leniently, taking NaN, a BOM and lone surrogates. A blank line gives None."""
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


def _retry(raw: bytes, line: int, parser: RecordParser, batch: RecordBatch, source: Source) -> None:
    """Read again a line that the fast decoder refused: to take it after all, or to say what is wrong with it."""
    record = None
    try:
        if (record := load_record(raw)) is None:
            return
        wanted = {key: record[key] for path in parser.paths for key in (path, path.partition(".")[0]) if key in record}
        text, repairs = _SURROGATE.subn("\ufffd", json.dumps(wanted, ensure_ascii=False))
        batch.add(line, parser.parse(json.loads(text) if repairs else wanted))
        batch.tally.repaired += bool(repairs)
    except MissingField as error:
        batch.rejects.append((line, error.reason(field_paths(record))))
    except (BadRecord, RecursionError) as error:
        if record is None:
            _check_line_ends(raw, source)
        batch.rejects.append((line, str(error) if isinstance(error, BadRecord) else "it nests too deeply"))


def _check_line_ends(raw: bytes, source: Source) -> None:
    if _CR_ONLY.search(raw):
        raise InputError(
            f"{source.url} has CR-only line ends (carriage returns), and only a line feed ends a record. "
            "Convert it: tr '\\r' '\\n' < FILE > FILE.jsonl"
        )
