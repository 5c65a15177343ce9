"""Parse one JSON record: quickly as a rule, and leniently where that fails."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, TypedDict

import msgspec

from pipelines.read.records import (
    BadRecord,
    MissingField,
    RecordBatch,
    RecordParser,
    describe,
    field_paths,
    paths_to_read,
    top_keys,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
# What the fast decoder and a parser raise for a record that `add_leniently` must look at.
FAULTS = (ValueError, BadRecord, RecursionError)
LISTED_RECORDS = 200
_WHOLE = msgspec.json.Decoder(dict)


def fast_decoder(parser: RecordParser) -> msgspec.json.Decoder[Any]:
    """Give a decoder that builds only the fields that the parser needs, and skips the rest."""
    return _WHOLE if parser.further_paths is None else _decoder_of(parser.paths + parser.further_paths)


@cache
def _decoder_of(paths: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    keys = dict.fromkeys(top_keys(paths), Any)
    if any(re.search(r'["\\\x00-\x1f]', key) for key in keys):  # msgspec cannot match such a key.
        return _WHOLE
    return msgspec.json.Decoder(TypedDict("Wanted", keys, total=False))  # type: ignore[operator]


def load_record(raw: bytes) -> dict[str, Any] | None:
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
    for raw in islice(records, LISTED_RECORDS):
        with contextlib.suppress(BadRecord):
            yield from field_paths(load_record(raw))


def add_leniently(raw: bytes, line: int, parser: RecordParser, batch: RecordBatch) -> None:
    """Read again a record that the fast decoder refused: to take it after all, or to say what is wrong with it."""
    record = None
    try:
        if (record := load_record(raw)) is None:
            return
        wanted = {key: record[key] for key in top_keys(paths_to_read(parser, record)) if key in record}
        text, repairs = _SURROGATE.subn("\ufffd", json.dumps(wanted, ensure_ascii=False))
        batch.add(line, parser.parse(json.loads(text) if repairs else wanted))
        batch.tally.repaired += bool(repairs)
    except MissingField as error:
        batch.rejects.append((line, error.reason(field_paths(record))))
    except (BadRecord, RecursionError) as error:
        batch.rejects.append((line, str(error) if isinstance(error, BadRecord) else "it nests too deeply"))
