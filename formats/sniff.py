"""Tell what a file is from its first bytes, whatever its name says."""

import re
import struct
from enum import Enum

from formats.shard.header import MAGIC as SHARD_MAGIC

HEAD_SIZE = 4096
MEGATRON_MAGIC = b"MMIDIDX\0\0"
LLMC_VERSIONS = {(20240520, 1): 2, (20240801, 7): 4}


class Content(Enum):
    """Each value reads after "it is"."""

    EMPTY = "an empty file"
    JSONL = "raw JSONL"
    JSON_ARRAY = "one JSON array"
    GZIP = "a gzip file"
    ZSTD = "a zstd file"
    BZ2 = "a bzip2 file"
    XZ = "an xz file"
    PARQUET = "a Parquet file"
    ARCHIVE = "a zip or tar archive"
    ARROW = "an Arrow file"
    UTF16 = "UTF-16 or UTF-32 text"
    LFS_POINTER = "a Git LFS pointer, not the file that it points to"
    HTML = "an HTML or XML page, such as a download's error page"
    SHARD = "a shard of a Tokenmill dataset"
    MEGATRON = "a Megatron token file"
    MODALITIES = "a Modalities token file"
    DATATROVE = "a datatrove token file"
    LLMC = "an llm.c token file"
    TEXT = "text that is not JSONL"
    BINARY = "binary data"


COMPRESSED = frozenset({Content.GZIP, Content.ZSTD, Content.BZ2, Content.XZ})
TOKEN_FILES = frozenset({Content.MEGATRON, Content.MODALITIES, Content.DATATROVE, Content.LLMC})

_MAGICS = [
    (re.compile(pattern, re.DOTALL), content)
    for pattern, content in (
        (rb"\x1f\x8b", Content.GZIP),
        (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", Content.ZSTD),  # pzstd starts with a skippable frame.
        (rb"BZh[1-9]", Content.BZ2),
        (rb"\xfd7zXZ\0", Content.XZ),
        (rb"PAR1", Content.PARQUET),
        (rb"PK(\x03\x04|\x05\x06)|.{257}ustar(\x0000|  \0)", Content.ARCHIVE),
        (rb"ARROW1|\xff\xff\xff\xff", Content.ARROW),
        (re.escape(SHARD_MAGIC), Content.SHARD),
        (re.escape(MEGATRON_MAGIC), Content.MEGATRON),
        (rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|\{\0\"\0|\0\{\0\"", Content.UTF16),
        (rb"version https://git-lfs", Content.LFS_POINTER),
        (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)", Content.HTML),
        (rb"(\xef\xbb\xbf)?\s*\{", Content.JSONL),
        (rb"(\xef\xbb\xbf)?\s*\[(?![^\n]*\]\s*\n\s*[{\[])\s*[{\"\[\]]", Content.JSON_ARRAY),
    )
]
_TOKEN_SUFFIXES = {".pbin": Content.MODALITIES, ".ds": Content.DATATROVE, ".bin": Content.MEGATRON}


def sniff(head: bytes, name: str = "") -> Content:
    """Tell a file's content. Bare tokens can start with any magic, so for binary data the `name` has a say."""
    if not head:
        return Content.EMPTY
    by_suffix = _TOKEN_SUFFIXES.get("." + name.rpartition(".")[2].lower())
    if head.startswith(b'{"') and not by_suffix and head[257:262] != b"ustar":  # The usual case, at less cost.
        return Content.JSONL
    if len(head) >= 8 and struct.unpack_from("<ii", head) in LLMC_VERSIONS:
        return Content.LLMC
    binary = re.search(rb"[\0-\x08\x0e-\x1a]", head) is not None
    by_name = by_suffix if binary else None
    for magic, content in _MAGICS:
        if match := magic.match(head):
            return by_name if by_name and match.end() < 5 else content
    return by_name or (Content.BINARY if binary else Content.TEXT)
