"""Passes over batches that have step numbers: which epoch comes next, where it resumes, and which worker reads what."""

import multiprocessing
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, Self, TypeVar

import numpy as np

from formats.documents import Int64
from schemas.errors import SettingsError
from schemas.settings import differences

T = TypeVar("T")

_MOST_WORKERS = 1024
_UNDER_ACCELERATE = (
    "These batches are one rank's already, and accelerate would batch and divide them again. Call "
    "`Trainer(model, **loader.for_trainer(arguments))`, or leave the stream out of `accelerator.prepare`."
)
_UNDER_LIGHTNING = (
    "Lightning has trained already, and through a plain DataLoader the batches would start over. Give it "
    "`loader.stream().data_loader(...)`, to which it hands the epoch and the saved place."
)


def worker_info() -> Any:
    """Describe the `DataLoader` worker that this process is, if it is one."""
    return sys.modules["torch.utils.data"].get_worker_info() if "torch.utils.data" in sys.modules else None


def _caller(module: str) -> Any:
    """Find the object whose method led to this call, in a module whose name ends so. A fork keeps its parent's."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__", "").endswith(module))
    return next((frame.f_locals.get("self") for frame in frames), None)


class NextPass:
    """Where the next pass starts, in memory that a process shares with its `DataLoader`'s workers and no other."""

    def __init__(self, slots: Any = None) -> None:
        self._memory = slots or multiprocessing.RawArray("q", 3 * _MOST_WORKERS)
        self._process = None if slots else os.getpid()
        _NEXT_PASSES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        slots = self.slots()
        return NextPass, (self._memory if get_spawning_popen() else bytearray(slots),)

    def slots(self) -> Int64:
        """Give this process's rows of an epoch, its batches that are done, and whether a worker began the last pass.

        Worker i of n has every nth row from i on. So each row moves on once a pass, with no lock and for any n.
        """
        if worker := worker_info():
            return np.frombuffer(self._memory, np.int64).reshape(-1, 3)[worker.id :: worker.num_workers]
        if self._process != os.getpid():  # Ranks that were started from one process must not move each other on.
            inherited = np.frombuffer(self._memory, np.int64).tolist()
            self._memory, self._process = multiprocessing.RawArray("q", inherited), os.getpid()
        return np.frombuffer(self._memory, np.int64).reshape(-1, 3)


_NEXT_PASSES: weakref.WeakSet[NextPass] = weakref.WeakSet()
os.register_at_fork(before=lambda: [next_pass.slots() for next_pass in list(_NEXT_PASSES)])


class Passes(Generic[T]):
    """Epoch e is the `steps` steps from `start + e * steps` on. Each pass over training data is the next epoch.

    `settings` are all that decides the steps' rows, which a state must share to be loaded.
    """

    batch_sampler = None  # Lightning reads it from whatever has a `sampler`.
    _refusal: str | None = None

    def __init__(self, start: int, steps: int, settings: dict[str, str]) -> None:
        self._start, self._length, self._next_pass = start, steps, NextPass()
        self._order = settings | {"start": str(start), "steps": str(steps)}
        self._is_training = settings["split"] == "train"
        self._state, self._is_placed = {"epoch": 0, "batches": 0}, start > 0 or not self._is_training

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_refusal": self._caller_refusal()}  # A worker that is no fork cannot see who started it.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        """Give the next epoch's batches, or after a resume those that were left."""
        return self._read() if worker_info() else self._counted(self._read)

    @property
    def sampler(self) -> Self | None:
        """Lightning calls `set_epoch` on the sampler of what it iterates, also to validate, which must not change."""
        return self if self._is_training else None

    def set_epoch(self, epoch: int, batches: int | None = None) -> None:
        """Choose the next pass's epoch, and how many `batches` of it are done. A resumed epoch keeps its place."""
        if epoch < 0 or not 0 <= (batches or 0) <= self._length:
            raise SettingsError(
                f"A stream cannot go to batch {batches or 0} of epoch {epoch}. "
                f"Both count from 0, and an epoch has {self._length:,} batches."
            )
        slots, self._is_placed = self._next_pass.slots(), True
        if batches is None:
            batches = min(slots[0, 1], self._length) if slots[0, 0] == epoch else 0
        slots[:], self._state = (epoch, batches, False), {"epoch": int(epoch), "batches": int(batches)}

    def state_dict(self) -> dict[str, Any]:
        """Give the place after the last batch that was handed out. It is the same on every rank, and fits any."""
        if self._next_pass.slots()[0, 2] and not worker_info():
            raise SettingsError(
                "A DataLoader's workers read these batches ahead, so the count of those that you took is not known. "
                "Use `loader.stream().data_loader(num_workers=N)`, which counts them, and save its `state_dict()`."
            )
        return self._state | {"settings": self._order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place."""
        if table := differences(state["settings"], self._order):
            raise SettingsError(f"This state is of a stream with other settings:\n{table}\nRepeat the saved ones.")
        self.set_epoch(state["epoch"], state["batches"])
        if state.get("ended"):  # Past the end, so that the next pass goes on unless `set_epoch` names this epoch.
            self._next_pass.slots()[:, 1] += 1
            self._state["ended"] = True

    def _reader(self) -> Callable[[int], T]:
        """Give what reads a step in this process."""
        raise NotImplementedError

    def _caller_refusal(self) -> str | None:
        """Know the two callers that would lose or repeat rows, and give no other sign."""
        if isinstance(getattr(_caller("accelerate.data_loader"), "dataset", None), Iterable):
            return _UNDER_ACCELERATE
        trainer = getattr(_caller("loops.fetchers") and _caller("loops.fit_loop"), "trainer", None)
        is_under_way = trainer and trainer.training and trainer.global_step
        return _UNDER_LIGHTNING if is_under_way and not self._is_placed and not self._next_place()[0] else None

    def _next_place(self) -> tuple[int, int]:
        epoch, done, _ = self._next_pass.slots()[0].tolist()
        return (epoch + self._is_training, 0) if done > self._length else (epoch, done)

    def _counted(self, begin: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Hand out a pass's batches, and count them. It begins with the first, as a trainer may set the epoch late."""
        (epoch, first), slots = self._next_place(), self._next_pass.slots()
        for done, batch in enumerate(begin(), first + 1):
            self._state = {"epoch": epoch, "batches": done}
            slots[0, 2] = False
            yield batch
        self._state = {"epoch": epoch, "batches": self._length, "ended": True}
        slots[0, 2] = False

    def _read(self) -> Iterator[T]:
        """Begin a pass at once, since a worker may never be asked for a batch, and read this process's turns."""
        if refusal := self._refusal or self._caller_refusal():
            raise SettingsError(refusal)
        worker, (epoch, first), read = worker_info(), self._next_place(), self._reader()
        turn, readers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._next_pass.slots()[:] = epoch + self._is_training, 0, bool(worker)
        self._state = {"epoch": epoch, "batches": first}

        def batch(number: int) -> T:
            found = read(self._start + epoch * self._length + number)
            # torchdata's `StatefulDataLoader` saves each worker's state.
            self._state = {"epoch": epoch, "batches": min(number - turn + readers, self._length)}
            return found

        return map(batch, range(first + turn, self._length, readers))
