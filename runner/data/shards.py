"""The open shards of one split: mapped where they lie if that is a disk, else mapped from the cache."""

import resource
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from formats import storage
from formats.dataset import Snapshot
from formats.header import damaged
from formats.shard import Shard
from runner.data.cache import Cache, Wanted
from schemas.errors import DamagedError, NotFoundError

T = TypeVar("T")


class _OpenShards(dict[int, Shard]):
    """Opens a shard when it is first asked for, and lets go of the oldest: each map holds a file descriptor."""

    def __init__(self, load: Callable[[int], Shard]) -> None:
        self._load = load
        self._most = min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 64) // 8, 4096)

    def __missing__(self, index: int) -> Shard:
        if len(self) >= self._most:
            del self[next(iter(self))]
        self[index] = self._load(index)
        return self[index]


class Shards:
    """With no `cache`, a remote shard is read by ranges, which suits a look at a few rows."""

    def __init__(self, snapshot: Snapshot, split: str) -> None:
        self.snapshot, self.table = snapshot, snapshot.shards(split)
        self.is_remote = not storage.is_local(snapshot.layout.root)
        self.cache: Cache | None = None
        self.open = _OpenShards(self._load)

    def read(self, index: int, work: Callable[..., T], *arguments: object) -> T:
        """`work(shard, *arguments)`. A cached copy that turns out to be damaged is fetched again, once."""
        try:
            return work(self.open[index], *arguments)
        except DamagedError:
            if self.cache is None or not self.cache.path(self.table.name(index)).exists():
                raise
            self.cache.discard(self.table.name(index))
        self.open.pop(index, None)
        return work(self.open[index], *arguments)

    def focus(self, now: Iterable[int], ahead: Iterable[int]) -> None:
        """Let go of other shards, whose disk space a map would hold, and have these fetched."""
        if self.cache:
            now, ahead = list(now), list(ahead)
            for index in self.open.keys() - {*now, *ahead}:
                del self.open[index]
            self.cache.want(self, list(map(self._wanted, now)), list(map(self._wanted, ahead)))

    def _wanted(self, index: int) -> Wanted:
        name = self.table.name(index)
        return Wanted(name, self.snapshot.layout.shard(name), int(self.table.size[index]), partial(self._check, index))

    def _check(self, index: int, path: str) -> None:
        self.snapshot.open_shard(self.table, index, path).verify(self.snapshot.manifest.tokenizer.vocab_size)

    def _load(self, index: int) -> Shard:
        return self._from_cache(self.cache, index) if self.cache else self.snapshot.open_shard(self.table, index)

    def _from_cache(self, cache: Cache, index: int) -> Shard:
        wanted = self._wanted(index)
        while True:
            try:
                fetched = cache.fetch(wanted)
            except NotFoundError:
                raise damaged(wanted.url, "it is missing") from None
            path = cache.path(wanted.name)
            try:
                if fetched:
                    return self.snapshot.open_shard(self.table, index, str(path))
            except DamagedError:
                if path.exists():  # Otherwise another job evicted it this very moment.
                    raise
            time.sleep(0.01)
