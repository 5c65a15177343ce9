"""Look for a pattern in each shard of a split, on all cores."""

import base64
import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from formats import storage
from formats.children import Child, ChildFailedError, Parent, ProcessPool
from formats.dataset import Snapshot
from formats.dataset.tables import ShardTable
from formats.documents import Int64
from formats.machine import available_cores
from formats.search.pattern import AnchorByte, Pattern
from formats.shard.reader import Shard
from formats.tokenizer.spelling import Spelling
from schemas.errors import TokenmillError

_TOKENS_AT_ONCE = 1 << 22
_SAMPLE = 1 << 17  # Tokens.

# Threads start at once, and processes in a third of a second. But threads take turns at the checksums.
_TOKENS_FOR_PROCESSES = 1 << 30
_LEAST_REMOTE_THREADS = 16


class Searcher:
    def __init__(self, snapshot: Snapshot, split: str, pattern: Pattern, table: ShardTable | None = None) -> None:
        self.table, self._snapshot, self._pattern = table or snapshot.shards(split), snapshot, pattern
        self._anchor: AnchorByte | None = None

    def search(self, number: int) -> Int64:
        """Give two rows: the place in the shard of each match's first token, and of its last. Any thread may call."""
        found = []
        for shard, start, stop in self._snapshot.runs(self.table, number, _TOKENS_AT_ONCE):
            offsets = shard.offsets[start : stop + 1]
            base = int(offsets[0])
            tokens = shard.tokens(base, int(offsets[-1]))
            if self._anchor is None or (start == 0 and len(tokens) >= _TOKENS_AT_ONCE):  # Shards differ in kind.
                self._anchor = self._pattern.anchor_for(tokens[:: max(len(tokens) // _SAMPLE, 1)])
            hits = self._pattern.find(tokens, offsets - base, self._anchor)
            found.append(base + np.stack([hits.first, hits.last]))
        return np.concatenate(found, axis=1)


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
            search = stack.enter_context(_in_processes(snapshot, split, pattern, workers))
        threads = stack.enter_context(storage.RequestThreads(max(workers, 1)))
        for number, (first, last) in enumerate(threads.map(search, range(len(table)))):
            advance(int(table.size[number]))
            if len(first):
                yield ShardMatches(number, snapshot.open_shard(table, number), first, last)


@contextlib.contextmanager
def _in_processes(snapshot: Snapshot, split: str, pattern: Pattern, count: int) -> Iterator[Callable[[int], Int64]]:
    """Give `Searcher.search` as a function that runs in one of `count` processes.

    They get the few tokens that the pattern has, and so need no tokenizer.
    """
    code, env = f"from {__name__} import main; main()", {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    pool = ProcessPool([Child(code, env, process_group=0) for _ in range(count)])
    call = pool.dispatcher()
    try:
        spelling = pattern.own_spelling()
        for worker in pool.workers:
            worker.child.send("start", snapshot.url, split, pattern.query, spelling)
        yield lambda number: np.frombuffer(base64.b64decode(call("search", number)), np.int64).reshape(2, -1)
    except ChildFailedError as error:
        raise TokenmillError(f"A worker of the search {error}. Run it again.\n{error.trace}".rstrip()) from None
    finally:
        pool.close(grace=0)


def main() -> None:
    parent = Parent(clean_up=lambda: None)
    url, split, query, spelling = msgspec.convert(parent.receive()[1], tuple[str, str, bytes, Spelling])

    @cache
    def searcher() -> Searcher:
        return Searcher(Snapshot.open(url), split, Pattern(query, spelling))

    parent.serve(lambda request, number: searcher().search(number).tobytes())
