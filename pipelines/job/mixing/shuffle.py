"""The stages that move a mixture's documents: each shard sends its chosen bundles, and each partition is written.

The tokens go through files in the output's folder, and never through Beam. A partition gets a bounded number of
bundles, so the requests to a store grow with the mixture's size and not with its square.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from formats import storage
from formats.dataset.columns import Column, ColumnReader, Columns, rows_of
from formats.dataset.layout import Layout
from formats.documents import Documents, Int64, Mask, places_of
from pipelines.job.mixing import sampling
from pipelines.job.mixing.bundles import BUNDLE, check_shares, training_routes
from pipelines.job.mixing.inputs import MergedColumn, Mixture, source_column, task_key
from pipelines.job.packing.counts import write_source_counts
from pipelines.job.packing.shards import ShardSeries, files_of, is_intact
from pipelines.job.stage import Earlier, Stage, TaskContext
from pipelines.job.state import read_part, read_parts, write_parts
from schemas.errors import DamagedError
from schemas.job import Job, Receipt
from schemas.mix import BundleTask, MixSettings, SendTask, WriteReceipt, WriteTask
from schemas.stored import Frozen

_RUN_TOKENS = 1 << 21
_SIZE_BYTES = 8  # Before each part, for the size of its head.


def _plan_send(job: Job, earlier: Earlier) -> Iterator[SendTask]:
    settings, bundled = MixSettings.of(job), earlier[BUNDLE]
    routes, size = list(training_routes(settings, bundled)), 0
    check_shares(settings, routes)
    for task in bundled.tasks:
        if task.split != "train":  # Its partitions come after those of training, and each has whole shards.
            partition = settings.partitions + size // settings.partition_size
            routes.append(np.array([[task.index, partition, 0, task.shard.tokens]]))
            size += task.size
    rows = np.concatenate(routes)
    rows = rows[np.lexsort(rows.T[::-1])]
    for index, own in enumerate(np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1)):
        yield SendTask(
            index=index,
            key=task_key(job.plan, "send", index),
            size=int(own[:, 3].sum()) * settings.tokenizer.token_width,
            bundled=bundled.tasks[own[0, 0]],
            routes=own[:, 1:3].astype("<i4").tobytes(),
        )


class _PartHead(Frozen, frozen=True):
    """What a shard sends to a partition, before the tokens: arrays as their bytes, and `columns` in Arrow's format."""

    dataset: int
    lengths: bytes
    lines: bytes
    targets: bytes | None
    prefix: bytes | None
    columns: bytes


def _pairs(rows: bytes) -> NDArray[np.int32]:
    return np.frombuffer(rows, "<i4").reshape(-1, 2)


def _send(task: SendTask, context: TaskContext) -> Receipt:
    import pyarrow as pa

    mixture: Mixture = context.tools
    layout, bundled, shard = Layout(context.job.output), task.bundled, mixture.open(task.bundled)
    order, edges = (np.frombuffer(part, "<i8") for part in read_parts(layout, bundled.key, 2))
    documents, columns = shard.documents(0, len(shard)), _columns_of(bundled, mixture.columns)
    lines = mixture.sources.lines_of(bundled.dataset, bundled.first_line + shard.lines(0, len(shard)))
    dtype = f"<u{mixture.settings.tokenizer.token_width}"

    def encoded(bundles: NDArray[np.int32]) -> tuple[Any, ...]:
        numbers = order[places_of(edges[bundles], edges[bundles + 1] - edges[bundles])]
        taken = documents.take(numbers)
        rows = pa.record_batch([values.take(numbers) for values in columns], list(mixture.columns))
        fields = _PartHead(
            dataset=bundled.dataset,
            lengths=taken.lengths.tobytes(),
            lines=lines[numbers].tobytes(),
            targets=None if taken.targets is None else np.packbits(taken.targets).tobytes(),
            prefix=None if taken.prefix is None else np.packbits(taken.prefix).tobytes(),
            columns=rows.serialize().to_pybytes(),
        )
        head, tokens = msgspec.msgpack.encode(fields), taken.tokens.astype(dtype, copy=False)
        context.advance(tokens.nbytes)
        return len(head).to_bytes(_SIZE_BYTES, "little"), head, tokens

    partitions, bundles = _pairs(task.routes).T
    by_partition = np.split(bundles, np.flatnonzero(np.diff(partitions)) + 1)
    # Waiting for the disk would double the mixture's time, for a file that is removed within the job.
    files = write_parts(layout, task.key, len(by_partition), map(encoded, by_partition), is_durable=False)
    return Receipt(key=task.key, job=context.job.name, files=files)


def _columns_of(task: BundleTask, merged: dict[str, MergedColumn]) -> list[Any]:
    """Read a shard's columns as the mixture has them."""
    import pyarrow as pa

    from formats.dataset.column_types import converted

    stored = ColumnReader(Layout(task.shard.root), task.columns, task.shard.documents).stored()
    own, nulls = {name.lower(): column.values for name, column in stored.items()}, pa.nulls(task.shard.documents)
    arrays = (converted(own.get(name.lower(), nulls), column.type) for name, column in merged.items())
    return [values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values for values in arrays]


def _is_still_whole(job: Job, task: SendTask, receipt: Receipt) -> bool:
    """An earlier job may have ended with its machine, before the file was on the disk."""
    if receipt.job == job.name or not storage.is_local(job.output):
        return True
    try:
        for part in range(len(np.unique(_pairs(task.routes)[:, 0]))):
            read_part(Layout(job.output), task.key, part)
    except DamagedError:
        return False
    return True


SEND = Stage(
    "Send", "Shuffling", SendTask, Receipt, _plan_send, _send, needs=(BUNDLE,), load=Mixture, accepts=_is_still_whole
)


def _plan_write(job: Job, earlier: Earlier) -> Iterator[WriteTask]:
    settings, parts = MixSettings.of(job), defaultdict[int, bytearray](bytearray)
    sizes = defaultdict[int, int](int)
    for task in earlier[SEND].tasks:
        partitions = np.unique(_pairs(task.routes)[:, 0]).tolist()
        for part, partition in enumerate(partitions):
            parts[partition] += np.array([task.index, part], "<i4").data
            sizes[partition] += task.size // len(partitions)
    for index, partition in enumerate(sorted(parts)):
        yield WriteTask(
            index=index,
            key=task_key(job.plan, "write", index),
            size=sizes[partition],
            split="train" if partition < settings.partitions else "val",
            parts=bytes(parts[partition]),
        )


def _received(task: WriteTask, job: Job, mixture: Mixture) -> tuple[Documents, Int64, Int64, Columns]:
    """Read a partition's documents, with the dataset, the line and the columns of each."""
    import pyarrow as pa

    def read(place: list[int]) -> memoryview:
        return memoryview(read_part(Layout(job.output), task_key(job.plan, "send", place[0]), place[1]))

    parts, tokens = [], bytearray()
    for data in storage.in_parallel(read, _pairs(task.parts).tolist(), job.output):
        start = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")
        parts.append(msgspec.msgpack.decode(data[_SIZE_BYTES:start], type=_PartHead))
        tokens += data[start:]
    lengths = [np.frombuffer(part.lengths, "<i8") for part in parts]
    documents = Documents(
        np.frombuffer(tokens, f"<u{mixture.settings.tokenizer.token_width}"),
        np.concatenate(lengths),
        _joined_flags([part.targets for part in parts], lengths, default=True),
        _joined_flags([part.prefix for part in parts], lengths, default=False),
    )
    datasets = np.repeat([part.dataset for part in parts], list(map(len, lengths)))
    lines = np.concatenate([np.frombuffer(part.lines, "<i8") for part in parts])
    schema = pa.schema({name: column.type for name, column in mixture.columns.items()})
    batches = [pa.ipc.read_record_batch(pa.py_buffer(part.columns), schema) for part in parts]
    table = pa.Table.from_batches(batches).combine_chunks()
    columns = {name: Column(table[name], column.origin) for name, column in mixture.columns.items()}
    names = pa.array([each.name for each in mixture.settings.inputs])
    columns[source_column(mixture.manifests)] = Column(names.take(datasets), "field")
    return documents, datasets, lines, columns


def _joined_flags(packed: list[bytes | None], lengths: list[Int64], default: bool) -> Mask | None:
    if not any(packed):
        return None
    return np.concatenate(
        [
            np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(bool) if bits else np.full(count, default)
            for bits, count in zip(packed, (int(own.sum()) for own in lengths), strict=True)
        ]
    )


def _write(task: WriteTask, context: TaskContext) -> WriteReceipt:
    mixture: Mixture = context.tools
    layout, settings, tokenizer = Layout(context.job.output), mixture.settings, mixture.settings.tokenizer
    documents, datasets, lines, columns = _received(task, context.job, mixture)
    order = sampling.interleaved(documents.lengths, datasets, settings.seed, "write", task.index)
    runs = np.split(order, np.flatnonzero(np.diff(documents.lengths[order].cumsum() // _RUN_TOKENS)) + 1)
    with ShardSeries(layout, tokenizer, settings.shard_size, task.split) as series:
        for numbers in runs:
            series.add(documents.take(numbers), lines[numbers], rows_of(columns, numbers))
        series.finish()
    sources = np.searchsorted(mixture.sources.first_line, lines, "right") - 1
    context.advance(task.size)
    return WriteReceipt(
        key=task.key,
        job=context.job.name,
        files=files_of(series.entries, None, ()) | write_source_counts(layout, task.key, sources, documents.lengths),
        shards=tuple(series.entries),
        documents=tuple(np.bincount(datasets, minlength=len(settings.inputs)).tolist()),
        tokens=tuple(np.bincount(datasets, documents.lengths, len(settings.inputs)).astype(np.int64).tolist()),
        unknown_tokens=0 if tokenizer.unk_id is None else int(np.count_nonzero(documents.tokens == tokenizer.unk_id)),
    )


def _accepts(job: Job, task: WriteTask, receipt: WriteReceipt) -> bool:
    return is_intact(Layout(job.output), receipt, receipt.shards, MixSettings.of(job).tokenizer)


WRITE = Stage(
    "Write", "Writing", WriteTask, WriteReceipt, _plan_write, _write, needs=(SEND,), load=Mixture, accepts=_accepts
)
