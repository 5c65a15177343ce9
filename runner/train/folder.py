"""A run's folder: its `run.json`, its checkpoints' names, and its lock.

`run.json` lists the checkpoints, so writing it is what commits one. From version 2 on it has a checksum, so no damage
passes for another state.
"""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec

from formats import storage
from formats.hashes import passes_checksum, read_checked, with_checksum
from formats.storage import urls
from formats.storage.faults import reporting
from formats.tokenizer import Tokenizer
from formats.tokenizer.tokenizer import stored_paths
from runner.data.steps import ORDERS
from schemas.errors import NotFoundError, RunError, SettingsError
from schemas.run import RUN_VERSION, Checkpoint, RunState
from schemas.steps import Weighting
from schemas.stored import dump, for_version

_KEYS_OF_VERSION_1 = (
    *("format", "version", "order_version", "recipe", "locations", "validation", "architecture", "vocab_size"),
    *("first_sentinel", "tokenizer", "mixture", "extension", "checkpoints"),
)
STATE, STATE_COPY = "run.json", "run-copy.json"


def _read_version_1(document: dict[str, Any]) -> RunState:
    """Read a file that has no checksum. It always had every key, so a missing one is damage and not a default."""
    if missing := [key for key in _KEYS_OF_VERSION_1 if key not in document]:
        raise ValueError(f"it lacks the key {missing[0]}")
    return _read_version_2(document)


def _read_version_2(document: dict[str, Any]) -> RunState:
    """Read a run that has no stages, so its last weights are those of its command."""
    mixture = msgspec.convert(document.get("mixture"), Annotated[list[Weighting], msgspec.Meta(min_length=1)])
    return _read_version_3(document | {"mixture_settings": {"weights": mixture[-1].weights}})


def _read_version_3(document: dict[str, Any]) -> RunState:
    """Read a run that recorded only its last change of schedule."""
    extensions = [document["extension"]] if document.get("extension") else []
    return msgspec.convert(document | {"extensions": extensions}, RunState)


# For each version, what makes today's `RunState` of its JSON.
READERS: dict[int, Callable[[dict[str, Any]], RunState]] = {
    1: _read_version_1,
    2: _read_version_2,
    3: _read_version_3,
    4: lambda document: msgspec.convert(document, RunState),
}


def encode_state(state: RunState, writer: str | None) -> bytes:
    """Encode a state in today's version. `writer` sets one process's file apart from another's of the same state."""
    document = json.loads(dump(state)) | {"version": RUN_VERSION}
    if writer:
        document["writer"] = writer
    return json.dumps(with_checksum(document), indent=2).encode() + b"\n"


def decode_state(data: bytes, url: str) -> RunState:
    """Decode the file at `url`. Raises ValueError if it is damaged, and `RunError` if a later release wrote it."""
    try:
        document = json.loads(data)
    except RecursionError:
        document = None
    if not isinstance(document, dict):
        raise ValueError("it holds no JSON object")
    version = document.get("version", 1)
    needs_checksum = version != 1 or "checksum" in document
    if needs_checksum and not passes_checksum(document):
        raise ValueError("it fails its checksum")
    later = f"{url} was written by a later release: it has"
    read = for_version(READERS, version, f"{later} run", RunError)
    for_version(ORDERS, document.get("order_version", 1), f"{later} order", RunError)
    return read(document)


def state_if_intact(data: bytes | None, url: str) -> RunState | None:
    try:
        return decode_state(data or b"", url)
    except ValueError:
        return None


def parse_run(location: str) -> tuple["Run", int | None]:
    """Split `RUN` or `RUN#STEP` into the run and the step."""
    match = re.fullmatch(r"(.*)#(\d+)/*", location, re.DOTALL)
    if match and not Run(location).exists():
        return Run(match[1]), int(match[2])
    return Run(location), None


def check_not_a_checkpoint(output: str) -> None:
    """Refuse `RUN#STEP` as a folder to write: it would be found in place of that checkpoint."""
    run, step = parse_run(output)
    if step is not None and run.exists():
        raise SettingsError(
            f"--output {run.url}#{step} names a checkpoint of the run {run.url}, and a folder there would hide it. "
            "Give a name without #STEP. A run resumes from its latest checkpoint; --fork goes on from another."
        )


class Run:
    def __init__(self, location: str) -> None:
        self.url = urls.normalize(location)

    def file(self, name: str) -> str:
        return urls.join(self.url, name)

    def checkpoint_file(self, step: int, part: str) -> str:
        return self.file(f"checkpoints/{step:08}-{part}.safetensors")

    def read(self, name: str) -> bytes | None:
        try:
            return storage.read(self.file(name))
        except NotFoundError:
            return None

    def exists(self) -> bool:
        return any(storage.stat(self.file(name)) for name in (STATE, STATE_COPY))

    def state(self) -> RunState | None:
        def refuse(fault: str) -> None:
            raise RunError(f"{fault}. Copy {self.file(STATE_COPY)} over it, or run the same `runner train` again.")

        return self.state_or_copy(refuse)

    def state_or_copy(self, on_fault: Callable[[str], None]) -> RunState | None:
        """Read `run.json`. Where it is missing or damaged and its copy serves, tell `on_fault` and give the copy."""
        url, damage = self.file(STATE), None
        try:
            if (data := self.read(STATE)) is not None:
                return decode_state(data, url)
        except ValueError as error:
            damage = f"{url} is damaged ({error})"
        if copy := self._usable_copy():
            on_fault(damage or f"{url} is missing")
            return copy
        if damage:
            raise RunError(f"{damage}. Restore it from a backup, or give another folder.")
        return None

    def existing_state(self) -> RunState:
        if (state := self.state()) is None:
            raise RunError(f"No run at {self.url}: it has no run.json. Give the --output of a `runner train`.")
        return state

    def diverged(self, step: int, cause: str) -> RunError:
        return RunError(
            f"At step {step:,} {cause}, so the run stops and this state is not saved. See that step's data with "
            f"`runner batch {self.url} --step {step}`. Then resume with --skip-steps, or --fork it with a lower --lr."
        )

    def tokenizer(self, state: RunState) -> Tokenizer:
        info = state.tokenizer
        remedy = "Restore it from a backup, or from the tokenizers folder of the run's dataset."
        paths = stored_paths(info)
        return Tokenizer(info, {name: read_checked(self.file(paths[name]), info.files[name], remedy) for name in paths})

    def checkpoint(self, state: RunState, step: int | None) -> Checkpoint:
        """Find that step's checkpoint, or the latest."""
        for checkpoint in reversed(state.checkpoints):
            if step in (None, checkpoint.step):
                return checkpoint
        if not state.checkpoints:
            raise RunError(f"{self.url} has no checkpoint yet. Let it train until it saves one.")
        kept = ", ".join(str(checkpoint.step) for checkpoint in state.checkpoints)
        raise RunError(f"{self.url} has no checkpoint of step {step}. Choose one of: {kept}.")

    def _usable_copy(self) -> RunState | None:
        """Read the copy of `run.json`, unless it is damaged too or is left over from a run that was cleared away."""
        if (state := state_if_intact(self.read(STATE_COPY), self.file(STATE_COPY))) is None:
            return None
        weights = [self.checkpoint_file(checkpoint.step, "model") for checkpoint in state.checkpoints]
        was_cleared = bool(weights) and not any(map(storage.stat, weights))
        return None if was_cleared else state


@contextlib.contextmanager
def locked(run: Run) -> Iterator[None]:
    """Keep a second job out of a run on a disk. An object store has no such lock: see `RunWriter`.

    If the block ends before a run is there, nothing is left of the lock or its folder.
    """
    if not storage.is_local(run.url):
        yield
        return
    path = Path(run.url, ".lock")
    with reporting("write to", run.url):
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    with file:
        if not _acquire(file, path):
            raise RunError(f"Another process is training in {run.url}. Stop it, or give another --output.")
        try:
            yield
        finally:
            if not os.path.exists(run.file(STATE)):
                with contextlib.suppress(OSError):
                    path.unlink()
                    for folder in new_folders:
                        folder.rmdir()


def _acquire(file: IO[bytes], path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # Its last holder may have just removed it.
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:  # A file system without locks.
        return True
