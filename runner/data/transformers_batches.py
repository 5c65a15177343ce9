"""Batches for a model of `transformers`, and rows for its `Trainer`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F

from runner.data.batch import Batch
from runner.data.objectives import IGNORE
from runner.data.passes import NextPass
from schemas.errors import SettingsError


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

    `read` gives some rows of an epoch. Padding fills the last pass, where `Trainer` would repeat the first rows.
    """

    def __init__(self, read: Callable[[int, range], Batch], rows: int, batch_size: int, ranks: int, most: int) -> None:
        """`batch_size` is the loader's. `pass_rows` becomes the largest part of a rank's share up to `most`."""
        if batch_size % ranks:
            raise SettingsError(
                f"`Trainer` gives its {ranks} ranks equal shares. Make batch_size a multiple of {ranks}."
            )
        self.pass_rows = max(size for size in range(1, most + 1) if batch_size // ranks % size == 0)
        self.passes = batch_size // ranks // self.pass_rows
        self._read, self._length, self._epoch = read, rows + -rows % (self.pass_rows * ranks), NextPass()

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, numbers: Sequence[int]) -> list[Batch]:
        rows = range(numbers[0], numbers[0] + self.pass_rows)
        if list(numbers) != list(rows) or rows.start % self.pass_rows:
            raise SettingsError(
                "`Trainer`'s batch size or sampler has changed. Set them before you call `for_trainer`."
            )
        return [self._read(int(self._epoch.slots()[0, 0]), rows)]

    def set_epoch(self, epoch: int) -> None:
        self._epoch.slots()[:, 0] = epoch


def trainer_keywords(arguments: Any, training: TrainerRows, validation: TrainerRows | None) -> dict[str, Any]:
    if arguments.n_gpu > 1:
        raise SettingsError("`Trainer` would split each batch among the GPUs of one process. Start it with torchrun.")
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
