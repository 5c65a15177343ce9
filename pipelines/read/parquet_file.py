"""Open a Parquet file with as few requests as a store allows: one for the footer, as a rule."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

from formats import storage
from formats.storage.store import READ_AHEAD
from pipelines.read.archives import open_source
from pipelines.read.records import RecordParser, WrongFormat, paths_to_read, top_keys
from schemas.errors import InputError
from schemas.sources import Source

MAGIC = b"PAR1"
_TRAILER_SIZE = 8  # The footer's length, and the magic.
_LEAST_TAIL, _MOST_TAIL = 64 << 10, 1 << 20
# The key under which Arrow stores its own types, after the key's length, and another key that is as long.
_ARROW_TYPES, _UNKNOWN_KEY = b"\x0cARROW:schema", b"\x0cARROW:hidden"


@contextlib.contextmanager
def footer_of(source: Source) -> Iterator[Any]:
    """Open a file for what its footer says."""
    import pyarrow.parquet

    with open_source(source, buffered=False) as file, _explaining(source):
        yield pyarrow.parquet.ParquetFile(io.BytesIO(_read_footer(file, source)))


@contextlib.contextmanager
def opened(file: IO[bytes], source: Source, parser: RecordParser) -> Iterator[Any]:
    """Open a file to read the columns that the parser needs."""
    import pyarrow
    import pyarrow.parquet

    is_local = storage.is_local(source.url)
    if not is_local and source.size <= READ_AHEAD:
        file = io.BytesIO(file.read(source.size))
    with _explaining(source), contextlib.ExitStack() as stack:
        metadata = _metadata(_read_footer(file, source), parser)
        if is_local and source.url.isascii() and not source.member:  # Arrow reads a path without the GIL.
            file = stack.enter_context(pyarrow.OSFile(source.url))
        # Columns that are read in turns each use up all that a request brings.
        buffer_size = 4 << 20 if is_local else READ_AHEAD
        yield pyarrow.parquet.ParquetFile(
            file, metadata=metadata, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
        )


@contextlib.contextmanager
def _explaining(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{source.url}, a Parquet file, is cut short or damaged ({error}). Download it again."
        ) from None


def _read_footer(file: IO[bytes], source: Source) -> bytes:
    """Read the footer with its trailer. The first read guesses its size from the file's."""
    guess = min(max(source.size // 256, _LEAST_TAIL), _MOST_TAIL)
    tail_start = file.seek(max(source.size - guess, 0))
    tail = file.read(guess)
    if not tail.endswith(MAGIC):
        file.seek(0)
        if file.read(len(MAGIC)) != MAGIC:
            raise WrongFormat
        raise OSError("it does not end in a footer")
    size = int.from_bytes(tail[-_TRAILER_SIZE : -len(MAGIC)], "little") + _TRAILER_SIZE
    if size > source.size:
        raise OSError("its footer claims to be longer than the file")
    if size <= len(tail):
        return tail[-size:]
    start = file.seek(source.size - size)
    return file.read(tail_start - start) + tail


def _metadata(footer: bytes, parser: RecordParser) -> Any:
    """Parse a footer so that no column that the parser needs is read as an Arrow dictionary.

    Each batch of such a column comes with a copy of all its row group's values so far. pyarrow has no option against
    it, so the stored Arrow types are hidden, which leaves Parquet's own.
    """
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(io.BytesIO(footer))
    names = top_keys(paths_to_read(parser, table.schema_arrow.names))
    if any(column.name in names and "dictionary<" in str(column.type) for column in table.schema_arrow):
        table = pyarrow.parquet.ParquetFile(io.BytesIO(footer.replace(_ARROW_TYPES, _UNKNOWN_KEY)))
    return table.metadata
