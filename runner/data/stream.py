"""A `Loader`'s batches in the forms that trainers expect: torch's `IterableDataset`, and those of `transformers`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset

from runner.data.batch import Batch, Style
from runner.data.objectives import IGNORE
from runner.data.passes import NextPass, Passes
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
        self.set_epoch = stream.set_epoch
        vars(self.sampler)["set_epoch"] = getattr(stream.sampler, "set_epoch", None)  # Where Lightning looks for it.

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._stream._counted(super().__iter__)


def model_arguments(batch: Batch) -> dict[str, Any]:
    """The model shifts `labels`, which leaves no place for a row's last target. It takes `shift_labels` as they are."""
    return {
        "input_ids": batch.inputs,
        "position_ids": batch.positions,
        "labels": F.pad(batch.targets[:, :-1], (1, 0), value=IGNORE),
        "shift_labels": batch.targets,
        # The model finds the documents' edges in `position_ids` only with no cache, and under flash attention only
        # in a batch of one row.
        "use_cache": False,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.cu_seqlens),
        **dict.fromkeys(("max_length_q", "max_length_k"), batch.max_seqlen),
    }


class TrainerRows:
    """An epoch's rows by number, which `Trainer` takes in order and divides among ranks, workers and passes.

    Of an `IterableDataset`, rank 0 would read all, and a resumed run would read what it skips. Padding fills the last
    pass, where `Trainer` would repeat the first rows.
    """

    def __init__(self, loader: Any, ranks: int, most_rows: int) -> None:
        """`pass_rows` becomes the largest equal part of a rank's share that has at most `most_rows`."""
        share, left_over = divmod(loader._steps.batch_size, ranks)
        if left_over:
            raise SettingsError(f"`Trainer` needs equal shares for its ranks. Make batch_size a multiple of {ranks}.")
        self.pass_rows = max(size for size in range(1, most_rows + 1) if share % size == 0)
        self.passes, rows = share // self.pass_rows, loader._steps.schedule.reached(len(loader))
        self._loader, self._length, self._epoch = loader, rows + -rows % (self.pass_rows * ranks), NextPass()

    def __len__(self) -> int:
        return int(self._length)

    def __getitems__(self, numbers: Sequence[int]) -> list[Batch]:
        steps, epoch = self._loader._in_this_process()._steps, int(self._epoch.slots()[0, 0])
        step, first = divmod(numbers[0], steps.batch_size)
        if first % self.pass_rows or list(numbers) != list(range(numbers[0], numbers[0] + self.pass_rows)):
            raise SettingsError("`Trainer`'s batch size or sampler has changed. Leave them as `for_trainer` set them.")
        return [Batch(*steps.rows(epoch * steps.schedule.epoch_steps + step, range(first, first + self.pass_rows)))]

    def set_epoch(self, epoch: int) -> None:
        self._epoch.slots()[:, 0] = epoch


def trainer_keywords(arguments: Any, loader: Any, held_out: Any) -> dict[str, Any]:
    if not hasattr(arguments, "train_sampling_strategy"):
        raise SettingsError("This `Trainer` cannot take rows in their order. Run: pip install --upgrade transformers")
    if arguments.n_gpu > 1:
        raise SettingsError("`Trainer` would split each batch among the GPUs of one process. Start it with torchrun.")
    training = TrainerRows(loader, arguments.world_size, arguments.per_device_train_batch_size)
    validation = held_out and TrainerRows(held_out, arguments.world_size, arguments.per_device_eval_batch_size)
    if arguments.gradient_accumulation_steps not in (1, training.passes):
        raise SettingsError(
            f"gradient_accumulation_steps is {arguments.gradient_accumulation_steps}, and the loader's batch_size "
            f"takes {training.passes} of {training.pass_rows} rows on each rank. Leave it out, or change batch_size."
        )
    arguments = copy.copy(arguments)
    arguments.train_sampling_strategy = "sequential"  # The rows are shuffled already.
    arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = training.pass_rows, training.passes
    if validation:
        arguments.per_device_eval_batch_size = validation.pass_rows
    return {"args": arguments, "train_dataset": training, "eval_dataset": validation, "data_collator": _collate}


def _collate(batches: list[Batch]) -> dict[str, Any]:
    return model_arguments(batches[0])
