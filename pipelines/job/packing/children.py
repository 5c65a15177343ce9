"""The child processes of one task, which parse, curate and encode its raw batches, and what travels to and from them.

A message is JSON. Its bytes follow on a socket, which moves megabytes in one call and so never waits for the GIL.
"""

import contextlib
import os
import pkgutil
import queue
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from formats.children import Child, ChildFailedError, Parent
from formats.dataset.columns import Column, Columns
from formats.documents import Documents
from formats.imports import import_path
from formats.storage import urls
from pipelines.job.packing.batches import BatchEncoder, BatchGroup, EncodedBatch, PlacedBatch, load_text_encoder
from pipelines.job.packing.counts import Kept
from pipelines.process import allow_user_code, set_up_process, start_process, user_failure
from pipelines.read.records import RawBatch
from schemas.errors import TokenmillError
from schemas.job import Job
from schemas.manifest import ColumnOrigin
from schemas.sources import Piece
from schemas.stages import PackSettings, RecordCounts

_POLL_SECONDS = 0.5


class _SentBatch(msgspec.Struct):
    """A `PlacedBatch`. One buffer has all its chunks, which have these `lengths`."""

    place: tuple[int, int, int, Piece]
    parse: str
    first_line: int
    lengths: list[int]
    details: list[Any]
    counts: RecordCounts
    size: int
    stored: int


_SentArray = tuple[str, int]  # A dtype, and the number of a buffer.


class _SentColumns(msgspec.Struct):
    """The `buffer` is an Arrow stream. Each name has its origin, and the type that its cells spell."""

    names: list[tuple[str, ColumnOrigin, str | None]]
    buffer: int


class _SentSplit(msgspec.Struct):
    documents: tuple[_SentArray, _SentArray, _SentArray | None, _SentArray | None]
    lines: _SentArray
    columns: _SentColumns | None


class _SentResult(msgspec.Struct):
    """`plain` is an `EncodedBatch` without its arrays. Those are in the buffers that follow, which have the `sizes`."""

    plain: EncodedBatch
    splits: dict[str, _SentSplit]
    drop_columns: _SentColumns | None
    sizes: list[int]


class BatchChildren:
    """Each child has one group at a time, and a thread here that waits for it."""

    def __init__(self, encoder: BatchEncoder, count: int) -> None:
        self._has_maps = bool(encoder.settings.recipe.maps)
        self._threads = ThreadPoolExecutor(count)
        self._all: list[tuple[Child, socket.socket]] = []
        self._idle: queue.SimpleQueue[tuple[Child, socket.socket]] = queue.SimpleQueue()
        try:
            for _ in range(count):
                self._start(encoder)
        except BaseException:
            self.close()
            raise

    def submit(self, group: BatchGroup) -> Future[EncodedBatch]:
        return self._threads.submit(self._encode, group)

    def close(self) -> None:
        """End the children, whatever they are doing. They write no file, so they have nothing to clean up."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child, data in self._all:
            child.process.kill()
            with contextlib.suppress(OSError):
                data.shutdown(socket.SHUT_RDWR)
        self._threads.shutdown()
        for child, data in self._all:
            child.process.wait()
            child.close()
            data.close()

    def _start(self, encoder: BatchEncoder) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)  # The caller's program may have set a default.
        theirs.settimeout(None)
        with theirs:
            child = start_process(__name__, os.environ, [theirs.fileno()])
            self._all.append((child, ours))
            child.send("start", theirs.fileno(), urls.known_credentials(), encoder.job, encoder.only_maps)
        self._idle.put((child, ours))

    def _encode(self, group: BatchGroup) -> EncodedBatch:
        child, data = self._idle.get()
        try:
            with contextlib.suppress(ConnectionError):  # `receive` tells how it ended.
                _send_group(child, data, group)
            while not Child.with_news([child], _POLL_SECONDS):
                pass
            _, (answer,) = child.receive()
            sent = msgspec.convert(answer, _SentResult)
            try:
                return _received_result(sent, [_receive(data, size) for size in sent.sizes])
            except ConnectionError:
                child.receive()
                raise
        except ChildFailedError as error:
            raise (user_failure("--map", error) if self._has_maps else _failure(error)) from None
        finally:
            self._idle.put((child, data))


def _failure(error: ChildFailedError) -> Exception:
    if error.trace:
        return RuntimeError(f"A worker's child process failed:\n{error.trace}")
    return TokenmillError(
        f"A worker's child process {error}, as one does when memory runs out. "
        "Run the command again, with fewer --workers if so: finished tasks are kept."
    )


def main() -> None:
    """Run a child. A user's function is called on its main thread."""
    parent = set_up_process()
    _, (descriptor, credentials, plain_job, only_maps) = parent.receive()
    data, job = socket.socket(fileno=descriptor), msgspec.convert(plain_job, Job)
    data.set_inheritable(False)
    urls.remember(credentials)
    if PackSettings.of(job).recipe.maps:
        allow_user_code()

    @cache  # An error in loading is then the answer to a request.
    def encoder() -> BatchEncoder:
        return BatchEncoder(job, load_text_encoder(job), only_maps)

    def encode(group: BatchGroup, buffers: list[Any]) -> _SentResult:
        result = encoder().encode(encoder().curate(group))
        result.observed = encoder().selector.take_observed()
        return _result_to_send(result, buffers)

    with contextlib.suppress(ConnectionError):  # The parent has ended.
        while True:
            buffers: list[Any] = []
            parent.answer(partial(encode, _receive_group(parent, data), buffers))
            while buffers:
                data.sendall(buffers.pop(0))


def _receive(data: socket.socket, size: int) -> bytearray:
    buffer, filled = bytearray(size), 0
    with memoryview(buffer) as view:
        while filled < size:
            if not (count := data.recv_into(view[filled:], 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            filled += count
    return buffer


def _send_group(child: Child, data: socket.socket, group: BatchGroup) -> None:
    """Send a group of raw batches, and free their bytes."""
    sent, buffers = [], []
    for number, piece_number, lines_before, piece, raw in group.batches:
        assert isinstance(raw, RawBatch)
        place, parse, lengths = (
            (number, piece_number, lines_before, piece),
            import_path(raw.parse),
            [*map(len, raw.chunks)],
        )
        sent.append(_SentBatch(place, parse, raw.first_line, lengths, raw.details, raw.counts, raw.size, raw.stored))
        buffers.append(raw.chunks[0] if len(raw.chunks) == 1 else b"".join(raw.chunks))
        raw.chunks, raw.details = [], []
    child.send("encode", sent)
    for buffer in buffers:
        data.sendall(buffer)


def _receive_group(parent: Parent, data: socket.socket) -> BatchGroup:
    _, (batches,) = parent.receive()
    group = BatchGroup()
    for sent in msgspec.convert(batches, list[_SentBatch]):
        buffer = bytes(_receive(data, sum(sent.lengths)))
        chunks = [buffer[start:stop] for start, stop in pairwise(accumulate(sent.lengths, initial=0))]
        parse = pkgutil.resolve_name(sent.parse)
        raw = RawBatch(parse, sent.first_line, chunks, sent.details, sent.counts, sent.size, sent.stored)
        group.batches.append(PlacedBatch(*sent.place, raw))
    return group


def _result_to_send(result: EncodedBatch, buffers: list[Any]) -> _SentResult:
    """Describe a result, and move its arrays to the `buffers`."""

    def array(values: Any) -> Any:
        if values is None:
            return None
        buffers.append(np.ascontiguousarray(values).view(np.uint8))
        return values.dtype.str, len(buffers) - 1

    def columns(by_name: Columns) -> _SentColumns | None:
        if not by_name:
            return None
        import pyarrow as pa

        table = pa.table({str(number): column.values for number, column in enumerate(by_name.values())})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        buffers.append(sink.getvalue())
        names = [
            (name, column.origin, None if column.type is None else str(column.type)) for name, column in by_name.items()
        ]
        return _SentColumns(names, len(buffers) - 1)

    splits = {}
    for name, (documents, lines, its_columns) in result.splits.items():
        arrays = array(documents.tokens), array(documents.lengths), array(documents.targets), array(documents.prefix)
        splits[name] = _SentSplit(arrays, array(lines), columns(its_columns))
    drop_columns = columns(result.drop_columns)
    return _SentResult(replace(result, splits={}, drop_columns={}), splits, drop_columns, [*map(len, buffers)])


def _received_result(sent: _SentResult, buffers: list[bytearray]) -> EncodedBatch:
    def array(described: _SentArray | None) -> Any:
        return described and np.frombuffer(buffers[described[1]], described[0])

    def columns(described: _SentColumns | None) -> Columns:
        if not described:
            return {}
        import pyarrow as pa

        table = pa.ipc.open_stream(buffers[described.buffer]).read_all()
        return {
            name: Column(values, origin, pa.type_for_alias(spelled) if spelled else None)
            for (name, origin, spelled), values in zip(described.names, table.columns, strict=True)
        }

    splits = {
        name: Kept(Documents(*map(array, split.documents)), array(split.lines), columns(split.columns))
        for name, split in sent.splits.items()
    }
    return replace(sent.plain, splits=splits, drop_columns=columns(sent.drop_columns))
