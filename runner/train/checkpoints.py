"""Save and restore a run's weights and optimizer, and never overwrite another process's work.

`run.json` is replaced only if it has not changed since this process read or wrote it, so of two writers one stops.
Before a run writes a checkpoint's files, or drops them from its list, it makes an empty marker file, `STEP.unlisted`.
It deletes only files that have a marker.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from formats import storage
from formats.hashes import hash_file
from formats.storage import urls
from runner.models.weights import Tensors, read_tensors, write_tensors
from runner.train.folder import STATE, STATE_COPY, Run, encode_state, state_if_intact
from runner.train.ranks.world import World, local_copy
from runner.train.record.metrics import Metrics
from runner.train.step import Trainer
from schemas.errors import ChangedError, DamagedError, GaveUpError, NotFoundError, RunError, StorageError
from schemas.run import Checkpoint, RunState
from schemas.train import TrainConfig

PARTS = ("model", "optimizer")
_NAME_ANOTHER = "Restore it, or name another checkpoint as RUN#STEP."
_NONE_IS_WHOLE = "The run has no other whole checkpoint. Restore it from a backup, or give another --output."
_TENSORS = re.compile(r"(\d{8,})-(?:model|optimizer)\.safetensors")
_MARKER = re.compile(r"(\d{8,})\.unlisted")
# What safetensors or `storage.staging` leaves of a file when it is killed.
_UNFINISHED = re.compile(rf"\.tmp\w{{6}}|{re.escape(storage.PARTIAL_PREFIX)}.*")


def read_part(run: Run, checkpoint: Checkpoint, part: str, world: World, remedy: str = _NAME_ANOTHER) -> Tensors:
    """Load one of a checkpoint's `PARTS`. Every rank must call."""
    url = run.checkpoint_file(checkpoint.step, part)
    with contextlib.suppress(NotFoundError), local_copy(url, world) as path:
        if hash_file(path, os.path.getsize(path)) == getattr(checkpoint, part):
            return read_tensors(path)
    raise DamagedError(f"{url} is missing or fails its checksum. {remedy}")


class _Contents(NamedTuple):
    """The checkpoints folder: each file of tensors and each marker with its step, and the unfinished files."""

    tensors: dict[str, int]
    markers: dict[str, int]
    unfinished: list[str]


class RunWriter:
    """Writes a run's folder, on rank 0. It is made before the run is planned, so that it notices any later write."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_local = run, storage.is_local(run.url)
        self._name = None if self._is_local else uuid.uuid4().hex
        self._found = self._run.read(STATE)
        # Each `run.json` that this process found or wrote: a write may arrive late, or overlap another thread's read.
        self._known = {hash(self._found)}

    def begin(self, state: RunState, step: int) -> None:
        """Take the run over, to train on after `step`."""
        self.check_alone()
        contents, found = self._contents(), state_if_intact(self._found, self._run.file(STATE))
        owned = _steps(state)
        if self._run.exists():
            owned |= set(contents.markers.values())
        in_the_way = {url: other for url, other in contents.tensors.items() if other > step and other not in owned}
        unowned = set(in_the_way.values())
        if found and found.version == 1 and len(unowned) == 1:  # Version 1 left no marker when a save was killed.
            self._mark(unowned)
        elif unowned:
            raise self._not_ours(min(in_the_way), unowned)
        self._commit(state)
        self._prune(state)

    def check_alone(self) -> None:
        """Refuse to go on if another process has taken the run over."""
        if not self._may_replace(self._run.read(STATE)):
            raise self._taken_over()

    def save(
        self, state: RunState, step: int, tokens: int, parts: Mapping[str, Tensors], keep_last: int, permanent: bool
    ) -> RunState:
        """Write a checkpoint, commit it, then remove those that the run no longer keeps."""
        try:
            self._mark([step])
            hashes = {part: write_tensors(self._run.checkpoint_file(step, part), parts[part]) for part in parts}
            new = Checkpoint(step=step, tokens=tokens, permanent=permanent, **hashes)
            every = [*(old for old in state.checkpoints if old.step < step), new]
            kept = tuple(checkpoint for checkpoint in every if checkpoint.permanent or checkpoint in every[-keep_last:])
            saved = msgspec.structs.replace(state, checkpoints=kept)
            self._mark(_steps(state) - _steps(saved))
            self._commit(saved)
        except StorageError:
            if self._is_local:  # What it left may be what fills the disk. On a store, its commit may yet arrive.
                self._prune(state)
            raise
        self._prune(saved)
        return saved

    def _commit(self, state: RunState) -> None:
        data = encode_state(state, self._name)
        self._known.add(hash(data))
        try:
            storage.replace_if(self._run.file(STATE), data, self._may_replace)
        except ChangedError:
            raise self._taken_over() from None
        with contextlib.suppress(StorageError):  # The checkpoint stands without it.
            storage.write(self._run.file(STATE_COPY), data)

    def _may_replace(self, stored: bytes | None) -> bool:
        """Tell whether `run.json` holds no other process's work. One that is missing or damaged is mended."""
        return hash(stored) in self._known or state_if_intact(stored, self._run.file(STATE)) is None

    def _mark(self, steps: Iterable[int]) -> None:
        for step in steps:
            storage.write(self._marker(step), b"")

    def _marker(self, step: int) -> str:
        return self._run.file(f"checkpoints/{step:08}.unlisted")

    def _prune(self, state: RunState) -> None:
        """Remove the marked checkpoints that `state` does not list, and last the markers. A failure loses nothing."""
        with contextlib.suppress(StorageError):
            contents = self._contents()
            self.check_alone()  # Or the markers could be another's.
            dropped = set(contents.markers.values()) - _steps(state)
            tensors = [url for url, step in contents.tensors.items() if step in dropped]
            for url in (*tensors, *contents.unfinished, *contents.markers):
                storage.delete(url)

    def _contents(self) -> _Contents:
        folder, contents = self._run.file("checkpoints"), _Contents({}, {}, [])
        for url in [file.url for file in storage.walk(folder) if urls.parent(file.url) == folder]:
            name = urls.base_name(url)
            if match := _TENSORS.fullmatch(name):
                contents.tensors[url] = int(match[1])
            elif match := _MARKER.fullmatch(name):
                contents.markers[url] = int(match[1])
            elif _UNFINISHED.fullmatch(name):
                contents.unfinished.append(url)
        return contents

    def _not_ours(self, first_file: str, steps: set[int]) -> RunError:
        files = first_file if len(steps) == 1 else f"{first_file} and later checkpoints"
        cause = "is missing" if self._found is None else "does not list what is there"
        message = (
            f"Training could overwrite {files}, since {self._run.file(STATE)} {cause}. Nothing was deleted. "
            "Restore the run.json that lists them, give another --output, or move those files away to go on without."
        )
        if len(steps) == 1 and self._run.exists():
            marker = self._marker(min(steps))
            message += f" If a killed save of this run left them, its marker was lost: make the empty file {marker}."
        return RunError(message)

    def _taken_over(self) -> RunError:
        return RunError(
            f"Another process has written {self._run.file(STATE)} since this one read it, so this one stops and "
            "leaves the run to it. Keep one job for each --output."
        )


def _steps(state: RunState) -> set[int]:
    return {checkpoint.step for checkpoint in state.checkpoints}


class Checkpoints:
    """Every rank must call each method. Only rank 0 has a `writer`, and training goes on while it writes."""

    def __init__(
        self, run: Run, writer: RunWriter | None, state: RunState, trainer: Trainer, config: TrainConfig
    ) -> None:
        self._run, self._writer, self._state, self._trainer = run, writer, state, trainer
        self._config, self._world, self._thread = config, trainer.world, storage.RequestThreads(1)
        self._writing: Future[RunState] | None = None
        self._step = 0  # That of the last write.

    def restore(self) -> Checkpoint | None:
        """Load the latest checkpoint that is whole, if the run has any."""
        for checkpoint in reversed(self._state.checkpoints):
            is_oldest = checkpoint is self._state.checkpoints[0]
            remedy = _NONE_IS_WHOLE if is_oldest else "Trying the checkpoint before it."
            try:
                self.load(self._run, checkpoint, remedy)
            except DamagedError as error:
                if is_oldest:
                    raise
                self._world.reporter.warn(str(error))
                continue
            self._world.reporter.note(f"Resuming from step {checkpoint.step:,}.")
            return checkpoint
        return None

    def load(self, run: Run, checkpoint: Checkpoint, remedy: str = _NAME_ANOTHER) -> Checkpoint:
        """Load a checkpoint of this run or of a fork's parent. `remedy` ends the message if it is damaged."""
        weights, optimizer = (self._read(run, checkpoint, part, remedy) for part in PARTS)
        self._trainer.model.load_weights(weights, run.url)
        self._trainer.load_optimizer(optimizer)
        return checkpoint

    def save(self, step: int, tokens: int, metrics: Metrics | None) -> None:
        """Copy a step's state to the host, and start to write it. One checkpoint is written at a time."""
        self.wait(is_last=False)
        if not self._trainer.is_finite():
            raise self._run.diverged(step, "a weight is not finite")
        self._world.reporter.save(step)
        parts, config = self._trainer.state(), self._config
        if self._writer and metrics:
            permanent = config.keep_every is not None and step % config.keep_every == 0
            self._step, self._writing = step, Future()
            try:
                self._writer.check_alone()
                metrics.make_durable()
            except StorageError as error:
                self._writing.set_exception(error)
                return
            arguments = (self._state, step, tokens, parts, config.keep_last, permanent)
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

    def _read(self, run: Run, checkpoint: Checkpoint, part: str, remedy: str) -> Tensors:
        """Read a checkpoint's file. It is whole on every rank or damaged on every rank, or the run ends."""
        try:
            tensors, damage = read_part(run, checkpoint, part, self._world, remedy), None
        except DamagedError as error:
            tensors, damage = {}, error
        if not self._world.all_have("damaged" if damage else "whole"):
            raise RunError(
                f"The ranks could not all read the same checkpoint of {run.url}. Check each node's access to it."
            )
        if damage:
            raise damage
        return tensors
