"""Open a split's shards. A local one is memory-mapped in place, and a remote one from the cache.

The cache is a folder of bounded size that the ranks and jobs of a machine share. They coordinate only by `flock`, which
the kernel releases when a process dies, so a kill leaves no stale lock. A download reserves its size in its file's
name. Each reader keeps a claim file that lists the shards it uses now and next, and prefetching evicts none of those.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from formats import storage
from formats.dataset import Snapshot
from formats.shard.header import damaged
from formats.shard.reader import Shard
from formats.storage.faults import reporting
from formats.storage.waiting import Wait, delegate
from schemas.errors import DamagedError, NotFoundError, SettingsError, TokenmillError
from schemas.units import format_size

T = TypeVar("T")

_DEFAULT_SIZE = 32_000_000_000
_CACHE_FILE = re.compile(r"([0-9a-f]{32})\.(?:tok|claim|(\d+)\.part)")
_FETCHERS = 3
_MOST_MAPS = 8192  # Linux allows a process 65,530 unless it is set otherwise.


class RemoteShard(NamedTuple):
    """A shard to download. `check` raises unless the file at a path is an intact copy of it."""

    name: str
    url: str
    size: int
    check: Callable[[str], None]


class Cache:
    def __init__(self, folder: str, size: int) -> None:
        self.folder, self.size = Path(folder).expanduser().absolute(), size
        self._wanted: dict[object, tuple[Sequence[RemoteShard], Sequence[RemoteShard]]] = {}
        self._claim: IO[str] | None = None
        self._superseded, self._closed = threading.Event(), threading.Event()
        self._fetchers: list[threading.Thread] = []

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.tok"

    def prefetch(self, reader: object, now: Sequence[RemoteShard], ahead: Sequence[RemoteShard]) -> None:
        """Say which shards a reader uses now and next. They are fetched in the background, in that order."""
        self._wanted[reader] = now, ahead
        in_use = [shard for shards, _ in self._wanted.values() for shard in shards]
        needed_next = [shard for _, shards in self._wanted.values() for shard in shards]
        with self._locked():
            if self._claim is None:
                self._claim = open(self.folder / f"{uuid.uuid4().hex}.claim", "w")  # noqa: SIM115
                fcntl.flock(self._claim, fcntl.LOCK_EX)
                weakref.finalize(self, self._claim.close)
            self._claim.seek(0)
            self._claim.write("\n".join(" ".join(shard.name for shard in group) for group in (in_use, needed_next)))
            self._claim.truncate()
            self._claim.flush()
        self._superseded.set()
        self._superseded, queue = threading.Event(), iter([*in_use, *needed_next])
        arguments = queue, self._superseded, delegate(self._closed.is_set, ahead=True)
        fresh = [threading.Thread(target=self._prefetch_queue, args=arguments, daemon=True) for _ in range(_FETCHERS)]
        self._fetchers = [*filter(threading.Thread.is_alive, self._fetchers), *fresh]
        for thread in fresh:
            thread.start()

    def close(self) -> None:
        self._superseded.set()
        self._closed.set()
        self._closed = threading.Event()
        for thread in self._fetchers:
            thread.join(2)
        if self._claim:
            self._claim.close()
        self._claim, self._wanted = None, {}

    def discard(self, name: str) -> None:
        with self._locked():
            self.path(name).unlink(missing_ok=True)

    def fetch(self, shard: RemoteShard, urgent: bool = True) -> bool:
        """Download a shard unless it is cached. False if it has no room yet, or is `urgent` and still downloading."""
        path, part = self.path(shard.name), self.folder / f"{shard.name}.{shard.size}.part"
        with self._locked():
            if path.exists():  # Mark it as used. Its modification time stays, since readers detect changes by that.
                with contextlib.suppress(PermissionError):  # It is another user's.
                    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
                return True
            if _is_held(part):
                return not urgent
            if not self._make_room(shard.size, urgent):
                return False
            lock = open(part, "ab")  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_EX)
        with lock:
            try:
                self._download(shard, str(part))
                with self._locked():
                    part.rename(path)
            except BaseException:
                with self._locked():
                    part.unlink(missing_ok=True)
                raise
        return True

    def _download(self, shard: RemoteShard, path: str) -> None:
        storage.download(shard.url, path, shard.size)
        try:
            shard.check(path)
        except DamagedError:  # The transfer may have damaged it.
            storage.download(shard.url, path, shard.size)
            shard.check(path)

    def _prefetch_queue(
        self, queue: Iterator[RemoteShard], superseded: threading.Event, work_for_reader: Callable[[], object]
    ) -> None:
        work_for_reader()
        for shard in queue:
            # A fault is left for the reader that needs the shard, which meets it again and reports it.
            with contextlib.suppress(TokenmillError):
                while not superseded.is_set() and not self.fetch(shard, urgent=False):
                    time.sleep(0.2)

    def _make_room(self, size: int, urgent: bool) -> bool:
        """Evict the least needed: unclaimed before next before in use, and the longest unused first."""
        used, shards = 0, []
        claims: dict[str, int] = {}
        for path in self.folder.iterdir():
            if not (match := _CACHE_FILE.fullmatch(path.name)):
                continue
            if path.suffix == ".tok":
                shards.append((match[1], path.stat()))
                used += shards[-1][1].st_size
            elif not _is_held(path):
                path.unlink()
            elif match[2]:
                used += int(match[2])
            else:
                for level, line in zip((2, 1), path.read_text().split("\n"), strict=False):
                    claims |= {name: level for name in line.split() if claims.get(name, 0) < level}
        for name, found in sorted(shards, key=lambda shard: (claims.get(shard[0], 0), shard[1].st_atime)):
            if used + size <= self.size or (name in claims and not urgent):
                break
            self.path(name).unlink()  # Whoever has it mapped reads on.
            used -= found.st_size
        return used + size <= self.size

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with reporting("use the cache in", str(self.folder)):
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / ".lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    yield
                finally:  # Closing would leave it locked by any process that was forked meanwhile.
                    fcntl.flock(lock, fcntl.LOCK_UN)


def _is_held(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


class _OpenShards(dict[int, Shard]):
    """Opens a shard when it is first asked for. At the limit, the fullest of its `group` closes its oldest."""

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
    """One split's shards. With no `cache`, a remote one is read by ranges, which suits reading a few rows."""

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

    def keep(self, now: Iterable[int], ahead: Iterable[int]) -> None:
        """Prefetch these shards and unmap all others, since a map holds an evicted file's disk space."""
        now, ahead = list(now), list(ahead)
        for index in self.open.keys() - {*now, *ahead}:
            del self.open[index]
        if self.cache:
            self.cache.prefetch(self, list(map(self._remote, now)), list(map(self._remote, ahead)))

    def _remote(self, index: int) -> RemoteShard:
        def check(path: str) -> None:
            self.snapshot.open_shard(self.table, index, path).verify(self.snapshot.manifest.tokenizer.vocab_size)

        name = self.table.name(index)
        return RemoteShard(name, self.snapshot.layout.shard(name), int(self.table.size[index]), check)

    def _load(self, index: int) -> Shard:
        if (cache := self.cache) is None:
            return self.snapshot.open_shard(self.table, index)
        remote = self._remote(index)
        wait = Wait("read", remote.url, patience=0)
        while True:
            try:
                fetched = cache.fetch(remote)
            except NotFoundError:
                self.snapshot.check_not_retired()
                raise damaged(remote.url, "it is missing") from None
            path = cache.path(remote.name)
            try:
                if fetched:
                    return self.snapshot.open_shard(self.table, index, str(path))
            except DamagedError:
                if path.exists():  # Otherwise another job evicted it this very moment.
                    raise
            wait.sleep(0.01, "it is on its way into the cache")


def from_unchanged_files(files: Collection[tuple[Shards, int]], read: Callable[[], T]) -> T:
    """Read from some shards, and check their files for changes before and after.

    Reading past the end of a truncated file kills the process, and bytes written during the read are unchecked.
    """

    _close_changed(files)
    result = read()
    return read() if _close_changed(files) else result


def _close_changed(files: Collection[tuple[Shards, int]]) -> bool:
    """Close each shard whose file was written to, so that it is opened and checked anew. Tell whether any was."""
    changed = [(shards, index) for shards, index in files if index in shards.open and shards.open[index].has_changed()]
    for shards, index in changed:
        shards.open.pop(index, None)
    return bool(changed)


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
    folder = folder or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill")
    cache = Cache(folder, size or max(need, _DEFAULT_SIZE))
    for shards in remote:
        shards.cache = cache
    return cache
