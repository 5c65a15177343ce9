"""Write a run's folder, and never over another's work.

`run.json` is replaced only while it is as this process last knew it, so of two writers one stops. A checkpoint's files
are deleted only under an empty marker, `STEP.unlisted`, which the run puts down before it writes them or drops them
from its list. Files that are neither listed nor marked are not this run's to touch.
"""

import contextlib
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from formats import storage
from formats.storage import urls
from runner.models.tensors import Tensors, write_tensors
from runner.train.folder import STATE, STATE_COPY, Run, decode_state, encode_state
from schemas.errors import ChangedError, NotFoundError, RunError, StorageError
from schemas.run import Checkpoint, RunState

_TENSORS = re.compile(r"(\d{8,})-(?:model|optimizer)\.safetensors")
_MARKER = re.compile(r"(\d{8,})\.unlisted")
# What safetensors or `storage.staging` leaves of a file when it is killed.
_UNFINISHED = re.compile(rf"\.tmp\w{{6}}|{re.escape(storage.PARTIAL_PREFIX)}.*")


class _Contents(NamedTuple):
    """The checkpoints folder: each file of tensors and each marker with its step, and the unfinished files."""

    tensors: dict[str, int]
    markers: dict[str, int]
    unfinished: list[str]


class RunWriter:
    """Rank 0 has one. It is made before the run is planned, so that it notices any write from then on."""

    def __init__(self, run: Run) -> None:
        self._run, self._is_local = run, storage.is_local(run.url)
        self._name = None if self._is_local else uuid.uuid4().hex
        self._found = self._stored()
        # Each `run.json` that this process found or wrote: a write may arrive late, or overlap another thread's read.
        self._known = {hash(self._found)}

    def begin(self, state: RunState, step: int) -> None:
        """Take the run over, to train on after `step`."""
        self.check_alone()
        contents, found = self._contents(), self._decoded(self._found)
        owned = _steps(state)
        if self._run.exists():
            owned |= set(contents.markers.values())
        in_the_way = {url: other for url, other in contents.tensors.items() if other > step and other not in owned}
        strangers = set(in_the_way.values())
        if found and found.version == 1 and len(strangers) == 1:  # Version 1 left no marker when a save was killed.
            self._mark(strangers)
        elif strangers:
            raise self._not_ours(min(in_the_way), strangers)
        self._commit(state)
        self._prune(state)

    def check_alone(self) -> None:
        """Refuse to go on if another process has taken the run over."""
        if not self._may_replace(self._stored()):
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
        return hash(stored) in self._known or self._decoded(stored) is None

    def _stored(self) -> bytes | None:
        try:
            return storage.read(self._run.file(STATE))
        except NotFoundError:
            return None

    def _decoded(self, stored: bytes | None) -> RunState | None:
        try:
            return decode_state(stored or b"", self._run.file(STATE))
        except ValueError:
            return None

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
