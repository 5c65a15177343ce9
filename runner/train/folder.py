"""A run's folder. `run.json` lists the checkpoints, so writing it is what commits one."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import safetensors.torch

from formats import storage
from formats.hashes import hash_file
from formats.storage import urls
from formats.storage.faults import reporting
from formats.tokenizer import Tokenizer
from runner.data.steps import ORDERS
from runner.models.tensors import Tensors, write_tensors
from runner.train.ranks.download import local_copy
from runner.train.ranks.world import World
from schemas.errors import DamagedError, NotFoundError, RunError, StorageError
from schemas.run import Checkpoint, RunState
from schemas.stored import dump, for_version

PARTS = ("model", "optimizer")
# A checkpoint's file, or what safetensors or `storage.staging` left of one.
_CHECKPOINT_FILE = re.compile(
    rf"\d{{8,}}-(model|optimizer)\.safetensors|\.tmp\w{{6}}|{re.escape(storage.PARTIAL_PREFIX)}.*"
)

# For each version, what makes today's `RunState` of its JSON.
READERS: dict[int, Callable[[dict[str, Any]], RunState]] = {1: lambda document: msgspec.convert(document, RunState)}


def parse_run(location: str) -> tuple["Run", int | None]:
    """Split `RUN` or `RUN#STEP` into the run and the step."""
    match = re.fullmatch(r"(.*)#(\d+)", location, re.DOTALL)
    if match and not storage.stat(Run(location).file("run.json")):
        return Run(match[1]), int(match[2])
    return Run(location), None


class Run:
    def __init__(self, location: str) -> None:
        self.url = urls.normalize(location)

    def file(self, name: str) -> str:
        return urls.join(self.url, name)

    def state(self) -> RunState | None:
        try:
            document = json.loads(storage.read(self.file("run.json")))
            later = f"{self.url} was written by a later release: it has"
            read = for_version(READERS, document.get("version", 1), f"{later} run", RunError)
            for_version(ORDERS, document.get("order_version", 1), f"{later} order", RunError)
            return read(document)
        except NotFoundError:
            return None
        except (ValueError, AttributeError) as error:
            raise RunError(
                f"{self.file('run.json')} does not describe a run ({error}). Restore it, or give another folder."
            ) from None

    def existing_state(self) -> RunState:
        if (state := self.state()) is None:
            raise RunError(f"No run at {self.url}: it has no run.json. Give the --output of a `runner train`.")
        return state

    def diverged(self, step: int, cause: str) -> RunError:
        return RunError(
            f"At step {step:,} {cause}, so the run stops and this state is not saved. See that step's data with "
            f"`runner batch {self.url} --step {step}`, or start again with a lower --lr."
        )

    def write_state(self, state: RunState) -> None:
        storage.write(self.file("run.json"), json.dumps(json.loads(dump(state)), indent=2).encode() + b"\n")

    def tokenizer(self, state: RunState) -> Tokenizer:
        return Tokenizer.load(self.url, state.tokenizer)

    def checkpoint(self, state: RunState, step: int | None) -> Checkpoint:
        """Find that step's checkpoint, or the latest."""
        for checkpoint in reversed(state.checkpoints):
            if step in (None, checkpoint.step):
                return checkpoint
        if not state.checkpoints:
            raise RunError(f"{self.url} has no checkpoint yet. Let it train until it saves one.")
        kept = ", ".join(str(checkpoint.step) for checkpoint in state.checkpoints)
        raise RunError(f"{self.url} has no checkpoint of step {step}. Choose one of: {kept}.")

    def read(self, checkpoint: Checkpoint, part: str, world: World) -> Tensors:
        """Load a checkpoint's `part`, model or optimizer. Every rank must call."""
        url = self._checkpoint_file(checkpoint.step, part)
        with contextlib.suppress(NotFoundError), local_copy(url, world) as path:
            if hash_file(path, os.path.getsize(path)) == getattr(checkpoint, part):
                return safetensors.torch.load_file(path)
        raise DamagedError(
            f"{url} is missing or fails its checksum. Restore it, or name another checkpoint as RUN#STEP."
        )

    def save(
        self, state: RunState, step: int, tokens: int, parts: Mapping[str, Tensors], keep_last: int, permanent: bool
    ) -> RunState:
        """Write a checkpoint, commit it, then remove what `run.json` no longer lists."""
        try:
            hashes = {
                part: write_tensors(self._checkpoint_file(step, part), tensors) for part, tensors in parts.items()
            }
            new = Checkpoint(step=step, tokens=tokens, permanent=permanent, **hashes)
            every = [*(old for old in state.checkpoints if old.step < step), new]
            kept = tuple(checkpoint for checkpoint in every if checkpoint.permanent or checkpoint in every[-keep_last:])
            state = msgspec.structs.replace(state, checkpoints=kept)
            self.write_state(state)
        finally:  # After a failure too, since what it left may be what fills the disk.
            with contextlib.suppress(StorageError):
                self._prune(self.state() or state)
        return state

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse a second job on the run during the block. That works on a disk; object stores have no such lock."""
        if not storage.is_local(self.url):
            yield
            return
        with reporting("write to", self.url):
            os.makedirs(self.url, exist_ok=True)
            file = open(self.file(".lock"), "ab")  # noqa: SIM115
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(
                    f"Another process is training in {self.url}. Stop it, or give another --output."
                ) from None
            except OSError:  # A file system without locks.
                pass
            yield

    def _prune(self, state: RunState) -> None:
        listed = {self._checkpoint_file(checkpoint.step, part) for checkpoint in state.checkpoints for part in PARTS}
        for file in storage.walk(self.file("checkpoints")):
            if _CHECKPOINT_FILE.fullmatch(urls.base_name(file.url)) and file.url not in listed:
                storage.delete(file.url)

    def _checkpoint_file(self, step: int, part: str) -> str:
        return self.file(f"checkpoints/{step:08}-{part}.safetensors")
