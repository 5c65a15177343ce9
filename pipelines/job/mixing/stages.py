"""The stages that move a mixture's documents: bundle each shard's, send the chosen bundles, and write each partition.

The tokens go through files in the output's folder, and never through Beam. A partition gets a bounded number of
bundles, so the requests to a store grow with the mixture's size and not with its square.
"""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.columns import Column, ColumnReader, Columns, rows_of
from formats.dataset.layout import Layout
from formats.documents import Documents, Int64, offsets_of, places_of, spread
from formats.hashes import hash_json
from formats.shard.reader import Shard
from pipelines.job.curating.opening import TOKEN_RUNS, open_shard
from pipelines.job.mixing import sampling
from pipelines.job.mixing.inputs import MergedColumn, MergedSources, merged_columns, source_column
from pipelines.job.packing.counts import write_source_counts
from pipelines.job.packing.shards import ShardSeries, files_of, is_intact
from pipelines.job.stage import Earlier, FinishedStage, Stage, TaskContext
from pipelines.job.state import read_data, read_part, read_parts, write_parts
from schemas.errors import DamagedError, SettingsError
from schemas.job import Job, Receipt
from schemas.manifest import TokenizerInfo
from schemas.mix import BundleReceipt, BundleTask, MixSettings, SendTask, WriteReceipt, WriteTask
from schemas.stored import Frozen

_MOST_EPOCHS = 10_000
_RUN_TOKENS = 1 << 21


class Mixture:
    """What a process's tasks share."""

    def __init__(self, job: Job) -> None:
        self.settings, self._job = MixSettings.of(job), job
        self.manifests = [each.manifest for each in self.settings.inputs]

    @cached_property
    def sources(self) -> MergedSources:
        return MergedSources([Snapshot(Layout(each.root), each.manifest) for each in self.settings.inputs])

    @cached_property
    def columns(self) -> dict[str, MergedColumn]:
        return merged_columns(self.manifests)

    @cached_property
    def validation(self) -> NDArray[np.uint64]:
        """The hashes of all validation documents, in order."""
        name = self.settings.validation
        return np.frombuffer(read_data(self._job, name) if name else b"", "<u8")

    def open(self, task: BundleTask) -> Shard:
        return open_shard(task.shard, self.manifests[task.dataset].tokenizer)


def document_hashes(shard: Shard, tokenizer: TokenizerInfo) -> NDArray[np.uint64]:
    """Hash each document's ids, alike in any width and with or without its BOS and EOS."""
    hashes, bos, eos = [], tokenizer.bos_id, tokenizer.eos_id
    for start, stop in shard.runs(0, len(shard), *TOKEN_RUNS):
        documents = shard.documents(start, stop)
        tokens, starts, stops = documents.tokens.astype("<u4"), documents.offsets[:-1], documents.offsets[1:]
        view, edges = tokens.data, (starts + (tokens[starts] == bos), stops - (tokens[stops - 1] == eos))
        hashes += [xxhash.xxh3_64_intdigest(view[a:b]) for a, b in zip(*(edge.tolist() for edge in edges), strict=True)]
    return np.array(hashes, np.uint64)


def task_key(plan: str, stage: str, index: int) -> str:
    """Any change to a mixture changes all its partitions, so a task's key is the whole plan's."""
    return hash_json([plan, stage, index])


def _bundle(task: BundleTask, context: TaskContext) -> BundleReceipt:
    mixture: Mixture = context.tools
    shard, source = mixture.open(task), mixture.settings.inputs[task.dataset]
    lengths, documents = np.diff(shard.offsets), np.arange(len(shard))
    tokens, copies, edges = task.shard.tokens, 0, np.array([0, len(shard)])
    if task.split == "train":
        documents = sampling.shuffled(len(shard), mixture.settings.seed, "bundle", task.index)
        if len(held_out := mixture.validation):
            hashes = document_hashes(shard, source.manifest.tokenizer)
            is_copy = held_out.take(held_out.searchsorted(hashes), mode="clip") == hashes
            documents, tokens, copies = documents[~is_copy[documents]], int(lengths[~is_copy].sum()), int(is_copy.sum())
        documents = documents[: np.searchsorted(lengths[documents].cumsum(), source.offered * task.shard.tokens) + 1]
        edges = sampling.bundle_edges(lengths[documents], source.bundle_tokens)
    context.advance(task.size)
    return BundleReceipt(
        key=task.key,
        job=context.job.name,
        files=write_parts(Layout(context.job.output), task.key, 2, [documents, edges]),
        sizes=np.diff(offsets_of(lengths[documents])[edges]).tobytes(),
        tokens=tokens,
        validation_copies=copies,
    )


BUNDLE = Stage("Bundle", "Sampling", BundleTask, BundleReceipt, None, _bundle, load=Mixture)


def wanted_tokens(settings: MixSettings, available: list[int]) -> list[int]:
    """Give the tokens to take of each dataset, which has so many. `settings` needs no inputs."""
    weights = [Fraction(weight) for weight in settings.shares or available]
    total = sum(weights) or 1
    most = min((has * total / weight for has, weight in zip(available, weights, strict=True) if weight), default=0)
    return [round((settings.tokens or most) * weight / total) for weight in weights]


def check_epochs(name: str, wanted: int, available: int) -> None:
    if wanted > _MOST_EPOCHS * available:
        raise SettingsError(
            f"{name} has {available:,} tokens to train on, so its {wanted:,} in the mixture would repeat it over "
            f"{_MOST_EPOCHS:,} times. Lower its weight or --tokens."
        )


def training_receipts(
    bundled: FinishedStage[BundleTask, BundleReceipt], datasets: int
) -> list[dict[int, BundleReceipt]]:
    """Give the receipts of each dataset's training shards, by their tasks' indexes."""
    receipts: list[dict[int, BundleReceipt]] = [{} for _ in range(datasets)]
    for task, receipt in zip(bundled.tasks, bundled.receipts, strict=True):
        if task.split == "train":
            receipts[task.dataset][task.index] = receipt
    return receipts


def _training_routes(settings: MixSettings, bundled: FinishedStage[BundleTask, BundleReceipt]) -> Iterator[Int64]:
    """Yield for each dataset its rows of a shard's task, a partition, a bundle that goes there, and its tokens."""
    by_dataset = training_receipts(bundled, len(settings.inputs))
    available = [sum(receipt.tokens for receipt in receipts.values()) for receipts in by_dataset]
    for number, (receipts, wanted) in enumerate(zip(by_dataset, wanted_tokens(settings, available), strict=True)):
        if settings.shares and not settings.shares[number]:
            continue
        name, by_shard = settings.inputs[number].name, [np.frombuffer(each.sizes, "<i8") for each in receipts.values()]
        sizes = np.concatenate(by_shard)
        if not len(sizes) or sizes.sum() < min(wanted, available[number]):
            raise SettingsError(
                f"Most training documents of {name} are validation documents too, in it or in another dataset. "
                "Pack the datasets with the same --val-fraction, or leave this one out."
            )
        check_epochs(name, wanted, available[number])
        shard_tokens = np.array([receipt.tokens for receipt in receipts.values()])
        chosen = sampling.choose(by_shard, shard_tokens, wanted, settings.seed, "choose", number)
        if not len(chosen):
            raise SettingsError(
                f"{name} would have {wanted:,} tokens in the mixture, which is too few for one of its documents. "
                "Raise its weight or --tokens."
            )
        shards, bundles = spread(np.array(list(map(len, by_shard))))
        partitions = sampling.partitions_of(sizes[chosen], settings.partitions)
        yield np.column_stack([np.array(list(receipts))[shards[chosen]], partitions, bundles[chosen], sizes[chosen]])


def _plan_send(job: Job, earlier: Earlier) -> Iterator[SendTask]:
    settings, bundled = MixSettings.of(job), earlier[BUNDLE]
    routes, size = list(_training_routes(settings, bundled)), 0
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


class _Part(Frozen, frozen=True):
    """What one shard sends to one partition: arrays as their bytes, and the `columns` in Arrow's IPC format."""

    dataset: int
    tokens: memoryview
    lengths: memoryview
    lines: memoryview
    targets: memoryview | None
    prefix: memoryview | None
    columns: memoryview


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

    def encoded(bundles: NDArray[np.int32]) -> bytes:
        numbers = order[places_of(edges[bundles], edges[bundles + 1] - edges[bundles])]
        taken = documents.take(numbers)
        targets, prefix = (
            None if flags is None else np.packbits(flags).data for flags in (taken.targets, taken.prefix)
        )
        rows = pa.record_batch([values.take(numbers) for values in columns], list(mixture.columns)).serialize()
        arrays = taken.tokens.astype(dtype, copy=False).data, taken.lengths.data, lines[numbers].data
        context.advance(arrays[0].nbytes)
        return msgspec.msgpack.encode(_Part(bundled.dataset, *arrays, targets, prefix, memoryview(rows)))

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

    def read(place: list[int]) -> _Part:
        data = read_part(Layout(job.output), task_key(job.plan, "send", place[0]), place[1])
        return msgspec.msgpack.decode(data, type=_Part)

    parts = list(storage.in_parallel(read, _pairs(task.parts).tolist(), job.output))
    groups = list(map(partial(_documents_in, width=mixture.settings.tokenizer.token_width), parts))
    datasets = np.repeat([part.dataset for part in parts], list(map(len, groups)))
    lines = np.concatenate([np.frombuffer(part.lines, "<i8") for part in parts])
    schema = pa.schema({name: column.type for name, column in mixture.columns.items()})
    batches = [pa.ipc.read_record_batch(pa.py_buffer(bytes(part.columns)), schema) for part in parts]
    table = pa.Table.from_batches(batches).combine_chunks()
    columns = {name: Column(table[name], column.origin) for name, column in mixture.columns.items()}
    names = pa.array([each.name for each in mixture.settings.inputs])
    columns[source_column(mixture.manifests)] = Column(names.take(datasets), "field")
    return Documents.joined(groups), datasets, lines, columns


def _documents_in(part: _Part, width: int) -> Documents:
    tokens = np.frombuffer(part.tokens, f"<u{width}")
    targets, prefix = (
        None if flags is None else np.unpackbits(np.frombuffer(flags, np.uint8), count=len(tokens)).view(bool)
        for flags in (part.targets, part.prefix)
    )
    return Documents(tokens, np.frombuffer(part.lengths, "<i8"), targets, prefix)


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
