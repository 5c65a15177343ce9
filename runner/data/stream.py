"""A `Loader`'s batches as torch's `IterableDataset`, for the trainers that expect one."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from runner.data.batch import Batch, Style
from runner.data.objectives import IGNORE
from schemas.errors import SettingsError
from schemas.settings import differences


class BatchSource(Protocol):
    def __getitem__(self, step: int) -> Batch: ...

    def for_worker(self) -> Self: ...


class _Place(NamedTuple):
    """An epoch, and how many of its batches are done."""

    epoch: int
    batches: int


def _for_transformers(batch: Batch) -> dict[str, Tensor]:
    """The model shifts `labels`, which leaves no place for a row's last target. It takes `shift_labels` as they are."""
    return {
        "input_ids": batch.inputs,
        "position_ids": batch.positions,
        "labels": F.pad(batch.targets[:, :-1], (1, 0), value=IGNORE),
        "shift_labels": batch.targets,
    }


_STYLES: dict[Style, Callable[[Batch], Any]] = {"tokenmill": lambda batch: batch, "transformers": _for_transformers}


class Stream(IterableDataset[Any]):
    """Epoch e is the `len(stream)` steps from `start + e * len(stream)` on. A `DataLoader`'s workers take turns.

    `settings` are all that decides the steps' rows, which a state must share to be loaded.
    """

    def __init__(self, source: BatchSource, start: int, steps: int, style: Style, settings: dict[str, str]) -> None:
        self._source, self._start, self._steps, self._style = source, start, steps, style
        self._settings = settings | {"start": str(start), "steps": str(steps)}
        self._process = os.getpid()
        # Workers that persist have a copy of this object, and hear of a new epoch only through shared memory.
        self._next_pass = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._is_uncounted = torch.zeros((), dtype=torch.bool).share_memory_()
        self._place = _Place(0, 0)
        self._loaded_in_worker: _Place | None = None

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        """Give the epoch's batches: all, or after a resume those that were left."""
        worker = get_worker_info()
        if worker is None:
            return self.counted(self._read(0, 1))
        if self._process != os.getpid():
            self._source, self._process = self._source.for_worker(), os.getpid()
        self._is_uncounted.fill_(True)
        self._place = self._loaded_in_worker or _Place(*self._next_pass.tolist())
        self._loaded_in_worker = None
        return self._read(worker.id, worker.num_workers)

    @property
    def sampler(self) -> Self:
        """Lightning calls `set_epoch` on the sampler of what it iterates."""
        return self

    def set_epoch(self, epoch: int, batches: int | None = None) -> None:
        """Choose the next pass's epoch, and how many `batches` of it are done. A resumed epoch keeps its place."""
        if epoch < 0 or not 0 <= (batches or 0) <= self._steps:
            raise SettingsError(
                f"A stream cannot go to batch {batches or 0} of epoch {epoch}. "
                f"Both count from 0, and an epoch has {self._steps:,} batches."
            )
        if batches is None and epoch == self._place.epoch:
            return
        self._place = _Place(int(epoch), int(batches or 0))
        if get_worker_info():  # torchdata's `StatefulDataLoader` restores each worker on its own.
            self._loaded_in_worker = self._place
            return
        self._next_pass.copy_(torch.tensor(self._place))
        self._is_uncounted.fill_(False)

    def state_dict(self) -> dict[str, Any]:
        """Give the place after the last batch that was handed out. It is the same on every rank, and fits any."""
        if self._is_uncounted and not get_worker_info():
            raise SettingsError(
                "A DataLoader's workers read this stream ahead, so it cannot know how many batches you have taken. "
                "Use `stream.data_loader(num_workers=N)`, which counts them, and save its `state_dict()`."
            )
        return self.counted_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if table := differences(state["settings"], self._settings):
            raise SettingsError(f"This state is of a stream with other settings:\n{table}\nRepeat the saved ones.")
        self.set_epoch(state["epoch"], state["batches"])

    def data_loader(self, **options: Any) -> "StreamLoader":
        """Make a `DataLoader` that has `set_epoch` and a right `state_dict`. The options are those of `DataLoader`."""
        return StreamLoader(self, **options)

    def counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Hand out a pass's batches, and keep count of them. After a whole pass, the next starts at the first."""
        epoch, first = self._next_pass.tolist()
        self._place = _Place(epoch, first)
        for done, batch in enumerate(batches, first + 1):
            self._place = _Place(epoch, done)
            self._is_uncounted.fill_(False)
            yield batch
        self._next_pass[1] = 0

    def counted_state(self) -> dict[str, Any]:
        return self._place._asdict() | {"settings": self._settings}

    def _read(self, turn: int, readers: int) -> Iterator[Any]:
        """Yield the batches of one of several readers that take turns."""
        epoch, first = self._place
        for number in range(first + turn, self._steps, readers):
            batch = self._source[self._start + epoch * self._steps + number]
            self._place = _Place(epoch, min(number - turn + readers, self._steps))
            yield _STYLES[self._style](batch)


class StreamLoader(DataLoader[Any]):
    """Counts the batches where they are taken, since its workers are some way ahead of that."""

    def __init__(self, stream: Stream, **options: Any) -> None:
        if not options.get("in_order", True):
            raise SettingsError("in_order=False would give the ranks different steps. Leave it out.")
        super().__init__(stream, batch_size=None, **options)
        self._stream = stream
        vars(self.sampler)["set_epoch"] = stream.set_epoch  # Where Lightning looks for it.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Start the workers with the first batch, since a trainer may set the epoch after it has called this."""
        if self.num_workers:
            yield from self._stream.counted(super().__iter__())
        else:
            yield from super().__iter__()

    def set_epoch(self, epoch: int, batches: int | None = None) -> None:
        self._stream.set_epoch(epoch, batches)

    def state_dict(self) -> dict[str, Any]:
        return self._stream.counted_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)
