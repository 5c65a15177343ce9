"""A bounded folder of downloaded shards, shared by the ranks and jobs of a machine.

All agreement is by `flock`, which the kernel releases when a process dies, so a kill leaves nothing that blocks.
A download reserves its size in its file's name. Each reader keeps a claim file that lists the shards it is
using and those it needs next; fetching ahead evicts only what nobody claims.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from formats import storage
from formats.storage.faults import reporting
from formats.storage.waiting import delegate
from schemas.errors import DamagedError, TokenmillError

DEFAULT_SIZE = 32_000_000_000
_CACHE_FILE = re.compile(r"([0-9a-f]{32})\.(?:tok|claim|(\d+)\.part)")
_FETCHERS = 3


class Wanted(NamedTuple):
    """`check` raises unless the file at a path is this shard, whole."""

    name: str
    url: str
    size: int
    check: Callable[[str], None]


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill")


class Cache:
    def __init__(self, folder: str, size: int) -> None:
        self.folder, self.size = Path(folder).expanduser().absolute(), size
        self._wanted: dict[object, tuple[Sequence[Wanted], Sequence[Wanted]]] = {}
        self._claim: IO[str] | None = None
        self._superseded, self._closed = threading.Event(), threading.Event()
        self._fetchers: list[threading.Thread] = []

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.tok"

    def want(self, reader: object, now: Sequence[Wanted], ahead: Sequence[Wanted]) -> None:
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
        fresh = [threading.Thread(target=self._fetch_ahead, args=arguments, daemon=True) for _ in range(_FETCHERS)]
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

    def fetch(self, shard: Wanted, urgent: bool = True) -> bool:
        """Have the shard in the cache. False if there is no room for now, or if it is `urgent` and another is at it."""
        part = self.folder / f"{shard.name}.{shard.size}.part"
        with self._locked():
            if self.path(shard.name).exists():
                _mark_as_used(self.path(shard.name))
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
                    part.rename(self.path(shard.name))
            except BaseException:
                with self._locked():
                    part.unlink(missing_ok=True)
                raise
        return True

    def _download(self, shard: Wanted, path: str) -> None:
        for last_try in (False, True):
            storage.download(shard.url, path, shard.size)
            try:
                return shard.check(path)
            except DamagedError:
                if last_try:
                    raise
        return None

    def _fetch_ahead(
        self, queue: Iterator[Wanted], superseded: threading.Event, work_for_reader: Callable[[], object]
    ) -> None:
        work_for_reader()
        for shard in queue:
            # A fault is left for the reader that needs the shard, which meets it again and reports it.
            with contextlib.suppress(TokenmillError):
                while not superseded.is_set() and not self.fetch(shard, urgent=False):
                    time.sleep(0.2)

    def _make_room(self, size: int, urgent: bool) -> bool:
        """Evict the least wanted: unclaimed before next before in use, and the longest unused first."""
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


def _mark_as_used(path: Path) -> None:
    """Set the time of access alone. By the time of writing, readers tell that a copy has changed."""
    with contextlib.suppress(PermissionError):  # It is another user's.
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _is_held(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
