"""Look for a pattern in each shard of a split, on all cores."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from formats import storage
from formats.dataset import Snapshot
from formats.documents import Int64
from formats.machine import available_cores
from formats.search.pattern import Pattern
from formats.search.searcher import Searcher
from formats.search.workers import in_processes
from formats.shard.reader import Shard

# Threads start at once, and processes in a third of a second. But threads take turns at the checksums.
_TOKENS_FOR_PROCESSES = 1 << 30
_LEAST_REMOTE_THREADS = 16


class ShardMatches(NamedTuple):
    """The matches in shard `number`, in order, as the places there of each one's `first` and `last` token."""

    number: int
    shard: Shard
    first: Int64
    last: Int64


def scan(snapshot: Snapshot, split: str, pattern: Pattern, advance: Callable[[int], None]) -> Iterator[ShardMatches]:
    """Yield the matches of each shard that has any. `advance` hears of the bytes done."""
    searcher, is_local = Searcher(snapshot, split, pattern), storage.is_local(snapshot.layout.root)
    table = searcher.table
    workers = min(available_cores() if is_local else max(available_cores(), _LEAST_REMOTE_THREADS), len(table))
    with contextlib.ExitStack() as stack:
        search: Callable[[int], Int64] = searcher.search
        if is_local and workers > 1 and table.tokens.sum() >= _TOKENS_FOR_PROCESSES:
            search = stack.enter_context(in_processes(snapshot, split, pattern, workers))
        threads = stack.enter_context(storage.RequestThreads(max(workers, 1)))
        for number, (first, last) in enumerate(threads.map(search, range(len(table)))):
            advance(int(table.size[number]))
            if len(first):
                yield ShardMatches(number, snapshot.open_shard(table, number), first, last)
