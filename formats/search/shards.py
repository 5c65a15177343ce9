"""Look for a pattern in each shard of a split, in a thread for each core. numpy and xxhash release the GIL."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from formats import storage
from formats.dataset import Snapshot
from formats.dataset.tables import ShardTable
from formats.documents import Int64
from formats.machine import available_cores
from formats.search.pattern import AnchorByte, Pattern
from formats.shard.reader import Shard

_TOKENS_AT_ONCE = 1 << 22
_SAMPLE = 1 << 17  # Tokens.
_LEAST_REMOTE_THREADS = 16


class ShardMatches(NamedTuple):
    """The matches in shard `number`, in order, as the places there of each one's `first` and `last` token."""

    number: int
    shard: Shard
    first: Int64
    last: Int64


def scan(snapshot: Snapshot, split: str, pattern: Pattern, advance: Callable[[int], None]) -> Iterator[ShardMatches]:
    """Yield the matches of each shard that has any. `advance` hears of the bytes done."""
    table = snapshot.shards(split)
    for number, parts in groupby(_parts(snapshot, table, pattern), itemgetter(0)):
        _, shards, firsts, lasts = zip(*parts, strict=True)
        advance(int(table.size[number]))
        if any(map(len, firsts)):
            yield ShardMatches(number, shards[-1], np.concatenate(firsts), np.concatenate(lasts))


def _parts(snapshot: Snapshot, table: ShardTable, pattern: Pattern) -> Iterator[ShardMatches]:
    """Yield the matches of each run of documents in order, working a few runs ahead."""
    is_local = storage.is_local(snapshot.layout.root)
    threads = available_cores() if is_local else max(available_cores(), _LEAST_REMOTE_THREADS)
    pending: deque[Future[ShardMatches]] = deque()
    anchor: AnchorByte | None = None

    def find(number: int, shard: Shard, start: int, stop: int, anchor: AnchorByte) -> ShardMatches:
        if shard.has_changed():
            shard = snapshot.open_shard(table, number)
        offsets = shard.offsets[start : stop + 1]
        base = int(offsets[0])
        hits = pattern.find(shard.tokens(base, int(offsets[-1])), offsets - base, anchor)
        return ShardMatches(number, shard, base + hits.first, base + hits.last)

    with storage.RequestThreads(threads) as pool:
        for number in range(len(table)):
            shard = snapshot.open_shard(table, number)
            anchor = anchor or pattern.anchor_for(shard.tokens(0, min(_SAMPLE, shard.header.tokens)))
            for start, stop in shard.runs(0, len(shard), _TOKENS_AT_ONCE):
                pending.append(pool.submit(find, number, shard, start, stop, anchor))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
