"""A `Loader`'s batches as torch's `IterableDataset`, for the trainers that expect one."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.data.batch import Batch, Style
from runner.data.passes import Passes
from runner.data.transformers_batches import model_arguments
from schemas.errors import SettingsError


class Stream(Passes[Any], IterableDataset[Any]):
    """Some of a loader's steps as epochs, in a style. A `DataLoader`'s workers take turns."""

    def __init__(self, loader: Passes[Batch], start: int, steps: int, style: Style) -> None:
        super().__init__(start, steps, loader._order)
        self._loader, self._style = loader, style

    def data_loader(self, **options: Any) -> "StreamLoader":
        """Make a `DataLoader` that has `set_epoch` and a right `state_dict`. The options are those of `DataLoader`."""
        return StreamLoader(self, **options)

    def _reader(self) -> Callable[[int], Any]:
        read = self._loader._reader()
        return (lambda step: model_arguments(read(step))) if self._style == "transformers" else read


class StreamLoader(DataLoader[Any]):
    """Counts the batches where they are taken, since its workers are some way ahead of that."""

    def __init__(self, stream: Stream, **options: Any) -> None:
        if not options.get("in_order", True):
            raise SettingsError("in_order=False would give the ranks different steps. Leave it out.")
        super().__init__(stream, batch_size=None, **options)
        self._stream, self.state_dict, self.load_state_dict = stream, stream.state_dict, stream.load_state_dict
        self.set_epoch = vars(self.sampler)["set_epoch"] = stream.set_epoch  # Lightning looks on the sampler.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._stream._counted(super().__iter__)
