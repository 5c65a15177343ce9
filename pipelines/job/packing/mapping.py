"""The two stages that take the place of Tokenize in a pack with `--map`.

Nothing can list all that a user's function depends on, so it is judged by what it returns. Map runs it on every record
and keeps only a hash for each task. Tokenize runs it again, in new processes, and must get the same hash. So an earlier
job's shards are reused only where they hold what the function returns now. And whenever the code or a file is edited,
one of the two passes lies wholly before or after the edit, so no job commits a mixture.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec

from formats.dataset.layout import Layout
from formats.hashes import hash_json
from pipelines.encode.encoder import Encoder
from pipelines.job.packing.batches import BatchEncoder
from pipelines.job.packing.encode import TOKENIZE, encode_task
from pipelines.job.packing.parallel import encoded_batches
from pipelines.job.stage import Earlier, Stage, TaskContext
from pipelines.job.state import has_its_files, read_receipt
from pipelines.process import Send, UserProcesses
from pipelines.read.pieces import check_unchanged
from schemas.errors import InputError
from schemas.job import Job, Receipt
from schemas.stages import EncodeReceipt, EncodeTask, MappedTask, MapReceipt
from schemas.stored import dump, load

R = TypeVar("R", bound=Receipt)


def _in_own_process(work: Callable[..., R], task: EncodeTask, context: TaskContext) -> R:
    processes: UserProcesses = context.tools
    # A pool that was closed ends a task when it next reports.
    heartbeat = partial(context.advance, 0)
    return processes.call(work, task, context.job, context.threads, hear=context.advance, waiting=heartbeat)


@lru_cache(maxsize=1)
def _encoder(job: bytes) -> Encoder:
    encoder: Encoder = TOKENIZE.load(load(job, Job))
    return encoder


def _map(task: EncodeTask, job: Job, threads: int, advance: Send) -> MapReceipt:
    mapper = BatchEncoder(job, _encoder(dump(job)), only_maps=True)
    with contextlib.closing(encoded_batches(task, TaskContext(job, None, threads, advance), mapper)) as batches:
        for _ in batches:
            pass
    check_unchanged([piece.source for piece in task.pieces])
    return MapReceipt(key=task.key, job=job.name, mapped=_mapped_by(mapper))


def _mapped_by(encoder: BatchEncoder) -> str:
    return f"{encoder.selector.mapped % 2**128:032x}"


def _plan_encoding(job: Job, earlier: Earlier) -> Iterator[MappedTask]:
    first_pass = earlier[MAP]
    for task, receipt in zip(first_pass.tasks, first_pass.receipts, strict=True):
        fields: dict[str, Any] = msgspec.structs.asdict(task) | {"key": hash_json([task.key, receipt.mapped])}
        yield MappedTask(**fields, mapped=receipt.mapped)


def _encode(task: MappedTask, job: Job, threads: int, advance: Send) -> EncodeReceipt:
    layout = Layout(job.output)
    receipt = read_receipt(layout, task.key, EncodeReceipt)
    if receipt and TOKENIZE.accepts(job, task, receipt) and has_its_files(layout, receipt):
        mapped = _map(task, job, threads, advance).mapped
    else:
        encoder = BatchEncoder(job, _encoder(dump(job)))
        receipt = encode_task(task, TaskContext(job, None, threads, advance), encoder)
        mapped = _mapped_by(encoder)
    if mapped != task.mapped:
        raise InputError(
            f"--map gave two different results for {task.pieces[0].source.url}, so nothing was committed. If its code "
            "or a file that it reads was changed during the job, run the command again. Otherwise make its result "
            "depend on the record alone: keep no state between calls, and seed random numbers with the record."
        )
    return receipt


def _is_of_this_job(job: Job, task: EncodeTask, receipt: Receipt) -> bool:
    return receipt.job == job.name


MAP = Stage(
    name="Map",
    activity="Mapping",
    task_type=EncodeTask,
    receipt_type=MapReceipt,
    plan=None,
    run=partial(_in_own_process, _map),
    load=lambda job: UserProcesses("--map"),
    unload=UserProcesses.close,
    accepts=_is_of_this_job,
)
TOKENIZE_MAPPED = Stage(
    name=TOKENIZE.name,
    activity=TOKENIZE.activity,
    task_type=MappedTask,
    receipt_type=EncodeReceipt,
    plan=_plan_encoding,
    run=partial(_in_own_process, _encode),
    needs=(MAP,),
    load=MAP.load,
    unload=MAP.unload,
    accepts=_is_of_this_job,  # `_encode` reuses another job's, once it has run the function.
)
