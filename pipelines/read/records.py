"""A run of consecutive records on its way from a file to a shard."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from formats.dataset.columns import Columns
from formats.documents import Documents, Mask
from pipelines.read.table_header import plain_name
from schemas.manifest import FindingKind
from schemas.sources import Piece
from schemas.stages import RecordCounts

# Large enough to hide Python's cost for each call, small enough to stay in a core's cache.
BATCH_BYTES = 1 << 20
PREFERENCE_FIELDS = ("chosen", "rejected")
# The keys under which a JSON object usually has its records.
RECORDS_KEYS = ("data", "records", "rows", "items", "results", "examples", "instances", "documents", "docs", "entries")
_PREFERENCE_PROMPTS = ("prompt", "question", "instruction", "input", "inputs", "conversations", "messages")
QUOTING_ADVICE = (
    'If quotes are ordinary characters in this file, give --quoting none; if it writes them as \\", --quoting backslash'
)
_ADVICE = {
    "it is not valid UTF-8 [(]": "If the file has another encoding, name it, as in --encoding cp1252 for Windows-1252",
    "its quotes are wrong": QUOTING_ADVICE,
    "it is not valid JSON [(]Expecting value at column 1[)]": (
        "If the file is no JSON, give --read-as table for one with a header, or --read-as text for one document"
    ),
    "it has no field 'text' [(]fields found: (?:[^;]*, )?((?i:[a-z_.]*html[a-z_]*))[,;]": (
        r"If \1 has web pages, give --html-field \1"
    ),
    "it has no field 'text' [(]fields found: (?:[^;]*, )?(?:messages|conversations?)[,;]": (
        "If the records are conversations, give --kind chat"
    ),
    "it is a list, not a JSON object": 'A record needs names for its fields: from pandas, save with orient="records"',
    rf"it has no field .*? [(]fields found: (?:[^;]*, )?({'|'.join(RECORDS_KEYS)})[,;]": (
        r"If \1 is a list of the records, give --records-key \1"
    ),
}


class BadRecord(Exception):  # noqa: N818
    """One record cannot be used. The message is the reason."""


class MissingField(BadRecord):
    """The reader, which has the whole record, adds the fields that it does have."""

    def __init__(self, path: str, flag: str) -> None:
        self.path, self.flag = path, flag

    def reason(self, found: list[str]) -> str:
        listed = ", ".join(found[:20]) or "none"
        missing = f"it has no field {self.path!r} (fields found: {listed}; choose one with {self.flag})"
        fields = {path.partition(".")[0] for path in found}
        return f"{missing}, and {preference_reason(fields)}" if fields.issuperset(PREFERENCE_FIELDS) else missing


def preference_reason(fields: Collection[str]) -> str:
    """Say how to pack one side of a record that has these fields."""
    prompt = next((name for name in _PREFERENCE_PROMPTS if name in fields), None)
    remedy = "--kind chat --messages-field chosen, or if that is one text, --kind text --text-field chosen"
    if prompt:
        remedy = f"--kind chat --input-field {prompt} --target-field chosen"
    return f"it is a preference pair, with a chosen and a rejected answer (to train on the chosen one, give {remedy})"


def with_advice(reason: str) -> str:
    """Add the flag that may mend a bad record's whole file. A stored reason has none, as it is part of an id."""
    for pattern, advice in _ADVICE.items():
        if match := re.match(pattern, reason):
            return f"{reason}. {match.expand(advice) if match.groups() else advice}"
    return reason


class WrongFormat(Exception):  # noqa: N818
    """A file is not of the format that its name suggests."""


class RecordParser(Protocol):
    """`parse` gives a record's value, None for an empty one, or a `Dropped`. Either may come `WithFields`.

    `paths` are the fields of the value. `further_paths` are to be read as well, and None means all that a record has.
    `kept_paths` are those of them that become columns, and may be "*".
    """

    paths: tuple[str, ...]
    further_paths: tuple[str, ...] | None = ()
    kept_paths: tuple[str, ...] = ()

    def parse(self, record: Mapping[str, Any]) -> Any: ...

    def parse_page(self, page: "Page") -> Any:
        value = page.named_text()
        if not isinstance(value, Dropped):
            value = self.parse({**page.fields, own_field(self.paths): value})
        return WithFields(value, {name: page.fields[name] for name in page.columns}) if page.columns else value


class ParserWrapper(RecordParser):
    """Base of the parsers that hand records on to an `inner` one."""

    def __init__(self, inner: RecordParser) -> None:
        self.inner, self.paths, self.further_paths = inner, inner.paths, inner.further_paths
        self.kept_paths = getattr(inner, "kept_paths", ())
        self.compared_paths = getattr(inner, "compared_paths", inner.further_paths or ())

    def parse(self, record: Mapping[str, Any]) -> Any:
        return self.inner.parse(record)

    def parse_page(self, page: "Page") -> Any:
        return self.inner.parse_page(page)


class Dropped(NamedTuple):
    """What a parser gives for a record that its user does not want."""

    reason: str


class Page(NamedTuple):
    """A web page's record. Finding its `text` is costly, so a parser may drop it by its `fields` first.

    `columns` names the fields that are kept unasked. `html` is in UTF-8, and empty where the text comes from none.
    """

    fields: Mapping[str, Any]
    columns: tuple[str, ...]
    html: bytes
    text: Callable[[], str | Dropped]

    def named_text(self) -> str | Dropped:
        """Give the text, or put the URL into the reason for which there is none, so that `why` finds it."""
        try:
            return self.text()
        except BadRecord as error:
            raise BadRecord(f"{error}{page_mark(self.fields['url'])}" if self.columns else str(error)) from None


def page_mark(url: str) -> str:
    return f" (the page {url})"


class WithFields(NamedTuple):
    """A record's value or its `Dropped`, with the fields that become its columns."""

    value: Any
    fields: dict[str, Any]


def paths_to_read(parser: RecordParser, everything: Iterable[str]) -> tuple[str, ...]:
    """List the fields that a parser needs, of a record or a file that has `everything`."""
    further = everything if parser.further_paths is None else parser.further_paths
    return tuple(dict.fromkeys((*parser.paths, *further)))


class Notice(NamedTuple):
    """Something about a record that its user must hear of, though it is no reject."""

    line: int
    kind: FindingKind
    token: str | None = None


@dataclass
class RecordBatch:
    """`lines[i]` is the line of `values[i]`, from 0 at the start of its piece.

    `fields` are by line. `size` is the bytes in memory and `stored` the bytes of the file that the batch took.
    A token file's batch comes with its `documents` and no values. Curators on texts add `measures`, with a row for each
    of the `measured_lines`.
    """

    values: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    rejects: list[tuple[int, str]] = field(default_factory=list)
    drops: list[tuple[int, str]] = field(default_factory=list)
    fields: dict[int, dict[str, Any]] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    counts: RecordCounts = field(default_factory=RecordCounts)
    size: int = 0
    stored: int = 0
    documents: Documents | None = None
    measures: Columns = field(default_factory=dict)
    measured_lines: list[int] = field(default_factory=list)

    def add(self, line: int, value: Any) -> None:
        if value is None:
            self.counts.empty += 1
        elif type(value) is Dropped:
            self.drops.append((line, value.reason))
            self.counts.dropped += 1
        elif type(value) is WithFields:
            self.fields[line] = value.fields
            self.add(line, value.value)
        else:
            self.values.append(value)
            self.lines.append(line)

    def keep(self, flags: Sequence[Any] | Mask, reason: str | None = None) -> None:
        """Take out the values whose flag is false: as rejects if there is a reason, else as empty."""
        gone = [line for line, kept in zip(self.lines, flags, strict=True) if not kept]
        if reason:
            self.rejects += [(line, reason) for line in gone]
        else:
            self.counts.empty += len(gone)
        self.lines = [line for line, kept in zip(self.lines, flags, strict=True) if kept]
        self.values = [value for value, kept in zip(self.values, flags, strict=False) if kept]


@dataclass
class RawBatch:
    """Records that have been cut out of their file, and that any process can parse.

    `parse` is a module's function, and `details` are plain JSON values, with all that it needs beside the `chunks` of
    bytes. `first_line` counts from the start of the piece. Of the `counts`, only the lines are known.
    """

    parse: Callable[["RawBatch", Piece, RecordParser], RecordBatch]
    first_line: int = 0
    chunks: list[Any] = field(default_factory=list)
    details: list[Any] = field(default_factory=list)
    counts: RecordCounts = field(default_factory=RecordCounts)
    size: int = 0
    stored: int = 0


def add_record(
    batch: RecordBatch, line: int, record: Mapping[str, Any], parser: RecordParser, found: list[str]
) -> None:
    """Parse a record into a batch's values or its rejects. `found` are the fields that its file has."""
    try:
        batch.add(line, parser.parse(record))
    except MissingField as error:
        batch.rejects.append((line, error.reason(found)))
    except BadRecord as error:
        batch.rejects.append((line, str(error)))


def joined(batches: Iterable[RecordBatch]) -> RecordBatch:
    """Join consecutive batches of values. Their counts are left behind."""
    whole = RecordBatch()
    for batch in batches:
        whole.values += batch.values
        whole.lines += batch.lines
        whole.rejects += batch.rejects
        whole.drops += batch.drops
        whole.fields |= batch.fields
        whole.size += batch.size
        whole.stored += batch.stored
        batch.values = []  # Its reader still holds the batch, and must not keep a large record alive.
    return whole


def lookup(record: Mapping[str, Any], path: str, flag: str) -> Any:
    """Find the field that is named `path`, or else the one that its dots lead to."""
    if path in record:
        return record[path]
    value: Any = record
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            raise MissingField(path, flag)
        value = value[key]
    return value


def without_field(record: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    if path in record:
        return {key: value for key, value in record.items() if not _is_field(key, value, path, record[path])}
    key, _, rest = path.partition(".")
    return {**record, key: without_field(record[key], rest)} if isinstance(record.get(key), dict) else record


def _is_field(key: Any, value: Any, path: str, text: Any) -> bool:
    """A table's record also has the text under its header's own spelling, such as `Page Text` for `page_text`."""
    is_same = isinstance(value, str) and isinstance(text, str) and value == text
    return key == path or (is_same and plain_name(str(key)) == plain_name(path))


def own_field(paths: tuple[str, ...]) -> str:
    """Name the text of a record that has no names of its own: as the only field that is wanted, whatever that is."""
    return paths[0] if len(paths) == 1 else "text"


def top_keys(paths: Iterable[str]) -> list[str]:
    """List the keys of a record in which `lookup` may look for these paths."""
    return list(dict.fromkeys(key for path in paths for key in (path, path.partition(".")[0])))


def shown_name(key: str) -> str:
    return key[:60].encode("utf-8", "replace").decode()


def field_paths(record: Any, depth: int = 3) -> list[str]:
    """List a record's fields, nested ones by their dotted paths."""
    if not isinstance(record, dict):
        return []
    paths = []
    for key, value in record.items():
        name = shown_name(key)
        inner = field_paths(value, depth - 1) if depth > 1 else []
        paths += [f"{name}.{path}" for path in inner] or [name]
    return paths


def describe(value: Any) -> str:
    """Name a value's type as JSON does."""
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", str: "text"}
    return (names | {list: "a list", dict: "an object"}).get(type(value), f"of type {type(value).__name__}")
