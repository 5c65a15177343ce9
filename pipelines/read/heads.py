"""What a file holds, told from its name and from its first bytes once they are decompressed."""

import io
import re
from typing import IO, NamedTuple

from formats import storage
from formats.sniff import COMPRESSED, HEAD_SIZE, TOKEN_FILES, Content, sniff
from pipelines.read.decompress import Decompressed
from schemas.errors import InputError
from schemas.sources import Source

CODEC_SUFFIX = r"\.(gz|gzip|zst|zstd|bz2|xz)"
TABLE_SUFFIXES, TEXT_SUFFIXES = (".csv", ".tsv"), (".txt", ".md")

_SUFFIX = re.compile(rf"(\.[^./]+)({CODEC_SUFFIX})?$")
_RECORD_START = re.compile(rb'\s*\{\s*"')
_ARRAY_START = re.compile(rb'\s*\[\s*\{\s*"')
_BOM = b"\xef\xbb\xbf"
_REMEDIES = {
    Content.UTF16: "Convert it to UTF-8: iconv -f UTF-16 -t UTF-8 FILE > NEW_FILE",
    Content.LFS_POINTER: "Fetch the file itself: git lfs pull",
    Content.HTML: "Download it again.",
    Content.ARCHIVE: "Unpack it first. Save a workbook as CSV.",
    Content.SHARD: "It is packed already: give its dataset to `runner train`.",
    **dict.fromkeys(TOKEN_FILES, "Convert it with `tokenmill import`."),
    **dict.fromkeys((*COMPRESSED, Content.PARQUET), "It is compressed once more on the outside: undo that first."),
}


class Head(NamedTuple):
    data: bytes
    content: Content
    suffix: str
    is_compressed: bool

    def goes_by_name(self, suffixes: tuple[str, ...]) -> bool:
        """Tell whether the file has one of these suffixes and is not JSON, which stays JSON whatever its name."""
        if self.suffix not in suffixes:
            return False
        data = self.data.removeprefix(_BOM)
        if self.content is Content.JSON_ARRAY and _ARRAY_START.match(data):
            return False
        *whole, last = data.strip().split(b"\n")
        records = [bool(_RECORD_START.match(line)) and line.endswith(b"}") for line in map(bytes.strip, whole) if line]
        records.append(bool(_RECORD_START.match(last)) or not last)  # The head may end inside this one.
        return 2 * sum(records) < len(records)


def suffix_of(name: str) -> str:
    """Give a name's suffix in lower case, or the one before it where it names a codec."""
    match = _SUFFIX.search(name.lower())
    return match[1] if match else ""


def head_of(file: IO[bytes], url: str, name: str) -> Head:
    """Look at a file that is at its start, and leave it there."""
    stream = decompressed(file, url, name)
    data = stream.read(HEAD_SIZE)
    file.seek(0)
    return Head(data, sniff(data, name), suffix_of(name), is_compressed=stream is not file)


def fetch_head(url: str, name: str, size: int) -> Head:
    """Look at a file with one small request. A compressed one needs a second."""
    if head := fetch_plain_head(url, name, size):
        return head
    with storage.reader(url, size, buffered=False) as file:
        return head_of(file, url, name)


def fetch_plain_head(url: str, name: str, size: int) -> Head | None:
    """Look at a file with one small request, or return None where it is compressed."""
    data = storage.read(url, 0, min(HEAD_SIZE, size))
    content = sniff(data, name)
    return None if content in COMPRESSED else Head(data, content, suffix_of(name), is_compressed=False)


def decompressed(file: IO[bytes], url: str, name: str) -> IO[bytes]:
    """Give the content of a file that is at its start: the file itself, unless it is compressed."""
    codec = sniff(file.read(HEAD_SIZE), name)
    file.seek(0)
    return io.BufferedReader(Decompressed(file, codec, url)) if codec in COMPRESSED else file


def check_text(head: Head, source: Source, expected: str) -> None:
    """Refuse a file that is not text. Text may hold a control character, and a few NULs."""
    if head.content is not Content.BINARY or 16 * head.data.count(0) > len(head.data):
        check_content(head.content, source, expected)


def check_content(content: Content, source: Source, expected: str) -> None:
    """Refuse a file that is something else altogether, where skipping its records one by one would hide that."""
    if content in _REMEDIES or content is Content.BINARY:
        remedy = _REMEDIES.get(content, "Give JSONL, a JSON array, CSV, Parquet, Arrow or text.")
        raise InputError(f"{source.url} is {content.value}, not {expected}. {remedy}")
