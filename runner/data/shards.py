"""The open shards of one split: mapped where they lie if that is a disk, else mapped from the cache."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeVar

from formats import storage
from formats.dataset import Snapshot
from formats.shard.header import damaged
from formats.shard.reader import Shard
from formats.storage.waiting import Wait
from runner.data.cache import DEFAULT_SIZE, Cache, Wanted, default_folder
from schemas.errors import DamagedError, NotFoundError, SettingsError
from schemas.units import format_size

T = TypeVar("T")

_MOST_MAPS = 8192  # Linux allows a process 65,530 unless it is set otherwise.


class _OpenShards(dict[int, Shard]):
    """Opens a shard when it is first asked for. At the bound, the fullest of its `group` lets go of its oldest."""

    def __init__(self, load: Callable[[int], Shard]) -> None:
        self._load = load
        self.group = [self]

    def __missing__(self, index: int) -> Shard:
        if sum(map(len, self.group)) >= _MOST_MAPS:
            fullest = max(self.group, key=len)
            del fullest[next(iter(fullest))]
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
        """Call `work(shard, *arguments)`. A cached copy that turns out to be damaged is fetched again, once."""
        try:
            return work(self.open[index], *arguments)
        except DamagedError:
            if self.cache is None or not self.cache.path(self.table.name(index)).exists():
                raise
            self.cache.discard(self.table.name(index))
        self.open.pop(index, None)
        return work(self.open[index], *arguments)

    def drop_if_changed(self, index: int) -> bool:
        """Let go of a shard whose file was written to, so that it is opened and checked anew. Tell whether it was."""
        shard = self.open.get(index)
        if shard is None or not shard.has_changed():
            return False
        del self.open[index]
        return True

    def focus(self, now: Iterable[int], ahead: Iterable[int]) -> None:
        """Let go of other shards, whose disk space a map would hold, and have these fetched."""
        now, ahead = list(now), list(ahead)
        for index in self.open.keys() - {*now, *ahead}:
            del self.open[index]
        if self.cache:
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
        wait = Wait("read", wanted.url, patience=0)
        while True:
            try:
                fetched = cache.fetch(wanted)
            except NotFoundError:
                self.snapshot.check_not_retired()
                raise damaged(wanted.url, "it is missing") from None
            path = cache.path(wanted.name)
            try:
                if fetched:
                    return self.snapshot.open_shard(self.table, index, str(path))
            except DamagedError:
                if path.exists():  # Otherwise another job evicted it this very moment.
                    raise
            wait.sleep(0.01, "it is on its way into the cache")


def from_unchanged_files(files: Collection[tuple[Shards, int]], read: Callable[[], T]) -> T:
    """Read from some shards, with a look at their files on both sides.

    Reading a map past a cut kills the process, and what is written during the read has not been checked.
    """

    def drop_changed() -> bool:
        dropped = [shards.drop_if_changed(index) for shards, index in files]
        return any(dropped)

    drop_changed()
    result = read()
    return read() if drop_changed() else result


def share_one_bound(splits: Sequence[Shards]) -> None:
    """Bound the open shards of these splits together. One thread at a time may then read them."""
    group = [shards.open for shards in splits]
    for open_shards in group:
        open_shards.group = group


def attach_cache(
    shuffled: Sequence[Shards], in_turn: Sequence[Shards], window: int, folder: str | None, size: int | None
) -> Cache | None:
    """Give the remote splits one cache, after checking that it holds two windows of each that is `shuffled`.

    Of those that are read `in_turn`, as in validation, one shard at a time must fit.
    """
    remote = [shards for shards in (*shuffled, *in_turn) if shards.is_remote]
    if not remote:
        return None
    largest = max(int(shards.table.size.max()) for shards in remote)
    windowed = [shards.table.size for shards in shuffled if shards.is_remote]
    two_windows = sum(min(int(sizes.sum()), 2 * max(window, int(sizes.max()))) for sizes in windowed)
    need = max(two_windows, largest)
    if size is not None and size < need:
        smaller = size // (2 * max(len(windowed), 1))
        option = f", or lower --shuffle-window to {smaller} (which changes the order)" if smaller >= largest else ""
        raise SettingsError(
            f"A cache of {format_size(size)} cannot hold two shuffle windows of each remote dataset. "
            f"Raise --cache-size to {need} ({format_size(need)}){option}."
        )
    cache = Cache(folder or default_folder(), size or max(need, DEFAULT_SIZE))
    for shards in remote:
        shards.cache = cache
    return cache
