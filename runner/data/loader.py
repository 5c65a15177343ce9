"""`Loader`: a step's number in, this rank's rows out. Iterating over it gives an epoch at a time."""

import importlib
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, SupportsIndex

import msgspec

from formats.dataset import Snapshot
from formats.dataset.open import tokenizers_of
from formats.keywords import Location
from formats.tokenizer.tokenizer import check_compatible
from runner.data.batch import ArrayType, Batch, Framework, Style
from runner.data.passes import Passes
from runner.data.rows import RowSet
from runner.data.shards import attach_cache
from runner.data.steps import Steps, rank_share
from schemas.errors import SettingsError, require_extra
from schemas.settings import Config, Natural, Positive, Size, build
from schemas.steps import check_weights
from schemas.train import DEFAULT_WINDOW, ObjectiveName, Overlong, Packing, RowConfig

if TYPE_CHECKING:
    from runner.data.stream import Stream

# A caller that asks for the steps in turn has more and more of them read at once.
_STEPS_TO_EARN_ONE, _MOST_STEPS_AHEAD, _MOST_TOKENS_AHEAD = 4, 31, 800_000
# Of torchrun and its kin, Open MPI, MPICH and srun. A Slurm script has SLURM_NTASKS even where it runs alone.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class _Settings(Config, frozen=True, kw_only=True):
    batch_size: Positive
    seed: Natural
    rank: Natural | None
    world_size: Positive | None
    shuffle_window: Size
    cache_size: Size | None
    framework: Framework


class _StreamSettings(Config, frozen=True, kw_only=True):
    start: Natural
    steps: Positive
    style: Style


class Loader(Passes[Batch[ArrayType]]):
    """Batches from one dataset, or from a mixture of several.

    `len(loader)` is the steps in an epoch, the same on every rank. `loader[step]` is this rank's rows of that
    step, from 0 on through later epochs. `batch_size` is global. Most arguments are flags of `runner train`, and
    `stages` maps a step to the weights from there on. Its `vocab_size` includes the ids that the objective adds. Its
    `warnings` tell of tokenizers that could be compared only in part. Any thread may call it, and it can be pickled.
    """

    def __init__(
        self,
        url: Location | Sequence[Location],
        seq_len: int,
        batch_size: int,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        objective: ObjectiveName = "causal",
        packing: Packing | None = None,
        *,
        split: str = "train",
        document_mask: bool = False,
        weights: Sequence[float] | None = None,
        shuffle_window: int | str | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        overlong: Overlong | None = None,
        noise_density: float = 0.15,
        mean_span: float = 3.0,
        fim_rate: float = 0.5,
        stages: Mapping[int, Sequence[float]] | None = None,
        framework: Framework = "torch",
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "url", "__class__")}
        given = arguments | {"shuffle_window": DEFAULT_WINDOW if shuffle_window is None else shuffle_window}
        config = build(RowConfig, {name: given[name] for name in RowConfig.__struct_fields__})
        settings = build(_Settings, {name: given[name] for name in _Settings.__struct_fields__})
        self._launched = _launched_rank()
        if rank and rank >= _find_rank(rank, world_size, self._launched)[1]:
            raise SettingsError(f"rank {rank} is not below world_size {world_size}. Ranks count from 0.")
        if settings.framework == "torch":
            require_extra("train", '`Loader`, unless it is given framework="numpy",', "torch")
        if settings.framework == "torch" or sys.modules.get("torch"):  # Or a `DataLoader` would index the first epoch.
            importlib.import_module("torch.utils.data").IterableDataset.register(Loader)
        snapshots = list(map(Snapshot.open, [url] if isinstance(url, str | os.PathLike) else url))
        if not snapshots:
            raise SettingsError("The list of datasets is empty. Give at least one.")
        self.warnings: list[str] = []
        if len(snapshots) > 1:
            check_compatible(tokenizers_of(snapshots), self.warnings.append)
        widest = max(snapshots, key=lambda snapshot: snapshot.manifest.tokenizer.vocab_size)
        stored_vocab_size, window = widest.manifest.tokenizer.vocab_size, settings.shuffle_window
        row_sets = [
            RowSet(snapshot, split, config, stored_vocab_size, lambda: widest.tokenizer, window)
            for snapshot in snapshots
        ]
        self.vocab_size = stored_vocab_size + row_sets[0].objective.extra_ids()
        self._steps = Steps(row_sets, settings.batch_size, settings.seed, window)
        self._mixture = _mixture(weights, stages or {}, len(snapshots))
        for step in self._mixture:
            self._steps.reweight(step, self._mixture[step])
        self._settings, self._seq_len = settings, config.seq_len
        super().__init__(0, self._steps.schedule.epoch_steps, self._describe_order())
        self._last_step, self._in_a_row = -1, 0  # They decide how far to read ahead, and never which rows.
        folder = None if cache_dir is None else os.fspath(cache_dir)
        self._cache = attach_cache([row_set.shards for row_set in row_sets], (), window, folder, settings.cache_size)
        locations = [snapshot.url_with_credentials for snapshot in snapshots]
        self._again, self._process = partial(_reopened, locations, arguments), os.getpid()
        self._in_worker: Loader[ArrayType] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_next_pass": self._next_pass, "_state": self._state, "_refusal": self._caller_refusal()}
        if get_spawning_popen() and (found := _find_rank(None, None, self._launched))[1] > 1:
            state["_launched"] = found  # A spawned worker is in no process group.
        return self._again, (), state

    def __getitem__(self, step: SupportsIndex) -> Batch[ArrayType]:
        if (number := operator.index(step)) < 0:
            raise IndexError(f"step {number} is negative: steps count from 0")
        settings = self._settings
        share = rank_share(settings.batch_size, *_find_rank(settings.rank, settings.world_size, self._launched))
        self._in_a_row = self._in_a_row + 1 if number == self._last_step + 1 else 0
        self._last_step = number
        most_ahead = min(_MOST_STEPS_AHEAD, _MOST_TOKENS_AHEAD // (max(len(share), 1) * self._seq_len))
        ahead = min(self._in_a_row // _STEPS_TO_EARN_ONE, most_ahead)
        return Batch(*self._steps.rows(number, share, ahead), settings.framework)

    def stream(self, start: int = 0, steps: int | None = None, style: Style = "tokenmill") -> "Stream":
        """Give this rank's batches from step `start` on as a torch `IterableDataset`, `steps` of them an epoch."""
        given = {"start": start, "steps": len(self) if steps is None else steps, "style": style}
        settings = build(_StreamSettings, given)
        self._check_serves(settings.style)
        from runner.data.stream import Stream

        return Stream(self, settings.start, settings.steps, settings.style)  # type: ignore[arg-type]

    def for_trainer(self, arguments: Any, validation: "Loader[Any] | None" = None) -> dict[str, Any]:
        """Give the keywords with which the `Trainer` of transformers takes these steps, from its arguments."""
        for loader in filter(None, (self, validation)):
            loader._check_serves("transformers")
        from runner.data.stream import trainer_keywords

        return trainer_keywords(arguments, self, validation)

    def for_worker(self) -> "Loader[ArrayType]":
        """Give a loader for a forked process. It must not share this one's claim on the cache."""
        return self._again() if self._cache else self

    def close(self) -> None:
        """Stop fetching ahead, give up this loader's claim on the cache, and unmap its shards."""
        if self._cache:
            self._cache.close()
        self._steps.close()

    def _reader(self) -> Callable[[int], Batch[ArrayType]]:
        return self._in_this_process().__getitem__

    def _in_this_process(self) -> "Loader[ArrayType]":
        if self._cache and self._process != os.getpid():
            self._in_worker, self._process = self.for_worker(), os.getpid()
        return self._in_worker or self

    def _check_serves(self, style: Style) -> None:
        first = self._steps.row_sets[0]
        if self._settings.framework != "torch":
            raise SettingsError('A stream is a dataset of torch. With framework="numpy", take `loader[step]`.')
        if style == "transformers" and not first.objective.is_causal:
            raise SettingsError(
                f'style="transformers" is for causal models, and the objective {first.config.objective} has a prefix '
                'that attends both ways. Use style="tokenmill", and make a mask of `batch.prefix`.'
            )

    def _describe_order(self) -> dict[str, str]:
        """Describe all that decides a step's rows, over all ranks."""
        first = self._steps.row_sets[0]
        settings = {name: getattr(self._settings, name) for name in ("batch_size", "seed", "shuffle_window")}
        settings["data"] = " ".join(row_set.snapshot.manifest.id for row_set in self._steps.row_sets)
        settings |= {"split": first.split, "weights": self._mixture} | msgspec.structs.asdict(first.config)
        settings["overlong"] = first.config.overlong or "drop"  # Without it, no example is overlong.
        return {name: str(value) for name, value in settings.items()}


def _reopened(locations: list[str], arguments: dict[str, Any]) -> Loader[Any]:
    return Loader(locations, **arguments)


def _mixture(
    weights: Sequence[float] | None, stages: Mapping[int, Sequence[float]], datasets: int
) -> dict[int, list[float]]:
    """Give the weights from each step on at which they change, in order."""
    mixture = {0: [] if weights is None else list(map(float, weights))}
    for step, stage_weights in stages.items():
        if not isinstance(step, SupportsIndex) or operator.index(step) < 0:
            raise SettingsError(f"stages cannot have the key {step!r}. Give a step from 0, as in {{900: [1, 3]}}.")
        check_weights(stage_weights, datasets, f"stages[{step}]")
        mixture[int(step)] = list(map(float, stage_weights))
    return dict(sorted(mixture.items()))


def _launched_rank() -> tuple[int, int]:
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def _find_rank(rank: int | None, size: int | None, launched: tuple[int, int]) -> tuple[int, int]:
    """Complete a rank and a world size. Call it for each read, since a loader may be older than the process group."""
    if size == 1 or (rank is not None and size is not None):
        return rank or 0, size
    found, group = launched, sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        found = group.get_rank(), group.get_world_size()
    if rank not in (None, found[0]) or size not in (None, found[1]):
        given = f"rank={rank}" if size is None else f"world_size={size}"
        raise SettingsError(
            f"`Loader` was given only {given}, in rank {found[0]} of {found[1]}. Give rank and world_size, or neither."
        )
    return found
