"""Arrow IPC, as a stream or as a file, read one record batch at a time. `datasets` saves streams."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Generator, Iterator
from functools import partial
from typing import IO, Any

from pipelines.read.archives import open_source
from pipelines.read.arrow_rows import check_size, column_paths, halved, parse_rows
from pipelines.read.file_format import FileFormat, FileRank
from pipelines.read.heads import decompressed, head_of
from pipelines.read.records import RecordBatch, RecordParser, paths_to_read, top_keys
from schemas.errors import InputError
from schemas.sources import Piece, Source

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


class Arrow(FileFormat):
    name = "Arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")
    magic = (_FILE_MAGIC, _STREAM_MAGIC)
    rank = FileRank.TABLE
    unit = "row"

    def read(
        self, file: IO[bytes], piece: Piece, parser: RecordParser, max_record: int, batch_bytes: int
    ) -> Iterator[RecordBatch]:
        line = 0
        with _explaining(piece.source), contextlib.closing(_record_batches(file, piece.source)) as batches:
            for rows, stored in batches:
                found = column_paths(rows.schema)
                names = top_keys(paths_to_read(parser, rows.schema.names))
                for part in halved(_columns(rows, names), batch_bytes):
                    check_size(part, max_record, partial(self.place, piece, line))
                    batch = parse_rows(part, line, parser, found)
                    batch.stored = stored * part.num_rows // max(rows.num_rows, 1)
                    line += part.num_rows
                    yield batch

    def fields(self, source: Source, paths: tuple[str, ...]) -> list[str]:
        with (
            open_source(source) as file,
            _explaining(source),
            contextlib.closing(_record_batches(file, source)) as batches,
        ):
            return next((column_paths(rows.schema) for rows, _ in batches), [])


@contextlib.contextmanager
def _explaining(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    # A damaged length asks for more memory than there is.
    except (pyarrow.ArrowException, OSError, EOFError, UnicodeDecodeError, MemoryError, OverflowError) as error:
        cause = str(error) or "a part claims to be larger than memory"
        raise InputError(
            f"{source.url}, an Arrow file, is cut short or damaged ({cause}). Download it again."
        ) from None


def _record_batches(file: IO[bytes], source: Source) -> Generator[tuple[Any, int], None, None]:
    """Yield each record batch with the bytes of the file that it stands for."""
    is_stream = not head_of(file, source).data.startswith(_FILE_MAGIC)
    content = decompressed(file, source)
    if is_stream:
        position = 0
        with _WholeReads(content) as stream:  # type: ignore[arg-type]
            for rows in _stream_batches(stream):
                stored, position = file.tell() - position, file.tell()
                yield rows, stored
    elif content is file:
        yield from _file_batches(file, source.size)
    else:
        with tempfile.TemporaryFile() as copy:  # This layout is read from its end.
            shutil.copyfileobj(content, copy)
            yield from _file_batches(copy, source.size)


class _WholeReads(io.BufferedReader):
    """Refuses a short read. Arrow would take a stream that is cut between two batches for a whole one."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and len(data) < size:
            raise EOFError("it lacks the mark that ends a stream")
        return data


def _stream_batches(stream: _WholeReads) -> Iterator[Any]:
    import pyarrow.ipc

    while stream.peek(1):  # Files may have been joined.
        yield from pyarrow.ipc.open_stream(stream)


def _file_batches(file: IO[bytes], size: int) -> Iterator[tuple[Any, int]]:
    import pyarrow.ipc

    reader = pyarrow.ipc.open_file(file, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
    length, position = file.seek(0, io.SEEK_END), 0
    for number in range(reader.num_record_batches):
        rows = reader.get_batch(number)
        read, position = max(file.tell() - position, 0), file.tell()
        yield rows, size * read // length


def _columns(rows: Any, names: list[str]) -> Any:
    """Take the named columns, or else the first, so that each row is counted as a reject."""
    import pyarrow

    numbers = [number for number, name in enumerate(rows.schema.names) if name in names]
    rows = rows.select(numbers or range(min(rows.num_columns, 1)))
    rows.validate(full=True)  # Arrow trusts a file's offsets, and a damaged one would end the process.
    schema = pyarrow.schema([field.with_type(_sliceable(field.type)) for field in rows.schema])
    return rows if schema == rows.schema else rows.cast(schema)


def _sliceable(value_type: Any) -> Any:
    """Give the type in which a slice has its own size. One of a dictionary or a view counts all the batch's values."""
    import pyarrow

    if pyarrow.types.is_dictionary(value_type):
        inner = value_type.value_type
        return pyarrow.large_string() if pyarrow.types.is_string(inner) else _sliceable(inner)
    if pyarrow.types.is_string_view(value_type):
        return pyarrow.large_string()
    if pyarrow.types.is_binary_view(value_type):
        return pyarrow.large_binary()
    if pyarrow.types.is_struct(value_type):
        return pyarrow.struct([field.with_type(_sliceable(field.type)) for field in value_type])
    if pyarrow.types.is_list(value_type) or pyarrow.types.is_large_list(value_type):
        list_of = pyarrow.list_ if pyarrow.types.is_list(value_type) else pyarrow.large_list
        return list_of(value_type.value_field.with_type(_sliceable(value_type.value_type)))
    return value_type
