"""The job that looks for copies of a trial's held-out text in a dataset's training split. It writes no dataset."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from formats.dataset import Snapshot
from formats.hashes import hash_bytes, hash_json
from formats.tokenizer import Tokenizer
from pipelines.curate.benchmark_items import StoredBenchmarks, read_benchmarks
from pipelines.curate.copies import COPIED_SHARE, PASSAGE_WORDS, CopyFinder
from pipelines.curate.text.reading import Reading, TextReader
from pipelines.job.curating.opening import TOKEN_RUNS, open_shard, places_of
from pipelines.job.packing.commit import COMMIT, CommitTask
from pipelines.job.stage import PlannedJob, Stage, Stages, TaskContext, new_job
from pipelines.job.state import read_data, with_files
from schemas.curation_stages import ShardPlace
from schemas.job import Job, Receipt, Task
from schemas.manifest import Hash, TokenizerInfo
from schemas.stored import Frozen


class _Settings(Frozen, frozen=True, kw_only=True):
    root: str
    tokenizer: TokenizerInfo
    held_out: Hash


class _FindTask(Task, frozen=True, kw_only=True):
    shard: ShardPlace
    first_line: int


class CopiesReceipt(Receipt, frozen=True, kw_only=True):
    """How many `copies` there are. The `first` has its line among the dataset's, and its original's in the file."""

    copies: int
    first: tuple[int, int] | None


class _Tools(NamedTuple):
    finder: CopyFinder
    reader: TextReader


def prepare_copies(url: str, held_out: str, output: str, warn: Callable[[str], None]) -> PlannedJob:
    """`held_out` is a JSONL file of texts. The job keeps its receipts in `output`."""
    dataset = Snapshot.open(url)
    _, data = read_benchmarks([held_out], (), dataset.tokenizer, warn, with_wholes=True)
    settings = _Settings(root=dataset.layout.root, tokenizer=dataset.manifest.tokenizer, held_out=hash_bytes(data))
    tasks = [
        _FindTask(
            index=index,
            key=hash_json(["copies", PASSAGE_WORDS, COPIED_SHARE, settings.held_out, shard.hash, first_line]),
            size=shard.size,
            shard=shard,
            first_line=first_line,
        )
        for index, (shard, first_line) in enumerate(places_of(dataset, "train"))
    ]
    plan, size = hash_json([task.key for task in tasks]), sum(task.size for task in tasks)
    job = new_job(stages, output=output, plan=plan, width=len(tasks), size=size, settings=msgspec.to_builtins(settings))
    return with_files(job, tasks, {}, {settings.held_out: data})


def _load(job: Job) -> _Tools:
    settings = msgspec.convert(job.settings, _Settings)
    finder = CopyFinder(StoredBenchmarks(read_data(job, settings.held_out)))
    return _Tools(finder, TextReader(Tokenizer.load(settings.root, settings.tokenizer)))


def _find(task: _FindTask, context: TaskContext) -> CopiesReceipt:
    tools: _Tools = context.tools
    shard, found = open_shard(task.shard, tools.reader.tokenizer.info), list[tuple[int, int]]()
    for start, stop in shard.runs(0, len(shard), *TOKEN_RUNS):
        copies = tools.finder.copies(Reading(shard.documents(start, stop), tools.reader))
        found += [(task.first_line + shard.line(start + number), line) for number, line in copies]
    context.advance(task.size)
    return CopiesReceipt(key=task.key, job=context.job.name, copies=len(found), first=min(found, default=None))


def _add_up(task: CommitTask, context: TaskContext) -> CopiesReceipt:
    receipts = task.earlier[FIND_COPIES].receipts
    first = min((receipt.first for receipt in receipts if receipt.first), default=None)
    return CopiesReceipt(key=task.key, job=task.key, copies=sum(each.copies for each in receipts), first=first)


FIND_COPIES = Stage("Find copies", "Looking for held-out text", _FindTask, CopiesReceipt, None, _find, load=_load)
_ADD_UP = Stage("Add up", "Adding up", CommitTask, CopiesReceipt, COMMIT.plan, _add_up, needs=(FIND_COPIES,))


def stages(job: Job) -> Stages:
    return [FIND_COPIES, _ADD_UP]
