"""Save and restore a run's weights and optimizer, with all ranks together. Training goes on during a write."""

import contextlib
import os
from concurrent.futures import Future

from formats import storage
from formats.hashes import hash_file
from runner.models.tensors import Tensors, read_tensors
from runner.train.folder import Run
from runner.train.log import StepLog
from runner.train.ranks.download import local_copy
from runner.train.ranks.world import World
from runner.train.resume import Trunk
from runner.train.step import Trainer
from runner.train.writer import RunWriter
from schemas.errors import DamagedError, GaveUpError, NotFoundError, RunError, StorageError
from schemas.run import Checkpoint, RunState
from schemas.train import TrainConfig

PARTS = ("model", "optimizer")
NAME_ANOTHER = "Restore it, or name another checkpoint as RUN#STEP."
_NONE_IS_WHOLE = "The run has no other whole checkpoint. Restore it from a backup, or give another --output."


def read_part(run: Run, checkpoint: Checkpoint, part: str, world: World, remedy: str = NAME_ANOTHER) -> Tensors:
    """Load one of a checkpoint's `PARTS`. Every rank must call."""
    url = run.checkpoint_file(checkpoint.step, part)
    with contextlib.suppress(NotFoundError), local_copy(url, world) as path:
        if hash_file(path, os.path.getsize(path)) == getattr(checkpoint, part):
            return read_tensors(path)
    raise DamagedError(f"{url} is missing or fails its checksum. {remedy}")


class Checkpoints:
    """Every rank must call each method. Only rank 0 has a `writer`."""

    def __init__(
        self, run: Run, writer: RunWriter | None, state: RunState, trainer: Trainer, config: TrainConfig, world: World
    ) -> None:
        self._run, self._writer, self._state, self._trainer = run, writer, state, trainer
        self._config, self._world, self._thread = config, world, storage.RequestThreads(1)
        self._writing: Future[RunState] | None = None
        self._step = 0  # That of the last write.

    def restore(self) -> Checkpoint | None:
        """Load the latest checkpoint that is whole, if the run has any."""
        for checkpoint in reversed(self._state.checkpoints):
            is_oldest = checkpoint is self._state.checkpoints[0]
            remedy = _NONE_IS_WHOLE if is_oldest else "Trying the checkpoint before it."
            try:
                self._load(self._run, checkpoint, remedy)
            except DamagedError as error:
                if is_oldest:
                    raise
                self._world.reporter.warn(str(error))
                continue
            self._world.reporter.note(f"Resuming from step {checkpoint.step:,}.")
            return checkpoint
        return None

    def start_from(self, trunk: Trunk) -> Checkpoint:
        self._load(trunk.run, trunk.checkpoint, NAME_ANOTHER)
        return trunk.checkpoint

    def save(self, step: int, log: StepLog) -> None:
        """Copy a step's state to the host, and start to write it. One checkpoint is written at a time."""
        self.wait(is_last=False)
        if not self._trainer.is_finite():
            raise self._run.diverged(step, "a weight is not finite")
        self._world.reporter.save(step)
        parts, config = self._trainer.state(), self._config
        if self._writer and log.metrics:
            permanent = config.keep_every is not None and step % config.keep_every == 0
            self._step, self._writing = step, Future()
            try:
                self._writer.check_alone()
                log.metrics.make_durable()
            except StorageError as error:
                self._writing.set_exception(error)
                return
            arguments = (self._state, step, log.tokens, parts, config.keep_last, permanent)
            self._writing = self._thread.submit(self._writer.save, *arguments)

    def poll(self) -> None:
        """Report a write that has ended."""
        if self._writing and self._writing.done():
            self.wait(is_last=False)

    def wait(self, is_last: bool) -> None:
        """Wait for the write under way. A failure is only a warning while the run can go on to another checkpoint."""
        writing, self._writing = self._writing, None
        try:
            self._state = writing.result() if writing else self._state
        except StorageError as error:
            if is_last or isinstance(error, GaveUpError):
                raise
            self._world.reporter.warn(f"The checkpoint of step {self._step:,} is lost, and training goes on. {error}")

    def close(self) -> None:
        """Let a write end, also when the run has failed."""
        self._thread.shutdown()

    def _load(self, run: Run, checkpoint: Checkpoint, remedy: str) -> None:
        weights, optimizer = (self._read(run, checkpoint, part, remedy) for part in PARTS)
        self._trainer.model.load_weights(weights, run.url)
        self._trainer.load_optimizer(optimizer)

    def _read(self, run: Run, checkpoint: Checkpoint, part: str, remedy: str) -> Tensors:
        """Read a checkpoint's file. It is whole on every rank or damaged on every rank, or the run ends."""
        try:
            tensors = read_part(run, checkpoint, part, self._world, remedy)
        except DamagedError:
            self._agree(run, "damaged")
            raise
        self._agree(run, "whole")
        return tensors

    def _agree(self, run: Run, finding: str) -> None:
        if not self._world.all_have(finding):
            raise RunError(
                f"The ranks could not all read the same checkpoint of {run.url}. Check each node's access to it."
            )
